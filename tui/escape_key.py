"""Makes Esc act sooner.

A lone Esc is told from the start of a sequence by a short silence after it. Textual checks for that silence only when
its wait for input times out, which takes 100 ms whatever ESCDELAY says.
"""

import selectors
from types import SimpleNamespace

from textual import constants
from textual.drivers import linux_driver

_MARGIN_SECONDS = 0.005


class _PromptSelector(selectors.SelectSelector):
    """Waits only for ESCDELAY right after input, and as long as it is asked to otherwise."""

    _has_read = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(constants.ESCAPE_DELAY + _MARGIN_SECONDS if self._has_read else timeout)
        self._has_read = bool(ready)
        return ready


def shorten_escape_delay() -> None:
    """Gives Textual's terminal driver that selector. The driver has no option for its timeout."""
    vars(linux_driver)["selectors"] = SimpleNamespace(**vars(selectors) | {"SelectSelector": _PromptSelector})
