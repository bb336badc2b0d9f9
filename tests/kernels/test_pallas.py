"""The TPU kernels on seeded shapes with ragged ends, in interpret mode. test_tpu.py compiles them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.kernels import hyper_connections, hyper_connections_tpu
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.attention_tpu import splash_attention
from maxdeck.kernels.delta_rule import recurrent_delta_rule
from maxdeck.kernels.delta_rule_tpu import pallas_delta_rule
from support import assert_agree, assert_close, maxdeck, metrics, normal, write_jsonl, write_sentences

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))]


def joined(function):
    return lambda *inputs: jnp.concatenate([y.ravel().astype(jnp.float32) for y in function(*inputs)])


def delta_case(seed):
    random = np.random.default_rng(seed)
    length, heads, key_dim, value_dim = random.integers([130, 1, 4, 4], [400, 5, 140, 140])
    by_head = [(2, length, heads, size) for size in (key_dim, key_dim, value_dim, 1)]
    q, k, v, decay, strength, state = normal(seed, *by_head, (2, length, heads), (2, heads, key_dim, value_dim))
    k /= jnp.linalg.norm(k, axis=-1, keepdims=True)
    starts = jnp.zeros((2, length), bool).at[0, np.r_[0, 128, random.integers(length, size=4)]].set(True)
    inputs = [q, k, v, -jnp.exp(3 * decay - 4), jax.nn.sigmoid(strength), state]
    return inputs, lambda rule: joined(lambda *x: rule(*x[:-1], starts, x[-1]))


@pytest.mark.short
@pytest.mark.parametrize("seed", SEEDS)
def test_the_delta_rule(seed):
    inputs, called = delta_case(seed)
    assert_agree(called(partial(pallas_delta_rule, interpret=True)), called(recurrent_delta_rule), inputs)


@pytest.mark.slow
def test_the_delta_rule_in_bfloat16():
    inputs, called = delta_case(0)
    narrow = partial(pallas_delta_rule, dtype=jnp.bfloat16, interpret=True)
    assert_agree(called(narrow), called(recurrent_delta_rule), inputs, tolerance=0.02)


def streams_case(seed, dtype=jnp.float32):
    """Wide enough that the tokens take several blocks."""
    length, count, width = np.random.default_rng(seed).integers([70, 2, 1100], [100, 5, 2000])
    logits, tokens = 2 * count + count**2, (2, length)
    x, y = normal(seed, (*tokens, count, width), (*tokens, width), dtype=dtype)
    kernel, scale, bias = normal(seed, (count, width, logits), (logits,), (logits,))
    return [x, kernel / 50, scale, bias], [x, y, *normal(seed, (*tokens, count), (*tokens, count, count))]


@pytest.mark.short
@pytest.mark.parametrize("seed", SEEDS)
def test_hyper_connections(seed):
    (reading, merging), options = streams_case(seed), {"norm_epsilon": 1e-6, "least": 0.01}
    fused = partial(hyper_connections_tpu.read_streams, **options, interpret=True)
    assert_agree(joined(fused), joined(partial(hyper_connections.read_streams, **options)), reading)
    fused = partial(hyper_connections_tpu.merge_streams, interpret=True)
    assert_agree(fused, hyper_connections.merge_streams, merging)
    assert_agree(partial(fused, mixture=None), partial(hyper_connections.merge_streams, mixture=None), merging[:3])


def documents(seed, length):
    """Two rows, cut at other places. Padding ends each."""
    cuts = np.sort(np.random.default_rng(seed).integers(length, size=(2, 4, 1)), 1)
    return jnp.int32((1 + (np.arange(length) >= cuts).sum(1)) % 5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("window", [None, 200])
def test_splash_over_many_blocks_of_packed_rows(seed, window):
    length = 600 + 37 * seed
    options = {"segments": documents(seed, length), "scale": 0.3, "window": window}
    inputs = normal(seed, (2, length, 2, 16), *[(2, length, 1, 16)] * 2)
    assert_agree(
        partial(splash_attention, **options, block=128, interpret=True), partial(reference_attention, **options), inputs
    )


@pytest.mark.short
@pytest.mark.parametrize("window", [None, 200])
def test_splash_never_visits_the_blocks_of_another_document(window):
    """A block that was only masked would spread the NaNs of the documents on either side."""
    own, segments = np.s_[:, 128:384], jnp.int32([np.repeat([1, 2, 3], [128, 256, 128])])
    inputs = normal(0, *[(1, 256, 1, 16)] * 3)

    def among_nans(*inputs):
        q, k, v = (jnp.full((1, 512, 1, 16), jnp.nan).at[own].set(x) for x in inputs)
        return splash_attention(q, k, v, segments, scale=0.3, window=window, block=128, interpret=True)[own]

    assert_agree(among_nans, partial(reference_attention, segments=None, scale=0.3, window=window), inputs)


@pytest.mark.short
def test_our_kernels_lower_to_mosaic():
    """This needs no libtpu. It finds an operation that a kernel may not use, but not one that is too large."""

    def lowered(function, inputs):
        both_ways = jax.jit(jax.value_and_grad(lambda x: jnp.square(function(*x).astype(jnp.float32)).sum()))
        return both_ways.trace(inputs).lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")

    (inputs, called), (reading, merging) = delta_case(0), streams_case(0, jnp.bfloat16)
    assert lowered(called(partial(pallas_delta_rule, dtype=jnp.bfloat16)), inputs) == 2
    assert lowered(joined(partial(hyper_connections_tpu.read_streams, norm_epsilon=1e-6, least=0)), reading) == 2
    assert lowered(hyper_connections_tpu.merge_streams, merging) == 2
    packed = partial(splash_attention, segments=documents(0, 2048), scale=0.3)
    assert lowered(packed, normal(0, *[(2, 2048, 1, 128)] * 3, dtype=jnp.bfloat16)) == 3


@pytest.mark.slow
def test_qwen3_next_with_its_kernels_and_sharded_muon_has_the_references_losses():
    write_jsonl("model.yml", [{"architecture": tiny_configs()["qwen3_next"]}])
    job = ["train", "model.yml", f"dataset_path={write_sentences()}", "tokenizer_path=bytes", "vocab_size=264"]
    job += ["mhc_expansion_rate=4", "enable_mhc_lite=true", "opt_type=muon", "learning_rate=1e-2", "steps=6"]
    job += ["max_target_length=160", "global_batch_size=2", "dtype=float32", "scan_layers=true", "data_streams=1"]
    said = maxdeck(*job, "run_name=fast", "attention=splash", "remat_policy=full", "simulate_devices=2").err
    maxdeck(*job, "run_name=plain", "attention=reference", "simulate_devices=1")
    assert "pallas delta rule" in said and "pallas hyper-connections" in said
    assert_close(metrics("fast"), metrics("plain"), 1e-4)
    assert metrics("fast")[-1] < metrics("fast")[0] - 0.1
