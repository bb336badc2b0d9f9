"""Quick checks of single answers to a wizard, by the code that the job itself will run. Each raises InputError."""

import json

from maxdeck.engine.config.load import resolve, stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.shape import preset_file_of, preset_files
from maxdeck.engine.data.paths import CODECS, find_files, format_of
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.parallel.devices import choose_platform
from maxdeck.engine.storage.files import encoding_of

_HEAD_BYTES = 2**22


def _with_known_family(key: str, model: str) -> Config:
    config = resolve({}, {key: model})
    if preset_file_of(config.model.architecture) is None:
        kind, built = (
            config.model.architecture.get("model_type"),
            ", ".join(file.decoder_block for file in preset_files()),
        )
        raise InputError(f"{model} is of the family {kind}, which is not built; these are: {built}.")
    return config


def check_shape(model: str) -> None:
    _with_known_family("model_name", model)


def check_weights(model: str) -> None:
    stored_model(_with_known_family("load_parameters_path", model), model)


def check_tokenizer(model: str, tokenizer: str) -> None:
    from maxdeck.engine.data.tokenizers import load_tokenizer

    load_tokenizer(resolve({}, {"model_name": model, "tokenizer_path": tokenizer}), None)


def text_fields(pattern: str) -> dict[str, str]:
    """The fields of the first row that could hold the text, each with its start, the longest first."""
    path = find_files(pattern, quiet=True)[0]
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.")
    if (kind := format_of(path)) == "text":
        return {}
    import pyarrow
    from pyarrow import parquet

    try:
        with pyarrow.input_stream(path, CODECS.get(path.suffix.lower())) as stream:
            if kind == "parquet":
                file = parquet.ParquetFile(stream if stream.seekable() else pyarrow.BufferReader(stream.read()))
                row = next(file.iter_batches(1)).to_pylist()[0]
            else:
                head = stream.read(_HEAD_BYTES)
                line = head.decode(encoding_of(head), "ignore").lstrip().replace("\r", "\n").partition("\n")[0]
                if len(head) == _HEAD_BYTES and b"\n" not in head:
                    return {}  # A row too long to check here.
                row = json.loads(line, strict=False)
        usable = {
            name: str(value) for name, value in row.items() if isinstance(value, str | bytes) or name == "input_ids"
        }
    except (OSError, ValueError, AttributeError, StopIteration, RecursionError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} does not start with a row of {kind} ({first_line(error, 80)}).") from error
    if not usable:
        raise InputError(f"The first row of {path} has no field of text, and no input_ids.")
    return {name: repr(text[:40]) for name, text in sorted(usable.items(), key=lambda field: -len(field[1]))}


def hardware_problem(hardware: str) -> str | None:
    try:
        choose_platform(resolve({}, {"hardware": hardware}).hardware, quiet=True)
    except InputError as error:
        return str(error).partition(". ")[0] + "."
    return None
