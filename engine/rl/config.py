"""Declares the keys of reinforcement learning."""

from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from maxdeck.engine.config import values
from maxdeck.engine.config.fields import (
    Amount,
    Count,
    CountOrAll,
    Names,
    Positive,
    Section,
    Tag,
    Whole,
    key,
)

_Share = Annotated[float, Field(gt=0, le=1)]


class Variant(NamedTuple):
    """Holds the choices in which GRPO's variants differ. A field that is also a key is that key's default."""

    loss_agg_mode: str = "sequence-mean-token-mean"
    scale_rewards: str = "group"
    epsilon_high: float | None = None
    mask_truncated_completions: bool = False
    dynamic_sampling_rounds: int = 0
    leaves_one_out: bool = False


_VARIANTS = {
    "dr-grpo": Variant("sequence-mean-token-scale", "none"),
    "dapo": Variant("token-mean", epsilon_high=0.28, mask_truncated_completions=True, dynamic_sampling_rounds=3),
    "rloo": Variant(scale_rewards="none", leaves_one_out=True),
}


def _as_list(value: object) -> object:
    return [value] if isinstance(value, int | float) else values.listed(value)


class RlConfig(Section):
    """Holds the keys of the policy loss, the rewards, the environment and the sampler."""

    defines_result = True

    use_rl: bool = key(
        False,
        "Train with reinforcement learning, on rows that are prompts. `maxdeck rl` sets it.",
        Tag.DATA_ORDER,
    )
    loss_algo: Literal["grpo", "gspo", "gspo-token", "dr-grpo", "dapo", "rloo"] = key(
        "grpo", "The variant of the policy gradient. It also sets the keys below that are automatic."
    )
    batch_size: Count | None = key(
        None, "Prompts in each batch. Auto: global_batch_size / num_generations, or else 4.", Tag.DATA_ORDER
    )
    num_batches: Count | None = key(
        None,
        "Batches of prompts in each epoch, unless steps is set. Auto: all of the prompts.",
        Tag.SAME_RESULT,
        Tag.NOT_IN_RUN_NAME,
    )
    num_generations: Count = key(
        8, "Completions sampled for each prompt. Advantages are computed within this group.", Tag.DATA_ORDER
    )
    num_iterations: Count = key(1, "Optimizer updates on each batch of completions.")
    grpo_beta: Amount = key(
        0.0, "The weight of the KL penalty against the initial model. At 0, no reference model is kept."
    )
    grpo_epsilon: Annotated[Positive, Field(lt=1)] = key(
        0.2, "The lower PPO clip range: the importance ratio is clipped below 1 - grpo_epsilon."
    )
    epsilon_high: Positive | None = key(
        None, "The ratio is clipped above 1 + epsilon_high. Auto: grpo_epsilon, or 0.28 for dapo."
    )
    loss_agg_mode: Literal["sequence-mean-token-mean", "token-mean", "sequence-mean-token-scale"] | None = key(
        None,
        "sequence-mean-token-mean weighs each completion equally, and token-mean each token. "
        "sequence-mean-token-scale divides by the longest allowed completion. Auto: set by loss_algo.",
    )
    scale_rewards: Literal["group", "batch", "none"] | None = key(
        None, "Whose standard deviation divides the advantages. Auto: group, or none for dr-grpo and rloo."
    )
    mask_truncated_completions: bool | None = key(
        None, "Leave completions that reach a limit out of the loss. Auto: only for dapo."
    )
    dynamic_sampling_rounds: Whole | None = key(
        None, "How often a batch samples other prompts, for groups whose rewards are equal. Auto: 3 for dapo, else 0."
    )
    entropy_coef: Amount = key(0.0, "The weight of a bonus for the entropy of each token's distribution.")
    sampler_correction: Literal["none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = key(
        "none", "Weigh the loss by the ratio of the trainer's probability to the sampler's, up to a cap."
    )
    sampler_correction_cap: Annotated[float, Field(gt=1)] = key(
        3.0, "The ratio above which sampler_correction truncates it, or masks the token or the completion."
    )
    pack_completions: bool = key(
        True, "Pack up to 16 completions in a row, so that a step can skip the microbatches left empty."
    )
    share_prompts: bool = key(
        True, "In the training step, compute a prompt once for the completions that are packed with it."
    )
    router_replay: bool = key(
        False, "In training, route each token to the experts that the sampler chose for it.", Tag.DATA_ORDER
    )
    system_prompt: str = key("", "A system message for the rows that have none.")
    reward_functions_path: str = key("", "A Python file that defines reward functions. It is run as code.", Tag.INPUT)
    reward_functions: Names = key(
        (), "The reward functions to add up. Empty: all in reward_functions_path, or else math and format."
    )
    reward_weights: Annotated[tuple[float, ...], BeforeValidator(_as_list)] = key(
        (), "A weight for each reward function, in their order. Empty: 1 for each."
    )
    reward_model_path: str = key(
        "", "A reward model: a run of `maxdeck reward`, or a MODEL for sequence classification.", Tag.INPUT
    )
    reward_exact_answer: Positive = key(1.0, "What the math reward gives a right answer.")
    penalty_incorrect_answer: float = key(0.0, "What the math reward gives a wrong completion that marks no answer.")
    penalty_incorrect_format: float = key(
        0.0, "What the math reward gives a wrong marked answer, and format each tag that does not occur exactly once."
    )
    reward_exact_format_match: float = key(0.1, "What the format reward gives for ending with one pair of answer tags.")
    reward_partial_format_match: float = key(
        0.0, "What the format reward gives for each reasoning or answer tag that occurs exactly once."
    )
    reward_timeout_seconds: Positive = key(600.0, "The limit for one call of a reward function.", Tag.SAME_RESULT)
    environment_path: str = key(
        "", "A Python file that defines tools or an environment, for several turns. It is run as code.", Tag.INPUT
    )
    max_turns: Count = key(8, "The most turns that the model takes in an episode.")
    tool_timeout_seconds: Positive = key(
        60.0, "The limit for a turn's tool calls, or for one call of the environment.", Tag.SAME_RESULT
    )
    rollout_budget_mb: Amount = key(
        1024.0,
        "The space for stored rollouts. Beyond it, batches are deleted evenly. 0 stores none.",
        Tag.SAME_RESULT,
        Tag.NOT_IN_RUN_NAME,
    )
    dataset_processor_path: str = key(
        "", "A Python file whose process_data(row) rewrites each row. It is run as code.", Tag.INPUT
    )
    num_eval_passes: Count = key(
        1, "Completions for each evaluation prompt. One is decoded greedily, and more are sampled."
    )
    off_policy_steps: Whole = key(
        0, "How many batches the sampler may work ahead of the trainer. Above 0, rollouts are asynchronous."
    )
    trainer_devices_fraction: _Share = key(
        1.0, "With off_policy_steps, the share of each host's devices that the trainer uses.", Tag.SAME_RESULT
    )
    sampler_devices_fraction: _Share = key(
        1.0, "With off_policy_steps, the share of each host's devices that the sampler uses.", Tag.SAME_RESULT
    )
    max_concurrency: Count = key(256, "The most completions that a host decodes at a time.", Tag.SAME_RESULT)
    rollout_tensor_parallelism: Count | None = key(
        None, "The sampler's tensor parallelism. Auto: as much as the heads and one host allow.", Tag.SAME_RESULT
    )
    rollout_data_parallelism: CountOrAll = key(-1, "Replicas of the sampler; -1 fills the devices.", Tag.SAME_RESULT)

    @field_validator("loss_agg_mode")
    @classmethod
    def _automatic_if_implied(cls, mode: str | None, info: ValidationInfo) -> str | None:
        """Treats the variant's own mode as no choice, so that spelling it out does not rename or change a run."""
        return None if mode == _VARIANTS.get(info.data.get("loss_algo", ""), Variant()).loss_agg_mode else mode

    @property
    def splits_devices(self) -> bool:
        """Returns whether the fractions of the devices apply. A synchronous run is faster with all devices for both."""
        return self.off_policy_steps > 0 and min(self.trainer_devices_fraction, self.sampler_devices_fraction) < 1

    @property
    def has_own_sampler_devices(self) -> bool:
        """Returns whether the sampler works while the trainer does, on other devices."""
        return self.splits_devices and self.trainer_devices_fraction + self.sampler_devices_fraction <= 1 + 1e-6

    @property
    def variant(self) -> Variant:
        """Returns the choices of `loss_algo`, with those that the keys make instead."""
        given = self.model_dump(include=set(Variant._fields), exclude_defaults=True)
        return _VARIANTS.get(self.loss_algo, Variant())._replace(**given)

    @property
    def completions_per_row(self) -> int:
        """Returns the most completions that are packed into one row."""
        return 16 if self.pack_completions else 1
