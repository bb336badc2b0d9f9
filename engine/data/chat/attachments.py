"""Finds the media of a conversation, in its messages' parts or in columns beside it, and marks each one's place.

A ValueError says what is wrong with the conversation.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.storage.buckets import any_path

KINDS = ("image", "video", "audio")
COLUMNS = {name: kind for kind in KINDS for name in (kind, f"{kind}s")}  # The fields of a row that hold media.
MARK = re.compile(r"zqMEDIA(\d+)qz")  # Letters, so that a chat template leaves it alone.
_PART_TYPES = {form.format(kind): kind for kind in KINDS for form in ("{}", "{}_url", "input_{}")}
_TEXTS = {"content", "value", "text"}
_SOURCES = {"url", "path", "bytes", "data"}


class Attachment(NamedTuple):
    """Refers to one image, video or audio file of a conversation."""

    kind: str
    source: Path | str  # A file, or its bytes in base64.


def mark(number: int) -> str:
    """Returns the marker that stands for an attachment in a text, until the chat template has been applied."""
    return f"zqMEDIA{number}qz"


def attachment(kind: str, given: Any, folder: Path | None) -> Attachment:
    """Reads a path, a data: URL, or an object with one of those or the bytes. Paths need a `folder`."""
    data = given.get("bytes") or given.get("data") if isinstance(given, dict) else None
    if isinstance(data, str):
        return Attachment(kind, data)
    name = given.get("url") or given.get("path") if isinstance(given, dict) else given
    if not isinstance(name, str) or not name or "\0" in name:
        raise ValueError(f"expected the {kind}'s path, data: URL or bytes, but found {repr(given)[:40]}. Fix it")
    if name.startswith("data:"):
        return Attachment(kind, name)
    if folder is None:
        raise ValueError(f"the {kind} must be inline, as a data: URL in base64. Nothing is fetched or opened")
    if name.startswith(("http://", "https://")):
        raise ValueError(f"the {kind} {name[:80]} is not fetched. Download it, and give its path")
    return Attachment(kind, any_path(name) if "://" in name or name.startswith(("/", "~")) else folder / name)


def with_parts_marked(value: Any, found: list[Attachment], config: DataConfig, folder: Path | None) -> Any:
    """Replaces each media part with its marker, and appends the attachment to `found`.

    A part that only names the kind becomes that kind's placeholder.
    """
    if isinstance(value, list):
        return [with_parts_marked(each, found, config, folder) for each in value]
    if not isinstance(value, dict):
        return MARK.sub(" ", value) if isinstance(value, str) else value  # The data must not forge a marker.
    if not (kind := _PART_TYPES.get(str(value.get("type")))):
        return value | {name: with_parts_marked(value[name], found, config, folder) for name in value.keys() & _TEXTS}
    given = value.get(value["type"]) or value.get(kind) or {n: value[n] for n in value.keys() & _SOURCES if value[n]}
    found += [attachment(kind, given, folder)] if given else []
    return {"type": "text", "text": mark(len(found) - 1) if given else config.placeholder(kind)}


def with_spare_marked(
    messages: Sequence[Mapping[str, Any]], found: list[Attachment], spare: Sequence[Attachment], config: DataConfig
) -> list[dict[str, Any]]:
    """Adds markers for the `spare` attachments, which came from columns, and appends them to `found`.

    They replace the placeholders of their kind in order. If there are none, they open the user's first turn.
    """
    texts = [message["content"] for message in messages]
    first = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    for kind in reversed(KINDS):
        marks = [mark(len(found) + n) for n, each in enumerate(spare) if each.kind == kind]
        llava_tag = f"|<{kind}>" if marks else ""
        pattern = re.compile(re.escape(config.placeholder(kind)) + llava_tag)
        if (count := sum(len(pattern.findall(text)) for text in texts)) not in (0, len(marks)):
            raise ValueError(f"the text has {count} {kind} placeholder(s), for {len(marks)} {kind}(s). Make them match")
        if count:
            texts = [pattern.sub(lambda _, left=marks: left.pop(0), text) for text in texts]  # type: ignore[misc]
        elif texts:
            texts[first] = "".join(marks) + texts[first]
    found += spare
    return [{**message, "content": text} for message, text in zip(messages, texts, strict=True)]
