"""Plays and scores groups of episodes. Each host takes a share of the prompts, and all get every result."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.rl.actor import Actor
from maxdeck.engine.rl.episodes import Episode, Player
from maxdeck.engine.rl.groups import Group
from maxdeck.engine.rl.prompts import Prompt
from maxdeck.engine.rl.rewards import Rewards


class StartedGroup(NamedTuple):
    """Holds a prompt whose episodes are under way."""

    prompt: Prompt
    episodes: list[Episode]  # Empty if another host plays them.
    is_own: bool  # Whether this host scores them.
    weights_step: int  # The updates that the oldest weights to sample them have had.


class Collector:
    """Turns prompts into scored groups. Every host must make the same calls."""

    def __init__(self, actor: Actor, player: Player, rewards: Rewards, run_seed: int) -> None:
        self._actor = actor
        self._player = player
        self._rewards = rewards
        self._run_seed = run_seed

    def start(self, prompts: Sequence[Prompt], size: int, sampling: Sampling, seed: int) -> list[StartedGroup]:
        """Starts `size` episodes of each prompt. Their random numbers do not depend on which host plays them."""
        seed = (self._run_seed * 1_000_003 + seed) % 2**32
        started = []
        for number, prompt in enumerate(prompts):
            is_own = number % hosts.count() == hosts.index()
            streams = range(number * size, (number + 1) * size) if is_own or self._actor.spans_hosts else ()
            episodes = [self._player.start(prompt, sampling, seed, stream) for stream in streams]
            started.append(StartedGroup(prompt, episodes, is_own, self._actor.weights_step or 0))
        return started

    def finish(self, started: Sequence[StartedGroup], step: int, *, is_asynchronous: bool = False) -> list[Group]:
        """Plays the groups to their end and scores them. If `is_asynchronous`, other episodes advance meanwhile."""
        played = [episode for group in started for episode in group.episodes]
        own = {number: group.episodes for number, group in enumerate(started) if group.is_own}
        finish = self._player.finish_asynchronously if is_asynchronous else self._player.finish_in_rounds
        with hosts.failing_together(InputError, InputError):
            try:
                finish(played, self._actor.scheduler.run)
                all_scores = iter(self._rewards.tolerantly([x for episodes in own.values() for x in episodes], step))
            finally:
                self._player.close(played)
        results = {number: (episodes, [next(all_scores) for _ in episodes]) for number, episodes in own.items()}
        if hosts.count() > 1:
            results = dict(_of_all_hosts(results, started))
        groups = []
        for number, each in enumerate(started):
            episodes, scores = results[number]
            by_function = dict(zip(self._rewards.functions, np.transpose(scores), strict=True))
            groups.append(
                Group(episodes, by_function, self._rewards.totals(np.array(scores)), step - each.weights_step)
            )
        _report_failures([episode for group in groups for episode in group.episodes])
        return groups


def _of_all_hosts(own: dict[int, Any], started: Sequence[StartedGroup]) -> Iterator[tuple[int, Any]]:
    message = [(n, [x.to_json() for x in episodes], np.array(scores).tolist()) for n, (episodes, scores) in own.items()]
    for number, episodes, scores in (each for sent in hosts.exchange_large(message) for each in sent):
        yield number, ([Episode.from_json(started[number].prompt, each) for each in episodes], scores)


def _report_failures(episodes: Sequence[Episode]) -> None:
    if failed := [episode for episode in episodes if episode.error]:
        cause = f"{failed[0].prompt.where}: {failed[0].error}"
        notice(f"{len(failed)} of {len(episodes)} episodes failed, and are left out. {cause}.")
