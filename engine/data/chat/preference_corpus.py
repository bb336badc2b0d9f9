"""Reads preference data, in which each row has a chosen and a rejected answer, or one answer with a label."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.conversations import Conversation
from maxdeck.engine.data.chat.fields import Fields
from maxdeck.engine.data.chat.sft_corpus import ChatCorpus
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.loader.batches import PADDING
from maxdeck.engine.data.readers.documents import BadRowError
from maxdeck.engine.data.readers.paths import DataFile
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, common_length


def side_by_side(sides: Sequence[np.ndarray]) -> np.ndarray:
    """Joins sequences [tokens, 2] into one document [tokens, sides, 2], with padding after the shorter ones."""
    joined = np.full((max(map(len, sides)), len(sides), 2), (0, PADDING), np.int32)
    for index, side in enumerate(sides):
        joined[: len(side), index] = side
    return joined


def scored_ids(ids: Sequence[int], pad_id: int | None) -> list[int]:
    """Returns a text's tokens up to the last that is not padding, which is where transformers reads a score."""
    kept = [*ids]
    while len(kept) > 1 and kept[-1] == pad_id:
        kept.pop()
    return kept or [0]


class PreferenceCorpus(ChatCorpus):
    """Reads preference pairs. A document is [tokens, 2, 2]: for each answer, the ids and their loss weights."""

    why_no_loss = "the answers are the same, or one is missing"

    def __init__(
        self,
        paths: Sequence[DataFile],
        columns: Sequence[str],
        config: Config,
        tokenizer: HuggingFaceTokenizer,
        max_prompt_length: int | None = None,
    ) -> None:
        self._max_prompt_length = max_prompt_length
        super().__init__(paths, columns, config, tokenizer)

    def _has_loss_tokens(self, kept: np.ndarray) -> bool:
        return bool((kept[1:, :, 1] > 0).any(0).all() and (kept[:, 0] != kept[:, 1]).any())

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        sides = self._sides(fields)
        first = min(int(side[:, 1].argmax()) for side in sides)
        return side_by_side([side[max(0, first - (self._max_prompt_length or first)) :] for side in sides])

    def _sides(self, fields: Fields) -> list[np.ndarray]:
        chosen, rejected = self._row_reader.pair(fields)
        if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
            return self._conversations([chosen, rejected], fields)
        return self._texts([str(chosen), str(rejected)])

    def _conversations(
        self, both: Sequence[Conversation], fields: Fields, filled: Callable[[str], str] = str
    ) -> list[np.ndarray]:
        """Renders both sides. Replies in their common prefix are part of the prompt."""
        shared = common_length(*(each.messages for each in both))
        answers = (each._replace(learned=[n for n in each.learned if n >= shared]) for each in both)
        return [self._rendered(each, fields, filled) for each in answers]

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


class ScoredPairCorpus(PreferenceCorpus):
    """Reads pairs for a reward model. Each side gains a last token with a loss weight, which stands for its score.

    So the score is read where that token is predicted, and a pair that is too long is left out, not cut.
    """

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        pad_id = self._config.model.architecture.get("pad_token_id")
        score = (self._tokenizer.eos_id or 0, 1)
        texts = (scored_ids(side[:, 0].tolist(), pad_id) for side in self._sides(fields))
        return side_by_side([np.array([*((token, 0) for token in ids), score]) for ids in texts])


class LabelledCorpus(ChatCorpus):
    """Reads answers that are each desirable or not, for KTO.

    A document has three sides: the row if it is desirable, the row if it is not, and its prompt with another's answer.
    """

    def _has_loss_tokens(self, kept: np.ndarray) -> bool:
        return bool((kept[1:, :2, 1] > 0).any())

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        conversation, is_desirable = self._row_reader.labelled(fields)
        answered = self._rendered(conversation, fields)
        return side_by_side([answered, answered[:0]] if is_desirable else [answered[:0], answered])

    def _whole(self, index: int) -> np.ndarray:
        own = super()._whole(index)
        if not len(own):
            return own
        prompt, _ = _prompt_and_answer(own)
        mismatched = prompt[:0]
        with suppress(BadRowError):  # That row is reported in its own turn.
            if len(other := super()._whole(self._other_row(index))):
                mismatched = np.concatenate([prompt, _prompt_and_answer(other)[1]])
        return side_by_side([own[:, 0], own[:, 1], mismatched])

    def _other_row(self, index: int) -> int:
        """Returns the row whose answer is mismatched. Without shuffling it is, as in TRL, the previous of the batch."""
        data = self._config.data
        if data.enable_data_shuffling:  # Neighbours in a file often answer the same prompt.
            distance = np.random.default_rng([data.data_shuffle_seed, index]).integers(1, max(len(self), 2))
            return (index + int(distance)) % len(self)
        size = max(self._config.batch.global_batch_size or 0, 2)
        return index - 1 if index % size else min(index + size, len(self)) - 1


def _prompt_and_answer(document: np.ndarray) -> list[np.ndarray]:
    """Splits the side of a labelled document that is not empty, at its first loss token."""
    side = document[:, int(document[0, 0, 1] == PADDING)]
    return np.split(side, [side[:, 1].argmax()])
