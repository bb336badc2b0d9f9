"""Defines the deck's main screen: a row of views, a table, details of the selected row, and the keys that apply."""

import asyncio
import inspect
import string
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Input

from maxdeck.engine.errors import InputError
from maxdeck.engine.text import one_line
from maxdeck.tui.render import deck as render
from maxdeck.tui.views.query import Selection, field_names, find_column, select
from maxdeck.tui.views.view import Action, Order, View, text_panel
from maxdeck.tui.widgets.drawing import Drawing
from maxdeck.tui.widgets.row_table import RowTable

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp

POLL_SECONDS = 2
_IDLE_REDRAW_SECONDS = 15  # Keeps labels such as "3m ago" current.
_SETTLE_SECONDS = 0.1  # Details are read once the cursor has rested this long.
_FILTER_HELP = """
A filter is words that a row must have, such as `sft !failed`, and comparisons of any field, such as \
`loss<2 lr=1e-4 tags=best model~qwen`."""
_ACTION_KEYS = sorted({*string.ascii_letters} - {*"gGjkoOqt"})


def _key(keys: str, action: str, tooltip: str = "", key_display: str | None = None) -> Binding:
    # With priority, a key acts before the next is routed. A slow link delivers several at once.
    return Binding(keys, action, show=False, priority=True, tooltip=tooltip, key_display=key_display)


class Deck(Screen[None]):
    """Shows one view at a time. The view supplies the rows, the details and the actions."""

    AUTO_FOCUS = ""
    DEFAULT_CSS = """
    Deck > #views { height: 1; }
    Deck RowTable {
        border: round $primary; border-title-color: $foreground; border-subtitle-color: $foreground;
        &:ansi { border: round ansi_blue; }
    }
    Deck > Horizontal { height: 1fr; }
    Deck .panel { width: 1fr; padding: 0 1; }
    Deck.wide #second { width: 3fr; }
    Deck.wide #first { width: 2fr; }
    Deck Input { background: transparent; background-tint: transparent; padding: 0 1; }
    Deck > #keys { height: 2; }
    """
    BINDINGS = [
        _key("1", "view(0)", "Go to a view", "1-6"),
        *(_key(str(index + 1), f"view({index})") for index in range(1, 6)),
        _key("down,j", "move(1)"),
        _key("up", "move(-1)", "Move, as do j, k, PgUp, PgDn, g and G", "↑↓"),
        _key("k", "move(-1)"),
        _key("pagedown", "page(1)"),
        _key("pageup", "page(-1)"),
        _key("end,G", f"move({2**31})"),
        _key("home,g", f"move({-(2**31)})"),
        _key("slash", "filter", "Filter; Enter keeps the filter"),
        _key("o", "order", "Sort by any field"),
        _key("O", "reverse", "Reverse the order"),
        _key("space", "mark", "Mark a row, to act on several"),
        _key("escape", "back", "Clear the filter or the marks, or go back"),
        _key("question_mark", "help"),
        _key("enter", "enter"),
        *(_key(key, f"act('{key}')") for key in _ACTION_KEYS),
    ]

    def __init__(self, view: View[Any]) -> None:
        super().__init__()
        self.view = view
        self.table = RowTable()
        self._view_row = Drawing(id="views")
        self._panels = [Drawing(id=name, classes="panel") for name in ("first", "second")]
        self._keys = Drawing(id="keys")
        self.filter = Input(
            view.filter_text,
            "Filter by words, or by any field, as in: sft !failed loss<2 lr=1e-4",
            compact=True,
            select_on_focus=False,
        )
        self.filter.cursor_blink = False  # Blinking would keep an idle SSH link busy.
        self.filter.can_focus = self.filter.display = False
        self._selection: Selection[Any] = Selection([], [])
        self._selection_of: tuple[object, ...] = (None,)
        self._filter_problem = ""
        self._drawn_at = 0.0
        self._wake = asyncio.Event()
        self._detailed_row: object = None

    @property
    def deck_app(self) -> "DeckApp":
        """Returns the application, with the deck's shared state."""
        return cast("DeckApp", self.app)

    def compose(self) -> ComposeResult:
        """Yields the row of views, the filter, the table, two panels and the keys."""
        yield self._view_row
        yield self.filter  # It takes the place of that row, so that opening it resizes nothing.
        yield self.table
        yield Horizontal(*self._panels)
        yield self._keys

    def on_mount(self) -> None:
        """Draws the first frame. Polling starts after it, so that reading does not delay it."""
        self.draw()
        self.call_after_refresh(self._start_polling)

    def on_screen_resume(self) -> None:
        """Catches up with what changed while another screen was on top."""
        self.draw()
        self.poll_now()

    def on_resize(self) -> None:
        """Divides the new height between the table and the panels."""
        self.draw()

    def _start_polling(self) -> None:
        self.run_worker(self._poll())
        self.deck_app.follow_tasks()

    async def _poll(self) -> None:
        while True:
            self._wake.clear()
            if self.is_active:
                await self.view.follow(self.table.selected)
                if (
                    self.view.rows() is not self._selection_of[0]
                    or time.monotonic() - self._drawn_at > _IDLE_REDRAW_SECONDS
                ):
                    self.draw()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), POLL_SECONDS)

    def poll_now(self) -> None:
        """Makes the view read its changes without waiting for the next poll."""
        self._wake.set()

    def show_view(self, view: View[Any]) -> None:
        """Replaces the view. Each keeps its own filter, order, marks and cursor."""
        self.view = view
        self.filter.value = view.filter_text
        self._close_filter()
        self.poll_now()

    # Drawing.

    def draw(self) -> None:
        """Redraws everything. Only the lines that have changed are repainted."""
        self._drawn_at = time.monotonic()
        view = self.view
        self._select()
        columns = [*view.columns()]
        shown = {column.name for column in columns}
        named = self._selection.named_columns
        columns = [
            render.always_shown(column) if column.name in {x.name for x in named} else column for column in columns
        ]
        columns += [column for column in named if column.name not in shown]
        no_rows = "Reading..." if view.status else view.IF_EMPTY
        self.table.show_rows(
            self._selection.rows,
            columns,
            view.key,
            selected_key=view.selected_key,
            marked=view.marked_keys,
            order=view.order,
            if_empty=(self._filter_problem or "Nothing matches the filter.") if view.rows() else no_rows,
        )
        self.table.styles.height = render.table_height(len(view.rows()), self.app.size.height)
        counts = (len(self._selection.rows), len(view.rows()), len(self._marked()))
        _set_title(self.table, render.table_title(view.title, view.filter_text, *counts, self.app.size.width - 6))
        notice = Text(one_line(view.status))
        if notice.markup != (self.table.border_subtitle or ""):
            self.table.border_subtitle = notice
        app = self.deck_app
        names = [each.TITLE for each in app.views]
        running = [(each.task.title, each.status.seconds) for each in app.tasks.running]
        is_readonly = app.display_options.is_readonly
        self._view_row.show(lambda width, _: render.view_row(names, view.TITLE, running, is_readonly, width))
        self._draw_selection()

    def _select(self) -> None:
        view = self.view
        rows = view.rows()
        if rows is not self._selection_of[0] or (view.filter_text, view.order) != self._selection_of[1:]:
            self._selection_of = (rows, view.filter_text, view.order)
            try:
                self._selection = select(view, view.filter_text, view.order)
                self._filter_problem = ""
            except InputError as error:
                self._selection = Selection([], [])
                self._filter_problem = str(error)

    def _draw_selection(self) -> None:
        row = self.table.selected
        is_filtered_out = row is None and self.view.rows()
        panels = [text_panel("Filters", Text(_FILTER_HELP.strip()))] if is_filtered_out else self.view.panels(row)
        for index, box in enumerate(self._panels):
            box.display = index < len(panels)
            if box.display:
                title, draw, key = panels[index]
                _set_title(box, title if isinstance(title, Text) else Text(one_line(title)))
                box.show(draw, key)
        hints = [(action.key, action.label) for action in self._actions()]
        if self.filter.has_focus:
            hints = [("enter", "keep the filter"), ("escape", "clear it")]
        common = [] if self.filter.has_focus else self._common_hints()
        style = f"bold {self.app.theme_variables['footer-key-foreground'].removeprefix('ansi_')}"
        self._keys.show(lambda width, _: render.key_hints(hints, common, width, style), (hints, common, style))
        if row is not None and row is not self._detailed_row:
            self._detailed_row = row
            load: Any = partial(self._load_details, self.view, row)  # A cancelled coroutine that never ran would warn.
            self.run_worker(load, group="details", exclusive=True)

    def _common_hints(self) -> list[tuple[str, str]]:
        hints = [("space", "mark")] if self.view.CAN_MARK and self.table.rows else []
        hints += [("escape", "back")] if self._is_drilled_down else []
        return [*hints, ("o", "sort"), ("/", "filter"), (":", "go to"), ("?", "help"), ("q", "quit")]

    async def _load_details(self, view: View[Any], row: object) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        await view.load_details(row)
        self._draw_selection()

    @property
    def _is_drilled_down(self) -> bool:
        return self in self.app.screen_stack[2:]

    # Keys.

    def _marked(self) -> list[Any]:
        """Returns the marked rows, including those that the filter hides."""
        view = self.view
        return [row for row in view.rows() if view.key(row) in view.marked_keys] if view.marked_keys else []

    def _actions(self) -> Sequence[Action]:
        is_readonly = self.deck_app.display_options.is_readonly
        actions = self.view.actions(self.table.selected, self._marked())
        return [action for action in actions if not (is_readonly and action.writes)]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leaves the slash, Home and End to the filter while it is being edited."""
        is_for_editing = action == "filter" or (action == "move" and parameters[0] not in (1, -1))
        return not (self.filter.has_focus and is_for_editing)

    async def action_act(self, key: str) -> None:
        """Runs the action that a key has for the selected row, if it has one."""
        if action := next((action for action in self._actions() if action.key == key), None):
            self._hold_cursor()
            self.app.clear_notifications()  # They would cover a dialog.
            result = action.run()
            if inspect.isawaitable(result):
                await result
        elif any(action.key == key for action in self.view.actions(self.table.selected, self._marked())):
            self.notify("That key is disabled by --readonly.", severity="warning")

    async def action_enter(self) -> None:
        """Keeps the filter that is being typed, or else opens the selected row."""
        if self.filter.has_focus:
            await self._take_typed_keys()
            self._close_filter()
        else:
            await self.action_act("enter")

    def action_view(self, index: int) -> None:
        """Goes to one of the main views. The application does that, since it may close this screen."""
        self.app.call_next(self.deck_app.jump_to, self.deck_app.views[index])

    def action_move(self, rows: int) -> None:
        """Moves the cursor."""
        self.table.move(rows)
        self.on_row_table_moved()

    def action_page(self, direction: int) -> None:
        """Moves the cursor by a screenful."""
        self.action_move(direction * max(1, self.table.size.height - 1))

    def on_row_table_moved(self) -> None:
        """Shows the details and the keys of the newly selected row."""
        self._hold_cursor()
        self._draw_selection()

    def _hold_cursor(self) -> None:
        """Keeps the cursor on its row from now on. Until the user has chosen one, it stays on the first."""
        if (row := self.table.selected) is not None:
            self.view.selected_key = self.view.key(row)

    def action_mark(self) -> None:
        """Marks or unmarks the selected row, and moves to the next."""
        if self.view.CAN_MARK and (row := self.table.selected) is not None:
            self.view.marked_keys ^= {self.view.key(row)}
            self.action_move(1)

    def action_filter(self) -> None:
        """Opens and focuses the filter."""
        self.filter.display = self.filter.can_focus = True
        self._view_row.display = False
        self.set_focus(self.filter)
        self.filter.has_focus = True
        self._draw_selection()

    def on_input_changed(self) -> None:
        """Applies the filter as it is typed."""
        if self.filter.value != self.view.filter_text:
            self.view.filter_text = self.filter.value
            self.view.selected_key = None
            self.draw()

    async def _take_typed_keys(self) -> None:
        """Waits for the filter to take the keys that were typed ahead, which a priority binding overtakes."""
        has_caught_up = asyncio.Event()
        if self.filter.call_later(has_caught_up.set):
            await has_caught_up.wait()
        self.on_input_changed()

    def _close_filter(self) -> None:
        if self.filter.display:
            self.set_focus(None)
            self.filter.has_focus = self.filter.can_focus = self.filter.display = False
            self._view_row.display = True
        self.draw()

    async def action_back(self) -> None:
        """Clears the filter, or else the marks, or else goes back."""
        view = self.view
        if self.filter.has_focus or view.filter_text:
            await self._take_typed_keys()
            self._hold_cursor()
            self.filter.value = view.filter_text = ""
            self._close_filter()
        elif view.marked_keys:
            view.marked_keys.clear()
            self.draw()
        elif self._is_drilled_down:
            await self.app.pop_screen()
        else:
            self.show_view(self.deck_app.views[0])

    async def action_order(self) -> None:
        """Asks for the field to sort by."""
        from maxdeck.tui.screens.pickers import Item, ListPicker

        view = self.view
        usual = "(the usual order)"

        def take(name: str | None) -> None:
            if name:
                view.order = None if name == usual else Order(find_column(view, name).name)
                view.selected_key = None
                self.draw()

        names = [usual, *field_names(view)] if view.order else field_names(view)
        await self.app.push_screen(ListPicker("Sort by", [Item(name) for name in names]), take)

    def action_reverse(self) -> None:
        """Reverses the order, or sorts by the first column."""
        order = self.view.order or Order(self.view.columns()[0].name)
        self.view.order = order._replace(is_descending=not order.is_descending)
        self.view.selected_key = None
        self.draw()

    async def action_help(self) -> None:
        """Lists the keys."""
        from maxdeck.tui.screens.dialogs import Help

        actions = [Binding(action.key, "", tooltip=action.help) for action in self._actions()]
        keys = Help(
            {"The selected row": actions, "Lists": self.BINDINGS, "Everywhere": self.app.BINDINGS}, _FILTER_HELP
        )
        await self.app.push_screen(keys)


def _set_title(box: Drawing, title: Text) -> None:
    if box.border_title != title.markup:  # Setting it repaints the whole box.
        box.border_title = title
