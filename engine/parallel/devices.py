"""Starts JAX on the right hardware, or says why it cannot. Call `open_devices` before anything uses a device."""

import contextlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import allocator, hosts
from maxdeck.engine.parallel.cluster import keep_to_this_worker
from maxdeck.engine.parallel.compilation_cache import choose_cache_folder, use_cache_folder
from maxdeck.engine.parallel.hlo_dump import with_dump_flags
from maxdeck.engine.parallel.xla_flags import flag_variables
from maxdeck.engine.plan import hardware
from maxdeck.engine.runs.folder import RunFolder

if TYPE_CHECKING:
    from jax import Device

_BACKENDS = {"tpu": "tpu,cpu", "gpu": "cuda,cpu", "cpu": "cpu"}
_PLUGINS = {"tpu": ("libtpu",), "gpu": ("jax_cuda13_plugin", "jax_cuda12_plugin")}
_EXTRAS = {"tpu": "tpu", "gpu": "cuda"}


def _forced_platform() -> str | None:
    first = os.environ.get("JAX_PLATFORMS", "").split(",")[0].replace("cuda", "gpu")
    return first if first in _BACKENDS else None


def _wanted_platform(config: HardwareConfig, found: hardware.Accelerators | None) -> str:
    if config.simulate_devices:
        return "cpu"
    return config.hardware or _forced_platform() or (found.platform if found else "cpu")


def choose_platform(config: HardwareConfig, *, quiet: bool = False) -> str:
    """Returns "tpu", "gpu" or "cpu". It does not import JAX, so that a missing chip or plugin fails fast."""
    found = hardware.host_accelerators()
    platform = _wanted_platform(config, found)
    if platform == "cpu":
        if found and not (quiet or config.simulate_devices or config.hardware):
            notice(f"JAX_PLATFORMS=cpu is set, so this host's {found.name} is not used.")
        return platform
    if _forced_platform() != platform and (found is None or found.platform != platform):
        raise InputError(
            f"hardware={platform}, but no {platform.upper()} is among this host's PCI devices or in /dev. "
            "Set hardware=cpu or hardware=auto, or simulate_devices=N to try a mesh."
        )
    if not any(find_spec(plugin) for plugin in _PLUGINS[platform]):
        raise InputError(
            f"JAX cannot open this host's {platform.upper()}: its plugin is not installed. Install maxdeck with its "
            f"extra (pip install 'maxdeck[{_EXTRAS[platform]}]'), or set hardware=cpu."
        )
    return platform


def expected_hardware(config: HardwareConfig) -> tuple[str, int]:
    """Returns the platform and device count that a job would get, without opening chips that a job may be using."""
    found = hardware.host_accelerators()
    platform = _wanted_platform(config, found)
    return platform, found.count if found and found.platform == platform else config.simulate_devices or 1


def _set_xla_flags(config: HardwareConfig, platform: str, host_count: int, run_path: Path | None = None) -> None:
    """Adds the chip's default flags to the environment, where XLA and libtpu read them once, as they start."""
    found = hardware.host_accelerators()
    chip_name = found.name.removeprefix("TPU ") if found else ""
    variables = flag_variables(config, platform, chip_name, host_count * (found.count if found else 1))
    if run_path is not None:
        variables = with_dump_flags(variables, config, RunFolder(run_path, hosts.index()))
    bridge = sys.modules.get("jax._src.xla_bridge")
    is_changed = any(os.environ.get(name) != flags for name, flags in variables.items())
    if is_changed and bridge and bridge.backends_are_initialized():
        notice("JAX has already started, so the default XLA flags are not set. Call maxdeck before using a device.")
    else:
        os.environ.update(variables)


def _set_gpu_allocator(*, is_training: bool) -> None:
    """Sets the variables that JAX reads as it opens a GPU, unless the user has set them."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # The older name. JAX refuses the two together.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # The default leaves a quarter of a GPU unused.
    # A step's temporaries are one buffer. JAX's default allocator puts a batch that is prefetched during a step right
    # after that buffer, which splits the free memory, and a later step can find neither part large enough. CUDA's own
    # pool maps pages as it needs them. It is slower for decoding's many small buffers, so only training uses it.
    if is_training:
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async")


def open_devices(config: HardwareConfig, run_path: Path | None = None) -> list["Device"]:
    """Starts JAX and returns the devices: those of all hosts if they are connected, or else only this host's.

    A training job gives its `run_path`. Several hosts keep their compilation cache beside it, where all can read it.
    """
    platform = choose_platform(config)
    host_count = hosts.count()
    if config.simulate_devices % host_count:
        raise InputError(f"simulate_devices={config.simulate_devices} is for all {host_count} hosts. Use a multiple.")
    if platform == "gpu":
        _set_gpu_allocator(is_training=run_path is not None)
    if platform == "cpu" and "jax" not in sys.modules:
        allocator.use_one_heap()
    _set_xla_flags(config, platform, host_count, run_path)
    is_first_use = "jax" not in sys.modules or host_count > 1
    import jax

    if platform == "tpu" and host_count == 1:
        keep_to_this_worker()

    # Naming the platform makes a failure an error, where JAX would fall back to the CPU. It also keeps libtpu,
    # which looks for a cloud metadata server, from loading on hosts without a TPU.
    jax.config.update("jax_platforms", _BACKENDS[platform])
    # Keep a device count that the calling program has chosen. Once JAX has started, the count cannot be changed.
    is_chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if config.simulate_devices and (is_first_use or not is_chosen):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", config.simulate_devices // host_count)
    use_cache_folder(choose_cache_folder(config, platform, host_count, run_path))
    try:
        devices = jax.devices(platform)
    except (RuntimeError, AssertionError) as error:
        holders = hardware.tpu_holders() if platform == "tpu" else []
        cause = f"process {holders[0]} is using it" if holders else first_line(error)
        raise InputError(f"JAX cannot open the {platform.upper()}: {cause}. hardware=cpu runs without it.") from error
    if jax.process_count() > host_count:
        raise InputError("This TPU is part of a pod that was not detected. Set coordinator_address; see docs/hosts.md.")
    if len(devices) < config.simulate_devices:
        raise InputError(f"JAX has already started with {len(devices)} device(s). Use a new process to simulate more.")
    return opened_devices(config, platform)


def opened_devices(config: HardwareConfig, platform: str) -> list["Device"]:
    """Returns the devices that `open_devices` has returned."""
    import jax

    devices = jax.devices(platform)
    return devices[: config.simulate_devices or 1] if platform == "cpu" and hosts.count() == 1 else devices
