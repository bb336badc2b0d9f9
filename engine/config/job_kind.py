"""Defines the protocol of a job kind, such as SFT, DPO or RL, and finds the kinds that exist.

A kind is one file in `engine/jobs/kinds/` that sets `KIND` to its class. It subclasses `Pretrain`, which implements
this protocol for next-token training on text, and overrides what differs. No other code asks which kind a job is.

Loading a config imports every kind's file, and must not import JAX. So a kind imports the engine inside its methods.
"""

from __future__ import annotations

import importlib
import math
import pkgutil
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from maxdeck.engine.config.fields import Section, Tag

if TYPE_CHECKING:
    from jax import Device

    from maxdeck.engine.config.resolved import BatchedConfig
    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.dataset import Dataset
    from maxdeck.engine.data.loader.batches import Batch
    from maxdeck.engine.data.loader.prefetch import BatchSource
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.formats.native import MaxdeckModel
    from maxdeck.engine.jobs.frozen import Frozen
    from maxdeck.engine.jobs.inputs import InputSpec
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays, ArraySpec
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.plan.manifest import Manifest
    from maxdeck.engine.runs.log import EventLog
    from maxdeck.engine.train.step import Trainer, TrainState

_KINDS_PACKAGE = "maxdeck.engine.jobs.kinds"


class BatchShape(NamedTuple):
    """Describes the rows of a batch, without those that pad it to fit the mesh."""

    rows: int
    length: int
    expanded_rows: int = 0  # If a row shares prefixes: the rows of max_target_length that its sequences may fill.


class JobKind(ABC):
    """Describes one kind of training job, for one config. `config.kind` returns the kind that the keys select.

    The first part is read by the config checks, the planner and the data loader, and must not import JAX. The abstract
    methods at the end build the job, in the order in which `jobs.build` and `jobs.run` call them.
    """

    name: ClassVar[str]  # It is also the title of the kind's section.
    title: ClassVar[str]  # Messages call the job this, as in "DPO is not supported for ...".
    switch: ClassVar[str]  # Messages call the setting that selects the kind this, as in "use_dpo".
    section: ClassVar[type[Section] | None] = None  # The kind's own keys, which `config.section` returns.
    headline_metrics: ClassVar[tuple[str, ...]]  # The step metrics that monitors lead with, most important first.

    evaluation_metric = "loss"  # The evaluation metric by which a sweep ranks its runs.
    has_language_model = True  # Whether `generate`, `score`, `serve` and the data commands can take its model.
    generates_text = True  # Whether the model that it trains predicts tokens, as eval_prompts requires.
    is_next_token = True  # Whether the loss is on the data's own tokens alone, as new_tokens and z-loss require.
    takes_custom_objective = True  # Whether `maxdeck.train(objective=...)` may replace its loss.
    packs_documents = True  # Whether the loader may put several documents in a row.
    example_shape: tuple[int, ...] = ()  # A batch is [rows, *example_shape, length].
    generates_batches = False  # Whether its source samples batches from the model, and only reads prompts from files.
    learns_from_rewards = False  # Whether its loss needs rewards for the completions that it samples.
    tracks_data_changes = True  # Whether its source itself reports data that has changed since the checkpoint.
    planning_note = ""  # A notice for the planner, if its estimates leave out a part of this job.

    def __init__(self, config: Config) -> None:
        self.config = config

    # Selection and validation.

    @property
    @abstractmethod
    def is_selected(self) -> bool:
        """Returns whether the keys ask for this kind. Two selected kinds conflict unless one subclasses the other."""

    def problems(self) -> Iterator[str]:
        """Yields a message for each setting that this kind refuses, if it is selected."""
        yield from ()

    def problems_if_unselected(self) -> Iterator[str]:
        """Yields a message for each of this kind's keys that is an error in another job."""
        yield from ()

    def unused_keys(self) -> list[str]:
        """Returns this kind's keys that are set and have no effect. It is called on unselected kinds too."""
        if self.section is None or self.is_selected:
            return []
        return self.config.section(self.section).changed_keys()

    def keys_to_reset(self) -> list[str]:
        """Returns keys that are put back to their defaults in silence. It is called on unselected kinds too."""
        return []

    def run_identity(self) -> dict[str, Any]:
        """Returns what this kind adds to the derived run name. It is called on unselected kinds too."""
        if self.section is None:
            return {}
        ignored = set(self.section.keys_with(Tag.NOT_IN_RUN_NAME))
        changed = self.config.section(self.section).model_dump(exclude_defaults=True, exclude=ignored)
        return {self.name: changed} if changed else {}

    # Files and models.

    def inputs(self) -> Mapping[str, InputSpec]:
        """Returns the files and models that this kind's keys can name. It is called on unselected kinds too."""
        return {}

    def check_inputs(self) -> None:  # noqa: B027 (most kinds have nothing to check)
        """Raises an InputError, before JAX starts, if a model that a new run needs is missing."""

    def adapt_architecture(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Returns the architecture to train, given that of the model which the keys name."""
        return architecture

    def tokenizer_fallback(self) -> str:
        """Returns the name of a model that gives the tokenizer and stop ids if the trained model has none."""
        return ""

    def starts_from_named_model(self, *, is_resized: bool) -> bool:
        """Returns whether model_name gives the weights too. `is_resized` says that keys override its sizes."""
        return self.config.lora.enable_lora or not self.reads_plain_text

    def next_command(self, run_path: str) -> str:
        """Returns the arguments of the command that tries out the trained model."""
        if self.reads_conversations:
            return f"chat {run_path}"
        return f"generate {run_path} --prompt {shlex.quote(self.config.run.prompt)} --temperature 0.7"

    # The data and the batch.

    @property
    def reads_conversations(self) -> bool:
        """Returns whether the rows need a chat template."""
        return False

    @property
    def reads_plain_text(self) -> bool:
        """Returns whether each row is one text. A job whose rows are not is post-training."""
        return not self.reads_conversations

    @property
    def trains_on_media(self) -> bool:
        """Returns whether batches carry images, video or audio for the model's towers."""
        return False

    def sequence_length(self) -> int | None:
        """Returns the tokens in a row, or None for the default."""
        return self.config.data.max_target_length

    def default_batch_size(self, rows: int) -> int:
        """Returns the global batch size if none is given. `rows` is what the per-device size comes to."""
        return rows

    @property
    def trained_sequences(self) -> int:
        """Returns the most sequences of one example that a step differentiates."""
        return math.prod(self.example_shape)

    @property
    def fills_microbatches(self) -> bool:
        """Returns whether it packs a batch into its first microbatches, so that the step can skip the empty ones."""
        return False

    def default_microbatches(self, devices: int, platform: str) -> int:
        """Returns gradient_accumulation_steps, if that is not given."""
        return 1

    def batch_shape(self, can_share_prefixes: bool) -> BatchShape:
        """Returns the shape of a batch, once its keys are resolved. The argument says what the model supports."""
        return BatchShape(self.config.batch.global_batch_size or 0, self.config.data.max_target_length or 0)

    def requested_steps(self) -> int:
        """Returns the steps that this kind's keys ask for, or 0. The key `steps` takes precedence."""
        return 0

    def steps_for(self, examples: int) -> int | None:
        """Returns the steps that num_epoch epochs over so many examples take, or None if packing decides."""
        return None

    def max_segments(self) -> int | None:
        """Returns the most documents that a row can hold, or None if there is no bound."""
        segments = self.config.data.max_segments_per_seq or -1
        return segments if segments > 0 else None

    # The planner and the ahead-of-time compiler.

    @property
    def holds_reference(self) -> bool:
        """Returns whether a frozen copy of the initial model stays on the devices."""
        return False

    def second_model(self) -> Config | None:
        """Returns the config of another frozen model, such as a teacher, that runs in every step."""
        return None

    def other_models(self, trainer: Trainer) -> Sequence[Decoder]:
        """Returns the models, without values, that read the step's batch besides the one that is trained."""
        return ()

    def sampler_bytes(self, manifest: Manifest, devices: int, platform: str, memory_bytes: float) -> float:
        """Returns the memory on each device that generating batches takes, outside the training step."""
        return 0

    def training_devices(self, devices: Sequence[Device]) -> Sequence[Device]:
        """Returns those of the job's devices that form the mesh of its training step."""
        return devices

    def with_assumed_inputs(self, placeholder: str) -> Config:
        """Returns the config with a placeholder for the weights that a plan can do without."""
        return self.config

    def offline_settings(self) -> dict[str, Any]:
        """Returns replacements for the keys that name other models, which give their shapes without any download."""
        return {}

    # Building the job.

    @abstractmethod
    def with_stored_models(self, checkpoints: MaxdeckModel | None) -> Config:
        """Returns the config with what it takes from other stored models. `checkpoints` are the run's own."""

    @abstractmethod
    def load_tokenizer(self, checkpoints: MaxdeckModel | None) -> Tokenizer | None:
        """Loads the job's tokenizer."""

    @abstractmethod
    def open_dataset(
        self, config: BatchedConfig, tokenizer: Tokenizer | None, checkpoints: MaxdeckModel | None
    ) -> Dataset:
        """Opens the data. The dataset's config has the keys that depend on the data resolved, such as `steps`."""

    @abstractmethod
    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens data files as numbered documents. Small text files are cut into at least `min_pieces`."""

    @abstractmethod
    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the loss. The model has its structure, and no values yet."""

    @abstractmethod
    def adapt_trainer(self, trainer: Trainer) -> Trainer:
        """Returns the trainer to use in place of the usual one."""

    @abstractmethod
    def frozen_specs(self, trainer: Trainer) -> tuple[dict[str, ArraySpec], str]:
        """Returns the arrays that the objective gets as `frozen`, and their weight quantization."""

    @abstractmethod
    def find_frozen(self, job: Job) -> Frozen | None:
        """Finds the stored weights of the reference, the teacher or the like, without loading them."""

    @abstractmethod
    def batch_packer(self, trainer: Trainer) -> Callable[[Any], Any] | None:
        """Returns a function that lays out the loader's batches as the objective takes them, if they need that."""

    @abstractmethod
    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns a batch with the structure of a real one, to trace or time a step."""

    @abstractmethod
    def check_job(self, job: Job) -> None:
        """Runs this kind's own checks for `--dry-run`."""

    @abstractmethod
    def precompute(self, job: Job) -> Job:
        """Returns the job after any work that is done once, before the first step."""

    @abstractmethod
    def open_source(self, job: Job) -> BatchSource:
        """Opens the source of training batches."""

    @abstractmethod
    def update_source(self, job: Job, source: BatchSource) -> BatchSource:
        """Returns the source for `job`, which is this kind's job with changed settings, at the position of `source`."""

    @abstractmethod
    def initial_arrays(self, job: Job, frozen: Callable[[], Arrays]) -> Arrays:
        """Returns weights that this kind derives for a new run. `frozen` loads the frozen arrays."""

    @abstractmethod
    def attach_log(self, source: BatchSource, log: EventLog) -> None:
        """Gives the source the run's event log, which opens after the first batch has been read."""

    @abstractmethod
    def evaluation(self, job: Job, source: BatchSource, frozen: Arrays) -> Callable[[TrainState], Iterator[Any]]:
        """Returns a function that yields, for each evaluation batch, a result like `Trainer.eval_step`'s."""


def find_job_kinds() -> list[type[JobKind]]:
    """Imports every file of `engine/jobs/kinds/`, and returns their kinds."""
    package = importlib.import_module(_KINDS_PACKAGE)
    names = sorted(module.name for module in pkgutil.iter_modules(package.__path__))
    return [importlib.import_module(f"{_KINDS_PACKAGE}.{name}").KIND for name in names]
