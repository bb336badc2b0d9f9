"""Stores the tags and the note that a user gives a run. They are in the run's folder, and no job reads them."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage.buckets import failures_as_bad_input, read_whole, write_whole
from maxdeck.engine.text import one_line

MAX_TAG_LENGTH = 40
MAX_NOTE_LENGTH = 2000


class Annotations(NamedTuple):
    """Holds a run's tags and its note."""

    tags: tuple[str, ...] = ()
    note: str = ""


def parse_tags(texts: Iterable[str]) -> tuple[str, ...]:
    """Splits texts into tags at commas and spaces, and drops repeats."""
    tags = tuple(dict.fromkeys(re.findall(r"[^,\s]+", one_line(" ".join(texts)))))
    for tag in tags:
        if len(tag) > MAX_TAG_LENGTH:
            raise InputError(f"A tag has at most {MAX_TAG_LENGTH} characters. Put longer text in the note.")
    return tags


def read_annotations(run: RunFolder) -> Annotations:
    """Returns a run's tags and note, which are empty if it has none. Raises an InputError if the file is damaged."""
    with failures_as_bad_input(run.annotations):
        try:
            stored = json.loads(read_whole(run.annotations))
            tags = stored["tags"]
            return Annotations(parse_tags([tags] if isinstance(tags, str) else tags), one_line(stored["note"]))
        except FileNotFoundError:
            return Annotations()
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{run.annotations} is damaged. Fix its JSON, or delete it.") from error


def write_annotations(run: RunFolder, annotations: Annotations) -> None:
    """Replaces a run's tags and note."""
    if len(annotations.note) > MAX_NOTE_LENGTH:
        raise InputError(f"A note has at most {MAX_NOTE_LENGTH:,} characters.")
    text = json.dumps(annotations._asdict(), indent=1)
    if without_tokens(text) != text:
        raise InputError("The text holds an access token, which is never stored. Remove it.")
    with failures_as_bad_input(run.annotations, "write"):
        write_whole(run.annotations, text.encode())
