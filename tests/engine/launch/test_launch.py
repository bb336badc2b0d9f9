"""The cloud launchers, against stand-ins that record how they were called. No real tool runs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from maxdeck.engine.config.load import load_job
from maxdeck.engine.launch.cloud import job_name
from support import HELPERS, TINY, maxdeck, refused

TOKEN = "hf_" + "x" * 30
PROMPT = "prompt=it's $(touch pwned) `touch pwned` $$HOME \\ {a}: #é\nEOF\n\x1b[31m"
JOB = [*TINY, "dataset_type=synthetic", "base_output_directory=gs://bucket/runs", "run_name=mine", PROMPT]
GKE = ["gke", "--hardware", "2xv5e-16", "--image", "registry/maxdeck:1"]
PLACE = ["--zone", "z", "--project", "p"]
# From each tool's reference: gcloud's and Slurm's manuals, and the parsers of XPK and Cluster Toolkit (June 2026).
DOCUMENTED = {
    "gcloud compute tpus tpu-vm ssh pod": "command internal-ip output-directory plain project ssh-flag worker zone",
    "gcloud compute tpus queued-resources ssh pod": "batch-size command internal-ip node project worker zone",
    "kubectl create": "context dry-run filename namespace validate",
    "xpk workload create": "cluster command device-type docker-image env max-restarts num-nodes num-slices priority "
    "project storage termination-grace-period-seconds tpu-type workload zone",
    "gcluster job submit": "cluster command compute-type grace-period image location mount name num-nodes num-slices "
    "project queue restarts service-account topology",
    "sbatch": "account exclusive gpus-per-node job-name mem nodes ntasks-per-node partition qos signal time",
}
LAUNCHES = {
    "tpu-vm": (["tpu-vm", "--tpu", "pod", "--hardware", "v6e-16", *PLACE], {"worker": "all", "zone": "z"}),
    "slices": (["tpu-vm", "--tpu", "pod", "--hardware", "2xv6e-16"], {"worker": "all", "node": "all"}),
    "kubectl": ([*GKE, "--option=--namespace=ml"], {"filename": "-", "namespace": "ml"}),
    "xpk": ([*GKE, "--tool", "xpk", "--cluster", "c", *PLACE], {"tpu-type": "v5litepod-4x4", "num-slices": "2"}),
    "gcluster": (
        [*GKE, "--tool", "gcluster", "--cluster", "c", *PLACE],
        {"compute-type": "ct5lp-hightpu-4t", "topology": "4x4", "location": "z"},
    ),
    "slurm": (["slurm", "--hardware", "h100-16", "--time", "1:00:00"], {"nodes": "2", "gpus-per-node": "8"}),
}


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    record = 'cat > "$0.input"; env > "$0.env"; printf "%s\\0" "$@" > "$0.part"; mv "$0.part" "$0.arguments"'
    scripts = dict.fromkeys(("gcloud", "kubectl", "xpk", "gcluster", "sbatch", "program"), record)
    scripts["srun"] = '[ "$1 $2" = "--kill-on-bad-exit=1 --label" ] && shift 2 && exec "$@"'
    Path("bin").mkdir()
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HF_TOKEN", raising=False)


def called(tool):
    return Path(f"bin/{tool}.arguments").read_text().split("\0")[:-1], Path(f"bin/{tool}.input").read_text()


def pod_of(manifest):
    return manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


def launch(name, *job):
    """Runs what the tool was given as a host would. Returns the output, the tool's words and its flags."""
    result = maxdeck("launch", *LAUNCHES[name][0], *job, "--yes", "--program", Path("bin/program").resolve())
    (tool,) = [path.stem for path in Path("bin").glob("*.arguments")]
    arguments, given = called(tool)
    flags = dict(argument[2:].partition("=")[::2] for argument in arguments if argument.startswith("--"))
    script = pod_of(yaml.safe_load(given))["containers"][0]["command"][2] if tool == "kubectl" else flags.get("command")
    if tool not in ("gcloud", "sbatch"):
        assert not re.search(r"\n|\$[$(]", script)  # XPK pastes it into YAML, and Kubernetes expands those.
    subprocess.run(["bash", "-c", script or given], check=True, stdin=subprocess.DEVNULL)
    deadline = time.monotonic() + 30
    while not Path("bin/program.arguments").exists():  # On a TPU VM it is detached.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result, " ".join([tool, *(word for word in arguments if not word.startswith("--"))]), flags


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_job_reaches_the_hosts_word_for_word_and_its_token_is_not_shown(name):
    result, words, flags = launch(name, *JOB, f"hf_access_token={TOKEN}")
    assert flags.keys() <= set(DOCUMENTED[words].split()) and LAUNCHES[name][1].items() <= flags.items()
    assert called("program")[0] == ["train", "--", *JOB] and not Path("pwned").exists()
    assert "maxdeck monitor gs://bucket/runs/mine" in result.out and "\x1b" not in result.out
    assert TOKEN not in result.out + result.err + str(called(words.split()[0]))
    is_in_variables = f"HF_TOKEN={TOKEN}" in Path(f"bin/{words.split()[0]}.env").read_text()
    assert is_in_variables if name == "slurm" else "is not sent" in result.err and not is_in_variables


def test_a_config_file_travels_with_the_command():
    Path("parent.yml").write_text(f"model_name: gpt3-52k\nhf_access_token: {TOKEN}\nlearning_rate: 3e-4\n")
    Path("job.yml").write_text('base_config: parent.yml\ndataset_type: synthetic\nprompt: "a: $b\\n"\n')
    keys = ["base_output_directory=/shared", "steps=7"]
    result, _, flags = launch("gcluster", "job.yml", *keys)
    (_, _, path, *sent), settings = called("program")
    shown = [sys.executable, "-P", "-m", "maxdeck", "config", "show", path, *sent]
    there = subprocess.run(shown, input=settings, capture_output=True, text=True, check=True).stdout
    assert there == maxdeck("config", "show", "job.yml", *keys, sent[-1]).out and TOKEN not in flags["command"]
    assert f"monitor /shared/{load_job([path.replace('/dev/stdin', 'job.yml'), *sent]).run.run_name}" in result.out


def test_a_teachers_token_is_not_sent_either():
    Path("job.yml").write_text(f"model_name: gpt3-52k\nteacher_overrides: {{hf_access_token: {TOKEN}}}\n")
    keys = ["base_output_directory=/shared", "dataset_type=synthetic", f"teacher_overrides.hf_access_token={TOKEN}"]
    result, _, flags = launch("gcluster", "job.yml", *keys)
    assert "gpt3-52k" in flags["command"] and TOKEN not in flags["command"] + result.out + result.err


def schema_problems(value, schema, path=""):
    kinds = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}
    for item in value if isinstance(value, list) else [value]:
        yield from (f"{path} lacks {name}" for name in schema[path]["required"] if name not in item)
        for name, inner in item.items():
            if type(inner) is not kinds.get(schema[path]["fields"].get(name)):
                yield f"{path}.{name}"
            elif f"{path}.{name}" in schema:
                yield from schema_problems(inner, schema, f"{path}.{name}")


def test_the_manifest_has_only_the_fields_of_a_jobset():
    extras = ["--secret", "tokens", "--service-account", "trainer", "--volume", "corpus:/data"]
    maxdeck("launch", *GKE, *JOB, *extras, "--yes")
    manifest = yaml.safe_load(called("kubectl")[1])
    schema, pod = yaml.safe_load((HELPERS / "jobset_fields.yml").read_text()), pod_of(manifest)
    assert list(schema_problems(manifest, schema)) == []
    (slices,), (container,) = manifest["spec"]["replicatedJobs"], pod["containers"]
    assert (slices["replicas"], slices["template"]["spec"]["parallelism"]) == (2, 4)
    assert [*pod["nodeSelector"].values()] == ["tpu-v5-lite-podslice", "4x4"]
    assert container["resources"]["limits"] == {"google.com/tpu": 4} and pod["serviceAccountName"] == "trainer"
    assert container["envFrom"] == [{"secretRef": {"name": "tokens"}}]
    assert container["volumeMounts"] == [{"name": pod["volumes"][0]["name"], "mountPath": "/data"}]
    container["imagePolicy"], pod["hostNetwork"] = "Always", "true"
    assert len(list(schema_problems(manifest, schema))) == 2


def test_an_elastic_job_outlives_a_pod_or_a_node():
    maxdeck("launch", *GKE, *JOB, "elastic_enabled=true", "--yes")
    manifest = yaml.safe_load(called("kubectl")[1])
    assert list(schema_problems(manifest, yaml.safe_load((HELPERS / "jobset_fields.yml").read_text()))) == []
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert job["backoffLimit"] > 10**6 and job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"] == [1, 2]
    maxdeck("launch", *LAUNCHES["slurm"][0], *JOB, "elastic_enabled=true", "--yes")
    arguments, script = called("sbatch")
    assert "--no-kill" in arguments and "srun --kill-on-bad-exit=0 --no-kill --wait=0 " in script


def test_nothing_runs_unasked_and_a_tool_that_fails_or_is_missing_is_named(monkeypatch):
    assert "kind: JobSet" in maxdeck("launch", *GKE, *JOB, "--dry-run").out
    assert "process_id=2" in maxdeck("launch", "local", "-n", 3, "--dry-run").out
    assert "Give --yes" in maxdeck("launch", *GKE, *JOB, code=2).err
    assert not [*Path("bin").glob("*.arguments")] and not Path("runs").exists()
    Path("bin/kubectl").write_text("#!/bin/sh\nexit 3\n")
    failed = maxdeck("launch", *GKE, *JOB, "--yes", code=1)
    assert "kubectl failed, with exit code 3" in failed.err and "monitor" not in failed.out
    monkeypatch.setenv("PATH", "")
    assert "kubectl is not on PATH" in maxdeck("launch", *GKE, *JOB, "--yes", code=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*GKE, *JOB, "base_output_directory=runs"], "each host's own disk"),
        ([*GKE, *JOB, "base_output_directory=/data2", "--volume", "c:/data"], "each host's own disk"),
        (["tpu-vm", "--tpu", "pod", "--hardware", "v6e-16"], "each host's own disk"),
        (["tpu-vm", "--tpu=--plain", "--hardware", "v6e-16", *JOB], "not the name of a TPU"),
        ([*GKE, *JOB, "--hardware", "v6e-17"], "The nearest are"),
        ([*GKE, *JOB, "--hardware", "h100-8"], "is for TPUs"),
        ([*GKE, *JOB, "ici_tensor_parallelism=3"], "16 device"),
        ([*GKE, *JOB, "hardware=cpu"], "unused"),
        ([*GKE, *JOB, "--volume", "corpus"], "CLAIM:/PATH"),
        ([*GKE, *JOB, "--tool", "xpk"], "needs --cluster"),
        ([*GKE, *JOB, "--tool", "gcluster", "--secret", "s"], "are for kubectl"),
        ([*GKE, *JOB, "--tool", "gcluster", "elastic_enabled=true"], "use --tool kubectl"),
        ([*GKE, *JOB, "--zone", "z"], "kubectl has no"),
        ([*GKE, *JOB, f"prompt={TOKEN}"], "token would be shown"),
        ([*GKE, *JOB, f"--option=--env=HF_TOKEN={TOKEN}"], "token would be shown"),
        (["local", "simulate_devices=3"], "cannot share 3"),
        (["local", "skip_jax_distributed_system=true"], "A launcher joins the hosts"),
    ],
)
def test_bad_launches(arguments, message):
    assert message in refused("launch", *arguments, "--dry-run")


def test_any_run_has_a_name_that_schedulers_take():
    names = [job_name(name) for name in ("mine", "Mine", "007", "é", "llama3.1-8b", "a" * 40, "a" * 41, "a-")]
    assert names[0] == "mine" and len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,26}[a-z0-9]", name) for name in names)
