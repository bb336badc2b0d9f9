"""Validates request bodies. An unsupported field that would change the response is refused by name."""

import secrets
from abc import abstractmethod
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from maxdeck.engine.data.chat.attachments import Attachment, with_parts_marked, with_spare_marked
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.prompts import as_bad_input, media_chat_prompt
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.sampler import MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
_WITHOUT_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "parallel_tool_calls"}
_UNSUPPORTED: dict[str, list[Any]] = {  # Each field is accepted only with these values, which change nothing.
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "store": [False],
    "suffix": [""],
    "best_of": [1],
}
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class ApiError(Exception):
    """Carries an HTTP status and an error body in OpenAI's format."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        kind = "invalid_request_error"
        if status >= 500:
            kind = "server_error"
        elif status == 429:
            kind = "rate_limit_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class StreamOptions(BaseModel):
    """Holds a request's stream_options."""

    include_usage: bool | None = False


class Body(BaseModel):
    """Holds the fields that text and chat completion requests share."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str = ""
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Probability = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    # The rest are not OpenAI's, and have the names that other servers gave them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_unused_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        unused = {name for name, value in given.items() if value is None or value in _UNSUPPORTED.get(name, ())}
        return {name: value for name, value in given.items() if name not in unused and name not in _WITHOUT_EFFECT}

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parses a JSON body, or raises an `ApiError` that names the faulty field."""
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
            name = str(fault["loc"][0])[:100] if fault["loc"] else None
            if fault["type"] == "extra_forbidden":
                raise ApiError(400, f"{name} is not supported. Remove it.", "unsupported_parameter", name) from None
            reason = fault["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{name or 'The body'}: {reason}.", param=name) from None

    @abstractmethod
    def requests(self, reader: MediaReader, stop_ids: Collection[int], context: int) -> list[GenerationRequest]:
        """Returns one decoder request for each choice."""

    def _choices(
        self, prompt: list[int], new: int, context: int, stop_ids: Collection[int], stops: Collection[str], **more: Any
    ) -> list[GenerationRequest]:
        if len(prompt) + new > context:
            raise ApiError(
                400,
                f"This model's maximum context length is {context} tokens. The prompt has {len(prompt)}, and the "
                f"answer needs {new}. Use less text or a lower max_tokens, or serve with a higher max_target_length.",
                "context_length_exceeded",
            )
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        sampling = Sampling(self.temperature, max(self.top_k, 0), self.top_p, self.min_p, *penalties)
        ends = (
            () if self.ignore_eos else stop_ids,
            [*([self.stop] if isinstance(self.stop, str) else self.stop), *stops],
        )
        return [GenerationRequest(prompt, new, sampling, *ends, self.seed % 2**32, n, **more) for n in range(self.n)]


class Completion(Body):
    """Holds a request to /v1/completions."""

    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: TopCount | None = None
    echo: bool = False

    @property
    def wants_logprobs(self) -> bool:
        """Returns whether the response includes log-probabilities. `logprobs=0` asks for them too."""
        return self.logprobs is not None

    def requests(self, reader: MediaReader, stop_ids: Collection[int], context: int) -> list[GenerationRequest]:
        """Returns `n` decoder requests for each prompt, which may be text or token ids."""
        given: Any = self.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"A request may have {MAX_CHOICES} choices, over all its prompts. Send several.")
        new = 16 if self.max_tokens is None else self.max_tokens
        requests = []
        scores = {"top_logprobs": self.logprobs or 0, "scored_from": 1 if self.echo and self.wants_logprobs else None}
        for prompt in prompts:
            ids = reader.tokenizer.encode(prompt, as_prompt=True) if isinstance(prompt, str) else prompt
            requests += self._choices(ids, new, context, stop_ids, (), **scores)
        return requests


class ChatMessage(BaseModel):
    """Holds one message of a chat request."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]]
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self, reader: MediaReader, found: list[Attachment]) -> dict[str, str]:
        """Returns the message for the chat template, and adds its media to `found`. Media must be inline."""
        parts = [{"type": "text", "text": self.content}] if isinstance(self.content, str) else self.content
        between = "\n" if all(part.get("type") == "text" for part in parts) else ""
        parts = with_parts_marked(parts, found, reader.config, None) if reader.towers else parts
        if self.tool_calls or any(
            part.get("type") != "text" or not isinstance(part.get("text"), str) for part in parts
        ):
            raise InputError(
                'A message may hold only text, as a string or as parts of the type "text", and inline media if the '
                "model is served with use_multimodal=true."
            )
        role = "system" if self.role == "developer" else self.role
        text = between.join(part["text"] for part in parts)
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class ChatCompletion(Body):
    """Holds a request to /v1/chat/completions."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def wants_logprobs(self) -> bool:
        """Returns whether the response includes log-probabilities."""
        return self.logprobs

    def requests(self, reader: MediaReader, stop_ids: Collection[int], context: int) -> list[GenerationRequest]:
        """Applies the chat template, and returns `n` decoder requests. By default they may fill the context."""
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        with as_bad_input():
            found = list[Attachment]()
            messages = [message.for_template(reader, found) for message in self.messages]
            messages = with_spare_marked(messages, found, [], reader.config) if reader.towers else messages
            prompt, stops, media = media_chat_prompt(reader, messages, reader.prepared(found, context))
        limits = (self.max_completion_tokens, self.max_tokens, max(1, context - len(prompt)))
        new = next(limit for limit in limits if limit is not None)
        return self._choices(prompt, new, context, stop_ids, stops, top_logprobs=self.top_logprobs, media=media)
