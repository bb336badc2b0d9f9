"""Samples the resource use of this host and its chips into the log. Unreported values are left out, never zero."""

import importlib
import os
import shutil
import socket
import statistics
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from maxdeck.engine.runs.events import Event

SAMPLE_SECONDS = 5
Reading = dict[str, float]
Probe = Callable[[], list[Reading]]  # One reading a device.
_TPU_METRICS = {
    "duty_cycle_pct": ("utilization", 0.01),
    "hbm_capacity_usage": ("memory_used", 1),
    "hbm_capacity_total": ("memory_total", 1),
}


def host_memory() -> dict[str, int]:
    """Returns the host's or container's `memory_used` and `memory_total`, in bytes."""
    memory = psutil.virtual_memory()
    usage = {"memory_used": memory.total - memory.available, "memory_total": memory.total}
    with suppress(OSError, ValueError, KeyError):  # A container is killed at its own limit, not at the host's.
        group = Path("/sys/fs/cgroup")
        if (limit := int((group / "memory.max").read_text())) < memory.total:
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            usage = {"memory_used": int(stats["anon"]) + int(stats["shmem"]), "memory_total": limit}
    return usage


def host_usage(folder: Path) -> Reading:
    """Returns the host's memory use, and the free space on the folder's disk, in bytes."""
    usage = host_memory()
    with suppress(OSError):
        usage["disk_free"] = shutil.disk_usage(folder).free
    return {**usage}


def allocator_probe(devices: Sequence[Any]) -> Probe:
    """Returns a probe of JAX's own memory count, which unlike the driver's omits the unused reserved pool."""

    def read(device: Any) -> Reading:
        stats = device.memory_stats() or {}
        names = {"memory_used": "peak_bytes_in_use", "memory_total": "bytes_limit"}
        reading = {field: stats[stat] for field, stat in names.items() if stat in stats}
        if device.platform == "tpu" and "memory_used" in reading:  # It counts a program's temporaries separately.
            both = reading["memory_used"] + stats.get("peak_bytes_reserved", 0)
            reading["memory_used"] = min(both, reading.get("memory_total", both))  # The two peaks need not coincide.
        return reading

    return lambda: [read(device) for device in devices]


def nvml_probe() -> Probe:
    """Returns a probe of the visible GPUs' utilization and memory, through NVML."""
    nvml = importlib.import_module("pynvml")
    nvml.nvmlInit()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(nvml.nvmlDeviceGetCount())]
    handles = [
        nvml.nvmlDeviceGetHandleByIndex(int(name)) if name.strip().isdecimal() else nvml.nvmlDeviceGetHandleByUUID(name)
        for name in names
    ]

    def read(handle: Any) -> Reading:
        reading = {}
        with suppress(nvml.NVMLError):
            reading["utilization"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        with suppress(nvml.NVMLError):
            memory = nvml.nvmlDeviceGetMemoryInfo(handle)
            reading |= {"memory_used": memory.used, "memory_total": memory.total}
        return reading

    return lambda: [read(handle) for handle in handles]


def libtpu_probe() -> Probe:
    """Returns a probe of the TPUs' duty cycle and HBM use, through libtpu's monitoring SDK."""
    # Importing the SDK has been known to crash a process, so a child tries first.
    trial = [sys.executable, "-P", "-c", "import libtpu.sdk"]
    subprocess.run(trial, check=True, capture_output=True, timeout=60, env=os.environ | {"TPU_SKIP_MDS_QUERY": "1"})
    sdk = importlib.import_module("libtpu.sdk")
    monitoring = getattr(sdk, "tpumonitoring", None) or sdk.monitoring
    supported = [name for name in _TPU_METRICS if name in monitoring.list_supported_metrics()]

    def read() -> list[Reading]:
        readings: dict[int, Reading] = {}
        for name in supported:
            field, scale = _TPU_METRICS[name]
            for index, text in enumerate(monitoring.get_metric(name).data()):
                reading = readings.setdefault(index, {})
                with suppress(ValueError):
                    reading[field] = float(text) * scale
        return list(readings.values())

    return read


def platform_probe(platform: str) -> Probe | None:
    """Returns the driver's probe for a JAX platform, or None if there is none that works."""
    with suppress(Exception):  # A missing library, driver or permission, each under a type of its own.
        return {"gpu": nvml_probe, "tpu": libtpu_probe}[platform]()
    return None


def chip_usage(probes: Sequence[Probe | None], count: int) -> list[Reading]:
    """Merges the probes' readings for each of `count` devices. Later probes take precedence.

    Where JAX counts two devices per chip, a reading for the chip serves both.
    """
    chips: list[Reading] = [{} for _ in range(count)]
    for probe in filter(None, probes):
        with suppress(Exception):
            readings = probe()
            if readings and count % len(readings) == 0:
                chips = [chip | readings[index * len(readings) // count] for index, chip in enumerate(chips)]
    return chips


class ResourceMonitor:
    """Logs a "devices" event every few seconds, with resource use and the recent step times.

    It has a thread of its own, because a driver that hangs must not stop the heartbeat.
    """

    def __init__(self, folder: Path, devices: Sequence[Any]) -> None:
        self._folder = folder
        self._devices = devices
        self._steps: deque[Event] = deque(maxlen=20)
        self._closing = threading.Event()

    def __call__(self, event: Event) -> None:
        if event["type"] == "step":
            self._steps.append(event)

    def start(self, emit: Callable[..., None]) -> None:
        """Starts the thread, which logs through `emit`."""
        self._thread = threading.Thread(target=self._keep_sampling, args=(emit,), name="devices", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stops the thread, waiting at most a second for it."""
        self._closing.set()
        self._thread.join(1)

    def _keep_sampling(self, emit: Callable[..., None]) -> None:
        probes = [platform_probe(self._devices[0].platform), allocator_probe(self._devices)]
        psutil.cpu_percent()  # It measures from one call to the next.
        pause = 0.2
        while not self._closing.wait(pause):
            pause = SAMPLE_SECONDS
            steps = tuple(self._steps)
            pace = {n: statistics.fmean(step[n] for step in steps) for n in ("step_seconds", "data_seconds") if steps}
            host = {"hostname": socket.gethostname(), "cpu": psutil.cpu_percent() / 100, **host_usage(self._folder)}
            with suppress(OSError, ValueError):  # A full disk, or a log that has just been closed.
                emit("devices", **host, **pace, chips=chip_usage(probes, len(self._devices)))
