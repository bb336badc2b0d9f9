"""Fits a model and drafts its family's file, in which every config key is read, ignored or pinned to its value."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from maxdeck.engine.bringup import writing
from maxdeck.engine.bringup.fitting import Fit, Fitter, Obstacle
from maxdeck.engine.bringup.recipes import CallCode
from maxdeck.engine.bringup.tiny_model import (
    TinyModel,
    aliases_of,
    full_config,
    is_name,
    shrunk,
    with_distinct_constants,
)
from maxdeck.engine.bringup.writing import literal
from maxdeck.engine.checkpoints.reader import indices, pattern
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError
from maxdeck.engine.models.registry import family_from_file
from maxdeck.engine.verify import reference
from maxdeck.engine.verify.job import with_fewer_layers
from maxdeck.engine.weight_maps.hf_config import HfConfig

_TRAINING_KEYS = re.compile(r"drop|_token_id$|jitter|loss|(^|_)init")  # maxdeck's own keys set these.
_READ_AS_IS = ("rope_theta", "rope_scaling", "partial_rotary_factor", "torch_dtype")


class FamilyDraft(NamedTuple):
    """Holds a drafted family's file, the tiny config to test it with, and what could not be fitted."""

    family: str  # The file's text.
    tiny: Architecture
    obstacles: list[Obstacle]
    pinned: Architecture  # Keys that are not implemented, each with the only value that is accepted.


def _fitted(config: Architecture, scratch: Path) -> tuple[TinyModel, Fit]:
    """Fits a tiny model with distinct constants, then with the published ones, at which some may have no effect."""
    aliases = aliases_of(config)
    tries = []
    plain = shrunk(config, aliases)
    for name, small in {"distinct": with_distinct_constants(plain), "plain": plain}.items():
        tiny_model = TinyModel.of(small, aliases, scratch / name)
        tries.append((tiny_model, Fitter(tiny_model).run()))
        is_hopeless = any("no place" in obstacle.reason for obstacle in tries[-1][1].obstacles)
        if not tries[-1][1].obstacles or is_hopeless:
            return tries[-1]
    return tries[0]


def draft(published: Architecture, tensors: Iterable[str], scratch: Path) -> FamilyDraft:
    """Drafts the family's file for a published config and its tensor names. `scratch` holds temporary files."""
    config = full_config(published)
    tiny_model, fit = _fitted(config, scratch)
    fit.unused = sorted({_as_glob(name, fit) for name in reference.ignored_on_load(config, tensors)})
    layer = writing.layer_code(fit, tiny_model)
    path = scratch / "unpinned.py"
    preamble = [CallCode("hf.alias", (), {usual: literal(name) for usual, name in tiny_model.aliases.items()})]
    path.write_text(writing.family_text(fit, tiny_model, layer, preamble))
    # Older keys that transformers translates have no reader here, so they are pinned to their values too.
    config |= {
        name: x for name, x in published.items() if name not in config and is_name(name) and name not in _READ_AS_IS
    }
    hf = HfConfig(config)
    try:
        family_from_file(str(path)).read(hf)
    except InputError as error:
        if not fit.obstacles:
            fit.obstacles.append(Obstacle(None, "config", "its config", error.problems[0].rstrip(".")))
    unread = {name: config[name] for name in hf.unread()}
    ignored = [name for name in unread if _TRAINING_KEYS.search(name)]
    pinned = {} if fit.obstacles else {name: value for name, value in unread.items() if name not in ignored}
    # transformers' defaults, for what the published config leaves out. Its older rotary keys are read as they are.
    rotary = config.get("rope_parameters") or {}
    is_nested = any(isinstance(value, dict) for value in rotary.values())
    defaults = {
        name: config[name] for name in hf.keys_read() if name in config and (is_nested or name != "rope_parameters")
    }
    defaults |= {
        name: rotary[name]
        for name in ("rope_theta", "partial_rotary_factor")
        if name in rotary and "rope_parameters" not in published
    }
    assumed = {
        name: literal(x)
        for name, x in sorted(defaults.items())
        if name not in published and x is not None and name != "head_dim"
    }
    if (
        config.get("head_dim")
        and "head_dim" not in published
        and config["head_dim"] * hf.get("num_attention_heads", 0) != hf.get("hidden_size", 0)
    ):
        assumed["head_dim"] = literal(config["head_dim"])
    preamble += [CallCode("hf.assume", (), assumed), CallCode("hf.ignore", tuple(map(literal, ignored)), {})]
    preamble = [call for call in preamble if call.arguments or call.keywords] + [
        _pin(*item, len(fit.layers)) for item in pinned.items()
    ]
    tiny = shrunk(config, tiny_model.aliases) | pinned
    tiny = with_fewer_layers(tiny, _layers_to_test(fit)) if len(fit.layers) > _layers_to_test(fit) else tiny
    return FamilyDraft(writing.family_text(fit, tiny_model, layer, preamble), tiny, fit.obstacles, pinned)


def _as_glob(name: str, fit: Fit) -> str:
    is_extra_layer = name.startswith(f"{fit.prefix}.") and indices(name)[0] >= len(fit.layers)
    return f"{fit.prefix}.{indices(name)[0]}.*" if is_extra_layer and not fit.obstacles else pattern(name)


def _pin(name: str, value: object, layers: int) -> CallCode:
    if isinstance(value, list) and len(value) == layers and all(x == value[0] for x in value):
        return CallCode("hf.per_layer", (literal(name), "lambda index: None", f"[{literal(value[0])}]"), {})
    return CallCode("hf.require", (literal(name), literal(value)), {})


def _layers_to_test(fit: Fit) -> int:
    """Returns enough layers to include the first of each kind and one more, and at least 3."""
    return max(3, 2 + max(fit.layers.index(layer) for layer in fit.layers))
