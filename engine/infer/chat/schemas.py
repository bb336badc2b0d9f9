"""Reads JSON Schemas, for the syntaxes that do not write a tool's arguments as JSON."""

import json
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_MAX_DEPTH = 8  # References may form a cycle.


def type_of(value: Any) -> str:
    """Returns the JSON Schema type of a value."""
    return TYPES.get(type(value), "null")


def properties(schema: Schema) -> dict[str, Any]:
    """Returns the schemas of an object's properties by name, including any that are only listed as required."""
    given = schema.get("properties")
    found = dict(given) if isinstance(given, dict) else {}
    return found | {name: {} for name in required(schema) if name not in found}


def required(schema: Schema) -> list[str]:
    """Returns the names of an object's required properties."""
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def variants(schema: Any, root: Schema, depth: int = 0) -> Iterator[Schema]:
    """Yields a schema's alternatives, with references followed. Each has one `type`, and an enum's has a `const`."""
    if depth > _MAX_DEPTH:
        return
    match schema:
        case {"$ref": str(reference)}:
            yield from variants(_referenced(reference, root), root, depth + 1)
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": [_] as options}:
            for option in options:
                yield from variants(option, root, depth + 1)
        case {"const": value}:
            yield {"type": type_of(value), "const": value}
        case {"enum": list(values)}:
            yield from ({"type": type_of(value), "const": value} for value in values)
        case {"type": str()}:
            yield schema
        case {"type": list(kinds)}:
            yield from (schema | {"type": str(kind)} for kind in kinds)
        case {"properties": _}:
            yield schema | {"type": "object"}
        case dict():
            yield from (schema | {"type": kind} for kind in _ANY_TYPE)
        case True:
            yield from variants({}, root)


def standalone(schema: Schema, root: Schema) -> Schema:
    """Returns a part of a schema with the root's definitions, so that its references still resolve."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    return {key: root[key] for key in ("$defs", "definitions") if key in root} | schema


def _referenced(reference: str, root: Schema) -> Any:
    base, *keys = reference.split("/")
    found: Any = root if base == "#" else None
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found
