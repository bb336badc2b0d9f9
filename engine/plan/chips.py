"""The chip table, and which chips this host has. Finding them opens nothing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from maxdeck import templates
from maxdeck.engine.config.values import parse_yaml

_GOOGLE = "0x1ae0"
_NVIDIA = "0x10de"


@dataclass(frozen=True)
class Chip:
    """A row of templates/chips.yml, which explains each field."""

    name: str
    kinds: list[str]
    tflops: float | None
    pci_device: str | None = None
    counted: int = 1
    devices: int = 1
    memory: float = 0
    bandwidth: float = 0
    link: float = 0
    network: float = 0
    pcie: float = 0
    efficiency: float = 1
    formats: Sequence[str] = ("int8", "fp8")
    shapes: Sequence[str] = ()
    cubes: Sequence[int] = ()
    every_cube_to: int = 0

    @property
    def platform(self) -> str:
        return "tpu" if self.pci_device else "gpu" if self.kinds else "cpu"


@dataclass(frozen=True)
class Accelerators:
    platform: str  # tpu or gpu
    name: str
    count: int


@cache
def chips() -> list[Chip]:
    return [Chip(**row) for row in parse_yaml((templates.FOLDER / "chips.yml").read_text(), "chips.yml")]


def chip_of_kind(device_kind: str) -> Chip | None:
    for chip in chips():
        if device_kind in chip.kinds or (not chip.pci_device and device_kind.startswith(tuple(chip.kinds))):
            return chip
    return None


def peak_tflops(device_kind: str) -> float | None:
    return chip.tflops if (chip := chip_of_kind(device_kind)) else None


def host_accelerators(root: Path = Path("/")) -> Accelerators | None:
    def read(device: Path, name: str) -> str:
        return (device / name).read_text().strip() if (device / name).exists() else ""

    devices = [(read(d, "vendor"), read(d, "device"), read(d, "class")) for d in root.glob("sys/bus/pci/devices/*")]
    for chip in chips():
        if count := sum((vendor, device) == (_GOOGLE, chip.pci_device) for vendor, device, _ in devices):
            return Accelerators("tpu", f"TPU {chip.name}", count)
    if count := len(list(root.glob("dev/accel[0-9]*"))):
        return Accelerators("tpu", "TPU", count)
    # Containers see only their own device nodes; a host without a driver has none; WSL has its own.
    count = len(list(root.glob("dev/nvidia[0-9]*")))
    count = count or sum(vendor == _NVIDIA and kind.startswith("0x03") for vendor, _, kind in devices)
    count = count or int((root / "usr/lib/wsl/lib/nvidia-smi").exists())
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # CUDA reads up to the first that is no device.
        count = min(count, len([*takewhile(lambda name: name.strip() not in ("", "-1"), listed.split(","))]))
    return Accelerators("gpu", "NVIDIA GPU", count) if count else None


def tpu_holders(root: Path = Path("/")) -> list[int]:
    """The processes that have a TPU open. Only one can."""
    holders = set()
    for process in root.glob("proc/[0-9]*"):
        try:
            targets = [str(link.readlink()) for link in (process / "fd").iterdir()]
        except OSError:
            continue
        if any(target.startswith(("/dev/accel", "/dev/vfio/")) for target in targets):
            holders.add(int(process.name))
    return sorted(holders - {os.getpid()})
