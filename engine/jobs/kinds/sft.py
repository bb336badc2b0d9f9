"""Defines supervised fine-tuning (SFT): next-token training on the assistant's turns of conversations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from maxdeck.engine.jobs.kinds.pretrain import Pretrain
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.resolved import BatchedConfig
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.dataset import Dataset
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.formats.native import MaxdeckModel


class Sft(Pretrain):
    """Trains on conversations, with images, video or audio if the model has towers.

    A kind that has its own loss for either text or conversations, as distillation does, subclasses this one. It then
    reads conversations if use_sft is set, and text otherwise.
    """

    name = "sft"
    title = "SFT"
    switch = "use_sft"

    @property
    def is_selected(self) -> bool:
        """Returns whether use_sft is set."""
        return self.config.data.use_sft

    @property
    def reads_conversations(self) -> bool:
        """Returns whether use_sft is set, which a subclass does not require."""
        return self.config.data.use_sft

    @property
    def trains_on_media(self) -> bool:
        """Returns whether the job reads conversations and the model has towers."""
        return self.reads_conversations and self.config.model.has_towers

    def keys_to_reset(self) -> list[str]:
        """Resets sft_train_on_completion_only outside SFT.

        A copy of MaxText's base.yml has it off, which must not rename a run on text or keep it from resuming.
        """
        if self.reads_conversations or self.config.data.sft_train_on_completion_only:
            return []
        return ["sft_train_on_completion_only"]

    def open_dataset(
        self, config: BatchedConfig, tokenizer: Tokenizer | None, checkpoints: MaxdeckModel | None
    ) -> Dataset:
        """Opens the data, with a notice for settings that conversations do not use."""
        data = config.data
        if self.reads_conversations and data.dataset_type == "synthetic":
            notice("Synthetic data has no conversations, so every token is trained on.")
        elif self.reads_conversations and not (data.add_bos and data.add_eos):
            notice("add_bos and add_eos have no effect in SFT, where the chat template writes those tokens.")
        return super().open_dataset(config, tokenizer, checkpoints)

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens files of conversations as tokens with a loss mask."""
        from maxdeck.engine.data.chat.sft_corpus import ChatCorpus, require_chat_tokenizer
        from maxdeck.engine.data.media.conversations import MediaChatCorpus

        if not self.reads_conversations:
            return super().open_corpus(paths, tokenizer, min_pieces)
        corpus_type = MediaChatCorpus if self.trains_on_media else ChatCorpus
        return corpus_type(paths, self.columns, self.config, require_chat_tokenizer(tokenizer))


KIND = Sft
