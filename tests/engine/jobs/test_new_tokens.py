"""Tokens that a job adds, against transformers' resized model and PEFT's trainable tokens."""

from pathlib import Path

import numpy as np
import pytest
from references import assert_stepped_as, save_chat_model, their_logprobs, torch, transformers

from maxdeck.engine.formats.native import read_record
from support import ONE_PLAIN_STEP, assert_close, logprobs, maxdeck, metrics, refused, write_jsonl

peft = pytest.importorskip("peft")
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOKENS = ["<|user|>", "<|assistant|>", "<|end|>", "<think>"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>Yo"}]
JOB = ["load_parameters_path=model", "dataset_path=chats.jsonl", "chat_template_path=t.jinja", "dtype=float32"]
JOB += ["max_target_length=12", "global_batch_size=1", "attention=reference", "warmup_steps_fraction=0"]
JOB += ["eval_interval=-1", "packing=false", f"new_tokens={','.join(TOKENS)},</s>"]
IDS = [258, 39, 72, 260, 259, 261, 56, 78, 260]


def prepare(**changes):
    Path("t.jinja").write_text(TEMPLATE)
    write_jsonl("chats.jsonl", [{"messages": CHAT}] * 40)
    return save_chat_model("model", **changes)[0]


def resized(model):
    tables = model.get_input_embeddings().weight.detach(), model.get_output_embeddings().weight.detach()
    model.resize_token_embeddings(262)
    for old, new in zip(tables, (model.get_input_embeddings(), model.get_output_embeddings()), strict=True):
        assert (new.weight[-1] - old.mean(0)).abs().max() < 1e-3  # They add a little noise.
        new.weight.data[len(old) :] = old.mean(0)
    return model


def loss_of(model):
    return model(torch.tensor([IDS]), labels=torch.tensor([[-100] * 5 + IDS[5:]])).loss


def test_the_first_step_is_that_of_a_resized_model():
    model = resized(prepare())
    assert "grows from 258 to 262" in maxdeck("sft", *JOB, *ONE_PLAIN_STEP, "run_name=a").err
    (loss := loss_of(model)).backward()
    assert metrics("a") == pytest.approx([loss.item()], rel=1e-5)
    assert_stepped_as(model, "a", 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained("a-hf")
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == IDS
    assert tokenizer.decode(IDS, skip_special_tokens=True) == "Hi<think>Yo"
    assert 260 in read_record(Path("runs/a/checkpoints/0"))["stop_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_under_lora_only_their_rows_move(tied):
    model = resized(prepare(tie_word_embeddings=tied))
    maxdeck("sft", *JOB, *ONE_PLAIN_STEP, "enable_lora=true", "run_name=a")
    loss_of(model).backward()
    saved = read_record(Path("runs/a/checkpoints/0"))["arrays"]["weights"]
    assert all(".lora." in name or x["layer_shape"][0] == 5 for name, x in saved.items())
    maxdeck("convert", "a", "merged", "--to", "hf", "--merge-lora")
    after = dict(type(model).from_pretrained("merged").named_parameters())
    for name, before in ((n, x) for n, x in model.named_parameters() if len(x) == 262):
        assert torch.equal(before[:257], after[name][:257])
        assert_close((before - after[name])[257:].detach(), before.grad[257:], 1e-3, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"tie_word_embeddings": True}, []),
        ({"tie_word_embeddings": False}, ["simulate_devices=8", "ici_tensor_parallelism=2"]),
        ({"tie_word_embeddings": False, "vocab_size": 264}, []),
    ],
)
def test_an_adapter_resumes_and_goes_to_peft_and_back(changes, keys):
    prepare(**changes)
    keys = [*JOB, *keys, "enable_lora=true", "learning_rate=0.03", "learning_rate_schedule_steps=30"]
    maxdeck("sft", *keys, "steps=30", "run_name=a")
    maxdeck("sft", *keys, "steps=2", "run_name=parts")
    maxdeck("sft", "runs/parts", "steps=30")
    assert metrics("parts") == metrics("a")
    reply = maxdeck("generate", "a", "--prompt", "<|user|>Hi<|end|><|assistant|>", "--json").rows()[0]
    assert reply["text"] == "<think>Yo" and reply["output_ids"] == IDS[5:]
    maxdeck("convert", "a", "adapter", "--to", "peft", "--verify")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
    theirs.save_pretrained("saved-by-peft")
    for name in ("a", "adapter", "saved-by-peft"):
        assert np.abs(np.subtract(logprobs(name, ids=IDS), their_logprobs(theirs, IDS))).max() < 1e-4, name
    for name in ("a", "saved-by-peft")[: 1 + ("vocab_size" in changes)]:  # PEFT saves a resized table whole.
        maxdeck("sft", *keys, "steps=1", f"run_name=on-{name}", f"lora_restore_path={name}")
        assert metrics(f"on-{name}") == pytest.approx([loss_of(theirs).item()], abs=1e-4)
    assert "Set new_tokens to just those" in refused("sft", *keys, "lora_restore_path=a", f"{JOB[-1]},x")
    assert "cannot resume" in refused("sft", "runs/parts", "new_tokens=<|end|>")


def test_refusals_and_a_hint():
    prepare()
    assert "learned by train or sft" in refused("dpo", *JOB)
    assert "has an empty one" in refused("sft", *JOB, "new_tokens=a,,b")
    assert "Add embed to it" in refused("sft", *JOB, "trainable_parameters_mask=mlp")
    hint = maxdeck("data", "preview", "sft.yml", *JOB, "max_target_length=64", "new_tokens=<|assistant|>").err
    assert "The template's <|end|> are several tokens" in hint


def test_under_lora_an_end_of_turn_that_the_base_never_learned_is_trained():
    model, tokenizer = save_chat_model("model", tie_word_embeddings=False)
    end = tokenizer.eos_token_id
    model.lm_head.weight.data[end] = 0
    model.save_pretrained("model")
    write_jsonl("chats.jsonl", [{"prompt": "Hi", "completion": "Yo"}] * 8)
    keys = ["load_parameters_path=model", "dataset_path=chats.jsonl", "enable_lora=true", "max_target_length=32"]
    keys += ["global_batch_size=2", "learning_rate=0.03", "eval_interval=-1", "run_name=a", "steps=60"]
    assert f"never learned {tokenizer.eos_token}," in maxdeck("sft", *keys).err
    assert read_record(Path("runs/a/checkpoints/59"))["adapter"]["token_ids"] == [end]
    prompt = tokenizer.apply_chat_template([CHAT[0]], add_generation_prompt=True, tokenize=False)
    assert maxdeck("generate", "a", "--prompt", prompt, "--json").rows()[0]["output_ids"][2:] == [end]
    maxdeck("sft", *keys, "steps=61")
    assert metrics("a")[-1] < 0.5
