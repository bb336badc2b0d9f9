"""What is asked of the decoder, and what it has answered so far."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from maxdeck.engine.data.media.placeholders import Placed
from maxdeck.engine.infer.sampler import Sampling


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: Collection[int] = ()
    stop_strings: Sequence[str] = ()
    seed: int = 0  # Below 2**32. A draw depends on it, `stream` and the token's position, never on other requests.
    stream: int = 0
    top_logprobs: int = 0  # How many of the likeliest tokens to report beside each, up to `sampler.MOST_TOP`.
    scored_from: int | None = None  # The first token of the prompt, from 1 on, whose log-probability is wanted.
    media: Sequence[Placed] = ()  # What the prompt's placeholders stand for.


class Scored(NamedTuple):
    """Log-probabilities are the model's own, before penalties, temperature and filters."""

    token: int
    logprob: float
    is_likeliest: bool
    top: list[tuple[int, float]]
    tempered_logprob: float = 0.0  # The one exception: at the request's temperature.


@dataclass(eq=False)
class Reply:
    """Its lists and its text only grow, and `finish_reason` is set last, so another thread may read it."""

    request: Request
    tokens: list[Scored] = field(default_factory=list)  # A stop id is the last of them.
    prompt_tokens: list[Scored] = field(default_factory=list)  # From `scored_from` on.
    text: str = ""  # Without a stop string, and without what may yet become one or is half a character.
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    shared_tokens: int = 0  # Of the prompt, those that were in the cache already.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    routes: np.ndarray | None = None  # Each read token's experts, if the slots keep those: [tokens, layers, chosen].

    @property
    def ids(self) -> list[int]:
        return [scored.token for scored in self.tokens]
