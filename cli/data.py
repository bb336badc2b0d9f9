"""Defines `maxdeck data preview`, `stats` and `prepare`."""

import os
import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.output import print_json, print_table, say, write_line
from maxdeck.cli.progress import counted
from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.text import printable

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config

app = typer.Typer(help="Preview batches, count tokens, or tokenize data ahead of time.")
_SHOWN_CHARACTERS = 240


def _job(arguments: list[str] | None) -> "Config":
    """Loads the job's config. With a tokenizer but no model, it avoids the quickstart's small vocabulary."""
    from maxdeck.engine.config.load import template_for
    from maxdeck.engine.config.sources import split_arguments
    from maxdeck.engine.jobs.preflight import load_training_config

    arguments = arguments or []
    name, keys = split_arguments(arguments)
    if name or not template_for(keys) or keys.get("tokenizer_path", "bytes") == "bytes" or "vocab_size" in keys:
        return load_training_config(arguments, needs_devices=False).require_language_model("This command")
    return load_training_config(["base.yml", *arguments], needs_devices=False).reset(["vocab_size"])


def _use_cpu_only() -> None:
    from maxdeck.engine.config.schema import HardwareConfig
    from maxdeck.engine.parallel.devices import open_devices

    open_devices(HardwareConfig(hardware="cpu"))


@app.command()
def preview(
    arguments: JobArguments = None,
    step: Annotated[int, typer.Option(min=0, help="Show this step's batch.")] = 0,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows to show. Default: 4, or all with --json.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long documents.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a batch as the model will see it.

    It uses no accelerator.

    Examples:
      maxdeck data preview dataset_path=some.txt
      # The batch that a run trained on at step 1
      maxdeck data preview mine --step 1
    """
    config = _job(arguments)
    with counted("reading") as show:
        _use_cpu_only()
        from maxdeck.engine.jobs.preview import preview

        batch = preview(config, step, show)
    if as_json:
        for row in batch[:rows]:
            print_json(row)
        return
    length = len(batch[0]["tokens"])
    real = sum(document["targets"] for row in batch for document in row["documents"])
    say(f"Step {step}: {len(batch)} rows of {length}, {real:,} targets, {1 - real / len(batch) / length:.1%} padding")
    for number, row in enumerate(batch[: rows or 4]):
        say(f"\nrow {number}: {len(row['documents'])} document(s), {row['segments'].count(0)} padding")
        for segment, document in enumerate(row["documents"], 1):
            ids = [token for token, owner in zip(row["tokens"], row["segments"], strict=True) if owner == segment]
            origin = f" ({document['origin']})" if document["origin"] else ""
            if "parts" in document:
                _print_parts(f"  {segment}{origin}: {document['targets']} targets", document["parts"], full)
            else:
                text = str(ids) if document["text"] is None else repr(document["text"])
                say(f"  {segment}{origin}: {document['targets']} targets  {_shortened(text, full)}")


def _print_parts(heading: str, parts: list[dict[str, Any]], full: bool) -> None:
    say(f"{heading}, {sum(part['tokens'] for part in parts if part['learned'])} of them learned (+)")
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for part in parts:
        line = printable(f"    {'+' if part['learned'] else ' '} {_shortened(repr(part['text']), full)}")
        write_line(typer.style(line, fg="green") if has_colour and part["learned"] else line)


def _shortened(text: str, full: bool) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if full or len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


@app.command()
def stats(
    arguments: JobArguments = None,
    reads_all: Annotated[bool, typer.Option("--all", help="Read all of a large data set, not a sample.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Count documents, tokens, padding and steps per epoch.

    Examples:
      maxdeck data stats dataset_path=some.txt tokenizer_path=openai-community/gpt2
    """
    config = _job(arguments)
    if config.data.dataset_type == "synthetic":
        raise InputError("Synthetic data is one batch, repeated. Set dataset_path to count files.")
    with counted("reading") as show:
        _use_cpu_only()
        from maxdeck.engine.data.dataset import open_dataset
        from maxdeck.engine.data.stats import data_stats
        from maxdeck.engine.jobs.preview import resolve_for_data

        config, tokenizer = resolve_for_data(config)
        tolerant = config.updated(max_bad_rows=2**31 - 1, steps=config.run.steps or 1)  # Bad rows are listed.
        found = data_stats(open_dataset(tolerant, tokenizer), show, reads_all=reads_all)
    if as_json:
        return print_json(found)
    say(f"Batches of {found['global_batch_size']} rows of {found['max_target_length']} tokens")
    for each in found["data_sets"]:
        about = "" if each["is_exact"] else "about "
        weight = f", {each['weight']:.1%} of the rows" if each["weight"] < 1 else ""
        sampled = "" if each["is_exact"] else " (from a sample; --all reads everything)"
        say(f"\n{each['path']}{weight}{sampled}")
        counts = {name: each[name] for name in ("documents", "tokens", "rows", "steps_per_epoch", "bad_rows")}
        lines = {name: None if number is None else f"{about}{number:,}" for name, number in counts.items()}
        lines["lengths"] = ", ".join(f"{name} {length:,}" for name, length in each["lengths"].items())
        lines |= {name: f"{each[name]:.1%}" for name in ("longer_than_a_row", "padding")}
        print_table(None, ((name.replace("_", " "), text) for name, text in lines.items()))
        for problem in each["first_bad_rows"]:
            say(f"  {problem}")
    return None


@app.command()
def prepare(
    output: Annotated[str, typer.Option("--output", "-o", help="A local folder for the tokens.")],
    arguments: JobArguments = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Worker processes. Default: one per core.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Tokenize a data set ahead of training, in parallel.

    If it is interrupted, run it again to resume.

    Examples:
      maxdeck data prepare dataset_path='corpus/*.jsonl.zst' tokenizer_path=openai-community/gpt2 -o tokens
    """
    if "://" in output:
        raise InputError("--output is a local folder. Copy it to the bucket afterwards.")
    config = _job(arguments)
    folder = local_path(output)
    with counted("reading") as show:
        _use_cpu_only()
        from maxdeck.engine.data.loader.processes import usable_cores
        from maxdeck.engine.data.prepare import prepare
        from maxdeck.engine.jobs.preview import resolve_for_data

        found = prepare(*resolve_for_data(config), folder, workers or usable_cores(), show)
    if as_json:
        return print_json(found)
    skipped = f" {found['bad_rows']:,} bad rows were left out." if found["bad_rows"] else ""
    say(f"{folder} has {found['tokens']:,} tokens in {found['documents']:,} documents.{skipped}")
    return say(f"Train on it with dataset_path={shlex.quote(str(folder))}")
