"""Generates RL's batches from the model's own completions and their rewards, and evaluates it on held-out prompts."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from maxdeck.engine.data.loader.data_changes import continuation
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import turn_ends
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest, ScoredToken
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.rl.actor import Actor
from maxdeck.engine.rl.advantages import advantages
from maxdeck.engine.rl.batches import Completion, CompletionPacker
from maxdeck.engine.rl.collector import Collector, StartedGroup
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.episodes import Episode, Player
from maxdeck.engine.rl.evaluation import evaluation_sums
from maxdeck.engine.rl.groups import ENVIRONMENT_METRICS, METRICS, REWARD_METRICS, Group
from maxdeck.engine.rl.prompt_order import PromptOrder
from maxdeck.engine.rl.prompts import Prompt, Prompts
from maxdeck.engine.rl.reward_model import RewardModel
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
    """Implements the loop's `BatchSource` by sampling, in the loop's own thread.

    With `off_policy_steps`, the episodes of later batches are under way too, so that their tools run during the steps.
    A sampler with its own devices also decodes while the previous step, which is only dispatched, runs on the others.
    """

    waits_for = "rollout_seconds"

    def __init__(self, job: "Job", actor: Actor) -> None:
        assert isinstance(job.dataset.train, Prompts) and job.tokenizer
        config = job.config
        settings = config.section(RlConfig)
        self._job = job
        self._prompts = job.dataset.train
        self._tokenizer = job.tokenizer
        self._actor = actor
        self._settings = settings
        self._sample = self._prompts.sample(_CHECKED_PROMPTS)
        self._sample_ids = job.tokenizer.encode(SAMPLE_COMPLETION)
        self._player = Player(config, job.tokenizer, turn_ends(job.stop_ids, job.tokenizer))
        file = self._player.file
        reward_model = RewardModel(config, actor.local_devices) if settings.reward_model_path else None
        self.rewards = Rewards(config, self._sample, self._sample_ids, bool(file and file.gives_rewards), reward_model)
        if self.rewards.functions:
            notice(self.rewards.describe())
        if file and file.tools:
            notice(f"The model's tools are {', '.join(tool.name for tool in file.tools)}.")
        if settings.off_policy_steps and not (file or settings.has_own_sampler_devices):
            notice("Without tools, off_policy_steps saves time only if the sampler has devices of its own.")
        self._metrics = [
            *(REWARD_METRICS if self.rewards.functions else ()),
            *METRICS,
            *(ENVIRONMENT_METRICS if file else ()),
            *(["staleness"] if settings.off_policy_steps else ()),
            *(f"reward/{name}" for name in self.rewards.functions),
        ]
        self._collector = Collector(actor, self._player, self.rewards, config.run.init_weights_seed)
        self._packer = CompletionPacker(config, job.trainer)
        self._order = PromptOrder(config, self._prompts)
        self._batch_prompts = config.batch.global_batch_size // settings.num_generations
        decode = config.decode
        nucleus = decode.decode_sampling_nucleus_p if decode.decode_sampling_nucleus_p > 0 else 1.0
        self._sampling = Sampling(decode.decode_sampling_temperature, decode.decode_sampling_top_k, nucleus)
        self._data = job.dataset.mixture[0][0]
        self._step: int | None = None  # It is counted here, since reading it from the state would wait for the devices.
        self._under_way: list[StartedGroup] = []
        self._seconds = 0.0
        self._updates_left = 0
        self._completions: list[Completion] = []
        self._with_media: dict[int, Prompt] = {}  # The prompts that have media, by their completions' indices.
        routes_shape = job.trainer.model.layers.routes_shape()
        shape = (config.batch.global_batch_size, config.data.max_target_length, *routes_shape)
        self._routes = np.zeros(shape, np.int16) if settings.router_replay else None
        self._writer = RolloutWriter(settings.rollout_budget_mb * 2**20)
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
            episodes = [self._player.start(prompt, self._sampling, 0, 0) for prompt in prompts[:_CHECKED_EPISODES]]
            self._player.finish_in_rounds(episodes, self._fixed_replies)
            self.rewards(episodes)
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
        self._order.follow(job.config)

    def attach_log(self, log: EventLog) -> None:
        """Records each batch from now on, and the one that was sampled before the log opened."""
        self._log = log
        self._record()

    def next(self, state: TrainState) -> Any | None:
        """Returns the next batch, or None after the last epoch. Each batch is returned num_iterations times."""
        started = time.perf_counter()
        step = int(state.step) if self._step is None else self._step
        self._step = step + 1
        if not self._updates_left:
            is_separate = self._settings.has_own_sampler_devices
            if not is_separate or self._actor.weights_step is None:
                self._actor.load(state, step)
            if not (groups := self._sample_batch(step)):
                return None
            if is_separate:  # The next batch is sampled with these weights, while the trainer is changing them.
                self._actor.load(state, step)
            self._use(groups, step)
            self._updates_left = self._settings.num_iterations
        self._updates_left -= 1
        media = {number: prompt.media for number, prompt in self._with_media.items()}
        batch = self._packer(self._completions, self._metrics, self._routes, media)
        self._seconds = time.perf_counter() - started
        return to_devices(batch, self._job.layout, self._job.trainer.microbatches)

    def is_ready(self) -> bool:
        """Returns whether `next` leaves the trainer's devices free, so that the loop need not wait for its step."""
        return self._updates_left > 0 or self._settings.has_own_sampler_devices

    def position(self) -> dict[str, Any]:
        """Returns the position among the prompts, with the completions that still have updates left."""
        position = self._order.position([group.prompt for group in self._under_way]) | self._data.signature
        if self._settings.has_own_sampler_devices:  # The loop does not time a source that is ready.
            position["logged"] = {self.waits_for: self._seconds}
        if not self._updates_left:
            return position
        position |= {"updates_left": self._updates_left, "completions": self._completions}
        if self._with_media:
            position["media_rows"] = [(number, prompt.number) for number, prompt in self._with_media.items()]
        if self._routes is not None:
            position["routes"] = self._routes.astype("<i2").tobytes()
        return position

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a position. If the prompts have changed, the epoch starts again."""
        read_in_order = None if self._job.config.data.enable_data_shuffling else position["prompt"]
        if continuation(position, self._data, read_in_order=read_in_order) != "same place":
            position = position | {"prompt": 0, "under_way": []}
            if position.get("media_rows"):  # The completions' media can no longer be found.
                position |= {"updates_left": 0, "media_rows": []}
        self._order.restore(position)
        self._updates_left = position.get("updates_left", 0)
        self._completions = [Completion(*each) for each in position.get("completions", [])]
        prompts = ((number, self._prompts.prompt(row)) for number, row in position.get("media_rows", []))
        self._with_media = {number: prompt for number, prompt in prompts if prompt}
        if self._routes is not None and self._updates_left:
            self._routes = np.frombuffer(position["routes"], "<i2").reshape(self._routes.shape)

    def close(self) -> None:
        """Closes the environments of the episodes that are under way."""
        self._player.close()

    def _sample_batch(self, step: int) -> list[Group]:
        """Returns a batch's groups. Dynamic sampling adds more, until a batch's worth have rewards that differ."""
        settings = self._settings
        later_batches = math.ceil((self._job.config.run.steps - step) / settings.num_iterations) - 1
        # A sampler with its own devices is one batch behind already.
        ahead = self._batch_prompts * min(settings.off_policy_steps - settings.has_own_sampler_devices, later_batches)
        groups = list[Group]()
        for number in range(1 + settings.variant.dynamic_sampling_rounds):
            missing = self._batch_prompts - sum(not group.has_equal_rewards for group in groups)
            prompts = self._order.take(missing + ahead - len(self._under_way))
            seed = step + number * _STEPS_PER_ROUND
            self._under_way += self._collector.start(prompts, settings.num_generations, self._sampling, seed)
            if not (due := self._under_way[:missing]):
                break
            del self._under_way[:missing]
            groups += self._collector.finish(due, step, is_asynchronous=settings.off_policy_steps > 0)
        if groups and all(episode.error for group in groups for episode in group.episodes):
            raise failure_of(groups[0].episodes[0])
        return groups

    def _use(self, groups: Sequence[Group], step: int) -> None:
        """Makes the next batch's completions. Groups that do not fit it count only in the metrics."""
        wanted = self._batch_prompts
        if len(groups) > wanted:
            groups = sorted(groups, key=lambda group: (group.has_equal_rewards, np.isnan(group.rewards).all()))
        rewards = np.array([group.rewards for group in groups])
        all_advantages = np.zeros_like(rewards)
        all_advantages[:wanted] = advantages(rewards[:wanted], self._settings.variant)
        self._completions = []
        self._with_media = {}
        self._routes = None if self._routes is None else np.zeros_like(self._routes)
        for number, group in enumerate(groups):
            for index, episode in enumerate(group.episodes):
                unlearned = Completion([], [], [], float(all_advantages[number, index]), group.metrics(index))
                is_learned = number < wanted and not episode.error
                self._completions.append(self._with_tokens(unlearned, episode) if is_learned else unlearned)
        self._unlogged = [group.stored(step, each) for group, each in zip(groups, all_advantages, strict=True)]
        self._shown_prompt = self._tokenizer.decode(groups[0].episodes[0].prompt.ids)[-_SHOWN_CHARACTERS:]
        self._record()

    def _with_tokens(self, completion: Completion, episode: Episode) -> Completion:
        """Returns the next completion with its episode's tokens, and keeps the episode's routes and media for it."""
        number = len(self._completions)
        if self._routes is not None and episode.routes is not None:
            self._routes[number, : len(episode.routes)] = episode.routes
        if episode.prompt.media:
            self._with_media[number] = episode.prompt
        is_masked = self._settings.variant.mask_truncated_completions and episode.is_truncated
        logprobs = [None if is_masked else logprob for logprob in episode.logprobs]
        return completion._replace(prompt=episode.prompt.ids, tokens=episode.tokens, logprobs=logprobs)

    def _record(self) -> None:
        """Stores the newest batch, and logs one of its completions, once the log is open."""
        if not (self._log and self._unlogged):
            return
        step = self._unlogged[0].step
        first = self._unlogged[0].completions[0]
        text = first.text[:_SHOWN_CHARACTERS]
        if self.rewards.functions:
            text += f"\n[reward {np.nan if first.reward is None else first.reward:.3g}]"
        self._log.emit("sample", name="completion", step=step, prompt=self._shown_prompt, text=text)
        if hosts.is_first():
            self._writer.write(self._log.run, step, self._unlogged)
        self._unlogged = []

    def rehearse(self, state: TrainState, count: int) -> Iterator[list[Group]]:
        """Yields the groups of the next `count` prompts, a batch at a time, and trains on none."""
        if not self.rewards.functions:
            raise InputError("--rehearse reports on the rewards, and this job has none. Remove it.")
        count = min(count, len(self._order))
        step = int(state.step)
        self._actor.load(state, step)
        for first in range(0, count, self._batch_prompts):
            if prompts := self._order.take(min(self._batch_prompts, count - first)):
                seed = step + first // self._batch_prompts
                started = self._collector.start(prompts, self._settings.num_generations, self._sampling, seed)
                yield self._collector.finish(started, step)
            elif not first:
                raise InputError("This run has used all of its prompts. Rehearse with another run_name.")

    def evaluate(self, state: TrainState) -> Iterator[Any]:
        """Yields a result like `Trainer.eval_step`'s for each batch of evaluation prompts."""
        tries = self._settings.num_eval_passes
        for groups in self._evaluation_groups(state, tries, self._sampling if tries > 1 else Sampling()):
            yield evaluation_sums(self.rewards, groups)

    def evaluation_batches(self, state: TrainState) -> Iterator[Any]:
        """Yields batches like those for training, without advantages, of completions of the evaluation prompts."""
        for groups in self._evaluation_groups(state, self._settings.num_generations, self._sampling):
            completions = [
                Completion(x.prompt.ids, [] if x.error else x.tokens, x.logprobs, 0.0, group.metrics(index))
                for group in groups
                for index, x in enumerate(group.episodes)
            ]
            metrics = [name for name in self._metrics if name != "staleness"]
            yield to_devices(self._packer(completions, metrics), self._job.layout, self._job.trainer.microbatches)

    def _evaluation_groups(self, state: TrainState, tries: int, sampling: Sampling) -> Iterator[list[Group]]:
        config = self._job.config
        corpus = self._job.dataset.held_out
        assert isinstance(corpus, Prompts)
        limit = config.run.eval_steps * self._batch_prompts
        prompts = itertools.islice(filter(None, map(corpus.prompt, range(len(corpus)))), limit if limit > 0 else None)
        step = int(state.step)
        self._actor.load(state, step)
        for number in itertools.count():
            if not (some := [*itertools.islice(prompts, max(1, config.batch.global_batch_size // tries))]):
                return
            yield self._collector.finish(self._collector.start(some, tries, sampling, -1 - number), step)
