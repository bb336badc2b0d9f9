"""Launches a job as a SkyPilot managed job, which creates the machines, replaces preempted ones and releases them."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import yaml

from maxdeck.engine.errors import InputError, JobError, short_list
from maxdeck.engine.launch.remote import bundle
from maxdeck.engine.launch.remote.submission import (
    SIGTERM_CODE,
    JobState,
    JobStatus,
    Submission,
    SubmittedJob,
    WorkerLog,
)
from maxdeck.engine.launch.remote.tools import ToolCall, ask_tool
from maxdeck.engine.launch.remote.workload import COORDINATOR_PORT, Workload, exports, paths_on_hosts

_CONTROLLER_SECONDS = 900  # Starting SkyPilot's controller again takes minutes.
_STATES: dict[str, JobState] = {
    **dict.fromkeys(("RUNNING", "WINDING_DOWN"), "running"),
    **dict.fromkeys(("CANCELLING", "CANCELLED"), "ended"),
    "SUCCEEDED": "done",
}
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class SkyJob(SubmittedJob):
    """Refers to the user's newest managed job of a name."""

    kind: Literal["sky"] = "sky"
    name: str
    hosts: int = 1

    def status(self) -> JobStatus:
        """Returns the job's state in SkyPilot's queue."""
        if not (entry := self._entry()):
            return JobStatus("ended")
        status = entry["status"]
        recoveries = f"{entry['recovery_count']} recoveries" if entry.get("recovery_count") else ""
        detail = ", ".join(filter(None, [status, recoveries, entry.get("failure_reason") or entry.get("details")]))
        return JobStatus("failed" if status.startswith("FAILED") else _STATES.get(status, "waiting"), detail)

    def logs(self, lines: int) -> list[WorkerLog]:
        """Splits the job's log by rank. SkyPilot's own messages, and the output of the installer, come last."""
        if not (entry := self._entry("--refresh")):
            return []
        tail = f"--tail={lines * self.hosts}"
        # It exits with the job's status, so a failed job's log comes with an error code.
        text = _COLOUR.sub(
            "", ask_tool("sky", "jobs", "logs", "--no-follow", tail, str(entry["job_id"]), may_fail=True)
        )
        by_rank: dict[int | None, list[str]] = defaultdict(list)
        for line in text.splitlines(keepends=True):
            if prefix := re.match(r"\([\w-]+,(?: rank=(\d+),)? pid=[^)]*\) ", line):
                by_rank[int(prefix[1] or 0)].append(line[prefix.end() :])
            else:
                by_rank[None].append(line)
        listed = re.findall(r"return code list: \[([-\d, ]+)\]", text)
        codes = dict(enumerate(map(int, listed[-1].split(",")))) if listed else {}
        ranks = sorted(rank for rank in by_rank if rank is not None)
        logs = [WorkerLog(f"rank {rank}", "".join(by_rank[rank][-lines:]), codes.get(rank)) for rank in ranks]
        return logs + ([WorkerLog("skypilot", "".join(by_rank[None][-lines:]))] if None in by_rank else [])

    def stop(self) -> None:
        """Cancels the job, upon which SkyPilot deletes its machines."""
        if self.status().is_active:
            ask_tool("sky", "jobs", "cancel", "--yes", f"--name={self.name}")

    def _entry(self, *options: str) -> dict[str, Any] | None:
        try:
            printed = ask_tool(
                "sky", "jobs", "queue", "--all", "--verbose", "--output=json", *options, seconds=_CONTROLLER_SECONDS
            )
        except JobError as error:
            # The controller has never started, or has stopped for lack of jobs.
            if re.search("No in-progress managed jobs|ClusterDoesNotExist", str(error)):
                return None
            raise
        if not (start := re.search(r"^\[\]?$", printed, re.MULTILINE)):  # Messages may come before the JSON.
            raise JobError("`sky jobs queue` printed no JSON. maxdeck needs SkyPilot 0.14 or later.")
        entries, _ = json.JSONDecoder().raw_decode(printed, start.start())
        return max((x for x in entries if x["job_name"] == self.name), key=lambda x: x["job_id"], default=None)


def by_skypilot(
    work: Workload, *, infra: str, restarts: int, packages: Sequence[str], options: Sequence[str]
) -> Submission:
    """Returns the submission of a managed job. `options` are flags for `sky jobs launch`."""
    _check(work)
    bundle.check_bundle(work, packages)
    task = yaml.safe_dump(_task(work, infra, restarts), sort_keys=False, width=2**31)
    secrets = [f"--secret={name}" for name in work.secrets]  # SkyPilot reads each value from its environment.
    job = SkyJob(name=work.name, hosts=work.hosts)

    def call(task_file: str, workdir: str) -> ToolCall:
        return ToolCall(
            ["sky", "jobs", "launch", task_file, f"--workdir={workdir}", "--detach-run", "--yes", *secrets, *options]
        )

    def submit() -> SkyJob:
        with tempfile.TemporaryDirectory() as scratch:  # SkyPilot keeps its own copy, for each recovery.
            workdir = Path(scratch, "workdir")
            workdir.mkdir()
            (workdir / "bundle.tar.gz").write_bytes(bundle.make_bundle(work, packages))
            Path(scratch, "task.yaml").write_text(task)
            call(f"{scratch}/task.yaml", str(workdir)).run(work.secrets)
        return job

    bundled = f"{work.describe_shipment()}# {bundle.describe_install(work, packages)}"
    text = f"{bundled}\n# task.yaml:\n{task}{call('task.yaml', 'BUNDLE')}"
    return Submission("sky", text, submit, lambda: job)


def _check(work: Workload) -> None:
    work.require_tpu_vm()
    if "sky" not in work.names:
        raise InputError(f"SkyPilot has no name for {work.hardware}. Create the hosts, and use `maxdeck launch ssh`.")
    if work.hardware.chip.platform == "tpu" and work.hardware.slices > 1:
        raise InputError(
            f"SkyPilot does not join TPU slices. For {work.hardware}, use `launch gke` or `launch tpu-vm`."
        )
    if work.is_elastic:
        raise InputError("SkyPilot restarts every host when one is lost. Remove elastic_enabled, or use `launch gke`.")
    if paths := paths_on_hosts(work.command.config):
        raise InputError(
            f"The new machines will not have {short_list(paths)}. "
            "Use a bucket, or a relative path inside the working directory, which is shipped."
        )
    work.require_shared_folder()
    work.require_mesh(work.hosts)


def _task(work: Workload, infra: str, restarts: int) -> dict[str, Any]:
    hardware = work.hardware
    resources: dict[str, Any]
    place = ""
    if hardware.chip.platform == "tpu":  # A slice is one node to SkyPilot, and its workers find each other.
        nodes = 1
        resources = {
            "infra": infra or "gcp",
            "accelerators": f"{work.names['sky']}-{hardware.chips * hardware.chip.counted}",
            "accelerator_args": {"runtime_version": work.names["runtime"]},
        }
    else:
        nodes = work.hosts
        resources = {"infra": infra} if infra else {}
        resources["accelerators"] = f"{work.names['sky']}:{hardware.chips // hardware.hosts}"
        if nodes > 1:
            address = f'"${{SKYPILOT_NODE_IPS%%[[:space:]]*}}:{COORDINATOR_PORT}"'
            place = f"coordinator_address={address} num_processes={nodes} process_id=$SKYPILOT_NODE_RANK"
    resources["use_spot"] = work.is_spot
    resources["job_recovery"] = {"max_restarts_on_errors": restarts, "recover_on_exit_codes": [SIGTERM_CODE]}
    unpack = "rm -rf venv && mkdir -p files && tar -xmzf bundle.tar.gz"
    return {
        "name": work.name,
        "num_nodes": nodes,
        "resources": resources,
        "setup": f"{exports(work.variables)}{unpack} && {bundle.INSTALL_COMMAND}",
        "run": f"cd files || exit; {work.script(bundle.INSTALLED_PROGRAM, place)}",
    }
