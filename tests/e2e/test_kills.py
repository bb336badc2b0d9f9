"""Real processes, stopped by real signals."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest

from maxdeck.engine.checkpoints.native import Checkpoint, GroupReader
from support import PROGRAM, TINY, in_a_process, maxdeck, metrics, refused, wait_until, write_jsonl, write_sentences

RUN = Path("runs/r")


def command(*keys):
    return ["train", *TINY, f"dataset_path={write_sentences(count=40)}", "dropout_rate=0.1", "run_name=r", *keys]


@contextlib.contextmanager
def started(arguments):
    process = subprocess.Popen([*PROGRAM, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def steps_logged(attempt):
    path = RUN / f"events/host0/{attempt:04d}-0000.jsonl"
    return path.read_text().count('"type":"step"') if path.exists() else 0


def state():
    return maxdeck("runs", "list", "--json").rows()[0][0]["state"]


def freeze_in_a_save(process, delay):
    """Suspends the job while it writes a checkpoint. If a save ends within the delay, the next gets a shorter one."""
    while True:
        wait_until(lambda: list(RUN.glob("checkpoints/.*.partial/*")), process, pause=0.002)
        time.sleep(delay)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if list(RUN.glob("checkpoints/.*.partial")):
            return
        process.send_signal(signal.SIGCONT)
        delay /= 4


def kill_repeatedly(kills, steps):
    arguments, chance = command(f"steps={steps}", "checkpoint_period=7", "eval_interval=25"), random.Random(0)
    in_a_process(*arguments, "run_name=whole", "base_output_directory=other")
    torn_saves = 0
    for attempt in range(kills):
        with started(arguments) as process:
            enough = chance.randint(9, 22)
            wait_until(lambda: steps_logged(attempt) >= enough, process, pause=0.002)  # noqa: B023
            if attempt % 2:
                freeze_in_a_save(process, chance.random() * 0.02)
        torn_saves += bool(list(RUN.glob("checkpoints/.*.partial")))
        assert state() == "crashed"
    assert torn_saves
    assert "Resuming at step" in in_a_process(*arguments).err
    assert metrics("r") == metrics("other/whole") and metrics("r", "epoch")[-1] >= 2
    ours, theirs = (GroupReader(Checkpoint(run / f"checkpoints/{steps - 1}")) for run in (RUN, Path("other/whole")))
    assert ours.checksums == theirs.checksums and not list(RUN.glob("checkpoints/.*"))
    ours, theirs = (maxdeck("runs", "metrics", run, "--evals", "--json").rows() for run in ("r", "other/whole"))
    assert [(row["step"], row["loss"]) for row in ours] == [(row["step"], row["loss"]) for row in theirs]


@pytest.mark.slow
@pytest.mark.promise
def test_kill_9_in_steps_and_saves_changes_no_bit():
    kill_repeatedly(kills=2, steps=90)


@pytest.mark.slow
def test_many_kills():
    kill_repeatedly(kills=24, steps=700)


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        "sft enable_lora=true weight_quantization=nf4",
        "dpo",
        "dpo precompute_reference=true enable_lora=true",
        "kto enable_lora=true use_dora=true lora_dropout=0.1 gradient_accumulation_steps=2",
        "reward gradient_accumulation_steps=2",
        "distill --on-policy teacher_overrides.load_parameters_path=other max_prefill_predict_length=30",
        "distill use_sft=true teacher_overrides.load_parameters_path=other",
        "rl num_generations=2 num_iterations=3 grpo_beta=0.1 max_prefill_predict_length=30 reward_functions_path=n.py",
    ],
)
def test_post_training_survives_kill_9_on_a_mesh(job):
    from references import save_chat_model

    save_chat_model("model"), save_chat_model("other", seed=1)
    answers = {"completion": "Yes", "chosen": "Yes", "rejected": "No"}
    labels = [{"label": n % 2} if job.startswith("kto") else {} for n in range(99)]
    write_jsonl("rows.jsonl", ({"prompt": f"{n}?", **answers, **label} for n, label in enumerate(labels)))
    Path("n.py").write_text("def long(completions):\n    return [*map(len, map(str.encode, completions))]")
    arguments = [
        *job.split(),
        "load_parameters_path=model",
        "dataset_path=rows.jsonl",
        "max_target_length=36",
        "steps=40",
    ]
    arguments += ["global_batch_size=8", "simulate_devices=8", "checkpoint_period=4", "learning_rate=1e-3"]
    in_a_process(*arguments, "run_name=whole")
    with started([*arguments, "run_name=r"]) as process:
        wait_until((RUN / "checkpoints/4").exists, process, pause=0.002)
    assert "Resuming at step" in in_a_process(*arguments, "run_name=r").err
    assert metrics("r") == metrics("whole") and any(metrics("r", "grad_norm"))
    ours, theirs = (GroupReader(Checkpoint(Path("runs", run, "checkpoints/39"))) for run in ("r", "whole"))
    assert ours.checksums == theirs.checksums


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, pytest.param(signal.SIGHUP, marks=pytest.mark.slow)])
def test_a_signal_saves_and_then_exits(number):
    arguments = command("steps=1_000_000")
    with started(arguments) as process:
        wait_until(lambda: steps_logged(0) > 5, process, pause=0.002)
        assert f"in use by process {process.pid}" in refused(*arguments)
        assert state() in ("starting", "compiling", "training")
        process.send_signal(number)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 128 + number and "Traceback" not in output
    last = metrics("r", "step")[-1]
    assert f"checkpoint {last} is saved" in output and state() == "stopped"
    assert json.loads((RUN / f"checkpoints/{last}/maxdeck.json").read_text())["step"] == last


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_before_the_first_step_exits_cleanly(number):
    with started(command("steps=1_000_000")) as process:
        wait_until((RUN / ".lock").exists, process, pause=0.002)
        time.sleep(0.5)
        process.send_signal(number)
        output = process.communicate(timeout=120)[0]
    assert process.returncode == 128 + number and "Traceback" not in output


@pytest.mark.slow
def test_a_resume_takes_its_step_from_the_compilation_cache(tmp_path):
    arguments = command("learning_rate_schedule_steps=9", f"jax_cache_dir={tmp_path}/compiled")
    verbose = os.environ | {"JAX_LOG_COMPILES": "1"}
    logs = [in_a_process(*arguments, f"steps={steps}", env=verbose).err for steps in (2, 4)]
    assert ["cache hit for 'jit_train_step'" in log for log in logs] == [False, True]
