"""Runs the layers of a model. Scan, remat, offloading and pipeline parallelism are applied here, and nowhere else."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

from maxdeck.engine.layers.base import ROUTES, Build, Context, Reports
from maxdeck.engine.layers.cache import CacheSize, closed, opened
from maxdeck.engine.layers.lora import choose_adapters, seed_adapters
from maxdeck.engine.layers.moe.router import Router
from maxdeck.engine.layers.scopes import scope_name, scope_submodules
from maxdeck.engine.parallel import pipeline
from maxdeck.engine.plan.layer_runs import PipelineSchedule, split_into_runs, with_pipeline
from maxdeck.engine.plan.remat import LAYER_INPUT, saved_activations

Caches = dict[str, Any]


def label(layers: range) -> str:
    """Returns the name of a stack of layers: `7` for one layer, `0-31` for a run, `1-5x2` for layers 1, 3 and 5."""
    if len(layers) == 1:
        return str(layers[0])
    return f"{layers[0]}-{layers[-1]}" + (f"x{layers.step}" if layers.step > 1 else "")


def _indices(layers: range) -> Array | int:
    return jnp.array(layers) if len(layers) > 1 else layers[0]


def layer_context(ctx: Context, index: Array | int, shared: dict[str, Any]) -> Context:
    """Returns the context for layer `index`, with its own random key, per-layer input, routes and empty reports."""
    key = None if ctx.key is None else jax.random.fold_in(ctx.key, index)
    own = None if ctx.own is None else ctx.own[index]
    routes = None if ctx.routes is None else ctx.routes[:, :, index]
    return replace(ctx, key=key, reports={}, shared=dict(shared), own=own, routes=routes)


class Stack(nnx.Module):
    """Calls `block(carry, ctx, cache) -> (carry, cache)` for each layer.

    Layers of the same shape may be stacked into one module and scanned. Caches and reports are keyed by the stack's
    `label`.
    """

    def __init__(self, shapes: Sequence[Hashable], block: Callable[[Any, Build], nnx.Module], build: Build) -> None:
        self.build = build
        self.shapes = tuple(shapes)
        self.schedule = None
        self.reports_activations = False  # The layer probe sets it on its own copy of the model.
        on_mesh = build.layout.mesh.shape[pipeline.AXIS]
        stages = (build.stages or on_mesh) if len(shapes) > 1 else 1
        unrolled = [(range(index, index + 1),) for index in range(len(shapes))]
        kinds = [(shape, dict(build.unlike).get(index)) for index, shape in enumerate(shapes)]
        runs = split_into_runs(kinds) if build.scan_layers or stages > 1 else unrolled
        if stages > 1:
            runs, schedule = with_pipeline(runs, stages, build.parallel)
            self.schedule = schedule if stages == on_mesh else None
        self.runs = tuple(runs)
        for layers in (layers for run in runs for layers in run):
            is_pipelined = self.schedule and self.schedule.holds(layers[0])
            layout = build.layout.without(pipeline.AXIS) if is_pipelined else build.layout
            own = replace(build, layout=layout, layers=layers if len(layers) > 1 else None)
            setattr(self, label(layers), block(shapes[layers[0]], own))
            scope_submodules(getattr(self, label(layers)))

    def blocks(self) -> Iterator[tuple[range, Any]]:
        """Yields each stack's layer indices and its module."""
        return ((layers, getattr(self, label(layers))) for run in self.runs for layers in run)

    @jax.named_scope("layer_scan")
    def __call__(self, carry: Any, ctx: Context) -> tuple[Any, dict[str, Reports]]:
        """Runs all the layers without caches. Here `ctx.own` holds every layer's input along its first axis."""
        carry = (carry, ctx.shared)
        results = dict[range, Any]()
        # In training, a layer that is like an earlier one is neither traced nor differentiated again.
        traced_once = jax.jit(partial(self._call_pattern, ctx, False), inline=True)
        for run in self.runs:
            if self.schedule is None or run not in self.schedule.repeats:
                inputs = [(getattr(self, label(x)), None, _indices(x)) for x in run]
                is_scanned = len(run[0]) > 1
                is_plain = is_scanned or ctx.key is None
                pattern: Callable[..., Any] = partial(self._call_pattern, ctx, is_scanned) if is_plain else traced_once
                carry, outputs = jax.lax.scan(pattern, carry, inputs) if is_scanned else pattern(carry, inputs)
                results |= zip(run, outputs, strict=True)
            elif run == self.schedule.repeats[0]:
                carry, by_repeat = self._through_pipeline(carry, ctx, self.schedule)
                for repeat, outputs in zip(self.schedule.repeats, by_repeat, strict=True):
                    results |= zip(repeat, outputs, strict=True)
        return carry[0], {label(layers): reported for layers, (_, reported) in results.items()}

    def _call_pattern(self, ctx: Context, is_scanned: bool, carry: Any, inputs: list[Any]) -> tuple[Any, list[Any]]:
        """Runs one period of a repeating pattern of layers. This is the body of the scan."""

        def call(carry: Any, block: Any, cache: Any, index: Array) -> tuple[Any, tuple[Any, Reports]]:
            x, shared = checkpoint_name(carry, LAYER_INPUT)
            own = layer_context(ctx, index, shared)
            with jax.named_scope(f"layer.{scope_name(block)}"):
                own = replace(own, shown={"input": x}) if self.reports_activations else own
            choose_adapters(block, ctx.adapters)
            seed_adapters(block, own.key)
            x, cache = block(x, own, cache)
            if self.reports_activations:
                for name, activation in {**(own.shown or {}), "output": x}.items():
                    own.report_activation(name, activation)
            if ctx.inserted and len(ctx.inserted.vectors) > 1:
                x += ctx.inserted.after_layer(index)
            return (x, own.shared), (cache, own.reports)

        outputs = []
        for layer in inputs:
            carry, output = self._with_remat(call, is_scanned)(carry, *layer)
            outputs.append(output)
        return carry, outputs

    def _with_remat(self, function: Callable[..., Any], is_scanned: bool) -> Callable[..., Any]:
        if self.build.remat_policy == "none":
            return function
        kept = saved_activations(self.build.remat_policy, dict(self.build.custom_remat))
        by_name = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=kept.device,
            names_which_can_be_offloaded=kept.host,
            offload_src="device",
            offload_dst="pinned_host",
        )

        def policy(primitive: Any, *inputs: Any, **parameters: Any) -> Any:
            # cuDNN's softmax statistics cannot be named, and without them its forward kernel would run again.
            if primitive.name.startswith("dot_product_attention_fwd"):
                return by_name(primitives.name_p, name="context")
            return by_name(primitive, *inputs, **parameters)

        return jax.checkpoint(function, policy=policy, prevent_cse=not is_scanned)

    def _through_pipeline(self, carry: Any, ctx: Context, schedule: PipelineSchedule) -> tuple[Any, list[Any]]:
        layout = self.build.layout.without(pipeline.AXIS)
        flat = [
            jax.tree.flatten([(getattr(self, label(x)), None, _indices(x)) for x in repeat])
            for repeat in schedule.repeats
        ]
        split = partial(pipeline.into_microbatches, count=schedule.microbatches, layout=layout)
        by_row = {name: getattr(ctx, name) for name in ("tokens", "positions", "segments", "routes", "prefixes")}
        inputs: dict[str, Any] = jax.tree.map(split, by_row)
        if ctx.own is not None:
            inputs["own"] = jax.vmap(split, out_axes=1)(ctx.own)

        def stage(layers: list[Array], repeat: Array, microbatch: Array, carry: Any) -> tuple[Any, Any]:
            key = None if ctx.key is None else jax.random.fold_in(ctx.key, len(self.shapes) + microbatch)
            own = replace(ctx, key=key, **jax.tree.map(lambda x: x[microbatch], inputs))
            blocks = jax.tree.unflatten(flat[0][1], [x[repeat if len(x) > 1 else 0] for x in layers])
            return jax.lax.scan(partial(self._call_pattern, own, True), carry, blocks)

        # Without remat here, each tick would save a copy of its repeat's weights. The layers' inputs are still saved.
        with_remat = self._with_remat(stage, True) if len(flat) > 1 else stage
        return pipeline.run_pipeline(with_remat, [arrays for arrays, _ in flat], carry, schedule, layout)

    def stored_caches(self, size: CacheSize) -> Caches:
        """Returns the abstract arrays of all the layers' caches."""
        layout = self.build.layout
        return {label(layers): size.stored(block.cache_spec(), layout, len(layers)) for layers, block in self.blocks()}

    @jax.named_scope("layer_scan")
    def run_with_caches(
        self, carry: Any, ctx: Context, blocks: list[Any], indices: list[Array], caches: list[Any]
    ) -> tuple[Any, list[Any], list[Reports]]:
        """Runs one of `runs` for decoding. Returns the carry, and the cache and the reports of each of its stacks.

        The caches travel in the scan's carry, where they are updated in place. As its inputs they would be copied.
        Decoding does not use the pipeline.
        """
        assert ctx.cache_index is not None
        index = ctx.cache_index
        turns = len(indices[0])

        def pattern(state: Any, inputs: Any) -> tuple[Any, list[Reports]]:
            carry, caches = state
            blocks, indices, turn = inputs
            views = [opened(cache, index, turn, turns) for cache in caches]
            carry, outputs = self._call_pattern(ctx, turns > 1, carry, [*zip(blocks, views, indices, strict=True)])
            caches = [closed(old, new, index, turn, turns) for old, (new, _) in zip(caches, outputs, strict=True)]
            return (carry, caches), [reported for _, reported in outputs]

        if turns > 1:
            (carry, caches), reports = jax.lax.scan(pattern, (carry, caches), (blocks, indices, jnp.arange(turns)))
        else:
            (carry, caches), reports = pattern((carry, caches), (blocks, [x[0] for x in indices], jnp.int32(0)))
        return carry, caches, reports

    def routes_shape(self) -> tuple[int, int]:
        """Returns the number of layers and the number of experts per token, which is 0 in a dense model."""
        routers = (module for _, module in nnx.iter_modules(self) if isinstance(module, Router))
        return len(self.shapes), max((router.shape.chosen for router in routers), default=0)

    def routes_in(self, reports: dict[str, Reports], tokens: tuple[int, ...]) -> Array:
        """Collects the expert choices of a call with `reports_routes`, in the layout of `Context.routes`."""
        routes = jnp.zeros((*tokens, *self.routes_shape()), jnp.int16)
        for layers in (layers for layers, _ in self.blocks() if ROUTES in reports[label(layers)]):
            found = jnp.moveaxis(reports[label(layers)][ROUTES].reshape(len(layers), *tokens, -1), 0, 2)
            routes = routes.at[:, :, layers.start : layers.stop : layers.step, : found.shape[-1]].set(found)
        return routes

    def summary(self, reports: dict[str, Reports]) -> Reports:
        """Returns the metrics of the modules that define `summary(stats)`, each as its maximum over the layers."""
        found: Reports = {}
        for layers, block in (each for each in self.blocks() if reports[label(each[0])]):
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
