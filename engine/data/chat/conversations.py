"""Reads rows of any known layout as conversations, for SFT, DPO, KTO, distillation and RL.

layouts.py has the names of the fields. A ValueError says what is wrong with the row.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from maxdeck.engine.config.schema import DataConfig
from maxdeck.engine.data.chat import layouts
from maxdeck.engine.data.chat.attachments import COLUMNS as MEDIA_COLUMNS
from maxdeck.engine.data.chat.fields import (
    UNUSED,
    Fields,
    is_free_text,
    is_missing,
    nested,
    normalized,
    shown,
    texts_in,
)
from maxdeck.engine.data.chat.messages import (
    IS_LEARNED,
    REASONING_KEYS,
    Message,
    as_boolean,
    as_text,
    holds_messages,
    holds_parts,
    is_marked_to_learn,
    parsed,
    read_messages,
    read_tools,
)
from maxdeck.engine.data.chat.pretokenized import TOKEN_FIELD, masks_in
from maxdeck.engine.data.chat.prompt_fields import (
    PROMPT,
    RowPrompt,
    chosen_label,
    column_text,
    named_prompt,
    read_prompt,
)
from maxdeck.engine.data.chat.row_template import RowTemplate

# Some of the uses of a field.
REPLY = "reply"
CONVERSATION = "conversation"
REWARDS = "rewards"
_BESIDE = (*layouts.SYSTEM, *layouts.HISTORY, *layouts.TOOLS, *layouts.DOCUMENTS, *layouts.TEMPLATE_OPTIONS)
_RESERVED_OPTIONS = {"self", "messages", "chat_template", "add_generation_prompt", "continue_final_message"}
_MARKS = (*layouts.DESIRABLE, *layouts.TRAIN_MARKS, *layouts.SKIP_MARKS)
# When row_template makes a field of the first group, the row's own fields of the second are not looked for.
_REPLACED_BY_TEMPLATE = (
    ({*layouts.CONVERSATION, *layouts.TEXT}, (*layouts.PROMPT, *layouts.CONTEXT, *layouts.CHOICES, *layouts.ANSWER)),
    ({*layouts.PROMPT}, (*layouts.PROMPT, *layouts.CONTEXT, *layouts.CHOICES)),
    ({*layouts.ANSWER}, (*layouts.ANSWER, *layouts.REASONING)),
)


class Conversation(NamedTuple):
    """Holds the messages of one example, and says which of them are trained on."""

    messages: list[Message]
    learned: list[int]  # The indexes of the assistant's messages that are trained on.
    options: dict[str, Any]  # The template's other variables, such as tools.
    masked: Sequence[int] = ()  # The indexes of the messages that the row marks as not to be learned.


class Segments(NamedTuple):
    """Holds text that takes no chat template, in pieces that are each trained on or not."""

    pieces: list[tuple[str, bool]]


class Tokenized(NamedTuple):
    """Holds a row's own token ids, with its masks by field name."""

    ids: Any
    masks: dict[str, list[Any]]


class RowReader:
    """Interprets rows. `columns` is train_data_columns; without it, each row's own fields give its layout."""

    def __init__(self, config: DataConfig, columns: Sequence[str], *, reads_prompts: bool = False) -> None:
        self._columns = columns
        self._ignored_as_given = config.ignored_columns
        self._ignored = {normalized(name) for name in config.ignored_columns}
        default_field = "prompt" if reads_prompts else "text"
        self._template = RowTemplate(config.row_template, default_field) if config.row_template else None
        named = {*columns, *(self._template.reads if self._template else ())}
        self._named = {normalized(name) for name in named}
        self.known_fields = self._named | layouts.ROW_FIELDS

    def needs(self, column: str) -> bool:
        """Returns whether a table's column has to be read."""
        name = normalized(column)
        if name in self._ignored and name not in self._named:
            return False
        return not self._columns or name in (*self._named, *_BESIDE, *_MARKS, *MEDIA_COLUMNS)

    def fields(self, row: Mapping[str, Any]) -> Fields:
        """Returns the row's fields, after `row_template` and `ignored_columns` have been applied."""
        made, consumed = self._template.apply(row) if self._template else ({}, [])
        uses = {name: UNUSED for name in row if normalized(name) in self._ignored or normalized(name) in made}
        uses |= dict.fromkeys(consumed, "row_template")
        fields = Fields({name: value for name, value in row.items() if name not in uses} | made, self._ignored_as_given)
        fields.uses |= {f"{name} (as stored)" if name in made else name: use for name, use in uses.items()}
        for made_names, replaced in _REPLACED_BY_TEMPLATE:
            if made.keys() & made_names:
                fields.hide(name for name in (*replaced, *layouts.CONVERSATION) if name not in made)
        for name in fields.filled(("input", "request", "body")):  # OpenAI nests a whole request in a row.
            inner = nested(fields.row[name])
            if isinstance(inner, dict) and "messages" in inner:
                fields.unpack(name, inner)
        return fields

    def example(self, fields: Fields) -> Conversation | Segments | Tokenized:
        """Reads a row for SFT."""
        _require_no_media(fields)
        if self._columns:
            return self._named_example(fields)
        if fields.filled([TOKEN_FIELD]) and masks_in(fields.row).keys() - {"attention_mask"}:
            return _tokenized(fields)
        prompt = read_prompt(fields, CONVERSATION)
        is_whole = CONVERSATION in fields.uses.values()
        if is_whole and any(message["role"] == "assistant" for message in prompt.messages[-1:]):
            conversation = _with_marks(fields, _assembled(fields, [], prompt.messages))
            fields.require_no_lost_text(fields.filled((*layouts.CONTEXT, *layouts.SYSTEM, *layouts.CHOICES)))
            return conversation
        names = (*layouts.ANSWER, *(layouts.CHOICE_ANSWER if prompt.choices else ()))
        answer = next((name for name in map(fields.name, names) if name and name not in fields.uses), None)
        if answer is None and is_whole:
            return _with_marks(fields, _assembled(fields, [], prompt.messages))
        if answer is None or not prompt.messages:
            return _without_template(fields, has_prompt=bool(prompt.messages and not prompt.is_guess))
        conversation = _answered(fields, prompt, answer, REPLY)
        _add_reasoning(fields, conversation)
        conversation = _with_marks(fields, conversation)
        fields.require_no_lost_text(any_text=prompt.is_guess)
        return conversation

    def _named_example(self, fields: Fields) -> Conversation | Segments | Tokenized:
        *asked, answer = self._named_fields(fields, "name one field of messages, or those of the prompt and its answer")
        if asked:
            return _with_marks(fields, _answered(fields, named_prompt(fields, asked), answer, REPLY))
        if normalized(answer) == TOKEN_FIELD:
            return _tokenized(fields)
        return _with_marks(fields, _assembled(fields, [], read_messages(fields.take(answer, CONVERSATION))))

    def _named_fields(self, fields: Fields, fix: str, answers: int = 1) -> list[str]:
        """Returns the named columns as the row spells them. Of a prompt's, only the first must exist."""
        found = [fields.name(column) for column in self._columns]
        if not all([found[0], *found[len(found) - answers :]]):
            raise fields.expected(f"the fields {' and '.join(self._columns)}", f"in train_data_columns {fix}")
        return [name for name in found if name]

    def pair(self, fields: Fields) -> Sequence[Conversation] | Sequence[str]:
        """Reads a row for DPO: the chosen side and the rejected one. Without a prompt they are whole texts."""
        _require_no_media(fields)
        if self._columns:
            *asked, chosen, rejected = self._named_fields(fields, "name the prompt's fields, then the two answers'", 2)
            answers = [chosen, rejected]
        else:
            asked = []
            answers = _compared_answers(fields)
        values = [_filled_answer(fields, name, use) for name, use in zip(answers, ("chosen", "rejected"), strict=True)]
        if all(map(_has_own_prompt, values)):
            prompt = RowPrompt([])
        else:
            prompt = named_prompt(fields, asked) if self._columns else read_prompt(fields, PROMPT)
        if (
            len(prompt.messages) > 1
            and prompt.messages[-1]["content"] in texts_in(values)
            and prompt.messages[-1]["role"] == "assistant"
        ):
            prompt = prompt._replace(messages=prompt.messages[:-1])  # The conversation ends with one of the answers.
        if prompt.messages or any(map(holds_messages, values)):
            both = [_answered(fields, prompt, name, fields.uses[name]) for name in answers]
            questions = {
                next((x["content"].strip() for x in side.messages if x["role"] == "user"), None) for side in both
            }
            if None in questions:
                raise _no_prompt(fields)
            if len(questions) > 1:
                raise ValueError("the two conversations begin with different prompts. Fix or remove the row")
            if not self._columns:
                maybe_prompt = fields.filled((*layouts.PROMPT, *layouts.CONTEXT, *layouts.SYSTEM, *layouts.CHOICES))
                fields.require_no_lost_text(None if prompt.messages else maybe_prompt, any_text=prompt.is_guess)
            return both
        texts = [as_text(value) for value in values]
        if not self._columns:
            fields.require_no_lost_text(any_text=True)
            if texts[0].split()[0] != texts[1].split()[0]:
                raise _no_prompt(fields)
        return texts

    def labelled(self, fields: Fields) -> tuple[Conversation, bool]:
        """Reads a row for KTO: a conversation of which only the last reply counts, and whether that is desirable."""
        name = next(iter(fields.filled(layouts.DESIRABLE)), None)
        if name is None:
            fix = "run `maxdeck dpo` on pairs" if fields.name("chosen") else "make that field with row_template"
            raise fields.expected("a label that is true or false", fix)
        is_desirable = as_boolean(fields.take(name, "whether it is desirable"), name)
        conversation = self.example(fields)
        if not isinstance(conversation, Conversation):
            raise _no_prompt(fields)
        return conversation._replace(learned=conversation.learned[-1:]), is_desirable

    def prompt(self, fields: Fields, for_rewards: Collection[str]) -> tuple[Conversation, Any]:
        """Reads a row for RL: its prompt, and any reference answer. Reward code reads the fields `for_rewards`."""
        _require_no_media(fields, for_rewards)
        if self._columns:
            prompt = named_prompt(fields, self._named_fields(fields, "name the prompt's fields", 0))
        else:
            # A field named `prompt` is complete, and what the rewards read beside it may be secret.
            is_complete = fields.filled(("prompt", *layouts.CONVERSATION))
            secret = {*for_rewards} - {*is_complete, *fields.filled(_BESIDE)} if is_complete else set()
            fields.uses |= {name: REWARDS for name in fields.row if name in secret}
            prompt = read_prompt(fields, PROMPT)
        if not prompt.messages:
            raise _no_prompt(fields)
        conversation = _assembled(fields, prompt.messages, [])
        answer = _reference_answer(fields, prompt)
        if conversation.messages[-1]["role"] == "assistant":
            last = conversation.messages.pop()["content"]
            answer = last if answer is None else answer
        if not conversation.messages:
            raise _no_prompt(fields)
        fields.uses |= {x: REWARDS for x in fields.row if x not in fields.uses and x in for_rewards}
        if not self._columns:
            is_assembled = not any(holds_messages(fields.row.get(name)) for name in fields.uses)
            suspects = {*fields.row} if is_assembled else {*fields.filled((*layouts.CONTEXT, *layouts.SYSTEM))}
            fields.require_no_lost_text(sorted(suspects - {*fields.filled((*layouts.ANSWER, *layouts.REASONING))}))
        return conversation, answer


def _no_prompt(fields: Fields) -> ValueError:
    return fields.expected("a prompt, in a field such as prompt or messages", "name its field in train_data_columns")


def _require_no_media(fields: Fields, allowed: Collection[str] = ()) -> None:
    for name in fields.filled(MEDIA_COLUMNS):
        if name not in allowed:
            raise ValueError(
                f"the model would not see the row's {name}. That needs SFT, DPO or RL with use_multimodal=true. To "
                f"train without it, set ignored_columns={name}"
            )


def _filled_answer(fields: Fields, name: str, use: str) -> Any:
    value = fields.take(name, use)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # As in SQuAD.
        value = value["text"]
    if is_missing(value):
        raise ValueError(f"the answer in {name} is empty. Fix or remove the row")
    return value


def _has_own_prompt(answer: Any) -> bool:
    """Returns whether an answer is a whole conversation, as in UltraFeedback."""
    roles = [message["role"] for message in read_messages(answer)] if holds_messages(answer) else []
    return next((role for role in roles if role not in ("system", "developer")), None) == "user"


def _answered(fields: Fields, prompt: RowPrompt, name: str, use: str) -> Conversation:
    value = _filled_answer(fields, name, use)
    if holds_messages(value):
        after = read_messages(value)
        repeated = [(message["role"], message["content"]) for message in after]
        before = [message for message in prompt.messages if (message["role"], message["content"]) not in repeated]
        return _assembled(fields, before if _has_own_prompt(value) else prompt.messages, after)
    if isinstance(value, list) and not any(isinstance(each, list | dict) for each in value):
        if any(other != value[0] for other in value):
            if normalized(name) not in layouts.ALTERNATIVE_ANSWERS:
                raise ValueError(f"{name} lists several answers. Pick one, or join them, with row_template")
            fields.uses[f"{name} after its first"] = UNUSED
        value = value[0]
    label = chosen_label(value, prompt.choices) if prompt.choices else None
    if label:
        value = f"{label}. {prompt.choices[label]}"
    content = value if holds_parts(value) else column_text(value)
    return _assembled(fields, prompt.messages, read_messages({"role": "assistant", "content": content}))


def _assembled(fields: Fields, before: list[Message], after: list[Message]) -> Conversation:
    """Joins messages with the row's history, system message and tools. Only replies in `after` are trained on."""

    def beside(names: Sequence[str], use: str) -> Any:
        taken = [name for name, own in fields.uses.items() if own == use]  # The other side of a pair has taken it.
        return fields.row[taken[0]] if taken else fields.take_first(names, use)

    if history := beside(layouts.HISTORY, "history"):
        before = read_messages(history, "history") + before
        before.sort(key=lambda message: message["role"] != "system")
    has_system = any(message["role"] in ("system", "developer") for message in before + after)
    system = None if has_system else beside(layouts.SYSTEM, "system message")
    if system:
        before = [{"role": "system", "content": as_text(system)}, *before]
    options = dict(parsed(beside(layouts.TEMPLATE_OPTIONS, "template options") or {}, dict, "chat_template_kwargs"))
    if reserved := sorted(options.keys() & _RESERVED_OPTIONS):
        raise ValueError(f"chat_template_kwargs cannot set {reserved[0]}. Remove it")
    if tools := read_tools(beside(layouts.TOOLS, "tools") or []):
        options["tools"] = tools
    if documents := beside(layouts.DOCUMENTS, "documents"):
        options["documents"] = nested(documents)

    messages = [dict(message) for message in before + after]
    marks = [message.pop(IS_LEARNED, True) for message in messages]
    learned = [n for n in range(len(before), len(messages)) if messages[n]["role"] == "assistant" and marks[n]]
    for index in learned:
        if not (messages[index]["content"].strip() or "tool_calls" in messages[index]):
            raise ValueError(f"message {index + 1}, a reply, is empty. Fix or remove the row")
    return Conversation(messages, learned, options, tuple(n for n, mark in enumerate(marks) if not mark))


def _add_reasoning(fields: Fields, conversation: Conversation) -> None:
    reply = conversation.messages[-1]
    for name in fields.filled(layouts.REASONING)[:1]:
        text = column_text(fields.row[name])
        is_known = REASONING_KEYS[0] in reply or (is_free_text(text) and text.strip() in reply["content"])
        if reply["role"] == "assistant" and not is_known and text.lower() not in layouts.REASONING_SETTINGS:
            fields.take(name, "reasoning")
            reply |= dict.fromkeys(REASONING_KEYS, text)


def _with_marks(fields: Fields, conversation: Conversation) -> Conversation:
    if _is_desirable(fields):
        return conversation
    return conversation._replace(learned=[], masked=(*conversation.masked, *conversation.learned))


def _is_desirable(fields: Fields) -> bool:
    """Returns False if a flag on the whole row says that it must not be trained on."""
    verdicts = []
    for name in fields.filled(_MARKS):
        key = normalized(name)
        value = str(fields.row[name]).strip().lower()
        is_certain = key != "label" or value in ("true", "false") or fields.name("completion")
        if value not in ("true", "false", "0", "1", "0.0", "1.0"):
            continue
        if is_certain:
            fields.take(name, "whether to learn")
            verdicts.append(as_boolean(value, name) != (key in layouts.SKIP_MARKS))
        elif not as_boolean(value, name):
            raise ValueError(
                f"{name} is 0, which may mark a bad answer or name a class. For the first, write false. For the "
                f"second, set ignored_columns={name}"
            )
    return all(verdicts)


def _without_template(fields: Fields, *, has_prompt: bool) -> Segments | Tokenized:
    """Reads a row that is not a conversation as plain text or as tokens."""
    if not has_prompt and not fields.uses.keys() & fields.row.keys():
        if segments := fields.take_first(layouts.SEGMENTS, "text without a template"):
            return Segments([_segment(each) for each in parsed(segments, list, "segments")])
        if fields.filled([TOKEN_FIELD]):
            return _tokenized(fields)
        if fields.filled(layouts.TEXT) and fields.filled(["role"]):
            raise ValueError("it is a single message. Put each whole conversation in one row, as a list in messages")
        if text := fields.take_first(layouts.TEXT, "text without a template, all learned"):
            pieces = [(as_text(text), _is_desirable(fields))]
            fields.require_no_lost_text()
            return Segments(pieces)
    raise fields.expected(
        "messages, or a prompt and its answer", "name the fields in train_data_columns, or map them with row_template"
    )


def _segment(given: Any) -> tuple[str, bool]:
    segment = dict(parsed(given, dict, "a segment"))
    if not isinstance(segment.get("text"), str):
        raise ValueError(f"a segment needs a text and a label, unlike {shown(segment)}. Fix it")
    return segment["text"], as_boolean(segment.pop("label", True), "a segment's label") and is_marked_to_learn(segment)


def _tokenized(fields: Fields) -> Tokenized:
    masks = masks_in(fields.row)
    fields.uses |= dict.fromkeys(masks, "mask")
    return Tokenized(nested(fields.take_first([TOKEN_FIELD], "token ids")), masks)


def _compared_answers(fields: Fields) -> list[str]:
    """Returns the fields of the chosen answer and of the rejected one. In a tie, the first is both."""
    for comparison in layouts.COMPARISONS:
        first, second, verdict = map(fields.name, comparison[:3])
        if first and second and not comparison.verdict:
            return [first, second]
        if first and second and verdict:
            winner = str(fields.take(verdict, "which is chosen")).strip().lower().removesuffix(".0")
            if winner in comparison.first_wins or winner in comparison.second_wins:
                return [first, second] if winner in comparison.first_wins else [second, first]
            if winner != "0" and not winner.startswith(("tie", "both")):
                raise ValueError(f"{verdict} is {shown(winner)}, which names neither answer. Fix the row")
            fields.take(second, "rejected")
            return [first, first]
    raise fields.expected(
        "the fields chosen and rejected", "in train_data_columns name the prompt's fields, then the two answers'"
    )


def _reference_answer(fields: Fields, prompt: RowPrompt) -> Any:
    holder = fields.name("reward_model")  # As in verl.
    inner = nested(fields.row[holder]) if holder else None
    if holder and isinstance(inner, dict) and not is_missing(inner.get("ground_truth")):
        fields.take(holder, "reference answer")
        return inner["ground_truth"]
    names = (*layouts.REFERENCE_ANSWER, *(layouts.CHOICE_ANSWER if prompt.choices else ()))
    kept = [name for name in map(fields.name, names) if name and fields.uses.get(name, REWARDS) == REWARDS]
    if not (kept := [name for name in kept if not is_missing(fields.row[name])]):
        return None
    answer = _filled_answer(fields, kept[0], "reference answer")
    return (prompt.choices and chosen_label(answer, prompt.choices)) or answer
