"""Defines the list of sweeps, which opens from the Runs view, and the list of one sweep's members."""

import math
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Group
from rich.text import Text

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.tasks import command_text
from maxdeck.engine.runs.index import RunEntry, RunIndex
from maxdeck.engine.storage.buckets import any_path
from maxdeck.engine.sweep.record import SWEEPS, Member, Sweep, list_sweeps, read_sweep
from maxdeck.engine.sweep.stopping import request_stop
from maxdeck.engine.text import one_line
from maxdeck.tui.actions import run_actions
from maxdeck.tui.actions.commands import ask_and_run, confirm
from maxdeck.tui.actions.questions import Answers, Question
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import ago, format_metric
from maxdeck.tui.render.sweeps import scores_by_setting
from maxdeck.tui.render.table import FactGrid
from maxdeck.tui.run_catalog import BUCKET_SECONDS, ListedRun, short_name
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp

MOST_COMPARED = 8
_STYLES = {"running": "green", "done": "blue", "pruned": "dim", "diverged": "red", "failed": "red"}
_JOBS = {
    "train": "Pretrain or fine-tune on text",
    "sft": "Fine-tune on conversations",
    "dpo": "Train on preference pairs",
    "kto": "Train on labelled answers",
    "reward": "Train a reward model",
    "distill": "Distill a teacher",
    "rl": "Reinforcement learning",
}


class ListedSweep(NamedTuple):
    """Holds a sweep, with the index of the folder that has its runs."""

    index_of_folder: RunIndex
    sweep: Sweep

    @property
    def best(self) -> Member | None:
        """Returns the leading member, if any has a score."""
        return next((member for member in self.sweep.ranked() if self.sweep.score(member) is not None), None)

    @property
    def folder(self) -> Path:
        """Returns the folder of the sweep's record. For a bucket, that may wait for its client."""
        return any_path(self.index_of_folder.location) / SWEEPS / self.sweep.name

    def run(self, member: Member) -> ListedRun:
        """Returns a member's run."""
        return ListedRun(self.index_of_folder, RunEntry(member.name))


class SweepsView(View[ListedSweep]):
    """Lists the sweeps in every folder whose runs the deck lists."""

    TITLE = "Runs"
    SUMMARY = "Sweeps, each with its runs ranked"
    IF_EMPTY = "There are no sweeps yet."

    def __init__(self, app: "DeckApp") -> None:
        super().__init__(app)
        self._rows: list[ListedSweep] = []
        self._by_folder: dict[str, list[ListedSweep]] = {}
        self._read_at: dict[str, float] = {}

    @property
    def title(self) -> str:
        """Returns the title of the table."""
        return "Sweeps"

    @property
    def status(self) -> str:
        """Says that the list is being read for the first time."""
        return "" if self._by_folder else "reading"

    def rows(self) -> Sequence[ListedSweep]:
        """Returns the sweeps, the latest first."""
        return self._rows

    def key(self, row: ListedSweep) -> object:
        """Returns the sweep's folder and name."""
        return row.index_of_folder.location, row.sweep.name

    def columns(self) -> Sequence[Column[ListedSweep]]:
        """Returns the columns."""
        return [
            Column("name", lambda row: row.sweep.name, least_width=12),
            Column("state", lambda row: row.sweep.state, lambda row: _state_cell(row.sweep.state)),
            Column("runs", lambda row: len(row.sweep.members), priority=2, is_number=True),
            Column("score", lambda row: row.best and row.sweep.score(row.best), is_number=True),
            Column("best", lambda row: row.best and _settings_text(row.best), priority=1, least_width=16),
            Column("updated", lambda row: row.sweep.updated, lambda row: ago(row.sweep.updated), 3, is_number=True),
            Column("folder", lambda row: short_name(row.index_of_folder.location), priority=4, least_width=12),
        ]

    async def follow(self, selected: ListedSweep | None) -> None:
        """Reads each folder's sweeps. That is done in a worker for each, so that a slow bucket delays no other."""
        await self.app.catalog.follow()
        for location, index in self.app.catalog.indexes.items():
            waited = time.monotonic() - self._read_at.get(location, -math.inf)
            if waited > (BUCKET_SECONDS if index.is_remote else 0):
                self._read_at[location] = math.inf
                self.app.run_worker(self._read(index))

    async def _read(self, index: RunIndex) -> None:
        found = []
        with suppress(InputError):  # The Runs view says why a bucket cannot be opened.
            found = await in_background(lambda: list_sweeps(any_path(index.location)))
        self._read_at[index.location] = time.monotonic()
        listed = [ListedSweep(index, sweep) for sweep in found]
        if listed != self._by_folder.get(index.location):
            self._by_folder[index.location] = listed
            rows = (row for rows in self._by_folder.values() for row in rows)
            self._rows = sorted(rows, key=lambda row: -row.sweep.updated)
            self.app.redraw_deck()

    def panels(self, row: ListedSweep | None) -> Sequence[Panel]:
        """Returns the sweep's command and its plots."""
        if row is None:
            return [text_panel("", "A sweep trains one run for each setting, and ranks them by a held-out metric.")]
        command = Text(command_text(["sweep", *row.sweep.arguments]), "cyan")
        return [text_panel(row.sweep.name, command), _plots(row.sweep, None)]

    def actions(self, row: ListedSweep | None, marked: Sequence[ListedSweep]) -> Sequence[Action]:
        """Returns the actions on the selected sweep, and the start of a new one."""
        new = Action("n", "new", "Start a sweep", partial(_start_sweep, self.app), writes=True)
        if row is None:
            return [new]
        members = partial(self.app.drill_down, MembersView(self.app, row))
        return [Action("enter", "open", "List the sweep's runs", members), *_sweep_actions(self.app, row), new]


class MembersView(View[Member]):
    """Lists one sweep's runs with their settings and scores, the best first."""

    TITLE = "Runs"
    SUMMARY = "The runs of one sweep"
    IF_EMPTY = "The sweep has no runs."
    CAN_MARK = True

    def __init__(self, app: "DeckApp", listed: ListedSweep) -> None:
        super().__init__(app)
        self._listed = listed
        self._rows = listed.sweep.ranked()

    @property
    def title(self) -> str:
        """Returns the sweep's name and state."""
        return f"Sweep {self._listed.sweep.name}, {self._listed.sweep.state}"

    def rows(self) -> Sequence[Member]:
        """Returns the members in the order of their rank."""
        return self._rows

    def key(self, row: Member) -> object:
        """Returns the name of the member's run."""
        return row.name

    def columns(self) -> Sequence[Column[Member]]:
        """Returns the rank, the score, the state, and a column for each swept key."""
        sweep = self._listed.sweep
        ranks = {member.name: rank for rank, member in enumerate(self._rows, 1)}
        return [
            Column("rank", lambda row: ranks[row.name], is_number=True),
            *(Column(key, partial(_setting, key), priority=1, least_width=10) for key in sweep.keys),
            Column("score", sweep.score, lambda row: format_metric(sweep.metric, sweep.score(row)), is_number=True),
            Column("step", lambda row: row.scored_step, is_number=True),
            Column("state", lambda row: row.state, lambda row: _state_cell(row.state)),
            Column("name", lambda row: row.name, priority=2, least_width=12),
        ]

    async def follow(self, selected: Member | None) -> None:
        """Reads the sweep's record again."""
        index, sweep = self._listed
        with suppress(OSError, InputError):
            found = await in_background(lambda: read_sweep(self._listed.folder))
            if found and found != sweep:
                self._listed = ListedSweep(index, found)
                self._rows = found.ranked()

    def panels(self, row: Member | None) -> Sequence[Panel]:
        """Returns the member's scores, and the plots with its points highlighted."""
        sweep = self._listed.sweep
        if row is None:
            return [_plots(sweep, None)]
        scores = {
            f"step {evaluation.step}": format_metric(sweep.metric, sweep.score(row, share))
            for share, evaluation in sorted(row.evaluations.items())
        }
        facts = FactGrid({one_line(key): one_line(value) for key, value in row.settings.items()} | scores)
        reason = Text(one_line(row.reason), "red" if row.has_failed else "dim")
        return [text_panel(row.name, Group(facts, reason)), _plots(sweep, row)]

    def actions(self, row: Member | None, marked: Sequence[Member]) -> Sequence[Action]:
        """Returns the opening of the marked runs or the selected one, and the actions on the whole sweep."""
        chosen = [member for member in marked or ([row] if row else []) if member.state != "waiting"]
        opening = partial(run_actions.open_runs, self.app, [*map(self._listed.run, chosen)])
        label = f"compare {len(chosen)}" if len(chosen) > 1 else "open"
        actions = [Action("enter", label, "Open the run, or compare the marked runs", opening)] if chosen else []
        return [*actions, *_sweep_actions(self.app, self._listed)]


def _setting(key: str, member: Member) -> str | None:
    return member.settings.get(key)


def _settings_text(member: Member) -> str:
    return " ".join(f"{key}={value}" for key, value in member.settings.items())


def _state_cell(state: str) -> Text:
    return Text(state, _STYLES.get(state, "yellow"))


def _plots(sweep: Sweep, selected: Member | None) -> Panel:
    title = f"eval/{sweep.metric}, {'higher' if sweep.maximizes else 'lower'} is better"
    return Panel(title, partial(scores_by_setting, sweep, selected))


def _sweep_actions(app: "DeckApp", listed: ListedSweep) -> list[Action]:
    sweep = listed.sweep
    actions = []
    best = [listed.run(member) for member in sweep.ranked() if member.state != "waiting"][:MOST_COMPARED]
    if len(best) > 1:
        comparing = partial(run_actions.open_runs, app, best)
        actions.append(Action("c", "compare", f"Compare the curves of the best {len(best)} runs", comparing))
    if sweep.state == "running":
        stop = partial(confirm, app, f"Save and stop the sweep {sweep.name}?", partial(_stop, app, listed))
        actions.append(Action("X", "stop", "Save the run that is training, and stop the sweep", stop, writes=True))
    elif sweep.state == "stopped" and "/dev/stdin" not in sweep.arguments:  # A launcher passes CONFIG that way.
        arguments = ["sweep", *sweep.arguments]
        directory = Path(sweep.working_directory)
        start = partial(app.start_task, arguments, f"Sweep {sweep.name}", working_directory=directory)
        question = (
            f"Resume {sweep.name} on this host?\n\n$ cd {shlex.quote(str(directory))} && {command_text(arguments)}"
        )
        actions.append(Action("R", "resume", "Resume the sweep", partial(confirm, app, question, start), writes=True))
    return actions


async def _stop(app: "DeckApp", listed: ListedSweep) -> None:
    try:
        await in_background(lambda: request_stop(listed.folder))
    except (InputError, OSError) as error:
        app.show_error(error)
    else:
        app.notify("The sweep will stop once its run has saved.")


async def _start_sweep(app: "DeckApp") -> None:
    job = Question("arguments", "A config, template or run, and then any key=value.", "quickstart")
    over = Question("over", "KEY=A,B,C or KEY=log:LOW:HIGH, with spaces between keys.", "learning_rate=1e-3,2e-3,4e-3")
    questions = [
        Question("job", "The command that each run repeats.", "train", choices=_JOBS),
        job,
        over,
        Question("draws", "The number of random draws. Empty: the whole grid."),
        Question("metric", "The evaluation metric to rank by. Empty: the loss, or the reward in RL."),
        Question("name", "The sweep's name, with which its runs' names begin. Empty: derived."),
    ]

    def arguments(answers: Answers) -> list[str]:
        if not over.words(answers):
            raise InputError("Give a key and its values to sweep over.")
        words = ["sweep", answers["job"], *job.words(answers)]
        if name := answers["name"].strip():
            words.append(f"run_name={name}")
        if app.directory != Path("runs"):
            words.append(f"base_output_directory={app.directory}")
        words += [f"--over={option}" for option in over.words(answers)]
        return words + [f"--{name}={value}" for name in ("draws", "metric") if (value := answers[name].strip())]

    await ask_and_run(app, "Sweep", questions, arguments)
