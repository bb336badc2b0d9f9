"""Defines a generation request, and the reply that grows as it is decoded."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from maxdeck.engine.data.media.placeholders import PlacedMedia
from maxdeck.engine.infer.sampler import Sampling


class GrammarMatcher(Protocol):
    """Follows one reply through a grammar, for constrained decoding."""

    def allowed(self) -> np.ndarray:
        """Returns the tokens that may come next, as 32-bit words: token t is bit t % 32 of word t // 32."""

    def accept(self, token: int) -> None:
        """Advances by a token that was allowed."""


@dataclass(frozen=True)
class GenerationRequest:
    """Holds a prompt and the settings for generating from it."""

    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: Collection[int] = ()
    stop_strings: Sequence[str] = ()
    seed: int = 0  # Below 2**32. A sample depends on it, on `stream` and on the position, never on other requests.
    stream: int = 0  # The RNG stream, which separates requests that have the same seed.
    top_logprobs: int = 0  # How many of the likeliest tokens to report at each position, up to MAX_TOP_LOGPROBS.
    scored_from: int | None = None  # The first prompt position, at least 1, whose log-probability is wanted.
    media: Sequence[PlacedMedia] = ()  # The media that the prompt's placeholders stand for.
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # Up to MAX_BIASED_TOKENS additions to logits.
    grammar: Callable[[], GrammarMatcher] | None = None  # It returns a new matcher, at the start of the grammar.
    adapter: int = 0  # Which adapter of the model's bank to apply, counting from 1. 0 is the base model.


class ScoredToken(NamedTuple):
    """Holds a token and its log-probability under the model, before penalties, temperature and filters."""

    token: int
    logprob: float
    is_likeliest: bool
    top: list[tuple[int, float]]
    tempered_logprob: float = 0.0  # The log-probability at the request's temperature.


@dataclass(eq=False)
class GenerationReply:
    """Holds what has been generated for a request so far.

    Its lists and its text only grow, and `finish_reason` is set last, so another thread may read it.
    """

    request: GenerationRequest
    tokens: list[ScoredToken] = field(default_factory=list)  # If a stop id ends them, it is included.
    prompt_tokens: list[ScoredToken] = field(default_factory=list)  # These start at `scored_from`.
    text: str = ""  # It omits a stop string, a possible start of one, and an incomplete character.
    finish_reason: Literal["stop", "length", "cancelled"] | None = None
    shared_tokens: int = 0  # The prompt tokens that were found in the prefix cache.
    preemptions: int = 0  # How often it gave up its pages to older requests, and was computed again.
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    routes: np.ndarray | None = None  # Each input token's experts, if the slots keep them: [tokens, layers, chosen].

    @property
    def ids(self) -> list[int]:
        """Returns the generated token ids."""
        return [scored.token for scored in self.tokens]
