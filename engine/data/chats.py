"""Files of conversations as tokens, each with its weight in the loss."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.attachments import COLUMNS
from maxdeck.engine.data.conversations import Conversation, columns_to_read, read_conversation
from maxdeck.engine.data.corpus import Corpus, surveyed
from maxdeck.engine.data.documents import BadRowError, is_blank
from maxdeck.engine.data.formats import open_rows
from maxdeck.engine.data.replies import Replies
from maxdeck.engine.data.spool import Spool
from maxdeck.engine.data.tokenizers import HuggingFaceTokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

_SURVEYED_TOKENS = 2_000_000


class Chats(Corpus):
    """A document is [tokens, 2]. One with nothing to learn is empty, and so takes no room in a batch."""

    why_idle = "the assistant never replies"
    surveyed_rows = 2000

    def __init__(
        self,
        paths: Sequence[Path],
        columns: Sequence[str],
        config: DataConfig,
        tokenizer: HuggingFaceTokenizer,
        beside: Collection[str] = (),
    ) -> None:
        assert config.max_target_length
        self._columns, self._template_of, self._replies = columns, tokenizer.template, Replies(tokenizer)
        self._length, self._only_replies = config.max_target_length, config.sft_train_on_completion_only
        spool, self._bad_rows, self._say_once = Spool(), config.max_bad_rows, cache(notice)
        self._unseen, wanted = [name for name in COLUMNS if name not in beside], {*columns_to_read(columns), *beside}
        super().__init__([open_rows(path, wanted, spool, on_columns=self._tell_of_unseen) for path in paths])
        try:
            self.end_ids = [tokenizer.encode(token)[-1] for token in self._replies.turn_ends[:1]]
        except ValueError as error:
            raise InputError(f"On a plain question and answer, {error}. Check the template.") from error

    def __getitem__(self, index: int) -> np.ndarray:
        kept = self._whole(index)[: self._length + 1]
        return kept if len(kept) and self._teaches(kept) else kept[:0]

    def _teaches(self, kept: np.ndarray) -> bool:
        return bool(kept[1:, 1].any())

    def report(self, name: str) -> None:
        """Says how many rows are cut or have nothing to learn, and refuses when none has anything."""
        rows, tokens = [], 0
        sample = np.random.default_rng(0).choice(len(self), min(len(self), self.surveyed_rows), replace=False)
        for row in surveyed(self._whole, sample.tolist(), self._bad_rows):
            rows.append(row)
            if (tokens := tokens + len(rows[-1])) > _SURVEYED_TOKENS:
                break
        among = "its" if len(rows) == len(self) else "a sample of"
        rows = [row for row in rows if len(row)]
        if not rows:
            raise InputError(f"{name} holds no conversations. Write one on each line, or name another file.")
        cut = sum((row[self._length + 1 :, ..., 1] > 0).any() for row in rows)
        idle = sum(not self._teaches(row[: self._length + 1]) for row in rows)
        if idle == len(rows):
            raise InputError(
                f"{name} has nothing to learn: in {among} {len(rows):,} row(s), "
                + (
                    f"no reply begins within max_target_length={self._length}. Raise it."
                    if cut
                    else f"{self.why_idle}. Check the roles, and train_data_columns."
                )
            )
        if cut or idle:
            longest = f" The longest has {max(map(len, rows)):,} tokens." if cut else ""
            notice(
                f"In {name}, of {among} {len(rows):,} rows, {cut:,} are cut at max_target_length={self._length}, and "
                f"{idle:,} have nothing to learn and are left out.{longest}"
            )

    def _whole(self, index: int) -> np.ndarray:
        file, row = self._place(index)
        try:
            if is_blank(content := file[row].content):
                return np.zeros((0, 2), np.int32)
            self._tell_of_unseen([name for name, value in content.items() if value])
            return self._tokens(content, file.span.path.parent)
        except ValueError as error:
            raise BadRowError(f"{file.where(row)}: {error}.") from error

    def _tell_of_unseen(self, fields: Collection[str]) -> None:
        if name := next((name for name in self._unseen if name in fields), None):
            self._say_once(f"The model does not see the rows' {name}. That needs SFT with use_multimodal=true.")

    def _tokens(self, row: Mapping[str, Any], folder: Path) -> np.ndarray:
        conversation = read_conversation(row, self._columns, self._say_once)
        if self._only_replies:
            return self._rendered(conversation)
        return self._rendered(conversation._replace(learned=[])) | np.array([0, 1], np.int32)

    def _rendered(self, conversation: Conversation, filled: Callable[[str], str] = str) -> np.ndarray:
        if not conversation.messages:
            return np.zeros((1, 2), np.int32)
        self._check_template(conversation)
        return np.array(self._replies.render(conversation, filled), np.int32).T

    def _check_template(self, conversation: Conversation) -> None:
        template = self._template_of(conversation.options.get("tools"))
        given = {*conversation.options, *(name for message in conversation.messages for name in message)}
        if "tools" in given and "tools" not in template:
            self._say_once("The chat template has no place for the rows' tools, so the model does not see them.")
        if "thinking" in given and "reasoning" not in template and "thinking" not in template:
            self._say_once("The chat template has no place for the messages' reasoning, so that is not trained on.")
