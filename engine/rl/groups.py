"""Describes a prompt's scored episodes, for the training batch and for the run's stored rollouts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.rl.advantages import are_equal
from maxdeck.engine.rl.episodes import Episode
from maxdeck.engine.runs.rollouts import StoredCompletion, StoredGroup

METRICS = ("completion_tokens", "cut_off", "failed")
REWARD_METRICS = ("reward", "equal_rewards")
ENVIRONMENT_METRICS = ("turns", "tool_calls", "tool_errors")


class Group(NamedTuple):
    """Holds the episodes of one prompt, with their scores. NaN means that there is no score."""

    episodes: Sequence[Episode]
    scores: dict[str, np.ndarray]  # By reward function.
    rewards: np.ndarray
    staleness: int = 0  # The updates since the oldest weights that sampled it.

    @property
    def has_equal_rewards(self) -> bool:
        """Returns whether all advantages are 0."""
        return bool(are_equal(self.rewards))

    def metrics(self, index: int) -> dict[str, float | None]:
        """Returns what one episode adds to its step's metrics."""
        episode = self.episodes[index]
        values = {
            "reward": self.rewards[index],
            "completion_tokens": sum(logprob is not None for logprob in episode.logprobs),
            "cut_off": episode.is_truncated,
            "equal_rewards": self.has_equal_rewards,
            "failed": bool(episode.error),
            "staleness": self.staleness,
            "turns": sum(message["role"] == "assistant" for message in episode.messages),
            "tool_calls": episode.tool_calls,
            "tool_errors": episode.tool_errors,
        }
        values |= {f"reward/{name}": scores[index] for name, scores in self.scores.items()}
        return {name: as_number(value) for name, value in values.items()}

    def stored(self, step: int, advantages: np.ndarray) -> StoredGroup:
        """Returns the group's record, which has all that is needed to score it again."""
        completions = [
            StoredCompletion(
                text=episode.text,
                messages=episode.messages,
                ids=episode.tokens,
                ending=episode.ending,
                error=episode.error,
                scores={name: as_number(scores[index]) for name, scores in self.scores.items()},
                reward=as_number(self.rewards[index]),
                advantage=advantages[index],
            )
            for index, episode in enumerate(self.episodes)
        ]
        prompt = self.episodes[0].prompt
        return StoredGroup(
            step=step,
            where=prompt.where,
            prompt=prompt.given,
            row=dict(prompt.row),
            answer=prompt.answer,
            completions=completions,
        )


def as_number(value: float) -> float | None:
    """Returns a value as JSON stores it, with None for NaN."""
    return None if np.isnan(value) else float(value)
