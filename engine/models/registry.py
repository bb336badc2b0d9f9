"""Finds a config's family: the user's own file, an installed plugin, or a file of this folder."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from typing import Any

from maxdeck.engine import models
from maxdeck.engine.config.shape import Architecture
from maxdeck.engine.errors import InputError, did_you_mean, some
from maxdeck.engine.layers import state
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder, DecoderShape
from maxdeck.engine.layers.family import Family
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.predictor import with_predictor_rows
from maxdeck.engine.layers.table import Table
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import run_file


@dataclass(frozen=True)
class Blueprint:
    """A family and one shape of it."""

    family: Family
    shape: DecoderShape
    config: Architecture = field(default_factory=dict)  # As the family read it.

    def build(self, build: Build) -> Decoder:
        return Decoder(self.shape, self.family.block, build)

    def manifest(self, build: Build) -> Manifest:
        return state.manifest(self.build(replace(build, scan_layers=True)), self.family.name)

    def table(self, outside: str) -> Table:
        if (table := self.family.weights.get(outside)) is None:
            raise InputError(
                f"The {self.family.name} family has no table for {outside} weights. Add weights={{'{outside}': ...}}."
            )
        table, shape = table if isinstance(table, Table) else table(self.shape), self.shape
        return with_predictor_rows(table, len(shape.layers), shape.predictors) if outside == "hf" else table


def read_blueprint(architecture: Mapping[str, Any], model_file: str = "") -> Blueprint:
    family = family_from_file(model_file) if model_file else _by_name(str(architecture.get("model_type")))
    hf = HfConfig(architecture)
    shape = family.read(hf)
    if unread := hf.unread():
        notice(f"The {family.name} family has no use for these keys of the model's config: {some(unread)}.")
    return Blueprint(family, shape, hf.values)


def built_in_families() -> dict[str, Family]:
    modules = [importlib.import_module(f"{models.__name__}.{m.name}") for m in pkgutil.iter_modules(models.__path__)]
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, Family)}


def _by_name(model_type: str) -> Family:
    families = built_in_families()
    if model_type in families:
        return families[model_type]
    for plugin in entry_points(group="maxdeck.families", name=model_type):
        return plugin.load()
    raise InputError(
        f"The model's type, {model_type!r}, is not built.{did_you_mean(model_type, families)} "
        "`maxdeck models` lists what is, and `maxdeck bringup` writes a new family's file. "
        "That is given with model_file=, each time that it is used."
    )


def family_from_file(name: str) -> Family:
    module = run_file(local_path(name), f"model_file={name}")
    if not isinstance(family := getattr(module, "FAMILY", None), Family):
        raise InputError(f"model_file={name} should define FAMILY = Family(...).")
    return family
