"""Finds a config's family: the user's own file, an installed plugin, or a file of this folder."""

import importlib
import importlib.util
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from typing import Any

from maxdeck.engine import models
from maxdeck.engine.errors import InputError, first_line, some
from maxdeck.engine.layers import state
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder, DecoderShape
from maxdeck.engine.layers.family import Family
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.table import Table
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.storage.files import local_path


@dataclass(frozen=True)
class Blueprint:
    """A family and one shape of it."""

    family: Family
    shape: DecoderShape

    def build(self, build: Build) -> Decoder:
        return Decoder(self.shape, self.family.block, build)

    def manifest(self, build: Build) -> Manifest:
        return state.manifest(self.build(replace(build, scan_layers=True)), self.family.name)

    def table(self, outside: str) -> Table:
        if (table := self.family.weights.get(outside)) is None:
            raise InputError(
                f"The {self.family.name} family has no table for {outside} weights. Add weights={{'{outside}': ...}}."
            )
        return table if isinstance(table, Table) else table(self.shape)


def read_blueprint(architecture: Mapping[str, Any], model_file: str = "") -> Blueprint:
    family = _from_file(model_file) if model_file else _by_name(str(architecture.get("model_type")))
    hf = HfConfig(architecture)
    shape = family.read(hf)
    if unread := hf.unread():
        notice(f"The {family.name} family has no use for these keys of the model's config: {some(unread)}.")
    return Blueprint(family, shape)


def built_in_families() -> dict[str, Family]:
    modules = [importlib.import_module(f"{models.__name__}.{m.name}") for m in pkgutil.iter_modules(models.__path__)]
    return {module.FAMILY.name: module.FAMILY for module in modules if hasattr(module, "FAMILY")}


def _by_name(model_type: str) -> Family:
    families = built_in_families()
    if model_type in families:
        return families[model_type]
    for plugin in entry_points(group="maxdeck.families", name=model_type):
        return plugin.load()
    raise InputError(
        f"The model's type, {model_type!r}, is not built; these are: {', '.join(families)}. "
        "A family of your own is given with model_file=, each time that it is used."
    )


def _from_file(name: str) -> Family:
    path = local_path(name)
    spec = importlib.util.spec_from_file_location(f"maxdeck_family_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"model_file={name} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up.
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(
            f"model_file={name} raised {type(error).__name__}: {first_line(error)}. See --debug."
        ) from error
    if not isinstance(family := getattr(module, "FAMILY", None), Family):
        raise InputError(f"model_file={name} should define FAMILY = Family(...).")
    return family
