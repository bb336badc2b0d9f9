"""Turns the scores of held-out episodes into an evaluation's metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from maxdeck.engine.rl.groups import Group
from maxdeck.engine.rl.math_answers import final_answer
from maxdeck.engine.rl.rewards import Rewards


def evaluation_sums(rewards: Rewards, groups: Sequence[Group]) -> tuple[Any, Any, Any]:
    """Returns a result like `Trainer.eval_step`'s, for some prompts' episodes. Its loss is -reward."""
    by_function = {name: np.ravel([group.scores[name] for group in groups]) for name in rewards.functions}
    values = {"reward": np.ravel([group.rewards for group in groups])}
    values |= {f"reward/{name}": x for name, x in by_function.items()}
    if rewards.accuracy_function:
        texts = [episode.text for group in groups for episode in group.episodes]
        is_right = rewards.are_right(by_function[rewards.accuracy_function])
        values |= _accuracies(is_right, texts, len(groups[0].episodes))
    averaged = {name: (np.nansum(x), np.isfinite(x).sum()) for name, x in values.items()}
    total, count = averaged["reward"]
    return {"policy": -total}, {"policy": count}, averaged


def _accuracies(is_right: np.ndarray, texts: Sequence[str], tries: int) -> dict[str, Any]:
    """Returns each prompt's accuracy from its `tries` completions, with pass@k and majority vote for several."""
    is_right = is_right.reshape(-1, tries)
    if tries == 1:
        return {"accuracy": is_right.mean(1)}
    answers = [[*map(final_answer, texts[at : at + tries])] for at in range(0, len(texts), tries)]
    voted = [each.index(Counter(each).most_common(1)[0][0]) for each in answers]
    return {"accuracy": is_right.mean(1), "pass_at_k": is_right.any(1), "majority": is_right[range(len(voted)), voted]}
