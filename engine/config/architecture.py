"""Reads and edits a model's architecture, which is a Hugging Face config that MaxText's shape keys can change."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from maxdeck import templates
from maxdeck.engine.config import maxtext
from maxdeck.engine.config.model import MULTIMODAL
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.config.video import video_presets
from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.peft import CLASSIFIER, with_score_head
from maxdeck.engine.storage.files import read_json

Architecture = dict[str, Any]

# Each shape key's spellings in config.json. The one that a config already uses is kept.
SPELLINGS = {
    "base_emb_dim": ("hidden_size", "n_embd"),
    "base_mlp_dim": ("intermediate_size", "n_inner"),
    "base_num_decoder_layers": ("num_hidden_layers", "n_layer"),
    "base_num_query_heads": ("num_attention_heads", "n_head"),
    "base_num_kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "vocab_size": ("vocab_size",),
    "logits_via_embedding": ("tie_word_embeddings",),
    "normalization_layer_epsilon": ("rms_norm_eps", "layer_norm_epsilon"),
    "rope_max_timescale": (
        "rope_theta",
        "rope_parameters.rope_theta",
        "rope_scaling.rope_theta",
        "rope_parameters.full_attention.rope_theta",
    ),
    "trainable_position_size": ("n_positions",),
}
SHAPE_KEYS = ("decoder_block", *SPELLINGS)


@dataclass(frozen=True)
class PresetFile:
    """Holds one file of templates/models, which has a family's default architecture and its published sizes."""

    decoder_block: str
    transformers_class: str
    default: Architecture
    presets: dict[str, Architecture]
    tiny: dict[str, Architecture]  # For the conformance suite.
    peer: str = ""  # What it is verified against, if transformers lacks it.
    text_half_types: Sequence[str] = ()  # What other configs, such as multimodal ones, call this family.
    text_half_keys: Architecture = field(default_factory=dict)  # What each of those means, whatever it says.
    options: Sequence[str] = ()  # Keys that it reads, and that no preset has.
    # The rest say how MaxText differs.
    other_blocks: Sequence[str] = ()
    implies: dict[str, Any] = field(default_factory=dict)
    spellings: dict[str, Sequence[str]] = field(default_factory=dict)
    in_maxtext: Architecture = field(default_factory=dict)  # Where its presets are not the published ones.
    sizes_suffice: str = ""  # A checkpoint of it can be read without a model_name.
    layers_per_block: str = "1"  # Its base_num_decoder_layers counts blocks.

    @property
    def verified_against(self) -> str:
        """Returns the implementation that the family is tested against."""
        return self.peer or f"transformers {self.transformers_class}"

    @property
    def block_names(self) -> tuple[str, ...]:
        """Returns the values of decoder_block that mean this family."""
        return (self.decoder_block, self.default["model_type"], *self.other_blocks)


@cache
def preset_files() -> list[PresetFile]:
    """Reads every family's file of presets."""
    paths = sorted((templates.FOLDER / "models").glob("*.yml"))
    return [PresetFile(**parse_yaml(path.read_text(), path.name)) for path in paths]


def presets() -> dict[str, Architecture]:
    """Returns the architecture of each text preset, by name."""
    return {name: file.default | sizes for file in preset_files() for name, sizes in file.presets.items()}


def tiny_configs() -> dict[str, Architecture]:
    """Returns the tiny architectures that the conformance suite runs, by name."""
    sizes = parse_yaml((templates.FOLDER / "tiny.yml").read_text(), "tiny.yml")["sizes"]
    ids = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    return {
        name: {"model_type": file.default["model_type"], **ids}
        | {key: sizes[key] for key in sizes if key in file.default}
        | changes
        for file in preset_files()
        for name, changes in file.tiny.items()
    }


@cache
def _media_files() -> list[dict[str, Any]]:
    return [parse_yaml(path.read_text(), path.name) for path in sorted((templates.FOLDER / "media").glob("*.yml"))]


def merged(base: Architecture, changes: Architecture) -> Architecture:
    """Returns `base` with the changes applied, within nested mappings too."""
    nested = {name: merged(base[name], x) for name, x in changes.items() if isinstance(base.get(name), dict) and x}
    return base | changes | nested


def media_presets() -> dict[str, Architecture]:
    """Returns the multimodal presets, as their config.json has them. In their files, `text` names the text preset."""
    found = {name: merged(file["default"], x) for file in _media_files() for name, x in file["presets"].items()}
    return {name: merged({"text_config": presets()[config.pop("text")]}, config) for name, config in found.items()}


def named(known: Mapping[str, Architecture], name: str) -> Architecture | None:
    """Looks a preset up by name. Instruction-tuned and base releases share one architecture."""
    return known.get(name.lower()) or known.get(name.lower().removesuffix("-instruct").removesuffix("-base"))


def find_preset(name: str) -> Architecture | None:
    """Returns a preset's architecture, or None. Of a multimodal preset it returns the text model."""
    preset = named(video_presets() | presets(), name)
    if preset or not name:
        return preset
    multimodal = named(media_presets(), name)
    return text_shape(multimodal) if multimodal else None


def llama_3_1_scaling() -> dict[str, Any]:
    """Returns Llama 3.1's RoPE scaling, the only one that MaxText's Llama has."""
    return presets()["llama3.1-8b"]["rope_scaling"]


def text_shape(config: Architecture) -> Architecture:
    """Returns a stored config.json as an architecture: of a multimodal model its text model, without quantization."""
    outer = {}
    text = config.get("text_config")
    if isinstance(text, dict):
        outer = {name: config[name] for name in ("tie_word_embeddings", "vocab_size") if name in config}
        config = outer | text | {"model_type": text.get("model_type"), "architectures": None}
    if file := next((file for file in preset_files() if config.get("model_type") in file.text_half_types), None):
        config = config | file.text_half_keys.get(config["model_type"], {}) | {"model_type": file.default["model_type"]}
    config = config | ({"tie_word_embeddings": True} if outer.get("tie_word_embeddings") else {})
    return {name: value for name, value in config.items() if name != "quantization_config"}


def default_shape(decoder_block: str | None) -> Architecture:
    """Returns a family's default architecture, or refuses a family that is not implemented."""
    files = {name: file for file in preset_files() for name in file.block_names}
    files |= {file.decoder_block: file for file in preset_files()}  # Several answer to some of MaxText's names.
    name = decoder_block or maxtext.table()["defaults"]["decoder_block"]
    if name not in files:
        built = ", ".join(file.decoder_block for file in preset_files())
        raise InputError(f"decoder_block={name} is not supported.{did_you_mean(name, files)} These are: {built}.")
    return dict(files[name].default)


def preset_file_of(architecture: Architecture) -> PresetFile | None:
    """Returns the file of presets for an architecture's family, or None if the family is not built in."""
    return next((f for f in preset_files() if f.default["model_type"] == architecture.get("model_type")), None)


def _holder(architecture: Architecture, spelling: str) -> tuple[dict[str, Any], str]:
    *parents, name = spelling.split(".")
    for parent in parents:
        architecture = architecture[parent] if isinstance(architecture.get(parent), dict) else {}
    return architecture, name


def has_dotted_key(architecture: Architecture, dotted: str) -> bool:
    """Returns whether the architecture has a nested key, such as `rope_scaling.factor`."""
    holder, name = _holder(architecture, dotted)
    return name in holder


def _layers_per_block(architecture: Architecture) -> int:
    file = preset_file_of(architecture)
    return int(file.layers_per_block) if file else 1


def _places(architecture: Architecture, key: str) -> list[tuple[dict[str, Any], str]]:
    """Returns where a config has a shape key, or else where it would. Of several places, the last one counts."""
    file = preset_file_of(architecture)
    places = [_holder(architecture, spelling) for spelling in (file.spellings if file else {}).get(key, SPELLINGS[key])]
    return [(holder, name) for holder, name in places if name in holder] or places[:1]


def read_shape_keys(architecture: Architecture) -> dict[str, Any]:
    """Returns the values of MaxText's shape keys for an architecture."""
    file = preset_file_of(architecture)
    places = {key: _places(architecture, key)[-1] for key in SPELLINGS}
    sizes = {key: holder.get(name) for key, (holder, name) in places.items()}
    sizes["head_dim"] = sizes["head_dim"] or None  # Latent attention with no rotary part writes 0.
    layers = sizes["base_num_decoder_layers"]
    if isinstance(layers, int):
        blocks, left = divmod(layers, _layers_per_block(architecture))
        sizes["base_num_decoder_layers"] = None if left else blocks
    return {"decoder_block": file.decoder_block if file else None, **sizes}


def with_shape_keys(architecture: Architecture, settings: Mapping[str, Any]) -> Architecture:
    """Returns a copy of the architecture with those of MaxText's shape keys that are set applied to it."""
    edited = copy.deepcopy(architecture)
    for key in SPELLINGS:
        if settings.get(key) not in (None, -1):
            value = settings[key] * _layers_per_block(edited) if key == "base_num_decoder_layers" else settings[key]
            for holder, name in _places(edited, key):
                if holder.get(name) != value:
                    holder[name] = value
    return edited


def rotary_settings(architecture: Architecture) -> dict[str, Any]:
    """Returns the RoPE settings as transformers 5's `rope_parameters`, from either version's spelling."""
    found = {"rope_theta": architecture.get("rope_theta") or 10_000.0}
    for name in ("rope_parameters", "rope_scaling"):
        found |= architecture[name] if isinstance(architecture.get(name), dict) else {}
    return found | {"rope_type": found.get("rope_type") or found.get("type") or "default"}


def with_both_rotary_spellings(config: Architecture) -> Architecture:
    """Adds transformers 4's RoPE keys, since it ignores `rope_parameters` and would use its own default base."""
    rotary = rotary_settings(config)
    outer = {name: rotary[name] for name in ("rope_theta", "partial_rotary_factor") if name in rotary}
    scaling = {name: value for name, value in rotary.items() if name not in outer}
    return (
        config
        | outer
        | {"rope_parameters": rotary, "rope_scaling": None if scaling["rope_type"] == "default" else scaling}
    )


def with_rotary_scaling(architecture: Architecture, scaling: dict[str, Any] | None) -> Architecture:
    """Returns the architecture with another RoPE scaling, or with none."""
    rest = {name: value for name, value in architecture.items() if name not in ("rope_parameters", "rope_scaling")}
    return rest | {"rope_theta": rotary_settings(architecture)["rope_theta"], "rope_scaling": scaling}


def with_dotted_key(architecture: Architecture, dotted: str, value: Any) -> Architecture:
    """Returns a copy of the architecture with a nested key set."""
    name, _, rest = dotted.partition(".")
    inner = architecture.get(name)
    return architecture | {
        name: with_dotted_key(inner if isinstance(inner, dict) else {}, rest, value) if rest else value
    }


def is_reward_model(architecture: Mapping[str, Any]) -> bool:
    """Returns whether the model has a score head, as transformers' classes for sequence classification do."""
    return any(str(name).endswith(CLASSIFIER) for name in architecture.get("architectures") or ())


def as_reward_model(architecture: Architecture) -> Architecture:
    """Returns the architecture with a score head in place of its output projection."""
    file = preset_file_of(architecture)
    return with_score_head(architecture, file.transformers_class if file else "")


def context_length(architecture: Architecture) -> int | None:
    """Returns the longest sequence that the model's config allows, if it states one."""
    length = architecture.get("n_positions") or architecture.get("max_position_embeddings")
    return length if isinstance(length, int) and length > 0 else None


_PROCESSOR_FILE = "processor_config.json"
_OLDER_FILES = {  # transformers 5 nests these in the one above, and still reads them.
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
}
_OF_THE_SOURCE_ALONE = (
    *("quantization_config", "auto_map", "transformers_version", "transformers_weights"),
    *("dtype", "torch_dtype"),
)


def with_towers(config: Architecture) -> Architecture:
    """Returns the architecture for a multimodal config.json that has its `processor`.

    It is the text model's, so that the shape keys edit it as usual, with everything else under the key `multimodal`.
    """
    outer = {name: x for name, x in config.items() if name not in _OF_THE_SOURCE_ALONE and name[0] != "_"}
    return text_shape(config) | {
        MULTIMODAL: outer | {"text_config": {"model_type": config["text_config"].get("model_type")}}
    }


def without_towers(architecture: Architecture) -> Architecture:
    """Returns the text model's architecture alone."""
    return {name: value for name, value in architecture.items() if name != MULTIMODAL}


def whole_shape(model: StoredModel) -> Architecture:
    """Returns a stored model's architecture, with its towers if it has any."""
    config = model.architecture()
    if not isinstance(model, HuggingFaceModel) or not isinstance(config.get("text_config"), dict):
        return text_shape(config)
    paths = (model.base or model).small_files([_PROCESSOR_FILE, *_OLDER_FILES.values()])
    files = {name: read_json(path) for name, path in paths.items()}
    if not files:
        raise InputError(f"{model.name} has no preprocessor_config.json, which says how it takes media. Add that file.")
    older = {part: files[name] for part, name in _OLDER_FILES.items() if name in files}
    older = {part: x for part, x in older.items() if part != "feature_extractor" or "feature_extractor_type" in x}
    return with_towers(config | {"processor": older | files.get(_PROCESSOR_FILE, {})})


def processor_files(architecture: Architecture) -> dict[str, bytes]:
    """Returns the processor's files for an export, also in the older layout that transformers 4 and others read."""
    processor: dict[str, Any] = architecture.get(MULTIMODAL, {}).get("processor") or {}
    files = {_PROCESSOR_FILE: processor} if processor else {}
    for part in processor.keys() & _OLDER_FILES.keys():
        files[_OLDER_FILES[part]] = files.get(_OLDER_FILES[part], {}) | processor[part]
    return {name: json.dumps(x, indent=2, sort_keys=True).encode() + b"\n" for name, x in files.items()}
