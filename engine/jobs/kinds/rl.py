"""Defines reinforcement learning with GRPO and its variants. `engine/rl/` has its keys, rollouts and rewards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.job_kind import BatchShape
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.kinds.pretrain import Pretrain
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.microbatches import largest_divisor, most_microbatches
from maxdeck.engine.rl.config import RlConfig

if TYPE_CHECKING:
    from jax import Device

    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.loader.batches import Batch
    from maxdeck.engine.data.loader.prefetch import BatchSource
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.jobs.inputs import InputSpec
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.plan.manifest import Manifest
    from maxdeck.engine.rl.rollouts import Rollouts
    from maxdeck.engine.runs.log import EventLog
    from maxdeck.engine.train.step import Trainer, TrainState


_DEFAULT_PROMPTS_PER_BATCH = 4
# Up to this length, attention is so small a part of a step that it pays to run it on two rows for each shared one.
_SHORT_SEQUENCE = 2048


class Rl(Pretrain):
    """Samples a group of completions for each prompt, scores them, and trains on their advantages."""

    name = "rl"
    title = "RL"
    switch = "use_rl"
    section = RlConfig
    headline_metrics = ("reward", "completion_tokens", "kl")  # The loss of a policy gradient stays near 0.
    evaluation_metric = "reward"
    is_next_token = False
    takes_custom_objective = False
    packs_documents = False  # The prompts are not packed. `Rollouts` packs the completions itself.
    generates_batches = True
    learns_from_rewards = True
    fills_microbatches = True
    reads_plain_text = False
    planning_note = "Times are for RL's updates alone. Sampling, which often takes longer, is left out."

    @property
    def settings(self) -> RlConfig:
        """Returns this kind's keys."""
        return self.config.section(RlConfig)

    @property
    def is_selected(self) -> bool:
        """Returns whether use_rl is set."""
        return self.settings.use_rl

    @property
    def holds_reference(self) -> bool:
        """Returns whether the loss has a KL penalty."""
        return self.settings.grpo_beta > 0

    @property
    def trains_on_media(self) -> bool:
        """Returns whether the model has towers, so that prompts may hold images, video or audio."""
        return self.config.model.has_towers

    def problems(self) -> Iterator[str]:
        """Yields the settings of the data, the batch and the sampler that rollouts cannot use."""
        config = self.config
        decode = config.decode
        unsupported = {
            "Synthetic data": config.data.dataset_type == "synthetic",
            "A mixture": config.data.is_mixture,
            "skip_documents": config.data.skip_documents,
            "max_bad_rows": config.data.max_bad_rows,
            "enable_rampup_batch_size": config.batch.enable_rampup_batch_size,
            "max_rollbacks": config.recovery.max_rollbacks,
        }
        if given := [name for name, is_set in unsupported.items() if is_set]:
            yield f"{given[0]} does not go with `maxdeck rl`. Remove it."
        rows = config.batch.global_batch_size
        group_size = self.settings.num_generations
        if group_size < 2 and self.learns_from_rewards:
            yield "With num_generations=1 there is no group to compare a completion with. Raise it."
        if rows and rows != (self.settings.batch_size or rows // group_size) * group_size:
            yield f"global_batch_size={rows} must be batch_size times num_generations={group_size}. Remove it."
        if not 0 < decode.max_prefill_predict_length < (config.data.max_target_length or 2048):
            yield "max_prefill_predict_length must leave room for completions. Lower it, or raise max_target_length."
        if decode.decode_sampling_temperature == 0:
            yield "At decode_sampling_temperature=0 a prompt's completions are all the same. Raise it."
        if config.compute.dropout_rate and config.compute.enable_dropout:
            yield "With dropout, the model that is trained is not the one that sampled. Remove dropout_rate."
        if config.lora.lora_dropout:
            yield "With dropout, the model that is trained is not the one that sampled. Remove lora_dropout."
        if self.settings.sampler_correction != "none" and self.settings.num_iterations > 1:
            yield "With num_iterations above 1, the clipped ratio corrects for the sampler. Remove sampler_correction."
        if self.trains_on_media and self.settings.environment_path:
            yield "Episodes with tools or an environment take no media. Set use_multimodal=false."
        if decode.draft_model_path or decode.num_speculative_tokens:
            yield "Rollouts do not use speculative decoding. Remove draft_model_path and num_speculative_tokens."

    def problems_if_unselected(self) -> Iterator[str]:
        """Refuses RL's keys in other jobs, where batch_size in particular would be mistaken for the batch size."""
        if given := self.settings.changed_keys():
            fix = "Set global_batch_size" if given[0] == "batch_size" else "Remove it"
            yield f"{given[0]} is a key of `maxdeck rl`. {fix}, or run that."

    def unused_keys(self) -> list[str]:
        """Returns the fractions of the devices, if they are set for a synchronous run."""
        if not self.is_selected:
            return super().unused_keys()
        fractions = [name for name in self.settings.changed_keys() if name.endswith("_devices_fraction")]
        return [] if self.settings.off_policy_steps else fractions

    def run_identity(self) -> dict[str, Any]:
        """Adds the sampling keys, which RL shares with `maxdeck decode`."""
        if not self.is_selected:
            return {}
        decode = self.config.decode
        sampling = decode.model_dump(exclude_defaults=True, include=set(decode.keys_with(Tag.ROLLOUT)))
        return super().run_identity() | {"sampling": sampling}

    def inputs(self) -> Mapping[str, InputSpec]:
        """Returns the user's Python files, and the reward model."""
        from maxdeck.engine.jobs.inputs import InputSpec, read_file, read_weights

        keys = ("reward_functions_path", "environment_path", "dataset_processor_path")
        scripts = {name: InputSpec(getattr(self.settings, name), read_file, "script") for name in keys}
        return scripts | {"reward_model_path": InputSpec(self.settings.reward_model_path, read_weights, "other")}

    def default_batch_size(self, rows: int) -> int:
        """Returns a whole number of groups of completions."""
        group_size = self.settings.num_generations
        if self.settings.batch_size:
            return group_size * self.settings.batch_size
        if self.config.batch.per_device_batch_size:
            return group_size * math.ceil(rows / group_size)
        return group_size * _DEFAULT_PROMPTS_PER_BATCH

    def default_microbatches(self, devices: int, platform: str) -> int:
        """Returns as many microbatches as still keep a device busy, since the step skips the empty ones."""
        if self.config.batch.per_device_batch_size:
            return 1
        shape = self._shape(math.ceil((self.config.batch.global_batch_size or 0) / devices))
        return most_microbatches(shape.rows, shape.length, devices, platform)

    def batch_shape(self, can_share_prefixes: bool) -> BatchShape:
        """Returns rows that hold a prompt once, with several of its completions."""
        completions_per_device = math.ceil(self.config.batch.per_device_batch_size or 1)
        return self._shape(completions_per_device) if can_share_prefixes else super().batch_shape(False)

    def _shape(self, completions_per_device: int) -> BatchShape:
        """Returns enough rows for a batch in which every prompt and completion has its greatest length."""
        config = self.config
        settings = self.settings
        plain = super().batch_shape(False)
        # An expert's capacity is counted in the tokens of a row.
        if not (settings.share_prompts and settings.pack_completions) or config.losses.capacity_factor > 0:
            return plain
        prompt = config.decode.max_prefill_predict_length
        completion = max(plain.length - prompt, 1)
        # Longer rows save less and less once the prompt is a third of them. No device may be left without a row.
        together = largest_divisor(settings.num_generations, min(2 * prompt // completion, completions_per_device))
        # An environment may add to each episode's prompt, so a row may get only whole sequences.
        multiple = plain.length if settings.environment_path else math.gcd(plain.length, 128)
        length = math.ceil((prompt + together * completion) / multiple) * multiple
        rows = math.ceil(plain.rows / (length // plain.length if settings.environment_path else together))
        # Completions are usually shorter than the limit, so even a row for one has room to share.
        spare = min(2, completions_per_device) if plain.length <= _SHORT_SEQUENCE else 1
        return BatchShape(rows, length, max(together, spare))

    def requested_steps(self) -> int:
        """Returns the steps that num_batches asks for."""
        epochs = max(self.config.data.num_epoch or 1, 1)
        return (self.settings.num_batches or 0) * self.settings.num_iterations * epochs

    def steps_for(self, examples: int) -> int | None:
        """Returns num_iterations steps for each batch of prompts."""
        epochs = self.config.data.num_epoch
        rows = self.config.batch.global_batch_size
        assert epochs and rows
        return math.ceil(epochs * examples * self.settings.num_generations / rows) * self.settings.num_iterations

    def max_segments(self) -> int | None:
        """Returns the most completions in a row."""
        return self.settings.completions_per_row

    def sampler_bytes(self, manifest: Manifest, devices: int, platform: str, memory_bytes: float) -> float:
        """Returns the size of the sampler's copy of the weights and of its KV cache."""
        from maxdeck.engine.rl.sampler_plan import sampler_bytes

        return sampler_bytes(manifest, self.config, devices, platform, memory_bytes)

    def training_devices(self, devices: Sequence[Device]) -> Sequence[Device]:
        """Returns the devices that trainer_devices_fraction gives the trainer."""
        from maxdeck.engine.rl.sampler_plan import split_devices

        return split_devices(self.config, devices)[0]

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of prompts."""
        from maxdeck.engine.rl.prompts import Prompts

        if tokenizer is None:
            raise InputError("Rewards need text. Name a model that has a tokenizer, or set tokenizer_path.")
        return Prompts(paths, self.columns, self.config, tokenizer)

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the clipped policy-gradient loss."""
        from maxdeck.engine.objectives.policy import Policy
        from maxdeck.engine.plan.mesh_checks import uses_diloco

        layout = model.build.layout
        if self.settings.router_replay and not model.layers.routes_shape()[1]:
            raise InputError("router_replay is for models with experts, and this one has none. Remove it.")
        if layout.mesh.shape["diloco"] > 1 and uses_diloco(self.config, layout.plan):
            notice("Rollouts use the shared weights, from which replicas drift between outer steps. Watch sampler_gap.")
        decode = self.config.decode
        longest = (self.config.data.max_target_length or 0) - decode.max_prefill_predict_length
        return Policy(self.settings, decode.decode_sampling_temperature, longest)

    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns a batch of the longest prompts and completions, made of the tokens of `rows`."""
        import numpy as np

        from maxdeck.engine.data.loader.batches import rows_and_known
        from maxdeck.engine.rl.batches import Completion, CompletionPacker

        tokens = rows_and_known(rows)[0].tokens[: self.config.batch.global_batch_size]
        prompt_length = self.config.decode.max_prefill_predict_length
        logprobs: list[float | None] = [0.0] * (tokens.shape[1] - prompt_length)
        completions = []
        for number, row in enumerate(tokens):
            prompt = tokens[number - number % self.settings.num_generations, :prompt_length]
            completions.append(Completion(prompt.tolist(), row[prompt_length:].tolist(), logprobs, 1.0, {}))
        shape = (*tokens.shape, *trainer.model.layers.routes_shape())
        routes = np.zeros(shape, np.int16) if self.settings.router_replay else None
        return CompletionPacker(self.config, trainer)(completions, routes=routes)

    def check_job(self, job: Job) -> None:
        """Calls the reward functions on real prompts."""
        self.open_source(job).check_rewards()

    def open_source(self, job: Job) -> Rollouts:
        """Opens the source that samples and scores completions."""
        from maxdeck.engine.jobs.lora import same_adapted_model
        from maxdeck.engine.rl.actor import Actor
        from maxdeck.engine.rl.rollouts import Rollouts

        return Rollouts(job, Actor(job, partial(same_adapted_model, job)))

    def update_source(self, job: Job, source: BatchSource) -> BatchSource:
        """Keeps the source, which reads nothing ahead and holds the compiled sampler."""
        cast("Rollouts", source).follow(job)
        return source

    def attach_log(self, source: BatchSource, log: EventLog) -> None:
        """Has the source store each batch, and log one of its completions."""
        cast("Rollouts", source).attach_log(log)

    def evaluation(self, job: Job, source: BatchSource, frozen: Arrays) -> Callable[[TrainState], Iterator[Any]]:
        """Returns a function that samples and scores completions of the evaluation prompts."""
        return cast("Rollouts", source).evaluate


KIND = Rl
