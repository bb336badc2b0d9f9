"""Names the mesh's axes, and divides the devices among them by the `ici_*` and `dcn_*` keys."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.errors import InputError

# A later axis gets faster links.
AXES = ("diloco", "data", "pipeline", "fsdp", "context", "expert", "sequence", "tensor_sequence", "tensor")
_FILLING = {"ici": "fsdp", "dcn": "data"}
Sizes = dict[str, int]


def axis_key(axis: str, network: str = "ici") -> str:
    """Returns the key that sets an axis's size, such as ici_fsdp_parallelism."""
    return f"{network}_{axis}_parallelism"


MESH_KEYS = tuple(axis_key(axis, network) for network in _FILLING for axis in AXES)


class MeshShape(NamedTuple):
    """Holds each axis's size within a slice and across slices."""

    ici: Sizes  # Within a slice.
    dcn: Sizes  # Across slices.

    @property
    def sizes(self) -> Sizes:
        """Returns each axis's total size."""
        return {axis: self.ici[axis] * self.dcn[axis] for axis in AXES}

    def settings(self) -> dict[str, int | None]:
        """Returns the mesh as keys. On one slice `dcn_data` stays automatic, so that the config can run on several."""
        found = {axis_key(axis, network): n for network, sizes in self._asdict().items() for axis, n in sizes.items()}
        return found | ({axis_key("data", "dcn"): None} if self.dcn["data"] == 1 else {})


def divisors(number: int) -> list[int]:
    """Returns a number's divisors in ascending order."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def one_of(sizes: list[int]) -> str:
    """Formats the allowed sizes for a message."""
    return f"one of {', '.join(map(str, sizes))}"


def _requested(hardware: HardwareConfig, network: str) -> Sizes:
    sizes = {axis: getattr(hardware, axis_key(axis, network)) for axis in AXES}
    return sizes | {_FILLING[network]: sizes[_FILLING[network]] or (1 if -1 in sizes.values() else -1)}


def _fixed(sizes: Sizes) -> int:
    return math.prod(size for size in sizes.values() if size > 0)


def requested_slices(hardware: HardwareConfig) -> int:
    """Returns the slices that the dcn_* keys ask for. CPU devices have none, and simulate any number."""
    return _fixed(_requested(hardware, "dcn"))


def _problems(hardware: HardwareConfig, network: str, count: int | None, things: str) -> Iterator[str]:
    sizes = _requested(hardware, network)
    filled = [axis_key(axis, network) for axis, size in sizes.items() if size == -1]
    if len(filled) > 1:
        yield f"Only one axis can fill the devices, but {' and '.join(filled)} are each -1."
    elif count and (count % _fixed(sizes) or (not filled and _fixed(sizes) != count)):
        asked = " ".join(f"{axis_key(axis, network)}={size}" for axis, size in sizes.items() if size != 1)
        yield (
            f"The mesh ({asked or 'every axis 1'}) does not fit {count} {things}: the sizes must multiply to that, so "
            f"each is {one_of(divisors(count))}. Set one axis to -1 to fill, or try the mesh with simulate_devices=N."
        )


def mesh_problems(hardware: HardwareConfig, devices: int | None, slices: int | None = None) -> Iterator[str]:
    """Yields a message for each way in which the mesh keys do not fit so many devices and slices."""
    slices = slices or requested_slices(hardware)
    if devices and devices % slices:
        yield f"{devices} device(s) cannot be {slices} slices. The dcn_* sizes multiply to {one_of(divisors(devices))}."
        return
    yield from _problems(hardware, "dcn", slices, "slice(s)")
    unit = "device(s) a slice" if slices > 1 else "device(s)"
    yield from _problems(hardware, "ici", devices and devices // slices, unit)


def mesh_shape(hardware: HardwareConfig, devices: int, slices: int) -> MeshShape:
    """Returns the mesh for so many devices and slices, with the axis of size -1 filled in."""

    def filled(network: str, count: int) -> Sizes:
        sizes = _requested(hardware, network)
        return {axis: count // _fixed(sizes) if size == -1 else size for axis, size in sizes.items()}

    if problems := list(mesh_problems(hardware, devices, slices)):
        raise InputError(*problems)
    return MeshShape(filled("ici", devices // slices), filled("dcn", slices))
