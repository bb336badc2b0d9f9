"""DPO, ORPO and SimPO, against their papers' formulas in PyTorch."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from references import assert_stepped_as, save_chat_model, torch

from support import ONE_PLAIN_STEP, maxdeck, metrics, refused, write_jsonl

JOB = ["load_parameters_path=model", "dataset_path=pairs.jsonl", "max_target_length=48", "global_batch_size=4"]
JOB += ["dtype=float32", "attention=reference", "warmup_steps_fraction=0", "loss_chunk_tokens=32"]
PAIRS = [("Hi", "Hello there", "Go"), ("2+2?", "4", "five, or so"), ("Say little", ".", "no")]
logsigmoid = torch.nn.functional.logsigmoid


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write_pairs(pairs=PAIRS):
    write_jsonl("pairs.jsonl", (dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs))


def their_answers(model, tokenizer):
    """Log-probabilities and lengths, each [pairs, 2]."""

    def of(prompt, answer):
        asked = tokenizer.apply_chat_template([user(prompt)], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template([user(prompt), assistant(answer)])["input_ids"])
        each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(asked) - 1 :]
        return torch.stack([each.sum(), torch.tensor(len(each))])

    return torch.stack([of(pair[0], answer) for pair in PAIRS for answer in pair[1:]]).reshape(-1, 2, 2).unbind(-1)


def dpo(sums, lengths, reference):
    lead = 0.3 * (sums - reference) @ torch.tensor([1.0, -1.0])
    return -(0.9 * logsigmoid(lead) + 0.1 * logsigmoid(-lead)).mean()


def orpo(sums, lengths, _):
    odds = (sums / lengths).exp() / (1 - (sums / lengths).exp())
    return -sums[:, 0].sum() / lengths[:, 0].sum() - 0.7 * logsigmoid((odds[:, 0] / odds[:, 1]).log()).mean()


def simpo(sums, lengths, _):
    return -logsigmoid(2 * sums[:, 0] / lengths[:, 0] - 2 * sums[:, 1] / lengths[:, 1] - 0.5).mean()


@pytest.mark.parametrize(
    ("formula", "keys"),
    [(dpo, ["dpo.dpo_beta=0.3", "dpo_label_smoothing=0.1"]), (orpo, ["orpo_lambda=0.7"]), (simpo, [])],
)
def test_the_loss_and_its_gradient(formula, keys):
    """The batch has an empty row, in the second of two microbatches."""
    model, tokenizer = save_chat_model("model")
    write_pairs()
    keys = [
        *JOB,
        *ONE_PLAIN_STEP,
        *keys,
        f"dpo.algo={formula.__name__}",
        "gradient_accumulation_steps=2",
        "num_epoch=1",
    ]
    maxdeck("dpo", *keys, "run_name=a")
    sums, lengths = their_answers(model, tokenizer)
    (loss := formula(sums, lengths, sums.detach())).backward()
    assert metrics("a") == pytest.approx([loss.item()], rel=1e-5)
    assert_stepped_as(model, "a", 1)


@pytest.mark.parametrize("lora", [[], ["enable_lora=true"]])
@pytest.mark.slow
def test_the_reference_stays_the_start_when_resumed_computed_ahead_or_sharded(lora):
    model, tokenizer = save_chat_model("model")
    write_pairs()
    keys = [*JOB, *lora, "dpo_beta=0.3", "dpo_label_smoothing=0.1", "learning_rate=1e-3", "global_batch_size=3"]
    keys += ["learning_rate_schedule_steps=4", "checkpoint_period=1", "eval_dataset_path=pairs.jsonl"]
    maxdeck("dpo", *keys, "run_name=whole")
    maxdeck("convert", "runs/whole/checkpoints/2", "third", "--to", "hf", *["--merge-lora"] * len(lora))
    later = dpo(*their_answers(type(model).from_pretrained("third"), tokenizer), their_answers(model, tokenizer)[0])
    assert metrics("whole")[3] == pytest.approx(later.item(), rel=1e-3)
    assert metrics("whole", "accuracy")[::3] == [0, 1]
    maxdeck("dpo", *keys, "run_name=parts", "steps=2")
    maxdeck("dpo", *keys, "run_name=parts")
    assert metrics("parts") == metrics("whole")
    ahead = [*keys, "run_name=ahead", "precompute_reference=true", "simulate_devices=8", "ici_tensor_parallelism=2"]
    assert "Computing the reference model" in maxdeck("dpo", *ahead, "steps=2").err
    assert "Computing the reference model" not in maxdeck("dpo", *ahead).err
    assert metrics("ahead") == pytest.approx(metrics("whole"), rel=1e-3)
    shutil.rmtree("model")
    save_chat_model("model", seed=1)
    assert "does not have the weights that this run began with" in refused("dpo", *keys, "run_name=parts", "steps=5")


def learned(row, *keys):
    """For each answer: all its text, and the part that counts."""
    write_jsonl("pairs.jsonl", [row])
    rows = maxdeck("data", "preview", "dpo", *JOB, "max_target_length=99", "--json", *keys).rows()[:2]
    documents = [row["documents"][0] for row in rows]
    return [(x["text"], "".join(part["text"] for part in x["parts"] if part["learned"])) for x in documents]


def test_layouts():
    save_chat_model("model")
    expected = [(f"<s>user: Hi</s>assistant: {x}</s>", f"{x}</s>") for x in ("Yes", "No")]
    whole = {"chosen": [user("Hi"), assistant("Yes")], "rejected": [user("Hi"), assistant("No")]}
    sharegpt = {"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "Yes"}}
    for row in (
        {"question": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": [user("Hi")], "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
        sharegpt | {"rejected": {"from": "gpt", "value": "No"}},
        whole,
        whole | {"prompt": "Hi"},
    ):
        assert learned(row) == expected
    assert learned({"q": "Hi", "a": "Yes", "b": "No"}, "train_data_columns=q,a,b") == expected
    earlier = {name: [user("A"), assistant("B"), *messages] for name, messages in whole.items()}
    assert [part for _, part in learned(earlier)] == ["Yes</s>", "No</s>"]
    assert learned(whole, "max_prompt_length=2")[0] == (": Yes</s>", "Yes</s>")
    assert learned({"chosen": "Q: a A: yes", "rejected": "Q: a A: no"})[1] == ("<s>Q: a A: no</s>", "no</s>")


@pytest.mark.parametrize(
    ("rows", "key", "words"),
    [
        ([{"prompt": "Hi", "chosen": "Yes"}], "steps=1", "line 1: expected the fields chosen and rejected"),
        ([{"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}], "steps=1", "the answers are the same"),
        ([{"prompt": "Hi" * 40, "chosen": "Yes", "rejected": "No"}], "steps=1", "max_target_length=48"),
        ([{}], "train_data_columns=chosen", "two or three columns"),
        ([{}], "use_sft=true", "does not go with use_sft"),
    ],
)
def test_refusals(rows, key, words):
    save_chat_model("model")
    write_jsonl("pairs.jsonl", rows)
    assert words in refused("dpo", *JOB, key, "--dry-run")


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dpo", "orpo", "simpo"])
def test_it_learns_a_preference_that_holds_for_unseen_pairs(algo):
    save_chat_model("model")
    words = ["".join(word) for word in np.random.default_rng(0).choice([*"abcdefgh"], (600, 5))]
    write_pairs([(word, word.upper(), word) for word in words])
    maxdeck("dpo", *JOB, f"dpo_algo={algo}", "steps=30", "learning_rate=2e-3", "run_name=a")
    events = map(json.loads, next(Path("runs/a/events/host0").iterdir()).read_text().splitlines())
    before, after = (event["accuracy"] for event in events if event["type"] == "eval")
    assert before < 0.9 < after
