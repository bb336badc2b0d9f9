"""Searches meshes, remat policies, microbatches and offload together, and ranks the results."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from maxdeck.engine.config.axes import MESH_KEYS, MeshShape, axis_key, divisors, mesh_shape
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.layer_runs import longest_run
from maxdeck.engine.plan.memory import MemoryEstimate, estimate_memory
from maxdeck.engine.plan.per_device import DeviceShare, ModelOutline
from maxdeck.engine.plan.ranking import Plan
from maxdeck.engine.plan.sharding import Rules, Sharding, read_rules
from maxdeck.engine.plan.timing import Network, Timing, estimate_time

USABLE = 0.93  # The rest is a reserve for the estimate's error.
Settings = dict[str, Any]
POLICIES: tuple[Settings, ...] = (  # From the least memory to the fastest.
    {"remat_policy": "custom", "decoder_layer_input": "offload", "optimizer_memory_host_offload": True},
    {"remat_policy": "custom", "decoder_layer_input": "offload"},
    *({"remat_policy": x} for x in ("full", "save_dot_with_context_except_mlp", "minimal_with_context", "none")),
)
_IMPLIED_KEYS = ("shard_optimizer_over_data", "num_pipeline_microbatches", "pipeline_parallel_layers")
OPEN_KEYS = {*MESH_KEYS, *POLICIES[0], *_IMPLIED_KEYS, "gradient_accumulation_steps"}  # What the search may change.


@dataclass(frozen=True)
class Candidate:
    """Holds one choice of mesh and settings with its estimates. `limit` is a device's memory in bytes."""

    config: BatchedConfig
    shape: MeshShape
    memory: MemoryEstimate
    timing: Timing
    limit: float

    @property
    def fits(self) -> bool:
        """Returns whether the estimated peak fits in a device's memory, with a reserve."""
        return self.memory.total <= USABLE * self.limit

    @property
    def tokens_per_second(self) -> float:
        """Returns the estimated throughput of all devices together."""
        return self.config.batch.global_batch_size * self.config.data.max_target_length / self.timing.seconds

    def rank(self) -> tuple[bool, float]:
        """Returns a sort key: those that fit come first, by step time, and the others by memory."""
        return not self.fits, self.timing.seconds if self.fits else self.memory.total

    def settings(self, given: Config) -> Settings:
        """Returns the keys that must be set to turn `given` into this candidate's config."""
        found = self.config.flat()
        before = given.flat()
        changed = {name: x for name, x in found.items() if name in OPEN_KEYS and x != before[name]}
        changed |= {
            name: found[name] for name in ("global_batch_size", "max_target_length") if found[name] != before[name]
        }
        if before["per_device_batch_size"] not in (None, found["per_device_batch_size"]):
            changed["per_device_batch_size"] = found["per_device_batch_size"]
        return changed


def given_keys(config: Config) -> set[str]:
    """Returns the searchable keys that the user set, which the search must keep."""
    sections = config.hardware, config.compute, config.custom_remat, config.parallel, config.batch
    return {name for section in sections for name in section.model_fields_set} & OPEN_KEYS


def evaluate(outline: ModelOutline, config: BatchedConfig, hardware: Slice) -> Candidate:
    """Returns the estimates for the config as it is, without a search."""
    shape = mesh_shape(config.hardware, hardware.all_devices, hardware.islands)
    return _candidate(_divided(outline, config, shape, read_rules(config.parallel)), config, Network(hardware, shape))


def _divided(outline: ModelOutline, config: BatchedConfig, shape: MeshShape, rules: Rules) -> DeviceShare:
    return DeviceShare(outline, config, Sharding(tuple(shape.sizes.items()), rules))


def _candidate(division: DeviceShare, config: BatchedConfig, network: Network) -> Candidate:
    chip = network.hardware.chip
    estimates = estimate_memory(division, config, chip), estimate_time(division, config, network)
    return Candidate(config, network.shape, *estimates, chip.memory * 2**30)


def rank(
    outline: ModelOutline, config: BatchedConfig, hardware: Slice, pinned: Collection[str] = ()
) -> list[Candidate]:
    """Returns the best candidate for each mesh, best first. The keys in `pinned` keep their values."""
    fixed = {name: x for name, x in config.flat().items() if name in pinned}
    rules = read_rules(config.parallel)
    start = config.reset(OPEN_KEYS).updated(**fixed)
    found: dict[str, Candidate | InputError] = {}
    for sizes in _meshes(outline, config, hardware):
        try:
            shape = mesh_shape(start.updated(**sizes | fixed).hardware, hardware.all_devices, hardware.islands)
            if str(shape) not in found:
                meshed = start.updated(**_implied_settings(outline, start, shape) | fixed | shape.settings())
                found[str(shape)] = _best_on(
                    _divided(outline, meshed, shape, rules), meshed, Network(hardware, shape), fixed
                )
        except InputError as error:
            found[str(sizes)] = error
    if not (candidates := [each for each in found.values() if isinstance(each, Candidate)]):
        raise next(each for each in found.values() if isinstance(each, InputError))
    return sorted(candidates, key=Candidate.rank)


def _meshes(outline: ModelOutline, config: BatchedConfig, hardware: Slice) -> Iterator[Settings]:
    """Yields the meshes to try.

    Each has at most one axis that splits a row's work, and one that keeps weights from being gathered. FSDP takes the
    rest.
    """
    devices = hardware.all_devices // hardware.islands
    islands = hardware.islands
    sizes = divisors(devices)[1:]
    is_short_of_rows = config.batch.global_batch_size < hardware.all_devices
    is_long = is_short_of_rows or config.data.max_target_length >= 16384
    row_axes = [("tensor_sequence", n) for n in sizes if n <= 16][:4] + [("context", n) for n in sizes if is_long][:5]
    weight_axes = [("expert", n) for n in sizes if outline.experts and outline.experts % n == 0][:6]
    weight_axes += [("data", n) for n in sizes if n in (2, 4, 16)]
    if sizes:
        weight_axes.append(("data", -1))
    weight_axes += [("pipeline", n) for n in sizes if n == 4]
    across = ["data", "fsdp", "pipeline"] if islands > 1 else ["data"]
    for first, second, outer in itertools.product([None, *row_axes], [None, *weight_axes], across):
        if outer == "data" or not second or second[0] == "expert":
            yield {axis_key(axis): n for axis, n in filter(None, (first, second))} | {axis_key(outer, "dcn"): -1}


def _implied_settings(outline: ModelOutline, config: BatchedConfig, shape: MeshShape) -> Settings:
    """Returns the settings that follow from a mesh."""
    sizes = shape.sizes
    run = longest_run(outline.runs)
    found: Settings = {"shard_optimizer_over_data": True} if shape.ici["data"] > 1 else {}
    if (stages := sizes["pipeline"]) > 1:
        if spare := len(run[0]) % stages:
            found["pipeline_parallel_layers"] = (len(run[0]) - spare or len(run[0])) * len(run)
        rows = config.batch.global_batch_size // (sizes["data"] * sizes["fsdp"] * sizes["expert"] * sizes["diloco"])
        found["num_pipeline_microbatches"] = stages * max(n for n in divisors(rows // stages or 1) if n <= 8)
    return found


def _best_on(division: DeviceShare, config: BatchedConfig, network: Network, fixed: Settings) -> Candidate:
    """Returns the best candidate on one mesh.

    Each remat policy takes the fewest microbatches that fit, since more only add time. A policy that saves more needs
    no fewer.
    """
    total = config.batch.global_batch_size
    hardware = network.hardware
    in_flight = division.schedule.microbatches // division.schedule.stages if division.schedule else 1
    counts = divisors(-(-total // (division.sharding.ways("batch") * in_flight)))
    counts = [fixed["gradient_accumulation_steps"]] if "gradient_accumulation_steps" in fixed else counts
    found: list[Candidate] = []
    for policy in _policies(hardware, fixed):
        for steps in counts:
            tried = config.updated(
                **policy, gradient_accumulation_steps=steps, per_device_batch_size=total / steps / hardware.all_devices
            )
            if estimate_memory(division, tried, hardware.chip).total <= USABLE * hardware.chip.memory * 2**30:
                counts = counts[counts.index(steps) :]
                break
        else:
            return min(found or [_candidate(division, tried, network)], key=Candidate.rank)
        found.append(_candidate(division, tried, network))
    return min(found, key=Candidate.rank)


def _policies(hardware: Slice, fixed: Settings) -> list[Settings]:
    offered = [x for x in POLICIES if hardware.chip.platform != "cpu" or x["remat_policy"] != "custom"]
    agreeing = [x for x in offered if all(fixed.get(name, value) == value for name, value in x.items())]
    return agreeing or [{}]


def overrides(candidate: Candidate, given: Config) -> list[str]:
    """Returns the `key=value` arguments that turn `given` into the candidate's config."""
    return [f"{name}={str(value).lower()}" for name, value in candidate.settings(given).items()]


def as_plan(
    candidate: Candidate, outline: ModelOutline, given: Config, hardware: Slice, tokens: float, price: float | None
) -> Plan:
    """Returns a candidate as plain data, with the days and the cost of training on `tokens`."""
    config = candidate.config
    timing = candidate.timing
    chips = hardware.chips * hardware.slices
    hours = tokens / candidate.tokens_per_second / 3600
    return Plan(
        axes=candidate.shape.sizes,
        dcn_axes=dict(candidate.shape.dcn),
        overrides=overrides(candidate, given),
        settings=candidate.settings(given),
        fits=candidate.fits,
        bytes_per_device=round(candidate.memory.total),
        memory={name: round(x) for name, x in candidate.memory._asdict().items()},
        step_seconds=timing.seconds,
        compute_seconds=timing.compute,
        communication_seconds=timing.communication,
        traffic_seconds=timing.traffic,
        bound=timing.bound,
        tokens_per_second_per_chip=candidate.tokens_per_second / chips,
        mfu=_mfu(candidate, outline, hardware),
        days=tokens / candidate.tokens_per_second / 86400,
        cost=None if price is None else hours * chips * price,
        remat_policy=config.compute.remat_policy,
        optimizer_memory_host_offload=bool(config.parallel.optimizer_memory_host_offload),
        gradient_accumulation_steps=config.batch.gradient_accumulation_steps,
    )


def _mfu(candidate: Candidate, outline: ModelOutline, hardware: Slice) -> float | None:
    """Returns the MFU that a job would log at the estimated speed. A CPU has no published peak."""
    if hardware.chip.platform == "cpu" or not hardware.chip.tflops:
        return None
    config = candidate.config
    flops = outline.manifest.training_flops_per_token(config.data.max_target_length, is_lora=config.lora.enable_lora)
    return candidate.tokens_per_second * flops / (hardware.all_devices * hardware.chip.tflops * 1e12)
