"""RL on several hosts, and with a sampler that works ahead of the trainer."""

import json
from pathlib import Path

import numpy as np
import psutil
import pytest
from references import save_chat_model

from processes import started
from support import in_a_process, maxdeck, metrics, refused, wait_until, write_jsonl

slow = pytest.mark.slow
TWO_HOSTS = ["launch", "local"]
JOB = ["rl", "load_parameters_path=model", "dataset_path=prompts.jsonl", "batch_size=3", "num_generations=4"]
JOB += ["max_target_length=96", "max_prefill_predict_length=32", "dtype=float32", "warmup_steps_fraction=0"]
JOB += ["opt_type=sgd", "learning_rate=0.02", "learning_rate_schedule_steps=100", "enable_data_shuffling=false"]
JOB += ["eval_interval=-1", "enable_tensorboard=false"]
PLAYED = [*JOB, "environment_path=echo.py"]
ECHO = """
import pathlib, time

class Echo:
    def reset(self, answer):
        while answer == 109 and pathlib.Path("hold").exists():
            pathlib.Path("held").touch()
            time.sleep(0.05)
        with open("resets.txt", "a") as file:
            print(answer, file=file)
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return action[:2], len(action), self.turns == 2
"""


@pytest.fixture(autouse=True)
def files():
    """The model ends its turn on any of a quarter of its tokens."""
    write_jsonl("prompts.jsonl", ({"prompt": f"Say {n}", "answer": 100 + n} for n in range(30)))
    save_chat_model("model")
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [*range(190, 258)]}))
    Path("echo.py").write_text(ECHO)
    Path("rewards.py").write_text("def f(completions):\n    return [*map(len, completions)]")


def stored(run):
    groups = maxdeck("runs", "rollouts", run, "--json").rows()
    return sorted((x["step"], x["answer"], [each["ids"] for each in x["completions"]]) for x in groups)


def assert_as_on_one_host(run, *keys):
    maxdeck(*keys, "run_name=alone")
    assert stored(run) == stored("alone")
    for name in ("reward", "grad_norm", "entropy"):
        np.testing.assert_allclose(metrics(run, name), metrics("alone", name), rtol=1e-5)


@slow
def test_two_hosts_give_one_hosts_run_and_resume_exactly_after_a_kill():
    keys = [*PLAYED, "steps=5", "checkpoint_period=1", "async_checkpointing=false", "eval_interval=4", "eval_steps=1"]
    keys += [f"eval_dataset_path={write_jsonl('new.jsonl', [{'prompt': 'Hi', 'answer': 1}])}"]
    on_hosts = [*TWO_HOSTS, *keys, "simulate_devices=4"]
    in_a_process(*on_hosts, "run_name=whole")
    assert Path("resets.txt").read_text().split().count("104") == 4  # Only one host plays an episode.
    assert_as_on_one_host("whole", *keys)

    Path("hold").touch()
    with started(*on_hosts, "run_name=killed") as launcher:
        wait_until(Path("held").exists, launcher)
        workers = psutil.Process(launcher.pid).children(recursive=True)
    psutil.wait_procs(workers, 60)
    Path("hold").unlink()
    assert "Restoring" in in_a_process(*on_hosts, "run_name=killed").err
    assert stored("killed") == stored("whole") and metrics("killed", "grad_norm") == metrics("whole", "grad_norm")


@slow
@pytest.mark.parametrize("keys", [["rollout_tensor_parallelism=2"], ["loss_algo=dapo", "num_iterations=2"]])
def test_two_hosts_of_one_device_with_one_sampler_or_two(keys):
    job = [*JOB, "reward_functions_path=rewards.py", "steps=4"]
    in_a_process(*TWO_HOSTS, *job, *keys, "run_name=a")
    assert_as_on_one_host("a", *job, *(key for key in keys if "parallelism" not in key))


@slow
def test_a_reward_that_fails_on_one_host_stops_both_with_its_cause():
    Path("rewards.py").write_text(
        "def f(completions, answer):\n    return [1] * (1 if answer[0] == 104 else len(answer))"
    )
    keys = [*TWO_HOSTS, *JOB, "reward_functions_path=rewards.py", "steps=4", "run_name=a"]
    error = in_a_process(*keys, code=2).err
    assert "line 5: the reward f failed" in error and "Traceback" not in error and Path("runs/a/checkpoints/0").exists()


def test_an_asynchronous_run_trains_on_each_prompt_once_across_a_resume():
    keys = [*PLAYED, "off_policy_steps=2", "run_name=a", "checkpoint_period=1"]
    maxdeck(*keys, "steps=4")
    assert metrics("a", "staleness") == [0, 1, 2, 2] and metrics("a", "sampler_gap")[2] > 1e-3
    maxdeck("runs", "fork", "a", "--step", "1", "run_name=b")
    for run in "ab":
        assert [(step, answer) for step, answer, _ in stored(run)][-6:] == [(n // 3, 100 + n) for n in range(6, 12)]
    assert "give at least one" in refused(*keys, "sampler_devices_fraction=0.5", "--dry-run")


@slow
@pytest.mark.parametrize("launcher", [[], TWO_HOSTS])
def test_a_sampler_with_its_own_devices_is_one_update_behind(launcher):
    keys = [*JOB, "reward_functions_path=rewards.py", "steps=3", "off_policy_steps=1", "learning_rate=0.1"]
    split = ["trainer_devices_fraction=0.5", "sampler_devices_fraction=0.5"]
    assert "2 x cpu" in in_a_process(*launcher, *keys, *split, "simulate_devices=4", "run_name=a").err
    assert metrics("a", "staleness") == [0, 1, 1]
    maxdeck(*keys, "off_policy_steps=0", "learning_rate=1e-30", "run_name=unchanged")
    assert stored("a")[:6] == stored("unchanged")[:6] and stored("a")[6:] != stored("unchanged")[6:]
