"""Defines a footer that lists the keys which apply now, and leaves out those that would be cut off."""

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events

from maxdeck.tui.terminal import DisplayOptions
from maxdeck.tui.widgets.drawing import Drawing

_ALWAYS_SHOWN = ("question_mark", "q")
_IN_WORDS = {"⏎": "enter", "←→": "left/right", "↑↓": "up/down"}  # Their ASCII lookalikes are other keys.
Hint = tuple[str, str, str]  # A key, how it is displayed, and what it does.


class KeyHints(Drawing):
    """Shows the active bindings in one line. The help and quit keys always stay, and a click presses a key."""

    DEFAULT_CSS = """
    KeyHints { height: 1; }
    KeyHints > .key-hints--key { color: $footer-key-foreground; text-style: bold; }
    """
    COMPONENT_CLASSES = {"key-hints--key"}

    def on_mount(self) -> None:
        """Starts following the screen's bindings."""
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._update())
        self._update()

    def on_click(self, event: events.Click) -> None:
        """Presses the clicked key."""
        if key := event.style.meta.get("key"):
            self.app.simulate_key(key)

    def _update(self) -> None:
        of_widgets: list[Hint] = []
        of_screen: list[Hint] = []
        kept: list[Hint] = []
        actions = set()
        # The app's module imports the screens that show this widget, so its class cannot be imported here.
        options = getattr(self.app, "display_options", DisplayOptions())
        for node, binding, _, _ in self.screen.active_bindings.values():
            if binding.show and binding.action not in actions:
                actions.add(binding.action)
                group = of_screen if node in (self.screen, self.app) else of_widgets
                display = self.app.get_key_display(binding)
                if options.is_ascii:
                    display = _IN_WORDS.get(display, display)
                hint = (binding.key, display, binding.description)
                (kept if binding.key in _ALWAYS_SHOWN else group).append(hint)
        style = self.get_component_rich_style("key-hints--key", partial=True)
        self.show(
            lambda width, _: _line(of_widgets, of_screen, kept, width, style), (of_widgets, of_screen, kept, style)
        )


def _line(of_widgets: list[Hint], of_screen: list[Hint], kept: list[Hint], width: int, key_style: Style) -> Text:
    """Renders the hints. While they are too wide, the longer of the first two groups loses one.

    A widget loses its first, which is inherited and so the most general. A screen loses its last.
    """
    groups = [of_widgets[::-1], [*of_screen]]

    def cells(hints: list[Hint]) -> int:
        return sum(cell_len(f"{display} {description}  ") for _, display, description in hints)

    while any(groups) and sum(map(cells, [*groups, kept])) > width + 2:
        max(groups, key=cells).pop()
    line = Text(no_wrap=True, overflow="crop")
    for key, display, description in (*reversed(groups[0]), *groups[1], *kept):
        click = Style.from_meta({"key": key})
        line.append(display, key_style + click).append(f" {description}", click).append("  ")
    return line
