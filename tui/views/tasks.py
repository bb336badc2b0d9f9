"""Defines the Tasks view."""

from collections.abc import Sequence
from functools import partial

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.text import duration
from maxdeck.tui.actions.commands import confirm
from maxdeck.tui.render.figures import TASK_STYLES, ago
from maxdeck.tui.task_board import ListedTask
from maxdeck.tui.views.view import Action, Column, Panel, View, text_panel

_COLUMNS: list[Column[ListedTask]] = [
    Column("task", lambda row: row.task.title, least_width=16),
    Column("state", lambda row: row.status.state, lambda row: Text(row.status.state, TASK_STYLES[row.status.state])),
    Column("time", lambda row: row.status.seconds, lambda row: duration(row.status.seconds), is_number=True),
    Column(
        "started",
        lambda row: row.task.record.process.started,
        lambda row: ago(row.task.record.process.started),
        priority=1,
        is_number=True,
    ),
    Column("progress", lambda row: row.status.progress, least_width=16),
]


class TasksView(View[ListedTask]):
    """Lists the commands that the deck has run on this host. They go on after it quits."""

    TITLE = "Tasks"
    SUMMARY = "The commands that the deck has started, with their output"
    IF_EMPTY = "Nothing has been started from the deck yet."

    def rows(self) -> Sequence[ListedTask]:
        """Returns the tasks, newest first."""
        return self.app.tasks.tasks

    def key(self, row: ListedTask) -> object:
        """Returns the task's folder."""
        return row.task.folder

    def columns(self) -> Sequence[Column[ListedTask]]:
        """Returns the columns."""
        return _COLUMNS

    async def follow(self, selected: ListedTask | None) -> None:
        """Does nothing, since the application follows the tasks in every view."""

    def panels(self, row: ListedTask | None) -> Sequence[Panel]:
        """Returns the task's command, and the end of its output."""
        if row is None:
            return [text_panel("", "Each action runs a maxdeck command. It is listed here, and goes on if you quit.")]
        return [Panel(row.task.title, partial(_output, row))]

    def actions(self, row: ListedTask | None, marked: Sequence[ListedTask]) -> Sequence[Action]:
        """Returns the actions on a task."""
        if row is None:
            return []
        actions = [Action("enter", "output", "Show all that the task has printed", partial(self._open, row))]
        if row.status.state == "running":
            cancel = partial(confirm, self.app, f"Cancel this task: {row.task.title}?", row.task.cancel)
            actions.append(Action("X", "cancel", "End the task", cancel, writes=True))
        return actions

    async def _open(self, row: ListedTask) -> None:
        from maxdeck.tui.screens.task import TaskScreen

        await self.app.push_screen(TaskScreen(row.task))


def _output(row: ListedTask, width: int, height: int) -> RenderableType:
    command = Text(f"$ {row.task.command}", "cyan", overflow="fold")
    room = max(1, height - 1 - command.cell_len // width)
    lines = [*row.status.stderr.splitlines(), *row.status.stdout.splitlines()][-room:]
    return Group(command, *(Text(line, no_wrap=True, overflow="ellipsis") for line in lines))
