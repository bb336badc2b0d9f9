"""Lists the files and models that a job's keys name, each with a digest of its content. It imports nothing heavy."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

from maxdeck.engine import notices
from maxdeck.engine.config.architecture import find_preset
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.readers.locations import evaluation_data, training_data
from maxdeck.engine.data.readers.paths import Files
from maxdeck.engine.data.readers.prepared import with_indexes
from maxdeck.engine.data.tokenizers.tokenizer import BYTES, raw_tokenizer_file
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import small_file_digest, tokenizer_digest, weights_digest
from maxdeck.engine.formats.models import StoredModel, pinned_name
from maxdeck.engine.storage.buckets import file_sizes
from maxdeck.engine.storage.digests import combined, digest_of, file_digests
from maxdeck.engine.storage.files import local_path

DATA = "data"
EVALUATION_DATA = "evaluation data"
TOKENIZER = "tokenizer"

# What a resumed run does when an input's content has changed. `changed_inputs` implements each.
Role = Literal[
    "start weights",  # They are refused, since the run has its weights from its checkpoint.
    "tokenizer",  # It is refused, since the run reads its own copy.
    "model code",  # It is refused, and so is adding or removing it.
    "data",  # The run continues with it.
    "evaluation data",  # The run continues with it.
    "script",  # An edit is refused unless it fixes a failure. A file under another name is taken.
    "frozen weights",  # Other weights under another name are taken.
    "frozen model code",  # An edit is refused.
    "checked when opened",  # The code that opens it compares it with the checkpoint's record.
    "other",  # The run continues with it, after a notice.
]


class Input(NamedTuple):
    """Identifies one input of a run, by its path and its content."""

    path: str  # As the config gives it.
    digest: str | None  # None if it cannot be read now. A resumed run does not need all that it began with.
    location: str = ""  # Of weights: a path that still finds them after their run has saved others.

    def is_at(self, path: str) -> bool:
        """Returns whether a path names this input."""
        return os.path.normpath(path) in {os.path.normpath(own) for own in (self.path, self.location) if own}


Inputs = dict[str, Input]


class InputSpec(NamedTuple):
    """Describes an input that a key can name."""

    path: str  # It is empty if the job does not have this input.
    read: Callable[[Config, str], Input]
    role: Role


def input_specs(config: Config) -> dict[str, InputSpec]:
    """Returns every input that a job can have, by name. The name of one that a single key gives is that key."""
    data = config.data
    flat = config.flat()
    weight_keys = ("load_parameters_path", "load_full_state_path", "lora_restore_path")
    evaluation_path = (data.eval_dataset_path or "the evaluation split") if data.names_evaluation_data else ""
    data_path = "" if data.dataset_type == "synthetic" else flat[data.data_key]
    return {
        **{key: InputSpec(flat[key], read_weights, "start weights") for key in weight_keys},
        "model_file": InputSpec(config.model.model_file, read_file, "model code"),
        "objective_path": InputSpec(config.run.objective_path, read_file, "script"),
        **{name: spec for kind in config.all_kinds for name, spec in kind.inputs().items()},
        TOKENIZER: InputSpec(_tokenizer_source(config), _tokenizer, "tokenizer"),
        "chat_template_path": InputSpec(data.chat_template_path, _chat_template, "tokenizer"),
        EVALUATION_DATA: InputSpec(evaluation_path, _evaluation_data, "evaluation data"),
        DATA: InputSpec(data_path, _training_data, "data"),
    }


def find_inputs(config: Config) -> Inputs:
    """Returns the inputs that the job has, by name, with their digests."""
    specs = {name: spec for name, spec in input_specs(config).items() if spec.path}
    with notices.suppressed():  # The job gives the notices when it opens these inputs.
        return {name: _read(partial(spec.read, config), spec.path) for name, spec in specs.items()}


def starting_model_name(config: Config) -> str:
    """Returns the model that a new run takes its tokenizer and stop ids from, or an empty name."""
    model = config.model
    named = "" if find_preset(model.model_name) else model.model_name
    return model.load_parameters_path or config.checkpoint.load_full_state_path or named


def starting_model(config: Config) -> StoredModel | None:
    """Returns the model that `starting_model_name` names, if any."""
    name = starting_model_name(config)
    return stored_model(config, name) if name else None


def tokenizer_model_name(config: Config) -> str:
    """Returns the name of the starting model, or else of the job kind's fallback, such as a teacher."""
    return starting_model_name(config) or config.kind.tokenizer_fallback()


def tokenizer_model(config: Config) -> StoredModel | None:
    """Returns the model that `tokenizer_model_name` names, if any."""
    name = tokenizer_model_name(config)
    return stored_model(config, name) if name else None


def digests_of(inputs: Mapping[str, Input]) -> dict[str, str]:
    """Returns the digest of each input that could be read."""
    return {name: each.digest for name, each in inputs.items() if each.digest}


def _read(read: Callable[[str], Input], path: str) -> Input:
    with suppress(InputError):  # It is reported where the job needs it.
        return read(path)
    return Input(path, None)


def read_weights(config: Config, path: str) -> Input:
    """Returns a MODEL as an input."""
    model = stored_model(config, path)
    return Input(path, weights_digest(model), pinned_name(model))


def read_file(config: Config, path: str) -> Input:
    """Returns a small local file as an input."""
    return Input(path, small_file_digest(local_path(path)))


def read_folder(config: Config, path: str) -> Input:
    """Returns a local folder as an input."""
    folder = local_path(path)
    return Input(path, combined(file_digests(folder / name for name in sorted(file_sizes(folder))).values()))


def _tokenizer_source(config: Config) -> str:
    if config.data.tokenizer_path:
        return "" if config.data.tokenizer_path == BYTES else config.data.tokenizer_path
    return tokenizer_model_name(config)


def _tokenizer(config: Config, path: str) -> Input:
    file = raw_tokenizer_file(path) if config.data.tokenizer_path else None
    if file:
        return Input(path, small_file_digest(file))
    return Input(path, tokenizer_digest(stored_model(config, path)))


def _chat_template(config: Config, path: str) -> Input:
    if "://" not in path and local_path(path).is_file():
        return read_file(config, path)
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
