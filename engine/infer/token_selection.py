"""Turns the hidden states of a call into tokens, with each request's own sampling settings."""

from collections.abc import Mapping, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from maxdeck.engine.infer.requests import GenerationRequest, ScoredToken
from maxdeck.engine.infer.sampler import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS, Choice, Constraints, History, Sampling, SamplingInputs, choose
from maxdeck.engine.infer.slots import Pieces, Slots
from maxdeck.engine.layers.head import Head

_SETTINGS = jax.tree.structure(Sampling())


class TokenSampler:
    """Computes logits and samples from them, in one compiled function."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        build = slots.head.build
        cap = slots.head.cap

        @partial(jax.jit, static_argnums=4, out_shardings=build.layout.replicated)
        def sample_tokens(
            table: Array, hidden: Array, controls: SamplingInputs, history: History | None, top: int, constraints: Constraints | None
        ) -> Choice:
            logits = Head(table, build, cap).logits(hidden.reshape(-1, hidden.shape[-1]))
            choice = choose(build.layout.constrain(logits, "batch", None), controls, history, top, constraints)
            return jax.tree.map(lambda x: x.reshape(*hidden.shape[:2], *x.shape[1:]), choice)

        self._sample_tokens = sample_tokens

    def __call__(
        self, hidden: Array, requests: Mapping[int, GenerationRequest], firsts: Mapping[int, int], sequences: Pieces, allowed: Mapping[int, np.ndarray] | None = None
    ) -> dict[int, list[ScoredToken]]:
        """Returns each slot's tokens from its position in `firsts` on, one per hidden state.

        Within the prompt, the prompt's own tokens are scored instead of sampled.
        """
        rows = self._slots.rows_for(requests)
        width = hidden.shape[1]

        def each(values: Sequence[float], dtype: type) -> np.ndarray:
            return np.repeat(rows.filled(dict(zip(requests, values, strict=True)), 0, dtype), width)

        given = list(requests.values())
        settings = zip(*(jax.tree.leaves(request.sampling) for request in given), strict=True)
        forced = {slot: request.prompt[firsts[slot] : firsts[slot] + width] for slot, request in requests.items()}
        controls = (
            jax.tree.unflatten(_SETTINGS, [each(values, np.float32) for values in settings]),
            each([request.seed for request in given], np.uint32),
            each([request.stream for request in given], np.uint32),
            (rows.filled(firsts, 0)[:, None] + np.arange(width, dtype=np.int32)).ravel(),
            rows.filled(forced, [-1] * width).ravel(),
        )
        history = None
        if any(request.sampling.penalizes for request in given):
            prompts = rows.filled({slot: len(request.prompt) for slot, request in requests.items()}, 0)
            history = History._make([rows.filled(sequences, np.zeros(self._slots.length + 1)), prompts])
        top = MAX_TOP_LOGPROBS if any(request.top_logprobs for request in given) else 0
        constraints = None
        if allowed or any(request.logit_bias for request in given):
            words = -(-self._slots.model.shape.vocabulary // 32)
            masks = np.full((rows.slots.size, words), 2**32 - 1, np.uint32)
            for slot, mask in (allowed or {}).items():
                masks[rows.of_slot[slot]] = np.pad(mask.view(np.uint32), (0, words))[:words]
            blank = np.zeros(MAX_BIASED_TOKENS)
            biased = rows.filled({slot: [*x.logit_bias] for slot, x in requests.items()}, blank)
            biases = rows.filled({slot: [*x.logit_bias.values()] for slot, x in requests.items()}, blank, np.float32)
            constraints = Constraints._make(np.repeat(x, width, 0) for x in (biased, biases, masks))
        choice = self._sample_tokens(self._slots.head.table, hidden, SamplingInputs._make(controls), history, top, constraints)
        columns = [x.tolist() for x in jax.device_get(choice)]
        return {
            slot: [
                ScoredToken(
                    token, logprob, is_likeliest, [*zip(*others, strict=True)][: requests[slot].top_logprobs], tempered
                )
                for token, logprob, tempered, is_likeliest, *others in zip(*(x[row] for x in columns), strict=True)
            ]
            for slot, row in rows.of_slot.items()
        }
