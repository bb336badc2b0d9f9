"""Turns the reward functions' scores into rewards, and a group's rewards into advantages. NaN means "no score"."""

import numpy as np

from maxdeck.engine.rl.config import Variant

_EPSILON = 1e-4


def totals(scores: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Returns each completion's weighted sum of scores [..., functions]. It is NaN if no function scored it."""
    return np.where(np.isnan(scores).all(-1), np.nan, np.nansum(scores * weights, -1))


def advantages(rewards: np.ndarray, variant: Variant) -> np.ndarray:
    """Returns the advantages of rewards [prompts, generations]. A reward that is NaN gets 0.

    advantage = (reward - baseline) / (standard deviation + 1e-4)

    The baseline is the mean of the group, or for RLOO of the rest of the group.
    """
    centered, others = _centered(rewards)
    if variant.leaves_one_out:
        centered = centered * (others + 1) / others
    if variant.scale_rewards == "none":
        return centered
    deviations, degrees = _centered(rewards if variant.scale_rewards == "group" else rewards.reshape(1, -1))
    return centered / (np.sqrt(np.square(deviations).sum(-1, keepdims=True) / degrees) + _EPSILON)


def are_equal(rewards: np.ndarray) -> np.ndarray:
    """Returns whether each group's rewards are all the same, so that it teaches nothing."""
    return np.abs(_centered(rewards)[0]).max(-1) < 1e-9


def _centered(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rewards less their row's mean, and each row's degrees of freedom."""
    is_scored = ~np.isnan(rewards)
    count = np.maximum(is_scored.sum(-1, keepdims=True), 1)
    return np.where(is_scored, rewards - np.nansum(rewards, -1, keepdims=True) / count, 0), np.maximum(count - 1, 1)
