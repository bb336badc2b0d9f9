"""Runs a model over its KV cache as a chain of small compiled programs.

Layers that are alike use the same program with other weights. So the time to trace and compile does not grow with a
model's depth, and no layer's weights are sliced out of a stack, which a CPU does by copying them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import PyTreeDef

from maxdeck.engine.layers.attention.self_attention import Attention
from maxdeck.engine.layers.base import Context, Reports
from maxdeck.engine.layers.cache import CacheIndex, KeyValueCache, closed, opened
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.head import Head
from maxdeck.engine.layers.lora import choose_adapters
from maxdeck.engine.layers.stack import Caches, Stack, label
from maxdeck.engine.layers.state import Arrays, bind, variables

NEWEST_TOKEN = -1  # In a call's tokens, this stands for the slot's last sampled token, which is still on the device.
# The layers in one program. An accelerator takes several, or it would finish each before the host has sent the next.
_CPU_STAGE_SIZES = (1,)
_ACCELERATOR_STAGE_SIZES = (4, 5, 6, 7, 8)
Run = tuple[range, ...]


class CallInputs(NamedTuple):
    """Holds the inputs of one call."""

    tokens: Array  # [rows, width]
    cache_index: CacheIndex
    newest: Array  # [slots]: the last token that was sampled for each slot.
    hidden: Array | None  # For an MTP layer: the hidden state before each token, as [rows * width, embed].
    extras: dict[str, Any]  # Further fields of the `Context`, for media and adapters.


class _Stage(NamedTuple):
    labels: list[list[str]]  # The stacks of each of its runs.
    names: list[Any]  # The names of its arrays.
    indices: list[list[np.ndarray]]  # The layers of each stack.
    program: Callable[..., Any]


class CachedForward:
    """Holds the compiled programs of a model, or with `of_predictor` those of its first MTP layer."""

    def __init__(self, model: Decoder, stored: Caches, *, of_predictor: bool, keeps_routes: bool) -> None:
        layout = model.build.layout
        stack = decoding_stack(model, of_predictor)
        named = bind(model, {name: name for name in variables(model)})  # type: ignore[misc]
        blocks = dict(decoding_stack(named, of_predictor).blocks())
        # Calls that pile up unfinished can deadlock the collectives of several CPU devices.
        self._waits = layout.platform == "cpu" and layout.mesh.size > 1
        self._replicated = layout.replicated
        programs: dict[PyTreeDef, Callable[..., Any]] = {}
        self._stages = []
        for runs in _into_stages(stack, blocks, layout.platform):
            names, structure = jax.tree.flatten([[blocks[layers] for layers in run] for run in runs])
            labels = [[label(layers) for layers in run] for run in runs]
            if structure not in programs:
                # Fix the caches' shardings, or the next call would be compiled again for those of this one's result.
                same = jax.tree.map(lambda x: x.sharding, [[stored[name] for name in run] for run in labels])
                # runs/event_text.py describes compiled functions to users by their names.
                function = partial(prefill_or_decode, stack, structure)
                programs[structure] = jax.jit(function, donate_argnums=0, out_shardings=(same, None, None))
            indices = [[np.array(layers, np.int32) for layers in run] for run in runs]
            self._stages.append(_Stage(labels, names, indices, programs[structure]))
        named.layers = named.towers = None  # type: ignore[assignment]
        self._end_names, self._ends = jax.tree.flatten(named)
        self._embed = jax.jit(partial(embed_tokens, self._ends, keeps_routes))
        self._finish = jax.jit(partial(finish_hidden_states, self._ends, stack, of_predictor), donate_argnums=0)

    def use_weights(self, arrays: Arrays) -> Head:
        """Switches to these weights, and returns the output head."""

        def values(names: list[Any]) -> list[Any]:
            return [arrays[name] if isinstance(name, str) else name for name in names]

        self._weights = [values(stage.names) for stage in self._stages]
        self._indices = jax.device_put([stage.indices for stage in self._stages], self._replicated)
        self._end_weights = values(self._end_names)
        return jax.tree.unflatten(self._ends, self._end_weights).head

    def __call__(
        self, caches: Caches, track: KeyValueCache | None, inputs: CallInputs
    ) -> tuple[Array, KeyValueCache | None]:
        """Updates `caches`, and returns the hidden states [rows, width, embed] with the new `track`.

        A track stores each token's experts if the call reports them, and otherwise its hidden state.
        """
        x, ctx = self._done(self._embed(self._end_weights, inputs))
        carry = (x, ctx.shared)
        reports: dict[str, Reports] = {}
        for stage, weights, indices in zip(self._stages, self._weights, self._indices, strict=True):
            old = [[caches[name] for name in run] for run in stage.labels]
            new, carry, reported = self._done(stage.program(old, weights, indices, carry, ctx))
            for run, run_caches, run_reports in zip(stage.labels, new, reported, strict=True):
                caches.update(zip(run, run_caches, strict=True))
                reports.update(zip(run, run_reports, strict=True))
        return self._done(self._finish(track, self._end_weights, carry[0], ctx, reports))

    def _done(self, results: Any) -> Any:
        return jax.block_until_ready(results) if self._waits else results


def decoding_stack(model: Decoder, of_predictor: bool) -> Stack:
    """Returns the model's layers, or those of its first MTP layer."""
    return model.predictors[0].layers if of_predictor else model.layers


def _into_stages(stack: Stack, blocks: dict[range, Any], platform: str) -> list[Sequence[Run]]:
    """Splits the runs of layers into stages, of the size that leaves the fewest layers to compile."""
    runs = stack.runs
    if any(isinstance(module, Attention) and module.shape.lends for _, module in nnx.iter_modules(stack)):
        return [runs]  # A cache that later layers read would be copied if it passed from one program to another.
    kinds: dict[PyTreeDef, int] = {}
    pattern = [kinds.setdefault(jax.tree.structure([blocks[layers] for layers in run]), len(kinds)) for run in runs]

    def compiled_runs(size: int) -> int:
        return sum(map(len, {tuple(pattern[first : first + size]) for first in range(0, len(runs), size)}))

    size = min(_CPU_STAGE_SIZES if platform == "cpu" else _ACCELERATOR_STAGE_SIZES, key=compiled_runs)
    return [runs[first : first + size] for first in range(0, len(runs), size)]


def embed_tokens(ends: PyTreeDef, keeps_routes: bool, weights: list[Any], inputs: CallInputs) -> tuple[Array, Context]:
    """Returns the first layer's input, and the context for the layers."""
    model: Decoder = jax.tree.unflatten(ends, weights)
    layout = model.build.layout
    index = jax.tree.map(lambda x: layout.constrain(x, "batch", *[None] * (x.ndim - 1)), inputs.cache_index)
    shards = layout.ways("batch")
    newest = jnp.take_along_axis(inputs.newest.reshape(shards, -1), index.slots.reshape(shards, -1), 1, mode="clip")
    newest = jnp.take_along_axis(newest, index.token_spans.reshape(shards, -1), 1, mode="clip")
    tokens = jnp.where(inputs.tokens == NEWEST_TOKEN, newest.reshape(inputs.tokens.shape), inputs.tokens)
    segments = jnp.int32(index.positions >= 0)
    positions = jnp.maximum(index.positions, 0)
    ctx = Context(tokens, positions, segments, reports_routes=keeps_routes, cache_index=index, **inputs.extras)
    choose_adapters(model, ctx.adapters)
    if inputs.hidden is None:
        return model.before_layers(ctx)
    return model.predictors[0].joined(inputs.hidden.reshape(*tokens.shape, -1), model.embedded(tokens)), ctx


def prefill_or_decode(
    stack: Stack, structure: PyTreeDef, caches: list[Any], weights: list[Any], indices: list[Any], carry: Any, ctx: Any
) -> tuple[list[Any], Any, list[Any]]:
    """Runs the layers of one stage. Returns their caches, the next stage's carry, and any routes."""
    updated = []
    reports = []
    for run in zip(jax.tree.unflatten(structure, weights), indices, caches, strict=True):
        carry, run_caches, run_reports = stack.run_with_caches(carry, ctx, *run)
        updated.append(run_caches)
        reports.append([each if ctx.reports_routes else {} for each in run_reports])
    shared = {name: value for name, value in carry[1].items() if not isinstance(value, KeyValueCache)}
    return updated, (carry[0], shared), reports


def finish_hidden_states(
    ends: PyTreeDef,
    stack: Stack,
    of_predictor: bool,
    track: KeyValueCache | None,
    weights: list[Any],
    x: Array,
    ctx: Context,
    reports: dict[str, Reports],
) -> tuple[Array, KeyValueCache | None]:
    """Applies what follows the last layer, and adds the tokens to the track."""
    model: Decoder = jax.tree.unflatten(ends, weights)
    choose_adapters(model, ctx.adapters)
    hidden = model.predictors[0].final_norm(x) if of_predictor else model.after_layers(x)
    if track is None or ctx.cache_index is None:
        return hidden, None
    new = stack.routes_in(reports, ctx.tokens.shape) if ctx.reports_routes else hidden
    place = ctx.cache_index, jnp.int32(0), 1
    updated = opened(track, *place).appended(new.reshape(*ctx.tokens.shape, 1, -1), None, ctx.real_positions)
    return hidden, closed(track, updated, *place)
