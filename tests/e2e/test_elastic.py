"""Runs that lose hosts and get them back."""

import contextlib
import json
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.show import differences, to_yaml
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.launch.process_groups import ElasticCluster
from maxdeck.engine.parallel.cluster import ProcessInfo
from maxdeck.engine.runs import membership
from maxdeck.engine.runs.events import read_events
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.membership import Membership, ProcessGroup
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.buckets import any_path
from processes import JOB, RUN, assert_as_on_one_host, free_port, place, started, worker
from s3_server import s3_server
from support import in_a_process, maxdeck, metrics, wait_until, write_sentences

ELASTIC = [*JOB, "elastic_enabled=true", "jax_distributed_heartbeat_timeout=8", "checkpoint_period=10"]


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    write_sentences(count=40)


def fleet_of(*keys, index=0, count=8, slice_size=2, platform="tpu"):
    return ElasticCluster(load_job([*ELASTIC, *keys]), ProcessInfo(index, count, slice_size=slice_size), platform)


def beat(times, *hosts, state="waiting", team=0):
    for _ in range(times):
        for host in hosts:
            host.beat(state, team)


def test_only_whole_slices_train_and_only_as_many_as_the_keys_allow():
    present = {0, 2, 3, 4, 5, 6, 7}
    assert fleet_of().best_of(present) == [2, 3, 4, 5, 6, 7]
    assert fleet_of("dcn_fsdp_parallelism=2").best_of(present) == [2, 3, 4, 5]
    assert fleet_of("elastic_min_slice_count=3").sizes == [3, 4]
    assert fleet_of("elastic_min_slice_count=-1").best_of(present) == []
    assert fleet_of("dcn_data_parallelism=4").sizes == [4]
    assert fleet_of("ici_tensor_parallelism=2", count=4, slice_size=1, platform="cpu").sizes == [2, 4]
    with pytest.raises(InputError, match="the job has 4 slice"):
        fleet_of("elastic_min_slice_count=5").best_of(present)


def test_those_that_are_left_are_numbered_anew_and_keep_the_job():
    fleet = fleet_of("global_batch_size=64", "gradient_accumulation_steps=2", "prompt=none", index=7)
    team = ProcessGroup(3, [2, 3, 4, 5, 6, 7], "w2:8476")
    assert fleet.arguments(team) == ["coordinator_address=w2:8476", "num_processes=6", "process_id=5"]
    assert [*fleet.variables(team).values()] == ["3", "2", "w2"]
    Path("sent.yml").write_text(to_yaml(fleet.settings(team)))
    changes = differences(fleet.config.flat(), load_job(["sent.yml"]).flat())
    assert changes == {"elastic_enabled": (True, False), "gradient_accumulation_steps": (2, 3)}


def test_a_host_counts_while_it_is_heard_and_one_team_wins():
    first, second = Membership(RUN, 0, 2), Membership(RUN, 1, 2)
    beat(2, first, second)
    assert first.present == second.present == {0, 1}
    second.form_group([1], "b:1")
    first.form_group([0, 1], "a:1")
    beat(2, first, second, state="training", team=1)
    assert (team := first.read_group()) == second.read_group() == (1, [1], "b:1")
    assert first.others_train and not first.has_ended(team) and not first.silent(team)
    beat(5, first)
    assert first.present == {0} and first.silent(team) == [1] and not first.others_train
    second.beat("done", 1)
    beat(1, first)
    assert first.has_ended(team) and first.is_done
    assert not Membership(RUN, 2, 2).is_done  # It belongs to the next launch.
    shutil.rmtree(RUN)
    with pytest.raises(JobError, match="moved or deleted"):
        beat(1, first)
    assert not RUN.exists()


def test_an_outage_loses_no_host_and_a_second_launch_is_refused(monkeypatch):
    def unreachable(folder):
        raise OSError

    first, second = Membership(RUN, 0, 2), Membership(RUN, 1, 2)
    beat(2, first, second)
    with monkeypatch.context() as outage:
        outage.setattr(membership.buckets, "entries", unreachable)
        beat(50, first, second)
    beat(1, first)
    assert first.present == {0, 1}
    monkeypatch.setattr(membership.time, "sleep", lambda _: beat(1, second))
    with pytest.raises(InputError, match="has a host1 already"):
        Membership(RUN, 1, 2)
    assert Membership(RUN, 0, 2).present == {0, 1}  # What the first left behind stands still.


def test_on_one_host_the_keys_say_that_they_do_nothing():
    assert "no effect without elastic_enabled=true and several hosts" in maxdeck("train", *ELASTIC, "--dry-run").err


def hosts_by_start(run):
    """Of each start of the job that has saved."""
    counts, hosts = [], None
    for event in read_events(run / "events"):
        if event["type"] == "start":
            hosts = event.get("hosts", 1)
        elif event["type"] == "checkpoint" and hosts:
            counts, hosts = [*counts, hosts], None
    return counts


def lose(host):
    for process in [psutil.Process(host.pid), *psutil.Process(host.pid).children()]:
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("where", [pytest.param("disk", marks=pytest.mark.promise), "s3"])
def test_a_run_shrinks_when_its_first_host_is_lost_and_grows_when_that_returns(where, tmp_path_factory):
    if where == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    folder, port = "s3://bucket/x" if where == "s3" else "runs", free_port()
    keys = [key for key in ELASTIC if not key.startswith("global_batch_size")]
    keys += ["per_device_batch_size=2", "steps=90000", f"base_output_directory={folder}", "--json"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(s3_server(tmp_path_factory.mktemp("s3")) if where == "s3" else contextlib.nullcontext())
        run = any_path(f"{folder}/r")  # A path made earlier would keep the client of an earlier test's server.
        zero, one = (stack.enter_context(started("train", *keys, *place(index, port))) for index in range(2))
        wait_until(lambda: hosts_by_start(run) == [2], one, 0.5)
        lose(zero)
        wait_until(lambda: hosts_by_start(run) == [2, 1], one, 0.5)
        zero = stack.enter_context(started("train", *keys, *place(0, port)))
        wait_until(lambda: hosts_by_start(run) == [2, 1, 2], one, 0.5)
        assert [alert.rule for alert in Watch(RunFolder(run)).catch_up().alerts if "host" in alert.text] == []
        maxdeck("runs", "stop", run)
        (report, _), (nothing, told) = zero.communicate(timeout=120), one.communicate(timeout=120)
        assert (zero.returncode, one.returncode, nothing) == (0, 0, "") and "can grow by host0" in told
        assert_as_on_one_host(run, f"steps={json.loads(report)['steps_done']}")


@pytest.mark.slow
def test_a_launch_outlives_a_crash_a_frozen_process_and_a_preemption():
    with started("launch", "local", "-n", "3", *ELASTIC, "steps=90000") as launcher:
        for counts, number in (([3], signal.SIGKILL), ([3, 3], signal.SIGSTOP)):
            wait_until(lambda: hosts_by_start(RUN) == counts, launcher, 0.5)  # noqa: B023
            worker(launcher, 1).children()[0].send_signal(number)
        wait_until(lambda: hosts_by_start(RUN) == [3, 3, 3], launcher, 0.5)
        worker(launcher, 2).terminate()
        wait_until(lambda: hosts_by_start(RUN) == [3, 3, 3, 2], launcher, 0.5)
        launcher.send_signal(signal.SIGINT)
        out, _ = launcher.communicate(timeout=120)
    assert launcher.returncode >= 130 and out.count("is saved") == 1
    assert_as_on_one_host("r", f"steps={len(metrics('r'))}")


@pytest.mark.slow
def test_a_job_gives_up_on_a_fault_that_stays_and_on_hosts_that_never_come():
    keys = [*ELASTIC, "steps=9", "learning_rate=1e30", "elastic_max_retries=1"]
    error = in_a_process("launch", "local", *keys, code=1, timeout=300).err
    assert error.count("has failed 2 time(s)") == 2 and "Start 3" not in error
    assert "body" in in_a_process("launch", "local", *ELASTIC, "train_data_columns=body", code=2, timeout=300).err
    keys = [key for key in ELASTIC if not key.startswith("global_batch_size")]  # Which only all hosts would give.
    error = in_a_process("train", *keys, "elastic_timeout_seconds=12", *place(0, free_port()), code=1, timeout=60).err
    assert "waits up to 12 s for host1" in error and "waited 12 s" in error
