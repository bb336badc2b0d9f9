"""Adapters to and from PEFT, and folders that hold more than one set of weights, against PEFT and transformers."""

import json
import shutil
from pathlib import Path

import media_models
import numpy as np
import pytest
from references import CONFIGS, save_reference, their_logprobs, transformers

from hub_server import model_hub
from lora_adapters import EXACT, JOB, model_classes, peft, save_adapter, save_base, train
from maxdeck.engine.formats.models import find_model, pinned_name
from support import IDS, logprobs, maxdeck, refused, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def merged_logprobs(model, *keys):
    """Runs our merge in transformers, which needs nothing compiled."""
    maxdeck("convert", model, "merged", "--to", "hf", "--merge-lora", "--force", *keys)
    return their_logprobs(model_classes("merged")[0].from_pretrained("merged", **EXACT))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


TABLES, FUSED = ["embed_tokens", "lm_head"], ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
Q = {"target_modules": ["q_proj"]}
ADAPTERS = {  # llama3 ties its head to its embedding, and llama2 does not.
    "all linear": ("llama3", {"target_modules": "all-linear"}),
    "rsLoRA with patterns": (
        "qwen3",
        {"target_modules": ["q_proj", "up_proj"], "use_rslora": True, "rank_pattern": {"q_proj": 2}}
        | {"alpha_pattern": {"1.mlp.up_proj": 20}},
    ),
    "Conv1D with biases": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
    "embedding and saved head": ("llama2", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "LoRA on a tied embedding": ("llama3", {"target_modules": ["embed_tokens", "v_proj"]}),
    "LoRA on a tied head": ("llama3", {"target_modules": ["lm_head"]}),
    "LoRA that stays tied": ("llama3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a saved tied embedding": ("llama3", Q | {"modules_to_save": ["embed_tokens", "norm"]}),
    "saved tables that stay tied": ("llama3", Q | {"modules_to_save": TABLES, "ensure_weight_tying": True}),
    "grown and saved": ("llama2", Q | {"vocabulary": 104, "modules_to_save": TABLES}),
    "grown, tied and saved": ("llama3", Q | {"vocabulary": 104, "modules_to_save": TABLES}),
    "grown and tied": ("llama3", Q | {"vocabulary": 104}),
    "grown with trainable tokens": ("llama3", Q | {"vocabulary": 104, "trainable_token_indices": [3, 100]}),
    "shrunk": ("llama2", {"vocabulary": 95, "target_modules": ["q_proj", *TABLES]}),
    "fused experts and routers": ("qwen3_moe", {"target_modules": "all-linear"}),
    "one fused parameter": ("mixtral", Q | {"target_parameters": FUSED[1:], "alpha_pattern": {"down_proj": 1}}),
    "transposed experts": ("gpt_oss", Q | {"target_parameters": FUSED}),
    "renamed modules": ("deepseek_v4", {"target_modules": ["q_b_proj", "kv_proj", "o_b_proj"]}),
    "the text class of a multimodal base": ("media-qwen3_5", Q),
    "towers that are left out": ("media-gemma3", {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize(("base", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_is_merged_as_peft_applies_it(base, settings, small_blocks):
    save_base(base)
    expected = save_adapter(**json.loads(json.dumps(settings)))  # PEFT edits the lists.
    assert np.abs(expected - their_logprobs(model_classes()[-1].from_pretrained("model", **EXACT))).max() > 0.05
    np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=2e-4)


@pytest.mark.parametrize(("base", "module"), [("gpt2", "attn.c_proj"), ("llama2", "gate_proj")])
def test_the_module_orients_an_adapter_whatever_fan_in_fan_out_says(base, module):
    save_base(base)
    save_adapter(target_modules=[module])
    edit_json("adapter/adapter_config.json", fan_in_fan_out=base != "gpt2")
    expected = their_logprobs(peft.PeftModel.from_pretrained(model_classes()[0].from_pretrained("model"), "adapter"))
    np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=1e-4)


def test_settings_outside_the_allow_list_are_refused():
    save_base("llama2")
    expected, original = save_adapter(**Q), Path("adapter/adapter_config.json").read_text()
    for name, value in {"init_lora_weights": "astra", "lora_bias": True, "peft_type": "IA3", "invented": 2}.items():
        edit_json("adapter/adapter_config.json", **{name: value})
        assert f"{name}={value}" in refused("convert", "adapter", "out", "--to", "hf", "--merge-lora")
        Path("adapter/adapter_config.json").write_text(original)
    edit_json("adapter/adapter_config.json", invented=None, init_lora_weights="gaussian", lora_dropout=0.1)
    np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=1e-4)


def test_a_folder_opens_with_the_precedence_of_transformers():
    save_base("llama2")
    save_reference("llama2", "shards", seed=1, max_shard_size="50KB")
    shutil.copytree("shards", "model", dirs_exist_ok=True)
    single = their_logprobs("model")
    assert np.abs(single - their_logprobs("shards")).max() > 0.1
    np.testing.assert_allclose(merged_logprobs("model"), single, atol=1e-4)
    shard = next(Path("model").glob("model-*"))
    assert "a folder of their own" in refused("convert", shard, "out", "--to", "hf")

    save_adapter("model", **Q)
    edit_json("model/adapter_config.json", base_model_name_or_path="shards")
    both = their_logprobs(transformers.AutoModelForCausalLM.from_pretrained("model"))
    assert np.abs(both - single).max() > 0.1
    assert maxdeck("inspect", "model", "--json").rows()[0]["format"] == "peft"
    np.testing.assert_allclose(logprobs("model"), both, atol=1e-4)
    Path("model/adapter_model.safetensors").rename("model/adapter_model.bin")
    assert "adapter_model.bin" in refused("convert", "model", "out", "--to", "hf", "--merge-lora")

    Path("model/adapter_model.bin").unlink()
    edit_json("model/config.json", transformers_weights="model.safetensors.index.json")
    np.testing.assert_allclose(merged_logprobs("model"), their_logprobs("shards"), atol=1e-4)


def test_a_hub_model_is_read_at_one_revision():
    for seed in (0, 1):
        save_reference("llama2", f"c{seed}", seed)
    expected = save_adapter(base="c0", **Q)
    edit_json("adapter/adapter_config.json", base_model_name_or_path="owner/base", revision="old")
    with model_hub() as hub:
        old, new = hub.publish("owner/base", "c0", "old"), hub.publish("owner/base", "c1")
        np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=1e-4)
        assert pinned_name(find_model("owner/base@old")) == f"owner/base@{old}"
        assert pinned_name(find_model("owner/base")) == f"owner/base@{new}"
        hub.publish("owner/base", "c0")
        np.testing.assert_allclose(merged_logprobs("owner/base"), their_logprobs("c1"), atol=1e-4)


QUICK = {"media-qwen3_vl_moe": ["lora_module_path=layers.1"], "media-llama4": ["lora_module_path=layers.1"]}
BASES = [*CONFIGS, *(f"media-{name}" for name in media_models.MODELS)]


@pytest.mark.parametrize("base", [pytest.param(x, marks=[] if x in QUICK else [pytest.mark.slow]) for x in BASES])
def test_an_export_loads_in_peft_under_every_class(base):
    save_base(base)
    train(*QUICK.get(base, ()))
    maxdeck("convert", "tuned", "adapter", "--to", "peft")
    expected = merged_logprobs("tuned")
    assert np.abs(expected - their_logprobs(model_classes()[0].from_pretrained("model", **EXACT))).max() > 0.02
    loaded = [peft.PeftModel.from_pretrained(x.from_pretrained("model", **EXACT), "adapter") for x in model_classes()]
    for model in (*loaded, peft.AutoPeftModelForCausalLM.from_pretrained("adapter", **EXACT)):
        np.testing.assert_allclose(their_logprobs(model), expected, atol=5e-4)
    np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=5e-4)


def test_a_run_on_top_of_an_adapter_is_exported_together_with_it():
    save_base("llama3")
    first = save_adapter("first", target_modules=["q_proj", "up_proj"], trainable_token_indices=[3])
    train("lora_module_path=attention", "trainable_parameters_mask=layers.1.mlp.up", base="first")
    maxdeck("convert", "tuned", "adapter", "--to", "peft", "--verify")
    expected = merged_logprobs("tuned")
    assert np.abs(expected - first).max() > 0.05
    shutil.rmtree("first")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", **EXACT)
    np.testing.assert_allclose(their_logprobs(theirs), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("base", ["media-qwen3_5", "media-gemma3", "media-llama4"])
def test_token_rows_and_whole_modules_of_a_multimodal_base(base):
    save_base(base)
    write_jsonl("ids.jsonl", [{"text": [*IDS[:12], 257, *IDS[12:22]]}] * 8)
    keys = ["new_tokens=</s>", "trainable_parameters_mask=final_norm", "lora_module_path=layers.0"]
    maxdeck("train", "load_parameters_path=model", *JOB, *keys, "steps=2", "run_name=tuned")
    maxdeck("convert", "tuned", "adapter", "--to", "peft")
    expected = merged_logprobs("tuned")
    for kind in model_classes():
        theirs = peft.PeftModel.from_pretrained(kind.from_pretrained("model", **EXACT), "adapter")
        np.testing.assert_allclose(their_logprobs(theirs), expected, atol=5e-4)
    np.testing.assert_allclose(merged_logprobs("adapter"), expected, atol=5e-4)
