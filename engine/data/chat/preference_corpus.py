"""Reads preference data, in which each row is a prompt, a chosen answer and a rejected one."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.conversations import Conversation
from maxdeck.engine.data.chat.fields import Fields
from maxdeck.engine.data.chat.sft_corpus import ChatCorpus
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.loader.batches import PADDING
from maxdeck.engine.data.readers.paths import DataFile
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, common_length


class PreferenceCorpus(ChatCorpus):
    """Reads preference pairs. A document is [tokens, 2, 2]: for each answer, the ids and their loss weights."""

    why_no_loss = "the answers are the same, or one is missing"

    def __init__(
        self,
        paths: Sequence[DataFile],
        columns: Sequence[str],
        config: Config,
        tokenizer: HuggingFaceTokenizer,
        max_prompt_length: int | None,
    ) -> None:
        self._max_prompt_length = max_prompt_length
        super().__init__(paths, columns, config, tokenizer)

    def _has_loss_tokens(self, kept: np.ndarray) -> bool:
        return bool((kept[1:, :, 1] > 0).any(0).all() and (kept[:, 0] != kept[:, 1]).any())

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        chosen, rejected = self._row_reader.pair(fields)
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            sides = self._conversations([chosen, rejected], fields)
        else:
            sides = self._texts([str(chosen), str(rejected)])
        first = min(int(side[:, 1].argmax()) for side in sides)
        sides = [side[max(0, first - (self._max_prompt_length or first)) :] for side in sides]
        both = np.full((max(map(len, sides)), 2, 2), (0, PADDING), np.int32)
        for index, side in enumerate(sides):
            both[: len(side), index] = side
        return both

    def _conversations(self, both: Sequence[Conversation], fields: Fields) -> list[np.ndarray]:
        """Renders both sides. Replies in their common prefix are part of the prompt."""
        shared = common_length(*(each.messages for each in both))
        return [self._rendered(x._replace(learned=[n for n in x.learned if n >= shared]), fields) for x in both]

    def _texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Tokenizes two whole texts, with no template. The prompt is their common prefix."""
        tokenizer = self._tokenizer
        data = self._config.data
        bos, eos = (
            [x] if x is not None and is_on else []
            for x, is_on in ((tokenizer.bos_id, data.add_bos), (tokenizer.eos_id, data.add_eos))
        )
        both = [bos + token_ids(text, tokenizer, 0) + eos for text in texts]
        shared = common_length(*both)
        return [np.array([ids or [0], np.arange(len(ids) or 1) >= shared], np.int32).T for ids in both]
