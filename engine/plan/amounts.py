"""Parses the amounts that a user gives the planner as text."""

from maxdeck.engine.config.values import typed
from maxdeck.engine.errors import InputError

_SCALES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def token_count(text: str) -> float:
    """Parses a number of tokens, such as 300B or 2e12, or raises an InputError."""
    scale = _SCALES.get(text[-1:].lower())
    number = typed(text[:-1] if scale else text)
    if not _is_positive(number):
        raise InputError(f"{text} is not a number of tokens. Write it as 300B, 1.5T or 2e12.")
    return number * (scale or 1)


def price(text: str) -> float:
    """Parses the price of one chip for an hour, or raises an InputError."""
    number = typed(text)
    if not _is_positive(number):
        raise InputError(f"{text} is not a price. Give what one chip costs for an hour as a plain number, such as 2.5.")
    return float(number)


def whole_number(text: str) -> int:
    """Parses a positive whole number, or raises an InputError."""
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) > 0):
        raise InputError(f"{text} is not a positive whole number. Write one such as 4096, or leave it empty.")
    return int(text)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < 1e30
