"""Defines the dialogs that precede a command: one that asks for its options, and one that waits for a read."""

import asyncio
import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen, Screen
from textual.widgets import Static

from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.tasks import command_text
from maxdeck.engine.text import duration, one_line
from maxdeck.tui.actions.questions import Answers, Question
from maxdeck.tui.app import app_of
from maxdeck.tui.widgets.form import Field, Form


class CommandDialog(ModalScreen[list[str] | None]):
    """Asks for a command's options, and shows the command as they are typed. It closes with its arguments."""

    BINDINGS = [Binding("escape", "dismiss(None)")]

    def __init__(
        self,
        title: str,
        questions: Sequence[Question],
        arguments_of: Callable[[Answers], list[str]],
        note: str = "",
        working_directory: Path | None = None,
    ) -> None:
        super().__init__()
        self._title = title
        self._questions = questions
        self._arguments_of = arguments_of
        self._note = note
        self._prefix = f"cd {shlex.quote(str(working_directory))} && " if working_directory else ""

    def compose(self) -> ComposeResult:
        """Yields the note, the form and the command."""
        fields = [
            Field(x.label, x.label, x.help, x.value, choices=x.choices or {}, picker=self._picker(x.picks))
            for x in self._questions
        ]
        self.form = Form([*fields, Field("run", "Run", "It runs as a task, and goes on if you quit.", is_button=True)])
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = Text(one_line(self._title))
            dialog.border_subtitle = "Ctrl-S runs, Esc cancels"
            if self._note:
                yield Static(Text(self._note, "yellow"))
            yield self.form
            yield Static(id="command")

    def on_mount(self) -> None:
        """Focuses the first question, and shows the command."""
        self.form.focus_field(self._questions[0].label)
        self.on_form_changed()

    def on_form_changed(self) -> None:
        """Shows the command, or what it lacks."""
        try:
            text = Text(f"$ {one_line(self._prefix)}{command_text(self._arguments_of(self.form.values))}", "cyan")
        except InputError as error:
            text = Text(one_line(error), "yellow")
        self.query_one("#command", Static).update(text)

    def on_form_pressed(self) -> None:
        """Closes the dialog with the command's arguments, if they are complete."""
        try:
            arguments = self._arguments_of(self.form.values)
        except InputError:
            self.app.bell()
        else:
            if self.is_active:
                self.dismiss(arguments)

    def _picker(self, picks: str | None) -> Callable[[str], Screen[Any]] | None:
        def open_picker(current: str) -> Screen[Any]:
            from maxdeck.tui.screens.job_pickers import data_picker, model_picker  # They are slow to import.

            return data_picker(current) if picks == "data" else model_picker(current, app_of(self).directory)

        return open_picker if picks else None


class Waiting(ModalScreen[bool]):
    """Shows a command and the elapsed time until a read ends. It closes with False if the user gives up."""

    BINDINGS = [Binding("escape", "dismiss(False)")]

    def __init__(
        self, arguments: Sequence[str], reading: asyncio.Future[Any], on_typed: Callable[[events.Key], None]
    ) -> None:
        super().__init__()
        self._command = command_text(arguments)
        self._reading = reading
        self._on_typed = on_typed

    def compose(self) -> ComposeResult:
        """Yields the command."""
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = "Reading"
            dialog.border_subtitle = "Esc cancels"
            yield Static(Text(f"$ {self._command}", "cyan"))

    def on_mount(self) -> None:
        """Starts waiting."""
        self.run_worker(self._wait())

    def on_key(self, event: events.Key) -> None:
        """Passes on the text that is typed meanwhile."""
        if event.is_printable:
            event.stop()
            self._on_typed(event)

    async def _wait(self) -> None:
        began = time.monotonic()
        while not (await asyncio.wait([self._reading], timeout=1))[0]:
            self.query_one(".dialog").border_title = f"Reading, {duration(time.monotonic() - began)}"
        if self.is_active:
            self.dismiss(True)
