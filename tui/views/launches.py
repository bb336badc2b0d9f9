"""Defines the list of launched jobs, which opens from the Hardware view."""

import json
import math
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from rich.text import Text

from maxdeck.engine.program import PROGRAM
from maxdeck.engine.text import one_line
from maxdeck.tui.actions.commands import confirm_and_run
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import ago
from maxdeck.tui.render.table import FactGrid
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp

REFRESH_SECONDS = 30  # Each refresh asks every job's scheduler, or connects to all of its hosts.
_STYLES = {"running": "green", "waiting": "yellow", "failed": "red", "unknown": "red"}


class ListedLaunch(NamedTuple):
    """Holds one line of `maxdeck launch list --json`."""

    name: str
    launcher: str
    hardware: str
    folder: str
    time: float
    state: str
    detail: str


_COLUMNS: list[Column[ListedLaunch]] = [
    Column("job", lambda row: row.name),
    Column("state", lambda row: row.state, lambda row: Text(row.state, _STYLES.get(row.state, "dim"))),
    Column("hardware", lambda row: row.hardware),
    Column("launcher", lambda row: row.launcher, priority=1),
    Column("launched", lambda row: row.time, lambda row: ago(row.time), priority=2, is_number=True),
    Column("run", lambda row: row.folder, priority=3, least_width=16),
]


class LaunchesView(View[ListedLaunch]):
    """Lists the jobs that `maxdeck launch` has started from this machine."""

    TITLE = "Hardware"
    SUMMARY = "The jobs that were launched on other machines"
    IF_EMPTY = "No job has been launched from this machine."

    def __init__(self, app: "DeckApp") -> None:
        super().__init__(app)
        self._rows: list[ListedLaunch] = []
        self._status = "reading"
        self._read_at = -math.inf
        self._running_tasks = 0

    @property
    def title(self) -> str:
        """Returns the title of the table."""
        return "Launched jobs"

    @property
    def status(self) -> str:
        """Says that the list is being read, or why it cannot be."""
        return self._status

    def rows(self) -> Sequence[ListedLaunch]:
        """Returns the jobs, the newest first."""
        return self._rows

    def key(self, row: ListedLaunch) -> object:
        """Returns the job's name."""
        return row.name

    def columns(self) -> Sequence[Column[ListedLaunch]]:
        """Returns the columns."""
        return _COLUMNS

    async def follow(self, selected: ListedLaunch | None) -> None:
        """Lists the jobs again when that is due, or when a task has ended, which may have started or stopped one."""
        before, self._running_tasks = self._running_tasks, len(self.app.tasks.running)
        if self._running_tasks < before or time.monotonic() - self._read_at > REFRESH_SECONDS:
            self._rows, self._status = await in_background(_read_launches)
            self._read_at = time.monotonic()

    def panels(self, row: ListedLaunch | None) -> Sequence[Panel]:
        """Returns the job's run, and what its scheduler says."""
        if row is None:
            return [text_panel("", "In a new job, hardware such as v6e-16 launches it on other machines.")]
        return [text_panel(row.name, FactGrid({"run": one_line(row.folder), row.state: one_line(row.detail)}))]

    def actions(self, row: ListedLaunch | None, marked: Sequence[ListedLaunch]) -> Sequence[Action]:
        """Returns the job's logs, and its stop."""
        if row is None:
            return []
        logs = partial(self.app.start_task, ["launch", "logs", row.name], f"Logs of {row.name}", shows_output=True)
        question = f"Save and stop {row.name}, and release its {row.hardware}?"
        stop = partial(confirm_and_run, self.app, question, ["launch", "stop", row.name], f"Stop {row.name}")
        return [
            Action("enter", "logs", "Show the end of every worker's output", logs),
            Action("X", "stop", "Save the run, stop the job and release its machines", stop, writes=True),
        ]


def _read_launches() -> tuple[list[ListedLaunch], str]:
    """Returns the jobs, and the error if they cannot be listed."""
    done = subprocess.run(
        [*PROGRAM, "launch", "list", "--json"], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    rows = [ListedLaunch(**json.loads(line)) for line in done.stdout.splitlines()]
    return rows, done.stderr.strip().rpartition("\n")[2] if done.returncode else ""
