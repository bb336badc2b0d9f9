"""Declares the keys of reinforcement learning."""

from typing import Annotated, Literal

from pydantic import Field

from maxdeck.engine.config.fields import (
    Amount,
    Count,
    CountOrAll,
    Int,
    Names,
    Positive,
    Section,
    Tag,
    key,
)


class RlConfig(Section):
    """Holds the keys of GRPO and GSPO, their rewards and their sampler."""

    defines_result = True

    use_rl: bool = key(
        False,
        "Train with reinforcement learning, on rows that are prompts. `maxdeck rl` sets it.",
        Tag.DATA_ORDER,
    )
    loss_algo: Literal["grpo", "gspo", "gspo-token"] = key(
        "grpo", "grpo clips each token's importance ratio. gspo and gspo-token clip the completion's ratio."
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
    num_generations: Annotated[Int, Field(ge=2)] = key(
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
        None, "The upper PPO clip range: the ratio is clipped above 1 + epsilon_high. Auto: grpo_epsilon."
    )
    loss_agg_mode: Literal["sequence-mean-token-mean", "token-mean"] = key(
        "sequence-mean-token-mean",
        "sequence-mean-token-mean weighs each completion equally, and token-mean each token.",
    )
    pack_completions: bool = key(
        True, "Pack up to 16 completions in a row, so that a step can skip the microbatches left empty."
    )
    router_replay: bool = key(
        False, "In training, route each token to the experts that the sampler chose for it.", Tag.DATA_ORDER
    )
    system_prompt: str = key("", "A system message for the rows that have none.")
    reward_functions_path: str = key("", "A Python file that defines reward functions. It is run as code.", Tag.INPUT)
    reward_functions: Names = key(
        (), "The reward functions to add up. Empty: all in reward_functions_path, or else math and format."
    )
    dataset_processor_path: str = key(
        "", "A Python file whose process_data(row) rewrites each row. It is run as code.", Tag.INPUT
    )
    num_eval_passes: Count = key(
        1, "Completions for each evaluation prompt. One is decoded greedily, and more are sampled."
    )
    rollout_tensor_parallelism: Count | None = key(
        None, "The sampler's tensor parallelism. Auto: as much as the heads allow.", Tag.SAME_RESULT
    )
    rollout_data_parallelism: CountOrAll = key(-1, "Replicas of the sampler; -1 fills the devices.", Tag.SAME_RESULT)

    @property
    def completions_per_row(self) -> int:
        """Returns the most completions that are packed into one row."""
        return 16 if self.pack_completions else 1
