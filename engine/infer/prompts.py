"""From texts and conversations, with any media, to a prompt's tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from maxdeck.engine.data.chat.attachments import Attachment, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader, Placed, Prepared, in_order, placed
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError

Messages = Sequence[Mapping[str, str]]  # Each has a role and a content.
NO_TEMPLATE = "This model has no chat template, so it is given a plain transcript to continue."


def chat_prompt(
    tokenizer: Tokenizer, messages: Messages, filled: Callable[[str], str] = str
) -> tuple[list[int], tuple[str, ...]]:
    """The tokens after which the assistant speaks, and the strings that end its turn."""
    if tokenizer.has_chat_template:
        return tokenizer.encode(filled(tokenizer.chat_text(messages))), ()
    turns = [f"{message['role'].capitalize()}: {message['content'].strip()}" for message in messages]
    return tokenizer.encode(filled("\n".join([*turns, "Assistant:"])), as_prompt=True), ("\nUser:", "\nAssistant:")


class Prompt(NamedTuple):
    ids: list[int]
    stop_strings: tuple[str, ...]
    media: list[Placed]


@contextmanager
def as_bad_input() -> Iterator[None]:
    """The readers of media leave it to their caller to say where a fault is."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{str(error)[:1].upper()}{str(error)[1:]}.") from error


def media_chat_prompt(reader: MediaReader, messages: Messages, media: Sequence[Prepared]) -> Prompt:
    """The messages have marks for any of `media`."""
    ids, stops = chat_prompt(reader.tokenizer, messages, partial(reader.filled, media=media))
    with as_bad_input():
        return Prompt(ids, stops, placed(ids, in_order(messages, media)))


def media_prompt(reader: MediaReader, text: str, attachments: Sequence[Attachment]) -> Prompt:
    """The user's turn, if the model has a chat template, and else a text to continue."""
    with as_bad_input():
        messages = with_spare_marked([{"role": "user", "content": text}], [], attachments, reader.config)
        media = reader.prepared(attachments)
        if reader.tokenizer.has_chat_template:
            return media_chat_prompt(reader, messages, media)
        ids = reader.tokenizer.encode(reader.filled(messages[0]["content"], media), as_prompt=True)
        return Prompt(ids, (), placed(ids, in_order(messages, media)))
