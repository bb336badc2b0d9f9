"""`maxdeck doctor`: can this host train, and if not, what would mend it."""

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
from maxdeck.engine.plan import chips
from maxdeck.engine.storage.files import cache_folder, nearest_existing

_PACKAGES = ("jax", "flax", "optax", "orbax-checkpoint", "grain", "transformers")
_LOW_DISK_GIB = 10


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def examine(output_directory: Path) -> Iterator[Finding]:
    yield Finding("python", "ok", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        try:
            yield Finding(package, "ok", metadata.version(package))
        except metadata.PackageNotFoundError:
            yield Finding(package, "failed", "not installed; install maxdeck again")
    memory = psutil.virtual_memory()
    yield Finding(
        "host", "ok", f"{os.cpu_count()} cores, {memory.available / 2**30:.0f} of {memory.total / 2**30:.0f} GiB free"
    )
    yield _folder("output folder", output_directory)
    yield _folder("compilation cache", cache_folder())
    found = chips.host_accelerators()
    yield Finding("accelerators", "ok", f"{found.count} x {found.name}" if found else "none found; jobs use the CPU")
    yield _devices(found)


def _folder(check: str, path: Path) -> Finding:
    nearest, is_writable = nearest_existing(path)
    if not is_writable:
        return Finding(check, "failed", f"cannot write to {nearest}; choose another folder")
    free_gib = shutil.disk_usage(nearest).free / 2**30
    return Finding(check, "ok" if free_gib > _LOW_DISK_GIB else "warning", f"{path}, {free_gib:.0f} GiB free")


def _devices(found: chips.Accelerators | None) -> Finding:
    if found and found.platform == "tpu" and (holders := chips.tpu_holders()):
        return Finding("devices", "warning", f"process {holders[0]} holds the TPU, so it was left alone")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # A job may be using the GPU.
    try:
        devices = open_devices(HardwareConfig())
        import jax.numpy as jnp

        totals = [float((ones @ ones).sum()) for ones in (jnp.ones((128, 128), device=device) for device in devices)]
    except (InputError, RuntimeError, ImportError) as error:
        return Finding("devices", "failed", first_line(error))
    if any(total != 128**3 for total in totals):
        return Finding("devices", "failed", "a device multiplied two matrices wrongly")
    return Finding("devices", "ok", f"JAX multiplied matrices on {len(devices)} x {devices[0].device_kind}")
