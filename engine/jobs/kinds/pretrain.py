"""Defines next-token training on text, which is also the base class of every other job kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from maxdeck.engine.config.job_kind import JobKind
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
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
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays, ArraySpec
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.runs.log import EventLog
    from maxdeck.engine.train.step import Trainer, TrainState


class Pretrain(JobKind):
    """Trains with cross-entropy on packed documents, from random or loaded weights."""

    name = "pretrain"
    title = "Training on text"
    switch = "training on text"
    headline_metrics: ClassVar[tuple[str, ...]] = ("loss",)

    @property
    def is_selected(self) -> bool:
        """Returns True, since this kind runs unless the keys select a subclass."""
        return True

    @property
    def columns(self) -> tuple[str, ...]:
        """Returns the fields that the user named for a row's parts. If none is named, the row reader finds them."""
        named = self.config.data.train_data_columns
        return () if named == ("text",) else named

    def with_stored_models(self, checkpoints: MaxdeckModel | None) -> Config:
        """Returns the config unchanged."""
        return self.config

    def load_tokenizer(self, checkpoints: MaxdeckModel | None) -> Tokenizer | None:
        """Loads the tokenizer. A resumed run reads its own copy, whatever has become of the original."""
        from maxdeck.engine.data.tokenizers.chat_templates import load_chat_tokenizer
        from maxdeck.engine.jobs.inputs import tokenizer_model

        config = self.config
        if checkpoints:
            config = config.reset(["tokenizer_path", "chat_template", "chat_template_path"])
        return load_chat_tokenizer(
            config, checkpoints or tokenizer_model(config), needs_template=self.reads_conversations
        )

    def open_dataset(
        self, config: BatchedConfig, tokenizer: Tokenizer | None, checkpoints: MaxdeckModel | None
    ) -> Dataset:
        """Opens the job's files through `open_corpus`, or its synthetic data."""
        from maxdeck.engine.data.dataset import open_dataset
        from maxdeck.engine.data.readers.paths import PYTHON_STDLIB

        data = config.data
        if data.dataset_type == "synthetic" and getattr(data, data.data_key) not in ("", PYTHON_STDLIB):
            notice(f"{data.data_key} has no effect, since dataset_type=synthetic.")
        return open_dataset(config, tokenizer)

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of texts or of token ids."""
        from maxdeck.engine.data.corpus import TextCorpus

        data = self.config.data
        vocabulary = self.config.model.vocab_size or 2**31
        return TextCorpus(paths, data.train_data_columns[0], data, tokenizer, vocabulary, min_pieces)

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns next-token cross-entropy, with any z-loss and multi-token prediction."""
        from maxdeck.engine.objectives.next_token import NextToken

        config = self.config
        is_masked = self.reads_conversations and config.data.sft_train_on_completion_only
        mtp_weight = config.losses.mtp_loss_scaling_factor
        return NextToken(config.optimizer.z_loss_multiplier, model.shape.predictors, mtp_weight, is_masked)

    def adapt_trainer(self, trainer: Trainer) -> Trainer:
        """Returns the trainer unchanged."""
        return trainer

    def frozen_specs(self, trainer: Trainer) -> tuple[dict[str, ArraySpec], str]:
        """Returns the reference model's arrays if the kind holds one, and otherwise none."""
        from maxdeck.engine.jobs.frozen import reference_specs

        return (reference_specs(trainer) if self.holds_reference else {}), ""

    def find_frozen(self, job: Job) -> Frozen | None:
        """Finds the reference model if the kind holds one."""
        from maxdeck.engine.jobs.frozen import find_reference

        return find_reference(job) if self.holds_reference else None

    def batch_packer(self, trainer: Trainer) -> Callable[[Any], Any] | None:
        """Returns None, since the loader has packed the documents."""
        return None

    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns the rows as the step takes them, with blank media if the job trains on media and they have none."""
        from maxdeck.engine.data.loader.batches import BatchWithExtras
        from maxdeck.engine.data.media.placeholders import blank_rows

        if self.trains_on_media and not isinstance(rows, BatchWithExtras):
            return BatchWithExtras(rows, blank_rows(trainer.model.shape.towers, self.config.data, len(rows.tokens)))
        packer = self.batch_packer(trainer)
        return packer(rows) if packer else rows

    def check_job(self, job: Job) -> None:
        """Checks nothing beyond what `--dry-run` checks of every job."""

    def precompute(self, job: Job) -> Job:
        """Returns the job unchanged."""
        return job

    def open_source(self, job: Job) -> BatchSource:
        """Opens a prefetcher over the dataset's batches."""
        from maxdeck.engine.data.loader.distributed import open_prefetcher

        dataset = replace(job.dataset, packer=self.batch_packer(job.trainer))
        return open_prefetcher(dataset, job.tokenizer, job.layout, job.trainer.microbatches)

    def update_source(self, job: Job, source: BatchSource) -> BatchSource:
        """Opens the data again if its keys have changed, as a resume does. That drops the prefetched batches."""
        from maxdeck.engine.data.loader.distributed import whole_position

        if job.config.data == self.config.data:
            return source
        position = whole_position(source.position())
        source.close()
        reopened = job.kind.open_source(job)
        reopened.restore(position)
        return reopened

    def initial_arrays(self, job: Job, frozen: Callable[[], Arrays]) -> Arrays:
        """Returns no arrays, so that all weights are loaded or drawn at random."""
        return {}

    def attach_log(self, source: BatchSource, log: EventLog) -> None:
        """Does nothing, since a prefetcher logs no events of its own."""

    def evaluation(self, job: Job, source: BatchSource, frozen: Arrays) -> Callable[[TrainState], Iterator[Any]]:
        """Returns a function that computes the objective on the dataset's evaluation batches."""
        from maxdeck.engine.data.loader.evaluation import evaluation_batches

        trainer = job.trainer
        config = job.dataset.config
        if per_device := job.config.run.eval_per_device_batch_size:
            config = config.updated(global_batch_size=max(1, int(per_device * job.layout.mesh.size + 1e-6)))
            trainer = replace(trainer, microbatches=1, skips_empty=False)
        dataset = replace(job.dataset, config=config, packer=self.batch_packer(trainer))

        def evaluate(state: TrainState) -> Iterator[Any]:
            for batch in evaluation_batches(dataset, job.layout, trainer.microbatches):
                yield trainer.jitted_eval_step(state, frozen, batch)

        return evaluate


KIND = Pretrain
