"""`launch gke` against a real kube-apiserver with JobSet's definition, and Kubernetes' own Job controller.

There is no JobSet controller and no node. So the tests create a slice's Job from its template, and end its pods.
"""

import json
import re

import pytest
import yaml
from daemons import eventually, kubernetes, output_of
from launching import LONG_JOB, listed, use_own_records

from processes import started
from support import maxdeck

pytestmark = pytest.mark.slow
LAUNCH = ["launch", "gke", *LONG_JOB, "base_output_directory=/data/runs", "--volume=corpus:/data", "--image=maxdeck:1"]
EVERY_OPTION = ["--spot", "--secret=tokens", "--service-account=trainer", "--scratch=30", "--env=A=$(B)"]
EVERY_OPTION += ["--label=kueue.x-k8s.io/queue-name=main", "--selector=cloud.google.com/reservation-name=r"]
EVERY_OPTION += ["--toleration=team=ml:NoSchedule", "--toleration=drain"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as config:
        yield config


@pytest.fixture(autouse=True)
def cluster(server, tmp_path, monkeypatch):
    use_own_records(monkeypatch, tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(server))
    monkeypatch.setenv("KUBECACHEDIR", str(server.parent / "cache"))
    yield
    kubectl("delete", "jobsets,jobs,configmaps,nodes", "--all")
    kubectl("delete", "pods", "--all", "--force")


def kubectl(*arguments, given=None):
    return output_of("kubectl", *arguments, input=given and json.dumps(given))


def get(*names):
    return json.loads(kubectl("get", *names, "--output=json"))


def submit(*options, code=0):
    return maxdeck(*LAUNCH, *options, "--option=--validate=strict", "--yes", "--no-wait", code=code)


def create_job():
    """Does as JobSet's controller would for the first slice. The server checks a Job far beyond the JobSet's schema."""
    spec = get("jobset", "mine")["spec"]["replicatedJobs"][0]["template"]["spec"]
    spec["template"].setdefault("metadata", {}).setdefault("labels", {})["jobset.sigs.k8s.io/jobset-name"] = "mine"
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "mine-slice-0"}, "spec": spec}
    kubectl("create", "--validate=strict", "--filename=-", given=job)
    eventually(lambda: len(get("pods")["items"]) == spec["parallelism"])
    return sorted(pod["metadata"]["name"] for pod in get("pods")["items"])


def set_status(kind, name, status):
    kubectl("patch", kind, name, "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}")


def end_pod(name, code, *conditions):
    container = {"name": "maxdeck", "image": "maxdeck:1", "imageID": "", "ready": False, "restartCount": 0}
    status = {"phase": "Failed", "containerStatuses": [container | {"state": {"terminated": {"exitCode": code}}}]}
    set_status("pod", name, status | {"conditions": [{"type": each, "status": "True"} for each in conditions]})


@pytest.mark.parametrize(
    "options",
    [["--hardware=v6e-1"], ["--hardware=2xv5p-16", *EVERY_OPTION], ["--hardware=2xtpu7x-16", "elastic_enabled=true"]],
    ids=["plain", "every-option", "elastic"],
)
def test_the_server_accepts_the_manifests_and_their_pods(options):
    submit(*options)
    assert create_job() and get("configmap", "mine-maxdeck-files")["binaryData"]


def test_the_server_would_refuse_an_unknown_field():
    printed = maxdeck(*LAUNCH, "--hardware=v6e-16", "--dry-run").out.partition("<<'EOF'\n")[2].removesuffix("EOF\n")
    *_, manifest = yaml.safe_load_all(printed.replace("hostNetwork", "hostNetworks"))
    with pytest.raises(AssertionError, match="unknown field"):
        kubectl("create", "--validate=strict", "--filename=-", given=manifest)


@pytest.mark.parametrize(
    ("code", "conditions", "action"),
    [
        (137, ["DisruptionTarget"], "RestartJobSetAndIgnoreMaxRestarts"),
        (143, [], "RestartJobSetAndIgnoreMaxRestarts"),
        (2, [], "FailJobSet"),
        (1, [], None),
    ],
    ids=["preempted", "beside-a-preempted-host", "bad-input", "failure"],
)
def test_the_job_controllers_verdict_selects_the_right_restart_rule(code, conditions, action):
    submit("--hardware=v6e-16")
    end_pod(create_job()[1], code, *conditions)
    verdict = eventually(lambda: get("job", "mine-slice-0")["status"].get("conditions"))[0]
    matching = (
        rule["action"]
        for rule in get("jobset", "mine")["spec"]["failurePolicy"]["rules"]
        if verdict["reason"] in rule["onJobFailureReasons"]
        and any(re.search(pattern, verdict["message"]) for pattern in rule["onJobFailureMessagePatterns"])
    )
    assert next(matching, None) == action


def test_a_job_is_launched_again_once_it_has_ended_and_stop_leaves_nothing():
    submit("--hardware=v6e-16")
    first = get("jobset", "mine")["metadata"]["uid"]
    assert listed()["mine"]["state"] == "waiting" and "already waiting" in submit("--hardware=v6e-16", code=2).err
    failed = {"type": "Failed", "status": "True", "reason": "ReachedMaxRestarts", "message": "too many restarts"}
    set_status("jobset", "mine", {"conditions": [failed | {"lastTransitionTime": "2026-01-01T00:00:00Z"}]})
    assert listed()["mine"]["detail"] == "too many restarts"
    submit("--hardware=v6e-16")
    assert get("jobset", "mine")["metadata"]["uid"] != first
    maxdeck("launch", "stop", "mine")
    assert not get("jobsets,configmaps")["items"] and not listed()


def test_a_launch_says_why_its_pods_wait_and_fails_with_the_one_that_has_bad_input():
    with started(*LAUNCH, "--hardware=v6e-16", "--yes") as launcher:
        eventually(lambda: get("jobsets")["items"])
        pods = create_job()
        set_status("pod", pods[0], {"conditions": [{"type": "PodScheduled", "status": "False", "message": "No TPU."}]})
        assert any("waiting (No TPU.)" in line for line in launcher.stderr)
        end_pod(pods[2], 2)
        assert f"The last lines of {pods[2]}" in launcher.stderr.read() and launcher.wait() == 2
    assert not get("jobsets")["items"]


def test_a_slice_of_eight_is_asked_for_as_its_nodes_are_built():
    labels = {"cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice", "cloud.google.com/gke-tpu-topology": "2x4"}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node", "labels": labels}}
    kubectl("create", "--filename=-", given=node | {"status": {"capacity": {"google.com/tpu": "4"}}})
    submit("--hardware=v6e-8")
    assert len(create_job()) == 2
