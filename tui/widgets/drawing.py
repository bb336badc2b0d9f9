"""Defines the widgets that show what `tui/render` draws. They repaint only the lines that have changed."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from rich.console import RenderableType
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

Draw = Callable[[int, int], RenderableType]  # From a width and a height.


class Drawing(ScrollView, can_focus=False):
    """Shows the result of a function of the widget's width and height."""

    is_following = False  # Whether to keep the last line in view.

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._draw: Draw | None = None
        self._key: object = None
        self._drawn_size = Size(0, 0)
        self._strips: list[Strip] = []

    def show(self, draw: Draw, key: object = None) -> None:
        """Sets the drawing function and redraws, unless `key` equals the previous key, which means no change."""
        if key is None or key != self._key:
            self._draw = draw
            self._key = key
            self._redraw()

    def on_resize(self) -> None:
        """Redraws if the content area has a new size."""
        if self.scrollable_content_region.size != self._drawn_size:
            self._redraw()

    def _redraw(self) -> None:
        width, height = self._drawn_size = self.scrollable_content_region.size
        if self._draw is None or width <= 0:
            return
        options = self.app.console.options.update(width=width, height=None, markup=False, highlight=False)
        lines = self.app.console.render_lines(self._draw(width, height), options, pad=False)
        before = self._strips
        self._strips = [Strip(line).simplify() for line in lines]
        size = Size(width, len(lines))
        if self.virtual_size != size:
            self.virtual_size = size
            if self.styles.height and self.styles.height.is_auto:
                self.refresh(layout=True)
        for y, (old, new) in enumerate(zip_longest(before, self._strips)):
            if old != new:
                self.refresh_line(y)
        if self.is_following:
            self.scroll_end(animate=False, x_axis=False, force=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        """Returns the number of drawn lines, for `height: auto`."""
        return max(len(self._strips), 1)

    def render_line(self, y: int) -> Strip:
        """Returns the visible line at `y`, padded to the widget's width."""
        y = y + self.scroll_offset.y
        width = self.scrollable_content_region.width
        style = self.rich_style
        return (
            self._strips[y].apply_style(style).adjust_cell_length(width, style)
            if y < len(self._strips)
            else Strip.blank(width, style)
        )


class Page(Drawing, can_focus=True):
    """Shows a drawing that may be longer than the screen, and scrolls."""
