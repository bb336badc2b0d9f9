"""Pairs a stored model with its family, for the commands that work on its tensors and stay on the CPU."""

from dataclasses import dataclass
from functools import cache, cached_property

from maxdeck.engine.checkpoints.opening import OpenedModel, open_stored
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config, HardwareConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.state import ArraySpec, array_specs
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.parallel.devices import open_devices
from maxdeck.engine.parallel.mesh import Layout, make_mesh


@cache
def host_build() -> Build:
    """Returns build options for the CPU, which leave the accelerators to whatever job is using them."""
    cpu = HardwareConfig(hardware="cpu")
    return Build(Layout(make_mesh(cpu, open_devices(cpu))), attention="reference", max_segments=1, scan_layers=True)


@dataclass(frozen=True)
class SourceModel:
    """Holds a stored model with its config and its family's spec."""

    config: Config
    stored: StoredModel
    model_spec: ModelSpec

    @cached_property
    def specs(self) -> dict[str, ArraySpec]:
        """Returns the spec of each of the model's arrays, with its layers scanned."""
        return array_specs(self.model_spec.build(host_build()))

    def open(self, *, with_slots: bool = False) -> OpenedModel:
        """Opens the weights, and with `with_slots` the optimizer state, by canonical name."""
        return open_stored(self.stored, self.model_spec, self.specs, with_slots=with_slots)


def find_source(config: Config) -> SourceModel:
    """Returns the model that load_parameters_path names. A model_file that it was made with must be given again."""
    stored = stored_model(config, config.model.load_parameters_path)
    own = stored.record()["config"]["model_file"] if isinstance(stored, MaxdeckModel) else ""
    if own and not config.model.model_file:
        raise InputError(f"{stored.name} was made with model_file={own}. That file is code: pass it again to use it.")
    return SourceModel(config, stored, read_model_spec(config.model.architecture, config.model.model_file))
