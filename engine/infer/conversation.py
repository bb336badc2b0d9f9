"""Keeps the turns of a chat with one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.attachments import MARK, Attachment, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader, PreparedMedia
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatFormat, ChatOptions
from maxdeck.engine.infer.chat.reply_parser import ParsedReply, ReplyFormat
from maxdeck.engine.infer.decoding import Decoding
from maxdeck.engine.infer.loading import matmul_precision
from maxdeck.engine.infer.prompts import as_bad_input
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.notices import notice

Message = dict[str, Any]
Turn = list[Message]  # A user's message, and the replies and tool results that follow it.


@dataclass
class Conversation:
    """Turns a chat's history and a new question into a request, and records the reply."""

    name: str
    config: Config
    decoding: Decoding
    tokenizer: Tokenizer
    base_request: GenerationRequest  # What every turn's request has in common.
    system: list[Message]
    options: ChatOptions
    turns: list[Turn] = field(default_factory=list)
    _asked: int = 0
    _media: list[PreparedMedia] = field(default_factory=list)  # What the marks in the turns stand for.
    _files: list[Attachment] = field(default_factory=list)

    @cached_property
    def _format(self) -> ChatFormat:
        reader = MediaReader.of(self.config, self.tokenizer, self.decoding.scheduler.slots.length)
        return ChatFormat(reader, self.decoding.turn_end_ids)

    def with_media(self, question: str, attachments: Sequence[Attachment]) -> str:
        """Prepares the attachments, and returns the question with a marker for each."""
        question = MARK.sub(" ", question)
        if not attachments:
            return question
        with as_bad_input():
            media = self._format.reader.prepared(attachments)
            message = {"role": "user", "content": question}
            (marked,) = with_spare_marked([message], self._files, attachments, self.config.data)
        self._media += media
        return marked["content"]

    def messages(self) -> list[dict[str, Any]]:
        """Returns the chat in the form that `maxdeck sft` reads."""

        def part(number: int, piece: str) -> dict[str, str]:
            if number % 2 == 0:
                return {"type": "text", "text": piece}
            file = self._files[int(piece)]
            return {"type": file.kind, "path": str(file.source)}

        def saved(message: Message) -> Message:
            pieces = MARK.split(message["content"]) if self._files and message["role"] == "user" else []
            return {**message, "content": [part(n, x) for n, x in enumerate(pieces) if x]} if pieces[1:] else message

        return [*self.system, *map(saved, chain(*self.turns))]

    @property
    def unanswered_calls(self) -> list[dict[str, Any]]:
        """Returns the calls of the model's last message that have no result yet."""
        last = self.turns[-1] if self.turns else []
        answered = {message.get("tool_call_id") for message in last}
        return [call for message in last for call in message.get("tool_calls", ()) if call["id"] not in answered]

    def with_question(self, question: str) -> list[Turn]:
        """Returns the history with a new turn."""
        return [*self.turns, [{"role": "user", "content": question}]]

    def with_result(self, text: str) -> list[Turn]:
        """Returns the history with the result of the first unanswered call."""
        if not (calls := self.unanswered_calls):
            raise InputError("No tool call is waiting for a result. Send a message instead.")
        result = {"role": "tool", "tool_call_id": calls[0]["id"], "content": MARK.sub(" ", text)}
        return [*self.turns[:-1], [*self.turns[-1], result]]

    def request(self, turns: Sequence[Turn]) -> tuple[GenerationRequest, ReplyFormat]:
        """Returns the request that continues a history. It drops old turns to leave a quarter of the context free."""
        context = self.decoding.scheduler.slots.length
        most = self.base_request.max_new_tokens
        for first in range(len(turns)):
            prompt, stop_ids, form = self._format.turn(
                [*self.system, *chain(*turns[first:])], self.options, self._media
            )
            if len(prompt.ids) + min(most, context // 4) <= context:
                break
        if len(prompt.ids) >= context:
            raise InputError(
                f"This message needs {len(prompt.ids)} tokens, and the context of {self.name} has {context}. "
                "Shorten it, or start again with a higher max_target_length."
            )
        if first:
            notice(f"The context of {context} tokens is full, so {self.name} no longer sees the oldest turns.")
        self._asked += 1
        request = replace(
            self.base_request,
            media=prompt.media,
            prompt=prompt.ids,
            max_new_tokens=min(most, context - len(prompt.ids)),
            stop_ids=stop_ids,
            stop_strings=prompt.stop_strings,
            stream=self._asked,
        )
        return request, form

    def submit(self, request: GenerationRequest, form: ReplyFormat) -> ParsedReply:
        """Starts a reply, which `step` makes grow."""
        return ParsedReply(self.decoding.scheduler.submit(request), form, self.tokenizer)

    def step(self) -> None:
        """Runs one step of decoding."""
        with matmul_precision(self.config):
            self.decoding.scheduler.step()

    def end_reply(self, turns: Sequence[Turn], parsed: ParsedReply) -> None:
        """Keeps a history with the reply that continues it, and cancels the reply if it has not ended."""
        self.decoding.scheduler.cancel(parsed.reply)
        self.turns = [*turns[:-1], [*turns[-1], parsed.message()]]
