"""LoRA and QLoRA, against PEFT."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, save_reference, their_logprobs, torch, transformers

from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.formats.native import read_record
from maxdeck.engine.plan.manifest import preset_manifests
from maxdeck.engine.plan.memory import state_bytes
from maxdeck.engine.plan.per_device import DeviceShare, ModelOutline
from support import IDS, assert_close, build, logprobs, maxdeck, metrics, refused, write_jsonl

peft = pytest.importorskip("peft")
JOB = ["dataset_path=ids.jsonl", "max_target_length=23", "global_batch_size=1", "eval_interval=-1", "dtype=float32"]
JOB += ["enable_lora=true", "lora_rank=2", "learning_rate=0.05", "warmup_steps_fraction=0", "attention=reference"]


def train(*keys, name="tuned", base="model"):
    write_jsonl("ids.jsonl", [{"text": IDS}] * 16)
    return maxdeck("train", f"load_parameters_path={base}", *JOB, f"run_name={name}", *keys)


def with_peft(adapter, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="float32", attn_implementation="eager")
    return peft.PeftModel.from_pretrained(base, adapter, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama3", ["scan_layers=true", "trainable_parameters_mask=embed,final_norm"]),
        ("gpt2", ["lora_module_path=attention.[qv],mlp.down"]),  # One of theirs holds three of ours.
        slow("qwen3_next", ["lora_module_path=attention,shared"]),
        slow("deepseek_v3", ["lora_module_path=attention"]),
        slow("mixtral", []),
        slow("qwen3_moe", []),
    ],
)
def test_peft_loads_the_adapter_with_our_logits_and_we_go_on_from_it(family, keys):
    before = their_logprobs(save_reference(family, "model"))
    train("steps=2", *keys)
    ours = logprobs("tuned")
    assert np.abs(ours - before).max() > 0.05
    maxdeck("convert", "tuned", "adapter", "--to", "peft", "--verify")
    assert_close(ours, their_logprobs(with_peft("adapter")), 1e-4)
    maxdeck("convert", "tuned", "merged", "--to", "hf", "--merge-lora")
    assert_close(ours, their_logprobs("merged"), 1e-4)
    source = "tuned" if family == "llama3" else "adapter"
    train("steps=1", f"lora_restore_path={source}", "lora_alpha=3", *keys, name="again")
    assert metrics("again")[0] == pytest.approx(-np.mean(ours), rel=1e-4)  # Trained apart, used merged.


def test_a_step_from_pefts_adapter_is_pytorchs():
    settings = peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    save_reference("llama2", "model")
    torch.manual_seed(0)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("model"), settings)
    model.save_pretrained("theirs")
    train("steps=1", "lora.lora_restore_path=theirs", "lora_alpha=5", "opt_type=sgd", "gradient_clipping_threshold=0")
    maxdeck("convert", "tuned", "ours", "--to", "peft")
    (loss := model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()
    assert metrics("tuned") == pytest.approx([loss.item()], rel=1e-5)
    after = dict(with_peft("ours").named_parameters())
    for name, weight in ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad):
        assert_close((weight - after[name]).detach() / 0.05, weight.grad, 1e-3, name)
    error = refused("train", "load_parameters_path=model", *JOB, "lora_restore_path=theirs", "lora_rank=4", "--dry-run")
    assert "Set lora_rank=2" in error


def test_checkpoints_hold_the_adapter_alone_and_know_their_base():
    save_reference("llama2", "model")
    keys = ["lora_module_path=layers.1.*q_proj", "scan_layers=true", "learning_rate_schedule_steps=4"]
    train("steps=4", *keys, name="whole")
    train("steps=2", *keys)
    saved = read_record(Path("runs/tuned/checkpoints/1"))["arrays"]
    assert {tuple(arrays) for arrays in saved.values()} == {tuple(f"layers.1.attention.q.lora.{x}" for x in "ab")}
    assert "--merge-lora" in refused("convert", "tuned", "out", "--to", "hf")
    assert "never replaced" in refused("convert", "tuned", "model", "--to", "hf", "--merge-lora", "--force")
    assert json.loads(maxdeck("inspect", "tuned", "--json").out)["rank"] == 2
    shutil.move("model", "moved")
    assert "adapter_base_path" in refused("score", "tuned", "--input", "ids.jsonl")
    assert "lora_rank: 2 -> 3" in refused("train", "load_parameters_path=moved", *JOB, "run_name=tuned", "lora_rank=3")
    train("steps=4", *keys, base="moved")
    assert metrics("tuned") == metrics("whole")
    assert logprobs("tuned") == logprobs("whole", "adapter_base_path=moved")
    tuned = transformers.AutoModelForCausalLM.from_pretrained("moved")
    tuned.model.norm.weight.data[0] += 1  # No sampled row changes.
    tuned.save_pretrained("model")
    assert "does not have the weights" in refused("convert", "whole", "out", "--to", "peft")
    save_reference("llama2", "model", seed=1)
    assert "does not have the weights" in refused("convert", "whole", "out", "--to", "peft")


@pytest.mark.parametrize("form", ["nf4", "int8", "int4"])
@pytest.mark.slow
def test_qlora_trains_beside_packed_experts_on_any_mesh(form):
    save_reference(("mixtral", CONFIGS["mixtral"][1] | {"num_local_experts": 4}), "model")
    keys = [f"lora.lora_weight_qtype={form}", "global_batch_size=4", "learning_rate_schedule_steps=4", "steps=4"]
    train(*keys)
    start = -np.mean(logprobs("model", f"weight_quantization={form}"))
    assert metrics("tuned")[0] == pytest.approx(start, rel=1e-5) != -np.mean(logprobs("model"))
    assert metrics("tuned")[-1] < 0.9 * start
    train(*keys, "steps=2", name="sharded")
    mesh = ["simulate_devices=8", "ici_tensor_parallelism=2", "ici_expert_parallelism=2", "scan_layers=true"]
    train(*keys, *mesh, name="sharded")
    assert metrics("sharded") == pytest.approx(metrics("tuned"), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_takes_adapters(family):
    model_type, settings = CONFIGS[family]
    Path("job.yml").write_text(json.dumps({"architecture": {"model_type": model_type, **settings}}))
    write_jsonl("ids.jsonl", [{"text": IDS}] * 16)
    job = ["train", "job.yml", *JOB, "run_name=tuned", "scan_layers=true", "learning_rate_schedule_steps=9"]
    maxdeck(*job, "steps=3", "checkpoint_period=1", "learning_rate=3e-3")
    losses = metrics("tuned")
    assert losses[2] < losses[0]
    assert losses[2] == pytest.approx(-np.mean(logprobs("runs/tuned/checkpoints/1")), rel=1e-4)


def test_the_planner_counts_a_frozen_and_packed_base():
    (manifest,) = preset_manifests("llama3.1-8b").values()

    def needed(**keys):
        config = merge_settings({}, {"model_name": "llama3.1-8b", "max_target_length": 8, **keys})
        return state_bytes(DeviceShare(ModelOutline(manifest), config, build().layout.plan), config)

    adapter, tables = 41_943_040, 2 * 128256 * 4096  # As PEFT counts them, at rank 16.
    assert needed(enable_lora=True) == pytest.approx(2 * manifest.parameters + 16 * adapter)
    packed = (manifest.parameters - tables) * 17 / 32 + 2 * tables + 16 * adapter
    assert needed(enable_lora=True, weight_quantization="nf4") == pytest.approx(packed, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["enable_lora=false"], "lora_rank needs enable_lora=true"),
        (["lora_module_path=query"], "matches no projection. They are layers.0.attention.k"),
        (["lora_module_path=("], "no regular expression"),
        (["lora_restore_path=model"], "is not a LoRA run or PEFT adapter"),
        (["use_qk_clip=true"], "LoRA freezes"),
    ],
)
def test_refusals(keys, words):
    save_reference("llama2", "model")
    write_jsonl("ids.jsonl", [{"text": IDS}])
    assert words in refused("train", "load_parameters_path=model", *JOB, *keys, "--dry-run")
