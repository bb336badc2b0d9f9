"""The summary, its thinning, the health rules and the device samples, on logs written as a job writes them."""

import contextlib
import json
import math
import os
import random
import shutil
import sys
import time
import types
from pathlib import Path

import pytest

from maxdeck.engine.runs import events, health, resource_usage
from maxdeck.engine.runs import log as event_log
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.series import MAX_SPANS
from maxdeck.engine.runs.step_range import read_step_range
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.buckets import any_path
from s3_server import s3_server
from support import TESTS, maxdeck, refused

RUN, GIB = RunFolder(Path("runs/r")), 2**30
CHIP = {"memory_used": 20 * GIB, "memory_total": 32 * GIB, "utilization": 0.99}
HOST = {"memory_used": GIB, "memory_total": 8 * GIB, "disk_free": 90 * GIB, "step_seconds": 1.0, "chips": [CHIP] * 4}


@contextlib.contextmanager
def attempt(first=0, **facts):
    with contextlib.closing(event_log.EventLog(RUN)) as log:
        log.emit("start", format=1, step=first, steps=10_000, **({"process": this_process()} | facts))
        log.emit("state", state="training")
        yield log


def log_steps(log, steps, **changes):
    chance = random.Random(0)
    for step in steps:
        usual = {"loss": 3 + 5 / (step + 1) + chance.gauss(0, 0.05), "grad_norm": chance.uniform(0.4, 0.6)}
        log.emit("step", step=step, **(usual | {"step_seconds": 1.0, "data_seconds": 0.0} | changes))


def write_events(*logged, name="0000-0000.jsonl"):
    (RUN.events / "host0").mkdir(parents=True, exist_ok=True)
    with (RUN.events / "host0" / name).open("ab") as file:
        file.writelines(map(events.encode, logged))


def rules():
    return [alert.rule for alert in Watch(RUN).catch_up().alerts]


def test_thinning_keeps_spikes_and_a_resume_cuts_it_exactly(monkeypatch):
    monkeypatch.setattr(event_log, "SEGMENT_BYTES", 50_000)
    with attempt() as log:
        log_steps(log, range(3002))
        log_steps(log, [3002], loss=40.0)
        log.emit("state", state="saving")
        log_steps(log, [3003], loss=99.0)  # Lost with the kill, though it is in the same thinned span.
        log_steps(log, range(3004, 9000))
    live = Watch(RUN).catch_up()
    with attempt(3003) as log:
        log_steps(log, range(3003, 4000), loss=1.0)
    standing = [row["loss"] for row in events.history(RUN.events)[0]]
    stored = Watch(RUN).catch_up()
    RUN.summary.unlink()
    for watch in (stored, live.catch_up(), Watch(RUN).catch_up()):
        spans = watch.summary.series["loss"].spans
        assert len(spans) <= MAX_SPANS and sum(span.finite for span in spans) == len(standing) == 4000
        for span in spans:
            values = standing[span.first : span.last + 1]
            assert (span.low, span.high, span.total) == (min(values), max(values), pytest.approx(sum(values)))
        assert max(span.high for span in spans) == 40 and watch.summary.marks["restart"] == [3003]
    for first, last in ((2900, 3200), (5000, 5100)):
        detail = read_step_range(RUN, stored.summary, frozenset(["loss"]), first, last)
        assert [span.mean for span in detail.series["loss"].spans] == standing[first : last + 1]


def test_the_stored_summary_spares_reading_the_log():
    with attempt() as log:
        log_steps(log, range(20), loss=math.nan)
    watch = Watch(RUN)
    news = watch.fetch()
    assert news.events == [] and news.summary.steps_done == 20 and math.isnan(news.summary.latest("loss"))
    json.loads(RUN.summary.read_text(), parse_constant=pytest.fail)
    for damage in ('{"format": 1, "series": 3}', "{", ""):
        RUN.summary.write_text(damage)
        assert Watch(RUN).catch_up().summary.steps_done == 20


def test_a_line_counts_once_it_is_whole_and_a_huge_one_is_skipped():
    write_events({"type": "start", "step": 0, "time": time.time()})
    watch, line = Watch(RUN), events.encode({"type": "step", "step": 0, "loss": 2.0, "time": time.time()})
    with (RUN.events / "host0/0000-0000.jsonl").open("ab", buffering=0) as file:
        file.write(b"x" * 3 * 2**20 + b"\n" + line[:20])
        assert watch.catch_up().summary.steps_done == 0
        file.write(line[20:])
        assert watch.catch_up().summary.latest("loss") == 2


def test_no_value_in_any_field_breaks_a_reader():
    with attempt(hosts=1) as log:
        log_steps(log, range(2))
        log.emit("devices", **HOST)
        log.emit("eval", step=2, loss=2.0)
        log.emit("checkpoint", step=1, seconds=1.0, bytes=5)
        log.emit("table", name="t", step=1, columns=["a"], rows=[[1.0]])
        log.emit("sample", step=1, prompt="a", text="b")
        log.emit("compiled", name="f", seconds=1.0)
        log.emit("alert", rule="r", level="error", text="t", advice="a")
    whole = list(events.read_events(RUN.events))
    junk = [None, "\x1b[2J\ud800", -1, 10**400, 1e308, "nan", [], {"a": [1]}, True]
    for event in whole:
        shutil.rmtree(RUN.path)
        write_events(*whole, *(event | {field: value} for field in event.keys() - {"format"} for value in junk))
        assert "\x1b" not in maxdeck("monitor", "r", "--once").out + maxdeck("runs", "list").out
        summary = Watch(RUN).catch_up().summary
        assert type(summary).model_validate_json(summary.model_dump_json()).steps_done == summary.steps_done


def test_a_newer_log_is_refused():
    write_events({"type": "start", "format": 2, "step": 0, "time": 1})
    assert "Upgrade maxdeck" in refused("monitor", "r", "--once")


def test_a_run_that_takes_a_deleted_one_s_place_is_read_afresh():
    with attempt() as log:
        log_steps(log, range(5))
    watch = Watch(RUN).catch_up()
    shutil.rmtree(RUN.path)
    assert (watch.catch_up().state, watch.summary.steps_done) == ("gone", 5)
    with attempt() as log:
        log_steps(log, range(9), loss=1.0)
    assert [span.mean for span in watch.catch_up().summary.series["loss"].spans] == [1.0] * 9


def test_a_swap_between_two_looks_is_noticed_and_an_empty_log_is_not_live():
    with attempt() as log:
        log_steps(log, range(5))
    watch = Watch(RUN).catch_up()
    shutil.rmtree(RUN.events)
    with attempt() as log:
        log_steps(log, range(50), loss=1.0)
    assert [span.mean for span in watch.catch_up().summary.series["loss"].spans] == [1.0] * 50
    (RUN.events / "host0/0000-0000.jsonl").write_bytes(b"")
    assert "empty" in refused("runs", "stop", "r") and "0/?" in maxdeck("runs", "list").out
    shutil.rmtree(RUN.events / "host0")
    assert Watch(RUN).catch_up().state == "empty"


def test_every_second_is_accounted_for_across_a_restart():
    def at(time, kind, **fields):
        return {"type": kind, "time": time, **fields}

    def started(time):
        return {"host": "elsewhere", "pid": 1, "started": time}

    write_events(
        *(at(110, "start", step=0, process=started(100)), at(110, "state", state="compiling")),
        *(at(130, "state", state="training"), at(140, "step", step=0), at(155, "step", step=1, data_seconds=5.0)),
        *(at(155, "state", state="saving"), at(158, "state", state="training"), at(168, "step", step=2)),
    )
    write_events(
        *(at(207, "start", step=2, process=started(200)), at(207, "state", state="training")),
        *(at(217, "step", step=2), at(217, "state", state="evaluating"), at(221, "state", state="done")),
        name="0001-0000.jsonl",
    )
    ledger = Watch(RUN).catch_up().summary.ledger
    expected = {"starting": 17, "compiling": 20, "steps": 30, "data": 5, "saving": 3, "redone": 10, "down": 32}
    assert ledger.seconds == expected | {"evaluating": 4} and ledger.goodput == 30 / 121


def log_rollouts(log, **changes):
    usual = {"entropy": 2.0, "completion_tokens": 100, "reward": 0.3, "equal_rewards": 0.4}
    log_steps(log, range(100, 116), **usual)
    log_steps(log, range(116, 132), **usual | {"entropy": 0.5, "completion_tokens": 300, "reward": 0.6})
    assert rules() == []
    log_steps(log, range(132, 148), **usual | changes)


PROVOCATIONS = {
    "skipped step": lambda log: log.emit("step", step=100, loss=math.nan, skipped=1.0),
    "nan": lambda log: log_steps(log, [100], grad_norm=math.inf),
    "loss spike": lambda log: log_steps(log, [100], loss=4.5),
    "gradient blow-up": lambda log: log_steps(log, [100], grad_norm=7.0),
    "entropy collapse": lambda log: log_rollouts(log, entropy=0.1),
    "growing length": lambda log: log_rollouts(log, completion_tokens=250),
    "equal rewards": lambda log: log_rollouts(log, equal_rewards=0.95),
    "starved of data": lambda log: log_steps(log, range(100, 130), data_seconds=0.4),
    "recompiling": lambda log: [(log_steps(log, [n]), log.emit("compiled", name="f", seconds=1)) for n in (100, 101)],
    "memory": lambda log: log.emit("devices", **HOST | {"chips": [CHIP, CHIP | {"memory_used": 31.9 * GIB}]}),
    "host memory": lambda log: log.emit("devices", **HOST | {"memory_used": 7.9 * GIB}),
    "disk": lambda log: log.emit("checkpoint", step=99, bytes=50 * GIB),
}


@pytest.mark.parametrize("name", PROVOCATIONS)
def test_a_rule_is_quiet_until_provoked_and_then_tells_the_job_too(name):
    with attempt() as log:
        log_steps(log, range(100))
        log.emit("devices", **HOST)
        for _ in range(5):  # As a first save does, for its arrays' shapes.
            log.emit("compiled", name="f", seconds=0.1)
        assert rules() == []
        PROVOCATIONS[name](log)
        assert rules() == [name.removeprefix("host ")]
    (alert,) = (event for event in events.read_events(RUN.events) if event["type"] == "alert")
    assert alert["advice"][:30] in " ".join(maxdeck("monitor", "r", "--once").out.split())


@pytest.mark.parametrize("fault", [{"step_seconds": 1.3}, {"data_seconds": 0.2}])
def test_the_slow_host_is_named(fault):
    def sample(host, **changes):
        with contextlib.closing(event_log.EventLog(RUN, host=host)) as other:
            other.emit("devices", **HOST | changes)

    with attempt(hosts=12) as log:
        log.emit("devices", **HOST)
        for host in range(1, 12):
            sample(host, step_seconds=1 + host / 200)
        assert rules() == []
        sample(10, **fault)
        assert [alert.text for alert in Watch(RUN).catch_up().alerts] == ["Slower than the rest: host10."]


@pytest.mark.parametrize(
    ("is_local", "heartbeat_age", "step_age", "state", "rule"),
    [
        (False, 5, 5, "training", None),
        (False, 40, 40, "stalled", "stale heartbeat"),
        (False, 70, 70, "crashed", "stale heartbeat"),
        (True, 500, 500, "stalled", "stale heartbeat"),  # Suspended: it is there, and silent.
        (True, 5, 70, "stalled", "stalled"),
    ],
)
def test_silence(is_local, heartbeat_age, step_age, state, rule):
    process, then = this_process() | ({} if is_local else {"namespace": "another host"}), time.time() - step_age
    write_events(
        {"type": "start", "step": 0, "process": process, "time": then},
        {"type": "state", "state": "training", "time": then},
        {"type": "step", "step": 0, "step_seconds": 1.0, "time": then},
        {"type": "heartbeat", "time": time.time() - heartbeat_age},
    )
    assert Watch(RUN).catch_up().state == state and rules() == [rule] * bool(rule)


def test_every_rule_is_provoked_above_and_documented():
    others = {"slow host", "stale heartbeat", "stalled", "unsaved"}  # test_saving.py provokes the last.
    known = health.RULES | health.ROLLOUT_RULES
    assert set(known) == {*PROVOCATIONS, *others} - {"host memory"}
    manual = (TESTS.parent / "docs/monitor.md").read_text()
    assert [rule for rule in known if f"| {rule} |" not in manual] == []


def test_a_tpu_s_metrics_are_read_and_what_is_missing_stays_absent(tmp_path, monkeypatch):
    (tmp_path / "libtpu").mkdir()
    (tmp_path / "libtpu/__init__.py").touch()
    (tmp_path / "libtpu/sdk.py").write_text(
        "from types import SimpleNamespace as Thing\n"
        "METRICS = {'duty_cycle_pct': ['50.00', 'n/a'], 'hbm_capacity_total': ['8', '8']}\n"
        "tpumonitoring = Thing(list_supported_metrics=METRICS.keys, get_metric=lambda n: Thing(data=METRICS[n].copy))\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("libtpu", "libtpu.sdk"):
        monkeypatch.setitem(sys.modules, name, None)  # So that the stand-in is forgotten afterwards.
        del sys.modules[name]
    devices = [
        types.SimpleNamespace(platform="tpu", memory_stats=lambda n=n: {"peak_bytes_in_use": 3} if n else None)
        for n in range(4)
    ]
    chips = resource_usage.chip_usage(
        [resource_usage.platform_probe("tpu"), resource_usage.allocator_probe(devices)], 4
    )
    busy, used = {"memory_total": 8, "utilization": 0.5}, {"memory_used": 3}
    assert chips == [busy, busy | used, {"memory_total": 8} | used, {"memory_total": 8} | used]
    (tmp_path / "libtpu/sdk.py").write_text("import os\nos._exit(139)\n")
    assert resource_usage.platform_probe("tpu") is None and resource_usage.platform_probe("cpu") is None


@pytest.mark.parametrize(("platform", "reserved", "used"), [("tpu", 20, 23), ("tpu", 30, 32), ("gpu", 20, 3)])
def test_a_tpu_s_memory_includes_what_its_programs_reserve(platform, reserved, used):
    stats = {"peak_bytes_in_use": 3, "peak_bytes_reserved": reserved, "bytes_limit": 32}
    device = types.SimpleNamespace(platform=platform, memory_stats=stats.copy)
    assert resource_usage.allocator_probe([device])() == [{"memory_used": used, "memory_total": 32}]


def test_nvml_follows_cuda_visible_devices(monkeypatch):
    nvml = types.SimpleNamespace(NVMLError=LookupError, nvmlInit=lambda: None, nvmlDeviceGetHandleByIndex=int)
    nvml.nvmlDeviceGetUtilizationRates = lambda handle: types.SimpleNamespace(gpu=10 * handle)
    nvml.nvmlDeviceGetMemoryInfo = {}.__getitem__
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert resource_usage.chip_usage([resource_usage.platform_probe("gpu")], 2) == [
        {"utilization": 0.5},
        {"utilization": 0.2},
    ]


@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
@pytest.mark.slow
def test_a_run_in_a_bucket_is_followed_as_it_grows(tmp_path):
    pytest.importorskip("s3fs")
    from maxdeck.engine.runs.folder import find_run, read_checkpoints, read_settings

    with s3_server(tmp_path) as files, attempt(hosts=2) as log:
        log_steps(log, range(5))
        with contextlib.closing(event_log.EventLog(RUN, host=1)) as other:
            other.emit("devices", **HOST)
        RUN.config.write_text("steps: 7\n")
        (RUN.checkpoints / "4").mkdir(parents=True)
        (RUN.checkpoints / "4/maxdeck.json").write_text("{}")
        files.put(str(RUN.path), "bucket/runs/r", recursive=True)
        watch = Watch(find_run("r", "s3://bucket/runs")).catch_up()
        assert (watch.state, watch.summary.steps_done, list(watch.hosts)) == ("training", 5, [1])
        assert (read_settings(watch.run), read_checkpoints(watch.run)) == ({"steps": "7"}, ("4",))
        log_steps(log, range(5, 8))
        files.put(str(RUN.events / "host0/0000-0000.jsonl"), "bucket/runs/r/events/host0/0000-0000.jsonl")
        assert watch.catch_up().summary.steps_done == 8
        assert maxdeck("runs", "list", "s3://bucket/runs", "--json").rows()[0][0]["path"] == "s3://bucket/runs/r"
        assert len(maxdeck("runs", "metrics", "s3://bucket/runs/r/", "--json").rows()) == 8
        maxdeck("runs", "save", "s3://bucket/runs/r")
        assert files.exists("bucket/runs/r/control/save")
        assert "No run at" in refused("monitor", "s3://absent/r", "--once")
        files.rm("bucket/runs", recursive=True)
        assert watch.catch_up().state == "gone"


def test_checkpoints_in_a_bucket_need_no_space_on_the_disk():
    with attempt() as log:
        log_steps(log, range(10))
        log.emit("devices", **HOST)
        PROVOCATIONS["disk"](log)
        assert rules() == ["disk"]
        watch = Watch(log.run)
        watch.public_run = RunFolder(any_path("s3://bucket/r", is_lazy=True))
        assert not watch.catch_up().alerts
