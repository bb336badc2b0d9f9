"""Scores stored rollouts again with other reward functions, to show which rankings change."""

from collections.abc import Iterable, Iterator
from itertools import combinations

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.rl.advantages import advantages
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.episodes import Episode
from maxdeck.engine.rl.groups import as_number
from maxdeck.engine.rl.prompts import Prompt
from maxdeck.engine.rl.rewards import ENVIRONMENT, REWARD_MODEL, Rewards
from maxdeck.engine.runs.rollouts import StoredGroup


def rescored(config: Config, batches: Iterable[list[StoredGroup]]) -> Iterator[tuple[StoredGroup, StoredGroup]]:
    """Yields each group as it was stored, and as the config's rewards score it.

    The scores of an environment and of a reward model are kept.
    """
    rewards = None
    for groups in filter(None, batches):
        episodes = [episode for group in groups for episode in _episodes(group)]
        if rewards is None:
            has_environment = ENVIRONMENT in groups[0].completions[0].scores
            rewards = Rewards(config, [each.prompt for each in episodes], episodes[0].tokens, has_environment)
        scores = rewards.tolerantly(episodes, groups[0].step).reshape(len(groups), -1, len(rewards.functions))
        errors = (episode.error for episode in episodes)
        totals = rewards.totals(scores)
        new_advantages = advantages(totals, config.section(RlConfig).variant)
        for group, *results in zip(groups, scores, totals, new_advantages, strict=True):
            changed = group.model_copy(deep=True)
            for completion, own_scores, total, advantage in zip(changed.completions, *results, strict=True):
                completion.scores = dict(zip(rewards.functions, map(as_number, own_scores), strict=True))
                completion.error = next(errors)
                completion.reward = as_number(total)
                completion.advantage = float(advantage)
            yield group, changed


def has_other_ranking(before: StoredGroup, after: StoredGroup) -> bool:
    """Returns whether any two completions compare differently, which includes a tie that is made or broken."""

    def comparisons(group: StoredGroup) -> list[float | None]:
        pairs = combinations((each.reward for each in group.completions), 2)
        return [None if a is None or b is None else np.sign(round(a - b, 9)) for a, b in pairs]

    return comparisons(before) != comparisons(after)


def _episodes(group: StoredGroup) -> Iterator[Episode]:
    prompt = Prompt(group.where, [], group.prompt, group.row, group.answer)
    for each in group.completions:
        episode = Episode(prompt, each.text, each.ids, messages=each.messages)
        episode.environment_reward = each.scores.get(ENVIRONMENT)
        episode.reward_model_score = each.scores.get(REWARD_MODEL)
        episode.error = each.error if each.ending == "failed" else ""
        yield episode
