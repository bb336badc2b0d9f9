"""Tokenizes a prompt with its candidate continuations, and finds where the candidates' tokens begin."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, common_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.prompts import NO_TEMPLATE, as_bad_input, chat_prompt
from maxdeck.engine.notices import notice


class Choices(NamedTuple):
    """Holds the tokens of a prompt and of the candidates that may follow it."""

    prompt: list[int]  # As given, for its next token.
    context: list[int]  # What precedes each candidate. It may stop short of the prompt's end.
    candidates: list[list[int]]


def is_conversation(prompt: Any) -> bool:
    """Returns whether a prompt is a list of messages."""
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def encode_prompt(prompt: Any, tokenizer: Tokenizer | None, vocabulary: int) -> tuple[list[int], tuple[str, ...]]:
    """Returns the tokens of a text, of token ids or of messages, and the strings that end the answer."""
    if not is_conversation(prompt):
        with as_bad_input():
            return token_ids(prompt, tokenizer, vocabulary, as_prompt=True), ()
    if tokenizer is None:
        raise InputError("Messages need a tokenizer, and this model has none. Load it with tokenizer_path=.")
    if not all(isinstance(x, dict) and isinstance(x.get(n), str) for x in prompt for n in ("role", "content")):
        raise InputError('Each message needs a role and a content, as text: {"role": "user", "content": "Hi"}.')
    if not tokenizer.has_chat_template:
        notice(NO_TEMPLATE)
    return chat_prompt(tokenizer, prompt)


def encode_choices(prompt: Any, candidates: Any, tokenizer: Tokenizer | None, vocabulary: int) -> Choices:
    """Tokenizes a prompt and its candidates. They are tokenized together if all are text, and otherwise apart."""
    _check(candidates)
    ids, _ = encode_prompt(prompt, tokenizer, vocabulary)
    with as_bad_input():
        apart = [token_ids(each, tokenizer, vocabulary) for each in candidates]
    choices = Choices(ids, ids, apart)
    if tokenizer and candidates and all(isinstance(each, str) for each in (prompt, *candidates)):
        choices = Choices(ids, *_split_at_boundary(prompt, candidates, tokenizer))
    if not choices.context:
        raise InputError("The prompt is empty. Give at least one token to continue from.")
    if [] in choices.candidates:
        raise InputError(f"Candidate {choices.candidates.index([]) + 1} has no tokens. Fill it in, or remove it.")
    return choices


def _check(candidates: Any) -> None:
    if not isinstance(candidates, list):
        raise InputError('The candidates should be a list, such as [" yes", " no"].')
    for number, each in enumerate(candidates, 1):
        if type(each) is int:
            raise InputError(f'Candidate {number} is a number. Write "{each}" for the text, or [{each}] for the token.')
        if not isinstance(each, str | list) or not each:
            raise InputError(f"Candidate {number} should be a text or a list of token ids, and not empty.")


def _split_at_boundary(
    prompt: str, candidates: Sequence[str], tokenizer: Tokenizer
) -> tuple[list[int], list[list[int]]]:
    """Tokenizes each whole text, and cuts it after the tokens of the prompt without its trailing whitespace.

    That is lm-evaluation-harness's rule. Where a token spans the cut, the harness scores a text that was not given.
    Here the cut moves back instead, equally for all candidates, so that their scores can still be compared.
    """
    context = tokenizer.encode(prompt.rstrip(), as_prompt=True)
    wholes = [tokenizer.encode(prompt + each, as_prompt=True) for each in candidates]
    cut = min(common_length(context, whole) for whole in wholes)
    if cut < len(context) and prompt.strip():
        notice(
            "A candidate shares a token with the end of its prompt, so all of that prompt's candidates are scored from "
            "the start of that token. A candidate that is a new word should begin with a space."
        )
    start = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None][:1]
    return context[:cut] or start, [whole[cut:] for whole in wholes]
