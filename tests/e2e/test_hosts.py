"""One job on several hosts: real processes on loopback, and stand-ins for the schedulers' variables."""

import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from jax._src.clusters import cloud_tpu_cluster

from gcs_server import gcs_server
from maxdeck.engine.config.load import load_job
from maxdeck.engine.config.schema import HostsConfig
from maxdeck.engine.data.dataset import open_dataset
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from maxdeck.engine.formats.native import read_record, seal_record
from maxdeck.engine.parallel import cluster
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import Watch
from processes import JOB, RUN, assert_as_on_one_host, by_hand, free_port, place, started, worker
from s3_server import s3_server
from support import (
    TESTS,
    forget_the_end,
    in_a_process,
    maxdeck,
    metrics,
    refused,
    sentences,
    wait_until,
    write_jsonl,
    write_sentences,
)


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    write_sentences(count=40)


def test_two_processes_train_as_one_end_when_one_is_killed_and_resume_on_one():
    with started("launch", "local", *JOB, "steps=9000", "checkpoint_period=10", "eval_interval=8") as launcher:
        wait_until(lambda: (RUN / "checkpoints/10").exists(), launcher)
        watch = Watch(RunFolder(RUN)).catch_up()
        assert watch.hosts.keys() == {0, 1} and watch.summary.facts.hosts == 2
        worker(launcher, 1).kill()
        out, error = launcher.communicate(timeout=60)
    assert launcher.returncode == 1 and "host1 was ended by signal 9" in error and "maxdeck monitor ./runs/r" in out
    keys = [f"steps={max(int(path.name) for path in RUN.glob('checkpoints/[0-9]*')) + 5}", "eval_interval=8"]
    assert "coordinator" not in maxdeck("train", *JOB, *keys).err
    assert_as_on_one_host("r", *keys)


@pytest.mark.short
@pytest.mark.newest
def test_two_hosts_resume_though_every_program_could_come_from_the_compile_cache(monkeypatch):
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    for steps in (1, 2, 3):
        keys = [f"steps={steps}", "jax_cache_dir=compiled", "eval_interval=-1"]
        codes, errors = by_hand(keys, keys)
        assert codes == [0, 0], errors
    assert len(metrics("r")) == 3 and "jax_cache_dir has no effect" in errors[0]


@pytest.mark.slow
def test_two_hosts_with_workers_mix_ramp_skip_and_roll_back_as_one_does():
    write_jsonl("other.jsonl", ({"text": None if n in (3, 30) else text} for n, text in enumerate(sentences(50))))
    keys = ["dataset_path=data.jsonl,2;other.jsonl,1", "max_bad_rows=2", "steps=40", "checkpoint_period=5"]
    keys += [
        "enable_rampup_batch_size=true",
        "global_batch_size_start=1",
        "global_rampup_samples=9",
        "eval_interval=20",
    ]
    keys += ["skip_step_on_spikes=true", "skip_step_interval=8", "skip_step_scaling_factor=2", "max_skipped_steps=0"]
    keys += ["max_rollbacks=9", "global_batch_size_increment=4"]
    codes, errors = by_hand(*[[*keys, "grain_worker_count=2"]] * 2)
    assert codes == [0, 0] and "Rollback 1 of 9" in errors[0], errors
    assert_as_on_one_host("r", *keys)
    assert all(metrics("r", name) == metrics("alone", name) for name in ("bad_rows", "skipped", "tokens"))


@pytest.mark.parametrize("streams", [1, 2, 6])
def test_a_host_reads_its_own_rows_and_says_when_they_have_ended(streams):
    config = load_job([*JOB, "global_batch_size=6", f"data_streams={streams}", "steps=99", "num_epoch=2"])
    dataset = open_dataset(config, ByteTokenizer())
    whole = np.pad([batch.tokens for batch in dataset.batches()], ((0, 1), (0, 2), (0, 0)))
    for rows in ([0, 1], [2, 3, 5], [6, 7]):
        part = dataset.batches(rows)
        np.testing.assert_array_equal([x.tokens for x in itertools.islice(part, len(whole))], whole[:, rows])
        read = {number for number, cursor in enumerate(part.position()["streams"]) if cursor}
        assert part.position()["has_ended"] and read == {row * streams // 6 for row in rows if row < 6}


def test_slurm_counts_only_under_srun(monkeypatch):
    for name, value in {"NTASKS": 4, "PROCID": 3, "LOCALID": 1, "JOB_ID": 7, "STEP_NODELIST": "n[04-05]"}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert cluster.find_process_info(HostsConfig(), "gpu").count == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    for nodes, device in (("4", None), ("2", 1)):
        monkeypatch.setenv("SLURM_STEP_NUM_NODES", nodes)
        found = cluster.find_process_info(HostsConfig(), "gpu")
        assert (found.index, found.count, found.device, found.slice_size) == (3, 4, device, 4 // int(nodes))
    assert cluster.find_process_info(HostsConfig(skip_jax_distributed_system=True), "gpu").count == 1
    assert "for one host" in refused("train", *JOB, "--detach")
    write_jsonl("ids.jsonl", [{"input_ids": [1, 2, 3]}])
    stored = TESTS / "stored_runs/format-1/runs/stored"
    assert maxdeck("score", stored, "--input", "ids.jsonl", "--json").rows()  # It waits for no other task.


@pytest.mark.parametrize("manager", ["gke", "vm"])
def test_a_pod_is_found_and_other_commands_keep_to_one_worker(monkeypatch, manager):
    metadata = {"agent-worker-number": "1", "worker-network-endpoints": "a:0:127.0.0.1,b:1:127.0.0.2"}
    variables = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": "1"}
    variables |= {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"} if manager == "gke" else {}
    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", lambda key: (metadata[key], 200))
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", True)
    monkeypatch.setattr(os, "environ", variables)
    found = cluster.find_process_info(HostsConfig(), "tpu")
    assert (found.index, found.count, found.slice_size) == (3, 4, 2)
    assert cluster.find_process_info(HostsConfig(), "cpu").count == 1
    cluster.keep_to_this_worker()
    assert variables["TPU_PROCESS_BOUNDS"] == "1,1,1" and "MEGASCALE_NUM_SLICES" not in variables


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["num_processes=2"], "Set coordinator_address and process_id too"),
        (place(2, 9), "must be less than num_processes"),
        (place(0, 99999), "should be HOST:PORT"),
        ([*place(0, 9), "skip_jax_distributed_system=true"], "on this host alone"),
    ],
)
def test_bad_places(keys, message):
    assert message in refused("train", *JOB, *keys)


@pytest.mark.slow
def test_hosts_that_never_come_are_named():
    port, keys = free_port(), [*JOB, "jax_distributed_initialization_timeout=15"]
    with started("train", *keys, *place(2, port, 3)):
        error = in_a_process("train", *keys, *place(0, port, 3), code=1, timeout=120).err
    assert "Waiting for host1, not seen in runs/r." in error and "Waited 15 s for host1" in error


@pytest.mark.slow
def test_tasks_of_srun_join_without_keys():
    port = free_port()
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "JAX_COORDINATOR_PORT": str(port)}
    shared |= os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    with started("train", *JOB, "--dry-run", env=shared | {"SLURM_PROCID": "1"}):
        checked = in_a_process("train", *JOB, "--dry-run", "--json", env=shared | {"SLURM_PROCID": "0"}, timeout=300)
    assert checked.rows()[0]["hosts"] == checked.rows()[0]["devices"] == 2 and not RUN.exists()


@pytest.mark.slow
def test_hosts_must_share_a_folder_and_a_job():
    Path("elsewhere").mkdir()
    codes, errors = by_hand([], [], cwd=shutil.copy("data.jsonl", "elsewhere").rpartition("/")[0])
    assert codes == [2, 2] and all("host1 cannot see what host0 writes" in error for error in errors)
    assert not RUN.exists()
    codes, errors = by_hand(["steps=2"], ["steps=3"])
    assert codes == [2, 2] and "host1 has another job than host0 (steps: 2 -> 3" in errors[0]
    codes, errors = by_hand([], ["train_data_columns=body"])
    assert codes == [1, 2] and "host1" in errors[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["global_batch_size=6", "data_streams=3", "simulate_devices=4"],  # Padding, and a stream that hosts share.
        ["ici_tensor_parallelism=2", "simulate_devices=2", "final_sample_tokens=3"],  # Both hold every row.
        ["gradient_accumulation_steps=2", "scan_layers=true", "ici_data_parallelism=-1"],
        ["ici_pipeline_parallelism=2", "ici_context_parallelism=2", "simulate_devices=4"],  # A stage a host.
        ["dcn_diloco_parallelism=2", "diloco_sync_period=3", "simulate_devices=2"],
    ],
)
def test_data_that_ends_unevenly_on_any_mesh_and_a_resume_on_two(keys):
    keys = [*keys, "num_epoch=2", "eval_interval=1", "eval_holdout_fraction=0.2"]
    maxdeck("train", *JOB, *keys, "steps=3")
    ended = in_a_process("launch", "local", *JOB, *keys, "steps=99", timeout=600)
    assert "The data ran out" in ended.err and "Gloo" not in ended.out
    assert_as_on_one_host("r", *keys, "steps=99")
    assert "already finished" in in_a_process("launch", "local", *JOB, *keys, "steps=99", timeout=600).err


@pytest.mark.slow
def test_a_signal_to_one_host_or_a_request_stops_all_at_one_step():
    for attempt, code in enumerate((143, 0, 130)):
        with started("launch", "local", *JOB, "steps=9000") as launcher:
            log = RUN / f"events/host0/{attempt:04d}-0000.jsonl"
            wait_until(lambda: log.exists() and '"type":"step"' in log.read_text(), launcher)  # noqa: B023
            if code == 143:
                worker(launcher, 1).terminate()
            elif code == 130:
                launcher.send_signal(signal.SIGINT)
            else:
                assert all(maxdeck("runs", action, "r").out for action in ("save", "profile", "stop"))
            out, error = launcher.communicate(timeout=120)
        assert launcher.returncode == code, error
        assert f"checkpoint {len(metrics('r')) - 1} is saved" in out


@pytest.mark.slow
@pytest.mark.parametrize(("host", "number"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_lost_coordinator_or_a_frozen_host_ends_the_job(host, number):
    with started("launch", "local", *JOB, "steps=9000", "checkpoint_period=5") as launcher:
        wait_until(lambda: (RUN / "checkpoints/5").exists(), launcher)
        worker(launcher, host).send_signal(number)
        error = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1 and ("killed host1" if host else "host0 was ended by signal 9") in error


@pytest.mark.slow
def test_a_bad_row_on_one_host_stops_all_after_a_save():
    rows = [{"text": text} for text in sentences(1000)]
    rows[403] = {"text": 7}  # In the last stream, and not among the documents that are checked first.
    write_jsonl("data.jsonl", rows)
    error = in_a_process("launch", "local", *JOB, "steps=9000", "enable_data_shuffling=false", code=2, timeout=600).err
    assert "On host1: data.jsonl, line 404" in error and (RUN / f"checkpoints/{len(metrics('r')) - 1}").exists()


FAILING_EVALUATION = """
from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.loader.batches import SelectedRows
from maxdeck.engine.errors import InputError

def failing(batches):
    yield next(iter(batches))
    raise InputError("the disk failed")

def evaluation_sets(self, part, original=Dataset.evaluation_sets):
    return [SelectedRows(failing(batches), range(len(part))) for batches in original(self, part)]

Dataset.evaluation_sets = evaluation_sets
"""


def test_a_data_error_on_one_host_during_evaluation_stops_all_after_a_save():
    keys = ["steps=9", "eval_interval=3", "eval_dataset_path=data.jsonl"]
    maxdeck("train", *JOB, "steps=1")  # A resumed job does not evaluate before its first step.
    Path("one").mkdir()
    Path("one/sitecustomize.py").write_text(FAILING_EVALUATION)
    path = os.pathsep.join(filter(None, ["one", os.environ.get("PYTHONPATH")]))
    codes, errors = by_hand(keys, keys, env=os.environ | {"PYTHONPATH": path})
    assert codes == [2, 2] and "On host1: the disk failed" in errors[0], errors
    assert (RUN / "checkpoints/2").exists()


@pytest.mark.slow
def test_all_fall_back_when_one_host_meets_a_damaged_shard():
    in_a_process("launch", "local", *JOB, "steps=4", "checkpoint_period=2", timeout=600)
    shard = max(RUN.glob("checkpoints/3/items/ocdbt.process_1/d/*"), key=lambda path: path.stat().st_size)
    shard.write_bytes(bytes(shard.stat().st_size))
    record = read_record(RUN / "checkpoints/3")  # As if the file were too large to have a checksum of its own.
    record["files"][str(shard.relative_to(RUN / "checkpoints/3"))][1] = 0
    (RUN / "checkpoints/3/maxdeck.json").write_bytes(seal_record(record))
    assert "Falling back" in in_a_process("launch", "local", *JOB, "steps=6", timeout=600).err
    assert_as_on_one_host("r", "steps=6")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [["ici_data_parallelism=2"], ["simulate_devices=4", "ici_data_parallelism=2"], []])
def test_hosts_resume_from_local_checkpoints_only_if_all_have_them(mesh):
    keys = [*mesh, "local_checkpoint_directory=near", "local_checkpoint_period=3", "checkpoint_period=5"]
    in_a_process("launch", "local", *JOB, *keys, "steps=8", "save_checkpoint_on_completion=false", timeout=600)
    forget_the_end(RUN)
    shutil.copytree("near", "kept")
    assert "Resuming at step 7" in in_a_process("launch", "local", *JOB, *keys, "steps=9", timeout=600).err
    assert_as_on_one_host("r", "steps=9")
    shutil.rmtree(RUN / "checkpoints/8")
    shutil.copytree("kept", "near", dirs_exist_ok=True, ignore=shutil.ignore_patterns("host1"))
    assert "Resuming at step 6" in in_a_process("launch", "local", *JOB, *keys, "steps=9", timeout=600).err


@pytest.mark.slow
def test_writes_that_the_disk_refuses_are_one_alert_and_no_traceback():
    with started("train", *JOB, "steps=90000", "checkpoint_retry_seconds=14") as job:  # Time for one more try.
        log = RUN / "events/host0/0000-0000.jsonl"
        wait_until(lambda: log.exists() and '"type":"step"' in log.read_text(), job)
        limits = (process := psutil.Process(job.pid)).rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (100, limits[1]))
        maxdeck("runs", "save", "r")
        told = "".join(itertools.takewhile(lambda line: "Could not save" not in line, job.stderr))
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
        told += "".join(itertools.takewhile(lambda line: "Saved checkpoint" not in line, job.stderr))
        job.terminate()
        told += job.stderr.read()
        assert job.wait(120) == 143 and "Traceback" not in told and "ERROR" not in told, told


@pytest.mark.slow
@pytest.mark.promise
def test_a_save_that_fails_on_one_host_is_made_again_by_all():
    with started("launch", "local", *JOB, "steps=90000") as launcher:
        log = RUN / "events/host0/0000-0000.jsonl"
        wait_until(lambda: log.exists() and '"type":"step"' in log.read_text(), launcher)
        limits = (host := worker(launcher, 1)).rlimit(psutil.RLIMIT_FSIZE)
        host.rlimit(psutil.RLIMIT_FSIZE, (1000, limits[1]))
        maxdeck("runs", "save", "r")
        wait_until(lambda: '"rule":"unsaved"' in log.read_text(), launcher)
        host.rlimit(psutil.RLIMIT_FSIZE, limits)
        wait_until(lambda: '"type":"checkpoint"' in log.read_text(), launcher)
        launcher.terminate()
        error = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 143 and "host1 failed" in error and not [*RUN.glob("checkpoints/.*")]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_hosts_with_disks_of_their_own_share_a_bucket(scheme, tmp_path_factory):
    if scheme == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    with s3_server(tmp_path_factory.mktemp("s3")) if scheme == "s3" else gcs_server() as files:
        keys, run = [f"base_output_directory={scheme}://bucket/x", "checkpoint_period=2"], f"{scheme}://bucket/x/r"
        for steps in (3, 6):
            in_a_process("launch", "local", *JOB, *keys, f"steps={steps}", timeout=600)
        assert len(files.find("bucket/x/r/events/host1")) == 2
        assert files.find("bucket/x/r/checkpoints/5/items/ocdbt.process_1")
        assert json.loads(maxdeck("inspect", run, "--json").out)["total_parameters"] > 30_000
        maxdeck("train", *JOB, *keys, "steps=8")
        assert_as_on_one_host(run, "steps=8")
