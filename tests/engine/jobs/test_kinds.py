"""A job kind is one file, and no other file asks which kind a job is."""

import ast
import json
import subprocess
import sys

import numpy as np
import pytest

from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.resolved import BatchedConfig, ResolvedConfig
from maxdeck.engine.plan.batch import with_batch
from support import HELPERS, TESTS, TINY, metrics, refused

# One process runs all the commands, as if the kind's file had been put in engine/jobs/kinds/.
WITH_THE_KIND = f"""
import contextlib, io, json, sys
from maxdeck.engine.jobs import kinds
kinds.__path__.append({str(HELPERS / "job_kinds")!r})
from maxdeck.cli.main import run
results = {{}}
for name, command in json.loads(sys.argv[1]).items():
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        results[name] = [run(command), " ".join(out.getvalue().split()), "jax" in sys.modules]
print(json.dumps(results))
"""


def test_a_new_kind_in_one_file_trains_resumes_and_dry_runs():
    plain = ["train", *TINY, "dataset_type=synthetic", "learning_rate_schedule_steps=30"]
    job = [*plain, "use_counting=true", "counting_stride=3", "counting_loss_scale=2"]
    commands = {
        "explain": ["config", "explain", "counting_stride"],
        "bad value": [*job, "counting_stride=64"],
        "two kinds": [*job, "use_sft=true"],
        "dry run": [*job, "--dry-run"],
        "other dry run": [*job, "counting_loss_scale=3", "--dry-run"],
        "unselected": [*plain, "counting_stride=3", "--dry-run"],
        "whole": [*job, "run_name=whole"],
        "first half": [*job, "run_name=halves", "steps=12"],
        "other order": [*job, "run_name=halves", "counting_stride=5"],
        "second half": [*job, "run_name=halves"],
        "other result": [*job, "run_name=halves", "counting_loss_scale=3"],
    }
    done = subprocess.run(
        [sys.executable, "-P", "-c", WITH_THE_KIND, json.dumps(commands)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    expected = {
        "explain": (0, "neighbouring numbers"),
        "bad value": (2, "multiple of 32"),
        "two kinds": (2, "use_counting does not go with use_sft"),
        "dry run": (0, "Everything checks out"),
        "unselected": (0, "have no effect on this job's loss: counting_stride"),
        "whole": (0, "has done 30 step"),
        "other order": (2, "counting_stride: 3 -> 5"),
        "second half": (0, "Restoring"),
        "other result": (2, "counting_loss_scale"),
    }
    for name, (code, text) in expected.items():
        assert results[name][0] == code and text in results[name][1], (name, results[name])
    assert not results["two kinds"][2], "A config error must not wait for JAX."
    assert len({results[name][1].split()[-1] for name in ("dry run", "other dry run")}) == 2  # The runs' names.

    losses = metrics("whole")
    assert metrics("halves") == losses and len(losses) == 30
    np.testing.assert_allclose(losses, 2 * np.array(metrics("whole", "unscaled")), rtol=1e-5)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ("", "pretrain"),
        ("use_sft=true", "sft"),
        ("use_dpo=true", "dpo"),
        ("use_rl=true max_prefill_predict_length=8 global_batch_size=8", "rl"),
        ("offline_data_dir=logits", "distill"),
        ("offline_data_dir=logits use_sft=true", "distill"),
        ("training_objective=block_diffusion block_diffusion_mask_id=263 use_sft=true", "block_diffusion"),
    ],
)
def test_the_keys_select_one_kind(keys, name):
    kind = load_job([*TINY, "dataset_path=data.jsonl", *keys.split()]).kind
    assert kind.name == name
    assert kind.reads_conversations == ("use_sft" in keys or "use_dpo" in keys)


@pytest.mark.parametrize("other", ["use_sft=true", "use_rl=true", "offline_data_dir=logits"])
def test_two_kinds_that_do_not_build_on_each_other_are_refused(other):
    message = refused("train", *TINY, "dataset_path=python-stdlib", "use_dpo=true", other)
    assert "does not go with" in message and "use_dpo" in message


def test_only_the_kinds_read_the_keys_that_select_them():
    switches = {"use_sft", "use_dpo", "use_rl", "teacher_overrides", "offline_data_dir"}
    files = [path for folder in ("cli", "tui", "engine") for path in (TESTS.parent / folder).rglob("*.py")]
    readers = {
        path.parent.name
        for path in files
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in switches
    }
    assert readers == {"kinds"}


def test_a_narrowed_config_has_the_same_settings_and_refuses_an_unresolved_key():
    config = load_job([*TINY, "dataset_type=synthetic"])
    batched = with_batch(config, "cpu", 2)
    assert isinstance(batched.updated(steps=3), BatchedConfig)
    assert batched.flat() == config.flat() | {"per_device_batch_size": 2, "context_parallel_strategy": "all_gather"}
    assert not batched.batch.has_microbatches
    with pytest.raises(AssertionError, match="steps"):
        ResolvedConfig.of(batched)
