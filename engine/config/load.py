"""Loads a Config from `[CONFIG] [key=value ...]`. Later sources win: defaults, CONFIG, the model's shape, key=value."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from maxdeck.engine.config import architecture as shape
from maxdeck.engine.config import checks, family_keys, maxtext, maxtext_architecture
from maxdeck.engine.config.block_diffusion import BLOCK_DIFFUSION, BLOCK_KEYS, read_blocks
from maxdeck.engine.config.data import DATA_KEYS
from maxdeck.engine.config.importing.table import foreign_key_hint
from maxdeck.engine.config.lora import lora_learning_rate
from maxdeck.engine.config.schema import FIELDS, SECRETS, SECTION_OF, SECTIONS, Config, ModelConfig
from maxdeck.engine.config.sources import find_config, read_config, split_arguments
from maxdeck.engine.config.upgrades import implicit_settings
from maxdeck.engine.config.values import NOTHING, as_text, listed, parse_value
from maxdeck.engine.errors import InputError, did_you_mean, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel, is_hub_id
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel, find_model, require_model, unsupported_format
from maxdeck.engine.formats.native import MaxdeckModel, saved_model
from maxdeck.engine.formats.pipelines import TRANSFORMER
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import any_path

Settings = dict[str, Any]
Check = Callable[[Config], Iterable[str]]
# A template sets its learning rate under this key, which tells it apart from a learning_rate that the user set.
DEFAULT_RATE = "default_learning_rate"
_MODEL_KEYS = {"model_name", "load_parameters_path", "load_full_state_path", "architecture", "model_file"}
_FREE_TEXT = ("run_name", "prompt", "system_prompt")  # Where "none" is a word like any other.
_ZERO_IS_UNSET = ("lora_rank", "lora_alpha")
_SIZE_KEYS = {*(name for name in shape.SHAPE_KEYS if name.startswith("base_")), "head_dim", "vocab_size"}
_DATA_KEYS = {*DATA_KEYS, "dataset_type", "grain_train_files"}


def load_job(arguments: Sequence[str], check: Check = checks.training_problems) -> Config:
    """Loads a job's config from its command-line arguments. `check` yields any further problems."""
    return job_config(*split_arguments(arguments), check)


def job_config(name: str | None, overrides: Mapping[str, Any], check: Check) -> Config:
    """Loads a job's config. Without a CONFIG, it uses the quickstart unless the keys describe a job of their own."""
    if name is None:
        name = template_for(overrides)
        if name:
            notice("No CONFIG or model was named, so this uses the quickstart template.")
    return merge_settings(read_config(find_config(name)) if name else {}, overrides, check)


def template_for(keys: Iterable[str]) -> str | None:
    """Returns the template that fills in for a command without CONFIG, or None if its keys need none."""
    given = set(keys)
    return None if given & _MODEL_KEYS or (given & set(shape.SHAPE_KEYS) and given & _DATA_KEYS) else "quickstart"


def merge_settings(from_file: Mapping[str, Any], overrides: Mapping[str, Any], check: Check = lambda _: ()) -> Config:
    """Merges a file's settings and the overrides into a validated Config, with the model's architecture filled in.

    It raises one InputError with every problem that it finds.
    """
    from_file = {**from_file, **implicit_settings(from_file)}
    data = maxtext.translated_data_keys(_as_typed({**from_file, **overrides}), overrides.keys())
    # MaxText's files, and so programs that read them, have 0 for "not set". Typed after `key=`, it is a mistake.
    unset = {name: "" for name in _ZERO_IS_UNSET if overrides.get(name) == 0}
    from_file = _translated(from_file)
    overrides = _translated({**overrides, **unset})
    from_file |= {name: "" for name in _ZERO_IS_UNSET if parse_value(from_file.get(name)) == 0}
    overridden = {*overrides, *listed(from_file.pop(maxtext.STUDENT, None) or [])}
    if "per_device_batch_size" in overrides:
        from_file.pop("global_batch_size", None)  # Two keys for one size: the later wins.
    settings = _with_teacher_gathered(from_file | overrides | data)
    has_own_rate = str(settings.get("learning_rate", "")).strip().lower() not in (*NOTHING, "auto")
    default_rate = settings.pop(DEFAULT_RATE, "")
    if not has_own_rate:
        settings["learning_rate"] = default_rate
    config, problems = validate({name: value for name, value in settings.items() if name in FIELDS})
    config = config.reset(name for kind in config.all_kinds for name in kind.keys_to_reset())
    dotted = {name: value for name, value in settings.items() if name.startswith("architecture.")}
    maxtext_only = {name: value for name, value in settings.items() if name not in FIELDS and name not in dotted}
    unknown = [name for name in maxtext_only if name not in maxtext.known_keys()]
    problems += [unknown_key(name) for name in unknown]
    try:
        if config.lora.enable_lora and not has_own_rate:
            config = _with_lora_rate(config)
        if str(settings.get("load_parameters_path", "")).strip().lower() != "none":
            config = _with_named_weights(config, overridden)
        config = _with_shape(config, overridden, dotted, maxtext_only, may_download=not problems)
        family = shape.preset_file_of(config.model.architecture)
        used = {*unknown, *family_keys.spellings(config.model.architecture)} if maxtext_only else set()
        known = {name: value for name, value in maxtext_only.items() if name not in used}
        implied = {**(family.implies if family else {})}
        implied["convert_checkpoint_if_possible"] = bool(config.model.load_parameters_path)
        if read_blocks(config.model.architecture):
            implied["attention_type"] = BLOCK_DIFFUSION
        elif given := [name for name in BLOCK_KEYS[1:] if name in maxtext_only and name in config.model.architecture]:
            notice(f"{given[0]} has no effect without training_objective={BLOCK_DIFFUSION}.")
        problems += maxtext.check(known, implied, config) if known else []
    except InputError as error:
        problems += error.problems
    problems += [*checks.shared_problems(config), *check(config)]
    if problems:
        raise InputError(*dict.fromkeys(problems))
    return config


def _as_typed(settings: Mapping[str, Any]) -> Settings:
    """Gives Python values the meaning that they have after `key=`. Dotted keys reach into mappings, and keep their
    types.
    """
    return {name: value if "." in name else as_text(value) for name, value in settings.items()}


def _translated(settings: Mapping[str, Any]) -> Settings:
    return maxtext.with_maxdeck_names(_as_typed(settings))


def _with_teacher_gathered(settings: Settings) -> Settings:
    """Collects the dotted teacher_overrides keys into one mapping. A token among them becomes the job's, which is never
    stored.
    """
    prefix = f"{maxtext.TEACHER}."
    own = {str(name).removeprefix(prefix): x for name, x in settings.items() if str(name).startswith(prefix)}
    rest = {name: x for name, x in settings.items() if not str(name).startswith(prefix)}
    given = parse_value(rest.get(maxtext.TEACHER) or {})
    if isinstance(given, dict) and (given or own):
        own = given | own
        secrets = {name: x for name in SECRETS if (x := own.pop(name, ""))}
        return rest | secrets | {maxtext.TEACHER: own}
    return rest


def stored_model(config: Config, name: str, key: str = "") -> StoredModel:
    """Returns the model that a MODEL argument names, or refuses it. `key` is the key that gave it, for messages."""
    token = config.model.hf_access_token.get_secret_value()
    model = require_model(find_model(name, config.run.base_output_directory, token), f"{key}={name}" if key else name)
    if isinstance(model, MaxTextModel):
        decays = (config.optimizer.adam_b1, config.optimizer.adam_b2)
        return replace(model, normalizes_logits=bool(config.model.normalize_embedding_logits), adam_decays=decays)
    return replace(model, base_name=config.model.adapter_base_path, token=token)


def named_run_model(config: Config) -> MaxdeckModel | None:
    """Returns the checkpoints that a job with a run_name would resume from."""
    run = config.run
    return saved_model(any_path(run.base_output_directory) / run.run_name) if run.run_name else None


def choices(name: str) -> tuple[str, ...]:
    """Returns the values that a key allows, or nothing if it is not a choice among words."""
    annotation = FIELDS[name].annotation
    literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
    return tuple(filter(None, get_args(literals[0]))) if literals else ()


def unknown_key(name: str) -> str:
    """Returns the message for a key that does not exist, which may be another trainer's."""
    if hint := foreign_key_hint(name):
        return f"Unknown key {name}. {hint}"
    return f"Unknown key {name}.{did_you_mean(name, FIELDS) or did_you_mean(name, maxtext.known_keys())}"


def validate(settings: Settings) -> tuple[Config, list[str]]:
    """Validates the settings. A bad value is reported and replaced by its default, so that other checks still run."""
    by_section: dict[str, Settings] = {title: {} for title in SECTIONS}
    for name, value in settings.items():
        word = value.strip().lower() if isinstance(value, str) else None
        means_default = word in NOTHING or (word == "auto" and FIELDS[name].default is None)
        if word in choices(name):
            by_section[SECTION_OF[name]][name] = word
        elif not means_default or (word and name in _FREE_TEXT):
            by_section[SECTION_OF[name]][name] = value
    sections = {}
    problems = {}
    for title, given in by_section.items():
        try:
            sections[title] = SECTIONS[title](**given)
        except ValidationError as error:
            for detail in error.errors():
                name = str(detail["loc"][0])
                reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
                problems[name] = f"{name}={'***' if name in SECRETS else given[name]} {reason}."
            sections[title] = SECTIONS[title](**{name: given[name] for name in given if name not in problems})
    return Config.from_sections(sections), list(problems.values())


def _with_lora_rate(config: Config) -> Config:
    """Raises the default learning rate for LoRA, unless the run to resume was trained with that default."""
    default = config.optimizer.learning_rate
    resumed = named_run_model(config)
    if resumed and resumed.record()["config"]["learning_rate"] == default:
        return config
    return config.updated(learning_rate=lora_learning_rate(default))


def _with_named_weights(config: Config, overridden: set[str]) -> Config:
    """Starts post-training from the weights of the model that model_name names, if no other key gives weights."""
    model = config.model
    has_start = model.load_parameters_path or config.checkpoint.load_full_state_path
    is_stored_config = model.architecture and "model_name" not in overridden
    if has_start or is_stored_config or not model.model_name:
        return config
    if not config.kind.starts_from_named_model(is_resized=bool(overridden & _SIZE_KEYS)):
        return config
    if shape.find_preset(model.model_name):
        return config
    with suppress(InputError):  # Reported where the shape is read.
        found = find_model(model.model_name, config.run.base_output_directory)
        if resumed := named_run_model(config):
            if not resumed.record()["config"]["load_parameters_path"]:
                return config  # The run began from random weights, and continues as it began.
        elif found is None or (isinstance(found, HuggingFaceModel) and not _may_have_weights(found)):
            return config
        return config.updated(load_parameters_path=model.model_name)
    return config


def _may_have_weights(model: HuggingFaceModel) -> bool:
    """Weights in a format that is not read count too, so that they are refused by name."""
    if model.folder is None:
        return True
    names = model.small_files(["*", f"{TRANSFORMER}/*"])
    return any(name.endswith(".safetensors") or unsupported_format(name) for name in names)


def _with_shape(
    config: Config, overridden: set[str], dotted: Settings, maxtext_only: Settings, *, may_download: bool
) -> Config:
    model = config.model
    keys = {name: getattr(model, name) for name in shape.SHAPE_KEYS if getattr(model, name) not in (None, -1)}
    sources = {"model_name": model.model_name, "load_parameters_path": model.load_parameters_path}
    sources["load_full_state_path"] = config.checkpoint.load_full_state_path
    source_key, source = next(((name, value) for name, value in sources.items() if value), ("", ""))
    weights = model.load_parameters_path or config.checkpoint.load_full_state_path
    found = None
    with suppress(InputError):  # Reported where the weights are needed, which a resumed run does not.
        found = find_model(weights, config.run.base_output_directory) if weights else None
    from_maxtext = found if isinstance(found, MaxTextModel) else None
    base: shape.Architecture | None
    if model.architecture and not (source and source_key in overridden):
        base = model.architecture
        preset = shape.find_preset(model.model_name)
        if preset and preset != shape.without_towers(base):
            notice(f"architecture sets the shape, and differs from model_name={source}. Remove it to use that preset.")
    elif from_maxtext and not from_maxtext.companions and not model.model_name:
        base = maxtext_architecture.from_sizes(from_maxtext, model)
    elif source:
        base = _shape_of(source_key, source, config, may_download=may_download)
        if not base:
            return config
        file = shape.preset_file_of(base) if from_maxtext and shape.find_preset(source) else None
        if file:
            base = base | file.in_maxtext
        _report_overridden_shape(base, source, {n: x for n, x in (keys | maxtext_only).items() if n not in overridden})
        keys = {name: value for name, value in keys.items() if name in overridden}
        maxtext_only = {name: value for name, value in maxtext_only.items() if name in overridden}
    else:
        base = shape.default_shape(model.decoder_block)
    architecture = config.kind.adapt_architecture(_edited(base, model, source, keys, maxtext_only, dotted))
    if from_maxtext:
        architecture, normalizes = maxtext_architecture.as_maxtext_ran_it(from_maxtext, architecture, model, overridden)
        config = config.updated(normalize_embedding_logits=normalizes)
    elif model.normalize_embedding_logits and (found or not weights):
        config = config.updated(normalize_embedding_logits=None)
        if "normalize_embedding_logits" in overridden:
            notice("normalize_embedding_logits has no effect, except in reading a MaxText checkpoint.")
    sizes = shape.read_shape_keys(architecture)
    if problems := validate(sizes)[1]:
        raise InputError(*(f"In the shape of {source or 'the model'}: {problem}" for problem in problems))
    return config.updated(architecture=architecture, **sizes)


def _report_overridden_shape(base: shape.Architecture, source: str, in_file: Settings) -> None:
    theirs = shape.read_shape_keys(base)

    def differs(name: str, value: Any) -> bool:
        return value != theirs[name] if name in shape.SHAPE_KEYS else family_keys.changes(base, name, value)

    if lost := [name for name, value in in_file.items() if differs(name, value)]:
        notice(f"{source} sets the shape, so CONFIG's {short_list(lost)} are not used. key=value would override it.")


def _edited(
    base: shape.Architecture, model: ModelConfig, source: str, keys: Settings, maxtext_only: Settings, dotted: Settings
) -> shape.Architecture:
    """Applies the shape keys of every family, then those that only some have, and last the `architecture.` keys."""
    family = shape.preset_file_of(base)
    if "decoder_block" in keys and keys["decoder_block"] not in (family.block_names if family else ()):
        shape.default_shape(keys["decoder_block"])  # Refuses one that is not supported.
        raise InputError(f"decoder_block={keys['decoder_block']} is not the family of {source or 'architecture'}.")
    architecture = shape.with_shape_keys(_with_wanted_towers(base, model, source or "This shape"), keys)
    architecture = family_keys.with_family_keys(architecture, maxtext_only) if maxtext_only else architecture
    if model.rope_type == "llama3.1" and shape.rotary_settings(architecture)["rope_type"] == "default":
        architecture = shape.with_rotary_scaling(architecture, shape.llama_3_1_scaling())
    for name, value in dotted.items():
        architecture = shape.with_dotted_key(architecture, name.removeprefix("architecture."), parse_value(value))
    return architecture


def _with_wanted_towers(base: shape.Architecture, model: ModelConfig, source: str) -> shape.Architecture:
    outer = base.get(shape.MULTIMODAL) or {}
    if model.wants_towers and not outer:
        raise InputError(f"{source} has no towers, so it takes no images, video or audio. docs/media.md lists models.")
    if model.use_audio and not outer.get("audio_config"):
        raise InputError(f"{source} has no tower for audio. docs/media.md lists the models that have.")
    if model.use_multimodal is False and not model.use_audio:
        return shape.without_towers(base)
    drops_audio = model.use_audio is False and outer.get("audio_config")
    return base | {shape.MULTIMODAL: outer | {"audio_config": None}} if drops_audio else base


def _as_the_run_began(config: Config, name: str) -> str:
    """Returns a hub model's name with the commit that the run to resume began with, or else the name as it is."""
    resumed = named_run_model(config) if is_hub_id(name) else None
    recorded = resumed.record().get("inputs", {}).values() if resumed else ()
    commits = (each.get("location", "") for each in recorded if each["path"] == name)
    return next(filter(is_hub_id, commits), name)


def _shape_of(key: str, source: str, config: Config, *, may_download: bool) -> shape.Architecture | None:
    """Returns the architecture of a preset or MODEL, or None if it is on the hub and `may_download` is false."""
    preset = shape.find_preset(source) if key == "model_name" else None
    if preset:
        whole = config.model.wants_towers and shape.named(shape.media_presets(), source)
        return shape.with_towers(whole) if whole else preset
    if not find_model(source, config.run.base_output_directory):
        if resumed := named_run_model(config):
            return resumed.architecture()  # A run outlives the model that it started from.
        if key == "model_name":
            hint = did_you_mean(source, shape.presets())
            raise InputError(f"{key}={source} is no preset, folder or hub id.{hint} `maxdeck models` lists presets.")
    stored = stored_model(config, _as_the_run_began(config, source), key)
    is_on_hub = isinstance(stored, HuggingFaceModel) and stored.folder is None
    if is_on_hub and not may_download:
        return None
    if not (architecture := stored.architecture()):
        raise InputError(f"{key}={source} does not say what shape it has. Name a preset; `maxdeck models` lists them.")
    return shape.whole_shape(stored) if config.model.wants_towers else shape.text_shape(architecture)
