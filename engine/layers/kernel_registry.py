"""Lists the implementations of each operation that has a kernel, fastest first, and gives a layer the one in use.

A config key names an implementation. If it is not set, the first default that supports the job is used.
`kernel_checks` tests that one at start-up, and moves down the list if it fails.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.layers.base import Build
from maxdeck.engine.parallel import expert_parallel
from maxdeck.engine.parallel.xla_flags import flags_in_effect
from maxdeck.engine.plan.hardware import chip_of_kind
from maxdeck.kernels import hyper_connections
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.attention_gpu import cudnn_attention
from maxdeck.kernels.delta_rule import chunked_delta_rule, recurrent_delta_rule
from maxdeck.kernels.flash_attention import xla_attention
from maxdeck.kernels.grouped_matmul import GroupedKernel, TiledMatmul
from maxdeck.kernels.grouped_matmul_tpu import Megablox, TpuLimits
from maxdeck.kernels.low_precision import low_precision_matmul
from maxdeck.kernels.paged_attention import (
    ACCELERATOR_SIZES,
    CPU_SIZES,
    Pages,
    Queries,
    blockwise_paged_attention,
    reference_paged_attention,
)

Kernel = Callable[..., Array]
_NEWER_TPUS = ("v6e", "7x")  # By default a kernel gets 32 MiB of VMEM instead of 16. The matrix unit is 256 wide.
_SAFE_BLOCK = 512


class Implementation(NamedTuple):
    """Describes one way to compute an operation."""

    name: str  # The value of the operation's key.
    is_default: Callable[[Build], bool] = lambda build: True
    lacks: Callable[[Build], str | None] = lambda build: None  # Returns what it needs and the job does not have.
    variant: str = ""  # How it differs from the previous entry, which has the same name.
    changed: Callable[[Build], Build] = lambda build: build  # Applies the variant.
    is_plain: bool = False  # It uses only XLA's own operations, and so is not checked at start-up.


class Operation(NamedTuple):
    """Holds an operation's name in the run's log, and its implementations."""

    title: str
    implementations: tuple[Implementation, ...]


def _is_on_tpu(build: Build) -> bool:
    return build.layout.platform == "tpu"


def _has_splash(build: Build) -> bool:
    return build.attention == "splash"


def _cudnn_lacks(build: Build) -> str | None:
    return None if (build.layout.platform, build.dtype) == ("gpu", "bfloat16") else "an NVIDIA GPU and dtype=bfloat16"


def _hopper_lacks(build: Build) -> str | None:
    is_hopper = getattr(build.layout.device, "compute_capability", None) == "9.0"
    is_supported = is_hopper and build.dtype == "bfloat16" and not build.quantization
    return None if is_supported else "an H100 or H200, dtype=bfloat16 and no quantization"


def _megablox_lacks(build: Build) -> str | None:
    if not build.quantization:
        return None
    chip = chip_of_kind(build.layout.device.device_kind)
    if not (_is_on_tpu(build) and chip and build.quantization in chip.formats):
        return f"a TPU that multiplies {build.quantization}, or no quantization"
    return None if find_spec("tokamax") else "Tokamax for quantization, which maxdeck's tpu extra installs"


def _ragged_lacks(build: Build) -> str | None:
    return "a TPU or a GPU" if build.layout.platform == "cpu" else None


def _triton_lacks(build: Build) -> str | None:
    return "a GPU" if _is_on_tpu(build) else None


def _streams_lack(build: Build) -> str | None:
    return "more VMEM than a TPU v4 has" if "v4" in build.layout.device.device_kind else None


def _with_kernel_keys(build: Build, **keys: Any) -> Build:
    return replace(build, kernels=build.kernels.model_copy(update=keys))


def _with_small_blocks(build: Build) -> Build:
    keys = {name: None for name, _ in build.kernels if name.startswith("sa_")} | {"sa_use_fused_bwd_kernel": False}
    return _with_kernel_keys(replace(build, attention_block=_SAFE_BLOCK), **keys)


def _with_small_tiles(build: Build) -> Build:
    return _with_kernel_keys(build, **{name: _SAFE_BLOCK for name, _ in build.kernels if "_tile_" in name})


_SPLASH = Implementation("splash", _is_on_tpu)
_CUDNN = Implementation("cudnn", lacks=_cudnn_lacks)
_MEGABLOX = Implementation("megablox", lambda x: _is_on_tpu(x) and _has_splash(x), _megablox_lacks)
_PALLAS = Implementation("pallas", _has_splash)
_XLA = Implementation("xla", is_plain=True)

OPERATIONS = {  # By their config keys.
    "attention": Operation(
        "attention",
        (
            _SPLASH,
            _SPLASH._replace(variant=f"with blocks of {_SAFE_BLOCK}", changed=_with_small_blocks),
            _CUDNN,
            _CUDNN._replace(variant="with a dense mask", changed=partial(replace, max_segments=None)),
            _XLA,
            Implementation("reference", is_plain=True),
        ),
    ),
    "ring_attention_kernel": Operation("ring attention", (_SPLASH._replace(is_default=_has_splash), _XLA)),
    "expert_kernel": Operation(
        "experts",
        (
            _MEGABLOX,
            _MEGABLOX._replace(variant=f"with tiles of {_SAFE_BLOCK}", changed=_with_small_tiles),
            Implementation("hopper", lambda build: build.attention == "cudnn", _hopper_lacks),
            Implementation("tiles", is_plain=True),
        ),
    ),
    # On GPUs, XLA's ragged all-to-all is reported to be slower than the padded one, which sends only a little more.
    "expert_exchange": Operation(
        "all-to-all", (Implementation("ragged", _is_on_tpu, _ragged_lacks), Implementation("padded", is_plain=True))
    ),
    "delta_rule_kernel": Operation(
        "delta rule",
        (
            _PALLAS,
            Implementation("chunked", lambda build: build.attention != "reference", is_plain=True),
            Implementation("reference", is_plain=True),
        ),
    ),
    "paged_attention_kernel": Operation(
        "paged attention",
        (
            Implementation("ragged", _has_splash, lambda build: None if _is_on_tpu(build) else "a TPU"),
            Implementation(
                "triton", lambda build: build.layout.platform == "gpu" and build.attention != "reference", _triton_lacks
            ),
            Implementation("xla", lambda build: build.attention != "reference", is_plain=True),
            Implementation("reference", is_plain=True),
        ),
    ),
    "hyper_connection_kernel": Operation("hyper-connections", (_PALLAS._replace(lacks=_streams_lack), _XLA)),
}


def default_name(build: Build, key: str) -> str:
    """Returns the implementation that is used if the operation's key is not set."""
    return next(x.name for x in OPERATIONS[key].implementations if x.is_default(build) and not x.lacks(build))


def name_in_use(build: Build, key: str) -> str:
    """Returns the name of the operation's implementation."""
    return build.attention if key == "attention" else getattr(build.kernels, key) or default_name(build, key)


def with_name(build: Build, key: str, name: str) -> Build:
    """Returns `build` with the operation's key set to this implementation."""
    return replace(build, attention=name) if key == "attention" else _with_kernel_keys(build, **{key: name})


def logged(build: Build, key: str) -> tuple[str, str]:
    """Returns the operation and its implementation, as an entry of a module's `kernel_names`."""
    return OPERATIONS[key].title, name_in_use(build, key)


def _is_newer_tpu(build: Build) -> bool:
    chip = chip_of_kind(build.layout.device.device_kind)
    return chip is not None and chip.name in _NEWER_TPUS


def _splash_kernel(name: str, build: Build) -> Kernel:
    from maxdeck.kernels import attention_tpu  # Pallas is slow to import.

    largest = 2048 if _is_newer_tpu(build) else 1024
    blocks = attention_tpu.SplashBlocks(build.attention_block, largest, build.kernels.splash_sizes())
    return partial(getattr(attention_tpu, name), blocks=blocks, interpret=not _is_on_tpu(build))


def attention_kernel(build: Build, is_plain: bool = True) -> Kernel:
    """Returns the causal attention kernel.

    `is_plain` means that the layer has no attention sinks and no logit softcap. Other layers cannot use cuDNN.
    """
    if build.attention == "splash":
        return _splash_kernel("splash_attention", build)
    in_xla = partial(xla_attention, block=build.attention_block)
    is_mapped = any(build.layout.mesh.shape[axis] > 1 for axis in ("pipeline", "diloco"))
    kernels: dict[str, Kernel] = {
        "cudnn": partial(cudnn_attention, max_segments=build.max_segments, is_mapped=is_mapped) if is_plain else in_xla,
        "xla": in_xla,
        "reference": reference_attention,
    }
    if build.attention == "cudnn" and is_plain and not is_mapped:
        return kernels["cudnn"]  # A remat policy keeps this kernel's own results: see `Stack`.
    return lambda *args, **kwargs: checkpoint_name(kernels[build.attention](*args, **kwargs), "context")


def ring_attention_kernel(build: Build) -> Kernel | None:
    """Returns the fused kernel for ring attention without a window, or None if there is none."""
    is_fused = name_in_use(build, "ring_attention_kernel") == "splash"
    return _splash_kernel("splash_ring_attention", build) if is_fused else None


def paged_attention_kernel(build: Build, name: str, window: int | None = None, is_causal: bool = True) -> Kernel:
    """Returns the kernel `name` for attention over a paged cache. It leaves the arrays that it does not support to XLA.

    `is_causal` means that each token attends to itself and to the tokens before it, as far as the sliding `window`.
    """
    platform = build.layout.platform

    def attend(q: Array, pages: Pages, queries: Queries, sinks: Array | None, **options: Any) -> Array:
        kernel: Kernel = partial(blockwise_paged_attention, sizes=CPU_SIZES if platform == "cpu" else ACCELERATOR_SIZES)
        if name == "ragged" and is_causal:
            from maxdeck.kernels import paged_attention_tpu as tpu  # Pallas is slow to import.

            if tpu.is_supported(q, pages, sinks):
                kernel = partial(tpu.ragged_paged_attention, window=window)
        elif name == "triton":
            from maxdeck.kernels import paged_attention_gpu as gpu

            if gpu.is_supported(q, pages, sinks):
                kernel = partial(gpu.triton_paged_attention, interpret=platform != "gpu")
        return kernel(q, pages, queries, sinks, **options)

    return reference_paged_attention if name == "reference" else attend


def grouped_kernel(build: Build, projection: str = "wi") -> GroupedKernel:
    """Returns the grouped matmul of the experts' input projections (`wi`) or of their output projection (`wo`)."""
    name = name_in_use(build, "expert_kernel")
    if name == "hopper":
        from maxdeck.kernels.grouped_matmul_gpu import HopperMatmul  # Pallas is slow to import.

        return HopperMatmul(build.layout.device.core_count)
    if name == "megablox":
        rows = {(matmul, "rows"): build.expert_tile for matmul in ("fwd", "dlhs", "drhs") if build.expert_tile}
        given = rows | build.kernels.tile_sizes(projection)
        return Megablox(_tpu_limits(build), given, build.quantization, interpret=not _is_on_tpu(build))
    if build.quantization:
        return TiledMatmul(build.expert_tile, partial(low_precision_matmul, quantization=build.quantization))
    return TiledMatmul(build.expert_tile)


def _tpu_limits(build: Build) -> TpuLimits:
    chip = chip_of_kind(build.layout.device.device_kind)
    if not (chip and chip.tflops and _is_on_tpu(build)):
        return TpuLimits()
    limits = TpuLimits(chip.tflops * 1e12, chip.bandwidth * 1e9)
    if _is_newer_tpu(build):
        limits = limits._replace(vmem=32 * 2**20, matrix_unit=256)
    raised = re.findall(r"--xla_tpu_scoped_vmem_limit_kib=(\d+)", " ".join(flags_in_effect("tpu")))
    return limits._replace(vmem=max(int(raised[-1]) * 1024, 4 * 2**20)) if raised else limits


def exchange_kernel(build: Build) -> Kernel:
    """Returns the all-to-all that moves rows between the shards of the experts."""
    is_ragged = name_in_use(build, "expert_exchange") == "ragged"
    return expert_parallel.ragged_exchange if is_ragged else expert_parallel.padded_exchange


def delta_rule_kernel(build: Build, decays_by_channel: bool = False) -> Callable[..., tuple[Array, Array]]:
    """Returns the delta rule's kernel. The Pallas kernel takes only one decay for each head."""
    name = name_in_use(build, "delta_rule_kernel")
    if name != "pallas" or decays_by_channel:
        return recurrent_delta_rule if name == "reference" else chunked_delta_rule
    from maxdeck.kernels.delta_rule_tpu import pallas_delta_rule  # Pallas is slow to import.

    return partial(pallas_delta_rule, dtype=jnp.dtype(build.dtype), interpret=not _is_on_tpu(build))


def hyper_connection_kernel(build: Build, name: str) -> Callable[..., Any]:
    """Returns the kernel `read_streams` or `merge_streams`."""
    if name_in_use(build, "hyper_connection_kernel") == "xla":
        return getattr(hyper_connections, name)
    from maxdeck.kernels import hyper_connections_tpu  # Pallas is slow to import.

    return partial(getattr(hyper_connections_tpu, name), interpret=not _is_on_tpu(build))
