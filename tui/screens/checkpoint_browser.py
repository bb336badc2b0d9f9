"""Defines the screen of `maxdeck inspect --tui`: a tree of tensors, with search, details, histograms and a diff."""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.screen import Screen
from textual.widgets import DataTable, Input, Tree
from textual.widgets.tree import TreeNode

from maxdeck.engine.checkpoints.listing import Listing, TensorEntry
from maxdeck.engine.checkpoints.reader import indices
from maxdeck.engine.checkpoints.statistics import Difference, Statistics, statistics
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import count, one_line, size
from maxdeck.tui.background import in_background
from maxdeck.tui.render import tensors
from maxdeck.tui.render.figures import bar
from maxdeck.tui.render.table import shortened_string
from maxdeck.tui.render.tensors import Node
from maxdeck.tui.screens.dialogs import Help
from maxdeck.tui.widgets.drawing import Page
from maxdeck.tui.widgets.key_hints import KeyHints
from maxdeck.tui.widgets.pane import FILTER_KEYS, Filter
from maxdeck.tui.widgets.tensor_tree import TensorTree

AUTO_READ_BYTES = 2**26
_DIFF_FIXED_WIDTH = 29  # The two columns of numbers, the padding, the border and the scroll bar.


class Browser(Screen[None]):
    """Shows a checkpoint's tensors, and reads the statistics of small ones as the cursor reaches them."""

    AUTO_FOCUS = "Tree"
    BINDINGS = [
        *FILTER_KEYS,
        Binding("escape", "back", "back", tooltip="Clear the filter, or else go back to the screen that opened this"),
        Binding("s", "measure", "stats", tooltip="Read the values of a large tensor, or of all below a branch"),
        Binding(
            "d", "toggle_diff", "diff", priority=True, tooltip="The differences from the model given by --diff, or back"
        ),
        Binding("question_mark", "help", "help", tooltip="This list. Enter or Space opens a branch"),
    ]

    def __init__(self, listing: Listing, wanted: str = "", differences: Sequence[Difference] | None = None) -> None:
        super().__init__()
        self.listing = listing
        self.wanted = wanted
        self.differences = differences
        self.shown: Node | None = None
        self.measured: dict[tuple[str, ...], Statistics | str] = {}  # A string says why there are none.

    def compose(self) -> ComposeResult:
        """Yields the tree, the details page, the diff table and the filter."""
        with Container(id="browsing"):
            yield TensorTree(Text(one_line(self.listing.name)))
            yield Page(id="details")
        yield DataTable(cursor_type="row")
        yield Filter("Part of a key; * and ? are wildcards")
        yield KeyHints()

    def on_mount(self) -> None:
        """Fills the tree and the table, and starts on the diff if there is one."""
        self.query_one(Tree).guide_depth = 2
        self.query_one(Filter).set_class(bool(self.wanted), "open").value = self.wanted
        self.query_one(DataTable).border_title = "Differences, the largest first"
        self.fill()
        self.show_diff(self.differences is not None)

    def fill(self) -> None:
        """Rebuilds the tree and the diff table from the tensors that match the filter."""
        entries = [entry for entry in self.listing.entries if tensors.matches(entry.key, self.wanted)]
        tree = self.query_one(Tree).clear()
        tree.root.data = Node(self.listing.name, entries, tensors.folded(entries))
        tree.border_title = f"{len(entries):,} of {len(self.listing.entries):,} tensors"
        self.grow(tree.root)
        tree.root.expand()
        tree.cursor_line = 0
        self.show(tree.root.data)
        self.fill_differences()

    def fill_differences(self) -> None:
        """Rebuilds the diff table for the screen's width. Any spare width goes to bars for the relative differences."""
        differences = [each for each in self.differences or () if tensors.matches(each.name, self.wanted)]
        rows = [*map(tensors.difference_cells, differences)]
        room = self.app.size.width - _DIFF_FIXED_WIDTH - max((cell_len(note) for *_, note in rows), default=0)
        name_width = max(min(max((cell_len(name) for name, *_ in rows), default=0), room), 20)
        relative = [each.relative if each.relative and math.isfinite(each.relative) else 0 for each in differences]
        largest = max(relative, default=0) or 1
        table = self.query_one(DataTable)
        cursor = table.cursor_row
        table.clear(columns=True)
        last_width = max(self.app.size.width - _DIFF_FIXED_WIDTH - name_width, 1)
        for title, width in (("tensor", name_width), ("max abs", 9), ("relative", 9), ("", last_width)):
            table.add_column(title, width=width)
        for (name, absolute, ratio, note), share in zip(rows, relative, strict=True):
            last = Text(note) if note else bar(share / largest, last_width, "cyan")
            table.add_row(Text(shortened_string(name, name_width)), Text(absolute), Text(ratio), last)
        table.move_cursor(row=cursor)

    def on_resize(self) -> None:
        """Fits the diff table to the new width."""
        self.fill_differences()

    def grow(self, branch: TreeNode[Node]) -> None:
        """Adds a branch's descendants. Folded layers are listed one by one only when they are opened."""
        assert branch.data
        for node in branch.data.children:
            child = branch.add(Text(node.label), node, allow_expand=len(node.entries) > 1)
            if node.children:
                self.grow(child.expand() if node.has_weights or self.wanted else child)

    def on_tree_node_expanded(self, event: Tree.NodeExpanded[Node]) -> None:
        """Lists the individual tensors of a folded leaf when it is first opened."""
        node = event.node.data
        if node and not event.node.children:
            for entry in sorted(node.entries, key=lambda entry: indices(entry.key)):
                event.node.add_leaf(Text(one_line(entry.key)), Node(entry.key, [entry]))

    def on_tree_node_highlighted(self, event: Tree.NodeHighlighted[Node]) -> None:
        """Shows the details of the node under the cursor."""
        if event.node.data:
            self.show(event.node.data)

    def show(self, node: Node) -> None:
        """Shows a node's details, and starts reading its values if it is a small leaf."""
        self.shown = node
        if not node.children and node.entries and node.bytes <= AUTO_READ_BYTES:
            self.action_measure()
        self.query_one("#details", Page).show(partial(self.details, node))

    def action_measure(self) -> None:
        """Starts reading the current node's values, unless they have been read."""
        node = self.shown
        if node and node.entries and _keys(node) not in self.measured:
            self.measured[_keys(node)] = "Reading..."
            self.run_worker(self.measure(node))
            self.show(node)

    async def measure(self, node: Node) -> None:
        """Computes a node's statistics in the background, and gives up if the cursor moves away."""

        def values() -> Iterator[Any]:
            for key in _keys(node):
                for chunk in self.listing.values(key):
                    if self.shown is not node:
                        raise _CursorMovedError
                    sizes.append(chunk.size)
                    yield chunk

        def show_progress() -> None:
            if self.shown is node:
                self.measured[_keys(node)] = f"Reading... {count(sum(sizes))} values so far."
                self.show(node)

        sizes: list[int] = []
        timer = self.set_interval(0.5, show_progress)
        try:
            self.measured[_keys(node)] = await in_background(partial(statistics, values))
        except _CursorMovedError:
            del self.measured[_keys(node)]
        except (InputError, OSError) as error:
            self.measured[_keys(node)] = one_line(error)
        timer.stop()
        if self.shown and self.is_attached:
            self.show(self.shown)

    def details(self, node: Node, width: int, height: int) -> RenderableType:
        """Renders a node's facts and, once they are read, its statistics and histogram."""
        is_root = node is self.query_one(Tree).root.data
        rows = tensors.facts(self.listing) if is_root and not self.wanted else _facts(node)
        if node.children:
            rows |= {part: size(sums["bytes"]) for part, sums in tensors.totals(node.entries).items()}
        found = self.measured.get(_keys(node), "Press s to read its values." if node.entries else "")
        if isinstance(found, str):
            largest = _largest(node, width, height - len(rows) - 5) if node.children and width > 60 else []
            return Group(_grid(rows), Text(f"\n{found}", "dim"), *largest)
        cells = tensors.statistics_cells(found)
        stretch = max(1, width // len(found.histogram))
        alarm = "bold red" if found.nan or found.inf else ""
        rows |= {"mean, std": f"{cells['mean']}, {cells['std']}"}
        table = _grid(rows)
        table.add_row("NaN, inf", Text(f"{found.nan:,}, {found.inf:,}", alarm))
        lines = tensors.bars([n for n in found.histogram for _ in range(stretch)], max(3, height - len(rows) - 4))
        scale = cells["min"] + cells["max"].rjust(len(lines[0]) - len(cells["min"]))
        return Group(table, *(Text(line, "cyan", no_wrap=True) for line in ("", *lines)), Text(scale, no_wrap=True))

    def show_diff(self, is_shown: bool) -> None:
        """Shows and focuses either the diff table or the tree."""
        self.query_one(DataTable).display = is_shown
        self.query_one("#browsing").display = not is_shown
        self.set_focus(self.query_one(DataTable if is_shown else Tree))

    def action_toggle_diff(self) -> None:
        """Switches between the tree and the diff table."""
        self.show_diff(not self.query_one(DataTable).display)

    def action_filter(self) -> None:
        """Opens and focuses the filter."""
        self.set_focus(self.query_one(Filter).add_class("open"))

    def action_clear_filter(self) -> None:
        """Clears and closes the filter."""
        self.query_one(Filter).remove_class("open").value = ""
        self.show_diff(self.query_one(DataTable).display)

    def on_input_changed(self, event: Input.Changed) -> None:
        """Applies the filter as it is typed."""
        if event.value != self.wanted:
            self.wanted = event.value
            self.fill()
            self.refresh_bindings()

    def on_input_submitted(self) -> None:
        """Returns the focus to the tree or the table, and keeps the filter."""
        self.show_diff(self.query_one(DataTable).display)

    def action_back(self) -> None:
        """Returns to the screen below."""
        self.dismiss()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Offers Esc for clearing a filter, or else for going back, and the diff only if there is one."""
        is_filtered = bool(self.wanted) or isinstance(self.focused, Filter)
        offered = {
            "clear_filter": is_filtered,
            "back": not is_filtered and self in self.app.screen_stack[2:],
            "toggle_diff": self.differences is not None,
        }
        return offered.get(action, True)

    def action_help(self) -> None:
        """Shows the list of keys."""
        self.app.push_screen(Help({"Tensors": self.BINDINGS, "Anywhere": self.app.BINDINGS}))


class _CursorMovedError(Exception):
    """Signals that the cursor has left the tensor that is being read."""


def _keys(node: Node) -> tuple[str, ...]:
    return tuple(entry.key for entry in node.entries)


def _facts(node: Node) -> dict[str, str]:
    rows = {"tensors": f"{len(node.entries):,}"}
    if node.entries and not node.children:
        first: TensorEntry = node.entries[0]
        rows = {"key": one_line(first.key)} if len(node.entries) == 1 else rows
        rows |= {"shape": str(first.shape), "dtype": first.dtype, "sharding": first.sharding or "whole"}
    return rows | {"parameters": count(sum(entry.parameters for entry in node.entries)), "bytes": size(node.bytes)}


def _largest(node: Node, width: int, height: int) -> list[Text]:
    """Renders as many of a branch's largest tensors as fit, with bars for their sizes."""
    entries = heapq.nlargest(max(height, 0), node.entries, key=lambda entry: entry.bytes)
    bar_width = width - 55
    name_width = width - bar_width - 11
    lines = [Text("\nThe largest tensors", "dim")]
    for entry in entries:
        name = set_cell_size(shortened_string(one_line(entry.key), name_width), name_width)
        share = bar(entry.bytes / (entries[0].bytes or 1), bar_width, "cyan")
        lines.append(Text.assemble(name, f" {size(entry.bytes):>9} ", share))
    return lines if entries else []


def _grid(rows: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in rows.items():
        table.add_row(Text(name), Text(value))
    return table
