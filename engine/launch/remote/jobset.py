"""Builds the Kubernetes objects of a job: a JobSet with one Job per slice, and a ConfigMap with the user's files."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.command import quote
from maxdeck.engine.launch.remote.files import archive, refuse_secrets_in, too_large
from maxdeck.engine.launch.remote.submission import BAD_INPUT_CODE, SIGTERM_CODE, TERMINATION_GRACE_SECONDS
from maxdeck.engine.launch.remote.workload import Workload

Manifest = dict[str, Any]
CONTAINER = "maxdeck"
MAX_ARCHIVE_BYTES = 10**6  # A ConfigMap holds 1 MiB.
KEPT_SECONDS = 7 * 24 * 3600  # How long a JobSet that has ended, and so its logs, stay in the cluster.
DEFAULT_SCRATCH_GIB = 20  # A node with a 100 GB boot disk has about twice this to allocate.
_SCRATCH = "/scratch"
_SPOT = "cloud.google.com/gke-spot"


@dataclass(frozen=True)
class JobSetOptions:
    """Holds the options of `launch gke` that shape the manifest. An empty one is not set."""

    secret: str = ""
    service_account: str = ""
    volumes: Sequence[str] = ()
    labels: Sequence[str] = ()
    selectors: Sequence[str] = ()
    tolerations: Sequence[str] = ()
    scratch_gib: int | None = None
    chips_per_host: int | None = None

    @property
    def mounts(self) -> list[tuple[str, str]]:
        """Returns each volume's claim and path."""
        for volume in self.volumes:
            if not re.fullmatch(r"[^:]+:/.*", volume):
                raise InputError(f"--volume {volume} should be CLAIM:/PATH, a PersistentVolumeClaim and its path.")
        return [(claim, path) for claim, _, path in (volume.partition(":") for volume in self.volumes)]


def topology(work: Workload) -> str:
    """Returns one slice's topology, such as "4x4x8"."""
    return "x".join(map(str, work.hardware.topology))


def node_labels(work: Workload) -> dict[str, str]:
    """Returns the labels by which GKE marks the nodes of such a slice."""
    return {
        "cloud.google.com/gke-tpu-accelerator": work.names["label"],
        "cloud.google.com/gke-tpu-topology": topology(work),
    }


def manifests(work: Workload, image: str, program: str, restarts: int, options: JobSetOptions) -> list[Manifest]:
    """Returns the job's objects, in the order in which they are created."""
    hardware = work.hardware
    chips = options.chips_per_host or hardware.chips // hardware.hosts
    if hardware.chips % chips:
        raise InputError(f"Hosts of {chips} chips cannot make up {hardware.name}. Change --chips-per-host.")
    hosts = hardware.chips // chips
    labels = _pairs("--label", options.labels)
    pod = {"metadata": _pod_metadata(labels, options), "spec": _pod(work, image, program, chips, options)}
    job = {
        "parallelism": hosts,
        "completions": hosts,
        "completionMode": "Indexed",
        **_job_policy(work),
        "template": pod,
    }
    one_pool_each = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": work.name, "labels": {**labels}, "annotations": one_pool_each if hosts > 1 else {}},
        "spec": {
            "ttlSecondsAfterFinished": KEPT_SECONDS,
            "failurePolicy": _restart_policy(restarts),
            "replicatedJobs": [{"name": "slice", "replicas": hardware.slices, "template": {"spec": job}}],
        },
    }
    return [_config_map(work), jobset] if work.files else [jobset]


def config_map_name(job_name: str) -> str:
    """Returns the name of the ConfigMap that holds a job's files."""
    return f"{job_name}-maxdeck-files"


def _config_map(work: Workload) -> Manifest:
    refuse_secrets_in(work.files, work.secrets)
    is_hopeless = sum(work.files.values()) > 100 * MAX_ARCHIVE_BYTES  # Not worth compressing.
    content = b"" if is_hopeless else archive({name: Path(name) for name in work.files})
    if is_hopeless or len(content) > MAX_ARCHIVE_BYTES:
        raise too_large(work.files, "1 MB after compression")
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": config_map_name(work.name)},
        "binaryData": {"files.tar.gz": base64.b64encode(content).decode()},
    }


def _job_policy(work: Workload) -> Manifest:
    """Returns when a slice's Job fails. The rule that matches puts its cause in the message that the JobSet reads."""
    disrupted = {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}

    def fail_on(*codes: int) -> Manifest:
        return {"action": "FailJob", "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [*codes]}}

    if work.is_elastic:  # A pod that is lost is replaced. Only one that gives up fails the Job.
        rules = [{"action": "Ignore", **disrupted}, fail_on(1, BAD_INPUT_CODE)]
        return {"backoffLimit": 2**31 - 1, "podFailurePolicy": {"rules": rules}}
    # The other hosts of a preempted one save and exit as if they had had its SIGTERM.
    rules = [{"action": "FailJob", **disrupted}, fail_on(BAD_INPUT_CODE, SIGTERM_CODE)]
    return {"backoffLimit": 0, "podFailurePolicy": {"rules": rules}}


def _restart_policy(restarts: int) -> Manifest:
    def rule(name: str, action: str, *patterns: str) -> Manifest:
        causes = {"onJobFailureReasons": ["PodFailurePolicy"], "onJobFailureMessagePatterns": [*patterns]}
        return {"name": name, "action": action, **causes}

    preempted = ("has condition DisruptionTarget", f"exit code {SIGTERM_CODE} ")
    return {
        "maxRestarts": restarts,
        "restartStrategy": "BlockingRecreate",  # The old pods must release the run before the new ones start.
        "rules": [
            rule("badInput", "FailJobSet", f"exit code {BAD_INPUT_CODE} "),
            rule("preempted", "RestartJobSetAndIgnoreMaxRestarts", *preempted),
        ],
    }


def _pod_metadata(labels: dict[str, str], options: JobSetOptions) -> Manifest:
    # A claim may be backed by a bucket, which GKE mounts only in a pod that asks for its gcsfuse sidecar.
    sidecar = {"gke-gcsfuse/volumes": "true"} if options.volumes else {}
    return {"labels": labels, "annotations": sidecar}


def _pod(work: Workload, image: str, program: str, chips: int, options: JobSetOptions) -> Manifest:
    volumes: dict[str, tuple[str, Manifest]] = {
        "shared-memory": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),
        "scratch": (_SCRATCH, {"emptyDir": {}}),
    }
    for index, (claim, path) in enumerate(options.mounts):
        volumes[f"volume-{index}"] = (path, {"persistentVolumeClaim": {"claimName": claim}})
    script = work.script(quote(program))
    if work.files:
        volumes["files"] = ("/maxdeck-files", {"configMap": {"name": config_map_name(work.name)}})
        unpack = f"mkdir -p {_SCRATCH}/files && cd {_SCRATCH}/files && tar -xmzf /maxdeck-files/files.tar.gz"
        script = f"{unpack} || exit; {script}"
    container = {
        "name": CONTAINER,
        "image": image,
        "command": ["bash", "-c", script],
        "env": [{"name": "XDG_CACHE_HOME", "value": f"{_SCRATCH}/cache"}, {"name": "TMPDIR", "value": _SCRATCH}],
        "envFrom": [{"secretRef": {"name": options.secret}}] if options.secret else [],
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "securityContext": {"privileged": True},
        "resources": {
            "requests": {"ephemeral-storage": f"{options.scratch_gib or DEFAULT_SCRATCH_GIB}Gi"},
            "limits": {"google.com/tpu": chips},
        },
    }
    spot = [f"{_SPOT}=true"] if work.is_spot else []
    # Workload Identity does not reach a pod on the host's network, which acts as its node.
    identity = (
        {"serviceAccountName": options.service_account}
        if options.service_account
        else {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    )
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": TERMINATION_GRACE_SECONDS,
        **identity,
        "nodeSelector": node_labels(work) | _pairs("--selector", [*spot, *options.selectors]),
        "tolerations": [*map(_toleration, ["google.com/tpu", *spot, *options.tolerations])],
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }


def _pairs(flag: str, given: Sequence[str]) -> dict[str, str]:
    for text in given:
        if not re.fullmatch(r"[\w./-]+=[\w.-]{0,63}", text, re.ASCII):
            raise InputError(f"{flag} {text} should be KEY=VALUE, of letters, digits, dots, dashes and underscores.")
    return {key: value for key, _, value in (text.partition("=") for text in given)}


def _toleration(text: str) -> Manifest:
    if not (found := re.fullmatch(r"([\w./-]+)(?:=([\w.-]+))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text)):
        raise InputError(f"--toleration {text} should be KEY[=VALUE][:EFFECT], as `kubectl taint` writes a taint.")
    key, value, effect = found.groups()
    match = {"operator": "Equal", "value": value} if value else {"operator": "Exists"}
    return {"key": key, **match, **({"effect": effect} if effect else {})}
