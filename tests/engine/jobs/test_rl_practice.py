"""RL jobs with several turns, dynamic sampling, rewards that fail, and rehearsals."""

import json
from pathlib import Path

import numpy as np
import pytest
from references import assert_stepped_as, save_chat_model, torch

from maxdeck.engine.formats.native import read_record
from support import ONE_PLAIN_STEP, maxdeck, metrics, refused, write_jsonl

JOB = ["load_parameters_path=model", "dataset_path=prompts.jsonl", "batch_size=2", "num_generations=3", "run_name=a"]
JOB += ["max_target_length=40", "max_prefill_predict_length=32", "dtype=float32", "attention=reference"]
JOB += ["warmup_steps_fraction=0", "eval_interval=-1", "enable_data_shuffling=false"]
ECHO = """
class Echo:
    def reset(self, answer):
        self.turns = 0
        return f" {answer}"

    def step(self, action):
        self.turns += 1
        return action[:2], len(action), self.turns == 2
"""


def prepare(rewards=None, count=6):
    """The model ends its turn on any of a quarter of its tokens."""
    write_jsonl("prompts.jsonl", ({"prompt": f"Say {n}", "answer": 100 + n} for n in range(count)))
    model, _ = save_chat_model("model")
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [*range(190, 258)]}))
    Path("rewards.py").write_text(
        f"def f(completions, answer):\n    return [{rewards} for x, n in zip(completions, answer)]"
    )
    return model


def stored(*options):
    return maxdeck("runs", "rollouts", "a", "--json", *options).rows()


def test_only_the_models_own_tokens_are_learned_and_the_run_resumes_exactly():
    model = prepare()
    Path("echo.py").write_text(ECHO)
    keys = [*JOB, *ONE_PLAIN_STEP, "environment_path=echo.py", "max_target_length=120", "learning_rate=0.01"]
    keys += ["num_iterations=2", "entropy_coef=0.1", "learning_rate_schedule_steps=4", "learning_rate_final_fraction=1"]
    assert "The reward is the sum of environment." in maxdeck("rl", *keys, "--dry-run").err
    maxdeck("rl", *keys)
    losses, entropies = [], []
    completions = read_record(Path("runs/a/checkpoints/0"))["data_position"]["completions"]
    for prompt, tokens, sampled, lead, _ in completions:
        is_own = [logprob is not None for logprob in sampled]
        everything = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        own = everything[range(len(tokens)), tokens][is_own]
        np.testing.assert_allclose(own.detach(), [x for x in sampled if x is not None], atol=1e-4)
        assert is_own[0] and is_own[-1] and not all(is_own)
        losses.append(-lead * (own - own.detach()).exp().mean())
        entropies.append(-(everything.exp() * everything).sum(-1)[is_own])
    entropy = torch.cat(entropies).mean()
    (torch.stack(losses).mean() - 0.1 * entropy).backward()
    assert_stepped_as(model, "a", 0.01)
    assert metrics("a", "entropy") == pytest.approx([entropy.item()], rel=1e-4) and metrics("a", "turns") == [2]
    saved = [each for group in stored() for each in group["completions"]]
    assert [(each["ids"], each["advantage"]) for each in saved] == [(each[1], each[3]) for each in completions]
    assert [message["role"] for message in saved[0]["messages"]] == ["assistant", "user", "assistant"]

    maxdeck("rl", *keys, "steps=4")
    maxdeck("rl", *keys, "steps=4", "run_name=whole")
    assert metrics("a") == metrics("whole")


def test_dapo_replaces_equal_groups_and_masks_truncated_completions():
    prepare("len(x) * (n % 2) if n != 100 else 1 / 0")
    keys = ["reward_functions_path=rewards.py", "loss_algo=dapo", "steps=1", "num_iterations=2", "num_generations=8"]
    result = maxdeck("rl", *JOB, *keys, "max_target_length=36", "reward_weights=0.5")
    assert "episodes failed, and are left out. prompts.jsonl, line 1: the reward f failed" in result.err
    groups = stored()
    assert [group["answer"] for group in groups] == [101, 103, 102, 100]
    assert all(each["reward"] == len(each["text"]) / 2 for each in groups[0]["completions"])
    assert (metrics("a", "equal_rewards"), metrics("a", "failed")) == ([0.5], [0.25])
    completions = read_record(Path("runs/a/checkpoints/0"))["data_position"]["completions"]
    assert [bool(each[1]) for each in completions] == [True] * 16 + [False] * 16
    is_cut = [each["ending"] == "length" for group in groups[:2] for each in group["completions"]]
    assert [None in each[2] for each in completions[:16]] == is_cut and 0 < sum(is_cut) < 16


@pytest.mark.parametrize(
    ("reward", "problems"),
    [
        ("(str(n) in x) + 0.01 * ('a' < x[:1] < 'z')", []),
        ("1", ["constant"]),
        pytest.param("str(n) in x", ["no signal"], marks=pytest.mark.slow),
        ("-(str(n) in x) - 0.01 * (x[:1] in 'SL')", ["inverted"]),
        ("(str(n) in x) + len(x) / 100", ["gameable"]),
    ],
)
def test_a_rehearsal_finds_planted_faults(reward, problems):
    prepare(reward, count=8)
    keys = ["reward_functions_path=rewards.py", "batch_size=8", "num_generations=8", "max_target_length=64"]
    result = maxdeck("rl", *JOB, *keys, "--rehearse", "--json", code=1 if problems else 0)
    report = json.loads(result.out)
    assert [*report["problems"]] == problems and report["completions"] == 64 and not Path("runs").exists()


def test_bad_keys_are_refused():
    prepare("1")
    keys = ["rl", *JOB, "reward_functions_path=rewards.py", "--dry-run"]
    assert "Give one for each of f" in refused(*keys, "reward_weights=1,2")
    assert "Remove sampler_correction" in refused(*keys, "sampler_correction=token_mask", "num_iterations=2")
    assert "cannot go with --dry-run" in refused(*keys, "--rehearse")
