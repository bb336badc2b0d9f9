"""Defines a compact form for the keyboard, with one line for each field."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len
from rich.highlighter import Highlighter
from rich.text import Text
from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.message import Message
from textual.reactive import reactive
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input, Static

from maxdeck.engine.errors import InputError
from maxdeck.engine.text import one_line, printable


@dataclass(frozen=True)
class Field:
    """Describes one line of a form. It takes text, unless it has `choices` or is a button."""

    name: str
    label: str
    help: str = ""
    value: str = ""  # The first value. A choice without one starts on its first option.
    placeholder: str = ""  # What an empty text means.
    choices: Mapping[str, str] = field(default_factory=dict)  # Each option, with its description.
    picker: Callable[[str], Screen[Any]] | None = None  # Makes a dialog from the text. It closes with a new one.
    is_button: bool = False


def errors_of(checks: Mapping[str, Callable[[], object]]) -> dict[str, str]:
    """Runs each field's check, and returns the message of every one that raises an InputError."""
    errors = {}
    for name, check in checks.items():
        try:
            check()
        except InputError as error:
            errors[name] = str(error)
        except OSError as error:  # Such as a name that is too long for a path.
            errors[name] = f"{error.strerror}. Give another path."
    return errors


def tail(text: str, width: int) -> str:
    """Shortens text to `width` cells from the left, since the end of a path or a hub id tells the most."""
    if cell_len(text) <= width:
        return text
    text = text[-width:]
    while text and cell_len(text) >= width:
        text = text[1:]
    return f"…{text}"


def _displayed(text: str) -> str:
    """Replaces each control character with one other, so that the cursor stays on its character."""
    return "".join(character if character.isprintable() else "⏎" if character == "\n" else "?" for character in text)


class _WithoutControlCharacters(Highlighter):
    def highlight(self, text: Text) -> None:
        text.plain = _displayed(text.plain)


class LineInput(Input):
    """Edits one line of text. Its cursor does not blink, and it never sends a control character to the terminal."""

    DEFAULT_CSS = """
    LineInput, LineInput:focus { background: transparent; background-tint: transparent; }
    LineInput > .input--placeholder { color: $foreground; text-style: dim; }
    LineInput:ansi > .input--cursor, LineInput:nocolor > .input--cursor,
    LineInput:ansi > .input--selection, LineInput:nocolor > .input--selection {
        color: ansi_default !important; background: ansi_default !important; text-style: reverse !important;
    }
    """

    def __init__(self, value: str = "", placeholder: str = "", *, select_on_focus: bool = True) -> None:
        highlighter = _WithoutControlCharacters()
        super().__init__(value, placeholder, highlighter, compact=True, select_on_focus=select_on_focus)
        self.cursor_blink = False

    def render_line(self, y: int) -> Strip:
        """Draws the line. Unless it is being edited, a text that is too long is marked as shortened."""
        text = self.value or self.placeholder
        if y or cell_len(text) <= self.size.width or (self.has_focus and self.value):
            return super().render_line(y)
        shown = Text(end="").append(tail(_displayed(text), self.size.width), "" if self.value else "dim")
        return Strip(shown.render(self.app.console)).apply_style(self.rich_style)


class _Control(Widget, can_focus=True):
    """Is a field that takes no text. It consumes letters all the same, so that a stray `q` does not lose the form."""

    def check_consume_key(self, key: str, character: str | None) -> bool:
        return character is not None and character.isprintable()

    def on_key(self, event: events.Key) -> None:
        if event.is_printable or event.key in ("left", "right"):
            event.stop()
            self.take(event)

    def take(self, event: events.Key) -> None:
        """Responds to a printable key, or to Left or Right."""


class _Choice(_Control):
    value = reactive("", init=False)
    options: reactive[tuple[str, ...]] = reactive(())

    class Changed(Message):
        """Says that another option was chosen."""

    @property
    def shows_every_option(self) -> bool:
        return cell_len(one_line(" ".join(self.options))) + len(self.options) - 1 <= self.size.width

    def render(self) -> Text:
        style = "bold reverse" if self.has_focus else "bold underline"
        if self.shows_every_option:
            return Text("  ").join(Text(one_line(x), style if x == self.value else "dim") for x in self.options)
        return Text.assemble(("< ", "dim"), (tail(one_line(self.value), self.size.width - 4), style), (" >", "dim"))

    def watch_value(self) -> None:
        self.post_message(self.Changed())

    def take(self, event: events.Key) -> None:
        index = self.options.index(self.value)
        following = self.options[index + 1 :] + self.options[: index + 1]
        if event.key == "left":
            self.value = self.options[index - 1]
        elif event.key in ("right", "space"):
            self.value = following[0]
        else:
            letter = str(event.character).lower()
            self.value = next((name for name in following if name.lower().startswith(letter)), self.value)

    def on_click(self) -> None:
        self.take(events.Key("right", None))


class _Button(_Control):
    label = reactive("")

    def render(self) -> Text:
        return Text(f"[ {self.label} ]", "bold reverse" if self.has_focus else "bold")

    def on_click(self) -> None:
        form = self.query_ancestor(Form)
        form.call_later(form.action_enter)


class _Row(Vertical):
    """Shows one field, with any error beneath it."""

    def __init__(self, spec: Field, value: str) -> None:
        super().__init__()
        self.spec = spec
        self.label = Static(classes="label")
        self.error = Static(classes="error")
        self.error.display = False
        self.is_edited = False  # Whether the user has typed here since the field got the focus.
        self.editor: LineInput | _Choice | _Button
        self.editor = _Button() if spec.is_button else _Choice() if spec.choices else LineInput(value)
        if isinstance(self.editor, _Choice):
            self.editor.set_reactive(_Choice.value, value)

    def compose(self) -> ComposeResult:
        yield Horizontal(self.label, self.editor)
        yield self.error

    @property
    def value(self) -> str:
        return "" if isinstance(self.editor, _Button) else self.editor.value

    def configure(self, spec: Field, label_width: int) -> None:
        self.spec = spec
        self.label.update(Text(one_line(spec.label).ljust(label_width)))
        self.label.display = not spec.is_button
        if isinstance(self.editor, _Button):
            self.editor.label = spec.label
        elif isinstance(self.editor, _Choice):
            self.editor.options = tuple(spec.choices)
            if self.editor.value not in spec.choices:
                self.editor.value = self.editor.options[0]
        else:
            self.editor.placeholder = one_line(spec.placeholder)


class FormHelp(Static):
    """Shows the help of a form's focused field."""

    DEFAULT_CSS = "FormHelp { height: 2; padding: 0 1; text-style: dim; text-overflow: ellipsis; }"


class Form(Vertical):
    """Shows fields on one line each, with the focused field's help beneath them or in `help_line`.

    Up, Down and Tab move between fields. Left, Right, Space or an option's first letter change a choice. Enter opens
    a field's picker or presses a button, and otherwise moves on. Ctrl-S presses the last button from any field.
    """

    DEFAULT_CSS = """
    Form { height: auto; }
    Form > VerticalScroll { height: auto; max-height: 100%; }
    Form _Row { height: auto; padding: 0 1; }
    Form _Row > Horizontal { height: 1; }
    Form .label { width: auto; max-width: 75%; margin-right: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    Form _Row:focus-within .label { color: $text-primary; text-style: bold; }
    Form LineInput, Form _Control { width: 1fr; height: 1; text-wrap: nowrap; }
    Form .error { color: $text-error; padding-left: 1; }
    """
    BINDINGS = [
        Binding("up,shift+tab", "move(-1)", show=False, priority=True),
        Binding("tab", "move(1)", "next", priority=True, tooltip="Move between fields, as do Up and Down"),
        Binding("down", "move(1)", show=False, priority=True),
        Binding("enter", "enter", show=False, priority=True, tooltip="Open the field's list, or go to the next field"),
        Binding("ctrl+s", "submit", show=False),
    ]
    ALIGNED_LABEL_WIDTH = 14  # A longer label pushes only its own value to the right.

    @dataclass
    class Changed(Message):
        """Says that a field has a new value."""

        name: str
        value: str

    @dataclass
    class Moved(Message):
        """Says that another field has the focus."""

        name: str

    @dataclass
    class Pressed(Message):
        """Says that a button was pressed. Its name is empty for Ctrl-S in a form without buttons."""

        name: str

    def __init__(self, fields: Sequence[Field], help_line: FormHelp | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._help_line = help_line or FormHelp()
        self._holds_help = help_line is None
        self._reported: dict[str, str] = {}  # The last value of every field, including those that are now hidden.
        self._rows: dict[str, _Row] = {}
        self._arrange(fields)

    def compose(self) -> ComposeResult:
        """Yields the rows, and the help line unless the screen has placed it elsewhere."""
        yield VerticalScroll(*self._rows.values(), can_focus=False)
        if self._holds_help:
            yield self._help_line

    @property
    def values(self) -> dict[str, str]:
        """Returns the value of each field that is shown, without the spaces around it."""
        return {name: row.value.strip() for name, row in self._rows.items() if not row.spec.is_button}

    @property
    def focused_name(self) -> str:
        """Returns the name of the field that has the focus, or nothing if the focus is elsewhere."""
        return next((name for name, row in self._rows.items() if row.editor is self.screen.focused), "")

    def is_typing(self, name: str) -> bool:
        """Returns whether the user has changed a field and is still on it, so that its value may be unfinished."""
        return name in self._rows and name == self.focused_name and self._rows[name].is_edited

    def set_value(self, name: str, value: str) -> None:
        """Changes a field's value, as if the user had."""
        editor = self._rows[name].editor
        assert not isinstance(editor, _Button)
        editor.value = value
        if isinstance(editor, LineInput):
            editor.cursor_position = len(value)

    def set_errors(self, errors: Mapping[str, str]) -> None:
        """Shows a message under each of these fields, and removes all other messages."""
        for name, row in self._rows.items():
            row.error.display = name in errors
            row.error.update(Text(f"! {printable(errors[name])}" if name in errors else ""))

    def focus_field(self, name: str) -> None:
        """Moves the focus to a field. Its text is selected, so that typing replaces it."""
        row = self._rows[name]
        row.is_edited = False
        self.screen.set_focus(row.editor)
        if isinstance(row.editor, LineInput):
            row.editor.select_all()

    async def set_fields(self, fields: Sequence[Field]) -> None:
        """Changes which fields are shown. A field keeps its value, even if it is hidden and then shown again."""
        before = self._rows
        self._arrange(fields)
        body = self.query_one(VerticalScroll)
        rows = [*self._rows.values()]
        removal = body.remove_children([row for row in before.values() if row not in rows])
        mounting = body.mount_all([row for row in rows if row not in before.values()])
        body.sort_children(key=lambda row: rows.index(row) if isinstance(row, _Row) and row in rows else -1)
        await removal
        await mounting
        self._show_help()

    def _arrange(self, fields: Sequence[Field]) -> None:
        widths = [cell_len(spec.label) for spec in fields if not spec.is_button]
        label_width = max((width for width in widths if width <= self.ALIGNED_LABEL_WIDTH), default=0)
        rows = {}
        for spec in fields:
            row = self._rows.get(spec.name)
            if row is None or bool(row.spec.choices) != bool(spec.choices):
                first_value = spec.value or next(iter(spec.choices), "")
                row = _Row(spec, self._reported.setdefault(spec.name, first_value))
            row.configure(spec, label_width)
            rows[spec.name] = row
        self._rows = rows

    async def _catch_up(self) -> None:
        """Waits for the focused field to take the keys that were typed ahead, which a priority binding overtakes."""
        has_caught_up = asyncio.Event()
        if self.screen.focused and self.screen.focused.call_later(has_caught_up.set):
            await has_caught_up.wait()
        self._report_changes()

    def action_move(self, step: int) -> None:
        """Moves the focus up or down, and around at either end."""
        names = [*self._rows]
        self.focus_field(names[(names.index(self.focused_name) + step) % len(names)])

    async def action_enter(self) -> None:
        """Presses a button, or opens the picker of a field in which nothing was typed, or else moves on."""
        await self._catch_up()
        row = self._rows[self.focused_name]
        name = row.spec.name

        def take(picked: str | None) -> None:
            if picked is not None:
                self.set_value(name, picked)
                self.focus_field(name)
                self.action_move(1)

        if row.spec.is_button:
            self.post_message(self.Pressed(name))
        elif row.spec.picker and not (row.value and row.is_edited):
            self.app.push_screen(row.spec.picker(row.value), take)
        else:
            self.action_move(1)

    async def action_submit(self) -> None:
        """Presses the last button."""
        await self._catch_up()
        buttons = [name for name, row in self._rows.items() if row.spec.is_button]
        self.post_message(self.Pressed(buttons[-1] if buttons else ""))

    def on_descendant_focus(self) -> None:
        """Shows the help of the field that got the focus."""
        self._show_help()
        self.post_message(self.Moved(self.focused_name))

    def on_resize(self) -> None:
        """Shows the help again, since it lists the options that have no room on their line."""
        self.call_after_refresh(self._show_help)

    def on_input_changed(self, event: Input.Changed) -> None:
        """Reports a changed text."""
        event.stop()
        self._report_changes()

    @on(_Choice.Changed)
    def _report_choice(self, event: _Choice.Changed) -> None:
        """Reports a changed choice, and describes it."""
        event.stop()
        self._report_changes()
        self._show_help()

    def _report_changes(self) -> None:
        for name, row in self._rows.items():
            if row.value != self._reported[name]:
                self._reported[name] = row.value
                row.is_edited = row.editor is self.screen.focused
                self.post_message(self.Changed(name, row.value.strip()))

    def _show_help(self) -> None:
        if row := self._rows.get(self.focused_name):
            meaning = row.spec.choices.get(row.value)
            chosen = f"{row.value}: {meaning.rstrip('.')}." if meaning else ""
            keys = "Enter lists them." if row.spec.picker else ""
            if isinstance(row.editor, _Choice):
                names = ", ".join(row.spec.choices)
                is_listed = not row.editor.shows_every_option and len(names) < 50
                keys = f"Left and Right choose among {names}." if is_listed else "Left and Right choose."
            self._help_line.update(Text(one_line(f"{row.spec.help} {chosen} {keys}")))
