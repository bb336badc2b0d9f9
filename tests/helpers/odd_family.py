"""A family that uses every seam: an odd first layer, a pattern of two, a layer left over, a loss and a buffer."""

from dataclasses import replace

import jax.numpy as jnp

from maxdeck.families import AttentionShape, Block, DecoderShape, Family, LayerShape, MlpShape, NormShape


def read(hf):
    norm = NormShape(hf.get("hidden_size"), hf.get("rms_norm_eps", 1e-6))
    full = LayerShape(AttentionShape.read(hf), MlpShape.read(hf), norm)
    windowed = replace(full, attention=replace(full.attention, window=3))
    first = replace(full, mlp=replace(full.mlp, hidden=16, gated=False))
    rest = [(windowed, full)[index % 2] for index in range(hf.get("num_hidden_layers") - 1)]
    return DecoderShape.read(hf, (first, *rest), norm)


class CenteringBlock(Block):
    """Subtracts a running mean of its output, and is fined for that output's size."""

    def __init__(self, shape, build):
        super().__init__(shape, build)
        self.center = build.buffer(embed=shape.norm.size)

    def __call__(self, x, ctx, cache):
        x, cache = super().__call__(x, ctx, cache)
        real = x * (ctx.segments > 0)[..., None]
        ctx.report("total", real.sum((0, 1)))
        ctx.report("tokens", (ctx.segments > 0).sum())
        ctx.report_loss("size", 0.01 * jnp.square(real).mean(-1).sum())
        return x - self.center[...].astype(x.dtype), cache

    def after_step(self, stats):
        self.center[...] += 0.5 * stats["total"] / stats["tokens"]


FAMILY = Family("odd", read, CenteringBlock, weights={})
