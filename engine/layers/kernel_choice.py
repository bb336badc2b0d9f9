"""Chooses the kernels for a platform, and tests a GPU's kernels against the reference before a run relies on them."""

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
from maxdeck.kernels.flash_attention import xla_attention
from maxdeck.kernels.grouped_matmul import (
    GroupedKernel,
    Hopper,
    Megablox,
    TiledMatmul,
    grouped_product,
    reference_matmul,
)
from maxdeck.kernels.low_precision import low_precision_matmul

Kernel = Callable[..., Array]


def default_attention(platform: str, dtype: str) -> str:
    """Returns the kernel that `attention=auto` stands for."""
    if platform == "tpu":
        return "splash"
    return "cudnn" if (platform, dtype) == ("gpu", "bfloat16") else "xla"


def attention_kernel(build: Build, is_plain: bool = True) -> Kernel:
    """Returns the causal attention kernel for `build`.

    `is_plain` means that the layer has no attention sinks and no logit softcap. Other layers cannot use cuDNN.
    """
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
    """Returns the grouped matmul kernel for `build`. Only the XLA kernel supports quantization."""
    if build.quantization:
        return TiledMatmul(build.expert_tile, partial(low_precision_matmul, quantization=build.quantization))
    if build.hopper_cores:
        return Hopper(build.hopper_cores)
    return Megablox(build.expert_tile) if build.layout.platform == "tpu" else TiledMatmul(build.expert_tile)


def with_working_attention(build: Build, head_dim: int, window: int | None = None) -> Build:
    """Returns `build` with the fastest attention kernel that passes a self-test.

    What cuDNN accepts depends on the GPU, its own version and the head size, so this falls back one step at a time.
    """
    if build.attention == "splash" and build.layout.platform != "tpu":
        notice("attention=splash uses the TPU kernels. Without a TPU they run in interpret mode, which is very slow.")
    if build.attention != "cudnn":
        return build
    if (build.layout.platform, build.dtype) != ("gpu", "bfloat16"):
        raise InputError("attention=cudnn needs an NVIDIA GPU and dtype=bfloat16. Use attention=auto.")
    for candidate in dict.fromkeys([build, replace(build, max_segments=None)]):
        if (fault := attention_self_test(candidate, head_dim, window)) is None:
            return candidate
        instead = "a dense mask" if candidate.max_segments else "attention=xla"
        notice(f"cuDNN attention failed its self-test ({fault}). Falling back to {instead}, which is slower.")
    return replace(build, attention="xla")


def with_working_experts(build: Build) -> Build:
    """Returns `build` with the Hopper grouped matmul enabled, if it passes a self-test.

    Pallas's GPU back end changes with each JAX release. The kernel is used only together with cuDNN attention.
    """
    device = build.layout.device
    if build.attention != "cudnn" or build.quantization or build.expert_tile or device.compute_capability != "9.0":
        return build
    groups = jnp.asarray(np.random.default_rng(0).choice([0, 1, 1, 3, 4], 600), jnp.int32)
    fast = partial(grouped_product, Hopper(device.core_count))
    plain = reference_matmul
    if fault := _fault(partial(fast, groups=groups), partial(plain, groups=groups), (600, 384), (4, 384, 256)):
        notice(f"The MoE kernel for this GPU failed its self-test ({fault}). Falling back to XLA, which is slower.")
    return build if fault else replace(build, hopper_cores=device.core_count)


def attention_self_test(build: Build, head_dim: int, window: int | None) -> str | None:
    """Tests the attention kernel of `build` on small packed rows. Returns why it failed, or None if it passed."""
    rows = [np.repeat([1, 2, 0], [70, 150, 36]), np.ones(256, int)]
    segments = None if build.max_segments == 1 else jnp.asarray(np.stack(rows), jnp.int32)
    options = {"segments": segments, "scale": head_dim**-0.5, "window": window and min(window, 64)}
    fast, plain = (partial(kernel, **options) for kernel in (attention_kernel(build), reference_attention))
    return _fault(fast, plain, *((2, 256, heads, head_dim) for heads in (4, 2, 2)))


def _fault(fast: Kernel, reference: Kernel, *shapes: tuple[int, ...]) -> str | None:
    """Compares a kernel's values and gradients with the reference's in bfloat16. Returns what is wrong, or None."""

    def random_array(seed: int, shape: tuple[int, ...]) -> Array:
        return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16))

    def outputs(kernel: Kernel) -> list[np.ndarray]:
        def value_and_vjp(*inputs: Array) -> tuple[Array, ...]:
            value, pull_back = jax.vjp(kernel, *inputs)
            return value, *pull_back(random_array(len(shapes), value.shape))

        return [
            np.asarray(x, np.float32) for x in jax.jit(value_and_vjp)(*map(random_array, range(len(shapes)), shapes))
        ]

    try:
        pairs = zip(outputs(fast), outputs(reference), strict=True)
    except Exception as error:  # A refusal may come from JAX, XLA or cuDNN, as any type.
        return first_line(error, 120)
    agrees = all(np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs) for ours, theirs in pairs)
    return None if agrees else "its results differ from the reference"
