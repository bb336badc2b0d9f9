"""Turns the compute keys into a `Build` for the available devices, for training and for inference."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import psutil
from flax import nnx

from maxdeck.engine.config.schema import Config
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.kernel_checks import with_working_kernels
from maxdeck.engine.layers.kernel_registry import default_name
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.mesh import Layout

BLOCK_SIZES = ("attention_block", "expert_tile", "loss_chunk_tokens")


def cpu_prefers_bfloat16() -> bool:
    """Returns whether a training step on this CPU is faster in bfloat16 than in float32.

    That needs AVX-512's bfloat16 instructions, as on Zen 4 or Sapphire Rapids and later. JAX 0.10 gains nothing from
    them, and JAX 0.12 about a fifth.
    """
    info = Path("/proc/cpuinfo")
    has_instructions = info.exists() and "avx512_bf16" in info.read_text().split()
    is_restricted = re.search(r"--xla_cpu_max_isa=(?!AVX512_BF16|AMX)", os.environ.get("XLA_FLAGS", "")) is not None
    return has_instructions and not is_restricted and jax.__version_info__ >= (0, 12)


def make_build(config: Config, layout: Layout, max_segments: int | None) -> Build:
    """Returns the `Build` for a config whose dtypes are resolved."""
    compute = config.compute
    assert compute.dtype and compute.weight_dtype
    build = Build(
        layout,
        compute.dtype,
        compute.weight_dtype,
        "xla",
        max_segments,
        bool(compute.scan_layers),
        compute.remat_policy or "none",
        compute.dropout_rate if compute.enable_dropout else 0.0,
        **compute.model_dump(include={"quantization", *BLOCK_SIZES}),
        dropout_type=compute.dropout_type or "branch",
        losses=config.losses,
        parallel=config.parallel,
        custom_remat=config.custom_remat,
        kernels=config.kernels,
        row_length=config.data.max_target_length,
    )
    return replace(build, attention=compute.attention or default_name(build, "attention"))


def with_tested_kernels(build: Build, model_spec: ModelSpec) -> Build:
    """Returns `build` with the kernels that pass their start-up checks at this model's sizes."""
    if build.attention == "cudnn" and any(x.sinks or getattr(x, "cap", None) for x in model_spec.attentions()):
        notice(
            "cuDNN does not support this model's attention sinks or logit softcap. "
            "Those layers use attention=xla, which is slower."
        )
    if build.attention == "cudnn" and build.max_segments is None:
        notice(
            "With max_segments_per_seq=-1, cuDNN needs a dense mask, whose memory is quadratic in the length and which "
            "is several times slower. Set it to the most documents that a row may hold, such as 32."
        )
    sizes = model_spec.attention_sizes()
    cases = defaultdict[str, set[Any]](set, attention=sizes)
    if build.parallel.context_parallel_strategy == "ring" and build.layout.ways("length") > 1:
        cases["ring_attention_kernel"] = {(head, value) for head, value, window in sizes if not window}
    for _, module in nnx.iter_modules(model_spec.build(replace(build, scan_layers=True, stages=1))):
        for key, case in getattr(module, "kernel_cases", tuple)():
            cases[key].add(case)
    return with_working_kernels(build, cases)


def device_memory_bytes(layout: Layout) -> float:
    """Returns the memory of one device. Simulated CPU devices share the host's memory equally."""
    if layout.platform == "cpu":
        return psutil.virtual_memory().total / layout.mesh.size
    return getattr(layout.device, "device_memory_bytes_limit", None) or layout.device.memory_stats()["bytes_limit"]
