"""Hardware by the names that it is rented under: v6e-256, 2xv5p-128, h100-16."""

import math
import re
from dataclasses import dataclass, replace

from maxdeck.engine.config.axes import divisors
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.chips import Chip, chips

GPUS_A_HOST = 8
_CUBE = 4
_LONGEST_SIDE = 256


@dataclass(frozen=True)
class Slice:
    """`slices` of them. The other numbers are for one. GPUs have no slices: there a host is what NVLink joins."""

    chip: Chip
    topology: tuple[int, ...]
    slices: int = 1

    @property
    def chips(self) -> int:
        return math.prod(self.topology)

    @property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    @property
    def hosts(self) -> int:
        if self.chip.platform != "tpu":
            return -(-self.chips // GPUS_A_HOST)
        return 1 if self.topology == (2, 4) else -(-self.chips // 4)

    @property
    def name(self) -> str:
        return f"{'tpu' * self.chip.name[0].isdigit()}{self.chip.name}-{self.chips * self.chip.counted}"

    @property
    def wraps(self) -> tuple[bool, ...]:
        """Which sides are rings."""
        if len(self.topology) == 3:
            return (min(self.topology) >= _CUBE,) * 3
        return tuple(side == 16 for side in self.topology)

    @property
    def islands(self) -> int:
        """The groups of devices that only the data center's network joins."""
        return self.slices * (self.hosts if self.chip.platform == "gpu" else 1)

    @property
    def all_devices(self) -> int:
        return self.slices * self.devices

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices}x{self.name}"


def _compact(cubes: int) -> tuple[int, ...]:
    sides = divisors(cubes)
    shapes = [(a, b, cubes // (a * b)) for a in sides for b in sides if a <= b and cubes % (a * b) == 0]
    best = min((shape for shape in shapes if shape[1] <= shape[2]), key=lambda shape: (shape[2], -shape[0]))
    return tuple(_CUBE * side for side in best)


def sizes_of(chip: Chip) -> list[Slice]:
    """Every published slice, from the smallest. For GPUs, powers of two."""
    if chip.platform != "tpu":
        return [Slice(chip, (2**n,)) for n in range(13)]
    large = map(_compact, [*range(1, chip.every_cube_to + 1), *chip.cubes])
    shapes = [*(tuple(map(int, shape.split("x"))) for shape in chip.shapes), *large]
    return [Slice(chip, shape) for shape in shapes if max(shape) <= _LONGEST_SIDE]


def find_chip(name: str) -> Chip:
    known = {chip.name: chip for chip in chips() if chip.memory}
    word = re.sub(r"^tpu[-_ ]?", "", name.strip().lower())
    if not (chip := known.get({"v5litepod": "v5e", "trillium": "v6e", "v7x": "7x", "ironwood": "7x"}.get(word, word))):
        raise InputError(f"No chip is called {name!r}. These are: {', '.join(known)}; a slice is named as v6e-256.")
    return chip


def find_slice(name: str, slices: int = 1) -> Slice:
    if not (parts := re.fullmatch(r"(?:(\d{1,4}) ?[x*] ?(?=[a-z]|7x))?(.+)-(\d{1,6})", name.strip().lower())):
        sizes = sizes_of(find_chip(name))
        raise InputError(f"{name} names a chip and no size. Add one, from {sizes[0]} to {sizes[-1]}.")
    chip = find_chip(parts[2])
    count = int(parts[3])
    slices = int(parts[1] or slices)
    if slices < 1:
        raise InputError(f"{name} has no slices. Ask for one or more.")
    if chip.platform == "gpu" and count and (count <= GPUS_A_HOST or count % GPUS_A_HOST == 0):
        return Slice(chip, (count,), slices)
    nearest = sorted(sizes_of(chip), key=lambda each: abs(each.chips * chip.counted - count))
    if nearest[0].chips * chip.counted != count:
        raise InputError(f"There is no {name}. The nearest are {nearest[0]} and {nearest[1]}; 2x{nearest[0]} is two.")
    return replace(nearest[0], slices=slices)
