"""IPO, DPO's SFT term, KTO and reward models against TRL's trainers, and packed examples against plain ones."""

import numpy as np
import pytest
from media_models import save_image, save_media_model, their_inputs, user
from references import CONFIGS, save_chat_model, save_reference, torch, transformers
from trl_side import SAME_STEPS, assert_trained_alike, logged_by, trained_by_trl, turns

import maxdeck as library
from maxdeck.engine.config.load import load_job
from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.data.loader.example_packing import ExamplePacker
from maxdeck.engine.data.loader.shared_prefixes import RowShape
from maxdeck.engine.objectives.examples import Examples
from maxdeck.engine.plan.batch import with_batch
from support import ONE_PLAIN_STEP, assert_close, maxdeck, metrics, refused, write_jsonl

peft = pytest.importorskip("peft")
slow = pytest.mark.slow
TEXTS = [("Hi", "Hello there", "Go"), ("2+2?", "4", "five, or so"), ("Say very little", ".", "no"), ("A", "Bc", "Bd")]
PAIRS = [
    {"prompt": turns("user", prompt), "chosen": turns("assistant", good), "rejected": turns("assistant", bad)}
    for prompt, good, bad in TEXTS
]
JOB = ["dataset_path=rows.jsonl", "max_target_length=48", "global_batch_size=4", "loss_chunk_tokens=32", *SAME_STEPS]
PACKED = "gradient_accumulation_steps=2"


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        (["dpo_sft_weight=0.4", PACKED], {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.4]}),
        pytest.param(["dpo_algo=ipo", "dpo_beta=2"], {"loss_type": ["ipo"], "beta": 2}, marks=slow),
    ],
)
def test_dpos_variants_train_as_in_trl(keys, settings):
    _, tokenizer = save_chat_model("model")
    write_jsonl("rows.jsonl", PAIRS)
    maxdeck("dpo", *JOB, *keys, "run_name=a")
    assert_trained_alike("a", trained_by_trl("DPO", PAIRS, trainer_options={"processing_class": tokenizer}, **settings))


@pytest.mark.parametrize("keys", [[PACKED], pytest.param(["simulate_devices=2"], marks=slow)])
def test_kto_trains_as_in_trl(keys):
    """Most answers are desirable, so that the mismatched ones become likelier too, and the KL term is not 0."""
    _, tokenizer = save_chat_model("model")
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "label": n != 1} for n, x in enumerate(PAIRS)]
    options = {"processing_class": tokenizer}
    trainer = trained_by_trl(
        "KTO", rows, trainer_options=options, beta=0.3, desirable_weight=1.5, undesirable_weight=0.7
    )
    write_jsonl("rows.jsonl", ({name: row[name] for name in rows[0]} for row in trainer.train_dataset))  # TRL's order.
    maxdeck("kto", *JOB, "kto_beta=0.3", "kto_desirable_weight=1.5", "kto_undesirable_weight=0.7", *keys, "run_name=a")
    assert_trained_alike("a", trainer)
    assert metrics("a", "kl") == pytest.approx(logged_by(trainer, "kl"), rel=1e-2, abs=1e-4)
    assert metrics("a", "kl")[-1] > 0.1


def test_a_reward_model_trains_as_in_trl():
    """The template ends with the padding token, so the score is read before that."""
    _, tokenizer = save_chat_model("language")
    tokenizer.pad_token = "~"
    tokenizer.chat_template += "~"
    tokenizer.save_pretrained("model")
    torch.manual_seed(0)
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
    transformers.AutoModelForSequenceClassification.from_pretrained("language", **options).save_pretrained("model")
    write_jsonl("rows.jsonl", PAIRS)
    maxdeck("reward", *JOB, "center_rewards_coefficient=0.2", PACKED, "run_name=a")
    options = {"processing_class": tokenizer}
    assert_trained_alike("a", trained_by_trl("Reward", PAIRS, trainer_options=options, center_rewards_coefficient=0.2))


def their_score(model, tokenizer, messages):
    return model(torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])).logits.item()


@slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_lora_reward_model_from_a_language_model_scores_alike_in_rl_peft_and_transformers(is_tied):
    _, tokenizer = save_chat_model("model", tie_word_embeddings=is_tied)
    write_jsonl("rows.jsonl", PAIRS)
    maxdeck("reward", *JOB, "enable_lora=true", "run_name=judge")
    maxdeck("convert", "judge", "adapter", "--to", "peft")
    maxdeck("convert", "judge", "merged", "--to", "hf", "--merge-lora")
    classifier = transformers.AutoModelForSequenceClassification
    adapted = peft.PeftModel.from_pretrained(classifier.from_pretrained("model", num_labels=1), "adapter")
    write_jsonl("prompts.jsonl", [{"prompt": "Hi"}])
    rl = ["rl", "load_parameters_path=model", "dataset_path=prompts.jsonl", "num_generations=2", "batch_size=1"]
    rl += ["max_prefill_predict_length=24", "max_target_length=28", "steps=1", "eval_interval=-1", "dtype=float32"]
    for source in ("judge", "adapter"):
        maxdeck(*rl, f"reward_model_path={source}", f"run_name=by-{source}")
        (group,) = maxdeck("runs", "rollouts", f"by-{source}", "--json").rows()
        for each in group["completions"]:
            messages = turns("user", "Hi") + turns("assistant", each["text"])
            for model in (adapted, classifier.from_pretrained("merged")):
                assert each["reward"] == pytest.approx(their_score(model, tokenizer, messages), abs=1e-4)
    assert "This is a reward model" in refused("generate", "judge", "--prompt", "Hi")
    assert "Use --to hf" in refused("convert", "merged", "a.gguf", "--to", "gguf")


@slow
def test_dpo_with_images_has_pytorchs_gradient():
    model, processor = save_media_model("qwen3_vl")
    a, b = save_image("a.png", 33, 21), save_image("b.png", 12, 40, 1)
    prompts = [user("See", a), user(b, "This")]
    answers = [("It is noise.", "No"), ("Dots", "A cat, I think")]
    whole = {
        side: [prompts[0], *turns("assistant", x)] for side, x in zip(("chosen", "rejected"), answers[0], strict=True)
    }
    write_jsonl(
        "rows.jsonl", [whole, {"prompt": "This", "chosen": "Dots", "rejected": answers[1][1], "image": "b.png"}]
    )
    keys = ["use_multimodal=true", "freeze_vision_encoder_params=false", "max_target_length=96", "global_batch_size=2"]
    maxdeck("dpo", *JOB, *keys, *ONE_PLAIN_STEP, "dpo_sft_weight=0.1", "dpo_beta=0.5", "run_name=a")

    def logprobs(prompt, answer):
        inputs = their_inputs(processor, [prompt, *turns("assistant", answer)])
        start = their_inputs(processor, [prompt], add_generation_prompt=True)["input_ids"].shape[1]
        each = model(**inputs).logits[0, :-1].log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
        return each[start - 1 : start + len(answer)]  # Its bytes, and the end of its turn.

    found = [[logprobs(prompt, answer) for answer in pair] for prompt, pair in zip(prompts, answers, strict=True)]
    leads = torch.stack([chosen.sum() - rejected.sum() for chosen, rejected in found])
    loss = -torch.nn.functional.logsigmoid(0.5 * (leads - leads.detach())).mean()
    (loss := loss - 0.1 * torch.cat([chosen for chosen, _ in found]).mean()).backward()
    assert metrics("a") == pytest.approx([loss.item()], rel=1e-4)
    maxdeck("convert", "a", "after", "--to", "hf")
    after = dict(type(model).from_pretrained("after").named_parameters())
    for name, weight in model.named_parameters():
        assert_close((weight - after[name]).detach(), weight.grad, 1e-3, name)
    write_jsonl(
        "rows.jsonl", [whole | {"chosen": [prompts[0], {"role": "assistant", "content": user("It", b)["content"]}]}]
    )
    assert "must be in the prompt" in refused("dpo", *JOB, *keys, "--dry-run")


@pytest.mark.parametrize("sharing", ["none", "mask", "expand"])
def test_packing_keeps_every_sequence_with_its_pair_and_its_extras(sharing):
    random = np.random.default_rng(0)
    for _ in range(10):
        count, length = 7, 12
        places = np.arange(length)
        ends = random.integers(1, length + 1, (count, 2, 1))
        prompts = random.integers(0, ends.min(1, keepdims=True))
        is_real = (places < ends) & (random.random((count, 1, 1)) > 0.1)
        tokens = np.where(places <= prompts, *(random.integers(1, 99, (count, n, length)) for n in (1, 2))) * is_real
        weights = np.float32(is_real & (places >= prompts))
        batch = Batch(tokens, tokens, places * is_real, np.int32(is_real), weights)
        packer = ExamplePacker(RowShape(0, 2 * length, 4, sharing, (4, length)), 3)
        pairs = Examples.of(packer(BatchWithExtras(batch, np.arange(count))), 2)
        exists = np.asarray(pairs.lengths[:, 0] > 0)
        numbers = np.asarray(pairs.values)[exists]
        assert sorted(numbers) == np.flatnonzero(is_real.any((1, 2))).tolist()
        expected = (tokens * (1 + places) * weights).sum(-1)[numbers]
        np.testing.assert_array_equal(pairs.sums(pairs.rows.tokens * (1 + pairs.rows.positions))[exists], expected)
        shared = (prompts[:, 0, 0] * is_real.any((1, 2))).sum() * (sharing != "none")
        assert pairs.tokens == is_real.sum() - shared
        assert pairs.context.sequence_counts.sum() == is_real.sum()
        is_used = [pairs.rows.segments[n::3].any() for n in range(3)]
        assert is_used == sorted(is_used, reverse=True)


@slow
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_next", ["load_balance_loss_weight=0.1", "load_balance_scope=sequence"]),  # Its layers expand the rows.
        ("deepseek_v32", []),  # It cannot share prompts.
        ("llama3", ["simulate_devices=4", "ici_tensor_parallelism=2", "precompute_reference=true"]),
    ],
)
def test_packed_pairs_train_as_plain_ones(family, keys):
    model_type, settings = CONFIGS[family]
    save_reference((model_type, settings | {"vocab_size": 264}), "model")
    save_chat_model("chat")
    write_jsonl("rows.jsonl", PAIRS * 2)
    job = ["dpo", *JOB, "tokenizer_path=chat", "global_batch_size=8", "gradient_accumulation_steps=4", "steps=2", *keys]
    maxdeck(*job, "run_name=packed")
    maxdeck(*job, "pack_examples=false", "run_name=plain")
    for name in ("loss", "grad_norm", "margin"):
        assert metrics("packed", name) == pytest.approx(metrics("plain", name), rel=1e-4, abs=1e-6)
    assert (metrics("packed", "tokens") < metrics("plain", "tokens")) == (family != "deepseek_v32")


def test_the_default_microbatches_are_as_many_as_keep_a_device_busy():
    save_chat_model("model")
    write_jsonl("rows.jsonl", PAIRS)

    def batch(*keys):
        found = with_batch(load_job(["dpo", *JOB, "max_target_length=128", *keys]), "cpu", 2).batch
        return found.global_batch_size, found.gradient_accumulation_steps

    assert batch("global_batch_size=16") == (16, 4)
    assert batch("global_batch_size=", "per_device_batch_size=8") == (16, 4)
    assert batch("global_batch_size=16", "gradient_accumulation_steps=1") == (16, 1)
    assert batch("global_batch_size=16", "pack_examples=false") == (16, 1)


def test_kto_reads_labels_as_people_write_them():
    save_chat_model("model")
    earlier = turns("user", "A") + turns("assistant", "B") + turns("user", "C")
    rows = [
        {"messages": earlier + turns("assistant", "D"), "kto_tag": "False"},
        {"question": "E", "answer": "F", "label": 1},
    ]
    write_jsonl("rows.jsonl", rows)
    shown = maxdeck("data", "preview", "kto", *JOB, "global_batch_size=2", "max_target_length=64", "--json").rows()
    learned = [[part["text"] for x in row["documents"] for part in x["parts"] if part["learned"]] for row in shown[:6]]
    assert learned == [[], ["D</s>"], ["F</s>"], ["F</s>"], [], ["D</s>"]]
    assert shown[5]["documents"][0]["text"] == "<s>user: E</s>assistant: D</s>"


@pytest.mark.parametrize(
    ("job", "row", "key", "words"),
    [
        ("kto", PAIRS[0], "steps=1", "run `maxdeck dpo` on pairs"),
        ("kto", {"prompt": "a", "completion": "b", "label": "maybe"}, "steps=1", "label should be true or false"),
        ("kto", {}, "use_dpo=true", "does not go with"),
        ("reward", PAIRS[0], "max_target_length=24", "max_target_length=24"),
        ("reward", PAIRS[0], "eval_prompts=Hi", "for a model that generates text"),
    ],
)
def test_refusals(job, row, key, words):
    save_chat_model("model")
    write_jsonl("rows.jsonl", [row])
    assert words in refused(job, *JOB, key, "--dry-run")


@slow
@pytest.mark.parametrize("job", ["kto", "reward", "dpo dpo_algo=ipo"])
def test_it_learns_a_preference_that_holds_for_unseen_rows(job):
    save_chat_model("model")
    words = ["".join(word) for word in np.random.default_rng(0).choice([*"abcdefgh"], (600, 5))]
    rows = [{"prompt": word, "chosen": word.upper(), "rejected": word} for word in words]
    if job == "kto":
        rows = [{"prompt": x, "completion": x.upper() if n % 2 else x, "label": n % 2} for n, x in enumerate(words)]
    write_jsonl("rows.jsonl", rows)
    keys = ["load_parameters_path=model", "dataset_path=rows.jsonl", "max_target_length=48", "global_batch_size=8"]
    maxdeck(*job.split(), *keys, PACKED, "steps=30", "learning_rate=2e-3", "run_name=a")
    before, after = library.Run("a").evaluations()
    if job == "kto":
        assert after["undesirable_reward"] < 0 < after["desirable_reward"] and after["loss"] < 0.8 * before["loss"]
    else:
        assert before["accuracy"] < 0.9 < after["accuracy"]
