"""Checks each kernel against its reference on the job's own chips, and replaces one that fails, on all hosts alike."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck import kernels
from maxdeck.engine.errors import InputError, first_line, is_vmem_overflow
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.kernel_registry import OPERATIONS, Implementation, name_in_use, with_name
from maxdeck.engine.layers.kernel_trials import TRIALS, Trial, is_attached
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.xla_flags import flags_in_effect
from maxdeck.engine.storage.files import cache_folder

Cases = Collection[tuple[Any, ...]]  # The sizes at which a model uses an operation: the arguments of its trials.
_PACKAGES = ("jax", "jaxlib", "libtpu", "tokamax", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_agreed: dict[str, str | None] = {}  # What the hosts have agreed on. One host may later build the job again, alone.


def with_working_kernels(build: Build, cases: Mapping[str, Cases]) -> Build:
    """Returns `build` with a working implementation of each operation in `cases`, which holds them by their keys."""
    for key in cases:  # The defaults of the other operations follow attention, but should not fall back with it.
        build = with_name(build, key, name_in_use(build, key))
    for key in OPERATIONS:
        if key in cases:
            build = _with_first_that_works(build, key, sorted(cases[key], key=str))
    return build


def _with_first_that_works(build: Build, key: str, cases: Cases) -> Build:
    title, implementations = OPERATIONS[key]
    name = name_in_use(build, key)
    first = next(index for index, each in enumerate(implementations) if each.name == name)
    if lacking := implementations[first].lacks(build):
        raise InputError(f"{key}={name} needs {lacking}. Use {key}=auto.")
    if (key, name) == ("attention", "splash") and build.layout.platform != "tpu":
        notice("attention=splash uses the TPU kernels. Without a TPU they run in interpret mode, which is very slow.")
    candidates: dict[Build, Implementation] = {}
    for each in implementations[first:]:
        if not each.lacks(build):
            candidates.setdefault(each.changed(with_name(build, key, each.name)), each)
    failures = []
    for candidate, each in candidates.items():
        described = f"{each.name} {each.variant}".strip()
        is_trusted = each.is_plain or not build.kernels.check_kernels
        fault = None if is_trusted else _fault_on_any_host(candidate, key, cases)
        if fault is None:
            break
        failures.append(f"{described} failed its start-up check ({fault})")
    if failures:
        notice(f"For {title}, {', and '.join(failures)}. Falling back to {described}, which is slower.")
    return candidate


def _fault_on_any_host(build: Build, key: str, cases: Cases) -> str | None:
    """Returns why the kernel failed on the first host where it did, or None if it passed on all."""
    sizes = build.kernels.model_dump(exclude_none=True, exclude=set(OPERATIONS))
    options = [build.dtype, build.quantization, build.max_segments, build.attention_block, build.expert_tile]
    check = json.dumps([key, name_in_use(build, key), [*cases], build.row_length, sizes, options])
    if not is_attached(build):
        return _fault(build, key, cases)
    if not build.layout.mesh.is_multi_process:
        return _cached_fault(check, build, key, cases)
    if check not in _agreed:
        faults = hosts.exchange(_cached_fault(check, build, key, cases), topic="kernel check")
        _agreed[check] = f"on host{min(faults)}, {faults[min(faults)]}" if faults else None
    return _agreed[check]


@cache
def _software() -> str:
    """Returns a digest of the code that a check runs."""
    digest = hashlib.sha256()
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    for path in sorted([*Path(kernels.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("kernel_*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _cached_fault(check: str, build: Build, key: str, cases: Cases) -> str | None:
    """Runs a check unless it has passed before. A failure is not kept, since its cause may be temporary."""
    device = build.layout.mesh.local_devices[0]
    flags = flags_in_effect("tpu")  # These include XLA_FLAGS, which the other platforms read.
    facts = json.dumps([check, device.device_kind, device.client.platform_version, flags, _software()])
    record = cache_folder() / "kernel-checks" / hashlib.sha256(facts.encode()).hexdigest()[:32]
    if record.exists():
        return None
    with jax.default_device(device):
        fault = _fault(build, key, cases)
    if fault is None:
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return fault


def _tolerance(build: Build, key: str) -> float:
    """Returns the largest relative error that an operation's kernel may have."""
    if key != "expert_kernel":
        return 0.05
    # A few wrong rows change a large group's gradient only slightly, so the limit for 16 bits must be tight.
    return 0.15 if build.quantization else 0.01


def _fault(build: Build, key: str, cases: Cases) -> str | None:
    """Returns what is wrong with a kernel, or None. For an absent chip the kernel is only traced."""
    limit = _tolerance(build, key)
    try:
        for trial in (trial for case in cases for trial in TRIALS[key](build, *case)):
            if not is_attached(build):
                jax.eval_shape(trial.fast, *trial.inputs)
            elif not (error := _relative_error(trial, build.layout.platform)) < limit:
                return f"its results differ from the reference's by {error:.0%}"
    except Exception as error:  # A refusal may come from JAX, XLA, Mosaic or cuDNN, as any type.
        return "its blocks do not fit in VMEM" if is_vmem_overflow(error) else first_line(error, 120)
    return None


def _relative_error(trial: Trial, platform: str) -> float:
    """Returns the largest relative error of a kernel's result and gradients. The reference runs in float32."""
    # Each program runs once, so tuning its matmuls would only delay the job.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False} if platform == "gpu" else None

    def results(kernel: Any, inputs: Any) -> list[np.ndarray]:
        def value_and_gradients(*inputs: Array) -> tuple[Array, ...]:
            if not trial.has_gradients:
                return (kernel(*inputs),)
            value, pull_back = jax.vjp(kernel, *inputs)
            cotangent = jax.random.randint(jax.random.key(0), value.shape, -4, 5)
            return value, *pull_back(cotangent.astype(value.dtype))

        return [np.asarray(x, np.float32) for x in jax.jit(value_and_gradients, compiler_options=options)(*inputs)]

    exact_inputs = [np.asarray(x, jnp.float32) for x in trial.inputs]
    pairs = zip(results(trial.fast, trial.inputs), results(trial.reference, exact_inputs), strict=True)
    return np.max([np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for ours, theirs in pairs])
