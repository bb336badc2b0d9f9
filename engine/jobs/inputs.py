"""The files and models that a job's keys name, each with a digest of its content. Imports nothing heavy."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from maxdeck.engine import notices
from maxdeck.engine.config.architecture import find_preset
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.readers.locations import evaluation_data, training_data
from maxdeck.engine.data.readers.paths import Files
from maxdeck.engine.data.readers.prepared import with_indexes
from maxdeck.engine.data.tokenizers.tokenizer import BYTES, raw_tokenizer_file
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import small_file_digest, tokenizer_digest, weights_digest
from maxdeck.engine.formats.models import lasting_name
from maxdeck.engine.storage.buckets import file_sizes
from maxdeck.engine.storage.digests import combined, digest_of, file_digests
from maxdeck.engine.storage.files import local_path

DATA = "data"
EVALUATION_DATA = "evaluation data"
TOKENIZER = "tokenizer"
TEACHER = "teacher"
TEACHER_FILE = "teacher_overrides.model_file"
WEIGHT_KEYS = ("load_parameters_path", "load_full_state_path", "lora_restore_path")
REWARD_KEYS = ("reward_functions_path", "dataset_processor_path")


class Input(NamedTuple):
    path: str  # As the config gives it.
    digest: str | None  # None if it cannot be read now. A resumed run does not need all that it began with.
    location: str = ""  # Of weights: a path that still finds them after their run has saved others.

    def is_at(self, path: str) -> bool:
        return os.path.normpath(path) in {os.path.normpath(own) for own in (self.path, self.location) if own}


Inputs = dict[str, Input]


def find_inputs(config: Config) -> Inputs:
    """Returns the inputs by name. The name of one that a single key gives is that key."""
    flat = config.flat()
    teacher = config.distill.teacher_overrides
    readers: dict[str, tuple[str, Callable[[Config, str], Input]]] = {
        **{key: (flat[key], _weights) for key in (*WEIGHT_KEYS, "encoders_path")},
        **{key: (flat[key], _file) for key in ("model_file", *REWARD_KEYS)},
        TEACHER: (str(teacher.get("load_parameters_path") or ""), _teacher),
        TEACHER_FILE: (str(teacher.get("model_file") or ""), _file),
        TOKENIZER: (_tokenizer_source(config), _tokenizer),
        "chat_template_path": (config.data.chat_template_path, _chat_template),
    }
    if config.data.names_evaluation_data:
        readers[EVALUATION_DATA] = (config.data.eval_dataset_path or "the evaluation split", _evaluation_data)
    if config.data.dataset_type != "synthetic":
        readers[DATA] = (flat[config.data.data_key], _training_data)
    if not teacher:  # With a teacher, the job writes this folder itself.
        readers["offline_data_dir"] = (config.distill.offline_data_dir, _folder)
    with notices.unheard():  # The job gives them when it opens these.
        return {name: _read(partial(read, config), path) for name, (path, read) in readers.items() if path}


def starting_model_name(config: Config) -> str:
    """Returns the model that a new run takes its tokenizer and stop ids from, or an empty name."""
    model = config.model
    named = "" if find_preset(model.model_name) else model.model_name
    return model.load_parameters_path or config.checkpoint.load_full_state_path or named


def digests_of(inputs: Mapping[str, Input]) -> dict[str, str]:
    return {name: each.digest for name, each in inputs.items() if each.digest}


def _read(read: Callable[[str], Input], path: str) -> Input:
    with suppress(InputError):  # It is reported where the job needs it.
        return read(path)
    return Input(path, None)


def _weights(config: Config, path: str) -> Input:
    model = stored_model(config, path)
    return Input(path, weights_digest(model), lasting_name(model))


def _teacher(config: Config, path: str) -> Input:
    return _weights(teacher_config(config), path)


def _file(config: Config, path: str) -> Input:
    return Input(path, small_file_digest(local_path(path)))


def _folder(config: Config, path: str) -> Input:
    folder = local_path(path)
    return Input(path, combined(file_digests(folder / name for name in sorted(file_sizes(folder))).values()))


def _tokenizer_source(config: Config) -> str:
    if config.data.tokenizer_path:
        return "" if config.data.tokenizer_path == BYTES else config.data.tokenizer_path
    return starting_model_name(config) or str(config.distill.teacher_overrides.get("load_parameters_path") or "")


def _tokenizer(config: Config, path: str) -> Input:
    if config.data.tokenizer_path and (file := raw_tokenizer_file(path)):
        return Input(path, small_file_digest(file))
    return Input(path, tokenizer_digest(stored_model(config, path)))


def _chat_template(config: Config, path: str) -> Input:
    if "://" not in path and local_path(path).is_file():
        return _file(config, path)
    return Input(path, tokenizer_digest(stored_model(config, path)))


def _training_data(config: Config, path: str) -> Input:
    data_sets = training_data(config, quiet=True)
    digests = [_files_digest(each.files) for each in data_sets]
    if not config.data.names_evaluation_data:  # The job may evaluate on these.
        digests += [_files_digest(each.validation) for each in data_sets if each.validation]
    if config.data.data_key == "grain_train_mixture_config_path":  # The weights are then in no key.
        digests.append(f"weights:{digest_of([each.weight for each in data_sets])}")
    return Input(path, combined(digests))


def _evaluation_data(config: Config, path: str) -> Input:
    located = evaluation_data(config, quiet=True)
    return Input(path, _files_digest(located.files) if located else None)


def _files_digest(files: Files) -> str:
    return combined(file_digests(with_indexes(files)).values())
