"""Checks single answers to a wizard. To stay fast, it reads only the first rows of the data."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from maxdeck.engine.config.architecture import preset_file_of, preset_files
from maxdeck.engine.config.load import merge_settings, stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.readers.locations import training_data
from maxdeck.engine.data.readers.paths import format_of
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel.devices import choose_platform

_ROWS = 20


def _with_known_family(key: str, model: str) -> Config:
    config = merge_settings({}, {key: model})
    if preset_file_of(config.model.architecture) is None:
        kind = config.model.architecture.get("model_type")
        built = ", ".join(file.decoder_block for file in preset_files())
        raise InputError(f"{model} is of the family {kind}, which is not supported; these are: {built}.")
    return config


def check_shape(model: str) -> None:
    """Raises unless `model` is a preset or a stored model of a built-in family."""
    _with_known_family("model_name", model)


def check_weights(model: str) -> None:
    """Raises unless `model` names stored weights of a built-in family."""
    stored_model(_with_known_family("load_parameters_path", model), model)


def check_tokenizer(model: str, tokenizer: str) -> None:
    """Raises unless the tokenizer loads for this model."""
    from maxdeck.engine.data.tokenizers.tokenizer import load_tokenizer

    load_tokenizer(merge_settings({}, {"model_name": model, "tokenizer_path": tokenizer}), None)


def _first_rows(pattern: str, columns: Sequence[str] = ()) -> tuple[Path, list[tuple[str, Any]]]:
    """Returns the first file, and its first rows with their locations, or no rows if its format has no fields."""
    from maxdeck.engine.data.chat.fields import normalized
    from maxdeck.engine.data.chat.layouts import ROW_FIELDS
    from maxdeck.engine.data.readers.formats import contents, format_of_content, open_documents, open_rows, open_span
    from maxdeck.engine.data.readers.spool import Spool

    path = next(iter(training_data(merge_settings({}, {"dataset_path": pattern}), quiet=True)[0].files))
    spool = Spool()
    kind = format_of(path)
    has_fields = (format_of_content(open_span(path, spool)) if kind == "text" else kind) not in ("text", "megatron")
    file = (
        open_rows(path, spool, known={*ROW_FIELDS, *map(normalized, columns)}, enough=_ROWS)
        if has_fields
        else open_documents(open_span(path, spool), "", spool, 2**12)
    )
    rows = [*islice(contents(file), _ROWS)]
    if not rows:
        raise InputError(f"{path} is empty.")
    return path, rows if has_fields else []


def check_rows(job: str, columns: Sequence[str], pattern: str) -> None:
    """Raises unless the row reader of `job` (sft, dpo or rl) accepts the first rows."""
    from maxdeck.engine.config.data import DataConfig
    from maxdeck.engine.data.chat.conversations import RowReader

    path, rows = _first_rows(pattern, columns)
    if not rows:
        raise InputError(f"{path} has no fields, and {job} needs them. See docs/{job}.md, or choose finetune.")
    reader = RowReader(DataConfig(), columns)
    read = {"sft": reader.example, "dpo": reader.pair, "rl": lambda fields: reader.prompt(fields, ())}[job]
    for where, row in rows:
        try:
            read(reader.fields(row))
        except ValueError as error:
            raise InputError(f"{where}: {error}. --column names the fields to read.") from error


def text_fields(pattern: str) -> dict[str, str]:
    """Returns the fields of the first rows that could hold the text, longest first, each with a short excerpt."""
    path, placed = _first_rows(pattern)
    rows = [row for _, row in placed]
    if not rows:
        return {}
    values = ((name, x) for row in rows for name, x in row.items() if isinstance(x, str) or name == "input_ids")
    longest_first = sorted(((name, str(value)) for name, value in values), key=lambda field: -len(field[1]))
    if not longest_first:
        raise InputError(f"The first rows of {path} have no field of text, and no input_ids. For chats, choose sft.")
    starts = {name: repr(text[:40]) for name, text in reversed(longest_first)}
    return {name: starts[name] for name, _ in longest_first}


def hardware_problem(hardware: str) -> str | None:
    """Returns why this host cannot run on that kind of hardware, or None if it can."""
    try:
        choose_platform(merge_settings({}, {"hardware": hardware}).hardware, quiet=True)
    except InputError as error:
        return str(error).partition(". ")[0] + "."
    return None
