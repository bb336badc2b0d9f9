"""Looks up a row's fields by name, and records how each was used. A ValueError says what is wrong with the row."""

import ast
import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from maxdeck.engine.data.chat import layouts
from maxdeck.engine.errors import short_list
from maxdeck.engine.notices import notice

UNUSED = "unused"
FIELDS_NOTICE = "Fields of "  # It starts the notice of how a data set's fields are used.
# Three words, or a phrase in a script that is written without spaces.
_FREE_TEXT = re.compile(r"(?:(?<!\S)\S*?[^\W\d]\S*+\s++(?:[\W\d]++\s)*){2}\S|[\u0e00-\u0eff\u3040-\u9fff]{6}")


@lru_cache(1024)
def normalized(name: str) -> str:
    """Returns a field's name in lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def is_missing(value: Any) -> bool:
    """Returns whether a value is null, NaN or empty. A table from pandas or Excel may spell NaN as text."""
    if isinstance(value, str):
        return value.strip() in ("", "nan", "NaN", "#N/A")
    return value is None or value != value or (isinstance(value, list | dict) and not value)


def nested(value: Any) -> Any:
    """Parses a list or object that a table holds as JSON or as Python's repr. Other values are returned as they are."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        with_commas = re.sub(r"(?<=[}'\"])\n +(?=[{'\"])", ", ", value.strip())  # NumPy prints arrays without them.
        if "' '" not in with_commas or "', '" in with_commas:  # Python would join strings that no comma separates.
            return json.loads(json.dumps(ast.literal_eval(with_commas)))
    return value


def texts_in(value: Any) -> Iterator[str]:
    """Yields every string in a value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from texts_in(inner)


def is_free_text(text: str) -> bool:
    """Returns whether a text reads as prose, and not as a label or an id."""
    return bool(_FREE_TEXT.search(text[:1000]))


def shown(value: Any) -> str:
    """Returns the start of a value's repr, for an error message."""
    return repr(value)[:40]


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _is_metadata(name: str) -> bool:
    return normalized(name) in layouts.METADATA or normalized(name).endswith(("_id", "_url"))


def _spaced_evenly(text: str) -> str:
    return " ".join(text.split())


class Fields:
    """Holds one row. `uses` maps each field that was taken to the part of the example that it became."""

    def __init__(self, row: Mapping[str, Any], ignored: Sequence[str] = ()) -> None:
        self.row = dict(row)
        self.uses: dict[str, str] = {}
        self.ignored = ignored  # The value of ignored_columns, which an error's fix has to repeat.
        self._names = {normalized(name): name for name in row}
        self._names |= {name: name for name in row}

    def name(self, wanted: str) -> str | None:
        """Returns the row's own spelling of a field, or None if it is absent or null. An empty one counts."""
        found = self._names.get(wanted) or self._names.get(normalized(wanted))
        return found if found is not None and self.row[found] is not None else None

    def filled(self, wanted: Iterable[str]) -> list[str]:
        """Returns those of the wanted fields that hold something and have not been taken."""
        found = (self._names[name] for name in wanted if name in self._names)
        return [name for name in found if name not in self.uses and not is_missing(self.row[name])]

    def empty(self, wanted: Iterable[str]) -> list[str]:
        """Returns those of the wanted fields that the row has, and that hold nothing."""
        return [self._names[name] for name in wanted if name in self._names and is_missing(self.row[self._names[name]])]

    def take(self, name: str, use: str) -> Any:
        """Returns a field's value, and records its use."""
        self.uses[name] = use
        return self.row[name]

    def take_first(self, wanted: Iterable[str], use: str) -> Any:
        """Takes the first of the wanted fields that is filled. Returns None if there is none."""
        return next((self.take(name, use) for name in self.filled(wanted)), None)

    def hide(self, names: Iterable[str]) -> None:
        """Stops these fields from being found by name, so that they stay unused."""
        hidden = {*names}
        self._names = {spelling: own for spelling, own in self._names.items() if normalized(own) not in hidden}

    def unpack(self, name: str, inner: Mapping[str, Any]) -> None:
        """Puts the keys of a nested object in its field's place."""
        del self.row[name]
        self._names = {spelling: own for spelling, own in self._names.items() if own != name}
        for key, value in inner.items():
            self.row[f"{name}.{key}"] = value
            self._names[normalized(key)] = self._names[f"{name}.{key}"] = f"{name}.{key}"

    def expected(self, wanted: str, fix: str) -> ValueError:
        """Returns the error for a row that lacks what is `wanted`. It lists the fields that the row has."""
        present = short_list(name for name, value in self.row.items() if value is not None)
        return ValueError(f"expected {wanted}, but found {present or 'no field'}. Fix the row, or {fix}")

    def require_no_lost_text(self, among: Collection[str] | None = None, *, any_text: bool = False) -> None:
        """Refuses an unused field whose free text appears nowhere in the used ones.

        `among` limits the check to those fields. With `any_text`, a single word counts too.
        """
        is_text = _has_letters if any_text else is_free_text
        lost: dict[str, str] = {}
        for name in self.row if among is None else among:
            if name not in self.uses and not _is_metadata(name):
                texts = filter(is_text, texts_in(nested(self.row[name])))
                if text := next(filterfalse(self._is_repetition, texts), None):
                    lost[name] = text
        if lost:
            name, text = next(iter(lost.items()))
            ignored = ",".join([*self.ignored, *lost])
            raise ValueError(
                f"the field {name} holds text that the model would never see: {shown(text)}. To use it, name it in "
                f"train_data_columns or row_template. To leave it out, set {shlex.quote(f'ignored_columns={ignored}')}"
            )

    def _is_repetition(self, text: str) -> bool:
        """Returns whether a text is within the used fields, or joins them all, as Alpaca's `text` does."""
        values = (self.row[name] for name in self.uses.keys() & self.row.keys())
        used = [_spaced_evenly(each) for value in values for each in (*texts_in(value), *texts_in(nested(value)))]
        text = _spaced_evenly(text)
        return any(text in each for each in used) or (len({*used}) > 1 and all(each in text for each in used))


class FieldReport:
    """Tells the user how each field is used: once for the surveyed rows, and then for each new unused field."""

    def __init__(self) -> None:
        self._uses: dict[str, list[str]] = {}
        self._data_set = ""

    def add(self, name: str, use: str) -> None:
        """Records one use of a field. After the report, a newly unused field gives a notice."""
        uses = self._uses.setdefault(name, [])
        if use in uses:
            return
        uses.append(use)
        if self._data_set and use == UNUSED:
            notice(f"In {self._data_set}, the field {name} of some rows is unused.")

    def add_row(self, fields: Fields) -> None:
        """Records the uses of all of a row's fields. Empty fields do not count as unused."""
        for name, value in fields.row.items():
            if name in fields.uses or not is_missing(value):
                self.add(name, fields.uses.get(name, UNUSED))
        for name in fields.uses.keys() - fields.row.keys():
            self.add(name, fields.uses[name])

    def tell(self, data_set: str) -> None:
        """Gives the notice that lists the used and unused fields of a data set."""
        used = [f"{name} → {use}" for name, uses in self._uses.items() for use in uses if use != UNUSED]
        unused = [
            f"{name} (in some rows)" if len(uses) > 1 else name for name, uses in self._uses.items() if UNUSED in uses
        ]
        notice(f"{FIELDS_NOTICE}{data_set}: {short_list(used, 40)}. Unused: {short_list(unused, 40) or 'none'}.")
        self._data_set = data_set
