"""Estimates a step's time with a roofline model. docs/planning.md has the method, and how close it comes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from maxdeck.engine.config.axes import AXES, MeshShape
from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.plan.auxiliary_memory import frozen_flops
from maxdeck.engine.plan.forecast import Component
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.memory import kept_elements
from maxdeck.engine.plan.mesh_checks import uses_diloco
from maxdeck.engine.plan.per_device import DeviceShare, LayerShare
from maxdeck.engine.plan.remat import LAYER_INPUT, saved_activations
from maxdeck.engine.plan.sharding import MeshAxes
from maxdeck.engine.plan.trainable import computed_bytes

# Chosen with published runs in view. benchmarks/planning.py compares.
# The cost of a FLOP in attention and in experts, relative to one in a plain matmul.
_ATTENTION_COST = 1.2
_EXPERT_COST = 1.4
_TRIPS_TO_MEMORY = 2  # For an activation, in each pass over a layer.
_EXPOSED_SHARE = 0.2  # The share of overlapped traffic that still costs time.
_OVERLAPPED = ("fsdp", "data", "offload")  # Traffic that can overlap with compute.
_PASSES = ("forward", "backward", "recompute")
_COMPONENTS = {  # By the name of a cost in the manifest. The decoder states the head's FLOPs with its layers' input.
    **dict.fromkeys(("query_proj", "key_proj", "value_proj", "out_proj"), Component.ATTENTION_PROJECTIONS),
    **dict.fromkeys(("mlpwi", "mlpwo"), Component.MLP),
    "context": Component.ATTENTION_KERNEL,
    LAYER_INPUT: Component.HEAD,
}


class Timing(NamedTuple):
    """Holds a step's seconds of compute and of communication, before any overlap."""

    compute: float
    traffic: dict[str, float]  # Seconds, by cause.
    split: dict[tuple[Component, str], float]  # The seconds of compute, by component and pass.

    @property
    def communication(self) -> float:
        """Returns the seconds of all communication together."""
        return sum(self.traffic.values())

    @property
    def seconds(self) -> float:
        """Returns the step's time, with the overlap of compute and communication."""
        hidden = sum(self.traffic.get(cause, 0) for cause in _OVERLAPPED)
        return max(self.compute, hidden) + _EXPOSED_SHARE * min(self.compute, hidden) + self.communication - hidden

    @property
    def bound(self) -> str:
        """Returns "compute", or the largest cause of traffic if communication takes longer."""
        return "compute" if self.compute >= self.communication else max(self.traffic, key=self.traffic.__getitem__)


class Network:
    """Gives the seconds per byte of collectives over some mesh axes."""

    def __init__(self, hardware: Slice, shape: MeshShape) -> None:
        self.hardware = hardware
        self.shape = shape
        self.gather = cache(self._gather)
        self.all_to_all = cache(self._all_to_all)

    def _sizes(self, axes: MeshAxes) -> tuple[int, int]:
        within, across = (math.prod(sizes[axis] for axis in axes) for sizes in self.shape)
        return within, across

    def _links(self, devices: int) -> tuple[float, int]:
        """Returns the bytes per second into one of this many neighbours, and the longest side that they span."""
        chip = self.hardware.chip
        sides = 1
        rings = 0.0
        if chip.platform != "tpu":
            return chip.link * 1e9 / 2, 4
        for side, wraps in sorted(zip(self.hardware.topology, self.hardware.wraps, strict=True)):
            if devices > 1 and side > 1:
                rings = rings + (1 if wraps and devices >= side else 0.5)
                sides = max(sides, min(side, devices))
                devices = -(-devices // side)
        return chip.link * 1e9 * max(rings, 0.5), sides

    def _gather(self, axes: MeshAxes) -> float:
        """Returns an all-gather's time per gathered byte. A reduce-scatter costs the same, an all-reduce twice."""
        within, across = self._sizes(axes)
        return (1 - 1 / within) / self._links(within)[0] + (1 - 1 / across) / within / self._between_slices

    def _all_to_all(self, axes: MeshAxes) -> float:
        """Returns the time per byte on a device of an all-to-all or a collective permute."""
        within, across = self._sizes(axes)
        bandwidth, side = self._links(within)
        return (1 - 1 / within) * max(side / 4, 1) / bandwidth + (1 - 1 / across) / self._between_slices

    @property
    def _between_slices(self) -> float:
        return self.hardware.chip.network * 1e9


def estimate_time(division: DeviceShare, config: BatchedConfig, network: Network) -> Timing:
    """Estimates the compute and communication time of one step, over all its microbatches."""
    chip = network.hardware.chip
    tokens = division.tokens(config)
    size = computed_bytes(config)
    steps = config.batch.gradient_accumulation_steps
    policy = config.compute.remat_policy or "full"
    kept = None if policy == "none" else set().union(*saved_activations(policy, dict(config.custom_remat)))
    peak = (chip.tflops or 1) * 1e12 * chip.efficiency
    bandwidth = chip.bandwidth * 1e9
    split = defaultdict[tuple[Component, str], float](float)
    traffic = defaultdict[str, float](float)
    for part in division.parts:
        passes, each = division.passes(part, tokens)
        times = steps * part.layers * passes
        remat = kept if part is not division.parts[0] else None
        for component, by_pass in _flops(part, remat):
            for pass_name, flops in zip(_PASSES, by_pass, strict=True):
                split[component, pass_name] += times * each * flops / peak
        moved = times * each * size * part.activations * _TRIPS_TO_MEMORY
        for pass_name, trips in zip(_PASSES, (1, 2, remat is not None), strict=True):
            split[Component.OTHER, pass_name] += trips * moved / bandwidth
        for cause, seconds in _traffic(division, part, each, remat is not None, network).items():
            traffic[cause] += times * size * seconds
    stored = division.stored
    outline = division.outline
    shape = config.kind.batch_shape(outline.manifest.can_share_prefixes)
    own_tokens = shape.rows * shape.length / network.hardware.all_devices
    split[Component.FROZEN, "forward"] = own_tokens * frozen_flops(outline.manifest, outline.teacher, config) / peak
    split[Component.OPTIMIZER, "update"] = (20 + 12 * steps) * stored / bandwidth
    period = config.diloco.diloco_sync_period if uses_diloco(config, division.sharding) else 1
    traffic["diloco"] = 8 * stored * network.gather(("diloco",)) / period
    traffic["offload"] = 2 * steps * size * kept_elements(division, config, tokens, on_host=True) / (chip.pcie * 1e9)
    offloaded = stored * division.slot_bytes * config.parallel.optimizer_memory_host_offload
    traffic["optimizer offload"] = 2 * offloaded / (chip.pcie * 1e9)
    return Timing(sum(split.values()), {cause: seconds for cause, seconds in traffic.items() if seconds}, dict(split))


def _flops(part: LayerShare, kept: set[str] | None) -> Iterator[tuple[Component, tuple[float, float, float]]]:
    """Yields a layer's weighted FLOPs per token by component, in the forward pass, the backward pass and recomputed.

    Fused attention's backward pass computes its scores again. No gradient needs a layer's last result.
    """
    surcharge = (_EXPERT_COST - 1) * part.expert_flops / sum(part.flops.values())
    for name, forward in part.flops.items():
        again = 0 if kept is None or name in kept or name == "mlpwo" else forward
        yield _COMPONENTS.get(name, Component.OTHER), (forward, 2 * forward, again)
        if surcharge:
            yield Component.MLP, (surcharge * forward, 2 * surcharge * forward, surcharge * again)
    forward = _ATTENTION_COST * part.attention_flops
    yield Component.ATTENTION_KERNEL, (forward, 2.5 * forward, 0 if kept is None or "context" in kept else forward)


def _traffic(
    division: DeviceShare, part: LayerShare, tokens: float, has_remat: bool, network: Network
) -> dict[str, float]:
    """Returns the seconds of communication by cause in one pass over one layer, if an element were one byte."""
    sharding = division.staged if part.is_pipelined else division.sharding
    used = sharding.in_use
    trips = 2 + has_remat
    width = division.outline.table.shape[1]
    over = sharding.at_rest["embed"]
    experts_over = tuple(axis for axis in over if axis not in used["expert"])
    gathering = (part.gathered - part.gathered_experts) * network.gather(over)
    replicas = tuple(axis for axis in AXES[1:] if axis in used["batch"] + used["length"] and axis not in over)
    keys = part.named["key_proj"] + part.named["value_proj"]
    cut = used["length"][: -len(division.ulysses_axes) or None]
    return {
        "fsdp": trips * (gathering + part.gathered_experts * network.gather(experts_over)),
        "data": 2 * part.stored * network.gather(replicas),
        "tensor": 4 * trips * tokens * width * max(part.routed / 2, 1) * network.gather(used["mlp"]),
        "expert": 2 * trips * tokens * width * part.routed * network.all_to_all(used["expert"]),
        "context": trips
        * tokens
        * bool(part.attention_flops)
        * (
            keys * sharding.size(cut) * network.gather(cut)
            + (keys + 2 * part.named["context"]) * network.all_to_all(used["length"])
        ),
        "pipeline": part.is_pipelined
        * 2
        * tokens
        * division.outline.residual
        * network.all_to_all(("pipeline",))
        / part.layers,
    }
