"""Works out one device's share of a model on a mesh, from the manifest alone. Sizes are in elements."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.plan.auxiliary_memory import TeacherManifest, frozen_bytes
from maxdeck.engine.plan.layer_runs import LayerRun, PipelineSchedule, longest_run, split_into_runs, with_pipeline
from maxdeck.engine.plan.manifest import TOWERS, Cost, Manifest, Tensor
from maxdeck.engine.plan.mesh_checks import require_even
from maxdeck.engine.plan.remat import LAYER_INPUT
from maxdeck.engine.plan.sharding import Sharding, ulysses_mesh_axes
from maxdeck.engine.plan.trainable import (
    QUANTIZED_BYTES,
    adapter_parameters,
    computed_bytes,
    frozen_towers,
    is_frozen,
    slot_bytes,
    stored_bytes,
    trained_by_role,
)

_USUAL_BUFFER_FACTOR = 1.25  # The largest of the grouped matmul kernels' defaults.


@dataclass(frozen=True)
class LayerShare:
    """Holds a device's share of one layer, or of everything outside the layers. All but the weights are per token."""

    layers: int  # How many such layers the device has a share of.
    is_pipelined: bool
    stored: float  # Weights at rest.
    stored_experts: float
    gathered: float  # Weights while in use.
    gathered_experts: float
    activations: float  # What the backward pass needs.
    named: defaultdict[str, float]  # What remat policies can keep.
    flops: dict[str, float]  # Of the forward pass, by the result's name.
    attention_flops: float
    expert_flops: float
    routed: int  # Experts that a token goes to.


class LayerGroup(NamedTuple):
    """Holds a set of layers that have identical tensors and costs."""

    layers: list[int]
    tensors: Counter[tuple[tuple[int, ...], tuple[str, ...]]]  # Of one layer, by shape and axes.
    costs: list[Cost]

    def sizes_of(self, axis: str) -> set[int]:
        """Returns the sizes that a logical axis has in the group's tensors."""
        return {shape[axes.index(axis)] for shape, axes in self.tensors if axis in axes}


@dataclass(frozen=True)
class ModelOutline:
    """Caches the facts about a model that do not depend on the mesh."""

    manifest: Manifest
    teacher: TeacherManifest | None = None

    @cached_property
    def groups(self) -> list[LayerGroup]:
        """Returns the groups of identical layers. The first group is everything outside the layers."""
        tensors = defaultdict[range, list[Any]](list)
        costs = defaultdict(list)
        for tensor in self.manifest.tensors:
            copies = tensor.elements // math.prod(tensor.shape) if tensor.name.startswith(TOWERS) else 1
            tensors[_layers_of(tensor)] += [(tensor.shape, tensor.axes)] * copies
        for cost in self.manifest.costs:
            costs[range(*cost.layers) if cost.layers else range(0)].append(cost.for_one_layer())
        alike: dict[object, LayerGroup] = {}
        for layers in sorted(tensors, key=list):
            group = LayerGroup([], Counter(tensors[layers]), costs[layers])
            alike.setdefault((frozenset(group.tensors.items()), frozenset(group.costs)), group).layers.extend(layers)
        return [*alike.values()]

    @cached_property
    def trained(self) -> Callable[..., Counter[str]]:
        """Returns a cached `trained_by_role` for this model."""
        return cache(partial(trained_by_role, self.manifest))

    @cached_property
    def runs(self) -> list[LayerRun]:
        """Returns the runs of layers that can be scanned."""
        ranges = {range(*cost.layers) for cost in self.manifest.costs if cost.layers}
        return split_into_runs([first for _, first in sorted((n, layers.start) for layers in ranges for n in layers)])

    @cached_property
    def period(self) -> int:
        """Returns the number of layers in the longest run's repeating pattern."""
        return len(longest_run(self.runs))

    @cached_property
    def heads(self) -> int:
        """Returns the GCD of the attention layers' query heads. A recurrent layer's heads need not be sharded."""
        attending = (group for group in self.groups if any(cost.flops_per_key for cost in group.costs))
        return math.gcd(*(size for group in attending for size in group.sizes_of("heads")))

    @cached_property
    def experts(self) -> int:
        """Returns the GCD of the layers' numbers of experts, or 0 for a dense model."""
        return math.gcd(*(size for group in self.groups for size in group.sizes_of("expert")))

    @cached_property
    def table(self) -> Tensor:
        """Returns the token embedding table."""
        return next(tensor for tensor in self.manifest.tensors if tensor.name == "embed.table")

    @cached_property
    def residual(self) -> int:
        """Returns the elements per token of a layer's input."""
        return sum(cost.named for cost in self.manifest.costs if cost.name == LAYER_INPUT)


def _layers_of(tensor: Tensor) -> range:
    owner, index, *_ = [*tensor.name.split("."), ""]
    if owner != "layers":
        return range(0)
    return range(*tensor.layers) if tensor.layers else range(int(index), int(index) + 1)


def _tower_costs(manifest: Manifest, config: BatchedConfig) -> Iterator[Cost]:
    """Yields the towers' costs per token of a row. A frozen tower has no backward pass, and saves nothing."""
    length = config.data.max_target_length
    share = min(config.data.max_media_tokens_per_seq or length, length) / length
    for cost in manifest.tower_costs if config.kind.trains_on_media else ():
        kept = 0 if is_frozen(frozen_towers(config), f"{TOWERS}{cost.tower}.layers") else share
        sizes = {"saved_activations": round(kept * cost.saved_activations), "named": round(kept * cost.named)}
        yield replace(cost, flops=round(cost.flops * (kept or share / 3)), **sizes)  # type: ignore[arg-type]


def _for_each_weight(outline: ModelOutline, config: BatchedConfig) -> tuple[float, float, float]:
    """Returns three averages per weight: the share trained, its bytes, and the optimizer's bytes.

    A weight's bytes include those of adapters and frozen models.
    """
    mask = config.optimizer.trainable_parameters_mask
    everything = outline.trained(())
    trained = outline.trained(mask, frozen_towers(config))
    whole = everything.total()
    size = float(stored_bytes(config))
    if config.lora.enable_lora:
        adapter = adapter_parameters(outline.manifest, config.lora.lora_rank)
        trained = Counter(adapter=adapter) + (trained if mask else Counter())
        spared = size - QUANTIZED_BYTES.get(config.compute.weight_quantization, size)
        size += (4 * adapter - spared * everything["matrix"]) / whole
    share = trained.total() / whole
    slots = sum(n * slot_bytes(config.optimizer, role) for role, n in trained.items())
    size += computed_bytes(config) * share * config.kind.holds_reference
    return share, size + frozen_bytes(outline.manifest, outline.teacher, config) / whole, slots / whole


class DeviceShare:
    """Holds one device's share of a model under a sharding. It raises an InputError where the engine would."""

    def __init__(self, outline: ModelOutline, config: BatchedConfig, sharding: Sharding) -> None:
        self.outline = outline
        self.sharding = sharding
        self.length = config.data.max_target_length
        shape = config.kind.batch_shape(outline.manifest.can_share_prefixes)
        self._row_length = shape.length
        # Attention and recurrent layers may run on rows that are expanded to whole sequences.
        self._expansion = max(1, shape.expanded_rows * self.length / shape.length)
        self._asked_buffer_factor = config.kernels.ragged_buffer_factor or _USUAL_BUFFER_FACTOR
        self.ulysses_axes = ulysses_mesh_axes(sharding.in_use["length"], config.parallel.context_parallel_strategy)
        require_even(sharding, sharding.in_use["residual"], self.length, "tokens of a row")
        head_axes = sharding.in_use["heads"] + ulysses_mesh_axes(sharding.in_use["length"])
        require_even(sharding, head_axes, outline.heads, "query heads")
        require_even(sharding, sharding.in_use["expert"], outline.experts, "experts")
        stages = sharding.sizes["pipeline"]
        self.schedule: PipelineSchedule | None = (
            with_pipeline(outline.runs, stages, config.parallel)[1] if stages > 1 else None
        )
        table = outline.table
        self.staged = sharding.without("pipeline")
        self.stored_table = table.elements / sharding.size(sum(sharding.stored(table.shape, table.axes), ()))
        self.vocab_rows = table.shape[0] // sharding.size(sharding.used(table.shape, table.axes)[0])
        ends, *groups = outline.groups
        costs = [*_tower_costs(outline.manifest, config)]
        self.parts = []
        self.towers = self._part(1, False, LayerGroup([], Counter(), costs))
        for group in (ends._replace(costs=[*ends.costs, *(Cost(x.count * x.flops) for x in costs)]), *groups):
            piped = sum(map(self.schedule.holds, group.layers)) if self.schedule else 0
            for count, is_piped in ((piped // stages, True), (max(len(group.layers), 1) - piped, False)):
                if count:
                    self.parts.append(self._part(count, is_piped, group))
        self.stored = sum(part.layers * part.stored for part in self.parts)
        self.trained_share, self.weight_bytes, self.slot_bytes = _for_each_weight(outline, config)

    def _part(self, count: int, is_pipelined: bool, group: LayerGroup) -> LayerShare:
        sharding = self.staged if is_pipelined else self.sharding
        stored = [0.0, 0.0]
        gathered = [0.0, 0.0]
        costs = group.costs
        for (shape, axes), repeats in group.tensors.items():
            stored[axes[0] == "expert"] += (
                repeats * math.prod(shape) / sharding.size(sum(sharding.stored(shape, axes), ()))
            )
            gathered[axes[0] == "expert"] += (
                repeats * math.prod(shape) / sharding.size(sum(sharding.used(shape, axes), ()))
            )
        activations = 0.0
        tensor = sharding.ways("mlp")
        named = defaultdict[str, float](float)
        flops = defaultdict[str, float](float)
        for cost in costs:
            ways = tensor if cost.is_wide else sharding.ways("residual") / sharding.ways("length")
            share = cost.count / ways * (self.buffer_factor(cost.routed) if cost.routed else 1)
            share *= self._expansion if cost.name == "context" else 1
            activations += cost.saved_activations * share
            named[cost.name] += cost.named * share
            flops[cost.name] += cost.count * cost.flops / tensor
        attention = sum(cost.forward_flops(self.length) - cost.count * cost.flops for cost in costs) / tensor
        attention *= self._expansion
        in_experts = sum(cost.count * cost.flops for cost in costs if cost.routed) / tensor
        weights = (sum(stored), stored[True], sum(gathered), gathered[True])
        routed = max((cost.routed for cost in costs), default=0)
        return LayerShare(count, is_pipelined, *weights, activations, named, flops, attention, in_experts, routed)

    def buffer_factor(self, chosen: int) -> float:
        """Returns how many times larger the experts' buffers are than their usual contents.

        See `parallel.expert_parallel`.
        """
        shards = self.sharding.ways("expert")
        worst = shards * min(chosen, self.outline.experts // shards) / chosen
        return worst if self._asked_buffer_factor < 0 else min(worst, self._asked_buffer_factor)

    def tokens(self, config: BatchedConfig) -> float:
        """Returns a device's tokens in one microbatch, including padding rows."""
        sharding = self.sharding
        steps = config.batch.gradient_accumulation_steps
        shape = config.kind.batch_shape(self.outline.manifest.can_share_prefixes)
        rows = sharding.padded_rows(shape.rows, steps) / steps * config.kind.trained_sequences
        return rows / sharding.ways("batch") * shape.length / sharding.ways("length")

    def passes(self, part: LayerShare, tokens: float) -> tuple[float, float]:
        """Returns how many times a microbatch runs each of a device's layers, and on how many tokens."""
        if not (part.is_pipelined and self.schedule):
            return 1, tokens
        row = self._row_length / self.sharding.ways("length")
        rows = math.ceil(tokens / row * self.schedule.stages / self.schedule.microbatches)
        return self.schedule.ticks / len(self.schedule.repeats), rows * row
