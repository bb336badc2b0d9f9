"""One job a folder, also on a file system without `flock`."""

import errno
import fcntl
import socket
import subprocess
from pathlib import Path

import pytest

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.bucket_sync import hold_run_folder
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.log import EventLog

RUN = RunFolder(Path("runs/r"))


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK])
def without_flock(request, monkeypatch):
    def unsupported(*_):
        raise OSError(request.param, "not supported")

    monkeypatch.setattr(fcntl, "flock", unsupported)


def test_a_live_holder_is_refused_and_a_dead_one_replaced():
    with hold_run_folder(RUN), pytest.raises(InputError, match="in use by process"), hold_run_folder(RUN):
        pass
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    RUN.path.mkdir()
    (RUN.path / ".lock").write_text(f"process {ended.pid} on {socket.gethostname()}")
    with hold_run_folder(RUN):
        assert str(ended.pid) not in (RUN.path / ".lock").read_text()


def test_a_job_on_another_host_is_seen_by_its_heartbeat():
    log = EventLog(RUN)
    log.emit("start", step=0, process=this_process() | {"host": "node7", "namespace": "another"})
    with pytest.raises(InputError, match="on node7"), hold_run_folder(RUN):
        pass
    log.emit("state", state="stopped")
    log.close()
    with hold_run_folder(RUN):
        pass
