"""Replies in OpenAI's shapes. A whole answer is a stream's only piece, so the two cannot differ."""

import codecs
import time
import uuid
from collections.abc import Sequence
from typing import Any

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.infer.requests import Reply, Scored
from maxdeck.engine.serve.bodies import ChatCompletion, Completion

Json = dict[str, Any]


class Choice:
    """Remembers how much of its reply has been given out."""

    def __init__(self, index: int, reply: Reply, body: Completion | ChatCompletion, tokenizer: Tokenizer) -> None:
        self._index = index
        self._reply = reply
        self._body = body
        self._tokenizer = tokenizer
        self._characters = self._tokens = self._offset = 0
        self._spelling = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_begun = self.has_ended = False

    def news(self) -> Json | None:
        reply = self._reply
        body = self._body
        finish = reply.finish_reason  # First: the decoder's thread sets it last.
        text = reply.text[self._characters :]
        tokens = reply.tokens[self._tokens :]
        opens_chat = isinstance(body, ChatCompletion) and not self._has_begun  # Clients expect those in order.
        if self.has_ended or not (text or finish or opens_chat):
            return None
        is_first = not self._has_begun
        self._has_begun = True
        self.has_ended = bool(finish)
        self._characters, self._tokens = self._characters + len(text), self._tokens + len(tokens)
        tokens = [each for each in tokens if each.token not in reply.request.stop_ids]
        choice: Json = {"index": self._index, "finish_reason": finish, "logprobs": None}
        if isinstance(body, ChatCompletion):
            choice["delta" if body.stream else "message"] = {"role": "assistant"} if is_first else {}
            choice["delta" if body.stream else "message"]["content"] = text
            return choice | ({"logprobs": {"content": [*map(self._chat_logprob, tokens)]}} if body.logprobs else {})
        prompt = self._tokenizer.decode(reply.request.prompt, keep_special=True) if is_first else ""
        if is_first and body.echo:
            text = prompt + text
            tokens = [Scored(reply.request.prompt[0], 0, False, []), *reply.prompt_tokens, *tokens]
        else:
            self._offset += len(prompt)
        if body.wants_logprobs:
            choice["logprobs"] = self._text_logprobs(tokens, starts_text=is_first and body.echo)
        return choice | {"text": text}

    def _name(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _chat_logprob(self, scored: Scored) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self._tokenizer.token_bytes(token)]}

        return entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*other) for other in scored.top]}

    def _text_logprobs(self, tokens: Sequence[Scored], *, starts_text: bool) -> Json:
        """Nothing comes before a text's first token, so it has none."""
        offsets = []
        for each in tokens:
            offsets.append(self._offset)
            self._offset += len(self._spelling.decode(self._tokenizer.token_bytes(each.token)))
        blank = [None] * starts_text
        scored = tokens[starts_text:]
        tops = [{self._name(token): value for token, value in [*each.top, each[:2]]} for each in scored]
        return {
            "tokens": [self._name(each.token) for each in tokens],
            "token_logprobs": [*blank, *(each.logprob for each in scored)],
            "top_logprobs": [*blank, *tops],
            "text_offset": offsets,
        }


def heading(body: Completion | ChatCompletion, model: str) -> Json:
    is_chat = isinstance(body, ChatCompletion)
    kind = "text_completion" if not is_chat else "chat.completion.chunk" if body.stream else "chat.completion"
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def usage(replies: Sequence[Reply]) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = [reply for reply in replies if reply.request.stream == 0]
    new = sum(len(x.tokens) for x in replies)
    read = sum(len(reply.request.prompt) for reply in firsts)
    shared = sum(reply.shared_tokens for reply in firsts)
    counts = {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}
    return counts | {"prompt_tokens_details": {"cached_tokens": shared}}
