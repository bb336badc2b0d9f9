"""Hosts whose disks are far too small for their share of a 2 GB state save it to a bucket, and survive kills."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

from gcs_server import gcs_server
from maxdeck.engine.formats.native import read_record, saved_steps
from maxdeck.engine.storage.buckets import any_path, file_sizes
from processes import free_port, place
from s3_server import s3_server
from support import PROGRAM, metrics, wait_until

pytestmark = pytest.mark.slow
STATE_BYTES = 2 * 10**9
STEPS = 10
JOB = ["train", "model_name=llama3.2-1b", "vocab_size=512", "base_emb_dim=1024", "base_mlp_dim=3072", "head_dim=64"]
JOB += ["base_num_query_heads=16", "base_num_kv_heads=16", "base_num_decoder_layers=13", "scan_layers=true"]
JOB += ["dataset_type=synthetic", "max_target_length=8", "global_batch_size=4", "dtype=float32", "run_name=r"]
JOB += [f"steps={STEPS}", "ici_fsdp_parallelism=4", "max_num_checkpoints_to_keep=1", "enable_tensorboard=false"]
JOB += ["checkpoint_memory_gb=0.3", "data_streams=4", "remat_policy=full", "attention=dot_product"]
# Every folder that a host could write to is on one small file system of its own. Unlike the tiny models of other tests,
# this one needs XLA's optimizations.
ON_A_SMALL_DISK = (
    'mount -t tmpfs -o size=$1 tmpfs "$2" && cd "$2" && shift 2 && '
    "exec env -u JAX_COMPILATION_CACHE_DIR XLA_FLAGS=--xla_cpu_collective_call_terminate_timeout_seconds=600 "
    'HOME="$PWD" XDG_CACHE_HOME="$PWD" HF_HOME="$PWD" TMPDIR="$PWD" "$@"'
)


@contextlib.contextmanager
def on_hosts(count, *keys):
    """Yields the processes of a job on four devices. Each one's errors are in the file `host<N>.log`."""
    port, processes = free_port(), []
    Path("disk").mkdir(exist_ok=True)
    capped = ["unshare", "--mount", "--map-root-user", "sh", "-c", ON_A_SMALL_DISK, "sh"]
    capped += [str(STATE_BYTES // count // 20), str(Path("disk").resolve())]
    try:
        for index in range(count):
            job = [*PROGRAM, *JOB, "simulate_devices=4", *keys, *place(index, port, count)]
            with Path(f"host{index}.log").open("w") as log:
                processes.append(subprocess.Popen([*capped, *job], stdout=log, stderr=log))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(count, *keys):
    with on_hosts(count, *keys) as processes:
        assert [process.wait(1800) for process in processes] == [0] * count, Path("host0.log").read_text()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The losses, and the checksums of the last state, of a run that was never stopped."""
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"], check=False).returncode:
        pytest.skip("needs mount namespaces")
    folder = tmp_path_factory.mktemp("undisturbed")
    with contextlib.chdir(folder):
        finish(4, f"base_output_directory={folder}")
    record = read_record(folder / f"r/checkpoints/{STEPS - 1}")
    assert sum(size for size, _ in record["files"].values()) > STATE_BYTES
    shutil.rmtree(folder / "r/checkpoints")
    return metrics(str(folder / "r")), record["arrays"]


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_two_and_four_hosts_are_killed_in_a_save_and_resume_bit_for_bit(scheme, undisturbed):
    if scheme == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    Path("store").mkdir()
    with s3_server(Path("store").resolve()) if scheme == "s3" else gcs_server():
        output = f"base_output_directory={scheme}://bucket/x"
        checkpoints = any_path(f"{scheme}://bucket/x/r/checkpoints")
        saved = 0

        def is_in_the_second_save():
            return any("/d/" in name for name in file_sizes(checkpoints / str(saved + 2)))

        for count in (2, 2, 4, 4):
            with on_hosts(count, output, "checkpoint_period=1") as processes:
                wait_until(is_in_the_second_save, processes[0], pause=0.2)
            assert not saved or f"Resuming at step {saved + 1}" in Path("host0.log").read_text()
            earlier, saved = saved, int(saved_steps(checkpoints)[0].name)
            assert saved > earlier
        finish(2, output)
        losses, arrays = undisturbed
        assert metrics(f"{scheme}://bucket/x/r") == losses
        assert read_record(checkpoints / str(STEPS - 1))["arrays"] == arrays
        assert {name.split("/")[0] for name in file_sizes(checkpoints)} == {str(STEPS - 1)}
    shutil.rmtree("store")
