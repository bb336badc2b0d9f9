"""Stored rollouts: their budget, `runs rollouts` and the Rollouts tab."""

from pathlib import Path

import numpy as np
from logged_runs import dashboard_of, write_run

from maxdeck.engine.runs.rollouts import RolloutWriter, StoredCompletion, StoredGroup, stored_sizes
from screens import driven
from support import maxdeck, refused


def group(step, prompt, *texts):
    """A text's reward is its length."""
    mean = np.mean([len(text) for text in texts])
    completions = [
        StoredCompletion(
            text=text,
            messages=[{"role": "assistant", "content": text}],
            ids=[1] * len(text),
            ending="stop",
            scores={"size": len(text)},
            reward=len(text),
            advantage=len(text) - mean,
        )
        for text in texts
    ]
    return StoredGroup(
        step=step, where="q.jsonl", prompt=prompt, row={"n": b"\xff"}, answer=42, completions=completions
    )


def run_with_rollouts():
    run, writer = write_run("r", "rl", steps=6, use_rl=True), RolloutWriter(2**20)
    writer.write(run, 0, [group(0, "Early?", "no", "a very long one"), group(0, "Same?", "x", "y")])
    writer.write(run, 2, [group(2, "Late?", "[red]\x1b[2J", "42")])
    return run


def prompts(*options):
    return [row["prompt"] for row in maxdeck("runs", "rollouts", "r", "--json", *options).rows()]


def test_the_budget_leaves_batches_from_all_of_the_run_and_a_resume_replaces_later_ones():
    run, writer = write_run("r", "rl", steps=6), RolloutWriter(2500)
    for step in range(200):
        writer.write(run, step, [group(step, "?", "a", "bb")])
    sizes = stored_sizes(run)
    assert 2000 < sum(sizes.values()) <= 2500 and {0, 199} < {*sizes} and np.diff([*sizes]).max() < 50
    RolloutWriter(2500).write(run, 100, [group(100, "?", "a", "bb")])
    assert max(stored_sizes(run)) == 100


def test_groups_are_shown_searched_and_sorted():
    run = run_with_rollouts()
    assert prompts() == ["Late?", "Early?", "Same?"] and prompts("--step", 0, "--limit", 1) == ["Early?"]
    assert prompts("--sort", "spread") == ["Early?", "Late?", "Same?"] and prompts("--search", "VERY") == ["Early?"]
    shown = maxdeck("runs", "rollouts", "r").out
    assert "[red]" in shown and "\x1b" not in shown and "expected: 42" in shown
    assert "#2 reward 15, advantage 6.5 #1 reward 2, advantage -6.5" in [
        " ".join(x.split()) for x in shown.splitlines()
    ]
    assert "nearest is --step 2" in refused("runs", "rollouts", "r", "--step", 3)
    (run.rollouts / "00000002.jsonl.gz").write_bytes(b"torn")
    assert "00000002.jsonl.gz is damaged" in refused("runs", "rollouts", "r")


def test_rescoring_shows_the_groups_whose_ranking_changes():
    run_with_rollouts()
    Path("new.py").write_text(
        "def size(completions, answer):\n    return [99 if x == '42' else len(x) for x in completions]"
    )
    result = maxdeck("runs", "rollouts", "r", "--rescore", "new.py", "--json")
    (changed,) = result.rows()
    assert (changed["before"], [each["reward"] for each in changed["completions"]]) == ([9, 2], [9, 99])
    assert "changes in 1 of 3 groups" in result.err
    assert "reward 2 -> 99" in maxdeck("runs", "rollouts", "r", "--rescore", "new.py").out


@driven
async def test_the_tab_follows_the_newest_batch_and_filters():
    run = run_with_rollouts()
    async with dashboard_of(run) as user:
        await user.sees("G:Roll", "Step 2: 1 of 1 groups", "[red]", "expected: 42", after=["G"])
        RolloutWriter(2**20).write(run, 4, [group(4, "Newest?", "a", "b")])
        await user.sees("Newest?")
        await user.sees("Early?", "Same?", after=["home"])
        await user.sees("1 of 2 groups", after=["slash", *"very", "enter"])
        assert "Same?" not in user.screen
        await user.sees("by best", after=["s"])
