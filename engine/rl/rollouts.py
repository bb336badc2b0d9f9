"""Generates RL's batches from the model's own completions and their rewards, and evaluates it on held-out prompts."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import grain
import numpy as np

from maxdeck.engine.data.loader.data_changes import continuation
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.loader.streams import epoch_seed
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import turn_ends
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.notices import notice
from maxdeck.engine.rl.actor import Actor
from maxdeck.engine.rl.advantages import advantages
from maxdeck.engine.rl.batches import Completion, as_batch, filling_order
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.episodes import Episode, Player
from maxdeck.engine.rl.evaluation import evaluation_sums
from maxdeck.engine.rl.groups import ENVIRONMENT_METRICS, METRICS, Group
from maxdeck.engine.rl.prompts import Prompt, Prompts
from maxdeck.engine.rl.rewards import SAMPLE_COMPLETION, Rewards, failure_of
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.rollouts import RolloutWriter, StoredGroup
from maxdeck.engine.train.step import TrainState

if TYPE_CHECKING:
    from maxdeck.engine.jobs.job import Job

_SHOWN_CHARACTERS = 2000
_CHECKED_PROMPTS = 64
_CHECKED_EPISODES = 4
_STEPS_PER_ROUND = 2**24  # This keeps the seeds of a step's further rounds apart from those of other steps.


class Rollouts:
    """Implements the loop's `BatchSource` by sampling. It runs on one host, between training steps."""

    waits_for = "rollout_seconds"

    def __init__(self, job: "Job", actor: Actor) -> None:
        assert isinstance(job.dataset.train, Prompts) and job.tokenizer
        self._job = job
        self._prompts = job.dataset.train
        self._tokenizer = job.tokenizer
        self._actor = actor
        self._settings = job.config.section(RlConfig)
        self._group_size = self._settings.num_generations
        self._sample = self._prompts.sample(_CHECKED_PROMPTS)
        self._sample_ids = job.tokenizer.encode(SAMPLE_COMPLETION)
        self._player = Player(job.config, job.tokenizer, turn_ends(job.stop_ids, job.tokenizer))
        file = self._player.file
        self.rewards = Rewards(job.config, self._sample, self._sample_ids, bool(file and file.gives_rewards))
        notice(self.rewards.describe())
        if file and file.tools:
            notice(f"The model's tools are {', '.join(tool.name for tool in file.tools)}.")
        self._metrics = [
            *METRICS,
            *(ENVIRONMENT_METRICS if file else ()),
            *(f"reward/{x}" for x in self.rewards.functions),
        ]
        self._rows = job.config.batch.global_batch_size
        self._batch_prompts = self._rows // self._group_size
        decode = job.config.decode
        nucleus = decode.decode_sampling_nucleus_p if decode.decode_sampling_nucleus_p > 0 else 1.0
        self._sampling = Sampling(decode.decode_sampling_temperature, decode.decode_sampling_top_k, nucleus)
        self._epoch = 0
        self._next_prompt = 0
        self._updates_left = 0
        self._data = job.dataset.mixture[0][0]
        self._completions: list[Completion] = []
        shape = (self._rows, job.config.data.max_target_length, *job.trainer.model.layers.routes_shape())
        self._routes = np.zeros(shape, np.int16) if self._settings.router_replay else None
        self._writer = RolloutWriter(self._settings.rollout_budget_mb * 2**20)
        self._log: EventLog | None = None
        self._unlogged: list[StoredGroup] = []
        self._shown_prompt = ""

    def check_rewards(self) -> None:
        """Scores a fixed completion for some real prompts, from the evaluation data too."""
        self.rewards.require_answers(self._prompts.sample(10_000))
        held_out = self._job.dataset.held_out
        prompts = self._sample + (held_out.sample(_CHECKED_PROMPTS) if isinstance(held_out, Prompts) else [])
        if not self._player.file:
            self.rewards([Episode(prompt, SAMPLE_COMPLETION, self._sample_ids) for prompt in prompts])
            return
        try:  # Rewards may read the environments, so these episodes are played, with a stand-in for the model.
            self.rewards(self._player.play(prompts[:_CHECKED_EPISODES], self._sampling, 0, self._fixed_replies))
        finally:
            self._player.close()

    def _fixed_replies(self, requests: Sequence[GenerationRequest]) -> Iterator[GenerationReply]:
        for request in requests:
            ids = [*self._sample_ids[: request.max_new_tokens - 1], *[*request.stop_ids][:1]]
            yield GenerationReply(request, [ScoredToken(token, 0.0, True, []) for token in ids], finish_reason="stop")

    def follow(self, job: "Job") -> None:
        """Continues with a job whose steps or epochs may have changed."""
        self._job = job
        self.rewards.max_steps = job.config.run.steps
        vars(self).pop("_pool", None)

    def attach_log(self, log: EventLog) -> None:
        """Records each batch from now on, and the one that was sampled before the log opened."""
        self._log = log
        self._record()

    def next(self, state: TrainState) -> Any | None:
        """Returns the next batch, or None after the last epoch. Each batch is returned num_iterations times."""
        if not self._updates_left:
            if not (groups := self._sample_batch(state)):
                return None
            self._use(groups, int(state.step))
            self._updates_left = self._settings.num_iterations
        self._updates_left -= 1
        config = self._job.config
        layout = self._job.layout
        microbatches = self._job.trainer.microbatches
        shape = layout.plan.padded_rows(self._rows, microbatches), config.data.max_target_length
        order = filling_order(shape[0], microbatches, layout.mesh.shape["diloco"])
        per_row = self._settings.completions_per_row
        batch = as_batch(self._completions, self._routes, shape, order, per_row, self._metrics)
        return to_devices(batch, layout, microbatches)

    def is_ready(self) -> bool:
        """Returns whether the next batch reuses completions, and so needs no sampling."""
        return self._updates_left > 0

    def position(self) -> dict[str, Any]:
        """Returns the position among the prompts, with the completions that still have updates left."""
        pending = {"updates_left": self._updates_left, "completions": self._completions} if self._updates_left else {}
        pending |= {"routes": self._routes.astype("<i2").tobytes()} if pending and self._routes is not None else {}
        return {"epoch": self._epoch, "prompt": self._next_prompt, **self._data.signature, **pending}

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a position. If the prompts have changed, the epoch starts again."""
        read_in_order = None if self._job.config.data.enable_data_shuffling else position["prompt"]
        if continuation(position, self._data, read_in_order=read_in_order) != "same place":
            position = position | {"prompt": 0}
        self._epoch = position["epoch"]
        self._next_prompt = position["prompt"]
        self._updates_left = position.get("updates_left", 0)
        self._completions = [Completion(*each) for each in position.get("completions", [])]
        if self._routes is not None and self._updates_left:
            self._routes = np.frombuffer(position["routes"], "<i2").reshape(self._routes.shape)

    def close(self) -> None:
        """Does nothing, since rollouts use no thread."""

    def _take_prompts(self, count: int) -> list[Prompt]:
        """Returns the next prompts, which may span two epochs. They are fewer than `count` only at the run's end."""
        data = self._job.config.data
        found = list[Prompt]()
        while len(found) < count:
            if self._next_prompt >= len(self._pool):
                if 0 < data.num_epoch <= self._epoch + 1:
                    break
                self._epoch = self._epoch + 1
                self._next_prompt = 0
            place = self._order(len(self._pool), self._epoch)[self._next_prompt]
            found += filter(None, [self._prompts.prompt(self._pool[place])])
            self._next_prompt += 1
        return found

    def _order(self, count: int, epoch: int) -> Any:
        order = grain.MapDataset.range(count)
        data = self._job.config.data
        return order.shuffle(epoch_seed(data, epoch)) if data.enable_data_shuffling else order

    @cached_property
    def _pool(self) -> Sequence[int]:
        """Returns an epoch's prompts. As in MaxText, several epochs of `num_batches` repeat the same ones."""
        config = self._job.config
        count = len(self._prompts)
        batches = self._settings.num_batches or 0
        epochs = config.data.num_epoch
        if epochs < 2 or config.run.steps != batches * epochs * self._settings.num_iterations:
            return range(count)
        usable = filter(self._prompts.prompt, map(self._order(count, 0).__getitem__, range(count)))
        return [*itertools.islice(usable, batches * self._batch_prompts)]

    def _play(
        self, state: TrainState, prompts: Sequence[Prompt], sampling: Sampling, seed: int
    ) -> tuple[list[Episode], np.ndarray]:
        """Returns an episode for each prompt, and their scores."""
        seed = (self._job.config.run.init_weights_seed * 1_000_003 + seed) % 2**32
        try:
            episodes = self._player.play(prompts, sampling, seed, self._actor.with_weights(state).run)
            scores = self.rewards.tolerantly(episodes, int(state.step))
        finally:
            self._player.close()
        if failed := [episode for episode in episodes if episode.error]:
            cause = f"{failed[0].prompt.where}: {failed[0].error}"
            notice(f"{len(failed)} of {len(episodes)} episodes failed, and are left out. {cause}.")
        return episodes, scores

    def _sample_groups(self, state: TrainState, prompts: Sequence[Prompt], seed: int) -> list[Group]:
        size = self._group_size
        episodes, scores = self._play(state, [x for x in prompts for _ in range(size)], self._sampling, seed)
        rewards = self.rewards.totals(scores)
        spans = (slice(first, first + size) for first in range(0, len(episodes), size))
        names = self.rewards.functions
        return [Group(episodes[at], dict(zip(names, scores[at].T, strict=True)), rewards[at]) for at in spans]

    def _sample_batch(self, state: TrainState) -> list[Group]:
        """Returns a batch's groups. Dynamic sampling adds more, until a batch's worth have rewards that differ."""
        groups = list[Group]()
        for number in range(1 + self._settings.variant.dynamic_sampling_rounds):
            missing = self._batch_prompts - sum(not group.has_equal_rewards for group in groups)
            if not (prompts := self._take_prompts(missing)):
                break
            groups += self._sample_groups(state, prompts, int(state.step) + number * _STEPS_PER_ROUND)
        if groups and all(episode.error for group in groups for episode in group.episodes):
            raise failure_of(groups[0].episodes[0])
        return groups

    def _use(self, groups: Sequence[Group], step: int) -> None:
        """Makes the next batch's completions. Groups that do not fit it count only in the metrics."""
        variant = self._settings.variant
        wanted = self._batch_prompts
        if len(groups) > wanted:
            groups = sorted(groups, key=lambda group: (group.has_equal_rewards, np.isnan(group.rewards).all()))
        rewards = np.array([group.rewards for group in groups])
        all_advantages = np.zeros_like(rewards)
        all_advantages[:wanted] = advantages(rewards[:wanted], variant)
        self._completions = []
        self._routes = None if self._routes is None else np.zeros_like(self._routes)
        for number, group in enumerate(groups):
            for index, episode in enumerate(group.episodes):
                completion = Completion([], [], [], float(all_advantages[number, index]), group.metrics(index))
                if number < wanted and not episode.error:
                    is_masked = variant.mask_truncated_completions and episode.is_truncated
                    logprobs = [None if is_masked else logprob for logprob in episode.logprobs]
                    completion = completion._replace(
                        prompt=episode.prompt.ids, tokens=episode.tokens, logprobs=logprobs
                    )
                    if self._routes is not None and episode.routes is not None:
                        self._routes[len(self._completions), : len(episode.routes)] = episode.routes
                self._completions.append(completion)
        self._unlogged = [group.stored(step, each) for group, each in zip(groups, all_advantages, strict=True)]
        self._shown_prompt = self._tokenizer.decode(groups[0].episodes[0].prompt.ids)[-_SHOWN_CHARACTERS:]
        self._record()

    def _record(self) -> None:
        """Stores the newest batch, and logs one of its completions, once the log is open."""
        if not (self._log and self._unlogged):
            return
        step = self._unlogged[0].step
        first = self._unlogged[0].completions[0]
        text = f"{first.text[:_SHOWN_CHARACTERS]}\n[reward {np.nan if first.reward is None else first.reward:.3g}]"
        self._log.emit("sample", name="completion", step=step, prompt=self._shown_prompt, text=text)
        self._writer.write(self._log.run, step, self._unlogged)
        self._unlogged = []

    def rehearse(self, state: TrainState, count: int) -> Iterator[list[Group]]:
        """Yields the groups of the next `count` prompts, a batch at a time, and trains on none."""
        count = min(count, len(self._pool))
        for first in range(0, count, self._batch_prompts):
            if prompts := self._take_prompts(min(self._batch_prompts, count - first)):
                yield self._sample_groups(state, prompts, int(state.step) + first // self._batch_prompts)
            elif not first:
                raise InputError("This run has used all of its prompts. Rehearse with another run_name.")

    def evaluate(self, state: TrainState) -> Iterator[Any]:
        """Yields a result like `Trainer.eval_step`'s for each batch of evaluation prompts."""
        config = self._job.config
        corpus = self._job.dataset.held_out
        assert isinstance(corpus, Prompts)
        tries = self._settings.num_eval_passes
        limit = config.run.eval_steps * self._batch_prompts
        prompts = itertools.islice(filter(None, map(corpus.prompt, range(len(corpus)))), limit if limit > 0 else None)
        for number in itertools.count():
            if not (some := [x for x in itertools.islice(prompts, max(1, self._rows // tries)) for _ in range(tries)]):
                return
            episodes, scores = self._play(state, some, self._sampling if tries > 1 else Sampling(), -1 - number)
            yield evaluation_sums(self.rewards, scores, [episode.text for episode in episodes], tries)
