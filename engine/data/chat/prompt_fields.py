"""Builds a row's prompt from its instruction, passage and choices. A ValueError says what is wrong with the row."""

import json
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from maxdeck.engine.data.chat import layouts
from maxdeck.engine.data.chat.fields import Fields, is_free_text, is_missing, normalized
from maxdeck.engine.data.chat.messages import Message, as_text, holds_messages, holds_parts, parsed, read_messages

PROMPT = "prompt"  # The use of a field that becomes part of it.


class RowPrompt(NamedTuple):
    """Holds the messages of a row's prompt, and its choices if it has any."""

    messages: list[Message]
    choices: dict[str, str] = {}  # By label, in a multiple-choice question.
    is_guess: bool = False  # The row has no field that is named as a prompt.


def read_prompt(fields: Fields, use_of_messages: str) -> RowPrompt:
    """Reads the prompt from the field of messages if there is one, or else from every prompt-like field."""
    for name in fields.filled(layouts.CONVERSATION):
        if normalized(name) in layouts.CONVERSATION[:3] or holds_messages(fields.row[name]):
            messages = read_messages(fields.row[name])
            if use_of_messages != PROMPT or _include_own_prompt(messages, fields):
                fields.take(name, use_of_messages)
                return RowPrompt(messages)
    asked = fields.filled(layouts.PROMPT)
    context = fields.filled(layouts.CONTEXT)
    instruction = fields.name("instruction")
    if instruction in asked and fields.name("output"):
        asked.sort(key=lambda name: name != instruction)  # Beside Alpaca's fields, `prompt` often holds all of them.
    is_guess = not asked and not fields.filled(["input"])
    empty = fields.empty(layouts.PROMPT) if is_guess else []
    if empty:
        raise ValueError(f"the prompt in {empty[0]} is empty. Fix or remove the row")
    if not asked and not context and any(map(fields.name, layouts.ANSWER)):
        context = fields.filled(layouts.TEXT)
    if not (names := asked + context):
        return RowPrompt([])
    if holds_messages(fields.row[names[0]]):
        return RowPrompt(read_messages(fields.take(names[0], PROMPT)))
    history = [name for name in names[1:] if holds_messages(fields.row[name])]
    earlier = read_messages(fields.take(history[0], "earlier turns")) if history else []
    texts = {name: column_text(fields.row[name]) for name in names if name not in history}
    first = texts[names[0]]
    for name, text in [*texts.items()][1:]:
        is_repeated = text == first or (is_free_text(text) and text in first) or (name in asked and first in text)
        if is_repeated:
            del texts[name]
    order = sorted(texts, key=lambda name: name != instruction)
    fields.uses |= dict.fromkeys(order, PROMPT)
    choices = _read_choices(fields)
    text = "\n\n".join(filter(None, [*(texts[name] for name in order), _listed(choices)]))
    return RowPrompt([*earlier, {"role": "user", "content": text}], choices, is_guess)


def _include_own_prompt(messages: Sequence[Message], fields: Fields) -> bool:
    """Returns whether the messages hold the row's `prompt`, if any. Otherwise that field is the prompt."""
    prompts = [fields.row[name] for name in fields.filled(["prompt"])]
    return all(isinstance(x, str) and any(x.strip() in message["content"] for message in messages) for x in prompts)


def named_prompt(fields: Fields, names: Sequence[str]) -> RowPrompt:
    """Builds the prompt from the named fields. Their texts are joined by blank lines into one user message."""
    messages: list[Message] = []
    texts = []
    choices = {}
    for name in names:
        value = fields.take(name, PROMPT)
        if is_missing(value):
            continue
        if holds_messages(value):
            messages += read_messages(value)
        elif normalized(name) in layouts.SYSTEM and len(names) > 1:
            del fields.uses[name]  # It is added with the other fields that go beside the messages.
        elif normalized(name) in layouts.CHOICES:
            choices = _labelled_choices(value)
            texts.append(_listed(choices))
        else:
            texts.append(column_text(value))
    if names and not messages and not texts:
        raise ValueError(f"the prompt in {names[0]} is empty. Fix or remove the row")
    if texts:
        messages.append({"role": "user", "content": "\n\n".join(texts)})
    return RowPrompt(messages, choices)


def column_text(value: Any) -> str:
    """Returns a field's value as text. A list of texts becomes paragraphs, and other nested data JSON."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return "\n\n".join(value)
    if isinstance(value, list | dict) and not holds_parts(value):
        return json.dumps(value, ensure_ascii=False)
    return as_text(value)


def _listed(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def _read_choices(fields: Fields) -> dict[str, str]:
    if (given := fields.take_first(layouts.CHOICES, PROMPT)) is not None:
        return _labelled_choices(given)
    for names in layouts.CHOICE_COLUMNS:
        filled = fields.filled(names)
        if len(filled) > 1:
            return {name[-1].upper(): as_text(fields.take(name, PROMPT)) for name in filled}
    return {}


def _labelled_choices(given: Any) -> dict[str, str]:
    choices = parsed(given, (list, dict), "the list of choices")
    if isinstance(choices, dict) and choices.keys() == {"label", "text"}:
        choices = dict(zip(choices["label"], choices["text"], strict=True))
    if isinstance(choices, list):
        labels = ascii_uppercase if len(choices) <= len(ascii_uppercase) else range(len(choices))
        choices = dict(zip(labels, choices, strict=False))
    return {str(label): column_text(text) for label, text in choices.items()}


def chosen_label(answer: Any, choices: Mapping[str, str]) -> str | None:
    """Returns the label of the choice that an answer indexes, from 0, or None if the answer is no index."""
    text = str(answer).strip()
    if not text.isdecimal() or (isinstance(answer, str) and text in choices):
        return None
    label = [*choices][int(text)] if int(text) < len(choices) else None
    is_a_choice = text in choices.values()
    if label is None and not is_a_choice:
        raise ValueError(f"the answer {text} is no index, from 0, of the {len(choices)} choices. Use row_template")
    if label is not None and is_a_choice and choices[label] != text and isinstance(answer, str):
        raise ValueError(f"the answer {text} may be an index or the text of a choice. Say which with row_template")
    return label
