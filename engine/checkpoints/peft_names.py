"""The names and layouts that weights have inside a loaded transformers model, which are the ones that PEFT uses.

They differ from a checkpoint's: transformers renames some tensors as it loads them, and always fuses the experts.
"""

import re
from collections.abc import Mapping

from maxdeck.engine.checkpoints.reader import Shape
from maxdeck.engine.layers.experts import hf_fused_experts
from maxdeck.engine.layers.link import Link, SideBySide
from maxdeck.engine.layers.table import Row
from maxdeck.engine.models.registry import Blueprint

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of the name, these rows replace the table's own.
_FUSED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")
_USUAL_AXES = {row.axes for row in hf_fused_experts().rows if isinstance(row, Row)}


def module_name(blueprint: Blueprint, name: str) -> str:
    """Converts a name in the family's table to its name in the loaded model, or to "" if that has no such tensor."""
    for pattern, replacement in blueprint.family.module_names:
        name = re.sub(pattern, replacement, name)
    return name


def module_links(blueprint: Blueprint, shapes: Mapping[str, Shape]) -> list[Link | SideBySide]:
    """Returns the links from all of our weights to the parameters of the loaded model."""
    table = blueprint.table("hf")
    candidates = [links[0] for links in table.candidates(shapes) if links[0].theirs.endswith(_FUSED_EXPERTS)]
    # Some checkpoints are transposed as they load. Where a table has both layouts, the usual one is transformers' own.
    fused = {link.ours: link for link in sorted(candidates, key=lambda link: getattr(link, "axes", "") in _USUAL_AXES)}
    in_fused = {name for names in fused for name in names}
    return [*(link for link in table.links(shapes) if in_fused.isdisjoint(link.ours)), *fused.values()]
