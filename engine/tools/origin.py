"""A model that a run needs at every start and does not save: an adapter's base, a reference or a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from maxdeck.engine.checkpoints.adapters import fingerprint
from maxdeck.engine.checkpoints.opening import open_stored
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.models.registry import Blueprint
from maxdeck.engine.storage.models import StoredModel, find_model, lasting_name
from maxdeck.engine.storage.native import MaxdeckModel, from_newest_whole


@dataclass(frozen=True)
class Origin:
    model: StoredModel | None = None  # None for random weights, which the seed gives again.
    fingerprint: int | None = None

    def record(self) -> dict[str, Any]:
        return {"base": self.model and lasting_name(self.model), "fingerprint": self.fingerprint}


def find_origin(
    config: Config, blueprint: Blueprint, specs: Mapping[str, ArraySpec], recorded: Mapping[str, Any] | None
) -> Origin:
    """The one that a checkpoint `recorded`. If there is none, or it has moved, the one that `config` starts from."""
    name = config.model.load_parameters_path or config.checkpoint.load_full_state_path
    if recorded and (not recorded["base"] or find_model(recorded["base"]) or not name):
        name = recorded["base"]
    if not name:
        return Origin()
    model = stored_model(config, name, "load_parameters_path")
    if isinstance(model, MaxdeckModel):  # Its run may go on.
        model = replace(model, checkpoints=(from_newest_whole(model.checkpoints, lambda each: each.folder),))
    found = fingerprint(open_stored(model, blueprint, specs).weights)
    if recorded and found != recorded["fingerprint"]:
        raise InputError(
            f"{name} does not have the weights that this run began with, which were at {recorded['base']}. "
            "Put those back, or choose another run_name."
        )
    return Origin(model, found)
