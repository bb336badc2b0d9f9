"""The TPU kernels on seeded shapes with ragged ends, in interpret mode. test_tpu.py compiles them."""

import contextlib
import io
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher
from maxdeck.engine.layers.base import Context
from maxdeck.kernels import hyper_connections, hyper_connections_tpu
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.attention_tpu import SplashBlocks, splash_attention
from maxdeck.kernels.delta_rule import recurrent_delta_rule
from maxdeck.kernels.delta_rule_tpu import pallas_delta_rule
from maxdeck.kernels.grouped_matmul import grouped_product, reference_matmul
from maxdeck.kernels.grouped_matmul_tpu import Megablox
from support import assert_agree, assert_close, build, maxdeck, metrics, normal, write_jsonl, write_sentences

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


def documents(seed, length, rows=2):
    """Rows that are cut at other places. Padding ends each."""
    cuts = np.sort(np.random.default_rng(seed).integers(length, size=(rows, 4, 1)), 1)
    return jnp.int32((1 + (np.arange(length) >= cuts).sum(1)) % 5)


def splash(interpret=True, **given):
    return partial(splash_attention, blocks=SplashBlocks(128, given=given), interpret=interpret)


UNEQUAL = {"block_q": 256, "block_kv_dkv": 384, "block_kv_dkv_compute": 128, "block_q_dq": 384, "block_kv_dq": 256}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("given", [{}, {"use_fused_bwd_kernel": True}, UNEQUAL], ids=["joined", "fused", "unequal"])
def test_splash_over_many_blocks_of_packed_rows(seed, window, given):
    length = 650 + 37 * seed
    options = {"segments": documents(seed, length), "scale": 0.3, "window": window}
    inputs = normal(seed, (2, length, 2, 16), *[(2, length, 1, 16)] * 2)
    assert_agree(partial(splash(**given), **options), partial(reference_attention, **options), inputs)


@pytest.mark.parametrize("window", [1, 128, 129, 130, pytest.param(257, marks=pytest.mark.slow)])
def test_splash_visits_every_block_at_the_edge_of_a_window(window):
    options, inputs = {"segments": None, "scale": 0.3, "window": window}, normal(0, *[(1, 768, 1, 8)] * 3)
    fast, plain = (lambda *x, f=f: f(*x, **options) + x[0] + x[1] for f in (splash(**UNEQUAL), reference_attention))
    assert_agree(fast, plain, inputs)


@pytest.mark.short
@pytest.mark.parametrize("window", [None, 200])
def test_splash_never_visits_the_blocks_of_another_document(window):
    """A block that was only masked would spread the NaNs of the documents on either side."""
    own, segments = np.s_[:, 128:384], jnp.int32([np.repeat([1, 2, 3], [128, 256, 128])])
    inputs = normal(0, *[(1, 256, 1, 16)] * 3)

    def among_nans(*inputs):
        q, k, v = (jnp.full((1, 512, 1, 16), jnp.nan).at[own].set(x) for x in inputs)
        return splash()(q, k, v, segments, scale=0.3, window=window)[own]

    assert_agree(among_nans, partial(reference_attention, segments=None, scale=0.3, window=window), inputs)


@pytest.mark.parametrize(
    ("strategy", "length", "rows", "is_balanced"),
    [
        pytest.param("ring", 1024, 2, True, marks=pytest.mark.short),
        ("ring", 600, 1, False),
        ("all_gather", 600, 2, True),
        pytest.param("ring", 600, 2, True, marks=pytest.mark.slow),
        pytest.param("all_gather", 1024, 1, False, marks=pytest.mark.slow),
    ],
)
def test_splash_under_context_parallelism(strategy, length, rows, is_balanced):
    segments = documents(1, length, rows)
    parallel = {"context": 4, "context_parallel_strategy": strategy, "context_parallel_load_balance": is_balanced}
    attending = AttentionDispatcher(build(attention="splash", attention_block=128, **parallel), 0.3, cap=5.0)

    def fast(q, k, v, sinks):
        return attending(q, (k, v), Context(segments, segments, segments), sinks)

    def plain(q, k, v, sinks):
        return reference_attention(q, k, v, segments, sinks, scale=0.3, cap=5.0)

    inputs = normal(0, (rows, length, 2, 16), (rows, length, 1, 16), (rows, length, 1, 8), (2,))
    assert "pallas_call" in str(jax.make_jaxpr(fast)(*inputs))
    assert_agree(fast, plain, inputs)


def strict_cases():
    """Yields each kernel as a function of `interpret`, with its reference and inputs."""
    inputs, called = delta_case(0)
    yield "delta rule", lambda x: called(partial(pallas_delta_rule, interpret=x)), called(recurrent_delta_rule), inputs
    (reading, merging), options = streams_case(0), {"norm_epsilon": 1e-6, "least": 0.01}
    plain, fast = (partial(x.read_streams, **options) for x in (hyper_connections, hyper_connections_tpu))
    yield "read", lambda x: joined(partial(fast, interpret=x)), joined(plain), reading
    merge = hyper_connections_tpu.merge_streams
    yield "merge", lambda x: partial(merge, interpret=x), hyper_connections.merge_streams, merging
    for name, rows in (("splash", 2), ("fused splash", 1)):
        packed, inputs = {"segments": documents(0, 384, rows), "scale": 0.3}, normal(0, *[(rows, 384, 2, 16)] * 3)
        yield name, lambda x, y=packed: partial(splash(x), **y), partial(reference_attention, **packed), inputs
    groups = jnp.int32(np.random.default_rng(0).choice([0, 0, 2, 3], 300))
    product, tiles = partial(grouped_product, groups=groups), {(x, "inputs"): 128 for x in ("fwd", "dlhs", "drhs")}
    plain, inputs = partial(reference_matmul, groups=groups), normal(0, (300, 256), (3, 256, 128))
    yield "megablox", lambda x: partial(product, Megablox(given=tiles, interpret=x)), plain, inputs


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("fused splash", marks=pytest.mark.short),
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("splash", "megablox", "delta rule", "read", "merge")),
    ],
)
def test_no_race_no_read_out_of_bounds_and_none_of_unwritten_memory(name):
    """This interpreter models the TPU's memories and its two cores. Unwritten memory holds NaN."""
    fast, plain, inputs = next(case for each, *case in strict_cases() if each == name)
    has_shared_scratch = "splash" in name and jax.__version_info__ < (0, 11)  # There, both cores write it to HBM.
    checks = {"detect_races": True, "uninitialized_memory": "nan", "out_of_bounds_reads": "raise"}
    interpret = pltpu.InterpretParams(**checks, num_cores_or_threads=1 if has_shared_scratch else 2)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert_agree(fast(interpret), plain, inputs)
    assert "RACE DETECTED" not in printed.getvalue()


def test_the_interpreter_reports_a_planted_race():
    def kernel(x, y):
        y[...] = x[...]

    interpret = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    x, parallel = jnp.ones((8, 128)), pltpu.CompilerParams(dimension_semantics=("parallel",))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        pl.pallas_call(kernel, x, grid=(2,), compiler_params=parallel, interpret=interpret)(x).block_until_ready()
    assert "RACE DETECTED" in printed.getvalue()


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
