"""`maxdeck bench`, and how a job's costs grow. Nothing here judges a time."""

import json
import os
import platform
import resource

import jax
import jax.numpy as jnp
import pytest

from maxdeck.engine.bench.kernels import KernelTrial
from maxdeck.engine.bench.timing import Bench
from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.load import load_job
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.jobs import resolve
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.layers.head import Head
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.kernels.flash_attention import xla_attention
from support import TINY, build, in_a_process, maxdeck, packed, refused, write_jsonl

JOB = [*TINY, "dataset_type=synthetic", "simulate_devices=2"]


def test_it_times_the_step_and_each_kernel():
    found = json.loads(maxdeck("bench", *JOB, "--repeats", 1, "--json").out)
    assert {x["name"]: x["calls"] for x in found["kernels"]} == {"attention": 2, "mlp": 2, "loss": 1}
    step, mlp = found["step"], found["kernels"][1]
    assert step["tokens_per_second"] * step["seconds"] == pytest.approx(4 * 32)
    assert mlp["tflops_per_device"] * mlp["seconds"] * 2e12 == pytest.approx(6 * 3 * 32 * 48 * 4 * 32)
    assert step["share_of_ceiling"] == pytest.approx(step["tflops_per_device"] / found["ceiling_tflops"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "deepseek_v3", "deepseek_v4", "gpt_oss", "gemma4-small", "glm5_next"])
def test_other_blocks(name):
    write_jsonl("model.yml", [{"architecture": tiny_configs()[name]}])
    said = maxdeck("bench", "model.yml", "max_target_length=32", "global_batch_size=2", "simulate_devices=2").out
    assert "loss" in said and ("delta rule " in said) == name.endswith("next")


def failed_checks(*keys, code):
    job = [*JOB, "base_num_decoder_layers=1", *keys]
    found = json.loads(maxdeck("bench", *job, "--check", "--json", code=code).out)
    assert found["matches"] == (code == 0) and len(found["findings"]) >= 9
    return {x["what"].partition(" (")[0] for x in found["findings"] if not x["holds"]}


def test_the_check_finds_attention_that_crosses_documents(monkeypatch):
    def crossing(q, k, v, segments, *rest, **options):
        return xla_attention(q, k, v, None, *rest, **options)

    assert not failed_checks(code=0)
    monkeypatch.setattr("maxdeck.engine.layers.kernel_registry.xla_attention", crossing)
    assert failed_checks(code=1) == {"attention", "attention, gradient", "the model's loss", "the model's gradient"}


@pytest.mark.slow
def test_the_check_finds_a_wrong_backward_pass_in_bfloat16(monkeypatch):
    def too_steep(q, k, v, *rest, **options):
        return xla_attention(q, k, v + 0.25 * (v - jax.lax.stop_gradient(v)), *rest, **options)

    monkeypatch.setattr("maxdeck.engine.layers.kernel_registry.xla_attention", too_steep)
    assert failed_checks("dtype=bfloat16", "opt_type=muon", code=1) == {"attention, gradient", "the model's gradient"}


def test_what_the_check_refuses():
    assert "Run them separately" in refused("bench", *JOB, "--check", "--tune")
    assert "without LoRA" in refused("bench", *JOB, "--check", "enable_lora=true")


def test_tuning_is_remembered_for_the_same_job_only(monkeypatch, tmp_path):
    def made_up_seconds(_, job):
        compute = job.config.compute
        if compute.loss_chunk_tokens == 1024:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return 1 - 0.2 * (compute.attention_block == 256) - 0.01 * compute.scan_layers

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Bench, "step_seconds", made_up_seconds)
    monkeypatch.setattr(Bench, "seconds", lambda *_: 1.0)
    job = [*JOB, "max_target_length=512", "global_batch_size=8"]
    tried = json.loads(maxdeck("bench", *job, "--tune", "--json").out)["tried"]
    assert [x["change"] for x in tried if x["kept"]] == [{}, {"attention_block": 256}]
    assert [x["change"] for x in tried if x["seconds"] is None] == [{"loss_chunk_tokens": 1024}]

    def said(*keys):
        return maxdeck("train", *job, "steps=1", "--dry-run", *keys).err

    assert "attention_block=256" in said("learning_rate=1")
    assert "attention_block=256" not in said("attention_block=128") + said("base_mlp_dim=64")
    assert "attention_block=256" not in said("use_dpo=true")  # Its step has twice the tokens, and a reference.


def test_tuning_finds_the_tpu_kernels_blocks_by_each_kernels_own_time(monkeypatch, tmp_path):
    fast = {"sa_block_kv_dkv": 1024, "sa_use_fused_bwd_kernel": True, "wo_tile_drhs_mlp_dim": 2048}

    def made_up_seconds(kernels):
        if kernels.wi_tile_fwd_embed_dim == 2048:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem")
        return 0.8 ** sum(getattr(kernels, name) == value for name, value in fast.items())

    def trials(_, job, model):
        return [(KernelTrial(name, 0, None, model.build.kernels), 1) for name in ("attention", "experts")]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Bench, "step_seconds", lambda _, job: made_up_seconds(job.config.kernels))
    monkeypatch.setattr(Bench, "trial_seconds", lambda _, trial: made_up_seconds(trial.inputs))
    monkeypatch.setattr(Bench, "trials", trials)
    monkeypatch.setattr(Bench, "seconds", lambda *_: 1.0)
    job = ["model_name=qwen3-30b-a3b", "base_num_decoder_layers=1", "vocab_size=264", "num_experts=8"]
    job += ["max_target_length=1024", "attention=splash", "expert_kernel=megablox", "check_kernels=false"]
    tried = json.loads(maxdeck("bench", *job, "--tune", "--json").out)["tried"]
    assert {name: value for x in tried if x["kept"] for name, value in x["change"].items()} == fast
    assert "wo_tile_drhs_mlp_dim=2048" in maxdeck("train", *job, "dataset_type=synthetic", "--dry-run").err


def test_bad_input():
    assert "multiple of 128" in refused("bench", *JOB, "attention_block=100")
    assert "has no experts" in maxdeck("train", *JOB, "steps=1", "expert_tile=8", "--dry-run").err


def test_automatic_remat_recomputes_more_as_memory_shrinks(monkeypatch):
    config = load_job(["model_name=qwen3-0.6b", "dataset_type=synthetic", "global_batch_size=4", "steps=1"])
    config, model_spec = config.updated(max_target_length=4096), read_model_spec(config.model.architecture)
    found = []
    for gib in (400, 130, 90, 60, 20):
        monkeypatch.setattr(resolve, "device_memory_bytes", lambda _, gib=gib: gib * 2**30)
        found.append(
            resolve.choose_compute(config.updated(dtype="float32"), model_spec, build().layout)[1].remat_policy
        )
    assert tuple(dict.fromkeys(found)) == resolve.REMAT_LADDER


def attended(x):
    heads = x.reshape(1, -1, 2, 16)
    return xla_attention(heads, heads, heads, jnp.ones(x.shape[:2], int), scale=1.0).sum()


def loss(x):
    ones = jnp.ones(x.shape[:2], int)
    return Head(x[0, :1000], build()).weighted_loss(x, ones, ones.astype(float))[0]


@pytest.mark.parametrize("function", [attended, loss])
def test_ten_times_the_length_takes_at_most_ten_times_the_memory(function):
    def temporaries(length):
        lowered = jax.jit(jax.grad(function)).lower(jax.ShapeDtypeStruct((1, length, 32), jnp.float32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(81920) < 11 * temporaries(8192)


def test_scanned_the_program_is_no_longer_for_more_layers():
    def lines(layers):
        config = load_job([*JOB, f"base_num_decoder_layers={layers}", "scan_layers=true", "steps=1"])
        model_spec, layout = read_model_spec(config.model.architecture), build(fsdp=2).layout
        config, made, _ = resolve.choose_compute(config, model_spec, layout)
        batch = to_devices(packed([[range(33)]] * 4, 32), layout, 1)
        return make_trainer(config, model_spec.build(made), layout).lower_train_step(None, batch).as_text().count("\n")

    assert lines(8) == lines(64)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets glibc's allocator")
def test_on_a_cpu_the_steps_reuse_their_pages():
    def page_faults(**variables):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        keys = "steps=60", "max_target_length=512", "global_batch_size=16", f"run_name=r{len(variables)}"
        in_a_process("train", *TINY, "dataset_type=synthetic", *keys, env=os.environ | variables)
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    assert page_faults() < page_faults(MALLOC_ARENA_MAX="8") / 3


def test_block_sizes_for_kernels_that_a_job_does_not_use_get_a_notice():
    said = maxdeck("train", *JOB, "steps=1", "sa_block_q=2048", "sa_block_kv=512", "--dry-run").err
    assert "does not use: sa_block_q." in said  # The other is at MaxText's default.


def test_a_vmem_overflow_is_not_called_a_lack_of_device_memory(monkeypatch):
    def overflowing(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating")

    monkeypatch.setattr(Bench, "step_seconds", overflowing)
    monkeypatch.setattr(Bench, "seconds", lambda *_: 1.0)
    said = maxdeck("bench", *JOB, code=1).err
    assert "do not fit in VMEM" in said and "Out of device memory" not in said
