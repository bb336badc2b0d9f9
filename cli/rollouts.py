"""Defines `maxdeck runs rollouts`."""

import heapq
import itertools
import shutil
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from maxdeck.cli.options import JsonFlag, OutputDirectory, parse_overrides
from maxdeck.cli.output import print_json, print_rich, say, tell
from maxdeck.cli.runs import RunArgument
from maxdeck.engine.errors import InputError

if TYPE_CHECKING:
    from maxdeck.engine.runs.folder import RunFolder
    from maxdeck.engine.runs.rollouts import StoredGroup

_Pair = tuple["StoredGroup", "StoredGroup | None"]  # A group, and its stored form if it has been scored again.
_SHOWN_GROUPS = 4


def rollouts(
    run: RunArgument,
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Keys for --rescore, such as reward_weights.")
    ] = None,
    step: Annotated[int | None, typer.Option(min=0, metavar="N", help="Only the batch of this step.")] = None,
    search: Annotated[str, typer.Option(metavar="TEXT", help="Only the groups that have this text.")] = "",
    sort: Annotated[
        Literal["step", "best", "worst", "spread", "length"],
        typer.Option(help="Which come first: the newest, or those with the most extreme rewards or length."),
    ] = "step",
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: 4 groups, or all with --json.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Do not shorten long texts.")] = False,
    rescore: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run this file's rewards, and show the rankings that change.")
    ] = None,
    directory: OutputDirectory = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Show the completions that an RL run sampled, with their rewards.

    Each prompt's completions stand side by side, the best first. The run may be live.

    Examples:
      maxdeck runs rollouts solver --sort spread
    """
    from maxdeck.engine.runs.folder import find_run
    from maxdeck.engine.runs.rollouts import ORDERS, read_batch
    from maxdeck.tui.render.rollouts import group_page

    if keys and not rescore:
        raise InputError(f"{keys[0]} is for --rescore FILE. Add that, or remove the key.")
    folder = find_run(run, directory)
    batches = (read_batch(folder, each) for each in _steps(folder, step))
    pairs: Iterable[_Pair] = ((group, None) for batch in batches for group in batch)
    if rescore:
        pairs = _changed(folder, batches, rescore, keys)
    pairs = (pair for pair in pairs if pair[0].mentions(search))
    limit = limit or (None if as_json else _SHOWN_GROUPS)
    if sort != "step" or rescore:  # These read every batch, and hold only the groups to show.
        pairs = heapq.nsmallest(limit or 2**62, pairs, key=lambda pair: ORDERS[sort](pair[0]))
    shown = 0
    for group, before in itertools.islice(pairs, limit):
        shown += 1
        if as_json:
            print_json(group.model_dump() | ({"before": [x.reward for x in before.completions]} if before else {}))
            continue
        width = shutil.get_terminal_size().columns
        print_rich(group_page(group, width, before=before, query=search, most=None if whole else 600))
        say()
    if search and not shown:
        tell("note:", f"No group has {search!r}.", "yellow")


def _steps(run: "RunFolder", step: int | None) -> list[int]:
    """Returns the steps of the batches to read, newest first."""
    from maxdeck.engine.runs.rollouts import stored_sizes
    from maxdeck.engine.storage.buckets import failures_as_bad_input

    with failures_as_bad_input(run.rollouts):
        steps = [*stored_sizes(run)]
    if not steps:
        raise InputError(f"{run.path} has no rollouts. A run of `maxdeck rl` stores them, unless rollout_budget_mb=0.")
    if step is not None and step not in steps:
        nearest = min(steps, key=lambda each: abs(each - step))
        raise InputError(f"No batch of step {step} is stored. The nearest is --step {nearest}.")
    return steps[::-1] if step is None else [step]


def _changed(
    run: "RunFolder", batches: Iterable[list["StoredGroup"]], file: str, keys: list[str] | None
) -> Iterator[_Pair]:
    from maxdeck.engine.config.load import merge_settings
    from maxdeck.engine.config.sources import read_config
    from maxdeck.engine.rl.rescoring import has_other_ranking, rescored

    config = merge_settings(read_config(run.config), parse_overrides(keys) | {"reward_functions_path": file})
    total = changed = 0
    for before, after in rescored(config, batches):
        total += 1
        if has_other_ranking(before, after):
            changed += 1
            yield after, before
    tell("note:", f"With {file}, the ranking changes in {changed:,} of {total:,} groups.", "yellow")
