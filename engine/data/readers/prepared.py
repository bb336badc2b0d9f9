"""Reads and checks the note that `maxdeck data prepare` writes: how its token files were made, and which there are."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maxdeck.engine.data.readers.paths import PREPARED_NOTE, Files, format_of
from maxdeck.engine.data.tokenizers.tokenizer import PROBE, Tokenizer
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.storage.buckets import failures_as_bad_input, file_sizes, read_whole
from maxdeck.engine.storage.digests import are_known_to_differ, file_digests
from maxdeck.engine.storage.files import write_atomically

FORMAT = 1


def tokenizer_checksum(tokenizer: Tokenizer | None) -> int | None:
    """Returns a checksum of the ids that a tokenizer gives for a fixed text."""
    return zlib.crc32(repr(tokenizer.encode(PROBE)).encode()) if tokenizer else None


def read_note(folder: Path) -> dict[str, Any] | None:
    """Returns a prepared folder's note, or None if it has none. Raises if it is damaged or of a newer format."""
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
    """Writes a prepared folder's note atomically, with the format version."""
    write_atomically(folder / PREPARED_NOTE, f"{json.dumps({'format': FORMAT} | note, indent=2)}\n".encode())


def with_indexes(files: Iterable[Path]) -> list[Path]:
    """Returns the files, with its index after each of Megatron's token files."""
    return [each for path in files for each in ((path, path.with_suffix(".idx")) if path.suffix == ".bin" else (path,))]


def vocabulary_checksum(tokenizer: Tokenizer, size: int) -> int:
    """Returns a checksum of what the first `size` ids stand for."""
    return zlib.crc32(tokenizer.decode(range(size), keep_special=True).encode(errors="replace"))


def describe_part(folder: Path, name: str) -> dict[str, list[Any]]:
    """Returns the size and the digest of each of a part's files, for the note."""
    digests = file_digests(with_indexes([folder / f"{name}.bin"]), whole=True)
    return {path.name: [path.stat().st_size, digest] for path, digest in digests.items()}


def check_prepared(files: Files, tokenizer: Tokenizer | None) -> None:
    """Refuses a prepared folder that is unfinished, has lost or changed a part, or had another tokenizer."""
    for folder in dict.fromkeys(path.parent for path in files if format_of(path) == "megatron"):
        if (note := read_note(folder)) is None:
            continue
        if not note.get("is_complete"):
            raise InputError(f"{folder} is only partly prepared. Run the same `maxdeck data prepare` again.")
        if faulty := _faulty_files(folder, note, [path for path in files if path.parent == folder]):
            raise InputError(
                f"In {folder}, these files are missing or are not what {PREPARED_NOTE} lists: {short_list(faulty)}. "
                "Run the same `maxdeck data prepare` again, which repairs the folder."
            )
        if tokenizer and not _is_same_tokenizer(note, tokenizer):
            raise InputError(
                f"{folder} was prepared with another tokenizer than this job's. Set tokenizer_path="
                f"{note.get('tokenizer_path')}, or prepare it again."
            )


def _faulty_files(folder: Path, note: dict[str, Any], used: list[Path]) -> list[str]:
    with failures_as_bad_input(folder):
        sizes = file_sizes(folder)
    parts = note.get("parts", {})
    expected = [f"{name}{suffix}" for name in parts for suffix in (".bin", ".idx")]
    recorded = {name: facts for part in parts.values() for name, facts in part.get("files", {}).items()}
    faulty = [name for name in expected if name not in sizes or (name in recorded and sizes[name] != recorded[name][0])]
    faulty += [path.name for path in used if path.name.startswith("part-") and path.stem not in parts]
    if faulty:
        return faulty
    digests = file_digests(path for path in with_indexes(used) if path.name in recorded)
    return [path.name for path, digest in digests.items() if are_known_to_differ(digest, recorded[path.name][1])]


def _is_same_tokenizer(note: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Returns whether the data fits a tokenizer, which may have added tokens or another format."""
    if note.get("tokenizer") not in (None, tokenizer_checksum(tokenizer)):
        return False
    vocabulary = note.get("vocabulary")
    if not vocabulary or vocabulary["format"] != type(tokenizer).__name__:
        return True
    return vocabulary_checksum(tokenizer, vocabulary["size"]) == vocabulary["checksum"]
