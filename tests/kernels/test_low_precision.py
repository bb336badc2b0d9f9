"""Matmuls in 8 bits, and weights in 8 or 4."""

import json
import re
from collections import Counter
from functools import partial

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.schema import OptimizerConfig
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.train.optimizers.base import AdamW
from maxdeck.engine.train.step import Trainer
from maxdeck.kernels.low_precision import dequantize_weight, low_precision_matmul, quantize_weight
from support import TINY, assert_agree, assert_close, build, logprobs, maxdeck, normal, packed, refused, write_sentences


@pytest.mark.short
@pytest.mark.parametrize("tiles", [(), (3,)], ids=["dense", "experts"])
@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.015), ("fp8", 0.07), ("mxfp8", 0.07)])
def test_the_product_and_both_gradients_are_near_the_exact_ones(quantization, tolerance, tiles):
    inputs = normal(0, (3, 37, 40), (*tiles, 40, 50))
    assert_agree(partial(low_precision_matmul, quantization=quantization), jnp.matmul, inputs, tolerance)


def test_it_rounds_by_the_largest_magnitude():
    def int8(x, axis):
        scale = np.abs(x).max(axis, keepdims=True) / 127.5
        return np.clip(np.round(x / scale), -128, 127) * scale

    def fp8(x, _):
        scale = np.abs(x).max() / 448
        return (x / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale

    x, kernel = map(np.abs, normal(0, (9, 40), (40, 50)))  # A largest negative one would lie between two steps.
    for form, rounded in {"int8": int8, "fp8": fp8}.items():
        assert_close(low_precision_matmul(x, kernel, form), rounded(x, 1) @ rounded(kernel, 0), 1e-5, form)


@pytest.mark.parametrize(("quantization", "operand"), [("int8", "i8"), ("fp8", "f8E")])
@pytest.mark.parametrize("name", ["llama3", "mixtral"])
def test_the_step_holds_such_matmuls_for_every_projection(name, quantization, operand):
    config = tiny_configs()[name] | {"num_hidden_layers": 2}
    model = read_model_spec(config).build(build(quantization=quantization, dtype="bfloat16", fsdp=2, tensor=2))
    specs, batch = array_specs(model), to_devices(packed([[range(17)]] * 2, 16), model.build.layout, 1)
    text = Trainer(model, NextToken(), AdamW(OptimizerConfig(), 9, specs), 1).lower_train_step(None, batch).as_text()
    narrow = re.findall(rf"dot_general .*: \(tensor<\S*x{operand}\w*>, tensor<\S*x{operand}\w*>\)", text)
    assert len(narrow) == 3 * Counter(spec.role for spec in specs.values())["matrix"] == 3 * 2 * 7


@pytest.mark.slow
def test_runs_on_real_text_end_within_two_percent_of_bfloat16():
    """At the template's own learning rate, two seeds in bfloat16 already end 2% apart."""

    def held_out_loss(quantization):
        keys = (
            "steps=300",
            "learning_rate=1e-3",
            "eval_interval=300",
            "eval_steps=32",
            "dtype=bfloat16",
            "final_sample_tokens=0",
            f"quantization={quantization}",
        )
        maxdeck("train", *keys, "simulate_devices=1", f"run_name=in-{quantization}")
        return json.loads(maxdeck("runs", "list", "--json").out)[0]["eval_loss"]

    plain, *narrow = map(held_out_loss, ("", "int8", "fp8"))
    assert plain < 2.5 and plain not in narrow
    np.testing.assert_allclose(narrow, plain, rtol=0.02)


@pytest.mark.short
@pytest.mark.parametrize(("quantization", "bits", "tolerance"), [("int8", 8, 0.01), ("int4", 4, 0.12), ("nf4", 4, 0.1)])
def test_packed_weights(quantization, bits, tolerance):
    (weight,) = normal(0, (2, 128, 3, 8))
    stored = quantize_weight(weight * jnp.logspace(-3, 3, 8), (1,), quantization)
    assert 8 * stored.qvalue.nbytes == bits * weight.size
    assert_close(dequantize_weight(stored) / jnp.logspace(-3, 3, 8), weight, tolerance)


@pytest.mark.slow
def test_a_run_in_int8_is_scored_and_sampled_with_packed_weights():
    keys = [*TINY, f"dataset_path={write_sentences()}", "decoder_block=mixtral", "num_experts=4", "base_moe_mlp_dim=32"]
    said = maxdeck("train", *keys, "steps=8", "quantization=int8", "run_name=narrow", "simulate_devices=2").err
    assert "int8 matmuls" in said and "only rounds" in said
    exact, *rounded = (np.array(logprobs("narrow", f"weight_quantization={form}")) for form in ("", "int8", "nf4"))
    errors = [np.abs(x - exact).mean() for x in rounded]
    assert 0 < errors[0] < errors[1] / 4 < 0.02
    assert maxdeck("generate", "narrow", "--prompt", "the", "weight_quantization=int4", "scan_layers=true").out
    assert "only with enable_lora" in refused("train", *keys, "weight_quantization=int8")
