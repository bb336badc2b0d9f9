"""Converts texts and conversations, with any media, to prompt tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from maxdeck.engine.data.chat.attachments import Attachment, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader, PlacedMedia, PreparedMedia, in_order, placed
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError

Messages = Sequence[Mapping[str, str]]  # Each has a role and a content.
Render = Callable[[Messages], str]  # It applies a chat template.
NO_TEMPLATE = "This model has no chat template, so it is given a plain transcript to continue."


def chat_prompt(
    tokenizer: Tokenizer, messages: Messages, filled: Callable[[str], str] = str, render: Render | None = None
) -> tuple[list[int], tuple[str, ...]]:
    """Returns the tokens that precede the assistant's turn, and any strings that end that turn."""
    if tokenizer.has_chat_template:
        return tokenizer.encode(filled((render or tokenizer.chat_text)(messages))), ()
    turns = [f"{message['role'].capitalize()}: {message['content'].strip()}" for message in messages]
    return tokenizer.encode(filled("\n".join([*turns, "Assistant:"])), as_prompt=True), ("\nUser:", "\nAssistant:")


class Prompt(NamedTuple):
    """Holds a prompt's tokens, its stop strings, and the media that its placeholders stand for."""

    ids: list[int]
    stop_strings: tuple[str, ...]
    media: list[PlacedMedia]


@contextmanager
def as_bad_input() -> Iterator[None]:
    """Converts a media reader's ValueError, which is a sentence fragment, into an InputError."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{str(error)[:1].upper()}{str(error)[1:]}.") from error


def media_chat_prompt(
    reader: MediaReader, messages: Messages, media: Sequence[PreparedMedia], render: Render | None = None
) -> Prompt:
    """Returns the prompt for messages that contain markers for `media`."""
    ids, stops = chat_prompt(reader.tokenizer, messages, partial(reader.filled, media=media), render)
    with as_bad_input():
        return Prompt(ids, stops, placed(ids, in_order(messages, media)))


def media_prompt(reader: MediaReader, text: str, attachments: Sequence[Attachment]) -> Prompt:
    """Returns the prompt for a text with attachments: a user's turn if there is a chat template, or else plain text."""
    with as_bad_input():
        messages = with_spare_marked([{"role": "user", "content": text}], [], attachments, reader.config)
        media = reader.prepared(attachments)
        if reader.tokenizer.has_chat_template:
            return media_chat_prompt(reader, messages, media)
        ids = reader.tokenizer.encode(reader.filled(messages[0]["content"], media), as_prompt=True)
        return Prompt(ids, (), placed(ids, in_order(messages, media)))
