"""A command imports and compiles only what it needs before its first token or step."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from references import save_chat_model, save_reference

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.infer.loading import inference_model, load_arrays
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.layers.linear import transpose_kernels
from maxdeck.engine.layers.state import array_specs
from support import in_a_process, maxdeck, write_jsonl

LISTS_MODULES = """
import atexit, json, sys
from maxdeck.cli.main import main
atexit.register(lambda: print(json.dumps([*sys.modules])))
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generate --prompt Hi --max-new-tokens 1", "score --text Hi"])
def test_inference_imports_neither_pytorch_nor_what_only_training_needs(command):
    save_chat_model("model")
    program = [sys.executable, "-P", "-c", LISTS_MODULES, *command.split(), "model"]
    modules = json.loads(subprocess.run(program, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    assert "transformers" in modules
    assert not {"torch", "orbax", "grain", "pyarrow", "textual"} & {*modules}


@pytest.mark.slow
def test_a_reward_function_may_run_a_model_of_transformers():
    save_chat_model("model")
    Path("judge.py").write_text(
        "import transformers\n"
        "_JUDGE = transformers.AutoModelForCausalLM.from_pretrained('model')\n"
        "def judged(completions):\n"
        "    return [float(len(x) % _JUDGE.config.num_hidden_layers) for x in completions]\n"
    )
    write_jsonl("prompts.jsonl", [{"prompt": f"Say {n}"} for n in range(40)])
    keys = ["load_parameters_path=model", "dataset_path=prompts.jsonl", "reward_functions_path=judge.py"]
    in_a_process("rl", *keys, "max_prefill_predict_length=32", "max_target_length=40", "--dry-run")


@pytest.mark.parametrize(
    ("name", "stored_as", "keys"),
    [
        ("llama3", "hf", {}),
        ("gpt2", "hf", {"scan_layers": True, "dtype": "bfloat16"}),
        ("mixtral", "maxdeck", {"scan_layers": True}),
    ],
)
def test_kernels_load_as_jax_would_transpose_them(name, stored_as, keys):
    save_reference(name, "hf", dtype=torch.bfloat16)
    if stored_as != "hf":
        maxdeck("convert", "hf", stored_as, "--to", stored_as)
    config = inference_config(stored_as, keys)
    source = find_source(config)
    model = inference_model(config, source.model_spec, jax.devices()[:1])
    expected = load_weights(source.stored, source.model_spec, array_specs(model))
    transpose_kernels(model, expected)
    found = load_arrays(source, model)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(np.testing.assert_array_equal, found, expected)
