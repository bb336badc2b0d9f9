"""The flags that say how a token is drawn."""

import math
from typing import Annotated

import typer

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

Temperature = Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample from the likeliest so many tokens; 0 is all.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Sample from the likeliest tokens that add up to this.")]
MinP = Annotated[float, typer.Option(min=0, max=1, help="Leave out tokens below this share of the likeliest.")]
RepetitionPenalty = Annotated[
    float, typer.Option(min=0.01, max=100, help="Above 1, tokens that were seen become less likely.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the sampling.")]


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float, penalty: float, seed: int) -> None:
    if not math.isfinite(temperature + top_p + min_p + penalty):
        raise InputError("--temperature, --top-p, --min-p and --repetition-penalty should be finite numbers.")
    if temperature == 0 and (top_k or top_p < 1 or min_p or seed):
        notice("--top-k, --top-p, --min-p and --seed have no effect at --temperature 0.")
