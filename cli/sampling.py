"""Defines the sampling options that `generate` and `chat` share."""

import math
from typing import Annotated

import typer

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

Temperature = Annotated[float, typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample from the N most likely tokens. 0 means all.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="The probability mass for nucleus sampling.")]
MinP = Annotated[float, typer.Option(min=0, max=1, help="Drop tokens below this fraction of the top probability.")]
RepetitionPenalty = Annotated[
    float, typer.Option(min=0.01, max=100, help="Above 1, tokens that already occurred become less likely.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed for sampling.")]


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float, penalty: float, seed: int) -> None:
    """Refuses values that are not finite, and warns about options that greedy decoding ignores."""
    if not math.isfinite(temperature + top_p + min_p + penalty):
        raise InputError("--temperature, --top-p, --min-p and --repetition-penalty should be finite numbers.")
    if temperature == 0 and (top_k or top_p < 1 or min_p or seed):
        notice("--top-k, --top-p, --min-p and --seed have no effect at --temperature 0.")
