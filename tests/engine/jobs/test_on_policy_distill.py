"""On-policy distillation, against TRL's divergence on the completions that were sampled."""

import numpy as np
import pytest
from references import CONFIGS, assert_stepped_as, save_chat_model, save_reference, torch
from trl_side import turns

import maxdeck as library
from support import ONE_PLAIN_STEP, maxdeck, metrics, refused, write_jsonl

GKDTrainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
JOB = ["distill", "--on-policy", "load_parameters_path=student", "teacher_overrides.load_parameters_path=teacher"]
JOB += ["dataset_path=prompts.jsonl", "max_prefill_predict_length=28", "max_target_length=36", "dtype=float32"]
JOB += ["global_batch_size=4", "warmup_steps=0"]


@pytest.mark.parametrize(
    ("teacher_family", "keys", "beta"),
    [
        ("llama2", ["distill_divergence=jsd", "distill_jsd_beta=0.3", "num_generations=2"], 0.3),
        # The student could mask its shared prompts, and this teacher cannot.
        pytest.param("qwen3_next", ["num_generations=4"], 1, marks=pytest.mark.slow),
        pytest.param("llama2", ["distill_divergence=forward"], 0, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradient_are_trls(teacher_family, keys, beta):
    student, tokenizer = save_chat_model("student")
    model_type, settings = CONFIGS[teacher_family]
    teacher = save_reference((model_type, settings | {"vocab_size": 258}), "teacher", 1)
    write_jsonl("prompts.jsonl", ({"prompt": text} for text in ("Hi", "Why so?", "A", "Go on")))
    maxdeck(*JOB, *ONE_PLAIN_STEP, *keys, "run_name=a")
    logits = []
    for group in maxdeck("runs", "rollouts", "a", "--json").rows():
        prompt = tokenizer.apply_chat_template(turns("user", group["prompt"]), add_generation_prompt=True)["input_ids"]
        for each in group["completions"]:
            ids = torch.tensor([prompt + each["ids"]])
            logits.append([model(ids).logits[0, len(prompt) - 1 : -1] for model in (student, teacher)])
    assert len(logits) == 4
    ours, theirs = map(torch.cat, zip(*logits, strict=True))
    (loss := GKDTrainer.generalized_jsd_loss(ours, theirs.detach(), beta=beta)).backward()
    assert metrics("a") == pytest.approx([loss.item()], rel=1e-4)
    assert_stepped_as(student, "a", 1)


@pytest.mark.slow
def test_the_student_learns_to_answer_unseen_prompts_as_the_teacher_does():
    save_chat_model("student")
    words = ["".join(word) for word in np.random.default_rng(0).choice([*"abcdefgh"], (600, 3))]
    write_jsonl("chats.jsonl", ({"prompt": word, "completion": "Yes"} for word in words))
    write_jsonl("prompts.jsonl", ({"prompt": word} for word in words))
    keys = ["dataset_path=chats.jsonl", "max_target_length=36", "global_batch_size=8", "learning_rate=1e-2", "steps=60"]
    maxdeck("sft", "load_parameters_path=student", *keys, "run_name=teacher")
    keys = ["global_batch_size=8", "learning_rate=1e-2", "steps=100", "eval_interval=100", "eval_prompts=zzz"]
    maxdeck(*JOB, *keys, "distill_divergence=jsd", "run_name=a")
    before, after = library.Run("a").evaluations()
    assert after["loss"] < 0.25 * before["loss"]
    assert library.generate(library.load("a"), turns("user", "hhh"), max_new_tokens=6).text == "Yes"


@pytest.mark.parametrize("key", ["distill_alpha=0.2", "grpo_beta=0.1", "offline_data_dir=top"])
def test_the_keys_of_other_losses_are_refused(key):
    save_chat_model("student")
    save_chat_model("teacher")
    write_jsonl("prompts.jsonl", [{"prompt": "Hi"}])
    assert f"{key.partition('=')[0]} does not go with on-policy distillation" in refused(*JOB, key, "--dry-run")
