"""Defines MuonClip's QK-Clip (arXiv:2507.20534), which rescales the projections of heads whose scores grow too large.

After each step, a head's scores are multiplied by min(1, threshold / its largest score).
"""

from abc import abstractmethod

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context, Reports
from maxdeck.engine.parallel.statistics import PEAK
from maxdeck.kernels.attention import max_attention_scores

ATTENTION_SCORE = "attention_score"


class QkClipAttention(nnx.Module):
    """Adds QK-Clip to an attention layer, which must call `watch` and implement `shrink`."""

    build: Build

    @property
    def clips(self) -> bool:
        """Returns whether QK-Clip applies to this layer."""
        return self.build.losses.use_qk_clip

    @abstractmethod
    def shrink(self, factors: Array) -> None:
        """Rescales the projections so that each head's scores are multiplied by its entry of `factors` [heads, 1]."""

    @jax.named_scope("max_logit")
    def watch(self, q: Array, k: Array, ctx: Context, scale: float, window: int | None = None) -> None:
        """Reports each head's largest score, for QK-Clip or the layer probe. Fused kernels do not expose scores."""
        if (self.clips or ctx.shown is not None) and ctx.key is not None:
            q, k = (self.build.layout.constrain(jax.lax.stop_gradient(x), "batch", None, "heads", None) for x in (q, k))
            ctx.report_peak(ATTENTION_SCORE, scale * max_attention_scores(q, k, ctx.attention_segments, window))

    def summary(self, stats: Reports) -> Reports:
        """Returns the largest score of any head, for the log."""
        return {"max_attention_score": stats[PEAK + ATTENTION_SCORE].max()} if self.clips else {}

    def after_step(self, stats: Reports) -> None:
        """Rescales the heads whose largest score exceeded the threshold."""
        if self.clips:
            threshold = self.build.losses.qk_clip_threshold
            self.shrink(threshold / jnp.maximum(stats[PEAK + ATTENTION_SCORE], threshold)[:, None])
