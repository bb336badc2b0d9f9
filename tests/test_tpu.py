"""The step passes through the real TPU compiler. Nothing here runs on a TPU."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maxdeck.engine.config.shape import tiny_configs
from support import TESTS, write_sentences

pytestmark = [pytest.mark.short, pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs libtpu")]
ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TPU_SKIP_MDS_QUERY": "1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
}
SHAPE = ["base_emb_dim=256", "base_mlp_dim=512", "base_num_decoder_layers=2", "base_num_query_heads=4"]


def without_network():
    """libtpu looks for a cloud's metadata server. The environment tells it not to, and this makes sure."""
    for prefix in (["unshare", "-n"], ["unshare", "-rn"]) if shutil.which("unshare") else ():
        if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode == 0:
            return prefix
    return []


@pytest.mark.parametrize(
    ("keys", "forward_passes"),
    [
        (["base_num_kv_heads=2", "head_dim=128", "max_target_length=1024", "remat_policy=full"], 2),
        (
            [
                "decoder_block=gpt3",
                "max_target_length=200",
                "ici_tensor_parallelism=2",
                "remat_policy=minimal_with_context",
            ],
            1,
        ),
    ],
    ids=["fsdp", "tensor"],
)
def test_the_step_compiles_for_a_v6e_8_with_splash(keys, forward_passes):
    found = compiled("base.yml", *SHAPE, *keys)
    assert [name.split("_")[2] for name in found["kernels"]] == ["dkv", "dq", *["fwd"] * forward_passes]


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny_configs())
def test_each_family_compiles(name):
    config = tiny_configs()[name]
    Path("job.yml").write_text(json.dumps({"architecture": config}))
    keys = ["max_target_length=256", "ici_tensor_parallelism=2", "base_emb_dim=256", "load_balance_loss_weight=0.01"]
    found = compiled(
        "job.yml", *keys, *["indexer_loss_scaling_factor=1", "indexer_sparse_training=true"] * (name == "deepseek_v32")
    )
    assert bool(found["grouped_matmuls"]) == any("expert" in key for key in config)


def compiled(*keys):
    data = [f"dataset_path={write_sentences()}", "tokenizer_path=bytes", "vocab_size=1024", "per_device_batch_size=1"]
    command = [*without_network(), sys.executable, "-P", TESTS / "compile_for_tpu.py", *keys, *data]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["device_kind"], found["devices"], found["dtype"]) == ("TPU v6 lite", 8, "bfloat16")
    assert found["gathers"] > 0 and found["donated_share"] > 0.99
    assert "rematerialization" not in done.stderr
    return found
