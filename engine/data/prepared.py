"""The note that `maxdeck data prepare` leaves beside its token files: how they were made, and whether all are there."""

import json
import zlib
from pathlib import Path
from typing import Any

from maxdeck.engine.data.paths import PREPARED_NOTE, Files, format_of
from maxdeck.engine.data.tokenizers import PROBE, Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole
from maxdeck.engine.storage.files import write_atomically

FORMAT = 1


def tokenizer_mark(tokenizer: Tokenizer | None) -> int | None:
    return zlib.crc32(repr(tokenizer.encode(PROBE)).encode()) if tokenizer else None


def read_note(folder: Path) -> dict[str, Any] | None:
    with failures_as_bad_input(folder):
        try:
            note = json.loads(read_whole(folder / PREPARED_NOTE))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, RecursionError):
            note = None
    if not isinstance(note, dict) or note.get("format") != FORMAT:
        raise InputError(
            f"{folder / PREPARED_NOTE} is damaged, or from a newer maxdeck. Upgrade, or prepare the data again."
        )
    return note


def write_note(folder: Path, note: dict[str, Any]) -> None:
    write_atomically(folder / PREPARED_NOTE, f"{json.dumps({'format': FORMAT} | note, indent=2)}\n".encode())


def check_prepared(files: Files, tokenizer: Tokenizer | None) -> None:
    for folder in dict.fromkeys(path.parent for path in files if format_of(path) == "megatron"):
        if (note := read_note(folder)) is None:
            continue
        if not note.get("is_complete"):
            raise InputError(f"{folder} is only partly prepared. Run the same `maxdeck data prepare` again.")
        if tokenizer and note.get("tokenizer") not in (None, tokenizer_mark(tokenizer)):
            raise InputError(
                f"{folder} was prepared with another tokenizer than this job's. Set tokenizer_path="
                f"{note.get('tokenizer_path')}, or prepare it again."
            )
