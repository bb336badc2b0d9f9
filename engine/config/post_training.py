"""The sections of the config for LoRA, preferences, distillation and RL."""

from typing import Annotated, Literal

from pydantic import Field

from maxdeck.engine.config.fields import (
    Amount,
    Count,
    CountOrAll,
    Fraction,
    Int,
    Names,
    Positive,
    Section,
    Settings,
    key,
)

Course = Literal["constant", "linear", "cosine"]


class LoraConfig(Section):
    enable_lora: bool = key(False, "Freeze the weights, and train a low-rank change to the projections.")
    lora_rank: Annotated[Count, Field(le=4096)] = key(16, "The rank of that change.")
    lora_alpha: Positive | None = key(None, "It is scaled by alpha / rank. Auto: twice the rank.")
    lora_module_path: Names = key((), "Adapt only projections whose name holds one of these regular expressions.")
    lora_restore_path: str = key("", "A LoRA run or a PEFT adapter to go on training.")

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0


class DpoConfig(Section):
    dpo_algo: Literal["dpo", "orpo", "simpo"] = key("dpo", "The loss. Only dpo needs a reference model.")
    dpo_beta: Positive | None = key(
        None, "The scale of the rewards; more stays nearer the start. Auto: 0.1, or 2 in SimPO."
    )
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = key(
        0.0, "The share of pairs taken to be the wrong way round."
    )
    orpo_lambda: Amount = key(0.1, "Weight of ORPO's odds ratio, beside its loss on the chosen answer.")
    simpo_gamma: Amount = key(0.5, "The lead in reward that SimPO asks of the chosen answer.")
    max_prompt_length: Count | None = key(None, "A longer prompt loses its beginning. Auto: none does.")
    precompute_reference: bool = key(False, "Run the reference once, before the first step, and free its memory.")

    @property
    def beta(self) -> float:
        return self.dpo_beta or (2.0 if self.dpo_algo == "simpo" else 0.1)

    def idle_keys(self) -> list[str]:
        """Those that are set, and belong to other losses."""
        read = {"dpo": ("dpo_", "precompute"), "orpo": ("dpo_algo", "orpo_"), "simpo": ("dpo_", "simpo_")}
        return [x for x in self.model_dump(exclude_defaults=True) if not x.startswith((*read[self.dpo_algo], "max_"))]


class DistillConfig(Section):
    teacher_overrides: Settings = key(
        {}, "The teacher's own keys. Dots reach them: teacher_overrides.load_parameters_path=MODEL."
    )
    distill_alpha: Fraction = key(0.5, "The teacher's share of the loss. The rest is the text's own next token.")
    distill_alpha_end: Fraction | None = key(None, "What it becomes by the end of the run. Auto: it stays.")
    distill_alpha_schedule: Course = key("constant", "How it gets there.")
    distill_temperature: Positive = key(1.0, "Softens both models' distributions.")
    distill_temperature_end: Positive | None = key(None, "What it becomes by the end of the run. Auto: it stays.")
    distill_temperature_schedule: Course = key("constant", "How it gets there.")
    distill_beta: Amount = key(0.0, "Weight of the distance between the two models' last hidden states.")
    distill_beta_end: Amount | None = key(None, "What it becomes by the end of the run. Auto: it stays.")
    distill_beta_schedule: Course = key("constant", "How it gets there.")
    distill_feature_loss_type: Literal["cosine", "l2"] = key("cosine", "That distance.")
    distill_divergence: Literal["forward", "reverse"] = key("forward", "KL from the teacher to the student, or back.")
    learn_to_init_mode: bool = key(False, "Start the student from the teacher's weights, through trained linear maps.")
    offline_data_dir: str = key(
        "", "A local folder for the teacher's likeliest tokens. It is written once, and then read."
    )
    distill_top_k: Annotated[Count, Field(ge=2, le=4096)] = key(64, "How many of those are written for each place.")

    @property
    def is_on(self) -> bool:
        return bool(self.teacher_overrides or self.offline_data_dir)

    @property
    def compares_hidden(self) -> bool:
        return bool(self.distill_beta or self.distill_beta_end)

    def idle_keys(self) -> list[str]:
        is_read = {"distill_top_k": bool(self.offline_data_dir), "distill_feature_loss_type": self.compares_hidden}
        return [name for name in self.model_dump(exclude_defaults=True) if not is_read.get(name, True)]


class RlConfig(Section):
    use_rl: bool = key(
        False, "Rows are prompts, and the model learns from its completions' rewards, as in `maxdeck rl`."
    )
    loss_algo: Literal["grpo", "gspo", "gspo-token"] = key(
        "grpo", "Whether the ratio that is clipped is a token's or its completion's."
    )
    batch_size: Count | None = key(None, "Prompts in a batch. Auto: the global batch over num_generations, or else 4.")
    num_batches: Count | None = key(
        None, "Batches in each of num_epoch passes, unless steps is set. Auto: all prompts."
    )
    num_generations: Annotated[Int, Field(ge=2)] = key(8, "Completions of each prompt, which are compared.")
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
    router_replay: bool = key(False, "In training, each token goes to the experts that the sampler chose for it.")
    system_prompt: str = key("", "A system message, for rows that have none.")
    reward_functions_path: str = key("", "A Python file with rewards of your own. It is run as code.")
    reward_functions: Names = key((), "Those that are added up. Empty: all in that file, or else math and format.")
    dataset_processor_path: str = key("", "A Python file whose process_data(row) rewrites each row. It is run as code.")
    num_eval_passes: Count = key(1, "Completions of each held-out prompt. One is greedy, and more are sampled.")
    rollout_tensor_parallelism: Count | None = key(
        None, "Ways to shard the sampler's weights. Auto: as the heads allow."
    )
    rollout_data_parallelism: CountOrAll = key(-1, "Copies of the sampler; -1 fills the devices.")

    @property
    def in_a_row(self) -> int:
        return 16 if self.pack_completions else 1
