"""`maxdeck compile` asks about the step that the job would run. That needs no libtpu: test_tpu.py has the rest."""

import json

import jax
import pytest

from maxdeck.engine.aot import compile
from maxdeck.engine.aot.compile import step_settings
from maxdeck.engine.aot.lowering import lowered_step
from maxdeck.engine.bench.timing import Bench
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.jobs.frozen import frozen_structs
from maxdeck.engine.jobs.planning import planned_config
from maxdeck.engine.plan.hardware import find_slice

SHAPE = ["model_name=llama3.2-1b", "base_num_decoder_layers=1", "base_emb_dim=64", "base_mlp_dim=64", "vocab_size=256"]
SHAPE += ["max_target_length=128", "global_batch_size=8", "packing=false"]
TEACHER = [f"teacher_overrides.{key}" for key in (*SHAPE[:-4], "vocab_size=256", "base_num_decoder_layers=2")]
JOBS = {
    "qlora": ["enable_lora=true", "lora_rank=4", "weight_quantization=nf4"],
    "sft": ["use_sft=true", "skip_step_on_nan=true"],
    "dpo": ["use_dpo=true", "dpo_beta=0.3"],
    "distill": [*TEACHER, "teacher_overrides.weight_quantization=int8"],
    "rl": ["use_rl=true", "grpo_beta=0.1", "max_prefill_predict_length=8", "decode_sampling_temperature=0.5"],
}


@pytest.mark.parametrize("kind", JOBS)
def test_the_step_is_the_jobs_own(kind):
    config = planned_config([*SHAPE, *JOBS[kind]])
    job = Bench(config, jax.devices()[:1], 1, print).job()
    batch = to_devices(job.config.kind.dummy_batch(job.trainer, next(iter(job.dataset.batches()))), job.layout, 1)
    with jax.default_matmul_precision(config.compute.matmul_precision):
        expected = job.trainer.lower_train_step(frozen_structs(job.config, job.trainer), batch)
    _, found = lowered_step(Config.from_flat(json.loads(json.dumps(step_settings(config)))), job.layout)
    assert found.as_text() == expected.as_text()


def test_an_answer_is_remembered_by_what_the_step_depends_on():
    plain, *others = (step_settings(planned_config([*SHAPE, *keys])) for keys in ([], *JOBS.values()))
    assert all(other != plain for other in others)
    beside = ["run_name=other", "dataset_path=other.txt", "checkpoint_period=7", "hf_access_token=secret"]
    assert step_settings(planned_config([*SHAPE, *beside])) == plain


def test_rl_fits_only_if_its_sampler_does_too(monkeypatch, tmp_path):
    """The compiler is a stand-in, which leaves a gigabyte free."""
    step = {"fits": True, "bytes_per_device": 30e9, "limit_bytes": 31e9, "devices": 8, "dtype": "bfloat16"}
    monkeypatch.setattr(compile, "require_compiler", lambda _: None)
    monkeypatch.setattr(compile, "_cache_path", lambda _: tmp_path / "answer.json")
    monkeypatch.setattr(
        compile, "_run_compiler", lambda *_: step | {"global_batch_size": 32, "max_target_length": 1024}
    )

    def fits(*keys):
        return compile.compile_step(planned_config(keys), find_slice("v6e-8"), print, again=True)["fits"]

    assert fits("model_name=llama3.1-8b") and fits("rl", "model_name=qwen3-0.6b")
    assert not fits("rl", "model_name=llama3.1-8b")


def test_an_abort_in_xla_is_reported_by_its_message_and_not_its_stack():
    printed = (
        "W0102 04:15:00.1 7 a.cc:1] slow\nF0102 04:15:01.2 7 b.cc:9] Check failed: rank == 2\n" + "  @ 0x7f f()\n" * 9
    )
    assert compile._cause(printed) == "Check failed: rank == 2"
    assert compile._cause("Traceback\n  File\n    f()\nValueError: no\n").endswith("ValueError: no")
