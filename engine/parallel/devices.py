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
from maxdeck.engine.plan import hardware
from maxdeck.engine.storage.files import cache_folder, local_path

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


def _default_cache_folder() -> str | Path:
    """Returns the default compilation cache, which is separate for environments with and without Zstandard.

    JAX compresses entries with Zstandard if it can, and then fails on those that another environment wrote with zlib.
    """
    has_zstandard = sys.version_info >= (3, 14) or find_spec("zstandard")
    return os.environ.get("JAX_COMPILATION_CACHE_DIR") or cache_folder() / "jax" / ("zstd" if has_zstandard else "")


def _compilation_cache_folder(config: HardwareConfig, platform: str, host_count: int) -> str | None:
    """Returns the compilation cache's folder, or None for a job on several CPU hosts.

    There only the first host would ever find a program in it, which saves no time. It would also hang them: in JAX
    0.12.1, Gloo's tags depend on a program's fingerprint, which the cache changes.
    """
    if platform == "cpu" and host_count > 1:
        if config.jax_cache_dir and hosts.is_first():
            notice("jax_cache_dir has no effect on several CPU hosts, which each compile for themselves.")
        return None
    return str(local_path(config.jax_cache_dir) if config.jax_cache_dir else _default_cache_folder())


def open_devices(config: HardwareConfig) -> list["Device"]:
    """Starts JAX and returns the devices: those of all hosts if they are connected, or else only this host's."""
    platform = choose_platform(config)
    host_count = hosts.count()
    if config.simulate_devices % host_count:
        raise InputError(f"simulate_devices={config.simulate_devices} is for all {host_count} hosts. Use a multiple.")
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # The older name. JAX refuses the two together.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.9")  # The default leaves a quarter of a GPU unused.
    if platform == "cpu" and "jax" not in sys.modules:
        allocator.use_one_heap()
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
    jax.config.update("jax_compilation_cache_dir", _compilation_cache_folder(config, platform, host_count))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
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
    return devices[: config.simulate_devices or 1] if platform == "cpu" and host_count == 1 else devices
