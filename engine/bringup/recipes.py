"""Represents a part of a model as the Python code that builds its shape. The code that is tried is the code written.

Only maxdeck writes that code: a config supplies only key names, which are identifiers, and values, which go through
`repr`.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from maxdeck.engine.bringup.tiny_model import TinyModel
from maxdeck.engine.layers.attention.mla import LatentShape
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.weight_maps.table import Row

NAMES = {
    x.__name__: x
    for x in (AttentionShape, ExpertsShape, LatentShape, MlpShape, NormShape, Rotary, RouterShape, replace)
}
HEAD_DIM = 'hf.get("head_dim", norm.size // hf.get("num_attention_heads"))'


class CallCode(NamedTuple):
    """Holds a function call as source code. A keyword's value is code or another call, and None leaves it out."""

    function: str
    arguments: tuple[str, ...]
    keywords: Mapping[str, Any]

    def code(self, indent: int = 0, used: int = 0) -> str:
        """Formats the call on one line, or on several if it does not fit after the `used` columns."""

        def parts(inner: int) -> list[str]:
            values = (
                (name, x.code(inner, inner + len(name) + 2) if isinstance(x, CallCode) else x)
                for name, x in self.keywords.items()
            )
            return [*self.arguments, *(f"{name}={value}" for name, value in values if value is not None)]

        flat = f"{self.function}({', '.join(parts(-10_000))})"
        if used + len(flat) <= 120:
            return flat
        lines = "".join(f"{' ' * (indent + 4)}{part},\n" for part in parts(indent + 4))
        return f"{self.function}(\n{lines}{' ' * indent})"


class Recipe(NamedTuple):
    """Holds the call that builds a part's shape, and the weight table rows for that part."""

    call: CallCode
    rows: tuple[Row, ...]  # Names are relative to a layer.


def evaluated(code: CallCode | str, tiny_model: TinyModel, **names: Any) -> Any:
    """Evaluates generated code, with `hf` bound to the tiny model's config."""
    return eval(code.code() if isinstance(code, CallCode) else code, {**NAMES, "hf": tiny_model.hf, **names})


def combinations(options: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Yields every combination of options, most likely first. Each list must have its most likely value first."""
    picks = sorted(itertools.product(*(range(len(values)) for values in options.values())), key=sum)
    return ({name: values[n] for (name, values), n in zip(options.items(), pick, strict=True)} for pick in picks)


def number(key: str) -> str:
    """Returns the code that reads a numeric config key."""
    return f'hf.number("{key}")'


def as_code(value: float, tiny_model: TinyModel, norm: NormShape) -> str | None:
    """Returns code that computes a measured constant from the config, or None if no usual formula gives it."""
    keys = [number(key) for key in tiny_model.numbers("multipl|scal|cap")] + ["norm.size"]
    forms = ["1.0", *(form.format(key) for key in keys for form in ("{}", "1 / {}", "{} ** 0.5", "{} ** -0.5"))]
    forms += [f'{key} / hf.get("num_hidden_layers") ** 0.5' for key in keys]
    return next(
        (form for form in forms if math.isclose(evaluated(form, tiny_model, norm=norm), value, rel_tol=2e-4)), None
    )
