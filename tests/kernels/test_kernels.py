"""Every fast path against its reference, in values and gradients."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxdeck.engine.infer.batch_layout import arrange
from maxdeck.engine.layers.attention.compressor import CompressorShape
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher
from maxdeck.engine.layers.attention.indexer import IndexerShape, Selection, token_positions
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.cache import CacheIndex, KeyValueCache
from maxdeck.engine.layers.head import Head
from maxdeck.engine.layers.norm import NormShape
from maxdeck.kernels import cross_entropy, full_attention
from maxdeck.kernels.attention import blockwise_attention, reference_attention
from maxdeck.kernels.attention_gpu import cudnn_attention, segment_spans
from maxdeck.kernels.attention_tpu import splash_attention
from maxdeck.kernels.checksum import checksum
from maxdeck.kernels.delta_rule import chunked_delta_rule, recurrent_delta_rule
from maxdeck.kernels.flash_attention import xla_attention
from maxdeck.kernels.matmul import cpu_matmul, cpu_matmul_transposed
from maxdeck.kernels.paged_attention import Pages
from support import assert_agree, assert_close, build, normal

pytestmark = pytest.mark.short


def attention_case(length, is_packed, window, dtype=jnp.float32, dim=16):
    inputs = normal(0, (2, length, 4, dim), (2, length, 2, dim), (2, length, 2, dim), dtype=dtype)
    rows = [np.repeat([1, 2, 3, 0], [1, 140, length - 150, 9]), np.ones(length, int)]
    return inputs, {"segments": jnp.int32(rows) if is_packed else None, "scale": 0.3, "window": window}


def test_the_reference_is_pytorchs_attention():
    torch = pytest.importorskip("torch")
    inputs, options = attention_case(160, is_packed=True, window=7)
    segments, band = np.array(options["segments"]), np.tri(160, dtype=bool) & ~np.tri(160, k=-7, dtype=bool)
    mask = torch.tensor(band & (segments[:, :, None] == segments[:, None, :]))[:, None]
    q, k, v = (torch.tensor(np.array(x)).transpose(1, 2) for x in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=True)
    assert_close(reference_attention(*inputs, **options), expected.transpose(1, 2), 1e-5)


@pytest.mark.parametrize(
    "kernel", [blockwise_attention, partial(splash_attention, interpret=True)], ids=["xla", "splash"]
)
@pytest.mark.parametrize(("length", "is_packed", "window"), [(256, False, None), (300, True, None), (300, True, 37)])
def test_attention(kernel, length, is_packed, window):
    inputs, options = attention_case(length, is_packed, window)
    assert_agree(partial(kernel, **options), partial(reference_attention, **options), inputs)


@pytest.mark.parametrize(
    "kernel", [blockwise_attention, partial(splash_attention, interpret=True)], ids=["xla", "splash"]
)
def test_attention_with_sinks_a_cap_and_narrower_values(kernel):
    (q, k, v), options = attention_case(160, is_packed=True, window=37)

    def attending(kernel):
        return lambda q, k, v, sinks: kernel(q, k, v, options["segments"], sinks, scale=0.3, window=37, cap=2.0)

    assert_agree(attending(kernel), attending(reference_attention), [q, k, v[..., :8], *normal(1, (4,))])


@pytest.mark.parametrize("channels", [1, 8], ids=["a decay a head", "a decay a channel"])
def test_chunked_delta_rule(channels):
    """With decays so strong that their ratios would overflow, and documents that start inside chunks."""
    q, k, v, decay, strength, state = normal(
        0, *[(2, 150, 3, n) for n in (8, 8, 6, channels)], (2, 150, 3), (2, 3, 8, 6)
    )
    inputs = [
        q,
        k / jnp.linalg.norm(k, axis=-1, keepdims=True),
        v,
        -jnp.exp(3 * decay - 2),
        jax.nn.sigmoid(strength),
        state,
    ]
    starts = jnp.zeros((2, 150), bool).at[0, [0, 5, 6, 64, 100]].set(True)

    def with_state(rule):
        return lambda *x: jnp.concatenate([y.ravel() for y in rule(*x[:-1], starts, x[-1])])

    assert_agree(with_state(chunked_delta_rule), with_state(recurrent_delta_rule), inputs)


def test_blockwise_attention_recomputes_long_rows():
    inputs, options = attention_case(1100, is_packed=True, window=200)
    assert_agree(partial(blockwise_attention, **options), partial(reference_attention, **options), inputs)
    kept = jax.eval_shape(lambda *x: jax.vjp(partial(blockwise_attention, **options), *x)[1], *inputs)
    assert max(x.size for x in jax.tree.leaves(kept)) <= inputs[0].size


def test_xla_attention_loops_over_very_long_rows():
    (q, k, v), options = attention_case(4200, is_packed=True, window=900, dim=4)
    inputs, options["segments"] = [q[:1, :, :1], k[:1, :, :1], v[:1, :, :1]], options["segments"][:1]
    is_real = (options["segments"] > 0)[..., None, None]
    fast, plain = (lambda *x, f=f: f(*x, **options) * is_real for f in (xla_attention, reference_attention))
    assert_agree(fast, plain, inputs)


def one_document(length, **fields):
    ones = jnp.ones((1, length), int)
    return Context(ones, jnp.arange(length)[None], ones, **fields)


@pytest.mark.parametrize(
    ("length", "settings", "layer"),
    [
        (1024, {}, {}),
        (8192, {}, {}),
        (2062, {"causal_block": 2}, {}),  # Half of that is a prime.
        (2048, {}, {"is_causal": False}),
        (2048, {"context": 2}, {}),
        (2048, {"context": 2, "context_parallel_strategy": "ring"}, {}),
        (1024, {}, {"indexer": IndexerShape(8, 1, 4, CompressorShape(8, NormShape(8, 1e-6)))}),
    ],
    ids=["short", "long", "block diffusion", "a tower", "gathered", "ring", "sparse"],
)
def test_attention_block_is_the_queries_that_are_scored_at_once(length, settings, layer):
    attending, ctx = AttentionDispatcher(build(attention_block=256, **settings), 0.3, **layer), one_document(length)
    selection = Selection(jnp.zeros((1, length, 4), int), token_positions(ctx))
    program = jax.make_jaxpr(lambda x: attending(x, (x, x), ctx, None, selection))(jnp.ones((1, length, 1, 8)))
    assert set(re.findall(r"\[(?:1,)*(\d+)[\d,]*\] = exp\b", str(program))) == {"256"}


@pytest.mark.parametrize("is_two_way", [False, True])
def test_only_a_two_way_layer_sees_ahead_and_its_sinks_still_count(is_two_way):
    """A query that has its own token and the next, with equal scores, gives each a third beside an equal sink."""
    ctx, zeros = one_document(3, ahead=jnp.int32([[1, 0, 0]])), jnp.zeros((1, 3, 1, 3))
    attending, values = AttentionDispatcher(build(), 1.0, is_two_way=is_two_way), jnp.eye(3)[None, :, None]
    arrays = arrange({0: [0] * 3}, {0: 0}, [np.zeros((1, 1), np.int32)], True, "cpu").index_arrays
    arrays |= {name: arrays[name][:, :3] for name in ("positions", "token_spans")}
    index = CacheIndex(**jax.tree.map(jnp.asarray, arrays), layout=attending.build.layout, kernel="xla")
    cache = KeyValueCache(Pages(jnp.zeros((1, 8, 2, 3))), index=index).appended(zeros, values, ctx.positions)
    ctx = replace(ctx, cache_index=index)
    expected = [[1 / 3, 1 / 3, 0] if is_two_way else [1 / 2, 0, 0], [1 / 3, 1 / 3, 0], [1 / 4] * 3]
    for seen in ((zeros, values), cache):
        assert_close(attending(zeros, seen, ctx, jnp.zeros(1))[0, :, 0], expected, 1e-6)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("window", [None, 37])
@pytest.mark.parametrize(("is_packed", "max_segments"), [(False, 1), (True, None), (True, 4)])
def test_cudnn_attention(is_packed, max_segments, window):
    inputs, options = attention_case(384, is_packed, window, jnp.bfloat16, dim=64)
    fast = partial(cudnn_attention, max_segments=max_segments, **options)
    assert_agree(fast, partial(reference_attention, **options), inputs, tolerance=0.03)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_cudnn_attention_under_vmap():
    inputs, options = attention_case(384, True, None, jnp.bfloat16, dim=64)
    segments = options.pop("segments")[None]

    def mapped(kernel):
        return lambda *x: jax.vmap(partial(kernel, **options))(*(each[None] for each in x), segments)

    fast = partial(cudnn_attention, max_segments=4, is_mapped=True)
    assert_agree(mapped(fast), mapped(reference_attention), inputs, tolerance=0.03)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("is_packed", "key_dim"), [(False, 192), (True, 192), (True, 64)])
def test_cudnn_attention_at_latent_attentions_sizes(is_packed, key_dim):
    (q, k, v), options = attention_case(384, is_packed, None, jnp.bfloat16, dim=192)
    inputs = [q[..., :key_dim], k[..., :key_dim], v[..., :128]]
    fast = partial(cudnn_attention, max_segments=4, **options | {"scale": 0.1})
    assert_agree(fast, partial(reference_attention, **options | {"scale": 0.1}), inputs, tolerance=0.03)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize(("queries", "keys"), [(1560, 512), (75, 9)])
def test_cudnn_attention_without_a_mask(queries, keys):
    inputs = normal(0, (2, queries, 2, 128), (2, keys, 2, 128), (2, keys, 2, 128), dtype=jnp.bfloat16)
    assert_agree(full_attention.cudnn_attention, full_attention.reference_attention, inputs, 0.02)


def test_cudnn_spans_cover_every_token():
    lengths, offsets = segment_spans(jnp.int32([[1, 1, 2, 3, 3, 0], [1] * 6, [0] * 6]), max_segments=3)
    assert lengths.tolist() == [[2, 1, 2, 1], [6, -1, -1, -1], [6, -1, -1, -1]]
    assert offsets.tolist() == [[0, 2, 3, 5, -1], [0, -1, -1, -1, -1], [0, -1, -1, -1, -1]]


def with_stand_in_for_cudnn(monkeypatch):
    """Replaces JAX's binding by the reference, which reads the spans. Returns the sizes of the queries that it got."""
    sizes = []

    def stand_in(q, k, v, *, q_offsets, scale, **_):
        sizes.append(q.size)
        segments = ((jnp.arange(q.shape[1])[:, None] >= q_offsets[:, None]) & (q_offsets[:, None] >= 0)).sum(-1)
        return reference_attention(q, k, v, segments, scale=scale)

    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.dot_product_attention", stand_in)
    return sizes


def test_cudnn_gets_fewer_elements_than_its_offsets_can_count(monkeypatch):
    sizes, (inputs, options) = with_stand_in_for_cudnn(monkeypatch), attention_case(160, is_packed=True, window=None)
    monkeypatch.setattr("maxdeck.kernels.attention_gpu._MOST_ELEMENTS", inputs[0].size // 2)
    assert_agree(partial(cudnn_attention, max_segments=4, **options), partial(reference_attention, **options), inputs)
    assert set(sizes) == {inputs[0].size // 4}


def test_cudnn_takes_an_odd_length_and_any_head_size(monkeypatch):
    with_stand_in_for_cudnn(monkeypatch)
    inputs, options = attention_case(161, is_packed=True, window=None, dim=12)
    assert_agree(partial(cudnn_attention, max_segments=4, **options), partial(reference_attention, **options), inputs)


def test_cudnn_under_vmap_has_the_same_gradients(monkeypatch):
    with_stand_in_for_cudnn(monkeypatch)
    inputs, options = attention_case(160, is_packed=True, window=None)
    segments = options.pop("segments")[:, None]

    def mapped(kernel):
        return lambda *x: jax.vmap(partial(kernel, **options))(*(each[:, None] for each in x), segments)

    assert_agree(mapped(partial(cudnn_attention, max_segments=4, is_mapped=True)), mapped(reference_attention), inputs)


@pytest.mark.parametrize("shift", [-500, 0, 500])
def test_the_online_softmax(shift):
    logits = 30 * normal(0, (7, 1000))[0] + shift
    np.testing.assert_allclose(cross_entropy.online_max_and_sum(logits), cross_entropy.max_and_sum(logits), rtol=1e-5)


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "tensor": 4}])
def test_the_fused_loss(mesh):
    hidden, table, weights = normal(0, (2, 37, 16), (52, 16), (2, 37))
    targets = jnp.int32(np.arange(74).reshape(2, 37) % 52)

    def fused(hidden, table):
        return Head(table, build(**mesh)).weighted_loss(hidden, targets, weights, z_loss=0.1)[0]

    def chunked(hidden, table):
        return -(Head(table, build(**mesh)).token_logprobs(hidden, targets) * weights).sum()

    def plain(z_loss, hidden, table):
        return sum(cross_entropy.reference_sums(hidden, table, targets, weights, z_loss=z_loss)[:2])

    assert_agree(fused, partial(plain, 0.1), (hidden, table))
    assert_agree(chunked, partial(plain, 0.0), (hidden, table))
    likeliest = (hidden @ table.T).argmax(-1)
    some_right = jnp.where(weights > 0, likeliest, (likeliest + 1) % 52)
    _, parts = Head(table, build(**mesh)).weighted_loss(hidden, some_right, weights)
    assert float(parts.correct) == pytest.approx(float(weights[weights > 0].sum()), rel=1e-5)


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "tensor": 4}])
def test_the_loss_passes_over_targets_without_weight(mesh):
    hidden, table, weights = normal(0, (2, 37, 16), (52, 16), (2, 37))
    targets = jnp.int32(np.arange(74).reshape(2, 37) % 52)
    weights *= np.arange(37) % np.array([[2], [9]]) == 1  # So the shards differ in their work.

    def masked(hidden, table, weights=weights):
        head = Head(table, build(**mesh, loss_chunk_tokens=8))
        return head.weighted_loss(hidden, targets, weights, z_loss=0.1, is_masked=True)[0]

    def plain(hidden, table):
        return sum(cross_entropy.reference_sums(hidden, table, targets, weights, z_loss=0.1)[:2])

    assert_agree(masked, plain, (hidden, table))
    assert jax.jit(masked)(hidden * jnp.nan, table, 0 * weights) == 0  # No logits were computed.


@pytest.mark.parametrize("form", ["weighted_loss", "token_logprobs"])
def test_the_loss_never_holds_all_the_logits(form):
    tokens, vocabulary = 16384, 4096
    targets = jnp.zeros((4, tokens // 4), jnp.int32)

    def loss(hidden, table):
        head = Head(table, build())
        if form == "token_logprobs":
            return head.token_logprobs(hidden, targets).sum()
        return head.weighted_loss(hidden, targets, jnp.ones(targets.shape))[0]

    compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*normal(0, (*targets.shape, 8), (vocabulary, 8))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * tokens * vocabulary / 5


@pytest.mark.parametrize("outputs", [5, 40])
def test_cpu_matmul(outputs):
    assert_agree(cpu_matmul, jnp.matmul, normal(0, (33, 16), (16, outputs)))


@pytest.mark.parametrize("tokens", [1, 5, 100])
def test_cpu_matmul_transposed(tokens):
    assert_agree(cpu_matmul_transposed, lambda x, kernel: x @ kernel.T, normal(0, (tokens, 16), (24, 16)))
    biased = jax.jit(lambda x, kernel, bias: cpu_matmul_transposed(x, kernel) + bias)
    compiled = biased.lower(*normal(0, (tokens, 768), (1024, 768), (1024,))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1024 * 768  # No copy of the weights.


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_checksum_sees_every_bit_and_every_swap(dtype):
    (x,) = normal(0, (2, 3), dtype=dtype)
    raw = np.asarray(x).view(np.uint8).ravel()
    flips = np.packbits(np.unpackbits(raw) ^ np.eye(8 * raw.size, dtype=np.uint8), axis=1)
    changed = jnp.concatenate([flips.view(dtype).reshape(-1, 2, 3), x[None, ::-1], x[None, :, ::-1]])
    assert (jax.vmap(checksum)(changed) != checksum(x)).all()


def test_the_checksum_is_the_documented_formula_on_any_mesh():
    (x,) = normal(0, (8, 6))
    h = np.asarray(x).view(np.uint32).ravel() + np.arange(48, dtype=np.uint32) * np.uint32(0x9E3779B1)
    h = (h ^ (h >> 16)) * np.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * np.uint32(0xC2B2AE35)
    sharded = jax.device_put(x, build(fsdp=4, tensor=2).layout.sharding(x.shape, ("batch", "mlp")))
    assert jax.jit(checksum)(sharded) == checksum(x) == (h ^ (h >> 16)).sum(dtype=np.uint32)
