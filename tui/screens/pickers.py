"""Defines the dialogs that pick a value for a form's field: a list that filters as you type, and a file browser."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.text import one_line, size
from maxdeck.tui.background import in_background
from maxdeck.tui.widgets.form import LineInput, tail

MAX_LISTED = 500


class Item(NamedTuple):
    """Holds one row of a picker. `detail` is shown beside it, and `help` beneath the list while it is highlighted."""

    value: str
    detail: str = ""
    help: str = ""
    is_opened: bool = False  # Whether Enter puts it in the filter, as for a folder, and does not pick it.


def matching(items: Sequence[Item], text: str) -> list[Item]:
    """Returns the items that have every word of the text. Those with the words in their value come first."""
    words = text.lower().split()

    def rank(item: Item) -> tuple[bool, bool, bool]:
        value = item.value.lower()
        return value != text.lower(), not value.startswith(text.lower()), not all(word in value for word in words)

    return sorted((item for item in items if all(word in " ".join(item[:3]).lower() for word in words)), key=rank)


class ListPicker(ModalScreen[str | None]):
    """Lists items and filters them as the user types. It closes with the chosen value, or with None.

    `items` may be a function, which is called once and off the UI's thread. With `takes_typed`, the typed text can be
    chosen too.
    """

    DEFAULT_CSS = """
    ListPicker > Vertical {
        width: 110; max-width: 100%; height: 30; max-height: 100%; padding: 0 1;
        background: $background; border: round $primary; border-title-color: $foreground;
        border-subtitle-color: $foreground;
        &:ansi { border: round ansi_blue; }
    }
    ListPicker OptionList { height: 1fr; max-height: 100%; margin-top: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    ListPicker OptionList > .option-list--option-highlighted {
        color: $text-primary; background: transparent; text-style: bold;
    }
    ListPicker #about { height: 3; text-style: dim; text-overflow: ellipsis; }
    """
    BINDINGS = [
        Binding("escape", "dismiss(None)"),
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("pageup", "move(-10)"),
        Binding("pagedown", "move(10)"),
    ]
    PLACEHOLDER = "Type to filter"

    def __init__(
        self, title: str, items: Sequence[Item] | Callable[[], Sequence[Item]], *, takes_typed: bool = False
    ) -> None:
        super().__init__()
        self.heading = title
        self.takes_typed = takes_typed
        self.all_items: Callable[[], Sequence[Item]] = cache(items) if callable(items) else lambda: items
        self.filter = LineInput(placeholder=self.PLACEHOLDER, select_on_focus=False)
        self.listed: list[Item] = []
        self._rows: list[Text] = []
        self._listed_for: str | None = None
        self._listing = asyncio.Lock()

    def compose(self) -> ComposeResult:
        """Yields the filter, the list and the highlighted item's help."""
        options = OptionList(compact=True)
        options.can_focus = False
        with Vertical() as dialog:
            dialog.border_title = Text(self.heading)
            dialog.border_subtitle = "Enter picks, Esc cancels"
            yield self.filter
            yield options
            yield Static("Reading...", id="about")

    def on_mount(self) -> None:
        """Starts listing the items, once the list's width is known."""
        self.call_after_refresh(self.on_input_changed)

    def on_input_changed(self) -> None:
        """Lists the items again for the new text."""
        self.run_worker(self._list())

    def find(self, text: str) -> list[Item]:
        """Returns the rows for a filter's text. It runs in a thread, so it may read a disk."""
        found = matching(self.all_items(), text)
        is_offered = self.takes_typed and text and all(item.value != text for item in found)
        return [*found, Item(text, "as typed")] if is_offered else found

    async def _list(self) -> None:
        async with self._listing:
            while (text := self.filter.value.strip()) != self._listed_for:
                problem = "Nothing matches."
                try:
                    self.listed = await in_background(partial(self.find, text))
                except InputError as error:
                    self.listed = []
                    problem = str(error)
                self._listed_for = text
                self._draw(problem)

    def _draw(self, problem: str) -> None:
        options = self.query_one(OptionList)
        shown = self.listed[:MAX_LISTED]
        longest = max((cell_len(one_line(item.value)) for item in shown), default=0)
        width = min(longest, max(20, options.size.width * 2 // 3))
        self._rows = []
        for item in shown:
            name = tail(one_line(item.value), width)
            gap = " " * (width - cell_len(name) + 2)
            self._rows.append(Text.assemble(name, gap, (one_line(item.detail), "dim")))
        options.set_options(Text("  ") + row for row in self._rows)
        if shown:
            self._highlight(0)
        else:
            self._describe(problem)

    def _highlight(self, index: int) -> None:
        """Moves the highlight and its mark, which shows it where there are no colours."""
        options = self.query_one(OptionList)
        if options.highlighted is not None:
            options.replace_option_prompt_at_index(options.highlighted, Text("  ") + self._rows[options.highlighted])
        options.replace_option_prompt_at_index(index, Text("> ") + self._rows[index])
        options.highlighted = index
        self._describe(self.listed[index].help)

    def _describe(self, text: str) -> None:
        hidden = len(self.listed) - MAX_LISTED
        more = f" {hidden:,} more are not listed. Type to narrow the list." if hidden > 0 else ""
        self.query_one("#about", Static).update(Text(one_line(text + more)))

    async def action_move(self, step: int) -> None:
        """Moves the highlight, and shows that item's help."""
        await self._list()
        options = self.query_one(OptionList)
        if options.highlighted is not None:
            self._highlight(min(max(options.highlighted + step, 0), options.option_count - 1))

    async def on_input_submitted(self) -> None:
        """Picks the highlighted item, after the list has caught up with the typing."""
        await self._list()
        self._pick(self.query_one(OptionList).highlighted)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        """Picks an item that was clicked."""
        self._pick(event.option_index)

    def _pick(self, index: int | None) -> None:
        if index is None or not self.is_active:
            return
        item = self.listed[index]
        if item.is_opened:
            self.filter.value = item.value
            self.filter.cursor_position = len(item.value)
        else:
            self.dismiss(item.value)


class FileBrowser(ListPicker):
    """Browses local folders. The text up to its last slash is the folder, and the rest filters that folder's entries.

    `known` items, such as models, are listed before the entries. `describe` returns the detail of a file or folder
    that can be picked, or None: such a file is left out, and such a folder is opened. A glob or a URL is taken as
    typed.
    """

    PLACEHOLDER = "Type to filter, or type a path"

    def __init__(
        self,
        title: str,
        current: str = "",
        *,
        known: Sequence[Item] | Callable[[], Sequence[Item]] = (),
        describe: Callable[[Path], str | None] | None = None,
    ) -> None:
        super().__init__(title, known, takes_typed=True)
        self.describe = describe or file_size
        folder = current[: current.rfind("/") + 1]
        self._first_folder = folder if "://" not in folder and os.path.isdir(local_path(folder)) else ""  # noqa: PTH112

    def on_mount(self) -> None:
        """Starts in the folder of the field's current value."""
        self.filter.insert_text_at_cursor(self._first_folder)

    def find(self, text: str) -> list[Item]:
        """Returns the known items and the folder's entries that match."""
        if "://" in text:
            return super().find(text)
        folder, slash, name = text.rpartition("/")
        entries = matching(self._entries(folder + slash, shows_hidden=name.startswith(".")), name)
        entries = [item._replace(value=folder + slash + item.value) for item in entries]
        found = [*matching(self.all_items(), text), *entries]
        if name:
            found.sort(key=lambda item: item.value.rstrip("/") != text)
        if entries and slash and not name:
            found.append(Item(text.rstrip("/") or "/", "this folder"))
        elif text and all(item.value.rstrip("/") != text for item in found):
            found.append(Item(text, "as typed"))
        if not name:
            parent = os.path.normpath(f"{folder}{slash}..")
            found.append(Item("" if parent == "." else f"{parent.rstrip('/')}/", "up one folder", is_opened=True))
        return found

    def _entries(self, folder: str, *, shows_hidden: bool) -> list[Item]:
        paths = []
        with suppress(OSError, ValueError):
            paths = sorted(local_path(folder).iterdir())
        items = []
        for path in paths:
            with suppress(OSError):  # Such as a broken link, or a folder of another user's.
                if path.name.startswith(".") and not shows_hidden:
                    continue
                if (detail := self.describe(path)) is not None:
                    items.append(Item(path.name, detail))
                elif path.is_dir():
                    items.append(Item(f"{path.name}/", is_opened=True))
        return sorted(items, key=lambda item: item.is_opened)


def file_size(path: Path) -> str | None:
    """Returns a file's size as text, or None for a folder."""
    return size(path.stat().st_size) if path.is_file() else None
