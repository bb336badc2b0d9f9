"""`launch slurm` under a real slurmctld with two slurmd nodes. Their GPUs are pretend, so the job runs on the CPU."""

import contextlib
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from daemons import eventually, output_of, slurm_cluster
from launching import LONG_JOB, events, listed, summary, use_own_records

from support import maxdeck

pytestmark = pytest.mark.slow
LAUNCH = ["launch", "slurm", *LONG_JOB, "--hardware=h100-2", "--gpus-per-node=1", "--yes"]


@pytest.fixture(autouse=True)
def cluster(tmp_path, monkeypatch):
    use_own_records(monkeypatch, tmp_path)
    with slurm_cluster(monkeypatch):
        yield


def preempt_and_wait_for_the_resume():
    """Returns the last step that was logged before the preemption, and the step at which the job came back."""
    output_of("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    eventually(lambda: len(events("start")) == 2 and events("start", "step")[-1]["type"] == "step")
    logged = events("start", "step")
    second_start = max(index for index, event in enumerate(logged) if event["type"] == "start")
    return logged[second_start - 1]["step"], logged[second_start]["step"]


@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_preempted_job_saves_within_its_notice_and_comes_back(partition):
    maxdeck(*LAUNCH, f"--partition={partition}")
    assert summary().facts.hosts == 2 and "already running" in maxdeck(*LAUNCH, code=2).err
    last, resumed = preempt_and_wait_for_the_resume()
    assert resumed == last + 1
    assert "== task 0" in maxdeck("launch", "logs", "mine").out
    maxdeck("launch", "stop", "mine")
    eventually(lambda: not output_of("squeue", "--noheader"))
    assert summary().checkpoint == summary().steps_done - 1 and summary().attempts == 2 and not listed()


def test_a_job_that_cannot_save_within_its_notice_comes_back_from_its_timed_checkpoint():
    maxdeck(*LAUNCH, "--spot", "checkpoint_interval_seconds=3")
    saved = eventually(lambda: summary().saves)[-1].step
    # Slurm sends SIGCONT before SIGTERM, so the job is frozen again until SIGKILL ends it.
    first_host = psutil.Process(summary().facts.process.pid)

    def keep_frozen():
        with contextlib.suppress(psutil.NoSuchProcess):
            while True:
                first_host.send_signal(signal.SIGSTOP)
                time.sleep(0.005)

    threading.Thread(target=keep_frozen, daemon=True).start()
    last, resumed = preempt_and_wait_for_the_resume()
    # No step is lost if the job froze right after a save.
    assert saved < resumed <= last + 1 and "stopped" not in [event["state"] for event in events("state")]


def test_a_job_that_cannot_start_shows_why():
    Path("data.jsonl").write_text("{not json\n")
    error = maxdeck(*LAUNCH, code=2).err
    assert "mine did not start" in error and "data.jsonl" in error.partition("The last lines of task")[2]


def test_a_job_on_part_of_a_node_gets_cores_and_memory_and_can_outlast_its_time_limit():
    maxdeck("launch", "slurm", *LONG_JOB, "--hardware=h100-1", "--time=60", "--requeue-at-limit", "--yes")
    number, cores, memory = output_of("squeue", "--noheader", "--format=%A %C %m").split()
    assert (cores, memory) == ("8", "48G")
    output_of("scancel", "--signal=TERM", number)  # As Slurm does five minutes before the limit.
    eventually(lambda: summary().attempts == 2)
    assert events("start")[-1]["step"] > 0
