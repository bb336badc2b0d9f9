"""Defines on-policy distillation: the student samples completions as in RL, and learns the teacher's view of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

from maxdeck.engine.jobs.kinds.distill import Distill
from maxdeck.engine.jobs.kinds.rl import Rl

if TYPE_CHECKING:
    from maxdeck.engine.data.loader.prefetch import BatchSource
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.rl.rollouts import Rollouts
    from maxdeck.engine.train.step import TrainState

_KEYS_OF_OTHER_LOSSES = (
    *("loss_algo", "grpo_beta", "grpo_epsilon", "epsilon_high", "loss_agg_mode", "scale_rewards", "entropy_coef"),
    *("dynamic_sampling_rounds", "sampler_correction", "sampler_correction_cap", "num_eval_passes"),
    *("distill_alpha", "distill_alpha_end", "offline_data_dir", "learn_to_init_mode", "use_sft"),
)


class OnPolicyDistill(Rl, Distill):
    """Takes its batches from RL, and its teacher and loss from distillation. Any rewards are only logged."""

    name = "on_policy_distill"
    title = "On-policy distillation"
    switch = "on-policy distillation"
    section = None  # type: ignore[assignment]
    headline_metrics = ("loss", "completion_tokens")  # type: ignore[assignment]
    evaluation_metric = "loss"
    learns_from_rewards = False
    trains_on_media = False

    @property
    def is_selected(self) -> bool:
        """Returns whether the keys ask for RL and name a teacher."""
        return Rl(self.config).is_selected and Distill(self.config).is_selected

    def problems(self) -> Iterator[str]:
        """Yields the problems of both kinds, and refuses the keys of the policy gradient and of a fixed data set."""
        yield from Rl.problems(self)
        yield from Distill.problems(self)
        changed = {
            *self.settings.changed_keys(),
            *self.distill_settings.changed_keys(),
            *self.config.data.changed_keys(),
        }
        if given := [name for name in _KEYS_OF_OTHER_LOSSES if name in changed]:
            yield f"{given[0]} does not go with on-policy distillation. Remove it."

    def problems_if_unselected(self) -> Iterator[str]:
        """Yields nothing, since it has no keys of its own."""
        yield from ()

    def unused_keys(self) -> list[str]:
        """Returns nothing, since the two kinds report their own."""
        return []

    def default_batch_size(self, rows: int) -> int:
        """Returns RL's batch size, or the usual one if there are no groups and no batch_size."""
        has_groups = self.settings.batch_size or self.settings.num_generations > 1
        return super().default_batch_size(rows) if has_groups else rows

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the divergence from the teacher."""
        from maxdeck.engine.objectives.distillation import OnPolicyDistillation

        return OnPolicyDistillation(**vars(Distill.make_objective(self, model, tokenizer_size)))

    def evaluation(self, job: Job, source: BatchSource, frozen: Arrays) -> Callable[[TrainState], Iterator[Any]]:
        """Returns a function that computes the loss on new completions of the evaluation prompts."""

        def evaluate(state: TrainState) -> Iterator[Any]:
            for batch in cast("Rollouts", source).evaluation_batches(state):
                yield job.trainer.jitted_eval_step(state, frozen, batch)

        return evaluate


KIND = OnPolicyDistill
