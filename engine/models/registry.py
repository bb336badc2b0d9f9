"""Finds a config's family: the user's own file, an installed plugin, or a file of this folder."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any

from maxdeck.engine import models
from maxdeck.engine.config.shape import MULTIMODAL, Architecture
from maxdeck.engine.errors import InputError, did_you_mean, some
from maxdeck.engine.layers import costs
from maxdeck.engine.layers.attention import AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder, DecoderShape
from maxdeck.engine.layers.family import Family, MediaFamily
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.latent import LatentShape
from maxdeck.engine.layers.predictor import with_predictor_rows
from maxdeck.engine.layers.table import Table
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.storage.pipelines import is_video
from maxdeck.engine.user_code import run_file


@dataclass(frozen=True)
class Blueprint:
    """A family and one shape of it."""

    family: Family
    shape: DecoderShape
    config: Architecture = field(default_factory=dict)  # As the family read it.
    media: MediaFamily | None = None  # If it has towers.

    def build(self, build: Build) -> Decoder:
        return Decoder(self.shape, self.family.block, build)

    def manifest(self, build: Build) -> Manifest:
        """The same on any mesh. Cut into a pipeline's laps, its layers would look unlike to the planner."""
        return costs.manifest(self.build(replace(build, scan_layers=True, stages=1)), self.family.name)

    def attentions(self) -> list[AttentionShape | LatentShape]:
        """Of the layers that an attention kernel serves."""
        shapes = (getattr(layer, "attention", None) for layer in self.shape.layers)
        return [shape for shape in shapes if isinstance(shape, AttentionShape | LatentShape)]

    def attention_sizes(self) -> set[tuple[int, int | None]]:
        """Each head size and window that a kernel must take."""
        return {(shape.head_dim, shape.window) for shape in self.attentions()}

    def respeller(self, stored: Architecture) -> Callable[[str], str]:
        """For the names of a checkpoint with this config.json, of which the text half may be all that is wanted."""
        media = self.media_family(stored)
        return media.respelled if media else str

    def media_family(self, stored: Mapping[str, Any]) -> MediaFamily | None:
        """Returns the multimodal family of a checkpoint with this config.json, even if its towers are not built."""
        return self.media or built_in_families(MediaFamily).get(str(stored.get("model_type")))

    def table(self, outside: str) -> Table:
        if (table := self.family.weights.get(outside)) is None:
            if self.shape.towers:
                raise InputError(f"Towers have no {outside} format. use_multimodal=false takes the text half alone.")
            raise InputError(
                f"The {self.family.name} family has no table for {outside} weights. Add weights={{'{outside}': ...}}."
            )
        table = table if isinstance(table, Table) else table(self.shape)
        shape = self.shape
        return with_predictor_rows(table, len(shape.layers), shape.predictors) if outside == "hf" else table


def read_blueprint(architecture: Mapping[str, Any], model_file: str = "") -> Blueprint:
    if is_video(architecture):
        from maxdeck.engine.models.video.pipeline import read_pipeline  # Which no text model needs.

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
        raise InputError(f"model_file={model_file} has no towers. Give a MediaFamily, or use_multimodal=false.")
    shape = media.read(outer, family.read(hf)) if media else family.read(hf)
    if media:
        hf.settle(**{MULTIMODAL: outer.values})
    if unread := hf.unread():
        notice(f"The {family.name} family has no use for these keys of the model's config: {some(unread)}.")
    return Blueprint(family, shape, hf.values, media)


def built_in_families(kind: Any = Family) -> dict[str, Any]:
    modules = [importlib.import_module(f"{models.__name__}.{m.name}") for m in pkgutil.iter_modules(models.__path__)]
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, kind)}


def _by_name(model_type: str, kind: Any) -> Family | MediaFamily:
    families = built_in_families(kind)
    if model_type in families:
        return families[model_type]
    for plugin in entry_points(group="maxdeck.families", name=model_type):
        return plugin.load()
    if kind is MediaFamily:
        raise InputError(f"The towers of {model_type!r} are not built, only those of {', '.join(families)}.")
    raise InputError(
        f"The model's type, {model_type!r}, is not built.{did_you_mean(model_type, families)} "
        "`maxdeck models` lists what is, and `maxdeck bringup` writes a new family's file. "
        "That is given with model_file=, each time that it is used."
    )


def family_from_file(name: str) -> Any:
    """A Family, or a MediaFamily."""
    module = run_file(local_path(name), f"model_file={name}")
    if not isinstance(family := getattr(module, "FAMILY", None), Family | MediaFamily):
        raise InputError(f"model_file={name} should define FAMILY = Family(...).")
    return family
