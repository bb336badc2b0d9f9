"""Against MaxText itself. docs/checkpoints.md says how to run these.

MAXTEXT_PYTHON is a Python that has the `maxtext` package. MAXTEXT_FIXTURES is a folder of checkpoints that MaxText
wrote, each with an expected.json of its `checkpoint`, `overrides`, `input_ids` and `token_logprobs`.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, save_reference, stored_bits, their_logprobs, torch

from maxdeck.engine.config.architecture import llama_3_1_scaling
from maxtext_trees import restored
from support import HELPERS, IDS, TINY, logprobs, maxdeck, metrics

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Sharding info not provided")]
FIXTURES = sorted(Path(os.environ.get("MAXTEXT_FIXTURES") or os.devnull).glob("*/expected.json"))
needs_maxtext = pytest.mark.skipif("MAXTEXT_PYTHON" not in os.environ, reason="needs MAXTEXT_PYTHON")
SIZES = CONFIGS["qwen3"][1] | {"tie_word_embeddings": False, "head_dim": 8}
SCALED = {"rope_parameters": llama_3_1_scaling() | {"rope_theta": 5e5}, "max_position_embeddings": 131072}
MODELS = {
    "llama2": ("llama", SIZES),
    "llama3.1": ("llama", SIZES | SCALED),
    "qwen3": ("qwen3", SIZES),
    "qwen3-tied": "qwen3",
    "gpt2": "gpt2",
    "gpt2-untied": ("gpt2", CONFIGS["gpt2"][1] | {"tie_word_embeddings": False}),
}
WIDE = {"hidden_size": 64}  # Whose root, by which the embeddings are scaled, rounds nothing.
ALIKE = {
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
    "mlp_only_layers": [],
    "attention_bias": False,
}
ALIKE |= {"num_hidden_layers": 4, "full_attention_interval": 2}
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
}
YARN = {"rope_scaling": YARN, "max_position_embeddings": 256, "attention_bias": False}
YARN_4 = CONFIGS["olmo3"][1]["rope_scaling"]
CHANGES = {  # From each tiny config to one that MaxText can run.
    "mistral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "gemma": WIDE,
    "gemma2": WIDE | {"num_hidden_layers": 4},
    "gemma3": WIDE | {"num_hidden_layers": 14, "sliding_window_pattern": 6},
    "gemma4-experts": WIDE | {"num_hidden_layers": 6},
    "gemma4-small": WIDE | {"num_hidden_layers": 12, "layer_types": None, "num_kv_shared_layers": 6},
    "olmo3": {"num_hidden_layers": 8, "rope_parameters": {"sliding_attention": YARN_4, "full_attention": YARN_4}},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"num_hidden_layers": 4},
    "llama4": {"num_hidden_layers": 4, "floor_scale": 8192, "num_experts_per_tok": 1},
    "deepseek_v2": YARN | {"topk_method": "greedy"},
    "deepseek_v3": YARN,
    "deepseek_v32": YARN,
    "deepseek_v4": {"rope_scaling": None, "num_hidden_layers": 3, "compress_ratios": [0, 128, 4], "swiglu_limit": 10.0},
    "qwen3_next": ALIKE,
    "qwen3_5_moe": ALIKE,
    "envy": {"num_hidden_layers": 4},
}
MODELS |= {name: (CONFIGS[name][0], CONFIGS[name][1] | changes) for name, changes in CHANGES.items()}


def in_maxtext(*jobs):
    """Without a network, since its cloud clients would look for one."""
    Path("jobs.json").write_text(json.dumps(jobs))
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    variables = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE"}
    command = [*alone, os.environ["MAXTEXT_PYTHON"], "-P", HELPERS / "maxtext_side.py", "jobs.json"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(Path("jobs.json").read_text())


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.parent.name)
def test_a_checkpoint_that_maxtext_wrote(path):
    expected = json.loads(path.read_text())
    item, keys = path.parent / expected["checkpoint"], expected["overrides"]
    listed = maxdeck("inspect", item, "--json").rows()[0]
    assert listed["total_parameters"] == expected["total_parameters"]
    theirs = expected.get("token_logprobs_float32_head", expected["token_logprobs"])
    np.testing.assert_allclose(logprobs(path.parent, *keys, ids=expected["input_ids"]), theirs, atol=1e-4)
    maxdeck("convert", item, "out", "--to", "hf", "--dtype", "float32", *keys)
    np.testing.assert_allclose(their_logprobs("out", expected["input_ids"]), theirs, atol=1e-4)
    if expected["full_state"]:
        job = ["base.yml", "dataset_type=synthetic", "max_target_length=32", "steps=10", "run_name=r"]
        maxdeck("train", *job, *keys, f"load_full_state_path={item}")
        assert metrics("r", "step") == [8, 9]


@needs_maxtext
@pytest.mark.parametrize("name", MODELS)
def test_maxtext_runs_what_we_write(name):
    model, jobs = save_reference(MODELS[name], "model"), []
    exact = their_logprobs(model)
    if model.config.tie_word_embeddings:  # MaxText rounds a tied head to bfloat16, whatever its dtype.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.bfloat16().float())
    for folder, keys in {"usual": [], "unscanned": ["scan_layers=false"]}.items():
        overrides = maxdeck("convert", "model", folder, "--to", "maxtext", *keys, "--json").rows()[0][
            "maxtext_overrides"
        ]
        jobs.append({"keys": [*overrides, "sparse_matmul=false", "megablox=false"], "ids": IDS})
        np.testing.assert_allclose(logprobs(folder), exact, atol=1e-4)
    for found in in_maxtext(*jobs):
        np.testing.assert_allclose(found, their_logprobs(model), atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_what_we_write_is_verified(name):
    save_reference(MODELS[name], "model")
    maxdeck("convert", "model", "out", "--to", "maxtext", "--verify")


@needs_maxtext
@pytest.mark.promise
def test_a_run_passes_to_maxtext_and_back():
    maxdeck("train", *TINY, "dataset_type=synthetic", "steps=3", "run_name=r")
    path, *keys = maxdeck("convert", "r", "out", "--to", "maxtext", "--json").rows()[0]["maxtext_overrides"]
    job = [
        *keys,
        path.replace("load_parameters", "load_full_state"),
        "run_name=theirs",
        "steps=5",
        "learning_rate=0.01",
    ]
    scoring = [*keys, f"load_parameters_path={Path.cwd()}/theirs/checkpoints/4/items"]
    _, expected = in_maxtext({"keys": job}, {"keys": scoring, "ids": IDS})
    assert restored("theirs/checkpoints/4/items")["opt_state.0.count"] == 5
    np.testing.assert_allclose(logprobs("theirs", "decoder_block=llama2"), expected, atol=1e-4)
    assert 1e-3 < np.abs(np.subtract(logprobs("r"), expected)).max() < 0.5  # Two more steps from ours.


@needs_maxtext
@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v4"])
def test_what_no_gradient_moves_passes_to_maxtext_and_back(name):
    save_reference(MODELS[name], "model")
    ours = ["dataset_type=synthetic", "max_target_length=24"]
    maxdeck("train", "load_parameters_path=model", *ours, "steps=1", "run_name=r", "routed_bias_update_rate=0")
    path, *keys = maxdeck("convert", "r", "out", "--to", "maxtext", "--json").rows()[0]["maxtext_overrides"]
    job = [*keys, "sparse_matmul=false", "megablox=false"]
    training = [path.replace("load_parameters", "load_full_state"), "run_name=theirs", "steps=3", "learning_rate=0.01"]
    in_maxtext({"keys": [*job, *training, "routed_bias_update_rate=0"]})
    for file in ("config.json", "maxtext.yml"):
        shutil.copy(f"out/{file}", "theirs/checkpoints")
    maxdeck("convert", "theirs", "back", "--to", "hf")
    before, after = stored_bits("model"), stored_bits("back")
    buffers = {key for key in before if key.endswith(("tid2eid", "gate.bias", "correction_bias"))}
    assert buffers and {key for key in before if before[key] == after[key]} >= buffers
    maxdeck("train", "load_full_state_path=theirs", *ours, "steps=4", "run_name=again")
    assert metrics("again", "step") == [3]
