"""The calls of gcloud, kubectl, XPK, Cluster Toolkit and sbatch that start one line of bash on every host."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.command import Call, chip_table
from maxdeck.engine.plan.hardware import GPUS_A_HOST, Slice

SAVING_SECONDS = 300  # From SIGTERM to SIGKILL.
_LONGEST_NAME = 28  # Cluster Toolkit's limit, which is the least.
_TOPOLOGY = "cloud.google.com/gke-tpu-topology"


@dataclass(frozen=True)
class Workload:
    name: str
    hardware: Slice
    script: str
    is_elastic: bool = False

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.hardware.topology))

    @property
    def chips_a_host(self) -> int:
        return self.hardware.chips // self.hardware.hosts

    @property
    def names(self) -> dict[str, Any]:
        return chip_table()[self.hardware.chip.name]


def job_name(run_name: str) -> str:
    """One that every scheduler takes. Runs whose names are cut or changed to the same text still differ."""
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", run_name) and len(run_name) <= _LONGEST_NAME:
        return run_name
    words = re.sub(r"[^a-z0-9]+", "-", run_name.lower()).lstrip("-0123456789")[: _LONGEST_NAME - 7].rstrip("-")
    return f"{words or 'run'}-{hashlib.sha256(run_name.encode(errors='replace')).hexdigest()[:6]}"


def flags(**values: object) -> list[str]:
    """Those that have a value."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value not in (None, "")]


def on_tpu_vms(work: Workload, tpu: str, program: str, zone: str, project: str) -> Call:
    """The job outlives the connection. A login shell has the user's PATH and HF_TOKEN."""
    if not re.fullmatch(r"\w[\w.@-]*", tpu):
        raise InputError(f"--tpu {tpu} is not the name of a TPU. `gcloud compute tpus tpu-vm list` shows them.")
    missing = shlex.quote(f"{program} is not installed here. Install maxdeck, or give --program.")
    found = f"command -v {shlex.quote(program)} > /dev/null || {{ echo {missing} >&2; exit 127; }}"
    detached = f"nohup setsid bash -c {shlex.quote(work.script)} >> maxdeck-{work.name}.log 2>&1 < /dev/null &"
    is_one = work.hardware.slices == 1
    options = flags(node=None if is_one else "all", worker="all", zone=zone, project=project)
    remote = f"--command=bash -lc {shlex.quote(f'{found}; {detached}')}"
    return Call(["gcloud", "compute", "tpus", "tpu-vm" if is_one else "queued-resources", "ssh", tpu, *options, remote])


def by_kubectl(work: Workload, image: str, restarts: int, secret: str, account: str, volumes: Sequence[str]) -> Call:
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
        "resources": {"limits": {"google.com/tpu": work.chips_a_host}},
    }
    claims = [{"name": f"volume-{n}", "persistentVolumeClaim": {"claimName": x[0]}} for n, x in enumerate(mounts)]
    pod = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": SAVING_SECONDS,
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
    return Call(["kubectl", "create", "--filename=-"], yaml.safe_dump(manifest, sort_keys=False, width=2**31))


def by_xpk(work: Workload, image: str, restarts: int, cluster: str, zone: str, project: str) -> Call:
    where = flags(workload=work.name, cluster=cluster, zone=zone, project=project)
    what = flags(tpu_type=f"{work.names['xpk']}-{work.topology}", num_slices=work.hardware.slices, docker_image=image)
    how = flags(max_restarts=restarts, termination_grace_period_seconds=SAVING_SECONDS, command=work.script)
    return Call(["xpk", "workload", "create", *where, *what, *how])


def by_gcluster(work: Workload, image: str, restarts: int, cluster: str, zone: str, project: str) -> Call:
    where = flags(name=work.name, cluster=cluster, location=zone, project=project)
    machine = f"{work.names['machine']}-{work.chips_a_host}t"
    what = flags(compute_type=machine, topology=work.topology, num_slices=work.hardware.slices, image=image)
    how = flags(restarts=restarts, grace_period=f"{SAVING_SECONDS}s", command=work.script)
    return Call(["gcluster", "job", "submit", *where, *what, *how])


def on_slurm(work: Workload, partition: str, time: str) -> Call:
    """One task a node. It gets SIGTERM in time to save before the time limit."""
    gpus = work.chips_a_host if work.hardware.chip.platform == "gpu" else None
    size = flags(nodes=work.hardware.hosts * work.hardware.slices, ntasks_per_node=1, gpus_per_node=gpus)
    whole_nodes = ["--exclusive", "--mem=0"] if gpus in (None, GPUS_A_HOST) else []  # The default may be one core.
    limits = flags(partition=partition, time=time, signal=f"TERM@{SAVING_SECONDS}")
    limits += ["--no-kill"] * work.is_elastic
    on_a_loss = "--kill-on-bad-exit=0 --no-kill --wait=0" if work.is_elastic else "--kill-on-bad-exit=1"
    script = f"#!/bin/bash\nexec srun {on_a_loss} --label bash -c {shlex.quote(work.script)}\n"
    return Call(["sbatch", f"--job-name={work.name}", *size, *whole_nodes, *limits], script)
