"""Defines the arguments and options that several commands share, and reads their values."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.notices import notice
from maxdeck.tui import terminal
from maxdeck.tui.terminal import DisplayOptions

if TYPE_CHECKING:
    from maxdeck.engine.data.chat.attachments import Attachment

MODEL_HELP = "A Hugging Face id or folder, a PEFT adapter, or a run or checkpoint of maxdeck or MaxText."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", help="Config keys, such as model_name=llama3.1-8b.")
]


def parse_overrides(arguments: list[str] | None, hint: str = "") -> dict[str, Any]:
    """Parses key=value arguments. `hint` is added to the error for any other argument."""
    from maxdeck.engine.config.sources import split_arguments

    stray, overrides = split_arguments(arguments or [])
    if stray is not None:
        raise InputError(f"Expected key=value, but got {stray!r}. {hint}".strip())
    return overrides


JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
JobArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]", help="A .yml file, template or run, then keys that override it."
    ),
]
OutputDirectory = Annotated[str, typer.Option("--dir", help="The folder that holds the runs.")]
ReadonlyFlag = Annotated[bool, typer.Option("--readonly", help="Disable the keys that start, stop or change anything.")]
NoMouseFlag = Annotated[bool, typer.Option("--no-mouse", help="Do not capture the mouse, so that text can be copied.")]
AsciiFlag = Annotated[bool, typer.Option("--ascii", help="Draw with ASCII characters only.")]
LightFlag = Annotated[bool, typer.Option("--light", help="Use colours for a light background.")]


def display_options(
    readonly: bool = False, no_mouse: bool = False, ascii_: bool = False, light: bool = False
) -> DisplayOptions:
    """Combines the display flags with what is detected about the terminal."""
    return DisplayOptions(
        readonly, not no_mouse, ascii_ or terminal.needs_ascii(sys.stderr), light or terminal.seems_light()
    )


Temperature = Annotated[float, typer.Option(min=0, help="The sampling temperature. 0 is greedy decoding.")]
TopK = Annotated[int, typer.Option(min=0, help="Sample from the N most likely tokens. 0 means all.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="The probability mass for nucleus sampling.")]
MinP = Annotated[float, typer.Option(min=0, max=1, help="Drop tokens below this fraction of the top probability.")]
RepetitionPenalty = Annotated[
    float, typer.Option(min=0.01, max=100, help="Above 1, tokens that already occurred become less likely.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The random seed for sampling.")]


def check_sampling(temperature: float, top_k: int, top_p: float, min_p: float, penalty: float, seed: int) -> None:
    """Refuses values that are not finite, and warns about options that greedy decoding ignores."""
    if not math.isfinite(temperature + top_p + min_p + penalty):
        raise InputError("--temperature, --top-p, --min-p and --repetition-penalty should be finite numbers.")
    if temperature == 0 and (top_k or top_p < 1 or min_p or seed):
        notice("--top-k, --top-p, --min-p and --seed have no effect at --temperature 0.")


Images = Annotated[
    list[str] | None, typer.Option("--image", metavar="FILE", help="An image for the prompt. Repeatable.")
]
Videos = Annotated[
    list[str] | None, typer.Option("--video", metavar="FILE", help="A video for the prompt. Repeatable.")
]
AudioFiles = Annotated[
    list[str] | None, typer.Option("--audio", metavar="FILE", help="An audio file for the prompt. Repeatable.")
]


def read_attachments(**files: Sequence[str] | None) -> list["Attachment"]:
    """Reads the attached files. Each keyword is a kind of media: image, video or audio."""
    if not any(files.values()):
        return []

    from maxdeck.engine.data.chat.attachments import attachment

    try:
        return [attachment(kind, name, Path.cwd()) for kind, names in files.items() for name in names or ()]
    except ValueError as error:
        raise InputError(f"{str(error).capitalize()[0]}{str(error)[1:]}.") from error


def with_multimodal_for(attachments: Sequence["Attachment"], keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys with use_multimodal=true as a default, if there are attachments."""
    return {"use_multimodal": True, **keys} if attachments else {**keys}


InputFile = Annotated[
    str | None, typer.Option("--input", metavar="FILE.jsonl", help='Rows of {"text": ...} or {"input_ids": [...]}.')
]
TEXT_HINT = "Text goes after --prompt or --text."


def input_rows(flag: str, text: str | None, input_file: str | None) -> list[tuple[str, Any]]:
    """Returns each input row's location, for errors, with its text or token ids."""
    if (text is None) == (input_file is None):
        raise InputError(f"Give either {flag} TEXT or --input FILE.jsonl.")
    if input_file is None:
        return [(flag, text)]
    return [(where, row_content(where, row)) for where, row in json_rows(input_file)]


def json_rows(input_file: str) -> list[tuple[str, dict[str, Any]]]:
    """Returns each row of the JSONL file that --input names, after its location."""
    from maxdeck.engine.data.readers.formats import contents
    from maxdeck.engine.data.readers.spool import Spool
    from maxdeck.engine.data.readers.text_files import JsonLinesFile
    from maxdeck.engine.storage.files import local_path

    path = local_path(input_file)
    if input_file in ("-", "/dev/stdin"):
        span = Spool().hold(Path("stdin"), [sys.stdin.buffer.read()])
    elif path.is_file():
        span = Spool().open_text(path)
    else:
        raise InputError(f"--input {input_file} is not a file. Use - to read standard input.")
    if not (rows := [*contents(JsonLinesFile(span, None, Spool()))]):
        raise InputError(f"{input_file} has no rows.")
    return rows


def row_content(where: str, row: Mapping[str, Any]) -> Any:
    """Returns a row's text, or its token ids without padding."""
    field = next((name for name in ("input_ids", "text", "prompt") if name in row), None)
    if field is None:
        raise InputError(f"{where} has neither text nor input_ids, only: {short_list(row)}.")
    content = row[field]
    mask = row.get("attention_mask")
    if not isinstance(content, list) or not isinstance(mask, list):
        return content
    if len(mask) != len(content):
        raise InputError(f"{where} has {len(content)} ids and an attention_mask of {len(mask)}. Fix the row.")
    return [token for token, is_real in zip(content, mask, strict=True) if is_real]
