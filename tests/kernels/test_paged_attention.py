"""Each paged attention kernel against the reference, which is compared with attention over whole rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as jax_kernel

from maxdeck.engine.infer.batch_layout import arrange
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.paged_attention import (
    ACCELERATOR_SIZES,
    Pages,
    Queries,
    blockwise_paged_attention,
    reference_paged_attention,
)
from maxdeck.kernels.paged_attention_gpu import triton_paged_attention
from maxdeck.kernels.paged_attention_tpu import ragged_paged_attention
from support import assert_close, normal

pytestmark = [pytest.mark.short, pytest.mark.filterwarnings("ignore:The Pallas Triton backend")]
PAGE, PAGES = 16, 12
SPANS = {0: (150, 1), 1: (0, 37), 2: (3, 1), 4: (131, 5), 5: (0, 1)}  # Each slot's first position and new tokens.
VARIANTS = {
    "plain": {},
    "window": {"window": 21, "cap": 3.0},
    "rows": {"has_rows": True},
    "decoding": {"spans": {0: (150, 1), 3: (16, 1), 4: (15, 1)}},
    "samples": {"spans": {0: (150, 1), 1: (81, 1), 3: (97, 1)}, "shared_pages": 5, "window": 100},
    "sinks": {"has_sinks": True, "heads": 6},
    "latent": {"has_values": False, "kv_heads": 1},
    "int8": {"in_int8": True},
}


def case(spans=SPANS, heads=4, kv_heads=2, dim=16, window=None, cap=None, dtype=jnp.float32, **kinds):
    """Returns a kernel's arguments, with the pages of each sequence scattered over the cache."""
    tables = np.random.default_rng(0).permutation(6 * PAGES).astype(np.int32).reshape(6, PAGES)
    shared = kinds.get("shared_pages", 0)
    tables[:, :shared] = tables[0, :shared]
    pieces, starts = ({slot: f(*span) for slot, span in spans.items()} for f in (lambda _, n: [0] * n, lambda x, _: x))
    index = arrange(pieces, starts, [tables], kinds.get("has_rows", False), "cpu").index_arrays
    latest = index["positions"].ravel()
    earliest = np.maximum(latest - (window or 999) + 1, 0)
    tiles = index["spans"], index["singles"], index["blocks"]
    queries = Queries(*map(jnp.asarray, (index["tables"], index["token_spans"].ravel(), earliest, latest, *tiles)))
    has_values = kinds.get("has_values", True)
    q, entries = normal(0, (len(latest), heads, dim), (6 * PAGES, PAGE, kv_heads * (1 + has_values), dim), dtype=dtype)
    pages = Pages(entries, None, has_values)
    if kinds.get("in_int8"):
        pages = Pages((30 * entries).astype(jnp.int8), jnp.abs(entries[..., 0]) / 30)
    sinks = jnp.linspace(-1, 3, heads) if kinds.get("has_sinks") else None
    return (q, pages, queries, sinks), {"scale": 2 * dim**-0.5, "cap": cap}


def assert_like_reference(kernel, tolerance=1e-5, compiled=jax.jit, **settings):
    arguments, options = case(**settings)
    found = np.asarray(compiled(partial(kernel, **options))(*arguments), np.float32)
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(jax.jit(partial(reference_paged_attention, **options))(*arguments), np.float32)
    is_real = np.asarray(arguments[2].latest) >= 0
    assert np.isfinite(found).all()
    assert_close(found[is_real], expected[is_real], tolerance)


def test_the_reference_is_attention_over_the_whole_row():
    (q, pages, queries, sinks), options = case({2: (0, 64)}, window=21, cap=3.0, has_sinks=True)
    row = pages.entries[queries.tables[0]].reshape(1, -1, 4, 16)[:, :64]
    expected = reference_attention(q[None], row[:, :, 0::2], row[:, :, 1::2], None, sinks, window=21, **options)
    assert_close(reference_paged_attention(q, pages, queries, sinks, **options), expected[0], 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_blockwise(variant):
    assert_like_reference(blockwise_paged_attention, **VARIANTS[variant])


def test_blockwise_at_an_accelerators_sizes():
    assert_like_reference(partial(blockwise_paged_attention, sizes=ACCELERATOR_SIZES), **VARIANTS["window"])


def mostly_slow(*variants):
    return [pytest.param(name, marks=() if name == "window" else pytest.mark.slow) for name in variants]


@pytest.mark.parametrize("variant", mostly_slow(*VARIANTS))
def test_triton_in_interpret_mode(variant):
    assert_like_reference(partial(triton_paged_attention, interpret=True), **VARIANTS[variant])


@pytest.mark.parametrize("variant", mostly_slow("plain", "window", "rows", "decoding"))
def test_the_tpu_kernel_gets_arguments_with_which_its_own_reference_agrees(variant, monkeypatch):
    """No interpreter runs JAX's kernel, so JAX's checks and its reference stand in for it."""

    def stand_in(q, *arrays, num_kv_pages_per_block, num_queries_per_block, **options):
        jax_kernel.dynamic_validate_inputs(q, *arrays, num_kv_pages_per_block=num_kv_pages_per_block, **options)
        output = jax_kernel.ref_ragged_paged_attention(q, *arrays, **options)
        return jnp.full_like(q, jnp.nan).at[: len(output)].set(output)

    monkeypatch.setattr(jax_kernel, "ragged_paged_attention", stand_in)
    kernel = partial(ragged_paged_attention, window=VARIANTS[variant].get("window"))
    assert_like_reference(
        kernel,
        compiled=lambda function: function,
        **{"spans": {0: (70, 1), 1: (0, 7), 4: (131, 5)}} | VARIANTS[variant],
    )


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("variant", VARIANTS)
def test_triton_on_a_gpu(variant):
    assert_like_reference(triton_paged_attention, 0.02, dim=128, dtype=jnp.bfloat16, **VARIANTS[variant])
