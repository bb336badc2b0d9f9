"""Builds a model's manifest for the planner: its tensors, and the costs that its modules declare."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flax import nnx

from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.stack import Stack, label
from maxdeck.engine.layers.state import variables
from maxdeck.engine.plan.manifest import Cost, Manifest, Tensor

_USUAL_PATCHES = 1024  # The number of patches assumed for an image, in towers that take images of any size.


def manifest(model: Decoder, family: str) -> Manifest:
    """Returns the manifest of a model built with scanned layers. Each stack of layers is one entry with a count."""
    can_share = isinstance(model, Decoder) and model.can_share_prefixes
    return Manifest(family, [*_tensors(model)], _text_costs(model), [*_tower_costs(model)], 0, can_share)


def _bounds(layers: range | None) -> tuple[int, int, int] | None:
    return (layers.start, layers.stop, layers.step) if layers else None


def _declared_costs(module: Any) -> list[Cost]:
    declared = module.cost() if hasattr(module, "cost") else []
    return declared if isinstance(declared, list) else [declared]


def _tensors(model: Decoder) -> Iterator[Tensor]:
    for name, variable in variables(model).items():
        layers = variable.layers
        shape = variable.get_value().shape
        if layers:
            name = name.replace(f".{label(layers)}.", ".{n}.", 1)
            shape = shape[1:]
        yield Tensor(name, shape, variable.axes, variable.role, _bounds(layers))


def _text_costs(model: Decoder) -> list[Cost]:
    ranges: dict[tuple[Any, ...], range] = {("layers", label(layers)): layers for layers, _ in model.layers.blocks()}
    counts: Counter[Cost] = Counter()
    for path, module in nnx.iter_modules(model):
        layers = ranges.get(path[:2])
        for cost in _declared_costs(module) if path[:1] != ("towers",) else ():
            counts[replace(cost, layers=_bounds(layers))] += len(layers) if layers else 1
    costs = [replace(cost, count=count) for cost, count in counts.items()]
    return [cost.twice() if cost.layers and model.shape.blocks else cost for cost in costs]


def _tower_costs(model: Decoder) -> Iterator[Cost]:
    for name, tower in model.shape.towers:
        share = tower.unit_positions / tower.unit_tokens
        keys = max(tower.unit_positions, _USUAL_PATCHES)
        stacks = (module for _, module in nnx.iter_modules(model.towers[name]) if isinstance(module, Stack))
        for layers, block in (each for stack in stacks for each in stack.blocks()):
            for cost in (cost for _, module in nnx.iter_modules(block) for cost in _declared_costs(module)):
                sizes = {"flops": cost.flops + keys * cost.flops_per_key, "named": cost.named, "flops_per_key": 0}
                sizes["saved_activations"] = cost.saved_activations
                scaled: dict[str, Any] = {field: round(share * x) for field, x in sizes.items()}
                yield replace(cost, **scaled, count=len(layers), tower=name)


def kernels_of(model: Decoder) -> dict[str, str]:
    """Returns the kernel in use for each operation, other than the main attention kernel."""
    found = dict(pair for _, module in nnx.iter_modules(model) for pair in getattr(module, "kernel_names", ()))
    return found | ({"matmuls": model.build.quantization} if model.build.quantization else {})
