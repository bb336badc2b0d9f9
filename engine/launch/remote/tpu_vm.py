"""Launches a job on an existing TPU VM. gcloud says how to reach each worker, and the SSH launcher does the rest."""

import re
from collections.abc import Sequence

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.remote.ssh import on_hosts
from maxdeck.engine.launch.remote.submission import Submission
from maxdeck.engine.launch.remote.tools import ToolCall, flags
from maxdeck.engine.launch.remote.workload import Workload


def on_tpu_vm(
    work: Workload, tpu: str, *, zone: str, project: str, program: str, packages: Sequence[str], options: Sequence[str]
) -> Submission:
    """Returns the submission for a TPU, or for the queued resource of several slices. `options` are for gcloud."""
    work.require_tpu()
    work.require_tpu_vm()
    if not re.fullmatch(r"\w[\w.@-]*", tpu):
        raise InputError(f"--tpu {tpu} is not the name of a TPU. `gcloud compute tpus tpu-vm list` shows them.")
    is_one = work.hardware.slices == 1
    where = flags(node=None if is_one else "all", worker="all", zone=zone, project=project)
    group = "tpu-vm" if is_one else "queued-resources"
    connect = ToolCall(["gcloud", "compute", "tpus", group, "ssh", tpu, *where, *options, "--command=true"])

    def find_hosts() -> list[list[str]]:
        connect.run()  # It installs the user's key on the workers, which --dry-run does not.
        # gcloud would share one standard input among all workers, so its own ssh commands are run instead.
        printed = ToolCall([*connect.arguments, "--dry-run"]).run(keeps_output=True)
        hosts = [_ssh_command(line) for line in printed.splitlines() if line.endswith(" -- true")]
        if len(hosts) != work.hosts:
            raise InputError(f"{tpu} has {len(hosts)} worker(s), and {work.hardware} has {work.hosts}. Fix --hardware.")
        return hosts

    return on_hosts(work, work.hosts, find_hosts, "gcloud", str(connect), program, packages)


def _ssh_command(line: str) -> list[str]:
    """Splits a command that gcloud has printed without quotes, in which the value of a flag may have spaces."""
    command, _, destination = line.removesuffix(" -- true").rpartition(" ")
    program, *options = re.split(r" (?=-[A-Za-z0-9](?: |$))", command)
    return [program, *(word for option in options for word in option.split(" ", 1)), destination]
