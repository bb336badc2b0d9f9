"""Runs in MaxText's own environment, for test_maxtext_peer.py. Each job of the JSON file gets a result in its place."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, model_creation_utils

COMMON = ["skip_jax_distributed_system=true", "enable_goodput_recording=false", "monitor_goodput=false"]
COMMON += ["log_config=false", "enable_tensorboard=false", "attention=dot_product", "enable_dropout=false"]
COMMON += ["dtype=float32", "matmul_precision=highest", "dataset_type=synthetic", "packing=false", "jax_cache_dir="]
COMMON += [
    "per_device_batch_size=1",
    "max_target_length=24",
    "max_prefill_predict_length=4",
    "async_checkpointing=false",
]
BASE = str(Path(pyconfig.__file__).with_name("base.yml"))


def logprobs(keys, ids):
    config = pyconfig.initialize(["", BASE, *COMMON, "run_name=score", f"base_output_directory={Path.cwd()}", *keys])
    mesh = maxtext_utils.get_mesh_from_config(config)
    model, tokens = model_creation_utils.from_pretrained(config, mesh=mesh), np.array([ids])
    logits = model(tokens, np.arange(len(ids))[None], np.ones_like(tokens), enable_dropout=False)
    return np.asarray(jax.nn.log_softmax(logits[0]))[range(len(ids) - 1), ids[1:]].tolist()


def run(job):
    if "ids" in job:
        return logprobs(job["keys"], job["ids"])
    train.main(["", BASE, *COMMON, f"base_output_directory={Path.cwd()}", *job["keys"]])
    return None


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps([run(job) for job in json.loads(path.read_text())]))
