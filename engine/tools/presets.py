"""Regenerates what is known of the families without JAX: the presets' manifests, and their layers' names in MaxText.

python -P -m maxdeck.engine.tools.presets
"""

import json
from contextlib import suppress
from typing import Any

from maxdeck.engine.checkpoints.maxtext import factors, links_for
from maxdeck.engine.config.maxtext_shape import MAXTEXT_LAYERS
from maxdeck.engine.config.shape import preset_files, presets
from maxdeck.engine.config.video import video_presets
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.state import array_specs, canonical_shapes
from maxdeck.engine.models.registry import read_blueprint
from maxdeck.engine.plan.manifest import PRESET_MANIFESTS
from maxdeck.engine.storage.maxtext import layer_names
from maxdeck.engine.tools.source import host_build


def _a_line_each(entries: dict[str, Any]) -> str:
    lines = (f"{json.dumps(name)}:{json.dumps(entry, separators=(',', ':'))}" for name, entry in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def manifests_text() -> str:
    build = host_build()
    return _a_line_each(
        {name: read_blueprint(shape).manifest(build).to_json() for name, shape in (presets() | video_presets()).items()}
    )


def maxtext_layers_text() -> str:
    """For each family, each distinct list that its presets have."""
    names: dict[str, list[list[str]]] = {}
    for file in preset_files():
        for sizes in file.presets.values():
            if "maxtext" in (blueprint := read_blueprint(file.default | sizes | file.in_maxtext)).family.weights:
                with suppress(InputError):  # MaxText lacks this size.
                    shapes = canonical_shapes(array_specs(blueprint.build(host_build())))
                    links = links_for(blueprint.table("maxtext"), shapes)
                    found = layer_names([*(link.theirs for link in links), *factors(links).values()])
                    known = names.setdefault(file.decoder_block, [])
                    known += [found] * (found not in known)
    return _a_line_each(names)


if __name__ == "__main__":
    PRESET_MANIFESTS.write_text(manifests_text())
    MAXTEXT_LAYERS.write_text(maxtext_layers_text())
