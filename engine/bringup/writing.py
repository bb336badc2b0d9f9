"""Turns a fitted model into the text of its family's file, its preset and its test."""

import json
import pprint
import re
from collections.abc import Iterable, Mapping
from string import Template
from typing import Any

import yaml

from maxdeck import families, templates
from maxdeck.engine.bringup.fitting import Fit, Obstacle
from maxdeck.engine.bringup.patterns import explain_by_condition, merged
from maxdeck.engine.bringup.recipes import HEAD_DIM, CallCode
from maxdeck.engine.bringup.tiny_model import TinyModel
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.layers import block, decoder, mlp
from maxdeck.engine.layers.attention import mla, self_attention
from maxdeck.engine.layers.moe import experts
from maxdeck.engine.weight_maps import table
from maxdeck.engine.weight_maps.table import Row, Under, expand_braces

_SHARED_ROWS = {
    "hf_latent()": mla.hf_latent(),
    "HF_ATTENTION": self_attention.HF_ATTENTION,
    "HF_EXPERTS": experts.HF_EXPERTS,
    "HF_MLP": mlp.HF_MLP,
    "HF_NORMS": Under("", "", block.HF_NORMS),
    "HF_NORMS_AROUND": block.HF_NORMS_AROUND,
    "HF_ENDS": decoder.HF_ENDS,
}
_AXES = {
    mlp.TRANSPOSED: "TRANSPOSED",
    table.TO_HEADS: "TO_HEADS",
    table.FROM_HEADS: "FROM_HEADS",
    "mlp -> mlp": None,
    "": None,
}


def _filled(name: str, **values: Any) -> str:
    return Template((templates.FOLDER / "bringup" / f"{name}.txt").read_text()).substitute(values)


def literal(value: Any) -> str:
    """Formats a value as Python source, with double quotes for plain strings."""
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _single(rows: Iterable[Any]) -> list[tuple[Any, ...]]:
    """Returns rows as comparable tuples, with brace lists such as {q,k,v} expanded."""
    found = []
    for row in (row for row in rows if isinstance(row, Row)):
        theirs = expand_braces(row.theirs)
        ours = expand_braces(row.ours) if len(theirs) > 1 else [row.ours]
        found += [
            (*pair, _AXES.get(row.axes, literal(row.axes)), row.groups, row.beside, row.also)
            for pair in zip(ours, theirs, strict=True)
        ]
    return found


def _rows(rows: Iterable[Row], indent: int) -> str:
    """Formats weight table rows, and names a shared block's table in place of the rows that it covers.

    Only a shared table's first row for a parameter counts, since that is the one an export uses.
    """
    own = [*dict.fromkeys(_single(rows))]
    shared = list[str]()
    for name, under in _SHARED_ROWS.items():
        usual = _single(under.rows)
        firsts = [
            row
            for n, row in enumerate(usual)
            if all(row[0] != x[0] or x[4] for x in usual[:n]) and "{gate,up}" not in row[0]
        ]
        covered = [row for row in own if row in firsts]
        if len(covered) > 1 and (name != "hf_latent()" or len(covered) > 3):  # Plain attention has three of its rows.
            own = [row for row in own if row not in covered]
            shared = [*shared, name]
    lines = []
    for ours, theirs, axes, groups, beside, also in own:
        keywords = {"also": f"({literal(also[0])},)" if also else None, "beside": literal(beside) if beside else None}
        if groups is not None:
            keywords["groups"] = "1" if groups == 1 else "shape.layers[0].attention.kv_heads"
        arguments = (literal(ours), literal(theirs), axes) if axes else (literal(ours), literal(theirs))
        lines.append(CallCode("Row", arguments, keywords).code(indent, indent + 1))
    return "".join(f"{' ' * indent}{line},\n" for line in lines + shared)


def _assignments(
    name: str, calls: list[CallCode], tiny_model: TinyModel, conditions: dict[str, str]
) -> list[str] | None:
    """Returns the lines that assign `name` for the layer `index`, or None if no condition explains the layers."""
    if len({call.function for call in calls}) == 1:
        call = merged(calls, tiny_model, conditions)
        return call and [f"{name} = {call.code(4, len(name) + 7)}"]
    found = explain_by_condition(calls, tiny_model)
    if not found:
        return None
    one, other = (f"    {name} = {call.code(8, len(name) + 11)}" for call in found[::2])
    return [f"if {found[1]}:", one, "else:", other]


def layer_code(fit: Fit, tiny_model: TinyModel) -> str:
    """Returns the body of `read_layer`. It adds an obstacle if layers differ in a way that no key explains."""
    lines = []
    conditions = dict[str, str]()
    for name, recipes in zip(("attention", "mlp", "layer"), zip(*fit.layers, strict=True), strict=True):
        calls = [recipe.call for recipe in (recipes[-1:] if fit.obstacles else recipes)]
        found = _assignments(name, calls, tiny_model, conditions)
        if found is None:
            fit.obstacles.append(
                Obstacle(None, f"{name} of the layers", "its layer", "they differ in a way that no key explains")
            )
        lines += found or _assignments(name, calls[:1], tiny_model, conditions) or []
    lines[-1] = lines[-1].replace("layer = ", "return ", 1)
    first = [f"dim = {HEAD_DIM}"] if any(re.search(r"\bdim\b", line) for line in lines) else []
    return "\n".join(
        f"    {line}" for line in [*first, *(f"{name} = {code}" for code, name in conditions.items()), *lines]
    )


def family_text(fit: Fit, tiny_model: TinyModel, layer: str, preamble: list[CallCode]) -> str:
    """Returns the text of model.py, with only the imports that it uses."""
    rows = (row for layer in fit.layers for recipe in layer for row in recipe.rows)
    is_nested = any(isinstance(x, dict) for x in (tiny_model.config.get("rope_parameters") or {}).values())
    body = _filled(
        "model.py",
        model_type=literal(tiny_model.config["model_type"]),
        unfinished="".join(f"# UNFINISHED: {' '.join(str(obstacle).split())}.\n" for obstacle in fit.obstacles),
        layer=layer,
        preamble="".join(f"    {call.code(4, 4)}\n" for call in preamble),
        norm=fit.norm.code(4, 11),
        ends=fit.ends.call.code(4, 11),
        end_rows=_rows(fit.ends.rows, 8),
        layer_prefix=literal(f"{fit.prefix}.{{n}}"),
        layer_rows=_rows(rows, 12),
        unused="".join(f'        Ignore({literal(glob)}, "transformers ignores it"),\n' for glob in fit.unused),
        optional_prefix=literal(fit.prefix[: fit.prefix.rfind(".") + 1]),
        exported=", exported_config=dict" if is_nested else "",
    )
    used = [name for name in families.__all__ if re.search(rf"\b{name}\b", body)]
    imports = ["from dataclasses import replace\n"] if "replace(" in body else []
    imports.append("from maxdeck.families import (\n" + "".join(f"    {name},\n" for name in used) + ")")
    return body.replace("# imports", "\n".join(imports), 1)


def preset_text(config: Architecture, model_file: str) -> str:
    """Returns the text of preset.yml, a config for the published size."""
    return _filled(
        "preset.yml",
        settings=yaml.safe_dump(
            {"model_file": model_file, "architecture": config}, sort_keys=False, default_flow_style=None
        ),
    )


def test_text(tiny: Mapping[str, Any]) -> str:
    """Returns the text of test_model.py, which runs the conformance suite on the tiny config."""
    return _filled("test_model.py", tiny=pprint.pformat(dict(tiny), width=112, compact=True))
