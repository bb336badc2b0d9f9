"""Defines `maxdeck inspect`."""

import gc
import sys
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli import monitor
from maxdeck.cli.options import (
    AsciiFlag,
    JsonFlag,
    LightFlag,
    Model,
    NoMouseFlag,
    Overrides,
    display_options,
    parse_overrides,
)
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import metered, working
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.model_config import found_model
from maxdeck.engine.notices import notice
from maxdeck.engine.text import one_line, size
from maxdeck.tui import terminal

if TYPE_CHECKING:
    from maxdeck.engine.checkpoints.listing import Listing, TensorEntry
    from maxdeck.engine.checkpoints.statistics import Difference, Statistics
    from maxdeck.engine.formats.models import StoredModel


def inspect(
    model: Model,
    overrides: Overrides = None,
    flat: Annotated[bool, typer.Option("--flat", help="Print one line per tensor, with its stored key.")] = False,
    wanted: Annotated[
        str, typer.Option("--filter", metavar="TEXT", help="Only keys that contain this. * and ? are wildcards.")
    ] = "",
    stats: Annotated[bool, typer.Option("--stats", help="Read the values: mean, extremes, NaNs, histogram.")] = False,
    other: Annotated[
        str | None, typer.Option("--diff", metavar="OTHER", help="Compare with another MODEL, of any format.")
    ] = None,
    tui: Annotated[bool, typer.Option("--tui", help="Browse the tensors full screen.")] = False,
    as_json: JsonFlag = False,
    no_mouse: NoMouseFlag = False,
    ascii_: AsciiFlag = False,
    light: LightFlag = False,
) -> None:
    """List a checkpoint's tensors, or compare two checkpoints.

    It reads only metadata (keys, shapes, dtypes and totals), unless --stats or --diff needs the values. With --diff,
    key=value gives the architecture of a MaxText checkpoint, such as model_name=llama3.1-8b.

    Examples:
      maxdeck inspect openai-community/gpt2
      # Look for NaNs in the attention weights
      maxdeck inspect mine --filter attention --stats
      # See which tensors fine-tuning has changed
      maxdeck inspect mine --diff openai-community/gpt2
    """
    if tui and (as_json or flat or stats or not terminal.is_interactive()):
        raise InputError("--tui needs a terminal (over SSH: ssh -t), and cannot go with --json, --flat or --stats.")
    if other is not None and (flat or stats):
        raise InputError("--diff cannot go with --flat or --stats. Run them separately.")
    keys = parse_overrides(overrides) if overrides else {}
    if other is None and keys.keys() - {"base_output_directory", "hf_access_token"}:
        notice("Without --diff, key=value has no effect: a listing needs no config.")
    if not tui and (no_mouse or light):
        notice("--no-mouse and --light have no effect without --tui.")
    stored = found_model(model, keys)
    compared = None if other is None else _compare(stored, found_model(other, keys), keys, "" if tui else wanted)
    if compared and not tui:
        _print_differences(*compared, as_json)
        return
    gc.disable()  # For a large model, garbage collection would take a third of the time.
    try:
        from maxdeck.engine.checkpoints.listing import list_model
        from maxdeck.tui.render.tensors import matches

        listing = list_model(stored)
    finally:
        gc.freeze()
        gc.enable()
    if tui:
        terminal.tune_for_slow_links()
        from maxdeck.tui.screens.checkpoint_browser import Browser

        options = display_options(False, no_mouse, ascii_, light)
        monitor.run_app(lambda: Browser(listing, wanted, compared[0] if compared else None), options)
        return
    entries = [entry for entry in listing.entries if matches(entry.key, wanted)] if wanted else listing.entries
    if not entries:
        raise InputError(f"No key of {model} contains {wanted!r}." if wanted else f"{model} holds no tensors.")
    measured = _measure(listing, entries) if stats else {}
    if as_json:
        _print_json(listing, entries, measured)
    elif flat:
        _print_flat(listing, entries, measured)
    else:
        _print_tree(listing, entries, measured, ascii_ or terminal.needs_ascii(sys.stdout))


def _in_order(entries: list["TensorEntry"]) -> list["TensorEntry"]:
    from maxdeck.engine.checkpoints.reader import natural_sort_key

    return sorted(entries, key=lambda entry: natural_sort_key(entry.key))


def _measure(listing: "Listing", entries: list["TensorEntry"]) -> dict[str, "Statistics"]:
    from maxdeck.engine.checkpoints.statistics import statistics

    measured = {}
    with metered("reading", sum(entry.bytes for entry in entries)) as advance:
        for entry in _in_order(entries):
            measured[entry.key] = statistics(partial(listing.values, entry.key))
            advance(entry.bytes)
    return measured


def _print_json(listing: "Listing", entries: list["TensorEntry"], measured: dict[str, "Statistics"]) -> None:
    from maxdeck.tui.render.tensors import totals

    rows = [entry._asdict() | ({"stats": asdict(measured[entry.key])} if measured else {}) for entry in entries]
    details = {name.replace(" ", "_"): value for name, value in listing.details.items() if value is not None}
    facts = {"format": listing.format, "family": listing.family, "step": listing.step, **details}
    sums = {"total_parameters": listing.parameters, "total_bytes": sum(entry.bytes for entry in listing.entries)}
    print_json({**facts, **sums, "parts": totals(listing.entries), "tensors": rows})


def _print_flat(listing: "Listing", entries: list["TensorEntry"], measured: dict[str, "Statistics"]) -> None:
    from maxdeck.tui.render.tensors import statistics_cells

    lines = [f"Total Parameters: {listing.parameters} (~{listing.parameters / 1e9:.2f} B)"]
    for entry in _in_order(entries):
        cells = {"key": one_line(entry.key), "shape": entry.shape} | (
            statistics_cells(measured[entry.key]) if measured else {}
        )
        lines.append(" | ".join(f"{name}: {cell}" for name, cell in cells.items()))
    say("\n".join(lines))


def _print_tree(
    listing: "Listing", entries: list["TensorEntry"], measured: dict[str, "Statistics"], is_ascii: bool
) -> None:
    from maxdeck.tui.render import tensors

    print_table((listing.name,), ())
    print_table(None, tensors.facts(listing).items())
    say()
    if measured:
        draw = terminal.as_ascii if is_ascii else str
        rows = [
            (key, *tensors.statistics_cells(s).values(), draw(f"|{tensors.bars(s.histogram)[0]}|"))
            for key, s in measured.items()
        ]
        print_table(("tensor", "mean", "std", "min", "max", "nan", "inf", "histogram"), rows, keeps_spaces=True)
        broken = sum(bool(found.nan or found.inf) for found in measured.values())
        verb = "holds" if broken < 2 else "hold"
        say(f"\n{broken or 'None'} of these {len(measured)} tensors {verb} a NaN or an infinity.")
        return
    sharding = "saved sharding" if any(entry.sharding for entry in entries) else ""
    header = ("tensor", "shape", "dtype", "", "bytes", sharding)
    print_table(
        header, tensors.tree_rows(tensors.folded(entries), is_full=entries is not listing.entries), keeps_spaces=True
    )
    say()
    totals = tensors.totals(entries).items()
    print_table(("part", "parameters", "bytes"), [(p, s["parameters"] or None, size(s["bytes"])) for p, s in totals])


def _compare(
    one: "StoredModel", other: "StoredModel", keys: dict[str, Any], wanted: str
) -> tuple[list["Difference"], dict[str, tuple[Any, Any]]]:
    from maxdeck.engine.checkpoints.statistics import differences
    from maxdeck.engine.convert.compare import comparable
    from maxdeck.tui.render.tensors import matches

    with working("opening"):
        first, second, settings = comparable(one, other, keys)
    names = [name for name in {**first.list(), **second.list()} if matches(name, wanted)]
    if not names:
        raise InputError(
            f"No tensor's name contains {wanted!r}. A diff uses names such as {next(iter(first.list()), '')}."
        )
    with metered("comparing", sum(first.list()[name].bytes for name in names if name in first.list())) as advance:
        return differences(first, second, names, advance), settings


def _print_differences(found: list["Difference"], settings: dict[str, tuple[Any, Any]], as_json: bool) -> None:
    from maxdeck.tui.render.tensors import difference_cells

    differing = [each for each in found if not each.is_same]
    if as_json:
        tensors = [asdict(each) | {"same": each.is_same} for each in found]
        print_json({"same": not differing and not settings, "settings": settings, "tensors": tensors})
        return
    if differing:
        print_table(("tensor", "max abs", "relative", ""), map(difference_cells, differing))
    for name, (first, second) in settings.items():
        say(one_line(f"{name} is {first} in the first and {second} in the second."))
    retyped = sum(each.is_same and each.dtype != each.other_dtype for each in found)
    note = f" {retyped} hold the same values in another dtype." if retyped else ""
    if differing:
        say(f"{len(differing)} of {len(found)} tensors differ.{note}")
    else:
        say(f"All {len(found)} tensors are equal.{note}")
