"""Each job kind's headline metrics, from its start event to the lists and lines that show them."""

import json
import time
from pathlib import Path

import pytest

from maxdeck.engine.config.job_kind import find_job_kinds
from maxdeck.engine.runs import events
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from support import TESTS, TINY, maxdeck

pytestmark = pytest.mark.short
RL_STEP = {"loss": -6e-8, "reward": 0.375, "completion_tokens": 12.5, "kl": 0.002}
RL_NAMES = ("reward", "completion_tokens", "kl")


def logged(start, step, evaluation=None):
    run = RunFolder(Path("runs/r"))
    rows = [{"type": "start", "step": 0, "steps": 1, **start}, {"type": "step", "step": 0, **step}]
    if evaluation:
        rows.append({"type": "eval", "step": 1, **evaluation})
    (run.events / "host0").mkdir(parents=True)
    lines = (events.encode(row | {"time": time.time()}) for row in rows)
    (run.events / "host0/0000-0000.jsonl").write_bytes(b"".join(lines))
    return read_summary(run)


def test_a_job_records_its_kind_and_headline_metrics():
    maxdeck("train", *TINY, "dataset_type=synthetic", "steps=1", "run_name=r", "enable_checkpointing=false")
    facts = json.loads(Path("runs/r/summary.json").read_text())["facts"]
    assert (facts["kind"], facts["headline_metrics"]) == ("pretrain", ["loss"])
    named = {kind.name: kind.headline_metrics for kind in find_job_kinds()}
    assert named["rl"] == RL_NAMES and named["dpo"][:2] == ("margin", "accuracy") and all(named.values())


@pytest.mark.parametrize(
    ("start", "step", "expected"),
    [
        ({}, RL_STEP, RL_NAMES),
        ({}, {"loss": 0.6, "margin": 0.2, "accuracy": 1.0}, ("margin", "accuracy", "loss")),
        ({"headline_metrics": RL_NAMES}, {"loss": 0.0, "reward": 1.0}, ("reward",)),
        ({"headline_metrics": RL_NAMES}, {}, RL_NAMES),
        ({"headline_metrics": ["loss"]}, {"loss": 2.0, "reward": 1.0}, ("loss",)),
    ],
)
def test_the_headlines_are_the_named_metrics_that_were_logged_or_else_inferred(start, step, expected):
    summary = logged(start, step)
    assert summary.headline_metrics == expected and summary.headline == (expected[0], step.get(expected[0]))


def test_a_stored_run_that_names_none_leads_with_its_loss():
    stored = TESTS / "stored_runs/format-1"
    summary = read_summary(RunFolder(stored / "runs/stored"))
    assert summary.facts.kind == ""
    assert summary.headline == ("loss", json.loads((stored / "losses.json").read_text())[3])


@pytest.mark.parametrize("start", [{"kind": "rl", "headline_metrics": RL_NAMES}, {}])
def test_an_rl_run_shows_its_reward_and_never_minus_the_reward(start):
    summary = logged(start, RL_STEP, {"loss": -0.75, "reward": 0.75, "accuracy": 0.5})
    assert summary.log[-1].text == "Evaluation reward after 1 steps: 0.7500, accuracy 50.0%"
    listed = maxdeck("runs", "list").out
    table = maxdeck("runs", "metrics", "r").out
    evaluations = maxdeck("runs", "metrics", "r", "--evals").out
    assert "reward  0.375  0.75" in listed and "-0.75" not in listed + table + evaluations
    assert table.split()[:4] == ["step", *RL_NAMES] and "eval_reward" in table
    assert evaluations.split() == ["step", "reward", "accuracy", "1", "0.75", "0.5"]
    ((row,),) = maxdeck("runs", "list", "--json").rows()
    assert row["headline_metrics"] == {name: RL_STEP[name] for name in RL_NAMES} and row["eval_loss"] == -0.75
