"""Defines what the readers of all file formats have in common."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from maxdeck.engine.data.chat.fields import normalized
from maxdeck.engine.data.chat.layouts import CONVERSATION, PROMPT
from maxdeck.engine.data.chat.pretokenized import TOKEN_FIELD, masks_in
from maxdeck.engine.data.readers.spool import BLOCK_BYTES, FileSpan, Spool
from maxdeck.engine.errors import InputError, short_list

MAX_ROW_BYTES = 64 * 2**20
NOT_DECODED = "not UTF-8 text, or it holds a NUL. Save the file as UTF-8, or name its encoding in data_encoding"
_BAD = b"!"  # No JSON begins so.


class BadRowError(InputError):
    """Reports a fault of one row, which leaves the others readable."""


class Document(NamedTuple):
    """Holds one row's content. A piece of a long text says whether it is the text's start or end."""

    content: Any  # Text or token ids, if the row is good; or all of its fields. A blank line is "".
    begins_text: bool = True
    ends_text: bool = True


class DocumentFile(Protocol):
    """Gives random access to the rows of one data file."""

    span: FileSpan

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Document:
        """Returns a row. A ValueError says what is wrong with it."""

    def where(self, index: int) -> str:
        """Returns a row's file and its line or number, for messages."""


def is_blank(content: Any) -> bool:
    """Returns whether a row's content is the empty string, as for a blank line."""
    return isinstance(content, str) and not content


def pick_field(wanted: str, present: Sequence[str]) -> str:
    """Returns the present field that matches the wanted one. `input_ids` serves when there is no `text`."""
    exact = (wanted, TOKEN_FIELD) if wanted == "text" else (wanted,)
    for name in (*exact, *(x for x in present if normalized(x) == normalized(wanted))):
        if name in present:
            return name
    is_chat = any(normalized(name) in (*CONVERSATION, *PROMPT) for name in present)
    fix = "For conversations, set use_sft=true. Or name" if is_chat else "Name"
    raise ValueError(
        f"there is no field {wanted!r}, only: {short_list(present)}. {fix} the right one in train_data_columns"
    )


def content_of(row: Any, field: str | None) -> Any:
    """Returns a row's field, or the whole row without one. Token ids that have masks come in a dict with those."""
    if not isinstance(row, dict):
        if field is None or not isinstance(row, str):
            raise ValueError('expected one JSON object for each row, such as {"text": "..."}')
        return row
    if field is None:
        return row
    name = field if field in row else pick_field(field, [*row])
    masks = masks_in(row) if name in ("text", TOKEN_FIELD) and TOKEN_FIELD in row else {}
    if masks:
        has_loss_mask = masks.keys() != {"attention_mask"}  # Then the text alone would teach what is masked.
        return {TOKEN_FIELD: row[TOKEN_FIELD], **masks} if name == TOKEN_FIELD or has_loss_mask else row[name]
    return row[name]


def too_large(where: object) -> InputError:
    """Returns the error for a row that is over the size limit."""
    return InputError(f"{where}: a row may hold {MAX_ROW_BYTES // 2**20} MiB. Split it.")


def as_text(value: Any) -> str | None:
    """Decodes a string that a writer stored as binary. Anything else becomes None, which makes its row bad."""
    try:
        return value.decode() if isinstance(value, bytes) else None
    except UnicodeDecodeError:
        return None


class SpooledRows:
    """Copies the rows of a format that can be read only in order to a scratch file, for random access.

    Each of `rows` comes with its number, and a bad one is its ValueError.
    """

    def __init__(self, path: Path, rows: Iterable[tuple[int, Any]], spool: Spool, unit: str = "row") -> None:
        self._path = path
        self._unit = unit
        self._index = spool.new_index(path)
        self.span = spool.hold(path, self._blocks(rows))

    def _blocks(self, rows: Iterable[tuple[int, Any]]) -> Iterator[bytes]:
        encode = json.JSONEncoder(ensure_ascii=False, default=as_text).encode
        block = bytearray()
        entries = []
        offset = 0
        for number, row in rows:
            is_bad = isinstance(row, ValueError)
            prefix = _BAD if is_bad else b""
            data = prefix + (str(row) if is_bad else encode(row)).encode(errors="surrogatepass")
            if len(data) > MAX_ROW_BYTES:
                raise too_large(f"{self._path}, {self._unit} {number}")
            entries.append((offset, len(data), number))
            block += data
            offset += len(data)
            if len(block) > BLOCK_BYTES or len(entries) > 2**14:
                self._index.extend(entries)
                yield bytes(block)
                block = bytearray()
                entries = []
        self._index.extend(entries)
        yield bytes(block)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Document:
        data = self.span.read(*self._index[index][:2])
        if data.startswith(_BAD):
            raise ValueError(data[1:].decode(errors="replace"))
        return Document(json.loads(data))

    def where(self, index: int) -> str:
        """Returns the original file and the row's line or number in it."""
        return f"{self._path}, {self._unit} {self._index[index][2]}"
