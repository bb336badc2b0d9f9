"""An update that is smaller than bfloat16 resolves survives merging, export and use."""

from pathlib import Path

import jax
import numpy as np
import pytest
from references import save_chat_model, save_reference, their_logprobs, torch, transformers

from maxdeck.engine.infer.loading import load_model
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.layers.linear import Linear, transpose_kernels
from maxdeck.engine.layers.lora import BASE_A, BASE_B
from maxdeck.engine.layers.state import bind
from support import IDS, assert_close, build, logprobs, maxdeck, metrics, normal, write_jsonl

peft = pytest.importorskip("peft")


def save_small_adapter(family="llama2", size=2e-4):
    """Returns its change to the log-probabilities. The base is stored in bfloat16."""
    save_reference(family, "model", dtype=torch.bfloat16)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="float32")
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear"))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    adapted.save_pretrained("adapter")
    return their_logprobs(adapted) - their_logprobs("model")


def test_a_default_merge_keeps_it_and_verify_sees_one_that_does_not():
    change, merge = save_small_adapter(), ("--to", "hf", "--merge-lora", "--verify")
    assert "of the adapter's change" in maxdeck("convert", "adapter", "merged", *merge).out
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")  # In the type that its config names.
    assert_close(their_logprobs(merged) - their_logprobs("model"), change, 0.01)
    failure = maxdeck("convert", "adapter", "narrow", *merge, "--dtype", "bfloat16", code=1).err
    assert "may lose what was learned" in failure and "Use --dtype float32" in failure
    assert not Path("narrow").exists()


def test_an_average_of_bfloat16_weights_is_not_rounded():
    one, other = (save_reference("llama2", f"m{seed}", seed, torch.bfloat16).lm_head.weight for seed in (0, 1))
    maxdeck("convert", "m0", "mean", "--to", "hf", "--average", "m1")
    mean = transformers.AutoModelForCausalLM.from_pretrained("mean").lm_head.weight
    assert torch.equal(mean, (one.float() + other.float()) / 2)


@pytest.mark.parametrize("keys", [{"dtype": "bfloat16", "scan_layers": "true"}, {"weight_quantization": "int8"}])
def test_an_adapter_stays_unmerged_in_low_precision(keys):
    save_small_adapter("mixtral")
    loaded, plain = (load_model(inference_config(x, keys), jax.devices()[:1]).arrays for x in ("adapter", "model"))
    is_same = {name: jax.tree.all(jax.tree.map(np.array_equal, loaded[name], x)) for name, x in plain.items()}
    assert all(same != ("router" in name) for name, same in is_same.items())  # Routers are merged in float32.
    factors = [name for name in loaded if name.endswith(BASE_B)]
    assert any(".mlp.up." in name for name in factors) and all(loaded[name].any() for name in factors)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_projection_adds_it_before_rounding(is_transposed):
    """Operations run one by one here, so the compiler cannot keep more precision than is asked for."""
    layer = Linear({"embed": 64}, {"mlp": 512}, build(dtype="bfloat16", weight_dtype="bfloat16"))
    x, kernel = normal(0, (1, 32, 64), (64, 512), dtype="bfloat16")
    arrays = {"kernel": kernel}
    if is_transposed:
        transpose_kernels(layer, arrays)
    before = bind(layer, arrays)(x)
    layer.add_base_adapter(1)
    a, b = normal(1, (64, 1), (1, 512))
    after = bind(layer, arrays | {BASE_A[1:]: a, BASE_B[1:]: 3e-4 * b})(x)
    found, update = np.float32(after) - np.float32(before), np.float32(x) @ a @ (3e-4 * b)
    assert (found * update).sum() / (update * update).sum() == pytest.approx(1, abs=0.15)


def test_an_unmerged_adapter_gives_pefts_numbers_in_use_and_under_a_new_one():
    change = save_small_adapter("deepseek_v2", size=0.3)
    expected, keys = their_logprobs("model") + change, ["weight_dtype=bfloat16", "dtype=float32"]
    np.testing.assert_allclose(logprobs("adapter", *keys), expected, atol=1e-4)
    write_jsonl("ids.jsonl", [{"text": IDS}] * 4)
    job = ["dataset_path=ids.jsonl", "max_target_length=23", "global_batch_size=1", "eval_interval=-1", "steps=1"]
    job += ["enable_lora=true", "lora_module_path=attention.q", "run_name=next"]
    maxdeck("train", "load_parameters_path=adapter", *job, *keys)
    assert metrics("next") == pytest.approx([-expected.mean()], rel=1e-5)


@pytest.mark.slow
def test_a_teacher_and_rls_actor_keep_an_adapter_unmerged():
    save_chat_model("model")[0].bfloat16().save_pretrained("model")
    base = transformers.AutoModelForCausalLM.from_pretrained("model", dtype="float32")
    settings = peft.LoraConfig(r=2, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained("adapter")
    write_jsonl("rows.jsonl", [{"prompt": "Hi", "text": "Hello there", "answer": 1}] * 8)
    job = ["load_parameters_path=adapter", "dataset_path=rows.jsonl", "max_target_length=32", "steps=1"]
    job += ["enable_lora=true", "weight_quantization=int8", "dtype=float32", "eval_interval=-1"]
    teacher = ["teacher_overrides.load_parameters_path=adapter", "teacher_overrides.weight_quantization=int8"]
    maxdeck("distill", *job, *teacher, "distill_alpha=1", "global_batch_size=1", "run_name=student")
    assert metrics("student") == pytest.approx([0], abs=1e-6)
    maxdeck("rl", *job, "batch_size=1", "max_prefill_predict_length=24", "run_name=policy")
    assert metrics("policy", "sampler_gap") == pytest.approx([0], abs=1e-4)
