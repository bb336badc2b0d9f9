"""Regenerates what is known of the families without JAX: the presets' manifests, and their layers' names in MaxText.

python -P -m maxdeck.engine.bringup.presets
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


def _a_line_each(entries: dict[str, Any]) -> str:
    lines = (f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def manifests_text() -> str:
    build = host_build()
    return _a_line_each(
        {
            name: read_model_spec(shape).manifest(build).to_json()
            for name, shape in (presets() | video_presets()).items()
        }
    )


def maxtext_layers_text() -> str:
    """For each family, each distinct list that its presets have."""
    names: dict[str, list[list[str]]] = {}
    for file in preset_files():
        for sizes in file.presets.values():
            if "maxtext" in (model_spec := read_model_spec(file.default | sizes | file.in_maxtext)).family.weights:
                with suppress(InputError):  # MaxText lacks this size.
                    shapes = canonical_shapes(array_specs(model_spec.build(host_build())))
                    links = links_for(model_spec.table("maxtext"), shapes)
                    found = layer_names([*(link.theirs for link in links), *factors(links).values()])
                    known = names.setdefault(file.decoder_block, [])
                    known += [found] * (found not in known)
    return _a_line_each(names)


if __name__ == "__main__":
    PRESET_MANIFESTS.write_text(manifests_text())
    MAXTEXT_LAYERS.write_text(maxtext_layers_text())
