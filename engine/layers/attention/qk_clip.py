"""MuonClip's QK-clip (arXiv:2507.20534): a head whose scores grew too large has its projections shrunk."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context, Reports
from maxdeck.engine.parallel.statistics import PEAK
from maxdeck.kernels.attention import peak_scores

_NAME = "attention_score"


class ClipsScores(nnx.Module):
    """For an attention layer, which calls `watch` and gives `shrink`."""

    build: Build

    @property
    def clips(self) -> bool:
        return self.build.losses.use_qk_clip

    @abstractmethod
    def shrink(self, factors: Array) -> None:
        """Multiplies each head's scores by its factor, of [heads, 1]."""

    def watch(self, q: Array, k: Array, ctx: Context, scale: float, window: int | None = None) -> None:
        """The fused kernels keep their scores to themselves, so these are computed again."""
        if self.clips and ctx.key is not None:
            q, k = (self.build.layout.constrain(jax.lax.stop_gradient(x), "batch", None, "heads", None) for x in (q, k))
            ctx.report_peak(_NAME, scale * peak_scores(q, k, ctx.segments, window))

    def summary(self, stats: Reports) -> Reports:
        return {"max_attention_score": stats[PEAK + _NAME].max()} if self.clips else {}

    def after_step(self, stats: Reports) -> None:
        if self.clips:
            threshold = self.build.losses.qk_clip_threshold
            self.shrink(threshold / jnp.maximum(stats[PEAK + _NAME], threshold)[:, None])
