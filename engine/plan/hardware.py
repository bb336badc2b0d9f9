"""Describes accelerators: the table of chips, the slices that they come in, and the chips that this host has.

Detecting a host's chips opens no device.
"""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from maxdeck import templates
from maxdeck.engine.config.axes import divisors
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.errors import InputError

_GOOGLE = "0x1ae0"
_NVIDIA = "0x10de"
GPUS_PER_HOST = 8
_CUBE = 4  # The side of the cubes that 3D TPU slices are made of.
_LONGEST_SIDE = 256


@dataclass(frozen=True)
class Chip:
    """Holds one row of templates/chips.yml, which explains each field."""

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
        """Returns JAX's name for the chip's platform: tpu, gpu or cpu."""
        if self.pci_device:
            return "tpu"
        return "gpu" if self.kinds else "cpu"

    @property
    def can_compile(self) -> bool:
        """Returns whether a step can be compiled for this chip while none is attached."""
        return self.platform == "tpu" or (self.platform == "gpu" and self.name in gpu_targets())


@dataclass(frozen=True)
class Accelerators:
    """Describes the chips that were detected on a host."""

    platform: str  # tpu or gpu
    name: str
    count: int


@cache
def chips() -> list[Chip]:
    """Returns all rows of the chip table."""
    return [Chip(**row) for row in parse_yaml((templates.FOLDER / "chips.yml").read_text(), "chips.yml")]


@cache
def gpu_targets() -> dict[str, Any]:
    """Returns what XLA's compiler is told of each card, and under "all" what the cards share."""
    return parse_yaml((templates.FOLDER / "gpu_targets.yml").read_text(), "gpu_targets.yml")


def chip_of_kind(device_kind: str) -> Chip | None:
    """Returns the chip for a JAX `device_kind`, or None if the table lacks it."""
    for chip in chips():
        if device_kind in chip.kinds or (not chip.pci_device and device_kind.startswith(tuple(chip.kinds))):
            return chip
    return None


def peak_tflops(device_kind: str) -> float | None:
    """Returns the peak TFLOP/s for a JAX `device_kind`, if it is known."""
    chip = chip_of_kind(device_kind)
    return chip.tflops if chip else None


def host_accelerators(root: Path = Path("/")) -> Accelerators | None:
    """Detects this host's TPUs or visible GPUs from sysfs and /dev. Returns None if it has none."""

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
    """Returns the ids of other processes that have a TPU open. Only one process can use it at a time."""
    holders = set()
    for process in root.glob("proc/[0-9]*"):
        try:
            targets = [str(link.readlink()) for link in (process / "fd").iterdir()]
        except OSError:
            continue
        if any(target.startswith(("/dev/accel", "/dev/vfio/")) for target in targets):
            holders.add(int(process.name))
    return sorted(holders - {os.getpid()})


@dataclass(frozen=True)
class Slice:
    """Describes `slices` identical slices of one chip. The properties are for one slice unless they say otherwise.

    GPUs have no slices: there, a host is the group that NVLink joins.
    """

    chip: Chip
    topology: tuple[int, ...]
    slices: int = 1

    @property
    def chips(self) -> int:
        """Returns the number of chips in one slice."""
        return math.prod(self.topology)

    @property
    def devices(self) -> int:
        """Returns the number of JAX devices in one slice. Some chips are two devices."""
        return self.chips * self.chip.devices

    @property
    def hosts(self) -> int:
        """Returns the number of hosts in one slice."""
        if self.chip.platform != "tpu":
            return -(-self.chips // GPUS_PER_HOST)
        return 1 if self.topology == (2, 4) else -(-self.chips // 4)

    @property
    def name(self) -> str:
        """Returns one slice's accelerator type, such as v6e-256."""
        prefix = "tpu" if self.chip.name[0].isdigit() else ""
        return f"{prefix}{self.chip.name}-{self.chips * self.chip.counted}"

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Returns, for each axis of the topology, whether it has wraparound links."""
        if len(self.topology) == 3:
            return (min(self.topology) >= _CUBE,) * 3
        return tuple(side == 16 for side in self.topology)

    @property
    def islands(self) -> int:
        """Returns the number of ICI or NVLink domains over all slices. Only the DCN joins them."""
        return self.slices * (self.hosts if self.chip.platform == "gpu" else 1)

    @property
    def all_devices(self) -> int:
        """Returns the number of JAX devices in all the slices together."""
        return self.slices * self.devices

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices}x{self.name}"


def _compact(cubes: int) -> tuple[int, ...]:
    sides = divisors(cubes)
    shapes = [(a, b, cubes // (a * b)) for a in sides for b in sides if a <= b and cubes % (a * b) == 0]
    best = min((shape for shape in shapes if shape[1] <= shape[2]), key=lambda shape: (shape[2], -shape[0]))
    return tuple(_CUBE * side for side in best)


def sizes_of(chip: Chip) -> list[Slice]:
    """Returns every published slice of a chip, from the smallest. For GPUs these are the powers of two."""
    if chip.platform != "tpu":
        return [Slice(chip, (2**n,)) for n in range(13)]
    large = map(_compact, [*range(1, chip.every_cube_to + 1), *chip.cubes])
    shapes = [*(tuple(map(int, shape.split("x"))) for shape in chip.shapes), *large]
    return [Slice(chip, shape) for shape in shapes if max(shape) <= _LONGEST_SIDE]


def find_chip(name: str) -> Chip:
    """Returns the chip with this name or alias, or raises an InputError."""
    known = {chip.name: chip for chip in chips() if chip.memory}
    word = re.sub(r"^tpu[-_ ]?", "", name.strip().lower())
    if not (chip := known.get({"v5litepod": "v5e", "trillium": "v6e", "v7x": "7x", "ironwood": "7x"}.get(word, word))):
        raise InputError(f"No chip is called {name!r}. These are: {', '.join(known)}; a slice is named as v6e-256.")
    return chip


def find_slice(name: str, slices: int = 1) -> Slice:
    """Parses a name such as v6e-256 or 2xv5p-128, or raises an InputError with the nearest sizes."""
    if not (parts := re.fullmatch(r"(?:(\d{1,4}) ?[x*] ?(?=[a-z]|7x))?(.+)-(\d{1,6})", name.strip().lower())):
        sizes = sizes_of(find_chip(name))
        raise InputError(f"{name} names a chip and no size. Add one, from {sizes[0]} to {sizes[-1]}.")
    chip = find_chip(parts[2])
    count = int(parts[3])
    slices = int(parts[1] or slices)
    if slices < 1:
        raise InputError(f"{name} has no slices. Ask for one or more.")
    if chip.platform == "gpu" and count and (count <= GPUS_PER_HOST or count % GPUS_PER_HOST == 0):
        return Slice(chip, (count,), slices)
    nearest = sorted(sizes_of(chip), key=lambda each: abs(each.chips * chip.counted - count))
    if nearest[0].chips * chip.counted != count:
        raise InputError(f"There is no {name}. The nearest are {nearest[0]} and {nearest[1]}; 2x{nearest[0]} is two.")
    return replace(nearest[0], slices=slices)
