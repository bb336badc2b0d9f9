"""Runs whose logs are written here, value by value, so that a screen of them is the same on every machine."""

import math
import random
import time
import types
from pathlib import Path

import yaml

from maxdeck.engine.runs import events
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import Watch
from maxdeck.tui.dashboard_state import DashboardState
from maxdeck.tui.screens.dashboard import Dashboard
from maxdeck.tui.terminal import DisplayOptions
from screens import SMALL, showing

BEGAN, GIB = 1_750_000_000, 2**30
SPIKE_STEP = 503
HEADLINES = {"sft": ["loss"], "dpo": ["margin", "accuracy", "loss"], "rl": ["reward", "completion_tokens", "kl"]}


def freeze_the_clock(monkeypatch):
    clock = types.SimpleNamespace(time=lambda: BEGAN + 7200, strftime=time.strftime, localtime=time.gmtime)
    monkeypatch.setattr("maxdeck.tui.render.status.time", clock)
    monkeypatch.setattr("maxdeck.tui.render.figures.time", clock)


def _results(kind, progress, noise, floor):
    if kind == "rl":
        reward = 0.2 + 0.6 * progress + noise
        return {"loss": -6e-8, "reward": reward, "completion_tokens": 200 + 90 * progress**2, "kl": 0.02 * progress**3}
    loss = floor + 2 * math.exp(-6 * progress) + noise
    if kind == "dpo":
        return {"loss": loss / 5, "margin": 2 * progress + noise, "accuracy": min(0.5 + progress, 0.95) + noise}
    return {"loss": loss}


def write_run(name, kind="sft", steps=600, learning_rate=3e-4, floor=1.5, has_spike=False, **settings):
    """A finished run on four chips. Its spike is a loss of 12.9 for two steps."""
    run, chance = RunFolder(Path("runs", name)), random.Random(name)
    start = {"kind": kind, "headline_metrics": HEADLINES[kind], "generates_batches": kind == "rl", "steps": steps}
    start |= {"model": "qwen3-0.6b", "devices": 4, "device_kind": "TPU v6 lite"}
    rows = [(0, "start", {"step": 0, **start}), (9, "state", {"state": "compiling"})]
    rows.append((40, "state", {"state": "training"}))
    for step in range(steps):
        at, progress = 41 + step, step / steps
        values = _results(kind, progress, 0.1 * (chance.random() - 0.5), floor)
        if has_spike and step in (SPIKE_STEP, SPIKE_STEP + 1):
            values["loss"] = 12.9
        seconds = 0.95 + 0.1 * chance.random()
        values |= {"learning_rate": learning_rate * min(10 * progress, 1.1 - progress), "step_seconds": seconds}
        values |= {"grad_norm": 0.5 + 0.2 * chance.random(), "data_seconds": 0.002 * chance.random()}
        values |= {"tokens_per_second": 65536 / seconds, "tflops_per_device": 360 / seconds, "mfu": 0.39 / seconds}
        rows.append((at, "step", {"step": step, **values}))
        if step % 20 == 19:
            chip = {"memory_used": 20 * GIB, "memory_total": 32 * GIB, "utilization": 0.9 + 0.1 * chance.random()}
            host = {"hostname": "worker", "memory_used": 40 * GIB, "memory_total": 180 * GIB, "disk_free": 90 * GIB}
            host |= {"cpu": 0.2, "step_seconds": 1.0, "data_seconds": 0.001, "chips": [chip] * 4}
            rows.append((at, "devices", host))
        if (step + 1) % (steps // 3) == 0:
            results = _results(kind, progress, 0.04, floor)
            results = {"loss": -results["reward"], "reward": results["reward"]} if kind == "rl" else results
            rows.append((at, "eval", {"step": step + 1, **results}))
            rows.append((at, "checkpoint", {"step": step, "seconds": 3.0, "bytes": 7 * GIB}))
            (run.checkpoints / str(step)).mkdir(parents=True)
    rows.append((41 + steps, "state", {"state": "done", "reason": "steps"}))
    (run.events / "host0").mkdir(parents=True)
    lines = (events.encode({"type": kind, **fields, "time": BEGAN + at}) for at, kind, fields in rows)
    (run.events / "host0/0000-0000.jsonl").write_bytes(b"".join(lines))
    config = {"run_name": name, "steps": steps, "learning_rate": learning_rate, "adam_b1": 0.9, **settings}
    run.config.write_text(yaml.safe_dump(config, sort_keys=False))
    return run


def dashboard_of(*runs, size=SMALL, **options):
    state = DashboardState([Watch(run).catch_up() for run in runs], DisplayOptions(**options))
    return showing(lambda: Dashboard(state), size, **options)
