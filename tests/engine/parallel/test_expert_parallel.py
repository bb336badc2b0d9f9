"""Expert parallelism's bounded buffers drop no token, and keep the work close to that of the real rows."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lowering import lower
from maxdeck.engine.layers.kernel_checks import with_working_kernels
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.moe.router import RouterShape, Routes
from maxdeck.engine.layers.state import array_specs, bind
from maxdeck.engine.parallel import expert_parallel
from support import assert_agree, build, normal

EXPERTS, CHOSEN, WIDTH, HIDDEN = 8, 2, 8, 12
SHAPE = ExpertsShape(RouterShape(WIDTH, EXPERTS, CHOSEN), MlpShape(WIDTH, HIDDEN, "silu", bias=True))
NAMES = [f"{layer}.{array}" for layer in ("gate", "up", "down") for array in ("kernel", "bias")]


def choices(skew, tokens=(4, 256)):
    """Returns each token's experts, of which the first two are favoured by `skew`. Some tokens are padding."""
    merit = np.random.default_rng(0).normal(size=(*tokens, EXPERTS)) + skew * (np.arange(EXPERTS) < 2)
    return jnp.int32(np.argsort(-merit)[..., :CHOSEN]).at[1, -9:].set(EXPERTS)


def every_expert_on_every_token(experts, x, weights, *arrays):
    gate, gate_bias, up, up_bias, down, down_bias = arrays
    hidden = jax.nn.silu(jnp.einsum("bld,edh->bleh", x, gate) + gate_bias)
    hidden *= jnp.einsum("bld,edh->bleh", x, up) + up_bias
    outputs = jnp.einsum("bleh,ehd->bled", hidden, down) + down_bias
    return jnp.einsum("blc,blce,bled->bld", weights, jax.nn.one_hot(experts, EXPERTS), outputs)


def layer_and_inputs(experts, **options):
    layer = SHAPE.make(build(**options))
    specs = array_specs(layer)

    def routed(x, weights, *arrays):
        values = {"router.kernel": jnp.zeros((WIDTH, EXPERTS)), **dict(zip(NAMES, arrays, strict=True))}
        return bind(layer, values).routed(x, Routes(experts, weights))

    return routed, normal(0, (*experts.shape[:2], WIDTH), experts.shape, *(specs[name].struct.shape for name in NAMES))


@pytest.mark.parametrize(
    ("skew", "options"),
    [
        (0, {"expert": 4}),
        pytest.param(1, {"expert": 4, "fsdp": 2}, marks=pytest.mark.short),
        (99, {"expert": 4, "tensor": 2}),
        (99, {"expert": 4, "ragged_buffer_factor": -1}),
    ],
    ids=["even", "uneven", "all on one shard", "the worst-case buffer"],
)
def test_no_token_is_dropped(skew, options):
    experts = choices(skew, (8, 256))
    routed, inputs = layer_and_inputs(experts, **options)
    assert_agree(routed, partial(every_expert_on_every_token, experts), inputs)


def test_further_rounds_under_remat_scan_and_vmap_with_frozen_weights():
    experts = choices(1)
    routed, (x, *rest) = layer_and_inputs(experts, expert=4)

    def stacked(layer):
        def twice(x):
            return jax.lax.scan(jax.checkpoint(lambda x, _: (jnp.tanh(layer(x, *rest) / 99), None)), x, length=2)[0]

        return jax.vmap(twice)

    assert_agree(stacked(routed), stacked(partial(every_expert_on_every_token, experts)), [jnp.stack([x, -x])], 1e-4)


def ragged_all_to_all_as_documented(rows, output, starts, counts, arrivals, received_counts, *, axis_name):
    me, indices = jax.lax.axis_index(axis_name), jnp.arange(len(output))
    senders = jax.lax.all_gather((rows, starts, counts, arrivals), axis_name)
    for sender, (rows, starts, counts, arrivals) in enumerate(zip(*senders, strict=True)):
        offsets = indices - arrivals[me]
        sent = rows[starts[me] + offsets] * jnp.where(counts[me] == received_counts[sender], 1, jnp.nan)
        output = jnp.where(((offsets >= 0) & (offsets < counts[me]))[:, None], sent, output)
    return output


def test_the_ragged_exchange_asks_for_what_the_padded_one_does(monkeypatch):
    """XLA has no ragged all-to-all on a CPU."""
    monkeypatch.setattr(expert_parallel.lax, "ragged_all_to_all", ragged_all_to_all_as_documented)
    experts = choices(1)
    routed, inputs = layer_and_inputs(experts, expert=4, expert_exchange="ragged")
    assert "all_gather" in str(jax.make_jaxpr(routed)(*inputs))
    assert_agree(routed, partial(every_expert_on_every_token, experts), inputs)


def test_the_start_up_check_tells_a_right_ragged_exchange_from_a_wrong_one(monkeypatch):
    def kept(all_to_all):
        monkeypatch.setattr(expert_parallel.lax, "ragged_all_to_all", all_to_all)
        return with_working_kernels(wanted, {"expert_exchange": [(8,)]}).kernels.expert_exchange

    wanted = build(expert=4, expert_exchange="ragged")
    monkeypatch.setattr(type(wanted.layout), "platform", "tpu")
    monkeypatch.setattr("maxdeck.engine.layers.kernel_checks.cache_folder", Path)
    assert kept(lambda rows, *_, **__: rows) == "padded"
    assert kept(ragged_all_to_all_as_documented) == "ragged"


QWEN = ["model_name=qwen3-30b-a3b", "base_num_decoder_layers=1", "max_target_length=4096", "per_device_batch_size=2"]


@pytest.mark.parametrize(
    ("hardware", "quantization", "kernel"),
    [
        ("v6e-8", "", "megablox"),
        ("v6e-8", "int8", "megablox"),
        ("h100-8", "", "hopper"),
        ("h100-8", "fp8", "tiles"),
        pytest.param("a100-8", "int8", "tiles", marks=pytest.mark.slow),
        pytest.param("b200-8", "", "tiles", marks=pytest.mark.slow),
    ],
)
def test_at_eight_ways_the_matmuls_get_at_most_1_3_times_the_real_rows(hardware, quantization, kernel):
    step = lower(hardware, *QWEN, "ici_expert_parallelism=8", f"quantization={quantization}")
    assert step.config.kernels.expert_kernel == kernel
    real_rows = 2 * 4096 * 8
    matmuls = [x for x in step.text.splitlines() if re.search("dot_general|tpu_custom_call|mosaic_gpu", x)]
    results = (re.search(r"tensor<([\dx]+)x768x\w+>\)?$", line.rpartition("->")[2]) for line in matmuls)
    shapes = [[*map(int, found[1].split("x"))] for found in results if found]
    rows = {int(np.prod(shape)) for shape in shapes if shape[-1] != 2048}  # The others are gradients of weights.
    assert real_rows < max(rows) <= 1.3 * real_rows
