"""Makes the inputs with which `kernel_checks` compares each kernel with its reference.

They have the model's own widths, since those decide the blocks, and enough tokens for several blocks along each axis.
In interpret mode they have fewer tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from maxdeck.engine.layers import kernel_registry as registry
from maxdeck.engine.layers.base import Build
from maxdeck.engine.parallel import context_parallel, expert_parallel
from maxdeck.kernels import hyper_connections
from maxdeck.kernels.delta_rule import chunked_delta_rule
from maxdeck.kernels.flash_attention import xla_attention
from maxdeck.kernels.grouped_matmul import grouped_product, reference_matmul
from maxdeck.kernels.paged_attention import Pages, Queries, blockwise_paged_attention, query_tiles

_AXES = ("shards",)


class Trial(NamedTuple):
    """Holds a kernel, its reference, and inputs with respect to which both are differentiated."""

    fast: Callable[..., Array]
    reference: Callable[..., Array]
    inputs: Sequence[np.ndarray]
    has_gradients: bool = True


def is_attached(build: Build) -> bool:
    """Returns whether the chips can run a program, which they cannot under `maxdeck compile`."""
    return build.layout.device in jax.devices()


def _normal(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes]


def _joined(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda *inputs: jnp.concatenate([y.ravel().astype(jnp.float32) for y in function(*inputs)])


def _on_local_devices(build: Build, function: Callable[..., Array], in_specs: Any, out_spec: Any) -> Any:
    """Runs a collective on this host's devices only, so that a host that has cached its check is not waited for."""
    devices = build.layout.mesh.local_devices
    mesh = Mesh(devices[: 1 << len(devices).bit_length() - 1], _AXES)  # A power of two divides the trial's tokens.
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False)


def _attention_inputs(build: Build, rows: int, head_dim: int, value_dim: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns q, k and v, and segments. The first row has two documents and padding, and any other has one."""
    length = {"cpu": 256, "gpu": 1024}.get(build.layout.platform) or int(np.clip(build.row_length or 0, 1024, 8192))
    length -= length % 256
    segments = np.ones((rows, length), np.int32)
    segments[0, length * 3 // 10 :] = 2
    segments[0, length * 9 // 10 :] = 0
    shapes = [(rows, length, heads, dim) for heads, dim in ((4, head_dim), (2, head_dim), (2, value_dim))]
    return _normal(build.dtype, *shapes), segments


def _attention(build: Build, head_dim: int, value_dim: int, window: int | None) -> Iterator[Trial]:
    is_packed = build.max_segments != 1
    for rows in (1, 2) if is_packed and build.layout.platform == "tpu" else (2,):  # Splash has a path for each.
        inputs, segments = _attention_inputs(build, rows, head_dim, value_dim)
        options = {
            "segments": jnp.asarray(segments) if is_packed else None,
            "scale": 3 * head_dim**-0.5,  # A peaked softmax keeps the late queries' outputs from averaging out.
            "window": window and min(window, segments.shape[1] // 2),
        }
        yield Trial(partial(registry.attention_kernel(build), **options), partial(xla_attention, **options), inputs)


def _ring_attention(build: Build, head_dim: int, value_dim: int) -> Iterator[Trial]:
    if is_attached(build):
        inputs, segments = _attention_inputs(build, 2, head_dim, value_dim)
        options = {"segments": jnp.asarray(segments), "scale": 3 * head_dim**-0.5}
        ring = context_parallel.ring_attention(
            _AXES, True, registry.ring_attention_kernel(build), scale=options["scale"]
        )
        by_token = PartitionSpec(None, _AXES)
        fast = _on_local_devices(build, lambda *x: ring(*x, options["segments"]), by_token, by_token)
        yield Trial(fast, partial(xla_attention, **options), inputs)


def _paged_attention(
    build: Build, heads: int, kv_heads: int, dim: int, window: int | None, page_size: int
) -> Iterator[Trial]:
    """Yields a trial with a prompt's first tokens, its later ones, two single tokens and padding."""
    spans = [(0, 37), (37, 1), (38, 70), (108, 1)]
    positions = np.full(128, -1, np.int32)
    token_spans = np.zeros(128, np.int32)
    for span, ((start, count), first) in enumerate(zip(spans, (0, 600, 530, 3), strict=True)):
        positions[start : start + count] = first + np.arange(count)
        token_spans[start : start + count] = span
    count = -(-640 // page_size)
    tables = np.random.default_rng(0).permutation(len(spans) * count).reshape(-1, count)
    window = window and min(window, 200)
    earliest = np.maximum(positions - (window or 640) + 1, 0)
    arrays = tables, token_spans, earliest, positions, *query_tiles(spans, positions, tables)
    queries = Queries._make(jnp.asarray(x, jnp.int32) for x in arrays)

    def called(kernel: Callable[..., Array]) -> Callable[..., Array]:
        return lambda q, entries: kernel(q, Pages(entries), queries, None, scale=3 * dim**-0.5)[:109]

    fast = registry.paged_attention_kernel(build, registry.name_in_use(build, "paged_attention_kernel"), window)
    inputs = _normal(build.dtype, (128, heads, dim), (tables.size, page_size, 2 * kv_heads, dim))
    yield Trial(called(fast), called(blockwise_paged_attention), inputs, has_gradients=False)


def _experts(build: Build, projection: str, inputs: int, outputs: int) -> Iterator[Trial]:
    """Yields a trial in which one group is empty, and some rows are in none."""
    rows = 256 if build.layout.platform == "cpu" else 8192  # That is more blocks than a GPU has cores.
    groups = jnp.asarray(np.random.default_rng(0).choice([0, 0, 0, 2, 2, 2, 2, 3], rows), jnp.int32)
    fast = partial(grouped_product, registry.grouped_kernel(build, projection), groups=groups)
    arrays = _normal(build.dtype, (rows, inputs), (3, inputs, outputs))
    yield Trial(fast, partial(reference_matmul, groups=groups), arrays)


def _exchange(build: Build, width: int) -> Iterator[Trial]:
    def exchanged(exchange: Callable[..., Array], rows: Array) -> Array:
        shards = jax.lax.axis_size(_AXES)
        counts = (37 * jnp.arange(shards) + 11 * jax.lax.axis_index(_AXES) + 3) % (len(rows) // shards)
        is_used = jnp.arange(len(rows) // shards) < counts[:, None]
        rows = jnp.where(is_used.reshape(-1, 1), rows, 0)
        return exchange(rows, counts, expert_parallel.all_to_all(counts, _AXES), _AXES)

    if is_attached(build):
        by_row = PartitionSpec(_AXES)
        kernels = registry.exchange_kernel(build), expert_parallel.padded_exchange
        fast, reference = (_on_local_devices(build, partial(exchanged, each), by_row, by_row) for each in kernels)
        yield Trial(fast, reference, _normal(build.dtype, (8192, width)))


def _delta_rule(build: Build, key_dim: int, value_dim: int) -> Iterator[Trial]:
    tokens = (2, 300, 2)
    shapes = [(*tokens, dim) for dim in (key_dim, key_dim, value_dim, 1)]
    q, k, v, decay, strength, state = _normal("float32", *shapes, tokens, (2, 2, key_dim, value_dim))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    starts = np.zeros(tokens[:2], bool)
    starts[0, [0, 70, 128]] = True

    def called(rule: Callable[..., Any]) -> Callable[..., Array]:
        return _joined(lambda *inputs: rule(*inputs[:-1], jnp.asarray(starts), inputs[-1]))

    inputs = [q, k, v, -np.exp(decay - 4), 1 / (1 + np.exp(strength)), state]
    yield Trial(called(registry.delta_rule_kernel(build)), called(chunked_delta_rule), inputs)


def _hyper_connections(build: Build, count: int, width: int) -> Iterator[Trial]:
    tokens = (2, 16 if build.layout.platform == "cpu" else 512)
    logits = count * (2 + count)
    x, y = _normal(build.dtype, (*tokens, count, width), (*tokens, width))
    shapes = [(count, width, logits), (logits,), (logits,), (*tokens, count), (*tokens, count, count)]
    kernel, scale, bias, writes, mixture = _normal("float32", *shapes)
    reads = registry.hyper_connection_kernel(build, "read_streams"), hyper_connections.read_streams
    fast, reference = (_joined(partial(read, norm_epsilon=1e-6, least=1e-6)) for read in reads)
    yield Trial(fast, reference, [x, kernel / (count * width) ** 0.5, scale, bias])
    merge = registry.hyper_connection_kernel(build, "merge_streams")
    yield Trial(merge, hyper_connections.merge_streams, [x, y, writes, mixture])


TRIALS: dict[str, Callable[..., Iterator[Trial]]] = {  # By the keys of `kernel_registry.OPERATIONS`.
    "attention": _attention,
    "ring_attention_kernel": _ring_attention,
    "paged_attention_kernel": _paged_attention,
    "expert_kernel": _experts,
    "expert_exchange": _exchange,
    "delta_rule_kernel": _delta_rule,
    "hyper_connection_kernel": _hyper_connections,
}
