"""The documents of many files as one numbered sequence of token arrays."""

import copy
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.formats import DocumentFile, open_documents
from maxdeck.engine.data.paths import format_of
from maxdeck.engine.data.spool import Spool
from maxdeck.engine.data.tokenizers import ByteTokenizer, Tokenizer, require_unicode
from maxdeck.engine.errors import InputError


def token_ids(content: Any, tokenizer: Tokenizer | None, vocabulary: int, *, as_prompt: bool = False) -> list[int]:
    """A row's text, tokenized, or its own ids, checked. A ValueError says what is wrong with the row."""
    if isinstance(content, str):
        if tokenizer is None:
            raise ValueError(
                "this is text and there is no tokenizer. Set tokenizer_path to a hub id, a folder or bytes"
            )
        require_unicode(content)
        return tokenizer.encode(content, as_prompt=as_prompt)
    if not isinstance(content, list) or not set(map(type, content)) <= {int}:
        found = "null" if content is None else repr(content)[:40]
        raise ValueError(f"expected text or a list of token ids, but found {found}. Mend or remove the row")
    if content and not 0 <= min(content) <= max(content) < vocabulary:
        worst = min(content) if min(content) < 0 else max(content)
        raise ValueError(f"the token id {worst} is outside the model's vocabulary of {vocabulary}. Check the tokenizer")
    return content


class Corpus(ABC):
    """A Grain source."""

    end_ids: Sequence[int] = ()  # Besides the tokenizer's EOS, those with which the model learns to stop.

    def __init__(self, files: Sequence[DocumentFile]) -> None:
        self._files = files
        self._firsts = np.cumsum([0, *map(len, self._files)])
        self.fingerprint = zlib.crc32(np.array([(len(f), f.span.size) for f in self._files], "<i8").tobytes())
        self._only: np.ndarray | None = None
        self._gaps = np.zeros(0, np.int64)

    def split(self, held_out: Sequence[int]) -> tuple["Corpus", "Corpus"]:
        """The other documents, in their order, and these."""
        rest, held = copy.copy(self), copy.copy(self)
        rest._gaps = np.sort(held_out) - np.arange(len(held_out))
        held._only = np.array(held_out)
        return rest, held

    def __len__(self) -> int:
        return int(self._firsts[-1]) - len(self._gaps) if self._only is None else len(self._only)

    @abstractmethod
    def __getitem__(self, index: int) -> np.ndarray:
        """A document's ids, or if they do not all count, [tokens, 2] with each one's weight."""

    def _place(self, index: int) -> tuple[DocumentFile, int]:
        overall = index + np.searchsorted(self._gaps, index, "right") if self._only is None else self._only[index]
        number = int(np.searchsorted(self._firsts, overall, "right")) - 1
        return self._files[number], int(overall - self._firsts[number])


class Texts(Corpus):
    """With `min_pieces`, small text files are cut finely enough to hold some of them out."""

    def __init__(
        self,
        paths: Sequence[Path],
        field: str,
        config: DataConfig,
        tokenizer: Tokenizer | None,
        vocabulary: int,
        min_pieces: int = 1,
    ) -> None:
        assert config.max_target_length
        self._config, self._tokenizer, self._vocabulary = config, tokenizer, vocabulary
        spool = Spool()
        spans = {path: spool.open_text(path) for path in paths if format_of(path) != "parquet"}
        text_bytes = sum(span.size for span in spans.values())
        row_bytes = config.max_target_length * (1 if isinstance(tokenizer, ByteTokenizer) else 4)  # Roughly.
        piece_bytes = max(256, min(4 * row_bytes, text_bytes // min_pieces))
        super().__init__([open_documents(path, spans.get(path), field, spool, piece_bytes) for path in paths])

    def __getitem__(self, index: int) -> np.ndarray:
        file, row = self._place(index)
        content, begins_text, ends_text = file[row]
        try:
            ids = token_ids(content, self._tokenizer, self._vocabulary) if content != "" else []
        except ValueError as error:
            raise InputError(f"{file.where(row)}: {error}.") from error
        if ids and isinstance(content, str) and self._tokenizer:
            bos = self._tokenizer.bos_id if begins_text and self._config.add_bos else None
            eos = self._tokenizer.eos_id if ends_text and self._config.add_eos else None
            ids = [bos] * (bos is not None) + ids + [eos] * (eos is not None)  # type: ignore[assignment]
        return np.array(ids, np.int32)
