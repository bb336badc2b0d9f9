"""A small job to launch, and ways to see what became of it."""

import json
from pathlib import Path

from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from support import TINY, maxdeck, write_sentences

TOKEN = "hf_" + "x" * 30
LONG_JOB = [*TINY, "dataset_path=data.jsonl", "run_name=mine", "steps=1000000", "num_epoch=1000000"]
LONG_JOB += ["learning_rate=1e-3", "enable_tensorboard=false", "eval_interval=-1"]


def use_own_records(monkeypatch, folder):
    """Keeps this test's launches apart from those of the others, and writes the job's data."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    write_sentences()


def listed():
    return {row["name"]: row for row in maxdeck("launch", "list", "--json").rows()}


def summary():
    return read_summary(RunFolder(Path("runs/mine")))


def events(*kinds):
    lines = (line for path in sorted(Path("runs/mine/events/host0").iterdir()) for line in path.open())
    found = (json.loads(line) for line in lines if line.endswith("\n"))
    return [event for event in found if event["type"] in kinds]
