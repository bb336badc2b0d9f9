"""Defines the modal dialogs: a confirmation, the list of keys, and a choice of run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widgets import Button, Label, OptionList

from maxdeck.engine.errors import InputError
from maxdeck.engine.runs.folder import RunFolder, list_runs
from maxdeck.engine.text import one_line
from maxdeck.tui.background import in_background
from maxdeck.tui.widgets.drawing import Page


class Confirm(ModalScreen[bool]):
    """Asks a yes-or-no question, and closes with the answer."""

    AUTO_FOCUS = "#no"  # A stray Enter changes nothing.
    BINDINGS = [Binding("y", "dismiss(True)"), Binding("n,q,escape", "dismiss(False)")]

    def __init__(self, question: str) -> None:
        super().__init__()
        self.question = question

    def compose(self) -> ComposeResult:
        """Yields the question and its two buttons."""
        with Vertical(classes="dialog"):
            yield Label(Text(self.question))
            with Horizontal():
                yield Button("y Yes", id="yes", compact=True)
                yield Button("n No", id="no", compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        """Closes the dialog with the pressed button's answer."""
        self.dismiss(event.button.id == "yes")


class Help(ModalScreen[None]):
    """Lists the keys. It is built from the bindings that have a tooltip, so it cannot go out of date."""

    BINDINGS = [Binding("escape,q,question_mark", "dismiss")]

    def __init__(self, sections: dict[str, Iterable[BindingType]], note: str = "") -> None:
        super().__init__()
        self.sections = sections
        self.note = note

    def compose(self) -> ComposeResult:
        """Yields the scrolling page."""
        yield Page(classes="dialog")

    def on_mount(self) -> None:
        """Fills the page with each section's keys."""
        lines = []
        for title, bindings in self.sections.items():
            lines.append(Text(title, "bold"))
            for binding in bindings:
                if isinstance(binding, Binding) and binding.tooltip:
                    lines.append(Text.assemble((f"{self.app.get_key_display(binding):>6}  ", "cyan"), binding.tooltip))
        page = self.query_one(Page)
        page.border_title = "Keys"
        page.border_subtitle = "Esc closes"
        page.show(lambda *_: Group(*lines, Text(self.note, "dim")))


class ChooseRun(ModalScreen[RunFolder]):
    """Offers the other runs in the first followed run's folder, and closes with the chosen one."""

    BINDINGS = [Binding("escape,q", "dismiss")]

    def __init__(self, taken: Sequence[RunFolder]) -> None:
        super().__init__()
        self.taken = taken
        self.runs: list[RunFolder] = []

    def compose(self) -> ComposeResult:
        """Yields the list, which is empty until the runs are found."""
        yield OptionList(classes="dialog")

    def on_mount(self) -> None:
        """Starts looking for runs."""
        self.run_worker(self.find_runs())

    async def find_runs(self) -> None:
        """Lists the runs that are not followed yet."""
        with suppress(InputError):
            beside = await in_background(partial(list_runs, self.taken[0].path.absolute().parent))
            self.runs = [run for run in beside if all(run.path != other.path.absolute() for other in self.taken)]
        options = self.query_one(OptionList)
        options.border_title = "Add a run" if self.runs else "There is no other run in this folder"
        options.set_options(Text(one_line(run.path.name)) for run in self.runs).highlighted = 0

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Closes the dialog with the selected run."""
        self.dismiss(self.runs[event.option_index])
