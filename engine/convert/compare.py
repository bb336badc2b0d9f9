"""Opens two stored models under the same tensor names, for `maxdeck inspect --diff`."""

from collections.abc import Mapping
from typing import Any

from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.config.architecture import SHAPE_KEYS, preset_file_of, read_shape_keys, rotary_settings, text_shape
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.show import differences
from maxdeck.engine.formats.huggingface import HuggingFaceModel, pipeline_architecture
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.notices import notice

_MAXTEXT_ARCHITECTURE_KEYS = {"model_name", "rope_type", "normalize_embedding_logits", *SHAPE_KEYS}


def comparable(
    one: StoredModel, other: StoredModel, overrides: Mapping[str, Any]
) -> tuple[Reader, Reader, dict[str, tuple[Any, Any]]]:
    """Returns readers of both models' weights, and the settings in which they differ.

    If only one model stores no config, the architecture keys in `overrides` apply only to that one.
    """
    plain = [model for model in (one, other) if isinstance(model, HuggingFaceModel)]
    is_built = all(preset_file_of(text_shape(x.config() or {})) or pipeline_architecture(x) for x in plain)
    if len(plain) == 2 and not is_built and "model_file" not in overrides:
        notice("The family is not built in, so the tensors are matched by their stored names.")
        return open_tensors(plain[0]), open_tensors(plain[1]), {}
    from maxdeck.engine.checkpoints.source_model import find_source

    def lacks_config(model: StoredModel) -> bool:
        return isinstance(model, MaxTextModel) and not model.companions

    def keys_for(model: StoredModel) -> dict[str, Any]:
        is_for_it = lacks_config(model) or not any(map(lacks_config, (one, other)))
        kept = {name: value for name, value in overrides.items() if is_for_it or name not in _MAXTEXT_ARCHITECTURE_KEYS}
        return kept | {"load_parameters_path": model.name}

    first, second = (find_source(merge_settings({}, keys_for(model))) for model in (one, other))
    settings = [_settings(source.config.model.architecture) for source in (first, second)]
    changed = {} if first.model_spec.shape == second.model_spec.shape else differences(settings[0], settings[1])
    return first.open().weights, second.open().weights, changed


def _settings(architecture: dict[str, Any]) -> dict[str, Any]:
    spelled_alike = read_shape_keys(architecture) | {"rope_type": rotary_settings(architecture)["rope_type"]}
    others = ("hidden_act", "activation_function", "sliding_window", "layer_types")
    return spelled_alike | {name: architecture.get(name) for name in others}
