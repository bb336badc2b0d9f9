"""Isolates each of a model's kernels, with random inputs of a microbatch's size, to be timed or checked."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from maxdeck.engine.layers.attention.mla import LatentShape
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.head import Head
from maxdeck.engine.layers.hyper_connections import HyperConnectionShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.moe.router import Routes
from maxdeck.engine.layers.state import array_specs, bind, initial_arrays


class KernelTrial(NamedTuple):
    """Holds one kernel as a differentiable function, and its inputs."""

    name: str
    flops: float  # Per token, in the forward pass.
    function: Callable[..., Array]
    inputs: Any


def ragged_context(rows: int, length: int) -> Context:
    """Returns a context in which each row has three documents and then padding, with random boundaries."""
    ends = np.sort(np.random.RandomState(0).randint(length // 8, length, (rows, 3)))
    places = np.arange(length, dtype=np.int32)
    starts = np.pad(ends, ((0, 0), (1, 0)))
    numbers = (places[:, None] >= ends[:, None]).sum(-1)
    segments = np.where(numbers < 3, numbers + 1, 0).astype(np.int32)
    positions = ((places - np.take_along_axis(starts, numbers, 1)) * (segments > 0)).astype(np.int32)
    return Context(jnp.ones_like(segments), jnp.asarray(positions), jnp.asarray(segments))


class _Inputs(NamedTuple):
    """Makes random inputs with the model's sharding."""

    build: Build
    rows: int
    length: int
    is_ragged: bool
    seeds: Iterator[int]  # Each input has its own: with equal queries and keys, a token would see only itself.

    def normal(self, dtype: str | None = None, **axes: int) -> Array:
        """Draws normal values of shape [rows, length, *axes], where `axes` maps logical axis names to sizes."""
        shape = self.rows, self.length, *axes.values()
        sharding = self.build.layout.sharding(shape, ("batch", "length", *axes))
        draw = partial(jax.random.normal, shape=shape, dtype=dtype or self.build.dtype)
        return jax.jit(draw, out_shardings=sharding)(jax.random.key(next(self.seeds)))

    def context(self) -> Context:
        """Returns the context: ragged, or else one whole document in each row."""
        if self.is_ragged:
            return ragged_context(self.rows, self.length)
        ones = jnp.ones((self.rows, self.length), int)
        return Context(ones, jnp.cumsum(ones, 1) - 1, ones)


def _attention(module: Any, made: _Inputs) -> KernelTrial:
    shape = module.shape
    cost = module.cost()
    kv_heads = getattr(shape, "kv_heads", shape.heads)
    value_dim = getattr(shape, "value_dim", shape.head_dim)
    keys, values = (made.normal(kv_heads=kv_heads, dim=dim) for dim in (shape.head_dim, value_dim))
    sinks = jnp.zeros(shape.heads) if shape.sinks else None
    return KernelTrial(
        f"attention, window {shape.window}" if shape.window else "attention",
        cost.forward_flops(made.length),
        lambda q, k, v: module.attending(q, (k, v), made.context(), sinks),
        (made.normal(heads=shape.heads, dim=shape.head_dim), keys, values),
    )


def _delta_rule(module: Any, made: _Inputs) -> KernelTrial:
    shape = module.shape
    by_head = partial(made.normal, "float32", heads=module.shape.value_heads)
    keys = by_head(dim=shape.key_dim) / shape.key_dim
    decays = by_head(dim=shape.key_dim if shape.decays_by_channel else 1)
    return KernelTrial(
        "delta rule",
        module.cost().flops,
        lambda *x: module.mix(*x, made.context().positions == 0, module.empty_state(made.rows))[0],
        (keys, keys, by_head(dim=shape.value_dim), -0.1 * jnp.abs(decays), jax.nn.sigmoid(by_head())),
    )


def _with_weights(name: str, call: Callable[[Any, Array], Array], module: Any, x: Array, counted: Any) -> KernelTrial:
    specs = array_specs(module)
    arrays = initial_arrays(specs, 0)
    buffers = {key: arrays.pop(key) for key, spec in specs.items() if spec.role == "buffer"}
    stated = [part.cost() for _, part in nnx.iter_modules(counted) if hasattr(part, "cost")]
    flops = sum(cost.flops for cost in stated if not isinstance(cost, list))
    return KernelTrial(name, flops, lambda weights, x: call(bind(module, weights | buffers), x), (arrays, x))


def _mlp(module: Any, made: _Inputs) -> KernelTrial:
    return _with_weights("mlp", lambda mlp, x: mlp(x), module, made.normal(embed=module.shape.width), module)


def _experts(module: Any, made: _Inputs) -> KernelTrial:
    """Returns a trial of the routed experts, including the sorting of tokens, under an even load."""
    router = module.shape.router
    x = made.normal(embed=module.shape.expert.width)
    weights, chosen = jax.lax.top_k(made.normal("float32", choices=router.experts), router.chosen)
    matmuls = nnx.List([each for each in (module.gate, module.up, module.down) if each is not None])
    routes = Routes(experts=chosen, weights=weights)
    return _with_weights("experts", lambda experts, x: experts.routed(x, routes), module, x, matmuls)


def _streams(module: Any, made: _Inputs) -> KernelTrial:
    def through(connection: Any, x: Array) -> Array:
        inner, merge = connection(x)
        return merge(inner)

    x = made.normal(streams=module.shape.count, embed=module.shape.width)
    return _with_weights("hyper-connection", through, module, x, module)


def _loss(model: Decoder, made: _Inputs) -> KernelTrial:
    def loss(weights: dict[str, Array], hidden: Array) -> Array:
        head = Head(weights["table"], made.build, model.shape.logit_cap)
        ids = made.context().positions
        return head.weighted_loss(hidden, ids % model.shape.vocabulary, jnp.ones(ids.shape))[0]

    inputs = initial_arrays(array_specs(model.embed), 0), made.normal(embed=model.shape.norm.size)
    return KernelTrial("loss", 2 * model.shape.vocabulary * model.shape.norm.size, loss, inputs)


_TRIALS = {
    **dict.fromkeys((AttentionShape, LatentShape), _attention),
    **{DeltaShape: _delta_rule, MlpShape: _mlp, ExpertsShape: _experts, HyperConnectionShape: _streams},
}


def trials(model: Decoder, rows: int, length: int, *, is_ragged: bool = False) -> Iterator[tuple[KernelTrial, int]]:
    """Yields each trial with how often a forward pass runs it. Sparse attention and custom blocks have no trial."""
    made = _Inputs(model.build, rows, length, is_ragged, itertools.count())
    names = ("attention", "mlp", "streams", "streams")
    parts = Counter[Any](getattr(layer, name, None) for layer in model.shape.layers for name in names)
    for shape, count in parts.items():
        if type(shape) in _TRIALS and not getattr(shape, "indexer", None):
            yield _TRIALS[type(shape)](shape.make(model.build), made), count
    if model.shape.vocabulary:
        yield _loss(model, made), 1 + model.shape.predictors
