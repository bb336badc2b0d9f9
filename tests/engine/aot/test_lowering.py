"""The real step lowers for TPUs and GPUs, and holds the kernels that it should. This needs no vendor's compiler."""

import itertools
import json
import random
import re
from pathlib import Path

import jax
import pytest
from jax._src.pallas.mosaic import lowering as mosaic
from jax.experimental.pallas import tpu as pltpu

from lowering import lower
from maxdeck.engine.aot.targets import simulated_layout
from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.axes import AXES
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.models.common.compute_options import make_build
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.hardware import find_slice
from support import maxdeck, refused

pytestmark = pytest.mark.short
SMALL = ["base_emb_dim=256", "vocab_size=512", "max_target_length=512", "global_batch_size=16", "remat_policy=full"]
SMALL += ["base_num_query_heads=8", "base_num_kv_heads=4"]
EXPERTS = ["num_experts=8", "num_experts_per_tok=2", "base_moe_mlp_dim=256"]
MODELS = {  # Each has two layers of attention.
    "dense": ["model_name=qwen3-0.6b", "base_num_decoder_layers=2", "base_mlp_dim=512", *SMALL],
    "expert": ["model_name=qwen3-30b-a3b", "base_num_decoder_layers=2", *EXPERTS, *SMALL],
    "hybrid": ["model_name=qwen3-next-80b-a3b", "base_num_decoder_layers=8", *EXPERTS, *SMALL],
}
HARDWARE = ["v6e-8", "h100-8"]
OPERATIONS = {
    "attention": "splash|cudnn",
    "experts": "gmm|pallas_mosaic_gpu",
    "delta_rule": "delta_rule",
    "exchange": "ragged_all_to_all",
    "streams": "streams",
}
SPARSE = {"deepseek_v32", "glm5_next", "hy_v4", "qwen4_exp"}  # Their attention is XLA's on every platform.
NOT_FOR_CUDNN = {"deepseek_v4", "gemma2", "gpt_oss"}  # They have attention sinks or a logit softcap.
GATED_DELTA = {"qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp"}
HYPER_CONNECTED = {"deepseek_v4", "glm5_next", "hy_v4"}
PAIRS = [*itertools.combinations(AXES, 2)]
SAMPLE = random.Random(0).sample(PAIRS, 6)


def operations(step):
    """Returns the operations that have a kernel in the step. A kernel that none of them claims fails the test."""
    return {next(x for x, pattern in OPERATIONS.items() if re.search(pattern, name)) for name in step.kernels}


def calls(step, pattern):
    return sum(times for name, times in step.kernels.items() if re.search(pattern, name))


def has_scores(step):
    """Returns whether XLA computes attention scores, the only batched products of four axes or more."""
    return re.search(r"dot_general.*batching_dims.*-> tensor<(\d+x){4}", step.text) is not None


def expected(model, hardware, axes=()):
    is_tpu = hardware.startswith("v")
    holds = {
        "attention": True,
        "experts": model != "dense",
        "delta_rule": model == "hybrid" and is_tpu,
        "exchange": "expert" in axes and is_tpu,
    }
    return {operation for operation, is_held in holds.items() if is_held}


@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("model", MODELS)
def test_a_step_holds_its_platforms_kernels(model, hardware):
    step = lower(hardware, *MODELS[model])
    assert operations(step) == expected(model, hardware)
    assert calls(step, "splash.*fwd|cudnn_packed_fwd") == 4  # Remat runs each layer again.
    assert calls(step, "splash.*dkv|cudnn_packed_bwd") == 2


def test_cudnn_takes_rows_of_an_odd_length():
    assert calls(lower("h100-8", *MODELS["dense"], "max_target_length=301"), "cudnn_packed_bwd") == 2


def pair_cases():
    for pair, model, hardware in itertools.product(PAIRS, MODELS, HARDWARE):
        if model != "dense" or "expert" not in pair:
            marks = () if pair in [*SAMPLE, ("pipeline", "expert")] and model == "expert" else pytest.mark.slow
            yield pytest.param(pair, model, hardware, marks=marks, id="-".join((*pair, model, hardware)))


@pytest.mark.parametrize(("pair", "model", "hardware"), [*pair_cases()])
def test_a_pair_of_mesh_axes(pair, model, hardware):
    sizes = [f"ici_{axis}_parallelism={4 if axis == 'fsdp' else 2}" for axis in pair]
    assert operations(lower(hardware, *MODELS[model], *sizes)) == expected(model, hardware, pair)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", HARDWARE)
@pytest.mark.parametrize("name", tiny_configs())
def test_each_family(name, hardware):
    config = tiny_configs()[name]
    Path("job.yml").write_text(json.dumps({"architecture": config}))
    keys = ["max_target_length=256", "ici_tensor_parallelism=2", "base_emb_dim=256", "per_device_batch_size=1"]
    is_tpu = hardware.startswith("v")
    holds = {
        "attention": name not in SPARSE and (is_tpu or name not in NOT_FOR_CUDNN),
        "experts": any("expert" in key for key in config),
        "delta_rule": is_tpu and name in GATED_DELTA,
        "streams": is_tpu and name in HYPER_CONNECTED,
    }
    step = lower(hardware, "job.yml", *keys)
    assert step.config.compute.attention == ("splash" if is_tpu else "cudnn")  # No kernel has failed to trace.
    assert operations(step) == {operation for operation in holds if holds[operation]}


@pytest.mark.parametrize(
    ("hardware", "keys", "form"),
    [
        ("b200-1", [], "packed"),
        ("h100-8", ["packing=false"], "causal"),
        ("a100-8", [], "masked"),  # Offsets need Hopper.
    ],
)
def test_cudnn_has_the_form_that_a_run_would_use(hardware, keys, form):
    assert lower(hardware, *MODELS["dense"], *keys).kernels == {f"cudnn_{form}_bwd": 2, f"cudnn_{form}_fwd": 4}


@pytest.mark.parametrize("hardware", HARDWARE)
def test_keeping_the_context_runs_the_forward_kernel_once(hardware):
    step = lower(hardware, *MODELS["dense"], "remat_policy=save_dot_with_context_except_mlp")
    assert calls(step, "splash.*fwd|cudnn_packed_fwd") == 2


@pytest.mark.parametrize(
    ("hardware", "keys"),
    [
        ("v6e-8", []),
        ("v6e-8", ["context_parallel_strategy=ring"]),
        ("h100-8", []),
        ("h100-8", ["base_num_query_heads=12"]),  # Eight shards do not divide these.
    ],
)
def test_context_parallelism_computes_no_scores_outside_a_kernel(hardware, keys):
    step = lower(hardware, *MODELS["dense"], "ici_context_parallelism=8", "max_target_length=3072", *keys)
    assert "attention" in operations(step)
    assert not has_scores(step)


def test_the_log_names_attention_that_is_left_to_xla():
    keys = ["ici_context_parallelism=8", "context_parallel_strategy=all_gather"]
    step = lower("h100-8", *MODELS["dense"], *keys)
    assert not step.kernels and has_scores(step)
    layout = simulated_layout(step.config, find_slice("h100-8"))
    model = read_model_spec(step.config.model.architecture, "").build(make_build(step.config, layout, 32))
    assert kernels_of(model) == {"all-gather attention": "xla"}


@pytest.mark.parametrize(("precision", "dtype"), [("high", "float32"), ("highest", "bfloat16")])
def test_no_tpu_kernel_gets_a_precision_that_mosaic_refuses(precision, dtype, monkeypatch):
    """Mosaic has no `high`, and refuses `highest` for bfloat16 only when it compiles."""
    seen, lower_dot = set(), mosaic.lowering_rules[pltpu.CoreType.TC][jax.lax.dot_general_p]

    def recording(context, *operands, precision, **options):
        seen.add((context.avals_in[0].dtype.name, str(precision and precision[0])))
        return lower_dot(context, *operands, precision=precision, **options)

    monkeypatch.setitem(mosaic.lowering_rules[pltpu.CoreType.TC], jax.lax.dot_general_p, recording)
    lower("v6e-8", *MODELS["expert"], f"matmul_precision={precision}", f"dtype={dtype}")
    assert seen and {x for each, x in seen if each == dtype} == {"HIGHEST" if dtype == "float32" else "DEFAULT"}


def test_unlimited_documents_in_a_row_are_not_masked_densely_in_silence():
    step = lower("h100-8", *MODELS["dense"], "max_segments_per_seq=-1")
    assert calls(step, "cudnn_masked") and any("dense mask" in text for text in step.notices)


def test_latent_attention_does_not_pad_its_values_for_whole_rows():
    step = lower("h100-8", "model_name=deepseek2-16b", "base_num_decoder_layers=1", "vocab_size=512", "packing=false")
    (forward,) = {line.rpartition("->")[2] for line in step.text.splitlines() if "fmhaSoftmax(" in line}
    assert "x128xbf16" in forward and "x192xbf16" not in forward


def test_calls_are_counted_through_loops():
    scanned, unrolled = (lower("v5p-8", *MODELS["dense"], f"scan_layers={x}").kernels for x in ("true", "false"))
    accumulated = lower("v5p-8", *MODELS["dense"], "gradient_accumulation_steps=2").kernels
    assert scanned and scanned == unrolled and accumulated == {name: 2 * times for name, times in scanned.items()}


def test_the_command_lowers_for_more_devices_than_this_process_has():
    words = ["compile", *MODELS["dense"], "--lower-only", "--hardware"]
    (report,) = maxdeck(*words, "h100-16", "--json", "--hlo", "step.txt").rows()
    assert (report["devices"], report["axes"]["data"], report["axes"]["fsdp"]) == (16, 2, 8)
    assert report["kernels"] == {"cudnn_packed_bwd": 2, "cudnn_packed_fwd": 4}
    assert "__cudnn$fmha" in Path("step.txt").read_text()
    assert re.search(r"splash\w+fwd\w* +4\n", maxdeck(*words, "2xv6e-4").out)


def test_bad_input():
    words = ["compile", *MODELS["dense"], "--lower-only", "--hardware"]
    assert "Remove one" in refused(*words, "v6e-8", "--quick")
    assert "one of 1, 2, 4, 8" in refused(*words, "h100-8", "ici_tensor_parallelism=3")
    assert "needs an NVIDIA GPU" in refused(*words, "v6e-8", "attention=cudnn")
