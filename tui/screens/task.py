"""Defines the screen that shows one background task: its command, its state and what it prints."""

import asyncio
from collections.abc import Callable

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen

from maxdeck.engine.launch.tasks import Task, TaskStatus
from maxdeck.engine.text import duration
from maxdeck.tui.app import app_of
from maxdeck.tui.background import in_background
from maxdeck.tui.render.figures import TASK_STYLES
from maxdeck.tui.screens.dialogs import Confirm
from maxdeck.tui.widgets.drawing import Drawing, Page
from maxdeck.tui.widgets.key_hints import KeyHints

POLL_SECONDS = 0.25
_MAX_LINES = 2000


async def wait_for_task(task: Task, on_update: Callable[[TaskStatus], object] | None = None) -> TaskStatus:
    """Polls a task until it ends, and returns its last status. `on_update` is called with each one."""
    while True:
        status = await in_background(task.read)
        if on_update:
            on_update(status)
        if status.state != "running":
            return status
        await asyncio.sleep(POLL_SECONDS)


class TaskScreen(Screen[None]):
    """Follows a task's output. Leaving the screen does not end the task."""

    DEFAULT_CSS = """
    TaskScreen #command { padding: 0 1; height: auto; max-height: 40%; }
    TaskScreen Page { height: 1fr; }
    """
    BINDINGS = [
        Binding("escape", "dismiss", "back"),
        Binding("X", "cancel", "cancel"),
        Binding("y", "copy", "copy command"),
    ]

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.followed = task
        self.status: TaskStatus | None = None

    def compose(self) -> ComposeResult:
        """Yields the command, the output and the footer."""
        yield Drawing(id="command", classes="panel")
        yield Page(classes="panel")
        yield KeyHints()

    def on_mount(self) -> None:
        """Shows the command and starts polling."""
        self.query_one("#command", Drawing).show(lambda *_: Text(f"$ {self.followed.command}", "cyan", overflow="fold"))
        self.query_one(Page).border_title = "Output"
        self.run_worker(wait_for_task(self.followed, self.draw))

    def draw(self, status: TaskStatus) -> None:
        """Shows the task's state, then its progress messages, then its result."""
        self.status = status
        state = (status.state, TASK_STYLES[status.state])
        title = Text.assemble((self.followed.title, "bold"), "  ", state, f"  {duration(status.seconds)}")
        self.query_one("#command").border_title = title
        lines = [
            *(Text(line, "bold red" if line.startswith("error: ") else "dim") for line in status.stderr.splitlines()),
            *map(Text, status.stdout.splitlines()),
        ]
        page = self.query_one(Page)
        page.is_following = page.is_vertical_scroll_end and status.state != "done"
        shown = lines[-_MAX_LINES:] or [Text("It has printed nothing yet.", "dim")]
        page.show(lambda *_: Group(*shown), key=(status.stderr, status.stdout))
        if status.state == "done":  # A result is read from its start, which is below the progress messages.
            width = page.scrollable_content_region.width or self.app.size.width
            above = shown[: max(0, len(shown) - len(status.stdout.splitlines()))]
            top = sum(len(line.wrap(self.app.console, width)) for line in above)
            page.scroll_to(y=top, animate=False)
        if status.state != "running":
            self.refresh_bindings()

    def action_cancel(self) -> None:
        """Ends the task, once the user has confirmed."""
        question = Confirm(f"Cancel this task: {self.followed.title}?")
        self.app.push_screen(question, lambda is_confirmed: self.followed.cancel() if is_confirmed else None)

    def action_copy(self) -> None:
        """Copies the command to the clipboard, if the terminal allows it."""
        self.app.copy_to_clipboard(self.followed.command)
        self.notify("Sent the command to the terminal's clipboard.")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers to cancel only a running task."""
        has_ended = self.status is not None and self.status.state != "running"
        return action != "cancel" or not (has_ended or app_of(self).display_options.is_readonly)
