"""GRPO and GSPO, against their papers' formulas in PyTorch."""

import json
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, assert_stepped_as, save_chat_model, save_reference, their_greedy, torch
from steering import assert_same_run, train_with

from maxdeck.engine.formats.native import read_record
from maxdeck.engine.rl.advantages import advantages, totals
from maxdeck.engine.rl.config import RlConfig, Variant
from maxdeck.engine.rl.rewards import right_answer, tagged_answer
from maxdeck.engine.runs.events import read_events
from support import ONE_PLAIN_STEP, maxdeck, metrics, refused, write_jsonl

JOB = ["load_parameters_path=model", "dataset_path=prompts.jsonl", "reward_functions_path=rewards.py", "batch_size=2"]
JOB += [
    "max_target_length=40",
    "max_prefill_predict_length=32",
    "rl.num_generations=3",
    "decode_sampling_temperature=0.7",
]
JOB += ["dtype=float32", "attention=reference", "warmup_steps_fraction=0", "loss_chunk_tokens=48"]
PROMPTS = ["Hi", "A longer one", "Why?"]
LETTERS = "def letters(completions):\n    return [sum(map(str.isalpha, text)) / 8 for text in completions]\n"


def prepare(rewards=LETTERS):
    write_jsonl("prompts.jsonl", ({"prompt": text, "answer": n} for n, text in enumerate(PROMPTS)))
    Path("rewards.py").write_text(rewards)
    return save_chat_model("model")


def events(run, kind):
    return [event for event in read_events(Path("runs", run, "events")) if event["type"] == kind]


def their_logprobs(model, prompt, tokens):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / 0.7
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


@pytest.mark.parametrize("algo", ["grpo", "gspo-token", pytest.param("gspo", marks=pytest.mark.slow)])
def test_the_second_update_on_a_batch(algo):
    """By then the ratios and the KL have moved."""
    start, tokenizer = prepare()
    keys = [*JOB, *ONE_PLAIN_STEP, f"rl.loss_algo={algo}", "num_iterations=2", "grpo_beta=0.3", "epsilon_high=0.28"]
    keys += [
        "learning_rate=0.01",
        "learning_rate_final_fraction=1",
        "checkpoint_period=1",
        "save_checkpoint_on_start=true",
    ]
    maxdeck("rl", *keys, "steps=2", "run_name=a")
    maxdeck("convert", "runs/a/checkpoints/0", "between", "--to", "hf")
    model, losses, clipped = type(start).from_pretrained("between"), [], []
    completions = read_record(Path("runs/a/checkpoints/0"))["data_position"]["completions"]
    texts = [tokenizer.decode(each[1], skip_special_tokens=True) for each in completions]
    rewards = torch.tensor([sum(map(str.isalpha, text)) / 8 for text in texts]).reshape(2, 3)
    leads = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    for (prompt, tokens, sampled, *_), lead in zip(completions, leads.ravel(), strict=True):
        old, new = their_logprobs(start, prompt, tokens).detach(), their_logprobs(model, prompt, tokens)
        assert np.abs(old.numpy() - sampled).max() < 1e-4
        ratio = (new - old).exp() if algo == "grpo" else (new - old).mean().exp().expand(len(new))
        ratio = ratio.detach() * new.exp() / new.exp().detach() if algo == "gspo-token" else ratio
        gain = torch.minimum(ratio * lead, ratio.clamp(0.8, 1.28) * lead)
        losses.append((0.3 * ((old - new).exp() - (old - new) - 1) - gain).mean())
        clipped += (gain < ratio * lead).tolist()
    (loss := torch.stack(losses).mean()).backward()
    assert len({len(each[0]) for each in completions}) == 2 and metrics("a", "sampler_gap")[0] < 1e-5
    assert metrics("a")[1] == pytest.approx(loss.item(), rel=1e-3)
    assert 0 < metrics("a", "clip_fraction")[1] == pytest.approx(np.mean(clipped)) and not all(clipped)
    assert metrics("a", "reward") == pytest.approx([rewards.mean().item()] * 2)
    assert_stepped_as(model, "a", 0.01)


@pytest.mark.parametrize(
    "keys", [[], pytest.param(["enable_lora=true", "weight_quantization=int8"], marks=pytest.mark.slow)]
)
def test_resuming_within_a_batch_and_the_last_short_one(keys):
    prepare()
    keys = [*JOB, *keys, "num_iterations=2", "grpo_beta=0.1", "learning_rate=1e-3", "eval_interval=-1", "num_epoch=1"]
    maxdeck("rl", *keys, "run_name=whole")
    assert (
        len(metrics("whole")) == 4 and len([x for x in events("whole", "compiled") if x["name"] == "train_step"]) == 1
    )
    assert [(x["name"], x["step"]) for x in events("whole", "sample")] == [("completion", 0), ("completion", 2)]
    for steps in (1, 4):
        maxdeck("rl", *keys, "run_name=parts", "learning_rate_schedule_steps=4", f"steps={steps}")
    assert [metrics("parts", x) for x in ("loss", "kl")] == [metrics("whole", x) for x in ("loss", "kl")]


@pytest.mark.slow
@pytest.mark.parametrize("keys", [[], ["scan_layers=true", "simulate_devices=8", "gradient_accumulation_steps=2"]])
def test_the_samplers_experts_are_replayed(keys, monkeypatch):
    prepare()
    start = save_reference(("mixtral", CONFIGS["mixtral"][1] | {"vocab_size": 258}), "model")
    keys = [*JOB, *ONE_PLAIN_STEP, *keys, "router_replay=true", "num_iterations=2", "load_balance_loss_weight=0"]
    keys += ["max_target_length=72", "max_prefill_predict_length=64"]
    keys += ["learning_rate=0.02", "learning_rate_final_fraction=1", "learning_rate_schedule_steps=2"]
    maxdeck("rl", *keys, "run_name=a")
    maxdeck("convert", "a", "between", "--to", "hf")
    maxdeck("rl", *keys, "run_name=a", "steps=2")
    maxdeck("rl", *keys, "run_name=whole", "steps=2")
    assert metrics("a") == metrics("whole") and metrics("a", "sampler_gap")[0] < 1e-5

    model, losses, moved = type(start).from_pretrained("between"), [], []
    completions = read_record(Path("runs/a/checkpoints/0"))["data_position"]["completions"]
    for prompt, tokens, sampled, lead, _ in completions:
        chosen, top_k = [], torch.topk
        with monkeypatch.context() as patch:
            patch.setattr(torch, "topk", lambda *x, to=chosen, f=top_k, **k: to.append(f(*x, **k)) or to[-1])
            their_logprobs(start, prompt, tokens)

            def replayed(scores, *rest, chosen=chosen, top_k=top_k, **options):
                experts, own = chosen.pop(0).indices, top_k(scores, *rest, **options).indices
                moved.append((experts[:-1, :, None] != own[:-1, None]).all(-1))
                return scores.gather(-1, experts), experts

            patch.setattr(torch, "topk", replayed)
            ratio = (their_logprobs(model, prompt, tokens) - torch.tensor(sampled)).exp()
        losses.append(-torch.minimum(ratio * lead, ratio.clamp(0.8, 1.2) * lead).mean())
    torch.stack(losses).mean().backward()
    assert_stepped_as(model, "a", 0.02)
    layers = model.config.num_hidden_layers
    most = max(torch.cat(moved[n::layers]).float().mean().item() for n in range(layers))
    assert most > 0 and metrics("a", "rerouted") == pytest.approx([0, most])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["grpo", "gspo"])
def test_packed_completions_train_as_they_do_apart(algo):
    prepare()
    keys = [*JOB, *ONE_PLAIN_STEP, "max_target_length=96", "max_prefill_predict_length=88", f"loss_algo={algo}"]
    keys += ["num_iterations=2", "steps=4", "grpo_beta=0.1", "learning_rate=0.01"]
    maxdeck("rl", *keys, "run_name=apart", "pack_completions=false", "gradient_accumulation_steps=1")
    maxdeck("rl", *keys, "run_name=packed", "gradient_accumulation_steps=3")
    assert max(metrics("packed", "tokens")) < 3 * 96  # So some rows hold several, and a microbatch is empty.
    assert sum(metrics("packed", "tokens")) < sum(metrics("apart", "tokens")) / 2  # A prompt is computed once.
    for name in ("reward", "grad_norm", "kl", "loss", "clip_fraction"):
        assert metrics("packed", name) == pytest.approx(metrics("apart", name), rel=1e-3, abs=1e-6), name


@pytest.mark.slow
def test_on_a_mesh():
    prepare()
    keys = [*JOB, "num_batches=3", "grpo_beta=0.1", "learning_rate=1e-3", "eval_interval=-1"]
    maxdeck("rl", *keys, "run_name=one")
    maxdeck("rl", *keys, "run_name=eight", "simulate_devices=8", "scan_layers=true", "gradient_accumulation_steps=2")
    assert metrics("eight", "reward") == pytest.approx(metrics("one", "reward"))
    assert metrics("eight", "kl") == pytest.approx(metrics("one", "kl"), rel=1e-2, abs=1e-8)


def test_a_processor_rewards_that_abstain_or_fail_and_evaluation():
    model, tokenizer = prepare()
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "HI"}], add_generation_prompt=True)["input_ids"]
    greedy = tokenizer.decode(their_greedy(model, asked, 8), skip_special_tokens=True)
    Path("process.py").write_text("def process_data(row):\n    return row | {'prompt': row['prompt'].upper()}")
    Path("rewards.py").write_text(
        "def same(completions, answer):\n"
        f"    return [x == {greedy!a} if n < 2 else None for x, n in zip(completions, answer)]\n"
        "def one(completions, **fields):\n    return [1] * len(completions)\n"
        "def fragile(completions, answer):\n    return [1 / (n - 1) for n in answer]"
    )
    keys = [*JOB, "dataset_processor_path=process.py", "batch_size=3", "steps=1"]
    maxdeck("rl", *keys, "reward_functions=same,one", "eval_dataset_path=prompts.jsonl", "run_name=a")
    assert (events("a", "eval")[0]["accuracy"], events("a", "eval")[0]["reward"]) == pytest.approx((1 / 3, 4 / 3))
    assert [metrics("a", name) for name in ("reward", "equal_rewards", "grad_norm")] == [[1], [1], [0]]
    assert events("a", "eval")[0]["reward/same"] == 0.5
    error = refused("rl", *keys, "reward_functions=fragile", "--dry-run")
    assert "prompts.jsonl, line 2: the reward fragile failed" in error and "ZeroDivisionError" in error


@pytest.mark.slow
def test_pass_at_k_and_the_majority():
    """The right ones are the first of each prompt's four, and all four of the last prompt's."""
    prepare("def f(completions, answer):\n    return [at % 4 == 0 or n == 2 for at, n in enumerate(answer)]")
    maxdeck("rl", *JOB, "steps=1", "num_eval_passes=4", "eval_dataset_path=prompts.jsonl", "run_name=a")
    found = events("a", "eval")[0]
    assert (found["accuracy"], found["pass_at_k"]) == (0.5, 1) and found["majority"] >= 1 / 3


def test_built_in_rewards_and_advantages():
    usual = RlConfig()
    assert right_answer(["0.5", "5", "1"], ["1/2", "so #### 4", None], usual) == [1, 0, None]
    assert tagged_answer(["so <answer>4</answer>\n", "<answer>4</answer> or 5"], usual) == [0.1, 0]
    weighted = RlConfig(
        reward_exact_answer=3,
        penalty_incorrect_answer=-1,
        penalty_incorrect_format=-0.5,
        reward_exact_format_match=2,
        reward_partial_format_match=0.25,
    )
    texts = ["<reasoning>So.</reasoning><answer>4</answer>", "<answer>5</answer>", "No idea."]
    assert right_answer(texts, [4] * 3, weighted) == [3, -0.5, -1]
    assert tagged_answer(texts, weighted) == [3, 1.5, -2]
    rewards = totals(np.array([[[1, np.nan], [2, 1], [np.nan, np.nan]], [[0.1, 0]] * 3, [[np.nan] * 2] * 3]))
    assert advantages(rewards, Variant()) == pytest.approx(np.array([[-1, 1, 0], [0] * 3, [0] * 3]) / 2**0.5, abs=1e-4)


def test_refusals():
    prepare()
    for keys, words in (
        (["global_batch_size=4"], "times num_generations"),
        (["max_prefill_predict_length=4"], "3 of 3 prompts have over"),
        (["max_prefill_predict_length=40"], "room for completions"),
        (["reward_functions=maths"], "maths is not one of math, format, letters"),
        (["train_data_columns=task"], "line 1: expected the fields task"),
        (["rollout_data_parallelism=3"], "must divide the 1 device"),
        (["dataset_processor_path=rewards.py"], "should define process_data"),
    ):
        assert words in refused("rl", *JOB, *keys, "--dry-run")
    Path("broken.py").write_text("def short(completions, limit):\n    return [len(x) < limit for x in completions]")
    assert "the reward short failed" in refused("rl", *JOB, "reward_functions_path=broken.py", "--dry-run")
    assert "Set global_batch_size" in refused("train", "batch_size=4")
    assert json.loads(maxdeck("rl", *JOB, "use_pathways=False", "--dry-run", "--json").out)["global_batch_size"] == 6


def test_several_passes_of_num_batches_repeat_the_same_prompts():
    prepare("def which(completions, number):\n    return number")
    write_jsonl("prompts.jsonl", ({"prompt": "a", "number": 2**n} for n in range(12)))
    maxdeck("rl", *JOB, "num_batches=2", "num_epoch=3", "run_name=a")
    sums = np.reshape(metrics("a", "reward"), (3, 2)).sum(1) * 2
    assert sums == pytest.approx([sums[0]] * 3) and round(sums[0]).bit_count() == 4


@pytest.mark.slow
def test_it_is_steered_and_forked():
    prepare()
    keys = [*JOB, "num_iterations=2", "grpo_beta=0.1", "learning_rate=1e-3", "eval_interval=-1", "checkpoint_period=2"]
    edits = ["learning_rate=3e-3", "steps=6"]
    train_with({3: [["runs", "set", "live", *edits]]}, *keys, "steps=4", "run_name=live", command=["rl"])
    train_with({3: [["runs", "stop", "edited"]]}, *keys, "steps=4", "run_name=edited", command=["rl"])
    maxdeck("rl", *keys, *edits, "run_name=edited")
    assert_same_run("live", "edited", 5)
    maxdeck("runs", "fork", "live", "--step", "2", "run_name=branch")
    assert_same_run("live", "branch", 5)
