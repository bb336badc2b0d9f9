"""Files of prompts for reinforcement learning. A row's other fields go to the rewards."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.conversations import as_messages, read_conversation
from maxdeck.engine.data.corpus import Corpus, token_ids
from maxdeck.engine.data.documents import is_blank
from maxdeck.engine.data.formats import open_rows
from maxdeck.engine.data.spool import Spool
from maxdeck.engine.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import InputError, first_line, some
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import call_by_name, run_file

FIELDS, _FINISHED = ("prompt", "messages", "question", "problem"), "prompts"  # MaxText's processors give the last.
_SURVEYED_ROWS = 1000


class Prompt(NamedTuple):
    where: str
    ids: list[int]
    given: Any  # Text or messages.
    row: Mapping[str, Any]


def _processor(path: str) -> Callable[..., Any] | None:
    if not path:
        return None
    process = getattr(run_file(local_path(path), f"dataset_processor_path={path}"), "process_data", None)
    if not callable(process):
        raise InputError(f"dataset_processor_path={path} should define process_data(row).")
    return process


class Prompts(Corpus):
    def __init__(self, paths: Sequence[Path], columns: Sequence[str], config: Config, tokenizer: Tokenizer) -> None:
        spool, data = Spool(), config.data
        super().__init__([open_rows(path, None, spool) for path in paths])
        self._fields, self._config, self._tokenizer = columns or (_FINISHED, *FIELDS), config, tokenizer
        self._process = _processor(config.rl.dataset_processor_path)
        self._offered = {  # MaxText's parameters.
            "tmvp_config": SimpleNamespace(**config.flat()),
            "template_config": {},
            "dataset_name": getattr(data, data.data_key),
            "model_tokenizer": getattr(tokenizer, "inner", tokenizer),
        }

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(prompt.ids if (prompt := self.prompt(index)) else [], np.int32)

    def prompt(self, index: int) -> Prompt | None:
        """None for a row that is left out."""
        found = self._whole(index)
        return found if found and len(found.ids) <= self._config.decode.max_prefill_predict_length else None

    def report(self, name: str) -> None:
        limit, spacing = self._config.decode.max_prefill_predict_length, 1 + len(self) // _SURVEYED_ROWS
        lengths = [len(prompt.ids) for prompt in map(self._whole, range(0, len(self), spacing)) if prompt]
        if not lengths:
            raise InputError(f"{name} holds no prompts. Write one on each line, or name another file.")
        if long := sum(length > limit for length in lengths):
            told = f"In {name}, {long:,} of {len(lengths):,} prompts{' in a sample' * (spacing > 1)} have over "
            told += f"max_prefill_predict_length={limit} tokens, up to {max(lengths):,}"
            if long == len(lengths):
                raise InputError(f"{told}. Raise it.")
            notice(f"{told}, and are left out.")

    def _whole(self, index: int) -> Prompt | None:
        file, number = self._place(index)
        try:
            if is_blank(row := file[number].content) or (row := self._processed(row)) is None:
                return None
            if (field := next((name for name in self._fields if row.get(name)), None)) is None:
                raise ValueError(
                    f"expected a prompt in {' or '.join(x for x in self._fields if x != _FINISHED)}, but found "
                    f"{some(row) or 'no field'}. Mend the row, or name the field in train_data_columns"
                )
            row = row if field == _FINISHED else row | {field: as_messages(row[field])}
            return Prompt(file.where(number), self._ids(row, field), row[field], row)
        except ValueError as error:
            raise InputError(f"{file.where(number)}: {error}.") from error

    def _processed(self, row: dict[str, Any]) -> dict[str, Any] | None:
        try:
            found = call_by_name(self._process, {"row": row, "x": row, **self._offered}) if self._process else row
        except Exception as error:  # The user's code raises what it likes.
            raise ValueError(f"process_data raised {type(error).__name__}: {first_line(error)}") from error
        if found is not None and not isinstance(found, dict):
            raise ValueError(f"process_data should return a dict or None, not {type(found).__name__}")
        return found

    def _ids(self, row: Mapping[str, Any], field: str) -> list[int]:
        tokenizer, given, system = self._tokenizer, row[field], self._config.rl.system_prompt
        if field == _FINISHED or not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template):
            if not isinstance(given, str) or (system and field != _FINISHED):
                raise ValueError("messages need a chat template, and the tokenizer has none. Set chat_template_path")
            return token_ids(given, tokenizer, 0, as_prompt=field != _FINISHED)
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        conversation = read_conversation({**row, "system": row.get("system") or system, field: messages}, [field])
        asked = conversation.messages[: -1 if conversation.messages[-1]["role"] == "assistant" else None]
        return tokenizer.pieces(tokenizer.render(asked, **conversation.options | {"add_generation_prompt": True}))[0]
