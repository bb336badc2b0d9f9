"""TODO"""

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
    defines_result = True

    use_rl: bool = key(
        False,
        "Rows are prompts, and the model learns from its completions' rewards, as in `maxdeck rl`.",
        Tag.DATA_ORDER,
    )
    loss_algo: Literal["grpo", "gspo", "gspo-token"] = key(
        "grpo", "Whether the ratio that is clipped is a token's or its completion's."
    )
    batch_size: Count | None = key(
        None, "Prompts in a batch. Auto: the global batch over num_generations, or else 4.", Tag.DATA_ORDER
    )
    num_batches: Count | None = key(
        None,
        "Batches in each of num_epoch passes, unless steps is set. Auto: all prompts.",
        Tag.SAME_RESULT,
        Tag.NOT_IN_RUN_NAME,
    )
    num_generations: Annotated[Int, Field(ge=2)] = key(
        8, "Completions of each prompt, which are compared.", Tag.DATA_ORDER
    )
    num_iterations: Count = key(1, "Updates on each batch.")
    grpo_beta: Amount = key(0.0, "Weight of the KL from the model as it began. At 0 no reference is kept.")
    grpo_epsilon: Annotated[Positive, Field(lt=1)] = key(
        0.2, "How far that ratio may move from 1 and still have a gradient."
    )
    epsilon_high: Positive | None = key(None, "The same upwards. Auto: grpo_epsilon.")
    loss_agg_mode: Literal["sequence-mean-token-mean", "token-mean"] = key(
        "sequence-mean-token-mean", "Whether completions count equally, or tokens."
    )
    pack_completions: bool = key(True, "Put up to 16 in a row, so that a step can skip the microbatches left empty.")
    router_replay: bool = key(
        False, "In training, each token goes to the experts that the sampler chose for it.", Tag.DATA_ORDER
    )
    system_prompt: str = key("", "A system message, for rows that have none.")
    reward_functions_path: str = key("", "A Python file with rewards of your own. It is run as code.", Tag.INPUT)
    reward_functions: Names = key((), "Those that are added up. Empty: all in that file, or else math and format.")
    dataset_processor_path: str = key(
        "", "A Python file whose process_data(row) rewrites each row. It is run as code.", Tag.INPUT
    )
    num_eval_passes: Count = key(1, "Completions of each held-out prompt. One is greedy, and more are sampled.")
    rollout_tensor_parallelism: Count | None = key(
        None, "Ways to shard the sampler's weights. Auto: as the heads allow.", Tag.SAME_RESULT
    )
    rollout_data_parallelism: CountOrAll = key(-1, "Copies of the sampler; -1 fills the devices.", Tag.SAME_RESULT)

    @property
    def completions_per_row(self) -> int:
        return 16 if self.pack_completions else 1
