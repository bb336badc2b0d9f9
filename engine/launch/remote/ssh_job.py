"""Runs shell commands on all of a job's hosts over SSH, and through them follows and stops the job."""

import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from maxdeck.engine.errors import JobError, short_list
from maxdeck.engine.launch.remote.submission import (
    SIGTERM_CODE,
    TERMINATION_GRACE_SECONDS,
    JobStatus,
    SubmittedJob,
    WorkerLog,
)
from maxdeck.engine.launch.remote.tools import require_tool

MAX_CONNECTIONS = 32
# Many connections cannot share a terminal for their prompts, and a host that has gone must not hang the launcher.
_SSH_OPTIONS = ("-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=15")


class _Report(NamedTuple):
    state: str  # running, lost, absent, unreachable, or an exit code.
    log: WorkerLog


class SshJob(SubmittedJob):
    """Refers to a job whose workers were started over SSH."""

    kind: Literal["ssh"] = "ssh"
    name: str
    hosts: list[list[str]]  # Each host's ssh command, which ends with its destination.
    is_elastic: bool = False

    def worker_folder(self, index: int) -> str:
        """Returns a worker's folder, relative to its home. Each has its own, since hosts may share a home."""
        return f".maxdeck/jobs/{self.name}/worker-{index}"

    def worker_name(self, index: int) -> str:
        """Returns a worker's number and host, for messages."""
        return f"worker {index} ({self.hosts[index][-1]})"

    def script(self, index: int, call: str) -> bytes:
        """Returns the input for a remote bash that defines the functions of worker.sh and then runs `call`."""
        functions = Path(__file__).with_name("worker.sh").read_text()
        return f"worker=$HOME/{self.worker_folder(index)}; job=${{worker%/*}}\n{functions}\n{call}\n".encode()

    def on_all_hosts(self, request: Callable[[int], tuple[str, bytes]]) -> list[subprocess.CompletedProcess[bytes]]:
        """Runs a command on each host, in parallel. `request` gives a worker's command and its standard input."""

        def run(index: int) -> subprocess.CompletedProcess[bytes]:
            command, given = request(index)
            program, *options, destination = self.hosts[index]
            arguments = [program, *options, *_SSH_OPTIONS, destination, command]
            return subprocess.run(arguments, input=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

        require_tool(self.hosts[0][0])
        with ThreadPoolExecutor(MAX_CONNECTIONS) as threads:
            return [*threads.map(run, range(len(self.hosts)))]

    def require_on_all_hosts(self, what: str, request: Callable[[int], tuple[str, bytes]]) -> None:
        """Does as `on_all_hosts`, and raises a JobError with the output of the first host that fails."""
        results = self.on_all_hosts(request)
        if failed := [index for index, result in enumerate(results) if result.returncode]:
            lines = results[failed[0]].stdout.decode(errors="replace").splitlines()[-15:]
            output = "".join(f"\n  {line}" for line in lines)
            raise JobError(f"Could not {what} on {short_list(map(self.worker_name, failed), 3)}:{output}")

    def status(self) -> JobStatus:
        """Returns "running" while every worker runs, or for an elastic job while any does."""
        reports = self._reports(0)
        states = {report.state for report in reports}
        if states <= {"running", "0"} or (self.is_elastic and states & {"running", "0"}):
            return JobStatus("running" if "running" in states else "done")
        if "unreachable" in states:
            log = next(report.log for report in reports if report.state == "unreachable")
            return JobStatus("unknown", f"{log.worker}: {log.text.strip()}")
        if states <= {"absent", "0", str(SIGTERM_CODE)}:
            return JobStatus("ended")
        state, log = next(report for report in reports if report.state not in ("running", "0"))
        return JobStatus("failed", f"{log.worker} " + (f"exited with {state}" if state.isdigit() else f"is {state}"))

    def logs(self, lines: int) -> list[WorkerLog]:
        """Returns the end of each worker's output.log, or why its host cannot be reached."""
        return [report.log for report in self._reports(lines)]

    def stop(self) -> None:
        """Sends SIGTERM to the workers, waits for them to save, and kills what is left. The hosts stay up."""
        self.stop_within(0 if self.status().state == "failed" else TERMINATION_GRACE_SECONDS)  # None can save then.

    def stop_within(self, seconds: int) -> None:
        """Stops the workers, and kills the job's processes that are left after so many seconds."""
        self.require_on_all_hosts("stop the job", lambda n: ("bash -s", self.script(n, f"stop_worker {seconds}")))

    def _reports(self, lines: int) -> list[_Report]:
        reports = []
        results = self.on_all_hosts(lambda n: ("bash -s", self.script(n, f"report_worker {lines}")))
        for index, result in enumerate(results):
            output = result.stdout.decode(errors="replace")
            found = re.search(r"maxdeck-worker: (\w+)\n(.*)", output, re.DOTALL)  # A login may print before it.
            state, text = found.groups() if found else ("unreachable", output)
            reports.append(
                _Report(state, WorkerLog(self.worker_name(index), text, int(state) if state.isdigit() else None))
            )
        return reports
