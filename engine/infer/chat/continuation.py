"""Continues a conversation in token ids, so that the tokens that a model has sampled are never tokenized again."""

import json
from collections.abc import Collection, Sequence

from maxdeck.engine.data.chat.messages import Message
from maxdeck.engine.data.tokenizers.tokenizer import common_length
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatFormat, ChatOptions, ChatTurn
from maxdeck.engine.infer.chat.reply_parser import CALL_ID_LENGTH
from maxdeck.engine.infer.chat.syntaxes import ToolCall


def with_calls(content: str, calls: Sequence[ToolCall], first_number: int) -> Message:
    """Returns an assistant's message. Its calls are numbered, since a template may write their ids."""
    entries = [
        {"id": f"{number:0{CALL_ID_LENGTH}d}", "type": "function", "function": call._asdict()}
        for number, call in enumerate(calls, first_number)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": entries} if entries else {})


def next_turn(chat: ChatFormat, options: ChatOptions, reply: Message, observations: Sequence[Message]) -> ChatTurn:
    """Returns a turn whose prompt is only what follows the stop token of `reply`: the observations, and a header.

    Templates rewrite earlier turns, so two conversations are rendered that differ at the end of the reply. What they
    have in common from there on is the same for any reply.
    """

    def turn_after(word: str) -> ChatTurn:
        stand_in: Message = {"role": "assistant", "content": word}
        if calls := reply.get("tool_calls"):
            arguments = {"arguments": json.dumps({"x": word})}
            stand_in |= {"content": "", "tool_calls": [x | {"function": x["function"] | arguments} for x in calls]}
        return chat.turn([{"role": "user", "content": "Hello"}, stand_in, *observations], options)

    first, second = turn_after("a"), turn_after("b")
    ids = first.prompt.ids
    ending = ids[len(ids) - common_length(ids[::-1], second.prompt.ids[::-1]) :]
    after_stop = _after_stop(ending, first.stop_ids, has_calls="tool_calls" in reply)
    return first._replace(prompt=first.prompt._replace(ids=after_stop))


def _after_stop(ending: list[int], stop_ids: Collection[int], *, has_calls: bool) -> list[int]:
    stops = [place for place, token in enumerate(ending) if token in stop_ids]
    if not stops and has_calls:
        raise InputError("The chat template ends a tool call with none of the model's stop tokens. Set another one.")
    # GPT-OSS stops on one token, and its template closes an earlier answer with another.
    return ending[(stops[0] if stops else 0) + 1 :]
