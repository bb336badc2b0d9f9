"""Defines `Config`, which holds every setting in typed sections. A field's name is its key, and None means auto."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field

from maxdeck.engine.config import values
from maxdeck.engine.config.data import BatchConfig, DataConfig
from maxdeck.engine.config.fields import (
    Amount,
    Count,
    CountOrAll,
    Fraction,
    Int,
    Names,
    Section,
    Tag,
    Whole,
    has_tag,
    key,
)
from maxdeck.engine.config.hardware import DilocoConfig, HardwareConfig, HostsConfig, ParallelConfig
from maxdeck.engine.config.job_kind import JobKind, find_job_kinds
from maxdeck.engine.config.kernels import KernelConfig
from maxdeck.engine.config.lora import LoraConfig
from maxdeck.engine.config.model import ComputeConfig, CustomRematConfig, LayerLossConfig, ModelConfig
from maxdeck.engine.config.optimizer import OptimizerConfig
from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.errors import InputError

SectionT = TypeVar("SectionT", bound=Section)


def _one_or_listed(value: Any) -> Any:
    """Takes a text as one prompt, whatever commas it has, unless it is written as a list."""
    is_list = not isinstance(value, str) or value.lstrip().startswith(('["', "['", "[]"))
    return values.listed(value) if is_list else (value,)


class RunConfig(Section):
    """Holds the run's name, length, evaluation and seed."""

    run_name: Annotated[str, BeforeValidator(values.folder_name)] = key(
        "",
        "The run's folder name. When empty, it is derived from the settings and the inputs' content.",
        Tag.INCIDENTAL,
    )
    base_output_directory: str = key(
        "./runs", "The folder that holds run folders: local, gs:// or s3://.", Tag.INCIDENTAL
    )
    steps: CountOrAll | None = key(
        None, "Total optimizer updates. Auto: learning_rate_schedule_steps if set, else enough for num_epoch epochs."
    )
    eval_interval: Annotated[Int, Field(ge=-1)] | None = key(
        None,
        "Updates between evaluations, which also run before the first and after the last; -1 turns them off. "
        "Auto: a tenth of the run, at least 50, given eval_dataset_path or load_parameters_path; else off.",
    )
    eval_steps: CountOrAll = key(-1, "Batches in each evaluation; -1 takes all of the evaluation data.")
    eval_start_step: Whole = key(0, "The updates before the first evaluation, from which eval_interval counts.")
    eval_per_device_batch_size: Annotated[Amount, Field(lt=2**20)] = key(
        0.0, "Rows on each device in an evaluation batch. 0 takes the size of a training batch."
    )
    eval_prompts: Annotated[tuple[str, ...], BeforeValidator(_one_or_listed)] = key(
        (), 'A prompt, or a list such as ["Hi", "Why?"], that the model answers at each evaluation.'
    )
    eval_sample_tokens: Count = key(128, "The most tokens in an answer to one of eval_prompts.")
    target_eval_loss: Amount = key(0.0, "Finish once the evaluation loss is at most this. 0 sets no target.")
    early_stopping_patience: Whole = key(
        0, "Finish after this many evaluations in a row without a new lowest loss. 0 turns it off."
    )
    early_stopping_threshold: Amount = key(0.0, "For early stopping, the loss must fall by more than this.")
    objective_path: str = key(
        "", "A Python file whose OBJECTIVE replaces the job's loss. It is run as code.", Tag.INPUT, Tag.IN_STEP
    )
    init_weights_seed: Whole = key(0, "Seeds the initial weights and dropout.", Tag.RESULT)
    abort_on_nan_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is NaN.")
    abort_on_inf_loss: bool = key(True, "Stop, without saving, when the loss or the gradient is infinite.")
    final_sample_tokens: Whole = key(0, "Tokens to sample from the trained model when the run finishes.")
    prompt: str = key("I love to", "The text that the final sample and `maxdeck decode` continue.")


class CheckpointConfig(Section):
    """Holds the keys that say when checkpoints are saved, and which are kept."""

    enable_checkpointing: bool = key(True, "Save checkpoints.")
    checkpoint_period: Count = key(10_000, "Save after each step whose number is a multiple of this.")
    checkpoint_interval_seconds: Whole = key(
        600,
        "Also save when this long has passed since the last save, or less often if that would take over 2% of the "
        "run's time. Only the newest two of these checkpoints are kept. 0 turns them off.",
    )
    save_checkpoint_on_start: bool = key(False, "Save after step 0 too.")
    save_checkpoint_on_completion: bool = key(True, "Save after the last step.")
    async_checkpointing: bool = key(True, "Keep training while a checkpoint is written.")
    checkpoint_memory_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = key(
        None,
        "The most of a checkpoint, in GB, that waits in a host's memory to be written. Training pauses until the rest "
        "fits. Auto: a quarter of the host's memory.",
        Tag.INCIDENTAL,
    )
    max_num_checkpoints_to_keep: CountOrAll = key(-1, "Keep this many of the newest checkpoints; -1 keeps all.")
    checkpoint_keep_period: Whole = key(0, "Never delete a checkpoint whose step is a multiple of this; 0 for none.")
    keep_best_checkpoints: Whole = key(0, "Never delete this many of the best checkpoints, by best_checkpoint_metric.")
    best_checkpoint_metric: Literal["eval_loss", "loss"] = key(
        "eval_loss", "Rank by the evaluation loss, which is then measured at each save, or by the step's training loss."
    )
    load_best_checkpoint: bool = key(
        False, "Save at each new lowest evaluation loss. As a MODEL, the run then means its best checkpoint."
    )
    checkpoint_retry_seconds: Whole = key(3600, "The job fails when its saves have failed for this long.")
    local_checkpoint_directory: str = key(
        "", "A folder on each host, such as /dev/shm, for more frequent checkpoints.", Tag.INCIDENTAL
    )
    local_checkpoint_period: Whole = key(
        0, "Save to local_checkpoint_directory after each step whose number is a multiple of this.", Tag.INCIDENTAL
    )
    load_full_state_path: str = key(
        "", "A maxdeck or MaxText checkpoint to continue: weights, optimizer and step.", Tag.INPUT
    )

    @property
    def ranks_by_evaluation(self) -> bool:
        """Returns whether each save needs an evaluation, to keep the best checkpoints."""
        return (
            self.enable_checkpointing and self.keep_best_checkpoints > 0 and self.best_checkpoint_metric == "eval_loss"
        )


class ReportingConfig(Section):
    """Holds the keys of TensorBoard, Weights & Biases, MLPerf's log and the profiler."""

    enable_tensorboard: bool = key(True, "Write TensorBoard files into the run folder.")
    enable_wandb: bool = key(False, "Send the metrics and the config to Weights & Biases. Needs the wandb extra.")
    wandb_project_name: str = key("maxdeck", "The Weights & Biases project.")
    wandb_run_name: str = key("", "The run's name in Weights & Biases. Empty: run_name.")
    enable_mlperf_logging: bool = key(False, "Write MLPerf's log lines to logs/mlperf.log in the run folder.")
    layer_stats_interval: CountOrAll | None = key(
        None,
        "Steps between measurements of each layer's gradients, weights and activations; -1 turns them off. Auto: as "
        "often as 1% of the run's planned time allows, which in a run of a few minutes is never.",
        Tag.INCIDENTAL,
    )
    profiler: Literal["xplane", ""] = key("", "xplane writes a trace for XProf to profiles/ in the run folder.")
    skip_first_n_steps_for_profiler: Whole = key(1, "Steps between the job's start or resume and the trace.")
    profiler_steps: Count = key(5, "Steps in a trace, also in one that `maxdeck runs profile` asks for.")
    profile_periodically_period: Annotated[Int, Field(ge=-1)] = key(-1, "Steps from one trace to the next; -1 for one.")


class DecodeConfig(Section):
    """Holds the keys of text generation."""

    decode_slots: Annotated[Count, Field(le=4096)] | None = key(
        None,
        "The most requests that are decoded together. Auto: 128, or fewer if memory is short.",
        Tag.DECODER,
    )
    kv_cache_tokens: Count | None = key(
        None, "Tokens that the KV cache holds for all requests together. Auto: from the free memory.", Tag.DECODER
    )
    prefill_chunk_size: Count | None = key(
        None, "Tokens in one call, which prompts fill (chunked prefill). Auto: 256 on a CPU, else 2048.", Tag.DECODER
    )
    enable_prefix_caching: bool | None = key(
        None, "Reuse the KV cache of requests that share a prefix. Auto: true.", Tag.DECODER
    )
    quantize_kvcache: bool = key(False, "Store the KV cache in int8.", Tag.DECODER)
    draft_model_path: str = key(
        "", "The draft model for speculative decoding: a small MODEL with the same tokenizer.", Tag.DECODER
    )
    num_speculative_tokens: Annotated[Whole, Field(le=15)] | None = key(
        None,
        "Tokens drafted in each step, by the draft model or else by MTP layers. Auto: 3 with a draft model, else 0.",
        Tag.DECODER,
    )
    denoising_passes: Count | None = key(
        None, "In block diffusion, the most denoising passes over a block. Auto: one for each token.", Tag.DECODER
    )
    denoising_threshold: Fraction = key(
        0.9, "In block diffusion, every token with a probability above this is unmasked at once.", Tag.DECODER
    )
    image_path: Names = key((), "For `decode`: images that go with the prompt, separated by commas.")
    video_path: Names = key((), "For `decode`: videos that go with the prompt, separated by commas.")
    audio_path: Names = key((), "For `decode`: audio files that go with the prompt, separated by commas.")
    max_prefill_predict_length: Int = key(
        64, "For `decode` and `rl`: the longest prompt, in tokens. It is a part of max_target_length.", Tag.ROLLOUT
    )
    decode_sampling_strategy: Literal["greedy", "weighted", "nucleus", "topk", "composite"] = key(
        "greedy", "For `decode`: weighted samples from all tokens, and composite applies top-k and then top-p."
    )
    decode_sampling_temperature: Amount = key(
        1.0, "The sampling temperature for `rl`, and for `decode` unless it is greedy.", Tag.ROLLOUT
    )
    decode_sampling_top_k: Whole = key(
        0, "Top-k for `rl`, and for `decode` by topk or composite; 0 turns it off.", Tag.ROLLOUT
    )
    decode_sampling_nucleus_p: Annotated[float, Field(ge=-1, le=1)] = key(
        -1.0, "Top-p for `rl`, and for `decode` by nucleus or composite; -1 turns it off.", Tag.ROLLOUT
    )


@dataclass(frozen=True)
class Config:
    """Holds a job's settings as they were asked for, in which a key that is None is still to be chosen."""

    run: RunConfig
    model: ModelConfig
    compute: ComputeConfig
    kernels: KernelConfig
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
    recovery: RecoveryConfig
    kind_sections: Mapping[str, Section]  # The keys that job kinds declare, by the kind's name.

    @classmethod
    def from_sections(cls, sections: Mapping[str, Any]) -> Self:
        """Builds a config from one section for each title in `SECTIONS`."""
        shared = {title: sections[title] for title in _SHARED_SECTIONS}
        return cls(**shared, kind_sections={title: sections[title] for title in _KIND_SECTIONS})

    @staticmethod
    def from_flat(settings: Mapping[str, Any]) -> "Config":
        """Builds a config from the output of `flat`. A key that is left out has its default."""
        given = _by_section(settings)
        return Config.from_sections({title: section(**given.get(title, {})) for title, section in SECTIONS.items()})

    @property
    def sections(self) -> dict[str, Section]:
        """Returns every section by its title."""
        return {**{title: getattr(self, title) for title in _SHARED_SECTIONS}, **self.kind_sections}

    def section(self, section_type: type[SectionT]) -> SectionT:
        """Returns the section that a job kind declares, such as `config.section(RlConfig)`."""
        return next(section for section in self.kind_sections.values() if isinstance(section, section_type))

    @property
    def all_kinds(self) -> list[JobKind]:
        """Returns every job kind applied to this config, whether or not its keys select it."""
        return [kind(self) for kind in JOB_KINDS]

    @cached_property
    def kind(self) -> JobKind:
        """Returns the job's kind: of those that the keys select, the one that subclasses the others."""
        return max((kind for kind in self.all_kinds if kind.is_selected), key=lambda kind: len(type(kind).__mro__))

    @property
    def is_language_model(self) -> bool:
        """Returns whether the model reads and writes tokens, as most commands require."""
        return all(kind.has_language_model for kind in self.all_kinds if kind.is_selected)

    def require_language_model(self, use: str) -> Self:
        """Returns this config, or refuses a model that generates no text. `use` names what needs one."""
        if not self.is_language_model:
            raise InputError(f"{use} is for language models, and this one makes videos. See docs/video.md.")
        return self

    def flat(self) -> dict[str, Any]:
        """Returns every key as plain JSON data, without secrets."""
        dumps = (section.model_dump(mode="json", exclude=SECRETS) for section in self.sections.values())
        return {name: value for dump in dumps for name, value in dump.items()}

    def updated(self, **settings: Any) -> Self:
        """Returns a copy with some keys changed. The new values are not validated."""
        sections = self.sections
        for title, changes in _by_section(settings).items():
            sections[title] = sections[title].model_copy(update=changes)
        return self.from_sections(sections)

    def reset(self, names: Iterable[str]) -> Self:
        """Returns a copy in which these keys have their defaults."""
        return self.updated(**{name: FIELDS[name].default for name in names})


def keys_with(*tags: Tag) -> tuple[str, ...]:
    """Returns the keys that have any of the tags, in the order of their declaration."""
    return tuple(name for name, field in FIELDS.items() if any(has_tag(field, tag) for tag in tags))


def _by_section(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, value in settings.items():
        found.setdefault(SECTION_OF[name], {})[name] = value
    return found


JOB_KINDS = find_job_kinds()
_SHARED_SECTIONS = {field.name: field.type for field in fields(Config) if field.name != "kind_sections"}
_KIND_SECTIONS = {kind.name: kind.section for kind in JOB_KINDS if kind.section}
SECTIONS: dict[str, Any] = _SHARED_SECTIONS | _KIND_SECTIONS
SECTION_OF = {name: title for title, section in SECTIONS.items() for name in section.model_fields}
FIELDS = {name: SECTIONS[title].model_fields[name] for name, title in SECTION_OF.items()}
ELASTIC_KEYS = {name for name in HostsConfig.model_fields if name.startswith("elastic_")}
SECRETS = {"hf_access_token"}
