"""Turns the compute keys into a `Build` for the available devices, for training and for inference."""

import time
from pathlib import Path

import jax
import jax.numpy as jnp
import psutil

from maxdeck.engine.config.schema import Config
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.layers.kernel_choice import default_attention, with_working_attention, with_working_experts
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.mesh import Layout

BLOCK_SIZES = ("attention_block", "expert_tile", "loss_chunk_tokens")


def cpu_prefers_bfloat16() -> bool:
    """Returns whether this CPU multiplies matrices at least twice as fast in bfloat16 as in float32.

    That needs matrix units (AMX, or Arm's), and XLA does not use all of those, so this times a matmul.
    """
    info = Path("/proc/cpuinfo")
    if not info.exists() or not {"amx_bf16", "bf16"} & set(info.read_text().split()):
        return False

    def seconds(dtype: str) -> float:
        x = jnp.ones((1024, 1024), dtype)
        multiply = jax.jit(jnp.matmul)
        times = []
        for _ in range(5):
            started = time.perf_counter()
            multiply(x, x).block_until_ready()
            times.append(time.perf_counter() - started)
        return min(times)

    return seconds("bfloat16") < 0.5 * seconds("float32")  # The casts around each matmul would cancel a smaller gain.


def make_build(config: Config, layout: Layout, max_segments: int | None) -> Build:
    """Returns the `Build` for a config whose dtypes are resolved."""
    compute = config.compute
    assert compute.dtype and compute.weight_dtype
    return Build(
        layout,
        compute.dtype,
        compute.weight_dtype,
        compute.attention or default_attention(layout.platform, compute.dtype),
        max_segments,
        bool(compute.scan_layers),
        compute.remat_policy or "none",
        compute.dropout_rate if compute.enable_dropout else 0.0,
        **compute.model_dump(include={"quantization", *BLOCK_SIZES}),
        dropout_type=compute.dropout_type or "branch",
        losses=config.losses,
        parallel=config.parallel,
        custom_remat=config.custom_remat,
    )


def with_tested_kernels(build: Build, model_spec: ModelSpec) -> Build:
    """Returns `build` with the GPU kernels that pass their self-tests at this model's head sizes and windows."""
    if build.attention == "cudnn" and any(x.sinks or getattr(x, "cap", None) for x in model_spec.attentions()):
        notice(
            "cuDNN does not support this model's attention sinks or logit softcap. "
            "Those layers use attention=xla, which is slower."
        )
    for head_dim, window in model_spec.attention_sizes():
        build = with_working_attention(build, head_dim, window)
    has_experts = build.layout.platform == "gpu" and "experts" in kernels_of(model_spec.build(build))
    return with_working_experts(build) if has_experts else build


def device_memory_bytes(layout: Layout) -> float:
    """Returns the memory of one device. Simulated CPU devices share the host's memory equally."""
    if layout.platform == "cpu":
        return psutil.virtual_memory().total / layout.mesh.size
    return getattr(layout.device, "device_memory_bytes_limit", None) or layout.device.memory_stats()["bytes_limit"]
