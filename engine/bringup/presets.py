"""Regenerates the data that commands read without JAX: the presets' manifests, and their layers' names in MaxText.

Run it as `python -P -m maxdeck.engine.bringup.presets`.
"""

import json
from contextlib import suppress
from typing import Any

from maxdeck.engine.checkpoints.maxtext import factors, links_for
from maxdeck.engine.checkpoints.source_model import host_build
from maxdeck.engine.config.architecture import preset_files, presets
from maxdeck.engine.config.maxtext_architecture import MAXTEXT_LAYERS
from maxdeck.engine.config.video import video_presets
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import layer_names
from maxdeck.engine.layers.state import array_specs, canonical_shapes
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.manifest import PRESET_MANIFESTS


def _json_with_one_entry_per_line(entries: dict[str, Any]) -> str:
    lines = (f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def manifests_text() -> str:
    """Returns the JSON of every preset's manifest."""
    build = host_build()
    return _json_with_one_entry_per_line(
        {
            name: read_model_spec(shape).manifest(build).to_json()
            for name, shape in (presets() | video_presets()).items()
        }
    )


def maxtext_layers_text() -> str:
    """Returns JSON with the distinct lists of MaxText layer names for each decoder block."""
    names: dict[str, list[list[str]]] = {}
    for file in preset_files():
        for sizes in file.presets.values():
            model_spec = read_model_spec(file.default | sizes | file.in_maxtext)
            if "maxtext" in model_spec.family.weights:
                with suppress(InputError):  # MaxText lacks this size.
                    shapes = canonical_shapes(array_specs(model_spec.build(host_build())))
                    links = links_for(model_spec.table("maxtext"), shapes)
                    found = layer_names([*(link.theirs for link in links), *factors(links).values()])
                    known = names.setdefault(file.decoder_block, [])
                    if found not in known:
                        known.append(found)
    return _json_with_one_entry_per_line(names)


if __name__ == "__main__":
    PRESET_MANIFESTS.write_text(manifests_text())
    MAXTEXT_LAYERS.write_text(maxtext_layers_text())
