"""Defines Wan 2.1's causal video VAE. No frame depends on a later one, so clips go through in chunks of fixed size.

Arrays are [batch, frames, height, width, channels]. The first frame has a latent frame of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Table, Under
from maxdeck.kernels.full_attention import blockwise_attention

Sides = tuple[int, int, int]
Stage = tuple[str, Callable[[Build], nnx.Module]]  # Its name in diffusers, and the function that creates it.
_POINT = (1, 1, 1)
_CUBE = (3, 3, 3)
_IN_SPACE = (1, 3, 3)
_IN_TIME = (3, 1, 1)


@dataclass
class FrameCache:
    """Holds the last frames that each causal convolution saw of the previous chunk, in the order of their calls."""

    before: list[Array] | None = None
    after: list[Array] = field(default_factory=list)

    @property
    def is_first(self) -> bool:
        """Returns whether this is the clip's first chunk."""
        return self.before is None

    def joined(self, x: Array, frames: int) -> Array:
        """Prepends that many earlier `frames` to x, which are zeros in the first chunk, and saves its last ones."""
        if self.before is None:
            x = jnp.pad(x, [(0, 0), (frames, 0), (0, 0), (0, 0), (0, 0)])
        else:
            x = jnp.concatenate([self.before[len(self.after)], x], 1)
        self.after.append(x[:, -frames:])
        return x


class Convolution(nnx.Module):
    """Computes a 3D convolution that is causal in time."""

    def __init__(self, inputs: int, outputs: int, sides: Sides, build: Build, strides: Sides = _POINT) -> None:
        self.sides = sides
        self.strides = strides
        axes = dict(zip(("frames", "rows", "columns"), sides, strict=True), inputs=inputs, outputs=outputs)
        self.kernel = replace(build, init_std=(inputs * math.prod(sides)) ** -0.5).weight("convolution", None, **axes)
        self.bias = build.weight("bias", 0.0, outputs=outputs)

    def __call__(self, x: Array, cache: FrameCache | None = None) -> Array:
        """Convolves x. With a `cache`, the output has as many frames as the input."""
        x = cache.joined(x, self.sides[0] - 1) if cache and self.sides[0] > 1 else x
        margin = (self.sides[1] // 2 if self.strides[1] == 1 else 0, self.sides[1] // 2)
        # A window's frames go side by side as channels, since XLA's 3D convolution is many times slower on a CPU.
        windows = x.shape[1] - self.sides[0] + 1
        x = jnp.concatenate([x[:, n : n + windows : self.strides[0]] for n in range(self.sides[0])], -1)
        kernel = jnp.concatenate(jnp.unstack(self.kernel[...].astype(x.dtype)), 2)
        images = x.reshape(-1, *x.shape[2:])
        axes = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(images, kernel, self.strides[1:], [margin] * 2, dimension_numbers=axes)
        return y.reshape(*x.shape[:2], *y.shape[1:]) + self.bias[...].astype(x.dtype)


def _norm(width: int, build: Build) -> Norm:
    return Norm(NormShape(width, 1e-24), build)


class Activation(nnx.Module):
    """Applies RMSNorm and then SiLU."""

    def __init__(self, width: int, build: Build) -> None:
        self.norm = _norm(width, build)

    def __call__(self, x: Array, cache: FrameCache | None = None) -> Array:
        return jax.nn.silu(self.norm(x))


class Residual(nnx.Module):
    """Computes a residual block of two convolutions."""

    def __init__(self, inputs: int, outputs: int, build: Build) -> None:
        self.before_first = Activation(inputs, build)
        self.first = Convolution(inputs, outputs, _CUBE, build)
        self.before_second = Activation(outputs, build)
        self.second = Convolution(outputs, outputs, _CUBE, build)
        self.shortcut = Convolution(inputs, outputs, _POINT, build) if inputs != outputs else None

    def __call__(self, x: Array, cache: FrameCache) -> Array:
        y = self.second(self.before_second(self.first(self.before_first(x), cache)), cache)
        return y + (x if self.shortcut is None else self.shortcut(x))


class FrameAttention(nnx.Module):
    """Adds single-head self-attention within each frame."""

    def __init__(self, width: int, build: Build) -> None:
        self.frame_norm = _norm(width, build)
        self.qkv = Convolution(width, 3 * width, _POINT, build)
        self.out = Convolution(width, width, _POINT, build)

    def __call__(self, x: Array, cache: FrameCache) -> Array:
        qkv = self.qkv(self.frame_norm(x)).reshape(math.prod(x.shape[:2]), -1, 3, x.shape[-1])
        q, k, v = jnp.split(qkv, 3, 2)
        return x + self.out(blockwise_attention(q, k, v).reshape(x.shape))


class Downsample(nnx.Module):
    """Halves the height and width, and with `in_time` the number of frames after the first."""

    def __init__(self, width: int, in_time: bool, build: Build) -> None:
        self.space = Convolution(width, width, _IN_SPACE, build, (1, 2, 2))
        self.time = Convolution(width, width, _IN_TIME, build, (2, 1, 1)) if in_time else None

    def __call__(self, x: Array, cache: FrameCache) -> Array:
        x = self.space(x)
        if self.time is None:
            return x
        joined = cache.joined(x, 1)
        return x if cache.is_first else self.time(joined)


class Upsample(nnx.Module):
    """Doubles the height and width, and with `in_time` the number of frames after the first."""

    def __init__(self, width: int, in_time: bool, build: Build) -> None:
        self.time = Convolution(width, 2 * width, _IN_TIME, build) if in_time else None
        self.space = Convolution(width, width // 2, _IN_SPACE, build)

    def __call__(self, x: Array, cache: FrameCache) -> Array:
        if self.time is not None and cache.is_first:
            cache.joined(jnp.zeros_like(x), 2)  # The first frame stays single, and later ones do not see it here.
        elif self.time is not None:
            x = jnp.stack(jnp.split(self.time(x, cache), 2, -1), 2).reshape(len(x), -1, *x.shape[2:])
        return self.space(x.repeat(2, 2).repeat(2, 3))


@dataclass(frozen=True)
class VaeShape:
    """Describes the VAE."""

    widths: tuple[int, ...]  # The channels at each resolution, from the finest.
    first_width: int
    blocks: int
    halves_time: tuple[bool, ...]
    mean: tuple[float, ...]  # This and `std` are for each channel of the latents.
    std: tuple[float, ...]

    @staticmethod
    def read(hf: HfConfig) -> "VaeShape":
        """Reads the VAE's diffusers config."""
        base = hf.get("base_dim")
        factors = hf.get("dim_mult", [])
        channels = hf.get("z_dim")
        built = {"is_residual": False, "patch_size": None, "attn_scales": [], "decoder_base_dim": base}
        for name, value in (built | {"in_channels": 3, "out_channels": 3}).items():
            hf.require(name, value)
        lengths = {"temperal_downsample": len(factors) - 1, "latents_mean": channels, "latents_std": channels}
        if wrong := [name for name, length in lengths.items() if len(hf.get(name, [])) != length]:
            raise InputError(f"In the VAE's config, the length of {wrong[0]} does not fit dim_mult and z_dim. Fix it.")
        lists = (tuple(hf.get(name, [])) for name in lengths)
        return VaeShape(tuple(base * n for n in factors), base, hf.get("num_res_blocks"), *lists)

    def _middle(self, half: str) -> Iterator[Stage]:
        width = self.widths[-1]
        yield f"{half}.mid_block.resnets.0", partial(Residual, width, width)
        yield f"{half}.mid_block.attentions.0", partial(FrameAttention, width)
        yield f"{half}.mid_block.resnets.1", partial(Residual, width, width)

    def encoder(self) -> Iterator[Stage]:
        """Yields the encoder's stages in order."""
        width = self.first_width
        moments = 2 * len(self.mean)
        down = list[Callable[[Build], nnx.Module]]()
        yield "encoder.conv_in", partial(Convolution, 3, width, _CUBE)
        for level, wider in enumerate(self.widths):
            down += [partial(Residual, wider if n else width, wider) for n in range(self.blocks)]
            down += [partial(Downsample, wider, in_time) for in_time in self.halves_time[level : level + 1]]
            width = wider
        yield from ((f"encoder.down_blocks.{n}", make) for n, make in enumerate(down))
        yield from self._middle("encoder")
        yield "encoder.norm_out", partial(Activation, width)
        yield "encoder.conv_out", partial(Convolution, width, moments, _CUBE)
        yield "quant_conv", partial(Convolution, moments, moments, _POINT)

    def decoder(self) -> Iterator[Stage]:
        """Yields the decoder's stages in order."""
        width = self.widths[-1]
        channels = len(self.mean)
        yield "post_quant_conv", partial(Convolution, channels, channels, _POINT)
        yield "decoder.conv_in", partial(Convolution, channels, width, _CUBE)
        yield from self._middle("decoder")
        for level, own in enumerate(self.widths[::-1]):
            for n in range(self.blocks + 1):
                yield f"decoder.up_blocks.{level}.resnets.{n}", partial(Residual, own if n else width, own)
            for in_time in self.halves_time[::-1][level : level + 1]:
                yield f"decoder.up_blocks.{level}.upsamplers.0", partial(Upsample, own, in_time)
            width = own // 2
        yield "decoder.norm_out", partial(Activation, self.widths[0])
        yield "decoder.conv_out", partial(Convolution, self.widths[0], 3, _CUBE)


class Vae(nnx.Module):
    """Converts between clips and their latents."""

    def __init__(self, shape: VaeShape, build: Build) -> None:
        self.shape = shape
        self.build = build
        self.encoder = nnx.List([make(build) for _, make in shape.encoder()])
        self.decoder = nnx.List([make(build) for _, make in shape.decoder()])

    def encode(self, pixels: Array) -> Array:
        """Returns the standardized mean of the posterior, for pixels in [-1, 1]."""
        moments = self._in_chunks(self.encoder, pixels, 2 ** sum(self.shape.halves_time))
        return (moments[..., : len(self.shape.mean)] - np.array(self.shape.mean)) / np.array(self.shape.std)

    def decode(self, latents: Array) -> Array:
        """Returns the pixels for standardized latents. They may fall slightly outside [-1, 1]."""
        return self._in_chunks(self.decoder, latents * np.array(self.shape.std) + np.array(self.shape.mean), 1)

    def _in_chunks(self, stages: nnx.List, x: Array, frames: int) -> Array:
        def run(before: list[Array] | None, x: Array) -> tuple[list[Array], Array]:
            cache = FrameCache(before)
            for stage in stages:
                x = self.build.layout.constrain(stage(x, cache), "batch", None, None, None, None)
            return cache.after, x

        x = x.astype(self.build.dtype)
        before, first = run(None, x[:, :1])
        if x.shape[1] == 1:
            return first
        _, rest = jax.lax.scan(run, before, x[:, 1:].reshape(len(x), -1, frames, *x.shape[2:]).swapaxes(0, 1))
        return jnp.concatenate([first, rest.swapaxes(0, 1).reshape(len(x), -1, *first.shape[2:])], 1)


def _convolution(ours: str, theirs: str, sides: str = "t h w") -> Under:
    return Under(ours, theirs, Row("kernel", "weight", f"out in {sides} -> t h w in out"), Row("bias", "bias"))


_ANY_STAGE: tuple[Row | Under, ...] = (  # Rows for parameters that a stage lacks are skipped.
    _convolution("", ""),
    *map(_convolution, ("first", "second", "shortcut", "time"), ("conv1", "conv2", "conv_shortcut", "time_conv")),
    *map(partial(_convolution, sides="(t h) w"), ("space", "qkv", "out"), ("resample.1", "to_qkv", "proj")),
    Row("norm.scale", "gamma", "width 1 1 1 -> width"),
    Row("before_{first,second}.norm.scale", "norm{1,2}.gamma", "width 1 1 1 -> width"),
    Row("frame_norm.scale", "norm.gamma", "width 1 1 -> width"),
)


def weights(shape: VaeShape) -> Table:
    """Returns the VAE's weight table, with diffusers' names."""
    halves = {"encoder": shape.encoder(), "decoder": shape.decoder()}
    return Table(
        *(Under(f"{half}.{n}", theirs, *_ANY_STAGE) for half in halves for n, (theirs, _) in enumerate(halves[half]))
    )
