"""Reads files of prompts for reinforcement learning. A row's other fields go to the reward functions."""

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.attachments import KINDS, MARK, Attachment, with_spare_marked
from maxdeck.engine.data.chat.conversations import Conversation, RowReader
from maxdeck.engine.data.chat.fields import UNUSED, FieldReport, Fields
from maxdeck.engine.data.chat.layouts import REFERENCE_ANSWER
from maxdeck.engine.data.chat.messages import Message, holds_messages
from maxdeck.engine.data.chat.rendering import Renderer, unwritten_fields
from maxdeck.engine.data.chat.template_form import TemplateForm
from maxdeck.engine.data.corpus import Corpus, token_ids
from maxdeck.engine.data.media.conversations import take_attachments
from maxdeck.engine.data.media.placeholders import (
    MediaReader,
    PlacedMedia,
    PreparedMedia,
    in_order,
    placed,
    row_units,
    units_of,
)
from maxdeck.engine.data.readers.documents import is_blank
from maxdeck.engine.data.readers.formats import open_rows
from maxdeck.engine.data.readers.paths import DataFile
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import call_by_name, run_file

_FORMATTED_FIELD = "prompts"  # MaxText's processors give text that needs no template in this field.
_SURVEYED_ROWS = 1000
_SURVEYED_ROWS_WITH_MEDIA = 100


class Prompt(NamedTuple):
    """Holds one tokenized prompt, with the row that the reward functions see."""

    where: str
    ids: list[int]
    given: Any  # Messages if the row has them, and otherwise text.
    row: Mapping[str, Any]
    answer: Any = None  # The reference answer, whichever field holds it.
    messages: Sequence[Message] = ()  # With any system_prompt.
    variables: Mapping[str, Any] | None = None  # What the row sets for the chat template.
    number: int = 0  # The row's index in its data set.
    media: Sequence[PlacedMedia] = ()

    @property
    def given_messages(self) -> list[Message]:
        """Returns the prompt that the row gives, as messages."""
        return [{"role": "user", "content": self.given}] if isinstance(self.given, str) else self.given


def _processor(path: str) -> Callable[..., Any] | None:
    if not path:
        return None
    process = getattr(run_file(local_path(path), f"dataset_processor_path={path}"), "process_data", None)
    if not callable(process):
        raise InputError(f"dataset_processor_path={path} should define process_data(row).")
    return process


def _names_in_code(path: str) -> set[str]:
    """Returns the parameter names and strings in a user's file, which are the fields that it can read."""
    with suppress(OSError, SyntaxError, ValueError):
        nodes = [*ast.walk(ast.parse(local_path(path).read_bytes()))] if path else []
        strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        return strings | {node.arg for node in nodes if isinstance(node, ast.arg)}
    return set()


class Prompts(Corpus):
    """Reads rows as prompts, through the chat template and any `process_data` of the user's."""

    checks_own_rows = True

    def __init__(self, paths: Sequence[DataFile], columns: Sequence[str], config: Config, tokenizer: Tokenizer) -> None:
        spool = Spool()
        data = config.data
        self._config = config
        self._settings = config.section(RlConfig)
        self._tokenizer = tokenizer
        self._columns = columns
        self._reader = RowReader(data, columns, reads_prompts=True)
        self._field_report = FieldReport()
        self._formatted_reader = RowReader(data, [_FORMATTED_FIELD])
        known = self._reader.known_fields
        super().__init__([open_rows(path, spool, encoding=data.data_encoding, known=known) for path in paths])
        self._process = _processor(self._settings.dataset_processor_path)
        self._for_rewards = _names_in_code(self._settings.reward_functions_path)
        self._for_rewards |= _names_in_code(self._settings.environment_path)
        settings = self._settings
        has_own_rewards = settings.reward_functions_path or settings.environment_path or settings.reward_model_path
        has_built_in_rewards = not has_own_rewards and (settings.reward_functions or config.kind.learns_from_rewards)
        self._needs_answers = bool(has_built_in_rewards) and settings.reward_functions != ("format",)
        self._media = MediaReader.of(config, tokenizer, config.decode.max_prefill_predict_length)
        self._tell = cache(notice)
        self._offered = {  # MaxText's parameters.
            "tmvp_config": SimpleNamespace(**config.flat()),
            "template_config": {},
            "dataset_name": getattr(data, data.data_key),
            "model_tokenizer": getattr(tokenizer, "inner", tokenizer),
        }

    def __getitem__(self, index: int) -> np.ndarray:
        prompt = self.prompt(index)
        return np.array(prompt.ids if prompt else [], np.int32)

    def prompt(self, index: int) -> Prompt | None:
        """Returns a row's prompt, or None if the row is blank, filtered out or too long."""
        found = self._read_prompt(index)
        return found if found and len(found.ids) <= self._config.decode.max_prefill_predict_length else None

    def sample(self, count: int) -> list[Prompt]:
        """Returns up to `count` evenly spaced prompts, including those that are too long."""
        count = min(count, _SURVEYED_ROWS_WITH_MEDIA) if self._media.towers else count
        stride = max(1, math.ceil(len(self) / count))
        return [*filter(None, map(self._read_prompt, range(0, len(self), stride)))]

    def report(self, name: str) -> None:
        """Reports how the fields are read and how many prompts are too long, and refuses a file with no usable one."""
        limit = self._config.decode.max_prefill_predict_length
        sample = self.sample(_SURVEYED_ROWS)
        self.seen_ids = sorted({token for prompt in sample for token in prompt.ids})
        lengths = [len(prompt.ids) for prompt in sample]
        if not lengths:
            raise InputError(f"{name} holds no prompts. Write one on each line, or name another file.")
        self._field_report.tell(name)
        if long := sum(length > limit for length in lengths):
            sampled = (
                " in a sample"
                if len(self) > (_SURVEYED_ROWS_WITH_MEDIA if self._media.towers else _SURVEYED_ROWS)
                else ""
            )
            message = f"In {name}, {long:,} of {len(lengths):,} prompts{sampled} have over "
            message += f"max_prefill_predict_length={limit} tokens, up to {max(lengths):,}"
            if long == len(lengths):
                raise InputError(f"{message}. Raise it.")
            notice(f"{message}, and are left out.")

    def _read_prompt(self, index: int) -> Prompt | None:
        file, number = self.locate(index)
        try:
            row = file[number].content
            row = None if is_blank(row) else self._processed(row)
            if row is None:
                return None
            is_formatted_row = bool(row.get(_FORMATTED_FIELD)) and [*self._columns] in ([], [_FORMATTED_FIELD])
            reader = self._formatted_reader if is_formatted_row else self._reader
            fields = reader.fields(row)
            in_messages, in_fields = self._attachments(fields, file.span.path.parent)
            media_fields = {name for name, use in fields.uses.items() if use in KINDS}
            conversation, answer = reader.prompt(fields, row.keys() if self._process else self._for_rewards)
            empty_answers = fields.empty(REFERENCE_ANSWER) if answer is None and self._needs_answers else []
            if empty_answers:
                raise ValueError(f"the answer in {empty_answers[0]} is empty. Fix or remove the row")
            is_chat = any(holds_messages(fields.row.get(name)) for name, use in fields.uses.items() if use == "prompt")
            given = conversation.messages if is_chat else conversation.messages[-1]["content"]
            if self._media.towers:
                given = _without_markers(given)
                marked = with_spare_marked(conversation.messages, in_messages, in_fields, self._config.data)
                conversation = conversation._replace(messages=marked)
            prepared = self._media.prepared(in_messages)
            if is_formatted_row:
                ids = token_ids(given, self._tokenizer, 0)
            else:
                ids = self._ids(conversation, fields, partial(self._media.filled, media=prepared))
            media = self._placed(ids, in_order(conversation.messages, prepared))
        except ValueError as error:
            raise InputError(f"{file.where(number)}: {error}.") from error
        self._field_report.add_row(fields)
        variables = {name: value for name, value in conversation.options.items() if name != "tools"}
        messages = self._with_system_prompt(conversation.messages)
        # Every stored rollout holds its row, which an image's bytes would swell.
        row = {name: value for name, value in (row | fields.row).items() if name not in media_fields}
        return Prompt(file.where(number), ids, given, row, answer, messages, variables, index, media)

    def _attachments(self, fields: Fields, folder: Path) -> tuple[list[Attachment], list[Attachment]]:
        return take_attachments(fields, self._config.data, folder) if self._media.towers else ([], [])

    def _placed(self, ids: list[int], prepared: Sequence[PreparedMedia]) -> list[PlacedMedia]:
        if not prepared:
            return []
        media = placed(ids, prepared)
        is_kept = len(ids) <= self._config.decode.max_prefill_predict_length
        if is_kept and not units_of(media) <= row_units(self._media.towers, self._config.data):
            raise ValueError("its media does not fit a row. Raise max_media_tokens_per_seq, or lower max_image_tokens")
        return media

    def _processed(self, row: dict[str, Any]) -> dict[str, Any] | None:
        try:
            found = call_by_name(self._process, {"row": row, "x": row, **self._offered}) if self._process else row
        except Exception as error:  # The user's code raises what it likes.
            raise ValueError(f"process_data raised {type(error).__name__}: {first_line(error)}") from error
        if found is not None and not isinstance(found, dict):
            raise ValueError(f"process_data should return a dict or None, not {type(found).__name__}")
        return found

    @cached_property
    def _form(self) -> TemplateForm:
        assert isinstance(self._tokenizer, HuggingFaceTokenizer)
        return TemplateForm(self._tokenizer)

    def _with_system_prompt(self, messages: list[Message]) -> list[Message]:
        system = self._settings.system_prompt
        if system and all(message["role"] not in ("system", "developer") for message in messages):
            return [{"role": "system", "content": system}, *messages]
        return messages

    def _ids(self, conversation: Conversation, fields: Fields, filled: Callable[[str], str]) -> list[int]:
        tokenizer = self._tokenizer
        messages = self._with_system_prompt(conversation.messages)
        is_one_text = len(messages) == 1 and not conversation.options
        if not (isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.has_chat_template):
            if not is_one_text:
                raise ValueError("messages need a chat template, and the tokenizer has none. Set chat_template_path")
            return token_ids(filled(messages[0]["content"]), tokenizer, 0, as_prompt=True)
        text = messages[-1]["content"]
        if self._form.is_formatted(text):
            if not is_one_text:
                raise ValueError("the prompt is already in a chat format, so nothing can be added to it. Unformat it")
            self._tell("Some prompts are already in a chat format, so they get no template.")
            return tokenizer.pieces(self._form.missing_bos(text) + filled(text))[0]
        asked = Conversation(messages, [], conversation.options | {"add_generation_prompt": True})
        text = Renderer(self._form, self._tell).write(asked).rendering.text
        fields.uses |= dict.fromkeys(unwritten_fields(conversation, text), UNUSED)
        return tokenizer.pieces(filled(text))[0]


def _without_markers(given: str | list[Message]) -> str | list[Message]:
    if isinstance(given, str):
        return MARK.sub("", given)
    return [message | {"content": MARK.sub("", message["content"])} for message in given]
