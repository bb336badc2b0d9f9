"""Defines the --image, --video and --audio options."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.engine.errors import InputError

if TYPE_CHECKING:
    from maxdeck.engine.data.chat.attachments import Attachment

Images = Annotated[
    list[str] | None, typer.Option("--image", metavar="FILE", help="An image for the prompt. Repeatable.")
]
Videos = Annotated[
    list[str] | None, typer.Option("--video", metavar="FILE", help="A video for the prompt. Repeatable.")
]
Sounds = Annotated[
    list[str] | None, typer.Option("--audio", metavar="FILE", help="An audio file for the prompt. Repeatable.")
]


def attached(**files: Sequence[str] | None) -> list["Attachment"]:
    """Reads the attached files. Each keyword is a kind of media: image, video or audio."""
    if not any(files.values()):
        return []
    from pathlib import Path

    from maxdeck.engine.data.chat.attachments import attachment

    try:
        return [attachment(kind, name, Path.cwd()) for kind, names in files.items() for name in names or ()]
    except ValueError as error:
        raise InputError(f"{str(error).capitalize()[0]}{str(error)[1:]}.") from error


def with_towers_for(attachments: Sequence["Attachment"], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys with use_multimodal=true as a default, if there are attachments."""
    return {"use_multimodal": True, **keys} if attachments else {**keys}
