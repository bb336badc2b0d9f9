"""maxdeck data preview"""

import os
import sys
from typing import Annotated, Any

import typer

from maxdeck.cli.output import JobArguments, JsonFlag, print_json, say, working, write_line
from maxdeck.engine.text import printable

app = typer.Typer(help="Look at the data.")
_SHOWN_CHARACTERS = 240


@app.command()
def preview(
    arguments: JobArguments = None,
    step: Annotated[int, typer.Option(min=0, help="Whose batch to show.")] = 0,
    rows: Annotated[int | None, typer.Option(min=1, help="How many rows. Default: 4, or all with --json.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long documents.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a batch as the model will see it. The chips are left alone."""
    from maxdeck.engine.tools.preflight import load_training_config

    config = load_training_config(arguments or [], needs_devices=False)
    with working("reading"):
        from maxdeck.engine.config.schema import HardwareConfig
        from maxdeck.engine.parallel.devices import open_devices

        open_devices(HardwareConfig(hardware="cpu"))
        from maxdeck.engine.tools.preview import preview

        batch = preview(config, step)
    if as_json:
        for row in batch[:rows]:
            print_json(row)
        return
    length, real = len(batch[0]["tokens"]), sum(document["targets"] for row in batch for document in row["documents"])
    say(f"Step {step}: {len(batch)} rows of {length}, {real:,} targets, {1 - real / len(batch) / length:.1%} padding")
    for number, row in enumerate(batch[: rows or 4]):
        say(f"\nrow {number}: {len(row['documents'])} document(s), {row['segments'].count(0)} padding")
        for segment, document in enumerate(row["documents"], 1):
            ids = [token for token, owner in zip(row["tokens"], row["segments"], strict=True) if owner == segment]
            if "parts" in document:
                _print_parts(f"  {segment}: {document['targets']} targets", document["parts"], full)
            else:
                text = str(ids) if document["text"] is None else repr(document["text"])
                say(f"  {segment}: {document['targets']} targets  {_shortened(text, full)}")


def _print_parts(heading: str, parts: list[dict[str, Any]], full: bool) -> None:
    say(f"{heading}, {sum(part['tokens'] for part in parts if part['learned'])} of them learned (+)")
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for part in parts:
        line = printable(f"    {'+' if part['learned'] else ' '} {_shortened(repr(part['text']), full)}")
        write_line(typer.style(line, fg="green") if has_colour and part["learned"] else line)


def _shortened(text: str, full: bool) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if full or len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
