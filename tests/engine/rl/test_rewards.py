from pathlib import Path

import numpy as np
import pytest
from math_verify import parse, verify

from maxdeck.engine.errors import InputError
from maxdeck.engine.rl import math_process
from maxdeck.engine.rl.episodes import Episode
from maxdeck.engine.rl.math_answers import final_answer, is_right
from maxdeck.engine.rl.rewards import Rewards
from rows import Job, user


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"\boxed{2\frac{1}{2}}", 2.5, 10.5),
        ("<answer>1 1/2</answer>", "1.5", 5.5),
        ("The answer is \N{MINUS SIGN}5", -5, 5),
        ("#### 18\nThat took 3 steps.", 18, 3),
        ("#### Step 1\nAdd them.\nThe total is 72.", "72", 1),
        ("#### 1. Add them\nThe total is 72.", "72", 1),
        ("#### **72**", "Twice 36.\n#### 72", 36),
        (r"<answer>\boxed{\text{72}}</answer>", 72, 7),
        ("<answer>0.00001</answer>", 0.00001, 0.00002),
        ("It is 1234.5", "1.234,5", "1,234"),
        ("It is 7", "Add 3 and 4, so the total is 7.", "Take 7 and add one, to get 8."),
        ("It is 50%", "50%", "5%"),
        ("3 apples, so <answer> $1,200.50 </answer> 7", "2401/2", 7),
        ("<answer>18 dollars a day</answer>", 18, 1),
        ("<answer>1 or 2</answer>", "1 or 2", 2),
        (r"<answer>2\pi</answer>", r"\pi + \pi", 2),
        (r"So it is $\frac{\sqrt{2}}{2}$.", r"\frac{1}{\sqrt{2}}", 2),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", "x^2 + 1"),
        (r"<think>\boxed{3}?</think> It costs $5, or $7.", 7, 3),
        ("from 10-3", 3, -3),
        ("After 2 tries, the answer is (B).", "b", "C"),
        ("<answer>Listen</answer>", ["hear", "listen"], "silent"),
    ],
)
def test_the_math_reward(completion, right, wrong):
    assert is_right(completion, right) and not is_right(completion, wrong)


def test_plain_numbers_compare_as_in_math_verify():
    numbers = ["0", "7", "7.0", "007", "-7", "1,200", "1200.00", "0.5", ".5", "0.51"]
    for first in numbers:
        for second in numbers:
            expected = verify(parse(f"${first}$", parsing_timeout=30), parse(f"${second}$", parsing_timeout=30))
            assert is_right(second, first) == expected, (first, second)


def test_a_comparison_that_never_ends_scores_nothing(monkeypatch):
    monkeypatch.setattr(math_process, "SECONDS_PER_COMPARISON", 1)
    assert not is_right(r"\boxed{9^{9^{9^{9}}}}", 3)
    monkeypatch.undo()
    assert is_right(r"\boxed{\sqrt{9}}", 3)
    assert final_answer("<answer>" * 10**5 + "1," * 10**5) == "1," * 10**5


def rewards_of(source, row, **keys):
    Path("rewards.py").write_text(source)
    job = Job("rl", reward_functions_path="rewards.py", **keys)
    prompts = [job.corpus(row).prompt(0)] * 2
    return Rewards(job.config, prompts, [1]), prompts


@pytest.mark.parametrize("prompt", ["ask", [user("ask")]])
def test_functions_take_messages_or_texts(prompt):
    source = """
def as_messages(prompts, completions, **others):
    return [len(p[-1]["content"] + c[0]["content"]) for p, c in zip(prompts, completions)]

def catching_errors(completions):
    def length(turns):
        try:
            return sum(len(turn.get("content")) for turn in turns)
        except Exception:
            return -1
    return [*map(length, completions)]

def as_texts(completions):
    return [len(text) for text in completions]

async def from_ids(completion_ids, trainer_state, log_metric, solution, **others):
    log_metric("count", 1)
    return [len(ids) + trainer_state.global_step + x for ids, x in zip(completion_ids, solution)]
"""
    rewards, prompts = rewards_of(source, {"prompt": prompt, "solution": 100})
    episodes = [Episode(prompts[0], "", []), Episode(prompts[1], "four", [1, 2])]
    assert rewards(episodes, 10).tolist() == [[3, 0, 0, 110], [7, 4, 4, 112]]


def test_a_function_that_fails_or_hangs_costs_only_that_episode():
    source = """
import time

def share(completions):
    for text in completions:
        try:
            time.sleep(3600 * (text == "hang"))
        except Exception:
            pass
    return [1 / len(text) / len(completions) for text in completions]
"""
    rewards, (prompt, _) = rewards_of(source, {"prompt": "a"}, reward_timeout_seconds=0.5)
    episodes = [Episode(prompt, text) for text in ("a", "hang", "", "ab")]
    np.testing.assert_array_equal(rewards.tolerantly(episodes)[:, 0], [1 / 2, np.nan, np.nan, 1 / 4])
    assert "over 0.5 seconds" in episodes[1].error and "ZeroDivisionError" in episodes[2].error
    hanging = [Episode(prompt, "hang") for _ in range(64)]
    with pytest.raises(InputError, match="took over"):
        rewards.tolerantly(hanging)
    assert sum(bool(episode.error) for episode in hanging) == 4


def test_an_imported_function_counts_unless_the_file_calls_it(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("shared_rewards.py").write_text("def one(completions): return [1] * len(completions)\ntwo = one")
    source = "from shared_rewards import one, two\ndef doubled(completions): return [2 * x for x in two(completions)]"
    assert [*rewards_of(source, {"prompt": "a"})[0].functions] == ["one", "doubled"]


def test_accuracy_does_not_depend_on_the_order_of_functions():
    def judge(*names, **keys):
        source = "".join(f"def {name}(completions): return [1] * len(completions)\n" for name in names)
        return rewards_of(source, {"prompt": "a", "answer": 1}, **keys)[0].accuracy_function

    assert judge("tidy", "is_correct") == judge("is_correct", "tidy") == "is_correct"
    assert judge("tidy", "brief") is None and judge("tidy") == "tidy"
    assert judge("tidy", "brief", reward_functions="brief,tidy") == "brief"
    assert judge("tidy", reward_functions="tidy,math") == "math"


def test_math_needs_an_answer():
    with pytest.raises(InputError, match="line 1: the math reward needs a field named answer, not only prompt, gold"):
        rewards_of("def own(completions): ...", {"prompt": "a", "gold": 1}, reward_functions="math")
