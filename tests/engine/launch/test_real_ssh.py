"""`launch ssh` through two real sshd servers."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from daemons import eventually, ssh_hosts
from launching import LONG_JOB, TOKEN, events, listed, summary, use_own_records

from gcs_server import gcs_server
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage.buckets import any_path
from processes import free_port
from support import maxdeck

pytestmark = pytest.mark.slow
PASSED_ON = ("JAX_PLATFORMS", "XLA_FLAGS", "PYTHONPATH", "PYTHONPYCACHEPREFIX", "TPU_SKIP_MDS_QUERY", "NO_GCE_CHECK")


@pytest.fixture
def launch(tmp_path, monkeypatch):
    use_own_records(monkeypatch, tmp_path)
    program = Path(sys.executable).with_name("maxdeck")
    (tmp_path / "hosts").mkdir()
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    with ssh_hosts(tmp_path / "hosts", ["one", "two"], variables) as config:
        where = ["--hosts=one,two", "--hardware=cpu", f"--option=-F{config}", f"--coordinator=127.0.0.1:{free_port()}"]
        job = [*LONG_JOB, f"base_output_directory={tmp_path}/runs", *where, f"--program={program}", "--yes"]
        yield lambda *more, code=0: maxdeck("launch", "ssh", *job, *more, code=code)
        for name in listed():
            maxdeck("launch", "stop", name, "--force")


def worker(index):
    return psutil.Process(int(next(Path("hosts").glob(f"*/.maxdeck/jobs/mine/worker-{index}/pid")).read_text()))


def test_a_job_starts_stops_and_resumes_and_its_token_is_stored_nowhere(launch):
    started = launch(f"hf_access_token={TOKEN}")
    assert "Started mine" in started.out and summary().facts.hosts == 2 and listed()["mine"]["state"] == "running"
    assert worker(1).environ()["HF_TOKEN"] == TOKEN and Path(worker(1).cwd(), "data.jsonl").is_file()
    assert not any(TOKEN in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
    assert "already running" in launch(code=2).err
    logs = maxdeck("launch", "logs", "mine").out
    assert "== worker 0 (one)" in logs and "== worker 1 (two)" in logs and "  loss " in logs

    first = worker(0)
    maxdeck("launch", "stop", "mine")
    stopped = summary()
    assert not first.is_running() and not listed()
    assert stopped.state == "stopped" and stopped.checkpoint == stopped.steps_done - 1
    launch()
    assert events("start")[-1]["step"] == stopped.steps_done
    stored = [path for path in Path().rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    assert not stored and TOKEN not in started.out + started.err


def test_a_host_that_is_killed_loses_only_the_interval_and_a_frozen_process_does_not_block_the_next_launch(launch):
    launch("checkpoint_interval_seconds=3")
    saved = eventually(lambda: summary().saves)[-1].step
    frozen = worker(0)
    frozen.send_signal(signal.SIGSTOP)  # It keeps the run's lock and the coordinator's port, as it would the chips.
    worker(1).kill()
    eventually(lambda: listed()["mine"]["detail"] == "worker 1 (two) exited with 137")
    launch()
    assert not frozen.is_running() and events("start")[-1]["step"] > saved


def test_a_job_that_cannot_start_shows_the_worker_at_fault_and_leaves_nothing_running(launch):
    Path("hosts/two/.profile").write_text("export JAX_PLATFORMS=cuda\n")
    error = launch(code=2).err
    assert "The last lines of worker 1 (two):" in error and "JAX cannot open this host's GPU" in error
    assert listed()["mine"]["state"] == "failed" and "exit code 2" in maxdeck("launch", "logs", "mine").out
    with pytest.raises(psutil.NoSuchProcess):
        eventually(lambda: not worker(0), 10)


def test_a_run_in_a_bucket_is_checked_first_and_saves_before_its_job_is_ended(launch):
    before = {*os.environ.items()}
    with gcs_server():
        assert "does not exist" in launch("base_output_directory=gs://typo/runs", code=2).err
        assert not [*Path("hosts").glob("*/.maxdeck")]
        launch(
            "base_output_directory=gs://bucket/runs", *(f"--env={name}" for name, _ in {*os.environ.items()} - before)
        )
        maxdeck("launch", "stop", "mine")
        stopped = read_summary(RunFolder(any_path("gs://bucket/runs/mine")))
    assert stopped.state == "stopped" and stopped.checkpoint == stopped.steps_done - 1
    assert "SIGTERM" not in stopped.reason  # SkyPilot's cancel would not wait for a save.
