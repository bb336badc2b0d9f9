"""Keeps the turns of a chat with one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.attachments import MARK, Attachment, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader, PreparedMedia
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.decoding import Decoding
from maxdeck.engine.infer.loading import matmul_precision
from maxdeck.engine.infer.prompts import as_bad_input, media_chat_prompt
from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
from maxdeck.engine.notices import notice

Message = dict[str, str]


@dataclass
class Conversation:
    """Turns a chat's history and a new question into a request, and records the reply."""

    name: str
    config: Config
    decoding: Decoding
    tokenizer: Tokenizer
    base_request: GenerationRequest  # What every turn's request has in common.
    system: list[Message]
    turns: list[Message] = field(default_factory=list)  # The user's and the assistant's, in pairs.
    _asked: int = 0
    _media: list[PreparedMedia] = field(default_factory=list)  # What the marks in the turns stand for.
    _files: list[Attachment] = field(default_factory=list)

    @cached_property
    def _reader(self) -> MediaReader:
        return MediaReader.of(self.config, self.tokenizer, self.decoding.scheduler.slots.length)

    def with_media(self, question: str, attachments: Sequence[Attachment]) -> str:
        """Prepares the attachments, and returns the question with a marker for each."""
        question = MARK.sub(" ", question)
        if not attachments:
            return question
        with as_bad_input():
            media = self._reader.prepared(attachments)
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

        def saved(turn: Message) -> dict[str, Any]:
            pieces = MARK.split(turn["content"]) if self._files and turn["role"] == "user" else []
            return {**turn, "content": [part(n, x) for n, x in enumerate(pieces) if x]} if pieces[1:] else turn

        return [*self.system, *map(saved, self.turns)]

    def request(self, question: str) -> GenerationRequest:
        """Returns the request for a question. It drops old turns to leave the answer a quarter of the context."""
        context = self.decoding.scheduler.slots.length
        most = self.base_request.max_new_tokens
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*self.system, *self.turns[first:], {"role": "user", "content": question}]
            prompt, stops, media = media_chat_prompt(self._reader, messages, self._media)
            if len(prompt) + min(most, context // 4) <= context:
                break
        if len(prompt) >= context:
            raise InputError(
                f"This message needs {len(prompt)} tokens, and the context of {self.name} has {context}. "
                "Shorten it, or start again with a higher max_target_length."
            )
        if first:
            notice(f"The context of {context} tokens is full, so {self.name} no longer sees the oldest turns.")
        self._asked += 1
        room = min(most, context - len(prompt))
        ends = self.decoding.turn_end_ids
        return replace(
            self.base_request,
            media=media,
            prompt=prompt,
            max_new_tokens=room,
            stop_ids=ends,
            stop_strings=stops,
            stream=self._asked,
        )

    def step(self) -> None:
        """Runs one step of decoding."""
        with matmul_precision(self.config):
            self.decoding.scheduler.step()

    def end_turn(self, question: str, reply: GenerationReply) -> None:
        """Adds a question and its reply to the history, and cancels the reply if it has not ended."""
        self.decoding.scheduler.cancel(reply)
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply.text}]
