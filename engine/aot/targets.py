"""Makes the `Layout` of hardware that is not attached: on a vendor compiler's devices, or on simulated CPU devices."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh

from maxdeck.engine.config.axes import mesh_shape
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.plan.hardware import Chip, Slice, gpu_targets
from maxdeck.engine.plan.sharding import read_rules


@dataclass(frozen=True)
class AbsentDevice:
    """Describes a chip that is not attached, by those attributes of a `jax.Device` that choose a step's kernels."""

    platform: str
    device_kind: str
    device_memory_bytes_limit: int
    core_count: int
    compute_capability: str = ""  # Only a GPU has one.

    @property
    def abstract(self) -> AbstractDevice:
        """Returns the chip as JAX's tracing sees it."""
        return AbstractDevice(self.device_kind, self.core_count, self.platform)


class _AbsentMesh(Mesh):
    """Holds a mesh of stand-in devices. Inside `shard_map`, Pallas reads the absent chip's kind from it."""

    @staticmethod
    def of(mesh: Mesh, chip: AbsentDevice) -> Mesh:
        """Returns a copy of `mesh` whose abstract mesh has this chip. JAX shares the original among its users."""
        copy = object.__new__(_AbsentMesh)
        abstract = AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=chip.abstract)
        vars(copy).update(vars(mesh), abstract_mesh=abstract)
        return copy


@dataclass(frozen=True)
class AbsentLayout(Layout):
    """Holds a mesh of devices that stand in for `absent`, so that layers choose the kernels of that chip."""

    absent: AbsentDevice = field(kw_only=True)

    @property
    def device(self) -> Any:
        """Returns the chip that the mesh's devices stand in for."""
        return self.absent


def _gpu_target(name: str) -> dict[str, Any]:
    targets = gpu_targets()
    if name not in targets:
        described = ", ".join(card for card in targets if card != "all")
        raise InputError(f"The compiler has no description of {name}, only of {described}. Use `maxdeck mesh` for it.")
    return targets["all"] | targets[name]


def absent_device(chip: Chip) -> AbsentDevice:
    """Returns the description of one JAX device of a TPU or a GPU."""
    limit = round(chip.memory * 2**30)
    if chip.platform == "tpu":
        return AbsentDevice("tpu", chip.kinds[0], limit, chip.counted // chip.devices)
    target = _gpu_target(chip.name)
    return AbsentDevice(
        "gpu", chip.kinds[0], limit, target["core_count"], f"{target['cuda_compute_capability']['major']}.0"
    )


def simulated_layout(config: Config, hardware: Slice) -> AbsentLayout:
    """Returns the job's layout on simulated CPU devices. JAX must have at least as many of them as the hardware has."""
    shape = mesh_shape(config.hardware, hardware.all_devices, hardware.islands)
    mesh = make_mesh(config.updated(**shape.settings()).hardware, jax.devices("cpu")[: hardware.all_devices])
    chip = absent_device(hardware.chip)
    return AbsentLayout(_AbsentMesh.of(mesh, chip), read_rules(config.parallel), absent=chip)


def compiler_layout(config: Config, hardware: Slice) -> Layout:
    """Returns the job's layout on the compile-only devices of libtpu or of JAX's CUDA plugin."""
    rules = read_rules(config.parallel)
    if hardware.chip.platform == "tpu":
        return Layout(make_mesh(config.hardware, _tpu_devices(hardware)), rules)
    return AbsentLayout(make_mesh(config.hardware, _gpu_devices(hardware)), rules, absent=absent_device(hardware.chip))


def _tpu_devices(hardware: Slice) -> list[jax.Device]:
    """Returns compile-only devices for a slice.

    Without the right wrap and megacore settings, a v5p's all-gathers silently become all-reduces.
    """
    chip = hardware.chip
    sides = "x".join(map(str, hardware.topology))
    return topologies.get_topology_desc(
        f"{hardware.name.partition('-')[0]}:{sides}",
        "tpu",
        num_slices=hardware.slices,
        chip_config_name="megacore" if chip.counted > chip.devices else "default",
        chips_per_host_bounds=(1, 1, 1) if hardware.chips == 1 else (2, 2, 1),
        wrap=[*hardware.wraps, False][:3],
    ).devices


def _gpu_devices(hardware: Slice) -> list[jax.Device]:
    """Returns compile-only devices for some GPU hosts. Each host is an NVLink domain, which XLA calls a partition."""
    chip = hardware.chip
    target = {
        "gpu_device_info": _gpu_target(chip.name),
        "platform_name": '"CUDA"',
        "runtime_version": {"major": 13},  # Without it, XLA assumes a cuBLAS that has no FP8.
        "device_description_str": f'"{chip.kinds[0]}"',
    }
    topology = f"{hardware.islands}x1x{hardware.all_devices // hardware.islands}"
    return topologies.get_topology_desc(chip.name, "cuda", target_config=_text_proto(target), topology=topology).devices


def _text_proto(message: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in message.items()
    )
