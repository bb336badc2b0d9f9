"""A model that a run needs at every start and does not save: an adapter's base, a reference or a teacher."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from maxdeck.engine.checkpoints.adapters import fingerprint
from maxdeck.engine.checkpoints.opening import open_weights
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import weights_digest
from maxdeck.engine.formats.models import StoredModel, find_model, lasting_name
from maxdeck.engine.formats.native import MaxdeckModel, from_newest_whole
from maxdeck.engine.jobs.lora import without_adapters
from maxdeck.engine.jobs.teacher import teacher_model
from maxdeck.engine.layers.state import ArraySpec, array_specs
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.storage.digests import are_known_to_differ
from maxdeck.engine.train.step import Trainer


@dataclass(frozen=True)
class Origin:
    model: StoredModel | None = None  # None for random weights, which the seed gives again.
    fingerprint: int | None = None  # Of a few rows, and the same for a converted copy.
    digest: str | None = None  # Of all the weights, as they are stored.

    def record(self) -> dict[str, Any]:
        return {"base": self.model and lasting_name(self.model), "fingerprint": self.fingerprint, "digest": self.digest}


def _origin(
    config: Config, model_spec: ModelSpec, specs: Mapping[str, ArraySpec], recorded: Mapping[str, Any] | None
) -> Origin:
    """The one that a checkpoint `recorded`. If there is none, or it has moved, the one that `config` starts from."""
    name = config.model.load_parameters_path or config.checkpoint.load_full_state_path
    if recorded and (not recorded["base"] or not name or _is_in_place(config, recorded)):
        name = recorded["base"]
    if not name:
        return Origin()
    model = stored_model(config, name, "load_parameters_path")
    if isinstance(model, MaxdeckModel):  # Its run may go on.
        model = replace(model, checkpoints=(from_newest_whole(model.checkpoints, lambda each: each.folder),))
    found = fingerprint(open_weights(model, model_spec, specs, grows=bool(config.data.new_tokens)))
    digest = _digest(model)
    if recorded and (found != recorded["fingerprint"] or are_known_to_differ(digest, recorded.get("digest"))):
        raise InputError(
            f"{name} does not have the weights that this run began with, which were at {recorded['base']}. "
            "Put those back, or choose another run_name."
        )
    return Origin(model, found, digest)


def _is_in_place(config: Config, recorded: Mapping[str, Any]) -> bool:
    if not find_model(recorded["base"]):
        return False
    if not config.model.load_parameters_path:  # No other place is named.
        return True
    return not are_known_to_differ(_digest(stored_model(config, recorded["base"])), recorded.get("digest"))


def _digest(model: StoredModel) -> str | None:
    with suppress(InputError):  # Opening the weights says what is wrong with them.
        return weights_digest(model)
    return None


def find_origins(
    config: Config, model_spec: ModelSpec, trainer: Trainer, record: dict[str, Any]
) -> tuple[Origin | None, Origin | None]:
    """Of the adapter's base, and of the reference or the teacher. `record` is of the state that the job continues."""
    specs = without_adapters(array_specs(trainer.model))
    base = _origin(config, model_spec, specs, record.get("adapter")) if config.lora.enable_lora else None
    if config.distill.teacher_overrides:
        theirs, teacher = teacher_model(config, trainer.model.build)
        is_same = record.get("config", {}).get("teacher_overrides") == config.distill.teacher_overrides
        return base, _origin(
            teacher_config(config), theirs, array_specs(teacher), record.get("teacher") if is_same else None
        )
    if config.holds_reference or config.knows_reference:
        return base, base or _origin(config, model_spec, specs, record.get("reference"))
    return base, None
