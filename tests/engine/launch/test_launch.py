"""The launchers, against stand-ins that record how they were called. The test_real_* files use the real programs."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from daemons import eventually
from launching import TOKEN, listed, use_own_records

from maxdeck.engine.launch.remote.bundle import requirements
from maxdeck.engine.launch.remote.workload import job_name
from support import TINY, maxdeck, refused

PROMPT = "prompt=it's $(touch pwned) `touch pwned` $$HOME \\ {a}: #é\nEOF\n\x1b[31m"
JOB = [*TINY, "dataset_path=data.jsonl", "base_output_directory=/no/such/mount", "run_name=mine", PROMPT]
BUCKET = "base_output_directory=gs://bucket/runs"  # Only for dry runs, which do not open it.
GKE = ["gke", "--hardware=2xv5e-16", "--image=registry/maxdeck:1"]
SKY = ["sky", "--hardware=v6e-16"]
SSH = ["ssh", "--hosts=one,two", "--hardware=h100-16", "--coordinator=one:1234"]
TPU_VM = ["tpu-vm", "--tpu=pod", "--hardware=v5p-16"]
SLURM = ["slurm", "--hardware=h100-16"]
RECORD = 'cat > "$0.input"; env > "$0.env"; printf "%s\\0" "$@" > "$0.part"; mv "$0.part" "$0.arguments"'
STAND_INS = {
    **dict.fromkeys(("xpk", "gcluster", "program"), RECORD),
    "kubectl": f'case "$*" in create*) {RECORD};; *"config view"*) echo {{}};; esac',
    "sbatch": f"{RECORD}; echo 7",
    "squeue": "",
    "scontrol": "",
    "srun": 'shift 3 && exec "$@"',
    # It runs the command here, with a home folder for each destination.
    "ssh": 'echo "$*" >> "$0.calls"; export HOME=$PWD/${@: -2:1}; mkdir -p "$HOME"; cd; exec bash -c "${@: -1}"',
    # The lines have the form of gcloud's own.
    "gcloud": 'echo "$*" >> "$0.calls"; [ "${@: -1}" != --dry-run ] || for host in one two; do\n'
    'echo "ssh -T -i /my keys/google -o CheckHostIP=no -o HostKeyAlias=tpu.1-$host $host -- true"; done',
}


@pytest.fixture(autouse=True)
def stand_ins(tmp_path, monkeypatch):
    use_own_records(monkeypatch, tmp_path)
    Path("bin").mkdir()
    for name, script in STAND_INS.items():
        stand_in(name, script)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr("maxdeck.engine.launch.remote.starting.POLL_SECONDS", 0.01)


def stand_in(name, script):
    Path("bin", name).write_text(f"#!/bin/bash\n{script}\n")
    Path("bin", name).chmod(0o755)
    return f"--program={Path('bin', name).absolute()}"


def called(tool):
    eventually(Path(f"bin/{tool}.arguments").exists, 30)
    return Path(f"bin/{tool}.arguments").read_text().split("\0")[:-1], Path(f"bin/{tool}.input").read_text()


def printed(*arguments):
    return maxdeck("launch", *arguments, "--dry-run").out


def manifests(*arguments):
    return [
        *yaml.safe_load_all(printed(*GKE, *JOB, BUCKET, *arguments).partition("<<'EOF'\n")[2].removesuffix("EOF\n"))
    ]


def job_of(jobset):
    return jobset["spec"]["replicatedJobs"][0]["template"]["spec"]


def shipped(*arguments):
    content = base64.b64decode(manifests(*arguments)[0]["binaryData"]["files.tar.gz"])
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        return sorted(tar.getnames())


def submit(*arguments, code=0):
    return maxdeck("launch", *arguments, f"--program={Path('bin/program').absolute()}", "--yes", "--no-wait", code=code)


def run_as_a_host(tool):
    arguments, given = called(tool)
    if tool == "kubectl":
        script = job_of(yaml.safe_load(given))["template"]["spec"]["containers"][0]["command"][2]
    else:
        script = given or next(word for word in arguments if word.startswith("--command=")).partition("=")[2]
    assert tool == "sbatch" or not re.search(r"\n|\$[$(]", script)  # XPK pastes it into YAML, and Kubernetes expands.
    subprocess.run(["bash", "-c", script], check=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("tool", "launcher", "expected"),
    [
        ("ssh", ["ssh", "--hosts=one", "--hardware=h100-8"], []),
        ("sbatch", SLURM, ["--nodes=2", "--gpus-per-node=8", "--exclusive", "--requeue"]),
        ("kubectl", [*GKE, "--volume=runs:/no", "--option=--namespace=ml"], ["--namespace=ml"]),
        ("xpk", [*GKE, "--tool=xpk", "--cluster=c"], ["--tpu-type=v5litepod-4x4", "--num-slices=2"]),
        ("gcluster", [*GKE, "--tool=gcluster", "--hardware=v6e-8"], ["--compute-type=ct6e-standard-4t"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_job_reaches_the_hosts_word_for_word_and_its_token_is_not_shown(tool, launcher, expected):
    job = [*(key for key in JOB if "dataset_path" not in key), "dataset_type=synthetic"]
    result = submit(*launcher, *job, f"hf_access_token={TOKEN}", "--env=NOTE=it's $HOME")
    if tool != "ssh":
        assert {*expected} <= {*called(tool)[0]}
        run_as_a_host(tool)
    assert called("program")[0] == ["train", "--", *job] and not [*Path().rglob("pwned")]
    assert "NOTE=it's $HOME\n" in Path("bin/program.env").read_text()
    assert "maxdeck monitor /no/such/mount/mine" in result.out and "\x1b" not in result.out
    with_token = {path.name for path in Path().rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()}
    assert with_token == {"ssh": {"program.env"}, "sbatch": {"sbatch.env"}}.get(tool, set())
    assert TOKEN not in result.out + result.err and (bool(with_token) or "Not sending HF_TOKEN" in result.err)


def test_a_config_file_travels_with_the_command_without_its_tokens():
    Path("parent.yml").write_text(f"model_name: gpt3-52k\nhf_access_token: {TOKEN}\nlearning_rate: 3e-4\n")
    Path("job.yml").write_text('base_config: parent.yml\ndataset_type: synthetic\nprompt: "a: $b\'\\n"\n')
    keys = ["base_output_directory=/no/such/mount", "steps=7"]
    result = submit(*SLURM, "job.yml", *keys)
    run_as_a_host("sbatch")
    (_, _, path, *sent), settings = called("program")
    shown = [sys.executable, "-P", "-m", "maxdeck", "config", "show", path, *sent]
    there = subprocess.run(shown, input=settings, capture_output=True, text=True, check=True).stdout
    assert there == maxdeck("config", "show", "job.yml", *keys, sent[-1]).out and TOKEN not in settings
    assert f"monitor /no/such/mount/{sent[-1].removeprefix('run_name=')}" in result.out


def test_a_teachers_token_is_not_sent_either():
    Path("job.yml").write_text(f"model_name: gpt3-52k\nteacher_overrides: {{hf_access_token: {TOKEN}}}\n")
    text = printed(*SLURM, "job.yml", "dataset_type=synthetic", f"teacher_overrides.hf_access_token={TOKEN}")
    assert "gpt3-52k" in text and TOKEN not in text


def test_the_files_that_the_keys_name_are_shipped_and_no_others():
    for name in ("web/a.jsonl", "web/.secret", "code-1.jsonl", "held-out.jsonl", "images/cat.png", "other.jsonl"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text('{"text": "a"}\n')
    mixture = ["dataset_path=web,0.7;code-*.jsonl,0.3", "eval_dataset_path=./held-out.jsonl"]
    assert shipped(*mixture, "--include=images") == ["code-1.jsonl", "held-out.jsonl", "images/cat.png", "web/a.jsonl"]
    Path("mix.json").write_text(json.dumps({"web": {"path": "web/*.jsonl", "weight": 1}}))
    assert shipped("dataset_path=", "grain_train_mixture_config_path=mix.json") == ["mix.json", "web/a.jsonl"]
    Path("rewards.py").write_text("def short(completion): return -len(completion)\n")
    Path("chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    rl = ["use_rl=true", "reward_functions_path=rewards.py", "chat_template_path=chat.jinja"]
    assert shipped(*rl, "max_prefill_predict_length=8", "global_batch_size=32") == [
        "chat.jinja",
        "data.jsonl",
        "rewards.py",
    ]


def test_an_absolute_path_is_left_to_the_hosts():
    result = maxdeck("launch", *GKE, *JOB, BUCKET, "dataset_path=/no/such/corpus/*.jsonl", "--dry-run")
    assert "every host must have /no/such/corpus/*.jsonl" in result.err and "ConfigMap" not in result.out


@pytest.mark.parametrize("launcher", [SKY, GKE], ids=["bundle", "config-map"])
def test_a_file_that_holds_the_token_is_not_shipped(launcher):
    Path("job.yml").write_text(f"hf_access_token: {TOKEN}\n")
    assert "job.yml holds HF_TOKEN" in refused("launch", *launcher, "job.yml", *JOB, BUCKET, "--include=*", "--dry-run")


def test_too_much_for_a_config_map_is_refused():
    Path("noise.bin").write_bytes(os.urandom(1_100_000))
    assert "too large to ship: noise.bin" in refused("launch", *GKE, *JOB, BUCKET, "--include=noise.bin", "--dry-run")


def test_a_bare_host_gets_this_copy_of_maxdeck_and_these_versions():
    stand_in("sky", f'[ $2 = queue ] && echo [] && exit; {RECORD}; cp "$3" task.yaml; cp -r "${{4#*=}}" workdir')
    # It makes the environment from this one, which has the requirements.
    stand_in("uv", f"[ $1 = pip ] || exec {sys.executable} -m venv --without-pip venv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maxdeck.engine.launch.remote.workload.BUCKETS", ("/",))
        maxdeck(
            "launch", "sky", *JOB, "--hardware=h100-16", "--pip=sympy>=1", f"hf_access_token={TOKEN}", "-y", "--no-wait"
        )
    assert "--secret=HF_TOKEN" in called("sky")[0] and TOKEN not in Path("task.yaml").read_text() + str(called("sky"))
    task = yaml.safe_load(Path("task.yaml").read_text())
    libraries = {**os.environ, "PYTHONPATH": str(Path(yaml.__file__).parent.parent)}
    subprocess.run(["bash", "-c", task["setup"]], cwd="workdir", env=libraries, check=True)
    where = ["workdir/venv/bin/python", "-P", "-c", "import maxdeck.templates as t; print(t.FOLDER / 'launch.yml')"]
    table = Path(subprocess.run(where, env=libraries, capture_output=True, text=True).stdout.strip())
    assert table.is_relative_to(Path("workdir/source").absolute()) and table.is_file()
    needed = Path("workdir/requirements.txt").read_text()
    assert re.search(rf"^jax\[cuda13\].*=={version('jax')}", needed, re.MULTILINE) and needed.endswith("sympy>=1\n")

    Path("workdir/venv/bin/python").unlink()
    Path("workdir/venv/bin/python").symlink_to(Path("bin/program").absolute())
    second_node = {**os.environ, "SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2", "SKYPILOT_NODE_RANK": "1"}
    subprocess.run(["bash", "-c", task["run"]], cwd="workdir", env=second_node, stdin=subprocess.DEVNULL, check=True)
    place = ["coordinator_address=10.0.0.1:8476", "num_processes=2", "process_id=1"]
    assert Path("workdir/venv/bin/python.arguments").read_text().split("\0")[3:-1] == ["train", "--", *JOB, *place]


def test_a_tpu_host_gets_the_extras_of_its_extra_and_no_others():
    names = {re.match(r"[\w\[\]-]+", line)[0] for line in requirements("tpu,gcs")}
    assert {"jax[tpu]", "tokamax", "gcsfs", "flax"} <= names and not names & {"maxdeck", "s3fs", "torch", "jax[cuda13]"}


def test_a_tpu_vms_workers_are_reached_as_gcloud_says_and_the_launch_waits_for_a_step():
    program = stand_in(
        "slow", 'test -f data.jsonl || exit; echo Compiling; sleep 0.3; echo "step 0  loss 5"; exec sleep 60'
    )
    result = maxdeck("launch", *TPU_VM, *JOB, "--zone=z", program, "--yes")
    connect = "compute tpus tpu-vm ssh pod --worker=all --zone=z --command=true"
    assert Path("bin/gcloud.calls").read_text().splitlines() == [connect, f"{connect} --dry-run"]
    (record,) = Path("cache/maxdeck/launches").iterdir()
    assert json.loads(record.read_text())["job"]["hosts"][1][:4] == ["ssh", "-T", "-i", "/my keys/google"]
    assert "Started mine" in result.out and "step 0" in maxdeck("launch", "logs", "mine").out
    assert "already running" in maxdeck("launch", *TPU_VM, *JOB, program, "--yes", code=2).err
    record.unlink()  # As on another machine.
    assert "already running" in maxdeck("launch", *TPU_VM, *JOB, program, "--yes", code=2).err
    first = Path("two/.maxdeck/jobs/mine/worker-1/pid").read_text().strip()
    maxdeck("launch", *TPU_VM, *JOB, program, "--yes", "--replace", "--no-wait")
    assert not Path("/proc", first).exists() and listed()["mine"]["state"] == "running"
    maxdeck("launch", "stop", "mine")
    assert Path("two/.maxdeck/jobs/mine/worker-1/exit-code").read_text() == "143\n" and not listed()


def test_a_tpu_of_another_size_is_refused():
    assert "pod has 2 worker(s), and 2xv5p-16 has 4" in submit(*TPU_VM, *JOB, "--hardware=2xv5p-16", code=2).err
    assert "queued-resources ssh pod --node=all --worker=all" in Path("bin/gcloud.calls").read_text()


def test_a_failed_start_shows_the_worker_at_fault_and_stops_the_others():
    program = stand_in("failing", '[[ "$*" = *process_id=1 ]] && echo "No chips here." && exit 1; exec sleep 60')
    error = maxdeck("launch", *SSH, *JOB, program, "--yes", code=1).err
    assert error.endswith("The last lines of worker 1 (two):\n  No chips here.\n")
    assert listed()["mine"]["state"] == "failed"
    assert maxdeck("launch", "logs", "mine", "--worker=1").out == "== worker 1 (two), exit code 1\nNo chips here.\n"
    status = Path("/proc", Path("one/.maxdeck/jobs/mine/worker-0/pid").read_text().strip(), "stat")
    assert not status.exists() or " Z " in status.read_text()


def test_a_run_on_one_hosts_own_disk_outlasts_the_next_launch():
    submit("ssh", "--hosts=one", "--hardware=cpu", *JOB, "base_output_directory=./runs")
    assert called("program")[0][-1] == "base_output_directory=~/runs"


def test_a_host_that_does_not_answer_is_named_and_its_job_can_be_unlisted():
    submit(*SSH, *JOB)
    stand_in("ssh", "echo 'Connection refused' >&2; exit 255")
    assert listed()["mine"].items() >= {"state": "unknown", "detail": "worker 0 (one): Connection refused"}.items()
    assert "--force" in maxdeck("launch", "stop", "mine", code=1).err and listed()
    maxdeck("launch", "stop", "mine", "--force")
    assert "No job called mine" in refused("launch", "logs", "mine")


def test_skypilots_log_is_split_by_rank_and_a_job_with_bad_input_is_cancelled_before_it_restarts(monkeypatch):
    log = "(setup pid=3) maxdeck 0.1\n(head, rank=0, pid=5) Waiting.\n"
    log += "(worker1, rank=1, pid=6, ip=10.0.0.2) error: Bad row.\n"
    Path("log").write_text(log + "ERROR: Job 1 failed with return code list: [137, 2]\n")
    Path("queue").write_text('[\n{"job_id": 4, "job_name": "mine", "status": "RUNNING"}]')
    no_controller = "echo 'ClusterNotUpError: No in-progress managed jobs.' >&2; exit 1"
    stand_in(
        "sky",
        f"case $2 in launch) touch up;; logs) cat log; exit 100;; cancel) {RECORD};;\n"
        f"queue) cat queue up 2> /dev/null || {{ {no_controller}; }};; esac",
    )
    monkeypatch.setattr("maxdeck.engine.launch.remote.workload.BUCKETS", ("/",))
    error = maxdeck("launch", *SKY, *JOB, "--yes", code=2).err
    assert error.endswith("The last lines of rank 1:\n  error: Bad row.\n") and "--name=mine" in called("sky")[0]


def test_the_pods_get_memory_disk_and_the_placement_that_was_asked_for():
    options = ["--spot", "--service-account=trainer", "--secret=tokens", "--volume=corpus:/data", "--scratch=30"]
    options += ["--label=kueue.x-k8s.io/queue-name=main", "--selector=pool=a", "--toleration=team=ml:NoSchedule"]
    _, jobset = manifests(*options)
    pod = job_of(jobset)["template"]["spec"]
    (container,) = pod["containers"]
    sources = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
    assert mounts["/dev/shm"] == {"emptyDir": {"medium": "Memory"}} and mounts["/scratch"] == {"emptyDir": {}}
    assert mounts["/data"] == {"persistentVolumeClaim": {"claimName": "corpus"}}
    assert job_of(jobset)["template"]["metadata"]["annotations"] == {"gke-gcsfuse/volumes": "true"}
    assert container["resources"] == {"requests": {"ephemeral-storage": "30Gi"}, "limits": {"google.com/tpu": 4}}
    assert container["envFrom"] == [{"secretRef": {"name": "tokens"}}]
    assert [*pod["nodeSelector"].values()] == ["tpu-v5-lite-podslice", "4x4", "true", "a"]
    assert {"key": "team", "operator": "Equal", "value": "ml", "effect": "NoSchedule"} in pod["tolerations"]
    assert jobset["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "main"}
    assert pod["serviceAccountName"] == "trainer" and "hostNetwork" not in pod
    assert job_of(manifests()[1])["template"]["spec"]["hostNetwork"]


def test_spot_machines_save_often_unless_the_job_says_how_often():
    assert "checkpoint_interval_seconds=120" in printed(*SKY, *JOB, BUCKET, "--spot")
    assert "seconds=120" not in printed(*SKY, *JOB, BUCKET, "--spot", "checkpoint_interval_seconds=600")
    assert "seconds=120" not in printed(*SKY, *JOB, BUCKET)


def test_an_elastic_job_outlives_a_pod_or_a_node():
    job = job_of(manifests("elastic_enabled=true")[1])
    assert job["backoffLimit"] > 10**6 and job["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"] == [1, 2]
    text = printed(*SLURM, *JOB, "elastic_enabled=true")
    assert "--no-kill <<" in text and "srun --kill-on-bad-exit=0 --no-kill --wait=0 " in text


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (["--gpus-per-node=4"], "--nodes=4 --ntasks-per-node=1 --gpus-per-node=4 --exclusive --mem=0"),
        (["--hardware=h100-2"], "--nodes=1 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=16 --mem=96G"),
        (["--cores=64", "--memory=1T"], "--gpus-per-node=8 --cpus-per-task=64 --mem=1T"),
    ],
)
def test_slurm_is_asked_for_cores_and_memory(options, size):
    assert size in printed(*SLURM, *JOB, *options)


def test_nothing_runs_unasked_and_a_tool_that_fails_or_is_missing_is_named(monkeypatch):
    assert "process_id=2" in printed("local", "-n", 3)
    assert "Give --yes" in maxdeck("launch", *SLURM, *JOB, code=2).err
    assert not [*Path("bin").glob("*.arguments")] and not Path("runs").exists()
    stand_in("sbatch", "exit 3")
    failed = submit(*SLURM, *JOB, code=1)
    assert "sbatch failed, with exit code 3" in failed.err and "monitor" not in failed.out and not listed()
    monkeypatch.setenv("PATH", "")
    assert "sbatch is not on PATH" in submit(*SLURM, *JOB, code=2).err


@pytest.mark.parametrize("launcher", [SKY, SSH, TPU_VM, GKE, SLURM], ids=lambda words: words[0])
def test_every_launcher_runs_the_preflight(launcher):
    assert "typo.jsonl matches no file" in refused(
        "launch", *launcher, *JOB, BUCKET, "dataset_path=typo.jsonl", "--dry-run"
    )


@pytest.mark.parametrize(
    ("launcher", "more", "message"),
    [
        (GKE, ["base_output_directory=/data2", "--volume=c:/data"], "each host's own disk"),
        (TPU_VM, ["base_output_directory=runs"], "each host's own disk"),
        (SKY, ["base_output_directory=/shared"], "each host's own disk"),
        (SKY, ["dataset_path=/no/such/data"], "will not have /no/such/data"),
        (SKY, ["--hardware=2xv6e-16"], "does not join TPU slices"),
        (SKY, ["--hardware=tpu7x-8"], "launch gke"),
        (SKY, ["elastic_enabled=true"], "Remove elastic_enabled"),
        (SKY, ["--spot", "enable_checkpointing=false"], "loses the whole run"),
        (SKY, ["--pip=--index-url=x"], "not a requirement"),
        (SKY, ["--include=../x"], "inside the working directory"),
        (SKY, ["--env=WANDB_API_KEY=abc"], "give only --env WANDB_API_KEY"),
        (SKY, ["--env=NOT_SET_ANYWHERE"], "is not set here"),
        (SKY, ["--env=A;B=1"], "not a variable's name"),
        (SSH, ["--hosts=-oProxyCommand=x,two"], "should be NAME"),
        (SSH, ["--hosts=one:2222,two"], "ssh://USER@NAME:PORT"),
        (SSH, ["--hosts=one,one"], "twice"),
        (SSH, ["--hosts=a,b,c"], "cannot share h100-16"),
        (SSH, ["--hardware=v6e-16"], "has 4 host(s)"),
        (SSH, ["--coordinator=one"], "HOST:PORT"),
        (SSH, ["--program=maxdeck", "--pip=sympy"], "nothing is installed"),
        (TPU_VM, ["--tpu=--plain"], "not the name of a TPU"),
        (TPU_VM, ["--hardware=tpu7x-8"], "does not offer"),
        (SLURM, ["--gpus-per-node=3"], "cannot make up"),
        (GKE, ["--hardware=v6e-17"], "The nearest are"),
        (GKE, ["--hardware=h100-8"], "is for TPUs"),
        (GKE, ["ici_tensor_parallelism=3"], "16 device"),
        (GKE, ["hardware=cpu"], "unused"),
        (GKE, ["--volume=corpus"], "CLAIM:/PATH"),
        (GKE, ["--label=a b"], "KEY=VALUE"),
        (GKE, ["--toleration=a:Never"], "KEY[=VALUE][:EFFECT]"),
        (GKE, ["--chips-per-host=3"], "cannot make up"),
        (GKE, ["--tool=xpk"], "needs --cluster"),
        (GKE, ["--tool=xpk", "--cluster=c", "--hardware=v5e-4"], "XPK has no v5e-4"),
        (GKE, ["--tool=gcluster", "--secret=s"], "are for kubectl"),
        (GKE, ["--tool=gcluster", "elastic_enabled=true"], "use --tool kubectl"),
        (GKE, ["--zone=z"], "kubectl has no"),
        (GKE, [f"prompt={TOKEN}"], "token would be shown"),
        (GKE, [f"--option=--env=HF_TOKEN={TOKEN}"], "token would be shown"),
    ],
)
def test_bad_launches(launcher, more, message):
    assert message in refused("launch", *launcher, *JOB, BUCKET, *more, "--dry-run")


def test_bad_local_launches():
    assert "cannot share 3" in refused("launch", "local", "simulate_devices=3", "--dry-run")
    assert "A launcher joins the hosts" in refused("launch", "local", "skip_jax_distributed_system=true", "--dry-run")


def test_any_run_has_a_name_that_schedulers_take():
    names = [job_name(name) for name in ("mine", "Mine", "007", "é", "llama3.1-8b", "a" * 40, "a" * 41, "a-")]
    assert names[0] == "mine" and len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,26}[a-z0-9]", name) for name in names)
