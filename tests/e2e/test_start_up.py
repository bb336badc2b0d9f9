"""A command imports and compiles only what it needs before its first token or step."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from references import save_chat_model, save_reference, torch

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.infer.loading import inference_model, load_arrays
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.jobs import early_compile
from maxdeck.engine.layers.block import Block
from maxdeck.engine.layers.linear import transpose_kernels
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.train.step import Trainer
from support import TINY, in_a_process, maxdeck, metrics, write_jsonl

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


def test_training_traces_a_repeated_layer_once(monkeypatch):
    calls = []
    call = Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *given: calls.append(None) or call(*given))
    maxdeck("train", *TINY, "dataset_type=synthetic", "base_num_decoder_layers=5", "scan_layers=false", "--dry-run")
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        ["sft", "dataset_path=chats.jsonl", "gradient_accumulation_steps=2"],
        ["sft", "dataset_path=chats.jsonl", "enable_lora=true", "weight_quantization=int8"],
        ["dpo", "dataset_path=pairs.jsonl"],
    ],
)
def test_the_step_that_compiles_while_weights_load_is_the_one_that_runs(job, monkeypatch):
    save_chat_model("model")
    write_jsonl("chats.jsonl", ({"prompt": f"{n}?", "completion": "Yes"} for n in range(40)))
    write_jsonl("pairs.jsonl", ({"prompt": f"{n}?", "chosen": "Yes", "rejected": "No"} for n in range(40)))
    job = [*job, "load_parameters_path=model", "max_target_length=48", "global_batch_size=4", "eval_interval=-1"]
    job += ["learning_rate_schedule_steps=3"]
    maxdeck(*job, "steps=3", "run_name=late")

    batches = []
    lower = Trainer.lower_train_step
    monkeypatch.setattr(Trainer, "lower_train_step", lambda *given: batches.append(given[-1]) or lower(*given))
    monkeypatch.setattr(early_compile, "MIN_PARAMETERS", 0)
    for steps in (2, 3, 3):  # It starts, resumes, and finds nothing left to do.
        maxdeck(*job, f"steps={steps}", "run_name=early")
    assert [type(jax.tree.leaves(batch)[0]) for batch in batches] == [jax.ShapeDtypeStruct] * 2
    assert metrics("early") == metrics("late")
