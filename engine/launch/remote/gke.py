"""Launches a job as a JobSet through kubectl, XPK or Cluster Toolkit, and follows and stops it with kubectl."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Literal

import yaml

from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.launch.command import quote
from maxdeck.engine.launch.remote import jobset
from maxdeck.engine.launch.remote.files import describe_files
from maxdeck.engine.launch.remote.jobset import JobSetOptions, Manifest
from maxdeck.engine.launch.remote.submission import (
    TERMINATION_GRACE_SECONDS,
    JobStatus,
    Submission,
    SubmittedJob,
    WorkerLog,
)
from maxdeck.engine.launch.remote.tools import QUERY_SECONDS, ToolCall, ask_tool, flags
from maxdeck.engine.launch.remote.workload import Workload
from maxdeck.engine.notices import notice

_CHIPS_PER_POOL_HOST = 4  # In the node pools that XPK and Cluster Toolkit build, also for a slice of eight.
_CREATE_ONLY = re.compile(r"--(dry-run|validate|field-manager|save-config|output|warnings-as-errors)\b|-o")


class JobSetJob(SubmittedJob):
    """Refers to a JobSet in one cluster and namespace."""

    kind: Literal["jobset"] = "jobset"
    name: str
    kubectl: list[str]  # The program, with the flags that choose the cluster.

    def status(self) -> JobStatus:
        """Returns the JobSet's state, with the reason if its pods are waiting."""
        printed = ask_tool(*self.kubectl, "get", "jobset", self.name, "--ignore-not-found", "--output=json")
        if not printed.strip():
            return JobStatus("ended")
        conditions = _true_conditions(json.loads(printed))
        if "Completed" in conditions:
            return JobStatus("done")
        if "Failed" in conditions:
            return JobStatus("failed", conditions["Failed"])
        if "Suspended" in conditions:
            return JobStatus("waiting", "suspended, as in a queue")
        pods = self._pods()
        if not any(pod["status"].get("phase") in ("Running", "Failed") for pod in pods):
            return JobStatus("waiting", next(filter(None, map(_why_waiting, pods)), "" if pods else "no pods yet"))
        return JobStatus("running")

    def logs(self, lines: int) -> list[WorkerLog]:
        """Returns the end of each pod's log. A restart deletes the pods, and with them the earlier logs."""

        def read(pod: Manifest) -> WorkerLog:
            name = pod["metadata"]["name"]
            container = pod["spec"]["containers"][0]["name"]
            states = (x["state"] for x in pod["status"].get("containerStatuses", ()) if x["name"] == container)
            code = next((state["terminated"]["exitCode"] for state in states if "terminated" in state), None)
            try:
                text = ask_tool(*self.kubectl, "logs", name, f"--container={container}", f"--tail={lines}")
            except JobError as error:  # The pod has not started, or its node has gone.
                text = _why_waiting(pod) or str(error)
            return WorkerLog(name, text, code)

        with ThreadPoolExecutor(16) as threads:
            return [*threads.map(read, self._pods())]

    def stop(self) -> None:
        """Deletes the JobSet and its files, and waits until its pods have saved and gone. The node pools stay."""
        objects = (f"jobset/{self.name}", f"configmap/{jobset.config_map_name(self.name)}")
        delete = ("delete", *objects, "--ignore-not-found", "--cascade=foreground")
        ask_tool(*self.kubectl, *delete, seconds=TERMINATION_GRACE_SECONDS + QUERY_SECONDS)

    def _pods(self) -> list[Manifest]:
        selector = f"--selector=jobset.sigs.k8s.io/jobset-name={self.name}"
        pods = json.loads(ask_tool(*self.kubectl, "get", "pods", selector, "--output=json"))["items"]
        return sorted(pods, key=lambda pod: [*map(int, re.findall(r"-(\d+)(?=-)", pod["metadata"]["name"]))])


def _true_conditions(found: Manifest) -> dict[str, str]:
    conditions = found.get("status", {}).get("conditions", ())
    return {each["type"]: each.get("message", "") for each in conditions if each["status"] == "True"}


def _why_waiting(pod: Manifest) -> str:
    """Returns why a pod has no node, or why its container has not started, such as an image that cannot be pulled."""
    status = pod["status"]
    unscheduled = [x for x in status.get("conditions", ()) if (x["type"], x["status"]) == ("PodScheduled", "False")]
    waiting = [x["state"]["waiting"] for x in status.get("containerStatuses", ()) if "waiting" in x["state"]]
    return next((x.get("message") or x.get("reason", "") for x in [*unscheduled, *waiting]), "")


def _job_in_current_cluster(name: str, options: Sequence[str]) -> JobSetJob:
    """Refers to a JobSet by the context's name, so that a later change of context does not lead to another cluster."""
    kubectl = ["kubectl", *(option for option in options if not _CREATE_ONLY.match(option))]
    context = json.loads(ask_tool(*kubectl, "config", "view", "--output=json")).get("current-context")
    return JobSetJob(name=name, kubectl=[kubectl[0], *flags(context=context), *kubectl[1:]])


def by_kubectl(
    work: Workload,
    image: str,
    *,
    program: str,
    restarts: int,
    shape: JobSetOptions,
    options: Sequence[str],
    asks_cluster: bool,
) -> Submission:
    """Returns the submission of the manifests. With `asks_cluster`, the nodes say how a slice of eight is built."""
    _check(work, shape.secret)
    work.require_shared_folder(*(path.rstrip("/") + "/" for _, path in shape.mounts))
    if work.hardware.topology == (2, 4) and not shape.chips_per_host:
        shape = replace(shape, chips_per_host=_chips_per_node(work, options) if asks_cluster else 0)
        if not shape.chips_per_host:
            notice("This asks for one host of 8 chips. If the pool has two hosts of 4, give --chips-per-host 4.")
    objects = jobset.manifests(work, image, program, restarts, shape)
    call = ToolCall(
        ["kubectl", "create", "--filename=-", *options], yaml.safe_dump_all(objects, sort_keys=False, width=2**31)
    )

    files = f"# Ships {describe_files(work.files)}\n" if work.files else ""

    def submit() -> JobSetJob:
        job = _job_in_current_cluster(work.name, options)
        job.stop()  # A JobSet that has ended keeps its name.
        call.run()
        return job

    return Submission("kubectl", files + str(call), submit, lambda: _job_in_current_cluster(work.name, options))


def _chips_per_node(work: Workload, options: Sequence[str]) -> int:
    """Returns the chips on each node of the slice's pool, or 0 if it has no nodes now or they may not be listed."""
    kubectl = _job_in_current_cluster(work.name, options).kubectl
    selector = ",".join(map("=".join, jobset.node_labels(work).items()))
    try:
        nodes = json.loads(ask_tool(*kubectl, "get", "nodes", f"--selector={selector}", "--output=json"))["items"]
    except JobError:
        return 0
    return max((int(node["status"].get("capacity", {}).get("google.com/tpu", 0)) for node in nodes), default=0)


def by_cluster_tool(
    work: Workload,
    image: str,
    tool: str,
    *,
    program: str,
    restarts: int,
    cluster: str,
    zone: str,
    project: str,
    options: Sequence[str],
) -> Submission:
    """Returns the submission through XPK or Cluster Toolkit, which also point kubectl at the job's cluster."""
    _check(work)
    work.require_shared_folder("/")
    hardware = work.hardware
    if work.is_elastic:
        raise InputError(f"{tool} restarts every slice when one is lost. For elastic_enabled=true, use --tool kubectl.")
    if work.files:
        notice(f"{tool} ships no files, so the image's working directory must have {describe_files(work.files)}.")
    topology = jobset.topology(work)
    if tool == "xpk":
        if not cluster:
            raise InputError("xpk needs --cluster.")
        if hardware.chip.name == "v5e" and hardware.chips < 8:
            raise InputError(f"XPK has no {hardware.name}. Use v5e-8 or more, or --tool kubectl.")
        arguments = [
            "xpk",
            "workload",
            "create",
            *flags(workload=work.name, cluster=cluster, zone=zone, project=project),
        ]
        arguments += flags(tpu_type=f"{work.names['xpk']}-{topology}", num_slices=hardware.slices, docker_image=image)
        arguments += flags(max_restarts=restarts, termination_grace_period_seconds=TERMINATION_GRACE_SECONDS)
    else:
        machine = f"{work.names['machine']}-{min(hardware.chips, _CHIPS_PER_POOL_HOST)}t"
        arguments = [
            "gcluster",
            "job",
            "submit",
            *flags(name=work.name, cluster=cluster, location=zone, project=project),
        ]
        arguments += flags(compute_type=machine, topology=topology, num_slices=hardware.slices, image=image)
        arguments += flags(restarts=restarts, grace_period=f"{TERMINATION_GRACE_SECONDS}s")
    call = ToolCall([*arguments, f"--command={work.script(quote(program))}", *options])

    def submit() -> JobSetJob:
        call.run()
        return _job_in_current_cluster(work.name, ())

    return Submission(tool, str(call), submit, lambda: None)


def _check(work: Workload, secret: str = "") -> None:
    work.require_tpu()
    work.require_mesh(work.hosts)
    work.note_paths_on_hosts()
    if work.secrets and not secret:
        notice(f"Not sending {', '.join(work.secrets)}. Keep tokens in a Secret, which kubectl's --secret names.")
