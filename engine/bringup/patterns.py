"""Expresses which layers have a feature in terms of config keys, so that the model's other sizes work too."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from maxdeck.engine.bringup.recipes import CallCode, evaluated
from maxdeck.engine.bringup.tiny_model import TinyModel


def _conditions(tiny_model: TinyModel, count: int) -> Iterator[str]:
    """Yields candidate conditions on `index`, as code. The config's own lists come first, and a fixed period last."""
    lists = {key: x for key, x in tiny_model.config.items() if isinstance(x, list) and x and "token" not in key}
    for key, values in lists.items():
        if len(values) == count and all(type(x) in (str, int, bool) for x in values):
            kinds = [*dict.fromkeys(values)]
            yield from (f'hf.per_layer("{key}", None, {kinds!r})[index] == {kind!r}' for kind in kinds)
    simple = [f'index in hf.get("{key}", [])' for key in lists]
    for key in (
        key
        for key, x in tiny_model.config.items()
        if type(x) is int and re.search("layer|step|interval|first|freq|pattern", key)
    ):
        value = f'hf.get("{key}", 0)'
        if not re.search("step|interval|freq|pattern", key):
            simple += [f"index >= {value}", f"index <= {value}"]
        elif tiny_model.config[key] > 0:
            simple += [f"(index + 1) % {value} == 0", f"index % {value} == 0"]
    simple += [f"not {condition}" for condition in simple]
    yield from simple
    yield from (f"{one} and {other}" for n, one in enumerate(simple) for other in simple[:n])
    yield from (f"index % {period} == {place}" for period in range(2, count // 2 + 1) for place in range(period))


def explain_by_condition(values: Sequence[Any], tiny_model: TinyModel) -> tuple[Any, str, Any] | None:
    """Explains a value that takes two forms across layers. Returns (one form, its condition, the other), or None."""
    kinds = [value for n, value in enumerate(values) if value not in values[:n]]
    for condition in _conditions(tiny_model, len(values)) if len(kinds) == 2 else ():
        holds = evaluated(f"[{condition} for index in range({len(values)})]", tiny_model)
        for one, other in (kinds, kinds[::-1]):
            if holds == [value == one for value in values]:
                return one, condition, other
    return None


def merged(calls: Sequence[CallCode], tiny_model: TinyModel, conditions: dict[str, str]) -> CallCode | None:
    """Merges the layers' calls into one with conditional keywords, or returns None if that is not possible.

    Each condition that it uses is added to `conditions`, with a variable name.
    """
    keywords = {}
    for name in dict.fromkeys(name for call in calls for name in call.keywords):
        values = [call.keywords.get(name) for call in calls]
        if all(value == values[0] for value in values):
            keywords[name] = values[0]
            continue
        found = explain_by_condition(values, tiny_model)
        if not found or any(isinstance(value, CallCode) for value in values):
            return None
        one, other = (value or _DEFAULTS.get(name, "None") for value in found[::2])
        keywords[name] = f"{one} if {conditions.setdefault(found[1], f'picks_{name}')} else {other}"
    return calls[0]._replace(keywords=keywords)


_DEFAULTS = {"scale": "dim**-0.5", "size": '"intermediate_size"', "norms_before": "True", "branch_scale": "1.0"}
