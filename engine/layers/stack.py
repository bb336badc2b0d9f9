"""The layers of a model. Only this file knows of scan and remat."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context, Reports

Caches = dict[str, Any]

_QKV = ("query_proj", "key_proj", "value_proj")
SAVED_UNDER = {  # What each of MaxText's remat policies keeps, besides a layer's input.
    "full": (),
    "save_out_proj": ("out_proj",),
    "save_qkv_proj": _QKV,
    "save_dot_except_mlp": (*_QKV, "out_proj"),
    "save_dot_with_context_except_mlp": (*_QKV, "out_proj", "context"),
    "save_dot_except_mlpwi": (*_QKV, "out_proj", "mlpwo"),
    "minimal": (*_QKV, "out_proj", "mlpwo", "mlpwi"),
    "minimal_with_context": (*_QKV, "out_proj", "mlpwo", "mlpwi", "context"),
}


def split_into_runs(shapes: Sequence[Hashable]) -> list[tuple[range, ...]]:
    """Consecutive runs of a repeating pattern. A run lists, for each place in its pattern, the layers there.

    A B C B C B gives [(0,)], [(1, 3), (2, 4)], [(5,)].
    """

    def repeats(start: int, period: int) -> int:
        pattern, count = shapes[start : start + period], 1
        while shapes[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        return count

    runs, start = [], 0
    while start < len(shapes):
        periods = [period for period in range(1, (len(shapes) - start) // 2 + 1) if repeats(start, period) > 1]
        period = max(periods, key=lambda p: (repeats(start, p) - 1) * p, default=1)  # Spares the most compiling.
        stop = start + period * repeats(start, period)
        runs.append(tuple(range(start + place, stop, period) for place in range(period)))
        start = stop
    return runs


def label(layers: range) -> str:
    """`7` for one layer, `0-31` for a stack of them, `1-5x2` for layers 1, 3 and 5."""
    if len(layers) == 1:
        return str(layers[0])
    return f"{layers[0]}-{layers[-1]}" + (f"x{layers.step}" if layers.step > 1 else "")


def layer_context(ctx: Context, index: Array | int, shared: dict[str, Any]) -> Context:
    key = None if ctx.key is None else jax.random.fold_in(ctx.key, index)
    return replace(ctx, key=key, reports={}, shared=dict(shared), own=None if ctx.own is None else ctx.own[index])


class Stack(nnx.Module):
    """Calls `block(carry, ctx, cache) -> (carry, cache)` for each shape. Caches and reports are keyed by label."""

    def __init__(self, shapes: Sequence[Hashable], block: Callable[[Any, Build], nnx.Module], build: Build) -> None:
        self.remat_policy, self.shapes = build.remat_policy, tuple(shapes)
        unrolled = [(range(index, index + 1),) for index in range(len(shapes))]
        self.runs = tuple(split_into_runs(self.shapes) if build.scan_layers else unrolled)
        for run in self.runs:
            for layers in run:
                stacked = layers if len(layers) > 1 else None
                setattr(self, label(layers), block(shapes[layers[0]], replace(build, layers=stacked)))

    def blocks(self) -> Iterator[tuple[range, Any]]:
        return ((layers, getattr(self, label(layers))) for run in self.runs for layers in run)

    def __call__(self, carry: Any, ctx: Context, caches: Caches | None) -> tuple[Any, Caches, dict[str, Reports]]:
        """Here `ctx.own` has all the layers' own inputs, along its first axis."""
        carry = (carry, ctx.shared)
        new_caches: Caches = {}
        reports: dict[str, Reports] = {}
        for run in self.runs:
            names, is_scanned = [label(layers) for layers in run], len(run[0]) > 1
            indices = [jnp.array(layers) if is_scanned else layers[0] for layers in run]
            inputs = [(getattr(self, name), caches and caches[name], i) for name, i in zip(names, indices, strict=True)]
            pattern = partial(self._call_pattern, ctx, is_scanned)
            carry, outputs = jax.lax.scan(pattern, carry, inputs) if is_scanned else pattern(carry, inputs)
            for name, output in zip(names, outputs, strict=True):
                new_caches[name], reports[name] = output
        return carry[0], new_caches, reports

    def _call_pattern(self, ctx: Context, is_scanned: bool, carry: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        def call(carry: Any, block: Any, cache: Any, index: Array) -> tuple[Any, tuple[Any, Reports]]:
            own = layer_context(ctx, index, carry[1])
            x, cache = block(carry[0], own, cache)
            return (x, own.shared), (cache, own.reports)

        if self.remat_policy != "none":
            policy = jax.checkpoint_policies.save_only_these_names(*SAVED_UNDER[self.remat_policy])
            call = jax.checkpoint(call, policy=policy, prevent_cse=not is_scanned)
        outputs = []
        for layer in inputs:
            carry, output = call(carry, *layer)
            outputs.append(output)
        return carry, outputs

    def empty_cache(self, slots: int, length: int) -> Caches:
        def for_each(layers: range, x: Array) -> Array:
            return jnp.broadcast_to(x, (len(layers), *x.shape)) if len(layers) > 1 else x

        return {
            label(layers): jax.tree.map(partial(for_each, layers), block.empty_cache(slots, length))
            for layers, block in self.blocks()
        }

    def summary(self, reports: dict[str, Reports]) -> Reports:
        """What modules with `summary(stats)` make of their reports, for the log. Of all layers, the largest stands."""
        found: Reports = {}
        for layers, block in self.blocks():
            for module in (module for _, module in nnx.iter_modules(block) if hasattr(module, "summary")):
                summarize = jax.vmap(module.summary) if len(layers) > 1 else module.summary
                for name, values in summarize(reports[label(layers)]).items():
                    found[name] = jnp.maximum(found.get(name, -jnp.inf), values.max())
        return found

    def after_step(self, reports: dict[str, Reports]) -> None:
        """Gives each module that has `after_step(stats)` its own layer's reports, summed over the batch."""

        def update(block: nnx.Module, stats: Reports) -> nnx.Module:
            for _, module in nnx.iter_modules(block):
                if hasattr(module, "after_step"):
                    module.after_step(stats)
            return block

        for layers, block in self.blocks():
            if any(hasattr(module, "after_step") for _, module in nnx.iter_modules(block)):
                name = label(layers)
                setattr(self, name, (jax.vmap(update) if len(layers) > 1 else update)(block, reports[name]))
