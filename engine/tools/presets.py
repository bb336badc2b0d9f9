"""Regenerates the presets' manifests, which let `maxdeck models` answer without JAX.

python -P -m maxdeck.engine.tools.presets
"""

import json

from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.config.shape import presets
from maxdeck.engine.layers.base import Build
from maxdeck.engine.models.registry import read_blueprint
from maxdeck.engine.parallel.devices import open_devices
from maxdeck.engine.parallel.layout import Layout
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.manifest import PRESET_MANIFESTS


def manifests_text() -> str:
    cpu = HardwareConfig(hardware="cpu")
    build = Build(Layout(make_mesh(cpu, open_devices(cpu))))
    manifests = {name: read_blueprint(shape).manifest(build).to_json() for name, shape in presets().items()}
    lines = (
        f"{json.dumps(name)}:{json.dumps(manifest, separators=(',', ':'))}" for name, manifest in manifests.items()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    PRESET_MANIFESTS.write_text(manifests_text())
