"""rsLoRA, DoRA and LoRA's dropout, against PEFT."""

from pathlib import Path

import jax
import numpy as np
import pytest
from references import save_chat_model, save_reference, their_logprobs, torch, transformers

import maxdeck as library
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.state import array_specs, bind
from support import IDS, assert_close, build, logprobs, maxdeck, metrics, normal, refused, write_jsonl

peft = pytest.importorskip("peft")
slow = pytest.mark.slow
JOB = ["train", "dataset_path=ids.jsonl", "max_target_length=23", "global_batch_size=1", "eval_interval=-1"]
JOB += ["dtype=float32", "enable_lora=true", "lora_rank=2", "lora_alpha=5", "learning_rate=0.05", "warmup_steps=0"]
JOB += ["load_parameters_path=model"]


def with_peft(adapter):
    base = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
    return peft.PeftModel.from_pretrained(base, adapter)


@pytest.fixture(autouse=True)
def data():
    write_jsonl("ids.jsonl", [{"text": IDS}] * 16)


def test_a_step_from_pefts_rank_stabilized_dora_is_pytorchs():
    """Biases and scanned layers are included. The export has the same scale under a plain lora_alpha."""
    options = {"use_dora": True, "use_rslora": True, "init_lora_weights": False}
    torch.manual_seed(0)
    model = peft.get_peft_model(
        save_reference("qwen2", "model"), peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", **options)
    )
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for name in (name for name in trained if "magnitude" in name):
        trained[name].data *= torch.empty_like(trained[name]).uniform_(0.5, 1.5)
    model.save_pretrained("theirs")
    assert_close(logprobs("theirs", "adapter_base_path=model"), their_logprobs(model), 1e-4)
    keys = ["steps=1", "lora_restore_path=theirs", "opt_type=sgd", "gradient_clipping_threshold=0", "use_rslora=true"]
    assert "Set use_dora=true" in refused(*JOB, *keys, "--dry-run")
    maxdeck(*JOB, *keys, "use_dora=true", "scan_layers=true", "run_name=a")
    maxdeck("convert", "a", "ours", "--to", "peft")
    (loss := model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss).backward()
    assert metrics("a") == pytest.approx([loss.item()], rel=1e-5)
    after = dict(with_peft("ours").named_parameters())
    for name, weight in trained.items():
        assert_close((weight - after[name]).detach() / 0.05, weight.grad, 2e-3, name)


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama3", ["simulate_devices=4", "ici_tensor_parallelism=2", "opt_type=adafactor"]),
        ("gpt2", ["lora_module_path=attention.[qv],mlp.down"]),  # One of theirs holds three of ours.
        ("deepseek_v3", ["lora_module_path=attention"]),  # Decoding multiplies by parts of a kernel.
    ],
)
def test_dora_gives_the_same_model_in_peft_merged_unmerged_and_under_another_adapter(family, keys):
    model = save_reference(family, "model")
    for weight in model.parameters():  # So that storing them in bfloat16 changes nothing.
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained("model")
    before = their_logprobs(model)
    maxdeck(*JOB, "use_dora=true", "steps=3", *keys, "run_name=a")
    assert metrics("a")[0] == pytest.approx(-before.mean(), rel=1e-5)
    ours = logprobs("a")
    assert np.abs(ours - before).max() > 0.05
    maxdeck("convert", "a", "adapter", "--to", "peft", "--verify")
    assert_close(ours, their_logprobs(with_peft("adapter")), 1e-4)
    unmerged = "weight_dtype=bfloat16"  # Only an exact model merges its adapter.
    assert_close(logprobs("adapter", unmerged, "dtype=float32"), ours, 1e-4)
    decoded = library.generate(
        library.load("adapter", weight_dtype="bfloat16", dtype="float32"),
        IDS,
        max_new_tokens=3,
        temperature=0,
        ignore_eos=True,
    )
    assert_close(decoded.logprobs, their_logprobs(with_peft("adapter"), IDS + decoded.ids)[-3:], 1e-4)
    maxdeck(*JOB, "load_parameters_path=a", "use_dora=true", unmerged, "steps=2", *keys[:1], "run_name=b")
    assert metrics("b")[0] == pytest.approx(-np.mean(ours), rel=1e-4)
    maxdeck("convert", "b", "both", "--to", "peft", "--verify")
    assert_close(logprobs("b"), their_logprobs(with_peft("both")), 1e-4)


@pytest.mark.parametrize("use_dora", [False, True])
def test_dropout_is_pefts_given_the_same_mask(use_dora):
    layer = Linear({"embed": 6}, {"mlp": 5}, build())
    layer.adapt(2, 1.5, 0.25)
    if use_dora:
        layer.add_magnitudes()
    specs = array_specs(layer)
    x, *values = normal(0, (3, 40, 6), *(spec.struct.shape for spec in specs.values()))
    arrays = dict(zip(specs, values, strict=True))
    masks = []

    def squares(arrays, x):
        bound = bind(layer, arrays)
        bound.lora.key = jax.random.key(0)
        masks.append(np.asarray(bound.lora.dropped(np.ones(x.shape))))
        return (bound(x) ** 2).sum()

    value, (ours, for_input) = jax.value_and_grad(squares, (0, 1))(arrays, x)
    assert 0.2 < (masks[0] == 0).mean() < 0.3 and masks[0].max() == pytest.approx(4 / 3)
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["0"], lora_dropout=0.25, use_dora=use_dora)
    theirs = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(6, 5, bias=False)), settings).base_model.model[0]
    weights = {"kernel": theirs.base_layer, "lora.a": theirs.lora_A.default, "lora.b": theirs.lora_B.default}
    weights |= {"lora.magnitude_changes": theirs.lora_magnitude_vector.default} if use_dora else {}
    for name, module in weights.items():
        norms = np.linalg.norm(arrays["kernel"], axis=0) if "magnitude" in name else 0
        module.weight.data = torch.tensor(np.asarray(arrays[name]).T + norms)
    theirs.lora_dropout.default.forward = lambda given: given * torch.tensor(masks[0], dtype=torch.float32)
    given = torch.tensor(np.asarray(x), requires_grad=True)
    (expected := theirs.train()(given).square().sum()).backward()
    assert value == pytest.approx(expected.item(), rel=1e-5)
    assert_close(for_input, given.grad, 1e-5)
    for name in weights.keys() - {"kernel"}:
        assert_close(ours[name].T, weights[name].weight.grad, 1e-5, name)


@slow
def test_dropout_reaches_every_step_and_no_evaluation_and_does_not_depend_on_scan():
    save_reference("llama3", "model")
    job = [*JOB, "steps=3", "eval_dataset_path=ids.jsonl", "eval_interval=1", "eval_steps=1"]
    maxdeck(*job, "run_name=plain")
    maxdeck(*job, "lora_dropout=0.5", "run_name=unrolled")
    maxdeck(*job, "lora_dropout=0.5", "scan_layers=true", "remat_policy=full", "run_name=scanned")
    assert metrics("unrolled") == pytest.approx(metrics("scanned"), rel=1e-4)
    assert metrics("unrolled")[0] == pytest.approx(metrics("plain")[0])  # A new adapter adds nothing.
    assert abs(metrics("unrolled")[1] - metrics("plain")[1]) > 1e-3
    assert library.Run("unrolled").evaluations()[-1]["loss"] == pytest.approx(-np.mean(logprobs("unrolled")), rel=1e-4)


@slow
def test_rls_sampler_follows_dora():
    save_chat_model("model")
    write_jsonl("prompts.jsonl", [{"prompt": "Hi"}] * 8)
    Path("rewards.py").write_text("def spread(completions):\n    return [sum(map(ord, x)) for x in completions]\n")
    keys = ["dataset_path=prompts.jsonl", "reward_functions_path=rewards.py", "max_prefill_predict_length=24"]
    keys += ["max_target_length=30", "global_batch_size=4", "num_generations=4", "use_dora=true", "steps=3"]
    maxdeck("rl", *JOB[1:], *keys, "run_name=a")
    assert max(metrics("a", "sampler_gap")) < 1e-4 and min(metrics("a", "grad_norm")) > 0


def test_dora_is_refused_for_experts():
    save_reference("mixtral", "model")
    assert "not supported for experts" in refused(*JOB, "use_dora=true", "--dry-run")
