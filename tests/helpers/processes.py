"""Jobs of several processes on loopback."""

import contextlib
import socket
import subprocess
from pathlib import Path

import numpy as np
import psutil

from support import PROGRAM, TINY, maxdeck, metrics

RUN = Path("runs/r")
JOB = [*TINY, "dataset_path=data.jsonl", "data_streams=4", "run_name=r", "learning_rate_schedule_steps=9000"]
JOB += ["warmup_steps_fraction=0", "learning_rate=1e-3", "enable_tensorboard=false"]


@contextlib.contextmanager
def started(*arguments, **options):
    process = subprocess.Popen([*PROGRAM, *arguments], stdout=-1, stderr=-1, text=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                child.kill()
        process.kill()
        process.communicate()


def worker(launcher, index):
    return next(child for child in psutil.Process(launcher.pid).children() if f"process_id={index}" in child.cmdline())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def place(index, port, count=2):
    return [f"coordinator_address=127.0.0.1:{port}", f"num_processes={count}", f"process_id={index}"]


def by_hand(first, second, **options):
    """Two hosts, each with its own keys. Returns their exit codes and errors."""
    port = free_port()
    with (
        started("train", *JOB, *first, *place(0, port)) as zero,
        started("train", *JOB, *second, *place(1, port), **options) as one,
    ):
        errors = [host.communicate(timeout=300)[1] for host in (zero, one)]
        return [zero.returncode, one.returncode], errors


def assert_as_on_one_host(run, *keys):
    maxdeck("train", *JOB, *keys, "run_name=alone")
    for kind in ([], ["--evals"]):
        ours, alone = (maxdeck("runs", "metrics", name, "--json", *kind).rows() for name in (run, "alone"))
        assert [row["step"] for row in ours] == [row["step"] for row in alone]
        np.testing.assert_allclose([row["loss"] for row in ours], [row["loss"] for row in alone], atol=1e-5)
    assert metrics(run, "epoch") == metrics("alone", "epoch")
