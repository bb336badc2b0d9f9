"""Works out the architecture of a MaxText checkpoint, which stores no config, from its sizes and the user's keys."""

import json
from typing import TYPE_CHECKING, Any

from maxdeck import templates
from maxdeck.engine.config import architecture as shape
from maxdeck.engine.config import maxtext
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.maxtext import MaxTextModel, layer_names
from maxdeck.engine.notices import notice

if TYPE_CHECKING:  # `inspect` answers sooner without it.
    from maxdeck.engine.config.schema import ModelConfig

MAXTEXT_LAYERS = templates.FOLDER / "models" / "maxtext_layers.json"
_NOT_STORED = ("normalization_layer_epsilon", "rope_max_timescale")


def decoder_blocks(stored: MaxTextModel) -> list[str]:
    """Returns the families whose layers have this checkpoint's names."""
    names = layer_names(stored.groups["weights"])
    return [block for block, theirs in json.loads(MAXTEXT_LAYERS.read_text()).items() if names in theirs]


def _mismatches(stored_sizes: dict[str, Any], blocks: list[str], architecture: Architecture) -> list[str]:
    keys = shape.read_shape_keys(architecture)
    sizes = ((key, size) for key, size in stored_sizes.items() if keys[key] not in (None, size))
    found = [f"{key} is {_typed(size)} there and {_typed(keys[key])} here" for key, size in sizes]
    if keys["decoder_block"] and blocks and keys["decoder_block"] not in blocks:
        found.insert(0, f"decoder_block is {blocks[0]} there and {keys['decoder_block']} here")
    return found


def fitting_presets(stored: MaxTextModel) -> list[str]:
    """Returns the presets that have this checkpoint's family and sizes."""
    sizes = stored.sizes()
    blocks = decoder_blocks(stored)
    return [name for name, preset in shape.presets().items() if blocks and not _mismatches(sizes, blocks, preset)]


def _typed(value: Any) -> str:
    return str(value).lower()


def _advice(stored: MaxTextModel) -> str:
    if presets := fitting_presets(stored):
        advice = f"These presets fit: {', '.join(f'model_name={name}' for name in presets)}."
        if len(presets) > 1:
            advice += " Their weights look alike and mean different things, so name the one it was run as."
        return advice
    if not (blocks := decoder_blocks(stored)):
        return "Its layers are those of no family that is built. `maxdeck inspect` shows them."
    file = shape.preset_file_of(shape.default_shape(blocks[0]))
    if not file or not file.sizes_suffice:
        return "No preset fits. Give the model_name that it was run as, and the shape keys that the run overrode."
    sizes = " ".join(f"{key}={_typed(size)}" for key, size in stored.sizes().items())
    return (
        f"No preset fits. Give decoder_block={blocks[0]}, with rope_max_timescale, rope_type and "
        f"normalization_layer_epsilon if the run set them. Its sizes are then read from it: {sizes}."
    )


def from_sizes(stored: MaxTextModel, model: "ModelConfig") -> Architecture:
    """Returns the architecture without a preset. What is neither stored nor given has MaxText's default."""
    defaults = maxtext.table()["defaults"]
    sizes = stored.sizes()
    blocks = decoder_blocks(stored)
    block = model.decoder_block or (blocks[0] if len(blocks) == 1 else defaults["decoder_block"])
    base = shape.default_shape(block)
    in_use = {key for key, spellings in shape.SPELLINGS.items() if base.keys() & set(spellings)}
    is_shape_given = any(getattr(model, key) is not None for key in shape.SHAPE_KEYS)
    is_maxtexts_default = all(defaults.get(key, False) == size for key, size in sizes.items())
    is_rope_given = "rope_max_timescale" not in in_use or (model.rope_max_timescale and model.rope_type)
    file = shape.preset_file_of(base)
    if (
        not blocks
        or not (file and file.sizes_suffice)
        or not (is_shape_given or is_maxtexts_default)
        or (fitting_presets(stored) and not is_rope_given)
    ):
        raise InputError(f"{stored.name} is a MaxText checkpoint, which does not store its config. {_advice(stored)}")
    assumed = {key: defaults[key] for key in _NOT_STORED if key in in_use and getattr(model, key) is None}
    reported = assumed | ({"rope_type": "default"} if "rope_max_timescale" in in_use and not model.rope_type else {})
    if reported:
        listed = " ".join(f"{key}={value}" for key, value in reported.items())
        notice(f"{stored.name} stores no config, so MaxText's defaults stand for what was not given: {listed}.")
    return shape.with_shape_keys(base, {key: value for key, value in (sizes | assumed).items() if key in in_use})


def as_maxtext_ran_it(
    stored: MaxTextModel, architecture: Architecture, model: "ModelConfig", overridden: set[str]
) -> tuple[Architecture, bool]:
    """Checks that the architecture fits. Returns it as MaxText ran it, and whether a tied head's logits were scaled."""
    if mismatches := _mismatches(stored.sizes(), decoder_blocks(stored), architecture):
        raise InputError(f"{stored.name} does not have this shape: {short_list(mismatches, 4)}. {_advice(stored)}")
    is_ours = stored.companions is not None  # Written by `convert`, which says how to run it.
    is_llama_3_1 = model.model_name.lower().startswith("llama3.1") or model.rope_type == "llama3.1"
    file = shape.preset_file_of(architecture)
    is_scaled = shape.rotary_settings(architecture)["rope_type"] == "llama3" and bool(file and file.sizes_suffice)
    if is_scaled and not (is_llama_3_1 or is_ours or architecture == model.architecture):
        rule = (
            "MaxText scales and reorders the rotary frequencies only under model_name=llama3.1-* or rope_type=llama3.1"
        )
        if not shape.find_preset(model.model_name) and not model.rope_type:
            raise InputError(f"{rule}. Say how {stored.name} was run, with that or with rope_type=default.")
        notice(f"{rule}, so {stored.name} is read without that.")
        architecture = shape.with_rotary_scaling(architecture, None)
    is_explicit = "normalize_embedding_logits" in overridden or architecture == model.architecture  # As in config.yml.
    if (is_ours or model.model_name) and not (is_explicit and model.normalize_embedding_logits is not None):
        # The preset decides, over a CONFIG that is a copy of base.yml.
        return architecture, bool(file and file.implies.get("normalize_embedding_logits"))
    if model.normalize_embedding_logits is None and stored.sizes()["logits_via_embedding"]:
        notice(
            f"{stored.name} has a tied head, and is read with MaxText's default, normalize_embedding_logits=true. "
            "Set it to false if the run did."
        )
    return architecture, model.normalize_embedding_logits is not False
