"""The turns of a chat with one model."""

from dataclasses import dataclass, field, replace

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import Reply, Request
from maxdeck.engine.infer.text import chat_prompt
from maxdeck.engine.notices import notice
from maxdeck.engine.tools.decoding import Decoding
from maxdeck.engine.tools.use import matmul_precision

Message = dict[str, str]


@dataclass
class Conversation:
    name: str
    config: Config
    decoding: Decoding
    tokenizer: Tokenizer
    manner: Request  # What every turn's request has in common.
    system: list[Message]
    turns: list[Message] = field(default_factory=list)  # The user's and the assistant's, in pairs.
    _asked: int = 0

    def request(self, question: str) -> Request:
        """The oldest turns are left out once the answer would have less than a quarter of the context."""
        context, most = self.decoding.scheduler.slots.length, self.manner.max_new_tokens
        for first in range(0, len(self.turns) + 1, 2):
            messages = [*self.system, *self.turns[first:], {"role": "user", "content": question}]
            prompt, stops = chat_prompt(self.tokenizer, messages)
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
        room, ends = min(most, context - len(prompt)), self.decoding.turn_end_ids
        return replace(
            self.manner, prompt=prompt, max_new_tokens=room, stop_ids=ends, stop_strings=stops, stream=self._asked
        )

    def step(self) -> None:
        with matmul_precision(self.config):
            self.decoding.scheduler.step()

    def end_turn(self, question: str, reply: Reply) -> None:
        self.decoding.scheduler.cancel(reply)
        self.turns += [{"role": "user", "content": question}, {"role": "assistant", "content": reply.text}]
