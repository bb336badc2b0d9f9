"""Builds the gcloud, kubectl, XPK, Cluster Toolkit and sbatch calls that run one line of bash on every host."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.command import ToolCall, chip_table
from maxdeck.engine.plan.hardware import GPUS_PER_HOST, Slice

TERMINATION_GRACE_SECONDS = 300  # From SIGTERM to SIGKILL: the time to save a checkpoint.
_LONGEST_NAME = 28  # Cluster Toolkit's limit, which is the strictest.
_TOPOLOGY = "cloud.google.com/gke-tpu-topology"


@dataclass(frozen=True)
class Workload:
    """Holds what a scheduler is asked to run: a name, the hardware, and the bash line for each host."""

    name: str
    hardware: Slice
    script: str
    is_elastic: bool = False

    @property
    def topology(self) -> str:
        """Returns one slice's topology, such as "4x4x8"."""
        return "x".join(map(str, self.hardware.topology))

    @property
    def chips_per_host(self) -> int:
        """Returns the number of chips on each host."""
        return self.hardware.chips // self.hardware.hosts

    @property
    def names(self) -> dict[str, Any]:
        """Returns this chip's entry in launch.yml, with its names in GKE, XPK and Cluster Toolkit."""
        return chip_table()[self.hardware.chip.name]


def job_name(run_name: str) -> str:
    """Returns a job name that every scheduler accepts. If the run's name must change, a hash keeps it unique."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", run_name) and len(run_name) <= _LONGEST_NAME:
        return run_name
    words = re.sub(r"[^a-z0-9]+", "-", run_name.lower()).lstrip("-0123456789")[: _LONGEST_NAME - 7].rstrip("-")
    return f"{words or 'run'}-{hashlib.sha256(run_name.encode(errors='replace')).hexdigest()[:6]}"


def flags(**values: object) -> list[str]:
    """Formats keywords as --flag=value, and leaves out those that are None or empty."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value not in (None, "")]


def on_tpu_vms(work: Workload, tpu: str, program: str, zone: str, project: str) -> ToolCall:
    """Returns the gcloud call that starts the job on every worker, detached from the SSH connection.

    It uses a login shell, which has the user's PATH and HF_TOKEN.
    """
    if not re.fullmatch(r"\w[\w.@-]*", tpu):
        raise InputError(f"--tpu {tpu} is not the name of a TPU. `gcloud compute tpus tpu-vm list` shows them.")
    missing = shlex.quote(f"{program} is not installed here. Install maxdeck, or give --program.")
    found = f"command -v {shlex.quote(program)} > /dev/null || {{ echo {missing} >&2; exit 127; }}"
    detached = f"nohup setsid bash -c {shlex.quote(work.script)} >> maxdeck-{work.name}.log 2>&1 < /dev/null &"
    is_one = work.hardware.slices == 1
    options = flags(node=None if is_one else "all", worker="all", zone=zone, project=project)
    remote = f"--command=bash -lc {shlex.quote(f'{found}; {detached}')}"
    return ToolCall(
        ["gcloud", "compute", "tpus", "tpu-vm" if is_one else "queued-resources", "ssh", tpu, *options, remote]
    )


def by_kubectl(
    work: Workload, image: str, restarts: int, secret: str, account: str, volumes: Sequence[str]
) -> ToolCall:
    """Returns the kubectl call that creates a JobSet, with one job per slice and one pod per host."""
    mounts = [volume.partition(":") for volume in volumes]
    if bad := [claim + colon + path for claim, colon, path in mounts if not (claim and path.startswith("/"))]:
        raise InputError(f"--volume {bad[0]} should be CLAIM:/PATH, a PersistentVolumeClaim and where to mount it.")
    container = {
        "name": "maxdeck",
        "image": image,
        "command": ["bash", "-c", work.script],
        "envFrom": [{"secretRef": {"name": secret}}] if secret else [],
        "volumeMounts": [{"name": f"volume-{n}", "mountPath": path} for n, (_, _, path) in enumerate(mounts)],
        "securityContext": {"privileged": True},
        "resources": {"limits": {"google.com/tpu": work.chips_per_host}},
    }
    claims = [{"name": f"volume-{n}", "persistentVolumeClaim": {"claimName": x[0]}} for n, x in enumerate(mounts)]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": TERMINATION_GRACE_SECONDS,
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "serviceAccountName": account,
        "nodeSelector": {"cloud.google.com/gke-tpu-accelerator": work.names["label"], _TOPOLOGY: work.topology},
        "containers": [container],
        "volumes": claims,
    }
    # A pod that fails is not replaced alone: the whole set restarts, and resumes.
    job: dict[str, Any] = {"parallelism": work.hardware.hosts, "completions": work.hardware.hosts, "backoffLimit": 0}
    if work.is_elastic:  # A pod that is lost is replaced. Only one that gives up restarts the set.
        giving_up = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [1, 2]}}
        job |= {"backoffLimit": 2**31 - 1, "podFailurePolicy": {"rules": [giving_up]}}
    job_template = {"spec": {**job, "completionMode": "Indexed", "template": {"spec": pod}}}
    pools = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    manifest = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": work.name, "annotations": pools if work.hardware.hosts > 1 else {}},
        "spec": {
            "failurePolicy": {"maxRestarts": restarts},
            "replicatedJobs": [{"name": "slice", "replicas": work.hardware.slices, "template": job_template}],
        },
    }
    return ToolCall(["kubectl", "create", "--filename=-"], yaml.safe_dump(manifest, sort_keys=False, width=2**31))


def by_xpk(work: Workload, image: str, restarts: int, cluster: str, zone: str, project: str) -> ToolCall:
    """Returns the XPK call that creates the workload."""
    where = flags(workload=work.name, cluster=cluster, zone=zone, project=project)
    what = flags(tpu_type=f"{work.names['xpk']}-{work.topology}", num_slices=work.hardware.slices, docker_image=image)
    how = flags(max_restarts=restarts, termination_grace_period_seconds=TERMINATION_GRACE_SECONDS, command=work.script)
    return ToolCall(["xpk", "workload", "create", *where, *what, *how])


def by_gcluster(work: Workload, image: str, restarts: int, cluster: str, zone: str, project: str) -> ToolCall:
    """Returns the Cluster Toolkit call that submits the workload."""
    where = flags(name=work.name, cluster=cluster, location=zone, project=project)
    machine = f"{work.names['machine']}-{work.chips_per_host}t"
    what = flags(compute_type=machine, topology=work.topology, num_slices=work.hardware.slices, image=image)
    how = flags(restarts=restarts, grace_period=f"{TERMINATION_GRACE_SECONDS}s", command=work.script)
    return ToolCall(["gcluster", "job", "submit", *where, *what, *how])


def on_slurm(work: Workload, partition: str, time: str) -> ToolCall:
    """Returns the sbatch call, with one task per node. The job gets SIGTERM in time to save before its time limit."""
    gpus = work.chips_per_host if work.hardware.chip.platform == "gpu" else None
    size = flags(nodes=work.hardware.hosts * work.hardware.slices, ntasks_per_node=1, gpus_per_node=gpus)
    whole_nodes = ["--exclusive", "--mem=0"] if gpus in (None, GPUS_PER_HOST) else []  # The default may be one core.
    limits = flags(partition=partition, time=time, signal=f"TERM@{TERMINATION_GRACE_SECONDS}")
    if work.is_elastic:
        limits.append("--no-kill")
    srun_flags = "--kill-on-bad-exit=0 --no-kill --wait=0" if work.is_elastic else "--kill-on-bad-exit=1"
    script = f"#!/bin/bash\nexec srun {srun_flags} --label bash -c {shlex.quote(work.script)}\n"
    return ToolCall(["sbatch", f"--job-name={work.name}", *size, *whole_nodes, *limits], script)
