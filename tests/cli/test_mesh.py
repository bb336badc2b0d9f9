"""`maxdeck mesh`. benchmarks/planning.py measures how close its estimates come."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import pytest
import yaml

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.config.sources import with_settings
from maxdeck.engine.jobs.planning import manifest_of, outline_of, planned_config, slice_of
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.parallel.devices import expected_hardware
from maxdeck.engine.plan import hardware as chips
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import find_chip, find_slice, sizes_of
from maxdeck.engine.plan.per_device import DeviceShare, ModelOutline
from maxdeck.engine.plan.ranking import Ranking
from maxdeck.engine.plan.search import evaluate
from maxdeck.engine.train.step import Trainer
from support import TINY, build, maxdeck, refused

LLAMA = ["model_name=llama3.1-70b", "max_target_length=8192"]


def plan(*arguments, code=0):
    return yaml.safe_load(maxdeck("mesh", *arguments, "--json", code=code).out)


def weights_gib(*keys):
    """A device's, on one mesh and at the same moment of the step."""
    config = planned_config(["max_target_length=1024", "global_batch_size=32", "remat_policy=none", *keys])
    candidate = evaluate(outline_of(config, manifest_of(config)), with_batch(config, "tpu", 8), find_slice("v6e-8"))
    return candidate.memory.weights / 2**30


def test_a_teacher_and_a_sampler_take_room():
    student, teacher = "model_name=llama3.1-8b", "teacher_overrides.model_name=llama3.1-70b"
    alone, gib = weights_gib(student), 2**30 * 8  # The parameters are Meta's counts.
    assert weights_gib(student, teacher) - alone == pytest.approx(2 * 70.55e9 / gib, rel=0.01)
    packed = weights_gib(student, teacher, "teacher_overrides.weight_quantization=int8") - alone
    assert packed == pytest.approx((70.55e9 + 2 * 128256 * 8192) / gib, rel=0.01)
    assert weights_gib(student, teacher, "offline_data_dir=logits") == alone
    cache = 32 * 1024 * 32 * 2 * 8 * 128  # Rows, tokens, layers, keys and values, heads, and their size.
    assert weights_gib(student, "use_rl=true") - alone == pytest.approx(2 * (8.03e9 + cache) / gib, rel=0.01)
    copies = weights_gib(student, "use_rl=true", "rollout_data_parallelism=4") - alone
    assert copies == pytest.approx(2 * (4 * 8.03e9 + cache) / gib, rel=0.01)


def test_a_video_models_encoders_are_counted():
    manifest = manifest_of(planned_config(["model_name=wan2.1-t2v-1.3b"]))
    assert manifest.encoder_parameters == pytest.approx(5.68e9 + 127e6, rel=0.01)  # UMT5-XXL's encoder, and the VAE.


def test_every_job_is_planned_without_its_data_or_weights():
    qlora = ["enable_lora=true", "weight_quantization=nf4", "max_target_length=1024", "per_device_batch_size=1"]
    assert plan("model_name=llama3.1-70b", *qlora, "--hardware", "h100")["hardware"] == "h100-1"
    assert "Sampling" in maxdeck("mesh", "rl", "model_name=qwen3-0.6b", "--hardware", "v6e-8").err
    job = ["model_name=qwen3-0.6b", "--hardware", "v6e-8", "--top", "1"]
    alone, taught = (plan(*keys, *job)["candidates"][0] for keys in ([], ["teacher_overrides.model_name=qwen3-8b"]))
    at_the_peak = 32 * 2048 * 2 * 7.5e9 / (8 * 918e12)  # Two FLOPs for each token and each of the teacher's weights.
    assert at_the_peak < taught["step_seconds"] - alone["step_seconds"] < 3 * at_the_peak


def test_slices_by_name():
    assert [len(sizes_of(find_chip(name))) for name in ("v4", "v5e", "v5p", "v6e", "7x")] == [12, 8, 96, 8, 99]
    names = ("v5p-128", "tpu7x-9216", "v5litepod-256", "2xV6E-8", "h100-16")
    found = [(x.topology, x.all_devices, x.hosts, x.islands) for x in map(find_slice, names)]
    assert found == [
        ((4, 4, 4), 64, 16, 1),
        ((12, 16, 24), 9216, 1152, 1),
        ((16, 16), 256, 64, 1),
        ((2, 4), 16, 1, 2),
        ((16,), 16, 2, 2),
    ]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ([*LLAMA, "per_device_batch_size=2"], "v5p-128"),
        (["model_name=deepseek3-671b", "global_batch_size=2048"], "2xv5p-1024"),
        (["model_name=qwen3-next-80b-a3b", "max_target_length=65536", "global_batch_size=32"], "v6e-256"),
        (["model_name=gemma3-12b"], "h100-16"),
    ],
)
def test_a_candidate_s_overrides_make_that_candidate(keys, name):
    found, hardware = plan(*keys, "--hardware", name), find_slice(name)
    candidates = found["candidates"]
    times = [each["step_seconds"] for each in candidates if each["fits"]]
    assert times == sorted(times) and all(each["fits"] for each in candidates[: len(times)]) and len(times) > 1
    for each in candidates[:: len(candidates) // 6]:
        config = with_batch(load_job([*keys, *each["overrides"]], lambda _: ()), "tpu", hardware.all_devices)
        again = evaluate(ModelOutline(manifest_of(config)), config, hardware)
        assert again.shape.sizes == each["axes"] and math.prod(each["axes"].values()) == found["devices"]
        assert config.batch.global_batch_size == found["global_batch_size"]
        assert (round(again.memory.total), again.timing.seconds) == pytest.approx(
            (each["bytes_per_device"], each["step_seconds"])
        )


@pytest.mark.parametrize("mesh", [{"fsdp": 2, "expert": 2, "tensor": 2}, {"pipeline": 2, "context": 2, "data": 2}])
def test_it_counts_the_weights_that_a_device_really_gets(mesh):
    architecture = tiny_configs()["deepseek_v3"] | {"num_hidden_layers": 5, "kv_lora_rank": 4096}
    model_spec, config = read_model_spec(architecture), load_job([*TINY, "dataset_type=synthetic"])
    structs = [spec.struct for spec in array_specs(model_spec.build(build(**mesh))).values()]
    parts = DeviceShare(ModelOutline(model_spec.manifest(build())), config, build(**mesh).layout.plan).parts
    assert sum(part.layers * part.stored for part in parts) == sum(
        math.prod(x.sharding.shard_shape(x.shape)) for x in structs
    )


def test_given_keys_stay_and_a_chip_s_name_finds_the_smallest_slice():
    candidates = plan(*LLAMA, "ici_tensor_parallelism=2", "remat_policy=full", "--hardware", "v5p-256")["candidates"]
    assert {(each["axes"]["tensor"], each["remat_policy"]) for each in candidates} == {(2, "full")}
    smallest = find_slice(plan(*LLAMA, "--hardware", "v6e")["hardware"])
    smaller = [each for each in sizes_of(smallest.chip) if each.chips < smallest.chips][-1]
    assert not plan(*LLAMA, "--hardware", smaller, code=1)["candidates"][0]["fits"]
    assert "Nothing fits" in maxdeck("mesh", *LLAMA, "compile_topology=v5e-8", code=1).out
    one, two = (plan(*LLAMA, "--hardware", "v5p-128", "--tokens", n)["candidates"][0] for n in ("1T", "2e12"))
    assert two["days"] == pytest.approx(2 * one["days"]) == 2e12 / (64 * 8192) * one["step_seconds"] / 86400


@pytest.mark.parametrize(
    ("visible", "forced", "expected"),
    [
        (None, "", ("gpu", 4)),
        ("2", "", ("gpu", 1)),
        ("0,1,-1,3", "cuda,cpu", ("gpu", 2)),
        ("", "", ("cpu", 1)),
        (None, "cpu", ("cpu", 1)),
    ],
)
def test_a_plan_for_this_host_has_the_devices_that_a_job_would_get(visible, forced, expected, tmp_path, monkeypatch):
    (tmp_path / "dev").mkdir()
    for number in range(4):
        (tmp_path / f"dev/nvidia{number}").touch()
    monkeypatch.setattr(chips, "host_accelerators", partial(chips.host_accelerators, tmp_path))
    monkeypatch.setenv("JAX_PLATFORMS", forced)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert expected_hardware(HardwareConfig()) == expected


def test_a_cpu_s_estimate_has_the_chunk_of_logits_that_its_loss_takes():
    def memory(*keys):
        job = "model_name=qwen3-0.6b", "base_num_decoder_layers=1", "max_target_length=4096", "global_batch_size=1"
        config = with_batch(load_job([*job, "remat_policy=full", *keys], lambda _: ()), "cpu", 1)
        return evaluate(ModelOutline(manifest_of(config)), config, slice_of("cpu", 1)).memory

    assert memory() == memory("loss_chunk_tokens=512") != memory("loss_chunk_tokens=2048")


def test_a_preset_needs_no_jax():
    program = "import sys; from maxdeck.cli.main import run; run(sys.argv[1:]); assert 'jax' not in sys.modules"
    command = [sys.executable, "-P", "-c", program, "mesh", *LLAMA, "--hardware", "v5p-128"]
    assert "These are estimates" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_choice_is_written_into_the_config():
    Path("job.yml").write_text(
        "# Mine.\nmodel_name: llama3.1-8b  # The small one.\nici_tensor_parallelism: 8  # Too many.\n"
    )
    best = plan(
        "job.yml", "hf_access_token=secret", "max_target_length=4096", "--hardware", "v6e-16", "--write", "job.yml"
    )
    text = Path("job.yml").read_text()
    assert text.startswith("# Mine.\nmodel_name: llama3.1-8b  # The small one.\nici_tensor_parallelism: 1  # Too many.")
    again = plan("job.yml", "--hardware", "v6e-16", "--write", "new.yml")["candidates"][0]
    assert again["overrides"] == [] and again["axes"] == best["candidates"][0]["axes"] and "secret" not in text
    assert load_job(["new.yml"], lambda _: ()) == load_job(["job.yml"], lambda _: ())
    assert "this plan is not for it" in refused("mesh", *LLAMA, "--hardware", "v5p-128", "--write", "job.yml")


@pytest.mark.parametrize(
    "text", ["", "# a\n", "a:\r\nc: 'x'\r\n", "---\nc: x\na: |\n  long\n...\n", "a: [1,\n 2]\nc: x"]
)
def test_editing_keeps_what_else_a_file_says(text):
    settings = {"a": 2, "b": "two: words"}
    assert yaml.safe_load(with_settings(text, settings)) == (yaml.safe_load(text) or {}) | settings


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--hardware", "v6e-12"], "nearest are v6e-8 and v6e-16"),
        (["--hardware", "v9"], "These are: v4"),
        (["--hardware", "v6e-8", "--tokens", "lots"], "300B"),
        (["--hardware", "v6e-8", "--price", "$2"], "plain number"),
        (["--hardware", "v6e-8", "ici_tensor_parallelism=3"], "one of 1, 2, 4, 8"),
        (["--hardware", "host", "--verify"], "Only TPUs and GPUs"),
        (["--wizard"], "needs a terminal"),
    ],
)
def test_bad_input(arguments, said):
    assert said in refused("mesh", *LLAMA, *arguments)


def test_running_out_of_memory_names_what_would_fit(monkeypatch):
    def fails(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")

    monkeypatch.setattr(Trainer, "lower_train_step", fails)
    job = ["train", *TINY, "dataset_type=synthetic", "global_batch_size=64", "steps=1"]
    advice = maxdeck(*job, code=1).err.partition("The nearest that should fit")[2]
    assert "gradient_accumulation_steps=" in advice or "remat_policy=" in advice


def test_mfu_and_cost_follow_from_the_speed_and_the_price():
    found = plan(*LLAMA, "--hardware", "2xv5p-128", "--tokens", "1T", "--price", "4.2")
    first = found["candidates"][0]
    tokens_per_second = found["global_batch_size"] * 8192 / first["step_seconds"]
    assert first["cost"] == pytest.approx(1e12 / tokens_per_second / 3600 * 128 * 4.2)
    # Six FLOPs for each weight outside the input embedding, and causal attention in 80 layers of width 8192.
    flops = 6 * (70.55e9 - 128256 * 8192) + 6 * 80 * 8192 * 8192
    assert first["mfu"] == pytest.approx(tokens_per_second * flops / (128 * 459e12), rel=0.01)
    without_price = maxdeck("mesh", *LLAMA, "--hardware", "v5p-128").out
    assert "MFU" in without_price and "cost" not in without_price


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({"fits": False}, "the only one that fits"),
        ({}, "equally fast"),
        (
            {"step_seconds": 11, "traffic_seconds": {"tensor": 3}},
            "10.0% faster than the second because it has less tensor",
        ),
        ({"step_seconds": 11, "compute_seconds": 9, "remat_policy": "full"}, "recompute less: remat none against full"),
        ({"step_seconds": 11, "compute_seconds": 9, "gradient_accumulation_steps": 4}, "microbatches: 1 against 4"),
    ],
)
def test_the_verdict_names_what_the_second_loses_by(second, said):
    found = plan("model_name=qwen3-0.6b", "--hardware", "v6e-4")
    first = found["candidates"][0] | {"step_seconds": 10, "compute_seconds": 8, "traffic_seconds": {"tensor": 2}}
    first |= {"remat_policy": "none", "gradient_accumulation_steps": 1}
    assert said in Ranking(**found | {"candidates": [first, first | second]}).verdict()


def test_pcie_cards_are_told_apart_and_planned_but_not_compiled_for():
    kinds = ["NVIDIA L4", "NVIDIA L40", "NVIDIA L40S", "NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 4090 Laptop GPU"]
    assert [*map(chips.peak_tflops, kinds)] == [121, 181, 362, 165.2, None]
    shown = maxdeck("mesh", "model_name=qwen3-0.6b", "--hardware", "rtx4090-2").out
    assert "2 x 21.6 GiB" in shown and "maxdeck train" in shown and "maxdeck compile" not in shown
    assert "no description of l4" in refused("compile", "model_name=qwen3-0.6b", "--hardware", "l4-1", "--lower-only")
