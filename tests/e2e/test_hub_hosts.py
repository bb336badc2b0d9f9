"""Four hosts with tiny disks load one model from a mock hub. `pytest -s` shows what they fetched."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from references import CONFIGS, save_reference, stored_bits, torch

from hub_server import model_hub
from processes import free_port, place
from support import PROGRAM, maxdeck, metrics, write_jsonl

pytestmark = pytest.mark.slow
HOSTS, NAME = 4, "owner/model"
SIZES = {"hidden_size": 768, "intermediate_size": 3072, "vocab_size": 8192, "head_dim": 96}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
JOB = [f"load_parameters_path={NAME}", "dataset_path=ids.jsonl", "max_target_length=8", "global_batch_size=8"]
JOB += ["steps=1", "opt_type=sgd", "learning_rate=1e-60", "eval_interval=-1", "enable_tensorboard=false", "run_name=r"]
JOB += ["dtype=float32"]  # In which that learning rate is zero, so the run saves what it loaded.
UNSHARE = ["unshare", "--mount", "--map-root-user"]


@pytest.fixture
def hub(request):
    if subprocess.run([*UNSHARE, "true"], check=False).returncode:
        pytest.skip("This system allows no mount namespaces.")
    write_jsonl("ids.jsonl", [{"input_ids": [*range(n, n + 9)]} for n in range(64)])
    sizes = SIZES | {"num_hidden_layers": getattr(request, "param", 3)}
    save_reference(("llama", CONFIGS["llama2"][1] | sizes), "model", dtype=torch.bfloat16, max_shard_size="20MB")
    with model_hub() as hub:
        hub.size = sum(path.stat().st_size for path in Path("model").glob("*.safetensors"))
        hub.first = hub.publish(NAME, "model")
        hub.latency = 0.04
        yield hub


def on_hosts(hub, *keys, devices=1):
    """Returns each host's exit code and errors. Its caches and temporary files get a twentieth of its share."""
    disk, port = Path("disk").resolve(), free_port()
    disk.mkdir()
    variables = os.environ | hub.variables | {name: str(disk) for name in ("HF_HOME", "XDG_CACHE_HOME", "TMPDIR")}
    variables["JAX_NUM_CPU_DEVICES"] = str(devices)
    capped = [*UNSHARE, "sh", "-c", f'mount -t tmpfs -o size={hub.size // HOSTS // 20} tmpfs "$0" && exec "$@"', disk]
    with contextlib.ExitStack() as stack:
        hosts = []
        for index in range(HOSTS):
            command = [*capped, *PROGRAM, "train", *JOB, *keys, *place(index, port, HOSTS)]
            hosts.append(subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=-1, text=True))
            stack.callback(hosts[-1].kill)
        errors = [host.communicate(timeout=600)[1] for host in hosts]
    return [host.returncode for host in hosts], errors


# The layers, each host's devices, and the keys. LoRA also reads eight matrices once, for the base's fingerprint.
MESHES = {
    "fsdp": (3, 1, ["ici_fsdp_parallelism=4", "scan_layers=true"]),
    "replicated": (3, 1, ["ici_data_parallelism=4", "ici_fsdp_parallelism=1", "scan_layers=false"]),
    "lora": (9, 2, ["ici_fsdp_parallelism=4", "ici_tensor_parallelism=2", "enable_lora=true"]),
}


@pytest.mark.parametrize(("hub", "devices", "keys"), MESHES.values(), ids=MESHES, indirect=["hub"])
def test_the_hosts_fetch_the_model_once_between_them(devices, keys, hub):
    codes, errors = on_hosts(hub, *keys, devices=devices)
    assert codes == [0] * HOSTS, errors
    print(f"{sum(hub.sent.values()) / hub.size:.3f} times {hub.size:,} bytes, {hub.requests}, {hub.most_in_flight=}")
    assert hub.size <= sum(hub.sent.values()) <= 1.2 * hub.size
    assert hub.requests["api"] <= 2 * HOSTS and hub.most_in_flight > HOSTS
    assert hub.requests["resolve"] <= len([*Path("model").glob("*.safetensors")]) + 6 * HOSTS  # And three small files.
    if "enable_lora=true" in keys:  # Its checkpoint leaves the base out, so only the loss shows what was loaded.
        maxdeck("train", *JOB, "enable_lora=true", "load_parameters_path=model", "run_name=alone")
        assert metrics("r") == pytest.approx(metrics("alone"), rel=1e-5)
    else:
        maxdeck("convert", "runs/r", "out", "--to", "hf", "--dtype", "bfloat16")
        assert stored_bits("out") == stored_bits("model")


def test_all_hosts_take_the_first_hosts_commit_and_end_if_one_is_refused(hub):
    """The branch moves after every look-up, and one request is refused part-way through the weights."""
    commits = set()

    def fault(kind, request):
        if kind == "api" and "/revision/" in request.path:
            commit = f"{len(hub.folders) + 1:040x}"
            hub.folders[NAME, commit], hub.branches[NAME, "main"] = hub.folders[NAME, hub.first], commit
        if kind == "cdn":
            commits.add(request.path.split("/")[4])
            return (404, {}) if hub.requests["cdn"] == 80 else None
        return None

    hub.fault = fault
    codes, errors = on_hosts(hub)
    assert codes == [2] * HOSTS and len(commits) == 1, errors
    assert all("404" in text and "Traceback" not in text and "secret" not in text for text in errors), errors
