"""Defines knowledge distillation (arXiv:1503.02531) from a teacher's next-token distribution.

loss = alpha * T^2 * KL(teacher || student at temperature T) + (1 - alpha) * cross-entropy + beta * hidden distance

On-policy distillation (arXiv:2306.13649) takes the same loss, with alpha = 1, on completions that the student sampled.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras, rows_and_known
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, bind
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.objectives.objective import Stats, Terms, layer_loss
from maxdeck.kernels.cross_entropy import target_logprobs

if TYPE_CHECKING:
    from maxdeck.engine.jobs.kinds.distill import DistillConfig


def divergence(student: Array, teacher: Array, temperature: Array, config: "DistillConfig") -> Array:
    """Returns the divergence that distill_divergence names, over the last axis of the logits."""
    log_student, log_teacher = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    if config.distill_divergence == "forward":
        return _kl(log_teacher, log_student)
    if config.distill_divergence == "reverse":
        return _kl(log_student, log_teacher)
    beta = config.distill_jsd_beta
    log_mixture = jnp.logaddexp(log_teacher + math.log(beta), log_student + math.log(1 - beta))
    return beta * _kl(log_teacher, log_mixture) + (1 - beta) * _kl(log_student, log_mixture)


def _kl(log_p: Array, log_q: Array) -> Array:
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def hidden_distance(student: Array, teacher: Array, kind: str) -> Array:
    """Returns each token's mean squared error between hidden states if `kind` is "l2", or else 1 - their cosine."""
    student = student.astype(jnp.float32)
    teacher = teacher.astype(jnp.float32)
    if kind == "l2":
        return jnp.square(student - teacher).mean(-1)
    product = (student * teacher).sum(-1)
    return 1 - product * jax.lax.rsqrt(jnp.square(student).sum(-1) * jnp.square(teacher).sum(-1) + 1e-12)


@dataclass(frozen=True)
class Distillation:
    """Computes the distillation loss, from a live teacher or from its cached top-k logits."""

    config: "DistillConfig"
    steps: int
    teacher: Decoder | None  # It has no values. It is None if the batches carry the teacher's top-k ids and logits.
    vocabulary: int  # The number of ids that both models have. Beyond those, either table may have padding rows.

    def weights(self, batch: Batch | BatchWithExtras) -> Terms:
        """Returns each term's count, as for next-token prediction."""
        return NextToken().weights(rows_and_known(batch)[0])

    def loss(
        self, model: Decoder, frozen: Arrays, batch: Batch | BatchWithExtras, key: Array | None, step: Array
    ) -> tuple[Terms, Stats]:
        """Returns each term's sum. `frozen` holds the teacher's arrays."""
        rows, top_k = rows_and_known(batch)
        if key is None:  # Evaluation uses plain cross-entropy, for comparison with a student that is trained alone.
            return NextToken().loss(model, None, rows, None, step)
        ctx = Context(rows.tokens, rows.positions, rows.segments, key)
        return self._taught(model, frozen, rows, ctx, step, self._scheduled("alpha", step), top_k)

    def _taught(
        self, model: Decoder, frozen: Arrays, rows: Batch, ctx: Context, step: Array, alpha: Array, top_k: Any = None
    ) -> tuple[Terms, Stats]:
        temperature, beta = (self._scheduled(name, step) for name in ("temperature", "beta"))
        hidden, _, reports = model(ctx)
        teacher = bind(self.teacher, frozen) if self.teacher else None
        with jax.named_scope("teacher"):
            teacher_output = teacher(replace(ctx, key=None, routes=None)).hidden if teacher else top_k

        def chunk_losses(hidden: Array, targets: Array, teacher_output: Any) -> Array:
            logits = model.head.logits(hidden)
            if teacher:
                student_logits = logits[..., : self.vocabulary]
                teacher_logits = teacher.head.logits(teacher_output)[..., : self.vocabulary]
            else:
                student_logits = jnp.take_along_axis(logits, teacher_output[0], -1)
                teacher_logits = teacher_output[1].astype(jnp.float32)
            soft = temperature**2 * divergence(student_logits, teacher_logits, temperature, self.config)
            return jnp.stack([soft, -target_logprobs(logits, targets)], -1)

        losses = model.head.by_chunks(chunk_losses, rows.weights > 0, hidden, rows.targets, teacher_output)
        soft, hard = (losses * rows.weights[..., None]).sum((0, 1))
        parts = {"soft_loss": soft, "hard_loss": hard}
        total = alpha * soft + (1 - alpha) * hard
        if self.config.compares_hidden:
            distances = hidden_distance(hidden, teacher_output, self.config.distill_feature_loss_type)
            parts["hidden_loss"] = (distances * rows.weights).sum()
            total += beta * parts["hidden_loss"]
        averaged = {name: (x, rows.weights.sum()) for name, x in parts.items()}
        terms = {"next_token": total, **(layer_loss(reports) if ctx.key is not None else {})}
        return terms, Stats((rows.segments > 0).sum(), {}, reports, averaged)

    def _scheduled(self, name: str, step: Array) -> Array:
        start, end, shape = (getattr(self.config, f"distill_{name}{suffix}") for suffix in ("", "_end", "_schedule"))
        progress = jnp.clip(step / max(self.steps, 1), 0, 1)
        progress = (1 - jnp.cos(jnp.pi * progress)) / 2 if shape == "cosine" else progress
        return jnp.float32(start) if end is None else start + (end - start) * progress


@dataclass(frozen=True)
class OnPolicyDistillation(Distillation):
    """Computes the divergence from the teacher on RL's batches, in evaluation too."""

    def weights(self, batch: Any) -> Terms:
        """Returns each term's count: the completions' tokens, and all sequences' tokens."""
        rows, sampled = batch
        return {"next_token": rows.weights.sum(), "layer_loss": sampled.context(rows).sequence_counts.sum()}

    def loss(self, model: Decoder, frozen: Arrays, batch: Any, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        """Returns each term's sum. `frozen` holds the teacher's arrays."""
        rows, sampled = batch
        ctx = replace(sampled.context(rows), key=key, routes=sampled.routes)
        terms, stats = self._taught(model, frozen, rows, ctx, step, alpha=jnp.float32(1))
        averaged = {name: x for name, x in stats.averaged.items() if name != "hard_loss"}
        return terms, stats._replace(averaged=averaged | sampled.averaged())
