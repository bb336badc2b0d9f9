"""Builds the config for a command that works on a stored model. Imports are lazy, since `--help` loads this file."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.formats.models import StoredModel

MEDIA_KEYS = ("image_placeholder", "video_placeholder", "audio_placeholder", "max_image_tokens", "max_video_tokens")
HOST_KEYS = (
    *("decode_on_all_hosts", "coordinator_address", "num_processes", "process_id"),
    *("jax_distributed_initialization_timeout", "jax_distributed_heartbeat_timeout"),
)
TEMPLATE_KEYS = ("chat_template", "chat_template_path")


def decoder_keys() -> tuple[str, ...]:
    """Returns the keys that every command that generates text uses."""
    from maxdeck.engine.config.schema import Tag, keys_with

    return keys_with(Tag.DECODER)


def found_model(name: str, keys: Mapping[str, Any]) -> "StoredModel":
    """Returns the stored model that a MODEL argument names. It needs no config, which is slow to import."""
    from maxdeck.engine.formats.models import find_model, require_model

    directory, token = (str(keys.get(key) or "") for key in ("base_output_directory", "hf_access_token"))
    model = find_model(name, directory or "runs", token) if name.strip() else None
    if model is None:
        from maxdeck.engine.config.architecture import find_preset

        if not name.strip() or find_preset(name):
            raise InputError(f"{name!r} has no weights. Give a Hugging Face id (owner/name), a folder or a run.")
    return require_model(model, name)


def model_config(
    model: str,
    keys: Mapping[str, Any],
    sections: Collection[str],
    others: Collection[str],
    unused: Collection[str] = (),
    *,
    takes_video: bool = False,
) -> "Config":
    """Returns the config, with a notice of keys that the command ignores.

    The command uses the keys of `sections` except `unused`, and also `others`.
    """
    from maxdeck.engine.config.load import merge_settings
    from maxdeck.engine.config.schema import SECTION_OF

    found_model(model, keys)
    in_use = {name for name, section in SECTION_OF.items() if section in sections} - {"load_parameters_path", *unused}
    in_use |= {"tokenizer_path", "base_output_directory", *others}
    if idle := [name for name in keys if name in SECTION_OF and name not in in_use]:
        notice(f"These keys have no effect on this command: {short_list(idle)}.")
    config = merge_settings({}, {**keys, "load_parameters_path": model})
    return config if takes_video else config.require_language_model("This command")


def inference_config(
    model: str, keys: Mapping[str, Any], others: Collection[str] = (), *, takes_video: bool = False
) -> "Config":
    """Returns the config for a command that runs the model on the devices. It also uses the keys in `others`."""
    from maxdeck.engine.config.schema import Tag, keys_with

    sections = ("model", "compute", "hardware", "parallel")
    return model_config(model, keys, sections, others, keys_with(Tag.TRAINING_ONLY), takes_video=takes_video)
