"""Turns the hidden states of a call into tokens, with each request's own sampling settings."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from maxdeck.engine.infer.batch_layout import padded_size
from maxdeck.engine.infer.requests import GenerationRequest, ScoredToken
from maxdeck.engine.infer.sampler import (
    MAX_BIASED_TOKENS,
    MAX_TOP_LOGPROBS,
    Choice,
    Constraints,
    History,
    Sampling,
    SamplingInputs,
    choose,
)
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.head import Head

_MOST_ROWS = 256  # The rows of logits that exist at a time.


class Pick(NamedTuple):
    """Asks for the token at one position. Within the prompt, the prompt's own token is scored instead of sampled."""

    place: int  # Which of the call's hidden states predicts it, counting along the rows.
    request: GenerationRequest
    position: int
    sequence: Sequence[int]  # The tokens before it, for penalties.
    slot: int | None = None  # The slot whose newest token it becomes, on the device.
    allowed: np.ndarray | None = None  # What the request's grammar allows.


class PendingTokens(NamedTuple):
    """Holds tokens that the device may still be computing."""

    picks: Sequence[Pick]
    choices: list[Choice]  # One for each run of `_MOST_ROWS` picks.

    def result(self) -> list[ScoredToken]:
        """Waits for the tokens, and returns one for each pick."""
        rows = (row for each in self.choices for row in zip(*(np.asarray(x).tolist() for x in each), strict=True))
        found = []
        for pick, (token, logprob, tempered, is_likeliest, *others) in zip(self.picks, rows, strict=False):
            top = [*zip(*others, strict=True)][: pick.request.top_logprobs]
            found.append(ScoredToken(token, logprob, is_likeliest, top, tempered))
        return found


class TokenSampler:
    """Computes logits and samples from them, in one compiled function."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        build = slots.head.build
        cap = slots.head.cap

        @partial(jax.jit, static_argnames=("top", "draws"), out_shardings=build.layout.replicated)
        def sample_tokens(
            table: Array, hidden: Array, newest: Array, settings: Array, numbers: Array, **options: Any
        ) -> tuple[Choice, Array]:
            seeds, streams, *signed = numbers
            positions, forced, targets = (x.astype("int32") for x in signed)
            controls = SamplingInputs(Sampling(*settings), seeds, streams, positions, forced)
            logits = Head(table, build, cap).logits(hidden)
            choice = choose(build.layout.constrain(logits, "batch", None), controls, **options)
            return choice, newest.at[targets].set(choice.tokens, mode="drop")

        self._sample_tokens = sample_tokens
        self.select = jax.jit(select_hidden_states, out_shardings=build.layout.replicated)

    def __call__(self, hidden: Array, picks: Sequence[Pick]) -> PendingTokens:
        """Starts to choose a token for each pick, and does not wait for them."""
        groups = (picks[first : first + _MOST_ROWS] for first in range(0, len(picks), _MOST_ROWS))
        return PendingTokens(picks, [self._start(hidden, group) for group in groups])

    def _start(self, hidden: Array, picks: Sequence[Pick]) -> Choice:
        slots = self._slots
        layout = slots.model.build.layout
        picks = [*picks, *[picks[0]] * (padded_size(len(picks), layout.platform) - len(picks))]
        requests = [pick.request for pick in picks]

        def numbers_of(pick: Pick) -> tuple[int, ...]:
            request = pick.request
            forced = request.prompt[pick.position] if pick.position < len(request.prompt) else -1
            return request.seed, request.stream, pick.position, forced, slots.count if pick.slot is None else pick.slot

        history = constraints = None
        if any(request.sampling.penalizes for request in requests):
            tokens = _padded_rows([pick.sequence for pick in picks], slots.length + 1, np.int32)
            history = History._make([tokens, np.array([len(request.prompt) for request in requests], np.int32)])
        if any(pick.allowed is not None or pick.request.logit_bias for pick in picks):
            constraints = _constraints(picks, slots.model.shape.vocabulary)
        choice, slots.newest = self._sample_tokens(
            slots.head.table,
            self.select(hidden, np.array([pick.place for pick in picks], np.int32)),
            slots.newest,
            np.array([[*vars(request.sampling).values()] for request in requests], np.float32).T,
            np.array([*map(numbers_of, picks)], np.int64).astype(np.uint32).T,
            history=history,
            constraints=constraints,
            top=MAX_TOP_LOGPROBS if any(request.top_logprobs for request in requests) else 0,
            draws=any(request.sampling.temperature > 0 for request in requests),
        )
        if layout.platform != "cpu":
            jax.copy_to_host_async(choice)
        # Calls that pile up unfinished can deadlock the collectives of several CPU devices.
        return jax.block_until_ready(choice) if layout.platform == "cpu" and layout.mesh.size > 1 else choice


def select_hidden_states(hidden: Array, places: Array) -> Array:
    """Returns the hidden states at `places`, which count along the rows of `hidden` [rows, width, embed]."""
    return hidden.reshape(-1, hidden.shape[-1])[places]


def _padded_rows(rows: Sequence[Sequence[float]], width: int, dtype: type) -> np.ndarray:
    array: np.ndarray = np.zeros((len(rows), width), dtype)
    for number, row in enumerate(rows):
        array[number, : len(row)] = row
    return array


def _constraints(picks: Sequence[Pick], vocabulary: int) -> Constraints:
    words = -(-vocabulary // 32)
    everything = np.full(words, 2**32 - 1, np.uint32)
    masks: list[Any] = [everything if pick.allowed is None else pick.allowed.view(np.uint32)[:words] for pick in picks]
    biases = [pick.request.logit_bias for pick in picks]
    return Constraints._make(
        [
            _padded_rows([[*bias] for bias in biases], MAX_BIASED_TOKENS, np.int32),
            _padded_rows([[*bias.values()] for bias in biases], MAX_BIASED_TOKENS, np.float32),
            _padded_rows(masks, words, np.uint32),
        ]
    )
