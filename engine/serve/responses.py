"""Formats replies as OpenAI responses. A whole response is built like a stream's only chunk, so they cannot differ."""

import codecs
import time
import uuid
from collections.abc import Sequence
from typing import Any

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.infer.chat.reply_parser import ParsedReply
from maxdeck.engine.infer.requests import GenerationReply, ScoredToken
from maxdeck.engine.serve.chat_bodies import ChatCompletion
from maxdeck.engine.serve.request_bodies import ApiError, Completion, PreparedRequest

Json = dict[str, Any]


class Choice:
    """Formats one reply as an OpenAI choice, and remembers how much of it has been sent."""

    def __init__(
        self,
        index: int,
        reply: GenerationReply,
        body: Completion | ChatCompletion,
        prepared: PreparedRequest,
        tokenizer: Tokenizer,
    ) -> None:
        self._index = index
        self._reply = reply
        self._body = body
        self._tokenizer = tokenizer
        self._grammar = prepared.grammar
        self._parsed = ParsedReply(reply, prepared.reply_format, tokenizer)
        self._sent: dict[str, int] = {}  # How many characters or calls of each field have been sent.
        self._tokens = self._offset = 0
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_begun = self.has_ended = False

    def next_chunk(self) -> Json | None:
        """Returns the part of the choice that has not been sent yet, or None if there is nothing new."""
        reply = self._reply
        body = self._body
        finish: str | None = reply.finish_reason  # Read first, because the decoder's thread sets it last.
        if isinstance(body, ChatCompletion):
            news = self._unsent(self._parsed.message())
            finish = self._parsed.finish_reason
        else:
            news = self._unsent({"content": reply.text})
        if finish and self._grammar and self._grammar.failure:
            raise ApiError(400, f"The JSON schema could not be followed: {self._grammar.failure}. Simplify it.")
        tokens = reply.tokens[self._tokens :]
        if self.has_ended or not (news or finish):  # A chat's choices open at once and in order, with their role.
            return None
        is_first = not self._has_begun
        self._has_begun = True
        self.has_ended = bool(finish)
        self._tokens += len(tokens)
        tokens = [each for each in tokens if each.token not in reply.request.stop_ids]
        choice: Json = {"index": self._index, "finish_reason": finish, "logprobs": None}
        if isinstance(body, ChatCompletion):
            choice["delta" if body.stream else "message"] = self._message(news)
            return choice | ({"logprobs": {"content": [*map(self._chat_logprob, tokens)]}} if body.logprobs else {})
        text = news.get("content", "")
        prompt = self._tokenizer.decode(reply.request.prompt, keep_special=True) if is_first else ""
        if is_first and body.echo:
            text = prompt + text
            tokens = [ScoredToken(reply.request.prompt[0], 0, False, []), *reply.prompt_tokens, *tokens]
        else:
            self._offset += len(prompt)
        if body.wants_logprobs:
            choice["logprobs"] = self._text_logprobs(tokens, starts_text=is_first and body.echo)
        return choice | {"text": text}

    def _unsent(self, message: Json) -> Json:
        """Returns what each field has gained since the last call."""
        news = {key: value[self._sent.get(key, 0) :] for key, value in message.items()}
        self._sent = {key: len(value) for key, value in message.items()}
        return {key: value for key, value in news.items() if value}

    def _message(self, news: Json) -> Json:
        if not self._body.stream:
            return {"content": None if "tool_calls" in news else ""} | news
        if calls := news.get("tool_calls"):
            first = self._sent["tool_calls"] - len(calls)
            news["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls, first)]
        # Clients would parse an empty content beside calls as an answer.
        is_empty = self.has_ended and not self._sent["content"] and "tool_calls" not in self._sent
        return {"content": ""} | news if is_empty else news

    def _token_text(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _chat_logprob(self, scored: ScoredToken) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self._token_text(token),
                "logprob": logprob,
                "bytes": [*self._tokenizer.token_bytes(token)],
            }

        return entry(scored.token, scored.logprob) | {"top_logprobs": [entry(*other) for other in scored.top]}

    def _text_logprobs(self, tokens: Sequence[ScoredToken], *, starts_text: bool) -> Json:
        """Returns a completion's logprobs object. A text's first token has no context, so its entry is None."""
        offsets = []
        for each in tokens:
            offsets.append(self._offset)
            self._offset += len(self._utf8_decoder.decode(self._tokenizer.token_bytes(each.token)))
        blank = [None] if starts_text else []
        scored = tokens[len(blank) :]
        tops = [{self._token_text(token): value for token, value in [*each.top, each[:2]]} for each in scored]
        return {
            "tokens": [self._token_text(each.token) for each in tokens],
            "token_logprobs": [*blank, *(each.logprob for each in scored)],
            "top_logprobs": [*blank, *tops],
            "text_offset": offsets,
        }


def response_envelope(body: Completion | ChatCompletion, model: str) -> Json:
    """Returns the fields that every chunk of a response shares: its id, object type, time and model."""
    is_chat = isinstance(body, ChatCompletion)
    chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
    kind = chat_kind if is_chat else "text_completion"
    name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": model}


def usage(replies: Sequence[GenerationReply]) -> Json:
    """Returns the token counts of a response. A prompt counts once, however many choices it has."""
    firsts = [reply for reply in replies if reply.request.stream == 0]
    new = sum(len(x.tokens) for x in replies)
    read = sum(len(reply.request.prompt) for reply in firsts)
    shared = sum(reply.shared_tokens for reply in firsts)
    counts = {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}
    return counts | {"prompt_tokens_details": {"cached_tokens": shared}}
