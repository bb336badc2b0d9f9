"""Learning from a teacher's next-token distribution (arXiv:1503.02531), beside the text's own next token."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.config.post_training import DistillConfig
from maxdeck.engine.data.loader.batches import Batch, WithKnown, rows_and_known
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, bind
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss
from maxdeck.kernels.cross_entropy import picked_logprobs


def divergence(student: Array, teacher: Array, temperature: Array, is_reverse: bool) -> Array:
    """KL(teacher || student) over the last axis of logits, or the reverse."""
    ours, theirs = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    first, second = (ours, theirs) if is_reverse else (theirs, ours)
    return (jnp.exp(first) * (first - second)).sum(-1)


def hidden_distance(student: Array, teacher: Array, kind: str) -> Array:
    ours = student.astype(jnp.float32)
    theirs = teacher.astype(jnp.float32)
    if kind == "l2":
        return jnp.square(ours - theirs).mean(-1)
    return 1 - (ours * theirs).sum(-1) * jax.lax.rsqrt(jnp.square(ours).sum(-1) * jnp.square(theirs).sum(-1) + 1e-12)


@dataclass(frozen=True)
class Distillation:
    config: DistillConfig
    steps: int
    teacher: Decoder | None  # Without values. None if the batches come with its likeliest tokens and their logits.
    vocabulary: int  # The ids that both models have. Beyond them, either may have rows of padding.

    def weights(self, batch: Batch | WithKnown) -> Terms:
        return NextToken().weights(rows_and_known(batch)[0])

    def loss(
        self, model: Decoder, frozen: Arrays, batch: Batch | WithKnown, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        rows, known = rows_and_known(batch)
        if key is None:  # Held-out loss is plain cross-entropy, comparable with a student that is trained alone.
            return NextToken().loss(model, None, rows, None, step)
        alpha, temperature, beta = (self._scheduled(name, step) for name in ("alpha", "temperature", "beta"))
        hidden, _, reports = model(Context(rows.tokens, rows.positions, rows.segments, key))
        teacher = bind(self.teacher, frozen) if self.teacher else None
        taught = teacher(Context(rows.tokens, rows.positions, rows.segments)).hidden if teacher else known

        def of_chunk(hidden: Array, targets: Array, taught: Any) -> Array:
            logits = model.head.logits(hidden)
            if teacher:
                ours = logits[..., : self.vocabulary]
                theirs = teacher.head.logits(taught)[..., : self.vocabulary]
            else:
                ours = jnp.take_along_axis(logits, taught[0], -1)
                theirs = taught[1].astype(jnp.float32)
            soft = temperature**2 * divergence(ours, theirs, temperature, self.config.distill_divergence == "reverse")
            return jnp.stack([soft, -picked_logprobs(logits, targets)], -1)

        losses = model.head.by_chunks(of_chunk, rows.weights > 0, hidden, rows.targets, taught)
        soft, hard = (losses * rows.weights[..., None]).sum((0, 1))
        parts = {"soft_loss": soft, "hard_loss": hard}
        total = alpha * soft + (1 - alpha) * hard
        if self.config.compares_hidden:
            distances = hidden_distance(hidden, taught, self.config.distill_feature_loss_type)
            parts["hidden_loss"] = (distances * rows.weights).sum()
            total += beta * parts["hidden_loss"]
        averaged = {name: (x, rows.weights.sum()) for name, x in parts.items()}
        return {"next_token": total, **layer_loss(reports)}, Stats((rows.segments > 0).sum(), {}, reports, averaged)

    def _scheduled(self, name: str, step: Array) -> Array:
        start, end, shape = (getattr(self.config, f"distill_{name}{suffix}") for suffix in ("", "_end", "_schedule"))
        progress = jnp.clip(step / max(self.steps, 1), 0, 1)
        progress = (1 - jnp.cos(jnp.pi * progress)) / 2 if shape == "cosine" else progress
        return jnp.float32(start) if end is None else start + (end - start) * progress
