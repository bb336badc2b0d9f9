"""Saves that fail and are made again, a full disk under the log, and checkpoints on the host's own disk."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maxdeck.engine.checkpoints.manager import writer
from maxdeck.engine.formats.native import read_record
from maxdeck.engine.runs import backlog, log
from maxdeck.engine.runs.events import read_events
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.train import checkpointing
from maxdeck.engine.train.checkpointing import SaveTimer
from support import TESTS, TINY, forget_the_end, maxdeck, metrics, refused, write_sentences

RUN = Path("runs/r")
JOB = ["train", *TINY, "dataset_path=data.jsonl", "run_name=r", "learning_rate_schedule_steps=20"]
LOCAL = [*JOB, "local_checkpoint_directory=near", "local_checkpoint_period=2"]
UNSAVED_END = "save_checkpoint_on_completion=false"
FULL = OSError(28, "No space left on device")


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    write_sentences()


def saved():
    return sorted(path.name for path in (RUN / "checkpoints").iterdir())


def cut_short(*arguments):
    error = maxdeck(*arguments, UNSAVED_END).err
    forget_the_end(RUN)
    return error


def fail_to_save(monkeypatch, *steps):
    """Once for each time that a step is named."""
    left, write = [f".{step}.partial" for step in steps], writer.write_file

    def write_or_fail(path, data):
        if path.parent.name in left:
            left.remove(path.parent.name)
            raise FULL
        write(path, data)

    monkeypatch.setattr(writer, "write_file", write_or_fail)
    monkeypatch.setattr(checkpointing, "FIRST_PAUSE_SECONDS", 0)


def test_a_failed_save_is_an_alert_and_is_made_again_midway_and_at_the_end(monkeypatch):
    fail_to_save(monkeypatch, 4, 5, 9, 9)
    error = maxdeck(*JOB, "steps=10", "checkpoint_period=4", "async_checkpointing=false").err
    assert saved() == ["6", "8", "9"] and "warning: Could not save step 4" in error and "No space left" in error
    alerts = [event["step"] for event in read_events(RUN / "events") if event.get("rule") == "unsaved"]
    assert "Asked to save" not in error
    assert alerts == [4, 9] and read_summary(RunFolder(RUN)).unsaved is None


def test_a_save_that_is_owed_is_made_even_where_none_is_wanted_at_the_end(monkeypatch):
    fail_to_save(monkeypatch, 4)
    maxdeck(*JOB, "steps=5", "checkpoint_period=4", UNSAVED_END)
    assert saved() == ["4"]


def test_events_wait_in_memory_while_the_disk_is_full(monkeypatch):
    events = log.EventLog(RunFolder(RUN))
    file, room = events._file, [10]

    class Filling:
        tell = file.tell

        def write(self, data):
            if not room:
                raise FULL
            return file.write(data[: room.pop()])

    events._file = Filling()
    for step in range(3):
        events.emit("step", step=step)
    assert not [*read_events(RUN / "events")]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(backlog, "BACKLOG_BYTES", 10)
        events.emit("step", step=3)
    events._file = file
    events.emit("step", step=4)
    events.close()
    assert [event["step"] for event in read_events(RUN / "events")] == [*range(5)]


def test_tensorboard_and_mlperf_lose_nothing_to_a_full_disk(monkeypatch):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    opened = backlog.BackloggedFile.__init__

    class Filling(io.FileIO):
        """Takes part of a record, and then nothing for some tries."""

        tries = 0

        def write(self, data):
            self.tries += 1
            if 3 < self.tries < 8:
                raise FULL
            return super().write(data[:9] if self.tries == 3 else data)

    def on_a_filling_disk(self, path, **options):
        opened(self, path, **options)
        self._file.close()
        self._file = Filling(path, "a")

    monkeypatch.setattr(backlog.BackloggedFile, "__init__", on_a_filling_disk)
    assert "switched off" not in maxdeck(*JOB, "steps=8", "enable_mlperf_logging=true").err
    board = accumulator.EventAccumulator(str(RUN / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("learning/loss")] == metrics("r")
    keys = [json.loads(line.split(" ", 1)[1])["key"] for line in (RUN / "logs/mlperf.log").read_text().splitlines()]
    assert keys[:4] == ["init_start", "seed", "max_steps", "global_batch_size"] and keys[-1] == "run_stop"


def test_a_run_resumes_from_its_newest_tier_and_leaves_nothing_on_the_host():
    maxdeck(*JOB, "steps=12", "run_name=whole")
    cut_short(*LOCAL, "steps=8", "checkpoint_period=3")
    assert saved() == ["3", "6"] and [path.name for path in Path("near").glob("*/host0/*")] == ["4"]
    assert "Resuming at step 7" in cut_short(*LOCAL, "steps=10")
    assert "Resuming at step 9" in maxdeck(*LOCAL, "steps=12").err
    assert metrics("r") == metrics("whole") and not [*Path("near").iterdir()]
    assert read_record(RUN / "checkpoints/11")["arrays"] == read_record(Path("runs/whole/checkpoints/11"))["arrays"]


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["deleted", "gone back", "damaged", "shortened"])
def test_a_local_checkpoint_that_does_not_stand_is_passed_over(fate):
    maxdeck(*JOB, "steps=2")
    cut_short(*LOCAL, "steps=6")
    (local,) = Path("near").glob("*/host0/4")
    if fate == "deleted":
        shutil.rmtree(RUN)
        maxdeck(*JOB, "steps=2")
        cut_short(*LOCAL, "steps=6", "local_checkpoint_directory=other")
    elif fate == "gone back":
        cut_short(*JOB, "steps=7")
    elif fate == "damaged":
        (local / "config.yml").write_text("")
    assert "Resuming at step 2" in maxdeck(*LOCAL, f"steps={5 if fate == 'shortened' else 8}").err
    assert saved() == ["1", "4" if fate == "shortened" else "7"]


@pytest.mark.slow
def test_a_local_disk_that_is_full_stops_nothing(monkeypatch):
    fail_to_save(monkeypatch, 2, 4)
    assert cut_short(*LOCAL, "steps=8", "checkpoint_retry_seconds=0").count("Could not save") == 1
    assert [path.name for path in Path("near").glob("*/host0/*")] == ["6"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["local_checkpoint_period=0"], "go together"),
        (["enable_checkpointing=false"], "need enable_checkpointing"),
        (["local_checkpoint_directory=data.jsonl/x"], "Cannot write in"),
        (["local_checkpoint_directory=gs://b/x"], "local folder"),
    ],
)
def test_bad_local_settings(keys, message):
    assert message in refused(*LOCAL, *keys)


def test_two_processes_killed_in_a_step_a_restore_and_a_save_end_as_if_left_alone():
    command = [sys.executable, "-P", TESTS.parent / "benchmarks/faults.py", "kills", "here", "--kills", "3"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=900)
    assert done.returncode == 0 and "are the same" in done.stdout, done.stdout + done.stderr


def test_a_timed_save_is_due_after_the_interval_unless_it_would_cost_over_two_percent():
    now = [0.0]
    timer = SaveTimer(600, lambda: now[0])
    for cost, wait in [(30, 600), (1, 600), (30, 1500)]:
        with timer.measuring():
            now[0] += cost
        now[0] += wait - 1
        assert not timer.is_due
        now[0] += 2
        assert timer.is_due
    assert not SaveTimer(0, lambda: now[0]).is_due


def test_only_the_newest_two_timed_saves_are_kept_unless_an_adapter_needs_one(monkeypatch):
    monkeypatch.setattr(SaveTimer, "is_due", True)
    job = [*JOB, "checkpoint_period=3", "async_checkpointing=false"]
    cut_short(*job, "steps=7")
    assert saved() == ["3", "4", "5", "6"]
    adapter = ["load_parameters_path=runs/r/checkpoints/5", "enable_lora=true", "eval_interval=-1"]
    maxdeck(*JOB, *adapter, "run_name=adapter", "steps=1")
    assert "Resuming at step 7" in maxdeck(*job, "steps=12").err
    assert saved() == ["10", "11", "3", "5", "6", "8", "9"]


def test_a_folder_that_is_moved_during_the_last_save_still_gets_it(monkeypatch):
    write = writer.write_file

    def move_and_write(path, data):
        if not Path("runs/moved").exists():
            RUN.rename("runs/moved")
        write(path, data)

    monkeypatch.setattr(writer, "write_file", move_and_write)
    monkeypatch.setattr(checkpointing, "FIRST_PAUSE_SECONDS", 0)
    assert "runs/moved has done 2" in maxdeck(*JOB, "steps=2").out
    assert [path.name for path in Path("runs/moved/checkpoints").iterdir()] == ["1"] and not RUN.exists()


@pytest.mark.parametrize(("room", "expected"), [(1, ["3"]), (2, ["2", "3"])])
def test_timed_saves_leave_room_for_the_last_checkpoint(monkeypatch, room, expected):
    def disk_usage(_):
        used = 10**6 * len([*RUN.glob("checkpoints/[0-9]*")])
        return shutil._ntuple_diskusage(room * 10**6, used, room * 10**6 - used)

    monkeypatch.setattr(SaveTimer, "is_due", True)
    monkeypatch.setattr("maxdeck.engine.train.checkpointing._checkpoint_bytes", lambda _: 10**6)
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    error = maxdeck(*JOB, "steps=4", "async_checkpointing=false").err
    assert saved() == expected and ("timed checkpoint was skipped" in error) == (room == 1)
