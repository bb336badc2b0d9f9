"""`maxdeck compile` for GPUs that are not there. The slow tests need JAX's CUDA plugin, and no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from maxdeck.engine.aot import compile
from support import refused

# CI keeps the plugin in an environment of its own, since PyTorch and JAX want different CUDA libraries.
PYTHON = os.environ.get("CUDA_JAX_PYTHON") or (sys.executable if compile.compiler_package("gpu") else None)
needs_plugin = pytest.mark.skipif(not PYTHON, reason="needs JAX's CUDA plugin, here or in CUDA_JAX_PYTHON")
SMALL = ["base_emb_dim=256", "base_num_decoder_layers=4", "vocab_size=1024", "max_target_length=512"]
SMALL += ["per_device_batch_size=1", "remat_policy=full"]
DENSE = ["model_name=qwen3-0.6b", "base_mlp_dim=512", *SMALL]


def run(*words, code=0):
    command = [PYTHON, "-P", "-m", "maxdeck", *words]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=False)
    assert done.returncode == code, done.stderr
    return done.stdout


def compiled(hardware, *arguments, code=0):
    return json.loads(run("compile", *arguments, "--hardware", hardware, "--json", code=code))


def test_without_the_plugin_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(compile, "_COMPILERS", {"gpu": ("a-plugin-that-is-not-installed",)})
    for words in (["compile"], ["mesh", "--verify"]):
        error = refused(*words, "model_name=qwen3-0.6b", "--hardware", "h100-8")
        assert "maxdeck[cuda]" in error and "--lower-only" in error


@pytest.mark.slow
@needs_plugin
@pytest.mark.parametrize(
    ("card", "form"), [("a100", "masked"), ("h100", "packed"), ("h200", "packed"), ("b200", "packed")]
)
def test_each_card_compiles_with_stand_ins_for_cudnn(card, form):
    found = compiled(f"{card}-8", *DENSE, "--hlo", "step.txt")
    assert found["fits"] and found["kernels"] == {f"cudnn_{form}_bwd": 4, f"cudnn_{form}_fwd": 8}
    assert found["stand_ins"] == [*found["kernels"]]
    assert {"all-gather", "reduce-scatter"} <= {each["kind"] for each in found["collectives"]}
    assert Path("step.txt").read_text().partition("\n")[0].count("-alias") >= 3 * 12  # The state is donated.
    assert "cuDNN compiles only on a card" in run("compile", *DENSE, "--hardware", f"{card}-8")


@pytest.mark.slow
@needs_plugin
def test_several_hosts_with_offloading_and_no_cudnn():
    found = compiled("h100-16", *DENSE, "attention=xla", "remat_policy=qkv_proj_offloaded")
    assert (found["axes"]["data"], found["axes"]["fsdp"]) == (2, 8) and not found["stand_ins"]
    assert found["host_bytes"] == 4 * 512 * (16 + 8 + 8) * 128 * 2  # Each layer's queries, keys and values.


@pytest.mark.slow
@needs_plugin
def test_experts_across_cards():
    experts = ["model_name=qwen3-30b-a3b", "num_experts=16", "base_moe_mlp_dim=256", "ici_expert_parallelism=8"]
    found = compiled("h100-8", *experts, *SMALL)
    assert found["fits"] and any("all-to-all" in each["kind"] for each in found["collectives"])


@pytest.mark.slow
@needs_plugin
def test_a_job_that_does_not_fit_exits_with_1():
    job = ["model_name=llama3.1-8b", "max_target_length=2048", "remat_policy=full"]
    found = compiled("h100-1", *job, code=1)
    assert found["bytes_per_device"] > 12 * 8e9 > found["limit_bytes"]  # The weights and AdamW's two moments.


@pytest.mark.slow
@needs_plugin
def test_mesh_verifies_its_first_choice():
    job = ["model_name=llama3.1-8b", "max_target_length=8192", "--hardware", "h100-8"]
    (first,) = json.loads(run("mesh", *job, "--verify", "--top", "1", "--json"))["candidates"]
    assert first["compiled"]["fits"] and first["compiled"]["axes"] == first["axes"]
    assert first["bytes_per_device"] == pytest.approx(first["compiled"]["bytes_per_device"], rel=0.1)
