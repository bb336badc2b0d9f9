"""Follows this host's background tasks for the deck, and starts new ones."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from maxdeck.tui.background import in_background

if TYPE_CHECKING:  # The deck's first frame does not wait for this import.
    from maxdeck.engine.launch.tasks import Task, TaskStatus

BUSY_SECONDS = 0.5
IDLE_SECONDS = 3


class ListedTask(NamedTuple):
    """Holds a task with its latest status."""

    task: "Task"
    status: "TaskStatus"


class TaskBoard:
    """Holds the tasks, newest first, including those that an earlier deck started."""

    def __init__(self, on_change: Callable[[], None], on_end: Callable[[ListedTask], None]) -> None:
        self.tasks: Sequence[ListedTask] = []
        self._on_change = on_change
        self._on_end = on_end
        self._started: set[Path] = set()
        self._wake = asyncio.Event()

    @property
    def running(self) -> list[ListedTask]:
        """Returns the tasks that have not ended."""
        return [each for each in self.tasks if each.status.state == "running"]

    async def start(self, arguments: Sequence[str], title: str, working_directory: str | None = None) -> "Task":
        """Starts a command as a task. Raises an InputError if that fails."""
        from maxdeck.engine.launch.tasks import start_task

        task = await in_background(partial(start_task, arguments, title, working_directory))
        self._started.add(task.folder)
        self._wake.set()
        return task

    async def follow(self) -> None:
        """Polls the tasks for ever, and announces the end of each that this deck started."""
        while True:
            self._wake.clear()
            tasks = await in_background(self._read)
            if tasks != self.tasks:
                self.tasks = tasks
                self._on_change()
            for each in tasks:
                if each.task.folder in self._started and each.status.state != "running":
                    self._started.remove(each.task.folder)
                    self._on_end(each)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), BUSY_SECONDS if self.running else IDLE_SECONDS)

    def _read(self) -> list[ListedTask]:
        from maxdeck.engine.launch.tasks import list_tasks

        ended = {each.task.folder: each for each in self.tasks if each.status.state != "running"}
        return [ended.get(task.folder) or ListedTask(task, task.read()) for task in list_tasks()]
