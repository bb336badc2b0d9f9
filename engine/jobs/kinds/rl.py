"""Defines reinforcement learning with GRPO and its variants. `engine/rl/` has its keys, rollouts and rewards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from maxdeck.engine.config.fields import Tag
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.kinds.pretrain import Pretrain
from maxdeck.engine.notices import notice
from maxdeck.engine.rl.config import RlConfig

if TYPE_CHECKING:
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
        if rows and rows != (self.settings.batch_size or rows // group_size) * group_size:
            yield f"global_batch_size={rows} must be batch_size times num_generations={group_size}. Remove it."
        if not 0 < decode.max_prefill_predict_length < (config.data.max_target_length or 2048):
            yield "max_prefill_predict_length must leave room for completions. Lower it, or raise max_target_length."
        if decode.decode_sampling_temperature == 0:
            yield "At decode_sampling_temperature=0 a prompt's completions are all the same. Raise it."
        if config.compute.dropout_rate and config.compute.enable_dropout:
            yield "With dropout, the model that is trained is not the one that sampled. Remove dropout_rate."
        if self.settings.sampler_correction != "none" and self.settings.num_iterations > 1:
            yield "With num_iterations above 1, the clipped ratio corrects for the sampler. Remove sampler_correction."
        if decode.draft_model_path or decode.num_speculative_tokens:
            yield "Rollouts do not use speculative decoding. Remove draft_model_path and num_speculative_tokens."

    def problems_if_unselected(self) -> Iterator[str]:
        """Refuses RL's keys in other jobs, where batch_size in particular would be mistaken for the batch size."""
        if given := self.settings.changed_keys():
            fix = "Set global_batch_size" if given[0] == "batch_size" else "Remove it"
            yield f"{given[0]} is a key of `maxdeck rl`. {fix}, or run that."

    def run_identity(self) -> dict[str, Any]:
        """Adds the sampling keys, which RL shares with `maxdeck decode`."""
        if not self.is_selected:
            return {}
        decode = self.config.decode
        sampling = decode.model_dump(exclude_defaults=True, include=set(decode.keys_with(Tag.ROLLOUT)))
        return super().run_identity() | {"sampling": sampling}

    def inputs(self) -> Mapping[str, InputSpec]:
        """Returns the user's Python files."""
        from maxdeck.engine.jobs.inputs import InputSpec, read_file

        keys = ("reward_functions_path", "environment_path", "dataset_processor_path")
        return {name: InputSpec(getattr(self.settings, name), read_file, "script") for name in keys}

    def default_batch_size(self, rows: int) -> int:
        """Returns a whole number of groups of completions."""
        group_size = self.settings.num_generations
        if self.settings.batch_size:
            return group_size * self.settings.batch_size
        if self.config.batch.per_device_batch_size:
            return group_size * math.ceil(rows / group_size)
        return group_size * _DEFAULT_PROMPTS_PER_BATCH

    def default_microbatches(self, rows_per_device: int, length: int, platform: str) -> int:
        """Returns as many microbatches as still keep a device busy, since the step skips the empty ones."""
        fewest_rows = math.ceil((512 if platform == "cpu" else 8192) / length)
        most = max(1, rows_per_device // fewest_rows)
        return max(count for count in range(1, most + 1) if rows_per_device % count == 0)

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

    def sampler_bytes(self, manifest: Manifest, devices: int, memory_bytes: float) -> float:
        """Returns the size of the sampler's copy of the weights and of its KV cache."""
        from maxdeck.engine.rl.sampler_plan import sampler_bytes

        return sampler_bytes(manifest, self.config, devices, memory_bytes)

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of prompts."""
        from maxdeck.engine.rl.prompts import Prompts

        if tokenizer is None:
            raise InputError("Rewards need text. Name a model that has a tokenizer, or set tokenizer_path.")
        return Prompts(paths, self.columns, self.config, tokenizer)

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the clipped policy-gradient loss."""
        from maxdeck.engine.objectives.policy import Policy
        from maxdeck.engine.parallel import hosts
        from maxdeck.engine.plan.mesh_checks import uses_diloco

        layout = model.build.layout
        if hosts.count() > 1:
            raise InputError("Rollouts are supported only on one host. Run the job on one.")
        if self.settings.router_replay and not model.layers.routes_shape()[1]:
            raise InputError("router_replay is for models with experts, and this one has none. Remove it.")
        if layout.mesh.shape["diloco"] > 1 and uses_diloco(self.config, layout.plan):
            notice("Rollouts use the shared weights, from which replicas drift between outer steps. Watch sampler_gap.")
        decode = self.config.decode
        longest = (self.config.data.max_target_length or 0) - decode.max_prefill_predict_length
        return Policy(self.settings, decode.decode_sampling_temperature, longest)

    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns the rows with placeholder log-probabilities, advantages and routes."""
        import numpy as np

        from maxdeck.engine.data.loader.batches import BatchWithExtras
        from maxdeck.engine.objectives.policy import Sampled

        shape = (*rows.tokens.shape, *trainer.model.layers.routes_shape())
        routes = np.zeros(shape, np.int16) if self.settings.router_replay else None
        return BatchWithExtras(rows, Sampled(rows.weights, rows.weights, {}, routes))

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
