"""Defines preference tuning on pairs of answers, with DPO, IPO, ORPO or SimPO."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from maxdeck.engine.config.fields import Amount, Count, Positive, Section, Tag, key
from maxdeck.engine.jobs.example_kind import ExampleKind
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.loader.batches import Batch
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.jobs.frozen import Frozen
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.train.step import Trainer


class DpoConfig(Section):
    """Holds the keys of preference tuning."""

    defines_result = True

    dpo_algo: Literal["dpo", "ipo", "orpo", "simpo"] = key(
        "dpo", "The preference loss. dpo and ipo need a reference model."
    )
    dpo_beta: Positive | None = key(
        None,
        "The scale of the implicit rewards. A higher value stays closer to the reference. Auto: 0.1, or 2 in SimPO.",
    )
    dpo_label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = key(
        0.0, "The assumed probability that a pair's preference label is flipped."
    )
    dpo_sft_weight: Amount = key(0.0, "The weight of an added SFT term: the chosen answers' mean cross-entropy.")
    orpo_lambda: Amount = key(0.1, "The weight of ORPO's odds-ratio term, which is added to the SFT loss.")
    simpo_gamma: Amount = key(0.5, "SimPO's target reward margin between the chosen and the rejected answer.")
    max_prompt_length: Count | None = key(
        None, "Longer prompts are truncated from the left to this many tokens. Auto: no limit.", Tag.DATA_ORDER
    )
    precompute_reference: bool = key(
        False, "Compute the reference log-probabilities before the first step, and then free the reference model."
    )

    @property
    def beta(self) -> float:
        """Returns dpo_beta, or the loss's own default."""
        return self.dpo_beta or (2.0 if self.dpo_algo == "simpo" else 0.1)

    @property
    def needs_reference(self) -> bool:
        """Returns whether the loss compares the model with the one that the run began with."""
        return self.dpo_algo in ("dpo", "ipo")


_KEYS_OF_LOSS = {
    "dpo": ("dpo_beta", "dpo_label_smoothing", "dpo_sft_weight", "precompute_reference"),
    "ipo": ("dpo_beta", "dpo_sft_weight", "precompute_reference"),
    "orpo": ("orpo_lambda",),
    "simpo": ("dpo_beta", "dpo_label_smoothing", "dpo_sft_weight", "simpo_gamma"),
}


class Dpo(ExampleKind):
    """Trains on a chosen and a rejected answer to each prompt, which are two rows of one example."""

    name = "dpo"
    title = "DPO"
    switch = "use_dpo"
    section = DpoConfig
    headline_metrics = ("margin", "accuracy", "loss")
    example_shape = (2,)

    @property
    def settings(self) -> DpoConfig:
        """Returns this kind's keys."""
        return self.config.section(DpoConfig)

    @property
    def is_selected(self) -> bool:
        """Returns whether use_dpo is set."""
        return self.config.data.use_dpo

    @property
    def holds_reference(self) -> bool:
        """Returns whether the reference model runs in every step."""
        return self.settings.needs_reference and not self.settings.precompute_reference

    @property
    def precomputes_reference(self) -> bool:
        """Returns whether the reference model runs once over the data, before the first step."""
        return self.settings.needs_reference and self.settings.precompute_reference

    @property
    def trains_on_media(self) -> bool:
        """Returns whether the model has towers, so that prompts may hold images, video or audio."""
        return self.config.model.has_towers

    def problems(self) -> Iterator[str]:
        """Refuses columns that cannot hold a pair, and the keys that do not go with media."""
        yield from self.pair_column_problems()
        for name in ("precompute_reference", "max_prompt_length"):
            if self.trains_on_media and getattr(self.settings, name):
                yield f"{name} is not supported with media. Remove it, or set use_multimodal=false."

    def unused_keys(self) -> list[str]:
        """Returns the keys that are set and that the chosen loss does not read."""
        if not self.is_selected:
            return super().unused_keys()
        used = ("dpo_algo", "max_prompt_length", *_KEYS_OF_LOSS[self.settings.dpo_algo])
        return [name for name in self.settings.changed_keys() if name not in used]

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of preference pairs."""
        from maxdeck.engine.data.chat.preference_corpus import PreferenceCorpus
        from maxdeck.engine.data.chat.sft_corpus import require_chat_tokenizer
        from maxdeck.engine.data.media.conversations import MediaPreferenceCorpus

        chat_tokenizer = require_chat_tokenizer(tokenizer)
        if self.trains_on_media:
            return MediaPreferenceCorpus(paths, self.columns, self.config, chat_tokenizer)
        return PreferenceCorpus(paths, self.columns, self.config, chat_tokenizer, self.settings.max_prompt_length)

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the preference loss."""
        from maxdeck.engine.objectives.preference import Preference

        return Preference(self.settings)

    def find_frozen(self, job: Job) -> Frozen | None:
        """Finds the reference model, which ORPO and SimPO do without."""
        from maxdeck.engine.jobs.frozen import find_reference

        return find_reference(job) if self.settings.needs_reference else None

    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns the rows, with zeros for any precomputed log-probabilities."""
        import numpy as np

        from maxdeck.engine.data.loader.batches import BatchWithExtras

        given: Any = rows
        if self.precomputes_reference:
            given = BatchWithExtras(rows, np.zeros(rows.tokens.shape[:2], np.float32))
        return super().dummy_batch(trainer, given)

    def precompute(self, job: Job) -> Job:
        """Returns the job with the reference log-probabilities attached to its batches and its checkpoints."""
        from maxdeck.engine.data.precomputed import LOGPROBS_FILE, CachedLogprobs

        if not self.precomputes_reference:
            return job
        logprobs = CachedLogprobs(_saved_logprobs(job) or _computed_logprobs(job))
        return replace(
            job,
            dataset=replace(job.dataset, extras=logprobs, evaluates_with_extras=True),
            extra_record=job.extra_record | {"known_data": job.dataset.identity()},
            extra_files={LOGPROBS_FILE: logprobs.stored},
        )


def _saved_logprobs(job: Job) -> bytes | None:
    """Returns the reference log-probabilities in the run's checkpoint, if they are for the same data."""
    from maxdeck.engine.data.precomputed import LOGPROBS_FILE
    from maxdeck.engine.formats.native import from_newest_intact
    from maxdeck.engine.storage.buckets import read_whole

    if not job.own_checkpoints:
        return None
    saved = from_newest_intact(job.own_checkpoints.checkpoints, lambda checkpoint: checkpoint)
    if LOGPROBS_FILE in saved.record["files"] and saved.record["known_data"] == job.dataset.identity():
        return read_whole(saved.folder / LOGPROBS_FILE)
    return None


def _computed_logprobs(job: Job) -> bytes:
    """Runs the reference model over the training and the evaluation pairs."""
    from maxdeck.engine.data.precomputed import CachedLogprobs
    from maxdeck.engine.jobs.frozen import map_over_data, reference_specs
    from maxdeck.engine.layers.state import array_specs, bind
    from maxdeck.engine.objectives.examples import Examples

    assert job.frozen
    model = job.trainer.model
    arrays = job.frozen.load(array_specs(model) | reference_specs(job.trainer), job.trainer.packing)

    def logprobs(arrays: Arrays, pairs: Batch) -> Any:
        return Examples.of(pairs, 2).logprobs(bind(model, arrays))[0]

    notice("Computing the reference model's log-probabilities for all of the data.")
    return CachedLogprobs.of_batches(map_over_data(job, logprobs, arrays, with_evaluation_data=True)).stored


KIND = Dpo
