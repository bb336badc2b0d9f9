"""`maxdeck compile`: the step passes through the real TPU compiler. Nothing here runs on a TPU."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from maxdeck.engine.config.architecture import tiny_configs
from support import PROGRAM, refused

pytestmark = [pytest.mark.short, pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")]
SHAPE = ["base.yml", "base_emb_dim=256", "base_mlp_dim=512", "base_num_decoder_layers=4", "base_num_query_heads=4"]
SHAPE += ["base_num_kv_heads=4", "head_dim=64", "max_target_length=256", "remat_policy=full"]


def without_network():
    """libtpu looks for a cloud's metadata server. The command tells it not to, and this makes sure."""
    for prefix in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    return []


def compiled(*arguments, hardware="v6e-8", code=0, command="compile"):
    words = [*without_network(), *PROGRAM, command, *arguments, "--hardware", hardware, "--json"]
    words += [] if any("wan2" in word for word in arguments) else ["vocab_size=1024"]
    words += [] if any("batch_size" in word for word in arguments) else ["per_device_batch_size=1"]
    done = subprocess.run(words, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stderr
    found = json.loads(done.stdout)
    assert not found.get("rematerializations")
    return found


def kernels(report):
    """How often a step calls each."""
    return {re.sub(r"splash_mha_([a-z]+).*", r"\1", name): times for name, times in report["kernels"].items()}


def kinds(report):
    return {each["kind"] for each in report["collectives"]}


def test_fsdp_with_splash_and_a_remembered_answer():
    found = compiled(*SHAPE, "--hlo", "step.txt")
    assert found["fits"] and found["finished"] and (found["devices"], found["dtype"]) == (8, "bfloat16")
    assert kernels(found) == {"dkv": 4, "dq": 4, "fwd": 8}
    gathers = [each for each in found["collectives"] if (each["kind"], each["bytes"]) == ("all-gather", 256 * 512 * 2)]
    assert gathers[0]["times"] == 3 * 4 * 2  # Each of the MLP's matrices in each layer, forward and backward.
    assert Path("step.txt").read_text().partition("\n")[0].count("-alias") >= 3 * 12  # The state is donated.
    assert compiled(*SHAPE) == found | {"remembered": True}


def test_tensor_parallelism_over_rows_that_splash_must_pad():
    keys = ["decoder_block=gpt3", "max_target_length=200", "ici_tensor_parallelism=2"]
    found = compiled(*SHAPE, *keys, "remat_policy=minimal_with_context")
    assert kernels(found) == {"dkv": 4, "dq": 4, "fwd": 4} and "all-reduce" in kinds(found)


@pytest.mark.newest
def test_experts_and_context_with_their_kernels():
    keys = ["decoder_block=mixtral", "num_experts=4", "ici_expert_parallelism=2", "ici_context_parallelism=2"]
    found = compiled(*SHAPE, *keys, hardware="v5e-8")
    assert {"gmm", "tgmm", "fwd", "dq"} <= kernels(found).keys() and "ragged-all-to-all" in kinds(found)


@pytest.mark.newest
@pytest.mark.parametrize(
    ("keys", "hardware", "expected"),
    [
        (
            "ici_pipeline_parallelism=2 num_pipeline_repeats=2 base_num_decoder_layers=8 "
            "ici_context_parallelism=2 context_parallel_strategy=ring",
            "v5p-8",
            {"collective-permute"},
        ),
        (
            "dcn_diloco_parallelism=2 ici_sequence_parallelism=2 ici_tensor_sequence_parallelism=2",
            "2xv6e-4",
            {"all-to-all", "send"},
        ),
        (
            "ici_data_parallelism=4 shard_optimizer_over_data=true optimizer_memory_host_offload=true "
            "remat_policy=custom decoder_layer_input=offload",
            "tpu7x-8",
            {"all-gather"},
        ),
    ],
    ids=["pipeline-ring", "diloco-sequence", "zero-offload"],
)
def test_the_other_kinds(keys, hardware, expected):
    found = compiled(*SHAPE, *keys.split(), "--quick", hardware=hardware)
    assert found["fits"] and expected <= kinds(found) and (found["host_bytes"] > 2**20) == ("offload" in keys)


@pytest.mark.slow
def test_it_tells_apart_batches_on_either_side_of_the_limit():
    job = ["model_name=llama3.1-8b", "max_target_length=8192", "remat_policy=full", "--quick"]
    small, large = (compiled(*job, f"per_device_batch_size={n}", code=code) for n, code in ((3, 0), (6, 1)))
    assert small["bytes_per_device"] < small["limit_bytes"] < large["bytes_per_device"]


@pytest.mark.slow
def test_block_diffusion_at_full_size():
    keys = ["training_objective=block_diffusion", "block_diffusion_mask_id=0", "max_target_length=4096"]
    assert compiled("model_name=qwen3-8b", *keys, "--quick")["fits"]


@pytest.mark.slow
def test_mesh_verifies_its_first_choice():
    first = compiled("model_name=qwen3-0.6b", "--verify", "--top", "1", hardware="v5e-8", command="mesh")["candidates"][
        0
    ]
    assert first["compiled"]["fits"] and first["compiled"]["axes"] == first["axes"]
    assert compiled("model_name=qwen3-0.6b", "mesh=auto", "--quick", hardware="v5e-8")["axes"] == first["axes"]


def test_bad_input():
    assert "Name the hardware" in refused("compile", *SHAPE)
    assert "nearest are" in refused("compile", *SHAPE, "compile_topology=v5p-100")
    assert "one of 1, 2, 4, 8" in refused("compile", *SHAPE, "ici_tensor_parallelism=3", "--hardware", "v6e-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_configs())
def test_each_family_compiles(name):
    config = tiny_configs()[name]
    Path("job.yml").write_text(json.dumps({"architecture": config}))
    keys = ["max_target_length=256", "ici_tensor_parallelism=2", "base_emb_dim=256", "load_balance_loss_weight=0.01"]
    keys += ["indexer_loss_scaling_factor=1", "indexer_sparse_training=true"] * (name == "deepseek_v32")
    assert ("gmm" in kernels(compiled("job.yml", *keys))) == any("expert" in key for key in config)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", ["v5e-4", "v5p-8", "v6e-4"])
def test_our_own_kernels_with_muon(hardware):
    Path("job.yml").write_text(json.dumps({"architecture": tiny_configs()["qwen3_next"]}))
    keys = ["max_target_length=2048", "base_emb_dim=256", "mhc_expansion_rate=4", "enable_mhc_lite=true"]
    found = kernels(compiled("job.yml", *keys, "opt_type=muon", "per_device_batch_size=2", hardware=hardware))
    for name in ("delta_rule", "streams_read", "streams_merge"):
        assert all(any(f"{name}_{way}" in each for each in found) for way in ("forward", "backward"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["qwen3-vl-8b", "gemma3-4b", "qwen3-omni-30b-a3b"])
def test_a_full_sized_model_with_its_tower(preset):
    keys = ["use_multimodal=true", "use_sft=true", "freeze_vision_encoder_params=false", "max_media_tokens_per_seq=512"]
    assert compiled(f"model_name={preset}", *keys, "remat_policy=full", "--quick", hardware="v5p-32")["fits"]


@pytest.mark.slow
def test_a_full_sized_video_model():
    assert compiled("model_name=wan2.1-t2v-1.3b", "remat_policy=full", "--quick", hardware="v5p-16")["fits"]
