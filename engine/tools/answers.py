"""Quick checks of single answers to a wizard. Data is judged by its first rows: a job's reader scans whole files."""

import codecs
import json
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from maxdeck.engine.config.load import resolve, stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.shape import preset_file_of, preset_files
from maxdeck.engine.data.paths import CODECS, find_files, format_of
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.parallel.devices import choose_platform
from maxdeck.engine.storage.files import encoding_of

_HEAD_BYTES, _ROWS = 2**22, 20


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
    """The fields of the first rows that could hold the text, each with its start, the longest first."""
    import pyarrow

    path = find_files(pattern, quiet=True)[0]
    try:
        with pyarrow.input_stream(path, CODECS.get(path.suffix.lower())) as stream:
            rows = _parquet_rows(stream) if format_of(path) == "parquet" else _text_rows(path, stream.read(_HEAD_BYTES))
    except (OSError, StopIteration, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read, or is empty ({first_line(error, 80)}).") from error
    values = ((name, x) for row in rows for name, x in row.items() if isinstance(x, str | bytes) or name == "input_ids")
    longest_first = sorted(((name, str(value)) for name, value in values), key=lambda field: -len(field[1]))
    if rows and not longest_first:
        raise InputError(f"The first rows of {path} have no field of text, and no input_ids.")
    starts = {name: repr(text[:40]) for name, text in reversed(longest_first)}
    return {name: starts[name] for name, _ in longest_first}


def _parquet_rows(stream: Any) -> list[dict[str, Any]]:
    from pyarrow import BufferReader, parquet

    file = parquet.ParquetFile(stream if stream.seekable() else BufferReader(stream.read()))
    return next(file.iter_batches(_ROWS)).to_pylist()


def _text_rows(path: Path, head: bytes) -> list[dict[str, Any]]:
    """Plain text has none."""
    try:
        text = codecs.getincrementaldecoder(encoding_of(head))().decode(head)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from error
    if not text.strip() or "\0" in text:
        raise InputError(f"{path} is empty, or is not text.")
    if format_of(path) == "text":
        return []
    lines = re.split(r"[\r\n]", text)[: -1 if len(head) == _HEAD_BYTES else None]  # The last may be cut short.
    with suppress(ValueError, RecursionError):
        rows = [json.loads(x, strict=False) for x in islice(filter(None, (x.strip("\ufeff \t") for x in lines)), _ROWS)]
        if all(isinstance(row, dict) for row in rows):
            return rows
    raise InputError(f'{path} should hold one JSON object a line, such as {{"text": "..."}}.')


def hardware_problem(hardware: str) -> str | None:
    try:
        choose_platform(resolve({}, {"hardware": hardware}).hardware, quiet=True)
    except InputError as error:
        return str(error).partition(". ")[0] + "."
    return None
