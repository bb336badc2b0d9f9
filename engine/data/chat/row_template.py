"""Implements the key `row_template`: Jinja that turns a row of any layout into one of a known layout."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.data.chat.fields import Fields, is_missing, nested, normalized, texts_in
from maxdeck.engine.errors import InputError, first_line

_YAML_MAPPING = re.compile(r"\s*\{\s*\w+\s*:")
_JSON_SOURCE = re.compile(r'\s*(\{\s*"|\[\s*\{)')


class _Absent(StrictUndefined):
    """Stands for a field that the row lacks. It may be tested with `if`, but writing it is an error."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


class RowTemplate:
    """Compiles a mapping from new fields to Jinja, or one Jinja text that gives JSON or else `default_field`."""

    def __init__(self, source: str, default_field: str) -> None:
        environment = ImmutableSandboxedEnvironment(undefined=_Absent, keep_trailing_newline=True)
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
        environment.filters["fromjson"] = nested
        self._shape = _mapping_in(source) or source
        self._default_field = default_field
        try:
            sources = [*texts_in(self._shape)]
            self._compiled: dict[str, Template] = {text: environment.from_string(text) for text in sources}
            trees = [environment.parse(text) for text in sources]
        except TemplateError as error:
            raise InputError(f"row_template is not valid Jinja: {first_line(error)}. Fix it.") from error
        variables = {name for tree in trees for name in meta.find_undeclared_variables(tree)}
        self.reads = (variables - {"row"}) | {name for tree in trees for name in _keys_of_row(tree)}

    def apply(self, row: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns the new fields, and the names of the row's own that were read. A failure is a ValueError."""
        fields = Fields(row)
        names = {wanted: name for wanted in self.reads if (name := fields.name(wanted))}
        values = {wanted: row[name] for wanted, name in names.items() if row[name] == "" or not is_missing(row[name])}
        try:
            made = self._rendered(self._shape, values | {"row": {**row, **values}})
        except Exception as error:  # A template can raise any type.
            raise ValueError(
                f"row_template failed ({first_line(error)}). The row's fields are {', '.join(row)}. Fix either"
            ) from error
        if isinstance(made, str) and _JSON_SOURCE.match(str(self._shape)):
            made = nested(made)
            if isinstance(made, str):
                raise ValueError("row_template gave invalid JSON. Write each value as {{ field | tojson }}")
            made = {"messages": made} if isinstance(made, list) else made
        return made if isinstance(made, dict) else {self._default_field: made}, [*names.values()]

    def _rendered(self, shape: Any, variables: Mapping[str, Any]) -> Any:
        if isinstance(shape, dict):
            return {normalized(name): self._rendered(inner, variables) for name, inner in shape.items()}
        if isinstance(shape, list):
            return [self._rendered(inner, variables) for inner in shape]
        return self._compiled[shape].render(variables) if isinstance(shape, str) else shape


def _mapping_in(source: str) -> dict[str, Any] | None:
    if _YAML_MAPPING.match(source):
        return parse_yaml(source, "row_template", strict=True)
    with suppress(ValueError):
        found = json.loads(source, strict=False)
        if isinstance(found, dict):
            return found
    return None


def _keys_of_row(tree: nodes.Template) -> Iterator[str]:
    """Yields the fields that a template reads as `row["Long name"]` or `row.name`."""
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if isinstance(node, nodes.Getitem | nodes.Getattr) and getattr(node.node, "name", "") == "row":
            yield node.attr if isinstance(node, nodes.Getattr) else str(getattr(node.arg, "value", ""))
