"""Files of preferences: each row is a prompt, a chosen answer and a rejected one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.batches import PADDING
from maxdeck.engine.data.chats import Chats
from maxdeck.engine.data.conversations import read_conversation
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.tokenizers import HuggingFaceTokenizer, common_length
from maxdeck.engine.errors import some

_PROMPTS, ANSWERS = ("prompt", "messages", "conversations", "question", "instruction", "input"), ("chosen", "rejected")


def _has_own_prompt(answer: Any) -> bool:
    """As in UltraFeedback, whose prompt is repeated in both conversations."""
    speakers = (
        (x.get("role") or x.get("from") for x in answer if isinstance(x, dict)) if isinstance(answer, list) else ()
    )
    return any(speaker in ("user", "human") for speaker in speakers)


class Pairs(Chats):
    """A document is [tokens, 2, 2]: for each answer, ids and weights."""

    why_idle = "the answers are the same, or one is missing"

    def __init__(
        self, paths: Sequence[Path], columns: Sequence[str], config: Config, tokenizer: HuggingFaceTokenizer
    ) -> None:
        super().__init__(paths, columns or (*_PROMPTS, *ANSWERS), config.data, tokenizer)
        self._prompts, self._answers = columns[:-2] if columns else _PROMPTS, columns[-2:] or ANSWERS
        self._tokenizer, self._config = tokenizer, config

    def _teaches(self, kept: np.ndarray) -> bool:
        return bool((kept[1:, :, 1] > 0).any(0).all() and (kept[:, 0] != kept[:, 1]).any())

    def _tokens(self, row: Mapping[str, Any], folder: Path) -> np.ndarray:
        present = [name for name, value in row.items() if value is not None]
        if not {*self._answers} <= {*present}:
            raise ValueError(
                f"expected the fields {' and '.join(self._answers)}, but found {some(present) or 'none of them'}. Mend "
                "the row, or in train_data_columns name the prompt's field, the chosen answer's and the rejected one's"
            )
        prompt, answers = [name for name in self._prompts if row.get(name)][:1], [row[name] for name in self._answers]
        if not prompt and all(isinstance(answer, str) for answer in answers):
            sides = self._texts(answers)
        else:
            sides = self._conversations(row, [] if all(map(_has_own_prompt, answers)) else prompt)
        first = min(int(side[:, 1].argmax()) for side in sides)
        sides = [side[max(0, first - (self._config.dpo.max_prompt_length or first)) :] for side in sides]
        both = np.full((max(map(len, sides)), 2, 2), (0, PADDING), np.int32)
        for index, side in enumerate(sides):
            both[: len(side), index] = side
        return both

    def _conversations(self, row: Mapping[str, Any], prompt: list[str]) -> list[np.ndarray]:
        """Replies in what the two share are part of the prompt."""
        both = [read_conversation(row, [*prompt, answer], self._say_once) for answer in self._answers]
        shared = common_length(*(each.messages for each in both))
        return [self._rendered(x._replace(learned=[n for n in x.learned if n >= shared])) for x in both]

    def _texts(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Whole texts, with no template. The prompt is the tokens that they share."""
        tokenizer, data = self._tokenizer, self._config.data
        bos, eos = (
            [x] if x is not None and is_on else []
            for x, is_on in ((tokenizer.bos_id, data.add_bos), (tokenizer.eos_id, data.add_eos))
        )
        both = [bos + token_ids(text, tokenizer, 0) + eos for text in texts]
        shared = common_length(*both)
        return [np.array([ids or [0], np.arange(len(ids) or 1) >= shared], np.int32).T for ids in both]
