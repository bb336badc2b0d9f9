"""What the readers of all formats have in common."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from maxdeck.engine.data.chat.fields import normalized
from maxdeck.engine.data.chat.layouts import CONVERSATION, PROMPT
from maxdeck.engine.data.chat.pretokenized import TOKEN_FIELD, masks_in
from maxdeck.engine.data.readers.spool import BLOCK_BYTES, Span, Spool
from maxdeck.engine.errors import InputError, short_list

MAX_ROW_BYTES = 64 * 2**20
NOT_DECODED = "not UTF-8 text, or it holds a NUL. Save the file as UTF-8, or name its encoding in data_encoding"
_BAD = b"!"  # No JSON begins so.


class BadRowError(InputError):
    """A fault of one row, which leaves the others readable."""


class Document(NamedTuple):
    content: Any  # Text or token ids, if the row is good; or all of its fields. A blank line is "".
    begins_text: bool = True
    ends_text: bool = True


class DocumentFile(Protocol):
    span: Span

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Document:
        """A ValueError says what is wrong with this row."""

    def where(self, index: int) -> str:
        """The file, and the line or row."""


def is_blank(content: Any) -> bool:
    return isinstance(content, str) and not content


def pick_field(wanted: str, present: Sequence[str]) -> str:
    for name in (
        wanted,
        *[TOKEN_FIELD] * (wanted == "text"),
        *(x for x in present if normalized(x) == normalized(wanted)),
    ):
        if name in present:
            return name
    is_chat = any(normalized(name) in (*CONVERSATION, *PROMPT) for name in present)
    fix = "For conversations, set use_sft=true. Or name" if is_chat else "Name"
    raise ValueError(
        f"there is no field {wanted!r}, only: {short_list(present)}. {fix} the right one in train_data_columns"
    )


def content_of(row: Any, field: str | None) -> Any:
    """Without a field, the whole row. Token ids that have masks come as an object with those."""
    if not isinstance(row, dict):
        if field is None or not isinstance(row, str):
            raise ValueError('expected one JSON object for each row, such as {"text": "..."}')
        return row
    if field is None:
        return row
    name = field if field in row else pick_field(field, [*row])
    if name in ("text", TOKEN_FIELD) and TOKEN_FIELD in row and (masks := masks_in(row)):
        has_loss_mask = masks.keys() != {"attention_mask"}  # Then the text alone would teach what is masked.
        return {TOKEN_FIELD: row[TOKEN_FIELD], **masks} if name == TOKEN_FIELD or has_loss_mask else row[name]
    return row[name]


def too_large(where: object) -> InputError:
    return InputError(f"{where}: a row may hold {MAX_ROW_BYTES // 2**20} MiB. Split it.")


def as_text(value: Any) -> str | None:
    """Some writers store strings as plain binary. Anything else becomes a null, which is refused with its row."""
    try:
        return value.decode() if isinstance(value, bytes) else None
    except UnicodeDecodeError:
        return None


class SpooledRows:
    """For formats that can be read only in order. Each row comes with its number; a bad one is its ValueError."""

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
            data = _BAD * is_bad + (str(row) if is_bad else encode(row)).encode(errors="surrogatepass")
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
        if (data := self.span.read(*self._index[index][:2])).startswith(_BAD):
            raise ValueError(data[1:].decode(errors="replace"))
        return Document(json.loads(data))

    def where(self, index: int) -> str:
        return f"{self._path}, {self._unit} {self._index[index][2]}"
