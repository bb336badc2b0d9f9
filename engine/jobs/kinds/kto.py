"""Defines KTO: preference tuning on single answers, each of which is labelled as desirable or not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from maxdeck.engine.config.fields import Amount, Positive, Section, Tag, key
from maxdeck.engine.jobs.example_kind import ExampleKind

if TYPE_CHECKING:
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.train.step import Trainer


class KtoConfig(Section):
    """Holds the keys of KTO."""

    defines_result = True

    use_kto: bool = key(
        False, "Train on rows that are answers with a label. `maxdeck kto` sets it.", Tag.DATA_ORDER, Tag.IN_STEP
    )
    kto_beta: Positive = key(0.1, "The scale of the implicit rewards. A higher value stays closer to the reference.")
    kto_desirable_weight: Amount = key(1.0, "The weight of a desirable answer's loss. Raise it if those are rare.")
    kto_undesirable_weight: Amount = key(1.0, "The weight of an undesirable answer's loss. Raise it if those are rare.")


class Kto(ExampleKind):
    """Raises the probability of desirable answers and lowers that of the others, relative to a reference model."""

    name = "kto"
    title = "KTO"
    switch = "use_kto"
    section = KtoConfig
    headline_metrics = ("loss", "desirable_reward", "undesirable_reward")
    takes_custom_objective = False
    example_shape = (3,)  # See `LabelledCorpus`.
    trained_sequences = 1
    holds_reference = True
    planning_note = "Times leave out KTO's estimate of the KL divergence, which takes two more forward passes."

    @property
    def settings(self) -> KtoConfig:
        """Returns this kind's keys."""
        return self.config.section(KtoConfig)

    @property
    def is_selected(self) -> bool:
        """Returns whether use_kto is set."""
        return self.settings.use_kto

    def problems(self) -> Iterator[str]:
        """Refuses weights with which nothing is learned."""
        if not (self.settings.kto_desirable_weight or self.settings.kto_undesirable_weight):
            yield "kto_desirable_weight and kto_undesirable_weight are both 0, so nothing is learned. Raise one."

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of labelled answers."""
        from maxdeck.engine.data.chat.preference_corpus import LabelledCorpus
        from maxdeck.engine.data.chat.sft_corpus import require_chat_tokenizer

        return LabelledCorpus(paths, self.columns, self.config, require_chat_tokenizer(tokenizer))

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns KTO's loss."""
        from maxdeck.engine.objectives.kto import KtoLoss

        return KtoLoss(self.settings)

    def batch_packer(self, trainer: Trainer) -> Callable[[Any], Any] | None:
        """Returns a function that separates the labelled answers from the mismatched ones, and packs each."""
        from maxdeck.engine.objectives.kto import kto_batch

        return partial(kto_batch, pack=super().batch_packer(trainer))


KIND = Kto
