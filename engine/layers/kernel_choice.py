"""Which kernels serve a platform, and a trial of cuDNN before a run relies on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.layers.base import Build
from maxdeck.engine.notices import notice
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.attention_gpu import cudnn_attention
from maxdeck.kernels.grouped_matmul import GroupedKernel, Hopper, Megablox, Tiles
from maxdeck.kernels.low_precision import low_precision_matmul
from maxdeck.kernels.split_attention import xla_attention

Kernel = Callable[..., Array]


def default_attention(platform: str, dtype: str) -> str:
    return "splash" if platform == "tpu" else "cudnn" if (platform, dtype) == ("gpu", "bfloat16") else "xla"


def attention_kernel(build: Build, is_plain: bool = True) -> Kernel:
    """A plain layer has no sinks and no cap on its scores, which cuDNN cannot do."""
    if build.attention == "splash":
        from maxdeck.kernels.attention_tpu import splash_attention  # Pallas is slow to import.

        return partial(splash_attention, block=build.attention_block, interpret=build.layout.platform != "tpu")
    in_xla = partial(xla_attention, block=build.attention_block)
    kernels: dict[str, Kernel] = {
        "cudnn": partial(cudnn_attention, max_segments=build.max_segments) if is_plain else in_xla,
        "xla": in_xla,
        "reference": reference_attention,
    }
    return lambda *args, **kwargs: checkpoint_name(kernels[build.attention](*args, **kwargs), "context")


def grouped_kernel(build: Build) -> GroupedKernel:
    """Only the tiles take 8-bit arrays."""
    if build.quantization:
        return Tiles(build.expert_tile, partial(low_precision_matmul, form=build.quantization))
    if build.hopper_cores:
        return Hopper(build.hopper_cores)
    return Megablox(build.expert_tile) if build.layout.platform == "tpu" else Tiles(build.expert_tile)


def with_working_attention(build: Build, head_dim: int, window: int | None = None) -> Build:
    """What cuDNN accepts depends on the card, its own version and the head size: step down until a form agrees."""
    if build.attention == "splash" and build.layout.platform != "tpu":
        notice("attention=splash takes the TPU kernels. Here they run in interpret mode, which is very slow.")
    if build.attention != "cudnn":
        return build
    if (build.layout.platform, build.dtype) != ("gpu", "bfloat16"):
        raise InputError("attention=cudnn needs an NVIDIA GPU and dtype=bfloat16. Use attention=auto.")
    for candidate in dict.fromkeys([build, replace(build, max_segments=None)]):
        if (fault := disagreement(candidate, head_dim, window)) is None:
            return candidate
        instead = "a dense mask" if candidate.max_segments else "attention=xla"
        notice(f"cuDNN attention failed its trial ({fault}). Falling back to {instead}, which is slower.")
    return replace(build, attention="xla")


def disagreement(build: Build, head_dim: int, window: int | None) -> str | None:
    """Why the kernel's values or gradients differ from the reference's on a small input, if they do."""
    random = np.random.default_rng(0)
    q, k, v, slope = (jnp.asarray(random.normal(size=(2, 256, n, head_dim)), build.dtype) for n in (4, 2, 2, 4))
    rows = [np.repeat([1, 2, 0], [70, 150, 36]), np.ones(256, int)]
    segments = None if build.max_segments == 1 else jnp.asarray(np.stack(rows), jnp.int32)

    def outputs(kernel: Kernel) -> list[np.ndarray]:
        attend = partial(kernel, segments=segments, scale=head_dim**-0.5, window=window and min(window, 64))
        value, pull_back = jax.vjp(jax.jit(attend), q, k, v)
        return [np.asarray(x, np.float32) for x in (value, *pull_back(slope))]

    try:
        pairs = zip(outputs(attention_kernel(build)), outputs(reference_attention), strict=True)
    except Exception as error:  # A refusal may come from JAX, XLA or cuDNN, as any type.
        return first_line(error, 120)
    agrees = all(np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs) for ours, theirs in pairs)
    return None if agrees else "its results differ from the reference"
