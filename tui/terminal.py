"""Detects what the terminal can show and whether it is still connected. It works before Textual is imported."""

import os
import select
import sys
import unicodedata
from dataclasses import dataclass
from typing import TextIO

_LOOKALIKES = {"─╌▔": "-", "━═": "=", "┄╸╺·": ".", "│┃▏▕▊▎▌▐": "|", "┊": ":", "┌┐└┘├┤┬┴┼╭╮╰╯": "+", "…": "~"}
_LOOKALIKES |= {"←": "<", "→❯⏎▶": ">", "↑": "^", "↓▼": "v", "█■": "#", "🔎": "> "}  # noqa: RUF001
_ASCII = {ord(fancy): plain for group, plain in _LOOKALIKES.items() for fancy in group}
_ASCII |= dict(zip(map(ord, "▁▂▃▄▅▆▇"), "_.:;+*%", strict=True))


@dataclass(frozen=True)
class DisplayOptions:
    """Holds the display options that all screens share."""

    is_readonly: bool = False
    has_mouse: bool = True
    is_ascii: bool = False
    is_light: bool = False


def is_interactive() -> bool:
    """Returns whether a user can be asked questions. It checks stderr, where Textual and the wizards draw."""
    return sys.stdin.isatty() and sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def needs_ascii(stream: TextIO) -> bool:
    """Returns whether the terminal or the stream's encoding cannot show Unicode."""
    locale = os.environ.get("LC_ALL") or ""  # Python writes UTF-8 in the C locale, whatever the terminal reads.
    is_old = os.environ.get("TERM", "").startswith(("linux", "vt")) or locale in ("C", "POSIX")
    return is_old or "utf" not in (stream.encoding or "utf-8").lower()


def seems_light() -> bool:
    """Returns whether COLORFGBG reports a light background."""
    return os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")


def as_ascii(text: str) -> str:
    """Replaces each non-ASCII character with ASCII of the same width."""
    if text.isascii():
        return text
    from rich.cells import cell_len

    def plain(character: str) -> str:
        base = unicodedata.normalize("NFD", character)[0]
        return base if base.isascii() else "?" * cell_len(character)

    return "".join(map(plain, text.translate(_ASCII)))


def has_hung_up() -> bool:
    """Returns whether stdin has hung up. SSH can drop with no signal, and Textual would then spin on its input."""
    poller = select.poll()
    poller.register(0, select.POLLHUP | select.POLLERR)
    return any(flags & (select.POLLHUP | select.POLLERR) for _, flags in poller.poll(0))


def tune_for_slow_links() -> None:
    """Lowers the frame rate and turns off animations, for slow links. Call it before importing Textual."""
    for name, value in (("TEXTUAL_FPS", "20"), ("TEXTUAL_ANIMATIONS", "none"), ("ESCDELAY", "30")):
        os.environ.setdefault(name, value)
