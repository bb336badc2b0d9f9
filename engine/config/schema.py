"""Every setting, in typed sections. A field's name is its flat key; None means "choose automatically"."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from maxdeck.engine.config import values
from maxdeck.engine.config.data import BatchConfig, DataConfig
from maxdeck.engine.config.fields import Amount, Count, CountOrAll, Fraction, Int, Names, Section, Whole, key
from maxdeck.engine.config.hardware import DilocoConfig, HardwareConfig, HostsConfig, ParallelConfig
from maxdeck.engine.config.model import ComputeConfig, CustomRematConfig, LayerLossConfig, ModelConfig
from maxdeck.engine.config.optimizer import OptimizerConfig
from maxdeck.engine.config.post_training import DistillConfig, DpoConfig, LoraConfig, RlConfig
from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.pipelines import is_video


class RunConfig(Section):
    run_name: Annotated[str, BeforeValidator(values.folder_name)] = key(
        "", "The run's folder name. When empty, it is derived from the settings and the inputs' content."
    )
    base_output_directory: str = key("./runs", "The folder that holds run folders: local, gs:// or s3://.")
    steps: CountOrAll | None = key(
        None, "Optimizer updates in all. Auto: learning_rate_schedule_steps if set, else enough for num_epoch passes."
    )
    eval_interval: Annotated[Int, Field(ge=-1)] | None = key(
        None,
        "Updates between evaluations, which also run before the first and after the last; -1 turns them off. "
        "Auto: a tenth of the run, at least 50, given eval_dataset_path or load_parameters_path; else off.",
    )
    eval_steps: CountOrAll = key(-1, "Batches in each evaluation; -1 takes all the held-out data.")
    init_weights_seed: Whole = key(0, "Seeds the initial weights and dropout.")
    abort_on_nan_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is NaN.")
    abort_on_inf_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is infinite.")
    final_sample_tokens: Whole = key(0, "Tokens to sample from the trained model when the run finishes.")
    prompt: str = key("I love to", "The text that the final sample continues, and `decode`.")


class CheckpointConfig(Section):
    enable_checkpointing: bool = key(True, "Save checkpoints.")
    checkpoint_period: Count = key(10_000, "Save after each step whose number is a multiple of this.")
    checkpoint_interval_seconds: Whole = key(
        600,
        "Also save when this long has passed since the last save, or less often if that would take over 2% of the "
        "run's time. Only the newest two of these checkpoints are kept. 0 turns them off.",
    )
    save_checkpoint_on_start: bool = key(False, "Save after step 0 too.")
    save_checkpoint_on_completion: bool = key(True, "Save after the last step.")
    async_checkpointing: bool = key(True, "Go on training while a checkpoint is written.")
    max_num_checkpoints_to_keep: CountOrAll = key(-1, "Keep this many of the newest; -1 keeps all.")
    checkpoint_keep_period: Whole = key(0, "Never delete a checkpoint whose step is a multiple of this; 0 for none.")
    keep_best_checkpoints: Whole = key(0, "Never delete this many, the best by best_checkpoint_metric.")
    best_checkpoint_metric: Literal["eval_loss", "loss"] = key(
        "eval_loss", "The held-out loss, which is then measured at each save, or the last step's own."
    )
    checkpoint_retry_seconds: Whole = key(3600, "The job fails when its saves have failed for this long.")
    local_checkpoint_directory: str = key("", "A folder on each host, such as /dev/shm, for more frequent checkpoints.")
    local_checkpoint_period: Whole = key(0, "Save there after each step whose number is a multiple of this.")
    load_full_state_path: str = key("", "A maxdeck or MaxText checkpoint to continue: weights, optimizer and step.")

    @property
    def ranks_by_evaluation(self) -> bool:
        return (
            self.enable_checkpointing and self.keep_best_checkpoints > 0 and self.best_checkpoint_metric == "eval_loss"
        )


class ReportingConfig(Section):
    enable_tensorboard: bool = key(True, "Write TensorBoard files into the run folder.")
    enable_wandb: bool = key(False, "Send the metrics and the config to Weights & Biases. Needs the wandb extra.")
    wandb_project_name: str = key("maxdeck", "The Weights & Biases project.")
    wandb_run_name: str = key("", "The run's name in Weights & Biases. Empty: run_name.")
    enable_mlperf_logging: bool = key(False, "Write MLPerf's log lines to logs/mlperf.log in the run folder.")
    profiler: Literal["xplane", ""] = key("", "xplane writes a trace for XProf to profiles/ in the run folder.")
    skip_first_n_steps_for_profiler: Whole = key(1, "Steps between the job's start or resume and the trace.")
    profiler_steps: Count = key(5, "Steps in a trace, also in one that `maxdeck runs profile` asks for.")
    profile_periodically_period: Annotated[Int, Field(ge=-1)] = key(-1, "Steps from one trace to the next; -1 for one.")


class DecodeConfig(Section):
    decode_slots: Annotated[Count, Field(le=4096)] | None = key(
        None, "Requests that are decoded together. Auto: 32, or as many as have room for their caches."
    )
    prefill_chunk_size: Count = key(256, "Tokens of a prompt that are read in one call.")
    enable_prefix_caching: bool | None = key(None, "Requests that begin alike share that work. Auto: true.")
    quantize_kvcache: bool = key(False, "Keep the cache's keys and values in int8.")
    draft_model_path: str = key("", "A small MODEL with the same tokenizer, which guesses the next tokens.")
    num_speculative_tokens: Annotated[Whole, Field(le=15)] | None = key(
        None, "Tokens guessed in each step: by that model, or else by mtp_num_layers. Auto: 3 with that model, else 0."
    )
    denoising_passes: Count | None = key(None, "In block diffusion, the most passes over a block. Auto: one a token.")
    denoising_threshold: Fraction = key(
        0.9, "In block diffusion, every token that is likelier than this settles at once."
    )
    image_path: Names = key((), "For `decode`: images that go with the prompt, with commas between.")
    video_path: Names = key((), "The same for videos.")
    audio_path: Names = key((), "The same for audio.")
    max_prefill_predict_length: Int = key(
        64, "For `decode` and `rl`: the room for the prompt, within max_target_length."
    )
    decode_sampling_strategy: Literal["greedy", "weighted", "nucleus", "topk", "composite"] = key(
        "greedy", "For `decode`: weighted samples from all tokens, and composite applies top-k and then top-p."
    )
    decode_sampling_temperature: Amount = key(1.0, "For `rl`, and for `decode` unless it is greedy.")
    decode_sampling_top_k: Whole = key(0, "For `rl`, and `decode` by topk or composite.")
    decode_sampling_nucleus_p: Annotated[float, Field(ge=-1, le=1)] = key(
        -1.0, "For `rl`, and `decode` by nucleus or composite."
    )


@dataclass(frozen=True)
class Config:
    run: RunConfig
    model: ModelConfig
    compute: ComputeConfig
    custom_remat: CustomRematConfig
    losses: LayerLossConfig
    hardware: HardwareConfig
    parallel: ParallelConfig
    diloco: DilocoConfig
    data: DataConfig
    batch: BatchConfig
    optimizer: OptimizerConfig
    checkpoint: CheckpointConfig
    reporting: ReportingConfig
    hosts: HostsConfig
    decode: DecodeConfig
    lora: LoraConfig
    dpo: DpoConfig
    distill: DistillConfig
    rl: RlConfig
    recovery: RecoveryConfig
    video: VideoConfig

    @staticmethod
    def from_flat(settings: Mapping[str, Any]) -> "Config":
        """The inverse of `flat`. A key that is left out has its default."""
        given = _by_section(settings)
        return Config(**{title: section(**given.get(title, {})) for title, section in SECTIONS.items()})

    @property
    def is_video(self) -> bool:
        return is_video(self.model.architecture)

    def of_language_model(self, use: str) -> "Config":
        """Itself, unless its model makes videos."""
        if self.is_video:
            raise InputError(f"{use} is for language models, and this one makes videos. See docs/video.md.")
        return self

    @property
    def is_next_token(self) -> bool:
        return not (self.data.use_dpo or self.distill.is_on or self.rl.use_rl)

    @property
    def trains_on_media(self) -> bool:
        return self.model.has_towers and self.data.use_sft

    @property
    def holds_reference(self) -> bool:
        """Whether the model as it began stays on the devices."""
        if self.rl.use_rl:
            return self.rl.grpo_beta > 0
        return self.data.use_dpo and self.dpo.dpo_algo == "dpo" and not self.dpo.precompute_reference

    @property
    def knows_reference(self) -> bool:
        return self.data.use_dpo and self.dpo.dpo_algo == "dpo" and self.dpo.precompute_reference

    def flat(self) -> dict[str, Any]:
        """Every key as plain JSON data, without secrets."""
        sections = (getattr(self, name) for name in SECTIONS)
        return {k: v for section in sections for k, v in section.model_dump(mode="json", exclude=SECRETS).items()}

    def updated(self, **settings: Any) -> "Config":
        """A copy with some flat keys changed, to values that are already valid."""
        changed = {title: getattr(self, title).model_copy(update=x) for title, x in _by_section(settings).items()}
        return replace(self, **changed)

    def reset(self, names: Iterable[str]) -> "Config":
        return self.updated(**{name: FIELDS[name].default for name in names})


def _by_section(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        found.setdefault(SECTION_OF[name], {})[name] = value
    return found


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
SECTION_OF = {name: title for title, section in SECTIONS.items() for name in section.model_fields}
FIELDS = {name: SECTIONS[title].model_fields[name] for name, title in SECTION_OF.items()}
ROLLOUT_KEYS = {"max_prefill_predict_length", *(f"decode_sampling_{x}" for x in ("temperature", "top_k", "nucleus_p"))}
ELASTIC_KEYS = {name for name in HostsConfig.model_fields if name.startswith("elastic_")}
SECRETS = {"hf_access_token"}
