"""Implements `maxdeck doctor`, which checks whether this host can train, and says how to fix what fails."""

import importlib
import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.parallel.devices import open_devices
from maxdeck.engine.plan import hardware
from maxdeck.engine.storage.files import cache_folder, nearest_existing

_PACKAGES = ("jax", "flax", "optax", "tensorstore", "grain", "transformers")
_MODULES = {"flax": "flax.nnx"}
_LOW_DISK_GIB = 10


class HostCheck(NamedTuple):
    """Holds the result of one check of the host."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def examine(output_directory: Path) -> Iterator[HostCheck]:
    """Checks Python, the packages, memory, the output and cache folders, and a matmul on each device."""
    yield HostCheck("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    found = hardware.host_accelerators()
    devices = _devices(found)  # First, since some of its settings count only before JAX is imported.
    yield from map(_package, _PACKAGES)
    memory = psutil.virtual_memory()
    yield HostCheck(
        "host", "ok", f"{os.cpu_count()} cores, {memory.available / 2**30:.0f} of {memory.total / 2**30:.0f} GiB free"
    )
    yield _folder("output folder", output_directory)
    yield _folder("compilation cache", cache_folder())
    yield HostCheck("accelerators", "ok", f"{found.count} x {found.name}" if found else "none found; jobs use the CPU")
    yield devices


def _package(name: str) -> HostCheck:
    """Checks that a package imports. Several use JAX's private modules, so pip can install incompatible versions."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return HostCheck(name, "failed", "not installed; install maxdeck again")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    try:
        importlib.import_module(_MODULES.get(name, name))
    except Exception as error:  # Whatever its own code raises.
        return HostCheck(name, "failed", f"{version} does not load ({first_line(error)}); install maxdeck again")
    return HostCheck(name, "ok", version)


def _folder(check: str, path: Path) -> HostCheck:
    nearest, is_writable = nearest_existing(path)
    if not is_writable:
        return HostCheck(check, "failed", f"cannot write to {nearest}; choose another folder")
    free_gib = shutil.disk_usage(nearest).free / 2**30
    return HostCheck(check, "ok" if free_gib > _LOW_DISK_GIB else "warning", f"{path}, {free_gib:.0f} GiB free")


def _devices(found: hardware.Accelerators | None) -> HostCheck:
    holders = hardware.tpu_holders() if found and found.platform == "tpu" else []
    if holders:
        return HostCheck("devices", "warning", f"process {holders[0]} holds the TPU, so it was left alone")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # A job may be using the GPU.
    try:
        devices = open_devices(HardwareConfig())
        import jax.numpy as jnp

        totals = [float((ones @ ones).sum()) for ones in (jnp.ones((128, 128), device=device) for device in devices)]
    except (InputError, RuntimeError, ImportError) as error:
        return HostCheck("devices", "failed", first_line(error))
    if any(total != 128**3 for total in totals):
        return HostCheck("devices", "failed", "a device multiplied two matrices wrongly")
    return HostCheck("devices", "ok", f"JAX multiplied matrices on {len(devices)} x {devices[0].device_kind}")
