"""Supervises one host of an elastic run, and restarts the job whenever a host is lost or comes back.

JAX ends every process of a job that loses one. So the supervisor opens no chip, and outlives the processes that do.
Each restart is an ordinary resume.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

from maxdeck.engine.config.show import to_yaml
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.formats.native import saved_steps
from maxdeck.engine.launch.local import GRACE_SECONDS
from maxdeck.engine.launch.process_groups import ElasticCluster
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.hosts import named
from maxdeck.engine.program import PROGRAM, token_variables
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.membership import Membership, ProcessGroup
from maxdeck.engine.train.signals import StopRequest, handled_by

_ENDING_VARIABLE = "MAXDECK_ENDING_DESCRIPTOR"
_SET_PARENT_DEATH_SIGNAL = 1  # Of Linux's prctl.


class ProcessExit(NamedTuple):
    """Holds a training process's exit code and its standard output."""

    code: int
    output: str = ""


def supervise(fleet: ElasticCluster, run: RunFolder) -> ProcessExit:
    """Runs and restarts the job on this host, until the run ends or this host leaves it."""
    if fleet.sizes == [fleet.slices] and fleet.config.hosts.elastic_min_slice_count not in (-1, fleet.slices):
        notice("The mesh does not fit fewer hosts, so the job waits for a lost one. Set an axis to -1 to shrink.")
    supervisor = Supervisor(fleet, run)
    ending = ProcessExit(1)
    try:
        with handled_by(supervisor.forward_signal):
            ending = supervisor.run()
    finally:
        with contextlib.suppress(JobError):
            supervisor.roster.beat("gone" if ending.code else "done", supervisor.team_number)
    return ending


@contextlib.contextmanager
def ending_held_back() -> Iterator[None]:
    """Sends what the block prints to this process's supervisor, if it has one, in place of standard output."""
    descriptor = os.environ.pop(_ENDING_VARIABLE, None)
    if descriptor is None:
        yield
        return
    file = os.fdopen(int(descriptor), "w", encoding="utf-8", errors="backslashreplace")
    with file, contextlib.redirect_stdout(file):
        yield


class Supervisor:
    """Agrees on a process group with the other hosts' supervisors, and runs the training process in it."""

    def __init__(self, fleet: ElasticCluster, run: RunFolder) -> None:
        self._fleet = fleet
        self._run = run
        self._keys = fleet.config.hosts
        self._host = fleet.place.index
        self.roster = Membership(run.path, self._host, self._keys.jax_distributed_heartbeat_timeout)
        self.team_number = self.roster.newest_group
        self._stop = StopRequest()
        self._process: subprocess.Popen[bytes] | None = None

    def forward_signal(self, number: int, frame: object) -> None:
        """Records a signal, and forwards it to the training process."""
        self._stop.note_signal(number)
        if self._process:
            self._process.send_signal(number)

    def run(self) -> ProcessExit:
        """Trains in one process group after another, until the job ends or fails too often with no new checkpoint."""
        failures = 0
        saved = self._newest_checkpoint()
        while team := self._wait_for_group():
            self.team_number = team.number
            if team.hosts[0] == self._host:
                notice(f"Start {team.number}, on {len(team.hosts)} of {self._fleet.place.count} hosts.")
            code, output = self._train(team)
            if code in (0, 2):  # A restart cannot fix bad input (2). If only this host has it, the others continue.
                return ProcessExit(code, output)
            if self._stop.signal_number:
                return ProcessExit(128 + self._stop.signal_number, output)
            newest = self._newest_checkpoint() or saved
            if newest != saved:
                failures = 0
            saved = newest
            if code != 128 + signal.SIGTERM:
                failures += 1
            if failures > self._keys.elastic_max_retries:
                raise JobError(
                    f"host{self._host} gives up: the job has failed {failures} time(s) without a new checkpoint. "
                    "Fix the cause above, or raise elastic_max_retries."
                )
        return ProcessExit(128 + self._stop.signal_number if self._stop.signal_number else 0)

    def _wait_for_group(self) -> ProcessGroup | None:
        roster = self.roster
        seconds = self._keys.elastic_timeout_seconds
        deadline = time.monotonic() + seconds
        while True:
            roster.beat("waiting", self.team_number)
            if self._stop.signal_number or roster.is_done:
                return None
            team = roster.read_group() if roster.newest_group > self.team_number else None
            if team and self._host in team.hosts:
                return team
            if roster.others_train:
                deadline = time.monotonic() + seconds
            elif missing := self._try_to_form_group():
                notice(f"host{self._host} waits up to {seconds} s for {named(missing)}.")
            if time.monotonic() > deadline:
                raise JobError(
                    f"host{self._host} waited {seconds} s for enough hosts to train on. The same command resumes the "
                    "run; elastic_timeout_seconds sets how long it waits."
                )
            time.sleep(roster.pause)

    def _try_to_form_group(self) -> list[int]:
        """Forms a process group if this host would be its first. Returns the missing hosts if too few are up."""
        roster = self.roster
        count = self._fleet.place.count
        hosts = self._fleet.best_of(roster.present)
        if len(hosts) < count and not roster.is_settled:
            return []
        # Only a checkpoint records the global batch size that the full set of hosts would have used.
        knows_batch = len(hosts) == count or self._fleet.config.batch.global_batch_size
        if not hosts or not (knows_batch or self._newest_checkpoint()):
            return sorted({*range(count)} - roster.present)
        if hosts[0] == self._host:
            roster.form_group(hosts, self._fleet.own_address())
        return []

    def _train(self, team: ProcessGroup) -> ProcessExit:
        roster = self.roster
        deadline = float("inf")
        is_stopping = False
        with self._started(team) as (process, ending, messages):
            while process.poll() is None and time.monotonic() < deadline:
                try:
                    roster.beat("training", team.number)
                except JobError:  # The run's folder is gone. The job saves elsewhere, and says where.
                    process.terminate()
                    process.wait()
                    raise
                if roster.has_ended(team):  # This host's process may hang in a collective.
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                elif not is_stopping:
                    reason = self._reason_to_stop(team)
                    if reason:
                        notice(f"{reason}, so host{self._host} ends start {team.number}.")
                        process.terminate()
                        is_stopping = True
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(roster.pause)
            process.kill()
            code = process.wait()
            ending.seek(0)
            messages.seek(0)
            if not self._output_is_duplicate(team):
                return ProcessExit(code, ending.read())
            text = messages.read()
        if code in (1, 2):
            notice(f"host{self._host} exited with {code}. Its last output: {' '.join(text.splitlines()[-1:])}")
        return ProcessExit(code)

    def _output_is_duplicate(self, team: ProcessGroup) -> bool:
        """Returns whether this process would repeat the first one's output, as under `launch local`."""
        return team.address.startswith("127.") and team.hosts[0] != self._host

    def _reason_to_stop(self, team: ProcessGroup) -> str:
        if self._stop.signal_number:
            return ""
        if silent := self.roster.silent(team):
            return f"There is no heartbeat from {named(silent)}"
        hosts = self._fleet.best_of(self.roster.present)
        if team.hosts[0] == self._host and len(hosts) > len(team.hosts):
            return f"The job can grow by {named(sorted({*hosts} - {*team.hosts}))}"
        return ""

    @contextlib.contextmanager
    def _started(self, team: ProcessGroup) -> Iterator[tuple[subprocess.Popen[bytes], IO[str], IO[str]]]:
        """Starts the training process. Yields it, with files for its report of the ending and for hidden messages.

        That report is held back, since only the last start's is true of the job.
        """
        fleet = self._fleet
        token = self._fleet.config.model.hf_access_token.get_secret_value()
        program = [*PROGRAM, "train", *fleet.flags]
        variables = os.environ | fleet.variables(team) | token_variables(token)
        with (
            tempfile.TemporaryFile() as settings,
            tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as ending,
            tempfile.TemporaryFile("w+", errors="replace") as messages,
        ):
            settings.write(to_yaml(fleet.settings(team) | {"run_name": self._run.path.name}).encode())
            settings.seek(0)
            self._process = subprocess.Popen(
                [*program, "/dev/stdin", *fleet.arguments(team)],
                stdin=settings,
                stderr=messages if self._output_is_duplicate(team) else None,
                env=variables | {_ENDING_VARIABLE: str(ending.fileno())},
                pass_fds=[ending.fileno()],
                start_new_session=True,  # Or it would get Ctrl-C twice, which means "do not save".
                preexec_fn=_stopping_with_parent(),
            )
            try:
                if self._stop.signal_number:  # It came before there was a process to pass it to.
                    self._process.terminate()
                yield self._process, ending, messages
            finally:
                self._process.kill()
                self._process.wait()

    def _newest_checkpoint(self) -> str:
        with contextlib.suppress(InputError):  # The bucket is out of reach.
            return "".join(path.name for path in saved_steps(self._run.checkpoints)[:1])
        return ""


def _stopping_with_parent() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM))
