"""Finds the family for a config: in the user's own file, in a file of this folder, or in an installed plugin."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from maxdeck.engine.config.architecture import is_reward_model
from maxdeck.engine.config.model import MULTIMODAL
from maxdeck.engine.errors import InputError, did_you_mean, short_list
from maxdeck.engine.formats.pipelines import is_video
from maxdeck.engine.models.common.family import Family, MediaFamily, built_in_families
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import run_file
from maxdeck.engine.weight_maps.hf_config import HfConfig


def read_model_spec(architecture: Mapping[str, Any], model_file: str = "") -> ModelSpec:
    """Reads an architecture with its family, and gives a notice of any keys that the family did not read."""
    if is_video(architecture):
        from maxdeck.engine.models.video.pipeline import read_pipeline  # Text models do not need this import.

        return read_pipeline(architecture)
    hf = HfConfig(architecture)
    outer = hf.part(MULTIMODAL)
    name = (outer.values or architecture).get("model_type")
    kind = MediaFamily if outer.values else Family
    found = family_from_file(model_file) if model_file else _by_name(str(name), kind)
    if not outer.values:
        family = found if isinstance(found, Family) else found.text
        media = None
    elif isinstance(found, MediaFamily):
        family = found.whole()
        media = found
    else:
        raise InputError(f"model_file={model_file} has no towers. Define a MediaFamily, or set use_multimodal=false.")
    shape = media.read(outer, family.read(hf)) if media else family.read(hf)
    if is_reward_model(architecture):
        if len(hf.get("id2label", {"0": ""})) != 1:
            raise InputError("The model is a classifier with several labels, which is not supported. Take another.")
        # Tying leaves it without an output projection, which its files do not have.
        shape = replace(shape, has_score=True, tied=True, logit_scale=1.0)
    if media:
        hf.settle(**{MULTIMODAL: outer.values})
    if unread := hf.unread():
        notice(f"The {family.name} family has no use for these keys of the model's config: {short_list(unread)}.")
    return ModelSpec(family, shape, hf.values, media)


def _by_name(model_type: str, kind: Any) -> Family | MediaFamily:
    families = built_in_families(kind)
    if model_type in families:
        return families[model_type]
    for plugin in entry_points(group="maxdeck.families", name=model_type):
        return plugin.load()
    if kind is MediaFamily:
        raise InputError(f"The towers of {model_type!r} are not supported, only those of {', '.join(families)}.")
    raise InputError(
        f"The model's type, {model_type!r}, is not supported.{did_you_mean(model_type, families)} "
        "`maxdeck models` lists the supported types, and `maxdeck bringup` writes a file for a new family. "
        "Pass that file as model_file= each time that you use the model."
    )


def family_from_file(name: str) -> Any:
    """Runs the user's Python file, and returns its `FAMILY`, which is a Family or a MediaFamily."""
    module = run_file(local_path(name), f"model_file={name}")
    family = getattr(module, "FAMILY", None)
    if not isinstance(family, Family | MediaFamily):
        raise InputError(f"model_file={name} should define FAMILY = Family(...).")
    return family
