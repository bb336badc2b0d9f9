"""Connects a job's config to the planner, for `maxdeck mesh` and for the job itself. A preset needs no JAX."""

import importlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import psutil

from maxdeck.engine.config.architecture import presets
from maxdeck.engine.config.checks import training_problems
from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.schema import Config, HardwareConfig
from maxdeck.engine.config.video import video_presets
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.devices import expected_hardware
from maxdeck.engine.plan import hardware as chips
from maxdeck.engine.plan.auxiliary_memory import TeacherManifest
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import Slice, find_chip, find_slice, sizes_of
from maxdeck.engine.plan.manifest import Manifest, preset_manifests
from maxdeck.engine.plan.per_device import ModelOutline
from maxdeck.engine.plan.search import Candidate, rank

if TYPE_CHECKING:
    from maxdeck.engine.layers.base import Build

THIS_HOST = "host"
_ASSUMED = "assumed"


def planned_config(arguments: Sequence[str] | None) -> Config:
    """Loads a job's config for planning, which needs only shapes, so the data and the weights may be left out."""

    def problems(config: Config) -> Iterator[str]:
        config = config.updated(dataset_type="grain", dataset_path=config.data.dataset_path or _ASSUMED)
        if config.compute.weight_quantization and not config.checkpoint.load_full_state_path:
            config = config.updated(load_parameters_path=_ASSUMED)
        return training_problems(config.kind.with_assumed_inputs(_ASSUMED))

    config = load_job(arguments or [], problems)
    if config.kind.planning_note:
        notice(config.kind.planning_note)
    return config


def manifest_of(config: Config, build: "Build | None" = None) -> Manifest:
    """Returns the model's manifest: a preset's stored one, or else one built with `build` or on the host."""
    model = config.model
    for name, shape in (presets() | video_presets()).items():
        if shape == model.architecture and not model.model_file:
            return preset_manifests(name)[name]
    from maxdeck.engine.checkpoints.source_model import host_build
    from maxdeck.engine.models.registry import read_model_spec

    return read_model_spec(model.architecture, model.model_file).manifest(build or host_build())


def outline_of(config: Config, manifest: Manifest, build: "Build | None" = None) -> ModelOutline:
    """Returns what the planner needs of the model, and of any frozen second model that runs in every step."""
    second = config.kind.second_model()
    if second is None:
        return ModelOutline(manifest)
    return ModelOutline(manifest, TeacherManifest(manifest_of(second, build), second.compute.weight_quantization))


def slice_of(kind: str, devices: int, islands: int = 1, memory_bytes: float = 0) -> Slice:
    """Describes attached devices. A CPU, or a GPU that the table lacks, gets rough speeds, only for ranking."""
    if kind == "cpu":
        cores = (os.cpu_count() or 1) / devices
        memory = psutil.virtual_memory().total / 2**30 / devices
        cpu = chips.Chip("cpu", [], 0.05 * cores, memory=memory / 2, bandwidth=10 * cores, link=10, network=1, pcie=10)
        return Slice(cpu, (devices // islands,), islands)
    chip = chips.chip_of_kind(kind)
    if not chip or not chip.memory:
        notice(f"The chip table has no figures for {kind}, so its times are an A100's.")
        chip = find_chip("a100")
    chip = replace(chip, memory=memory_bytes / 2**30 or chip.memory)
    if chip.platform == "gpu":
        return Slice(chip, (devices // islands,), islands)
    count = devices // islands // chip.devices
    return replace(next((x for x in sizes_of(chip) if x.chips == count), Slice(chip, (count,))), slices=islands)


def this_host(config: HardwareConfig) -> Slice:
    """Describes this host's devices without opening them."""
    (platform, count) = expected_hardware(config)
    found = chips.host_accelerators()
    if platform == "cpu":
        return slice_of("cpu", count)
    with suppress(Exception):  # No chip, library or driver, each under a type of its own.
        if platform == "tpu" and found:
            chip = find_chip(found.name)
            return slice_of(chip.kinds[0], count * chip.devices)
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        card = nvml.nvmlDeviceGetHandleByIndex(0)
        return slice_of(nvml.nvmlDeviceGetName(card), count, 1, 0.9 * nvml.nvmlDeviceGetMemoryInfo(card).total)
    raise InputError(f"Cannot tell which {platform.upper()} this host has. Name it: --hardware v6e-8, or h100-8.")


@dataclass(frozen=True)
class Planner:
    """Ranks the ways to run one job on any hardware. It leaves the `pinned` keys as they were given."""

    config: Config  # As it was given.
    outline: ModelOutline
    pinned: Collection[str]

    @property
    def name(self) -> str:
        """Returns the model's name, for display."""
        return self.config.model.model_name or self.config.model.load_parameters_path or self.outline.manifest.family

    def hardware(self, name: str) -> Slice:
        """Returns the slice that a name means. A bare chip name, such as v5p, means its smallest slice that fits."""
        if name == THIS_HOST:
            return this_host(self.config.hardware)
        slices = abs(self.config.hardware.compile_topology_num_slices)
        return find_slice(name, slices) if name.rpartition("-")[2].isdecimal() else self.smallest(find_chip(name))

    def rank(self, hardware: Slice, **changes: object) -> list[Candidate]:
        """Returns the candidates for the hardware, best first. `changes` alter the batch size or sequence length."""
        config = with_batch(self.config.updated(**changes), hardware.chip.platform, hardware.all_devices)
        if hardware.chip.platform == "cpu":
            config = config.updated(dtype=config.compute.dtype or "float32")
        return rank(self.outline, config, hardware, self.pinned)

    def smallest(self, chip: chips.Chip) -> Slice:
        """Returns the smallest slice on which the job fits, or else the largest."""
        freezes = self.config.lora.enable_lora or self.config.optimizer.trainable_parameters_mask
        # Weights of 4 bits, or else of 16 with their gradients.
        sizes = sizes_of(chip)
        least_bytes = (0.5 if freezes else 6) * self.outline.manifest.parameters
        for hardware in sizes:
            with suppress(InputError):  # Such as a pinned axis that this slice is too small for.
                if hardware.devices * chip.memory * 2**30 > least_bytes and self.rank(hardware)[0].fits:
                    return hardware
        return sizes[-1]
