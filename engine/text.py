"""Formats values as short text that is safe to print."""

import math
import re
import signal
from collections.abc import Callable
from typing import Any

# Control codes other than tab and newline, and the marks that reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Escapes control codes, so that names, data and model output cannot command a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def one_line(text: object) -> str:
    """Returns printable text with each run of whitespace as one space."""
    return " ".join(printable(text).split())


def with_finite_numbers(value: Any, stand_in: Callable[[float], Any]) -> Any:
    """Replaces each NaN and infinity in nested data with `stand_in`'s result, since strict JSON has neither."""
    if isinstance(value, dict):
        return {name: with_finite_numbers(inner, stand_in) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [with_finite_numbers(inner, stand_in) for inner in value]
    return stand_in(value) if isinstance(value, float) and not math.isfinite(value) else value


def count(number: float) -> str:
    """Formats a count with a suffix, as in 1.5B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def duration(seconds: float) -> str:
    """Formats seconds in the two largest units, as in 3h 05m."""
    minutes = int(seconds // 60)
    hours = int(seconds // 3600)
    days = int(seconds // 86400)
    if hours:
        return f"{days}d {hours % 24}h" if days else f"{hours}h {minutes % 60:02d}m"
    return f"{minutes}m {int(seconds % 60):02d}s" if minutes else f"{seconds:.0f}s"


def rounded_seconds(seconds: float, digits: int = 3) -> str:
    """Formats seconds to so many significant digits, as in 0.25s or 1,200s."""
    return f"{float(f'{seconds:.{digits}g}'):,g}s"


def size(number: float) -> str:
    """Formats bytes in binary units, as in 1.5 GiB."""
    power = next((power for power in (4, 3, 2, 1) if number >= 1000 * 1024 ** (power - 1)), 0)
    scaled = number / 1024**power
    return f"{scaled:.{3 if scaled < 999.5 else 4}g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def figure(number: float, digits: int = 4) -> str:
    """Formats any measured value in a few characters."""
    if 1e4 <= abs(number) < 1e15:
        power = int(math.log10(abs(number))) // 3
        return f"{number / 1000**power:.{max(digits - 1, 3)}g}{' kMBT'[power]}"
    text = f"{number:.{digits - 1}e}" if 0 < abs(number) < 1e-3 else f"{number:.{max(digits, 4)}g}"
    return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", text)


def describe_exit(code: int) -> str:
    """Describes how a process ended, from its return code."""
    hint = ", perhaps because it ran out of memory" if code == -signal.SIGKILL else ""
    return f"exited with {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
