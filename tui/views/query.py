"""Filters and sorts a view's rows.

A filter is a list of terms, all of which must hold: `word`, `!word`, or `name` followed by one of < <= > >= = != ~
and a value.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.tui.views.view import Column, Order, Row, View

_COMPARISON = re.compile(r"([^<>=!~\s]+)(<=|>=|!=|<|>|=|~)(.*)")
_SPACED_OPERATOR = re.compile(r"\s*(<=|>=|!=|<|>|=|~)\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ALIASES = {"lr": "learning_rate", "tag": "tags"}


@dataclass(frozen=True)
class Selection(Generic[Row]):
    """Holds the rows that pass a filter, in order, and the columns that the filter and the order name."""

    rows: Sequence[Row]
    named_columns: Sequence[Column[Row]]


def select(view: View[Row], text: str, order: Order | None) -> Selection[Row]:
    """Applies a filter and an order. Raises an InputError for an unknown name or a bound that is no number."""
    rows = view.rows()
    named: dict[str, Column[Row]] = {}
    for term in _SPACED_OPERATOR.sub(r"\1", text).split():
        if match := _COMPARISON.fullmatch(term):
            column = find_column(view, match[1])
            named[column.name] = column
            holds = _comparison(match[2], match[3])
            rows = [row for row in rows if holds(column.value(row))] if match[3] else rows
        elif word := term.removeprefix("!").lower():
            searched = [column.value for column in view.columns() if not column.is_number]
            is_wanted = not term.startswith("!")
            rows = [row for row in rows if _mentions(row, searched, word) == is_wanted]
    if order:
        column = find_column(view, order.name)
        named[column.name] = column
        rows = sorted_rows(rows, column.value, is_descending=order.is_descending)
    return Selection(rows, [*named.values()])


def field_names(view: View[Row]) -> list[str]:
    """Returns every name that a filter or an order can use."""
    names = dict.fromkeys([*(column.name for column in view.columns()), *view.other_fields()])
    return [*names, *(alias for alias, name in _ALIASES.items() if name in names)]


def find_column(view: View[Row], name: str) -> Column[Row]:
    """Returns the column of a field, which need not be among those shown by default."""
    name = _ALIASES.get(name, name)
    if column := next((column for column in view.columns() if column.name == name), None):
        return column
    fields = view.other_fields()
    for each in (name, name.replace("_", "/", 1)):  # As eval_loss for eval/loss.
        if each in fields:
            return Column(each, partial(_other_value, view, each), least_width=12)
    raise InputError(f"No field is called {name}.{did_you_mean(name, field_names(view))}")


def sorted_rows(rows: Sequence[Row], value_of: Callable[[Row], Any], *, is_descending: bool) -> list[Row]:
    """Sorts rows by a value, with numbers as numbers. Rows without one, or with NaN, are last either way."""
    ranked: list[tuple[tuple[bool, float, str], Row]] = []
    unranked = []
    for row in rows:
        value = value_of(row)
        number = _number(value)
        if value in (None, "", []) or (number is not None and math.isnan(number)):
            unranked.append(row)
        else:
            ranked.append(((True, 0, str(value).lower()) if number is None else (False, number, ""), row))
    ranked.sort(key=operator.itemgetter(0), reverse=is_descending)
    return [*(row for _, row in ranked), *unranked]


def _other_value(view: View[Row], name: str, row: Row) -> Any:
    return view.other_value(row, name)


def _mentions(row: Row, searched: Sequence[Callable[[Row], Any]], word: str) -> bool:
    values = (value_of(row) for value_of in searched)
    texts = (" ".join(_texts(value)) if isinstance(value, list | tuple) else value for value in values if value)
    return word in " ".join(map(str, texts)).lower()


def _texts(value: Any) -> list[str]:
    """Returns a value in lower case, or each item of a list."""
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [str(item).lower() for item in items]


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return None


def _comparison(symbol: str, wanted: str) -> Callable[[Any], bool]:
    bound = _number(wanted.removesuffix("%"))
    if bound is not None and wanted.endswith("%"):
        bound /= 100
    if symbol in _ORDERINGS and wanted and bound is None:
        raise InputError(f"{symbol} needs a number after it, and {wanted} is none.")

    def holds(value: Any) -> bool:
        number = _number(value)
        if symbol in _ORDERINGS:
            return number is not None and bound is not None and _ORDERINGS[symbol](number, bound)
        if symbol == "~":
            return any(wanted.lower() in text for text in _texts(value))
        is_equal = wanted.lower() in _texts(value) or (number is not None and number == bound)
        return is_equal == (symbol == "=")

    return holds
