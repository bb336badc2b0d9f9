"""Validates request bodies. An unsupported field that would change the response is refused by name."""

import secrets
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.chat.chat_format import ChatFormat
from maxdeck.engine.infer.chat.grammars import Grammar, GrammarCompiler
from maxdeck.engine.infer.chat.reply_parser import ReplyFormat
from maxdeck.engine.infer.chat.schemas import Schema
from maxdeck.engine.infer.chat.tools import Tool
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.sampler import MAX_BIASED_TOKENS, MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
MAX_STOPS = 16
MAX_STOP_LENGTH = 256
_WITHOUT_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"}
_UNSUPPORTED: dict[str, list[Any]] = {  # Each field is accepted only with these values, which change nothing.
    "modalities": [["text"]],
    "store": [False],
    "suffix": [""],
    "best_of": [1],
}
Probability = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Bias = Annotated[float, Field(ge=-100, le=100)]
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


class ServedModel(NamedTuple):
    """Holds what turning a body into decoder requests needs to know of the model."""

    chat: ChatFormat
    grammars: GrammarCompiler
    stop_ids: Collection[int]
    context: int
    adapter: int  # As in `GenerationRequest.adapter`.


class PreparedRequest(NamedTuple):
    """Holds one decoder request for each choice, and how to read their replies."""

    requests: list[GenerationRequest]
    reply_format: ReplyFormat
    grammar: Grammar | None


class NamedSchema(BaseModel):
    """Holds a response_format's json_schema. The schema is enforced whether or not it is marked as strict."""

    body: Schema = Field(alias="schema")


class ResponseFormat(BaseModel):
    """Holds a request's response_format."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def answer_schema(self) -> Schema | None:
        """Returns the schema that the answer has to fit, or None if it is free text."""
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if not self.json_schema:
            raise InputError('response_format lacks its schema. Add "json_schema": {"name": ..., "schema": ...}.')
        return self.json_schema.body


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
    logit_bias: Annotated[dict[str, Bias], Field(max_length=MAX_BIASED_TOKENS)] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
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
            if fault["type"] == "missing" and fault["loc"][1:]:
                reason = f"{fault['loc'][-1]} is required"
            raise ApiError(400, f"{name or 'The body'}: {reason}.", param=name) from None

    @abstractmethod
    def prepare(self, model: ServedModel) -> PreparedRequest:
        """Makes one decoder request for each choice."""

    def _grammar(
        self, model: ServedModel, form: ReplyFormat, stop_ids: Collection[int], forced: Sequence[Tool] = ()
    ) -> Grammar:
        if self.ignore_eos:
            raise InputError("A constrained answer has to end. Remove ignore_eos.")
        return model.grammars.compile(form, stop_ids, self.response_format.answer_schema(), forced)

    def _biases(self, vocabulary: int) -> dict[int, float]:
        if not all(key.isdecimal() and len(key) < 10 and int(key) < vocabulary for key in self.logit_bias):
            raise ApiError(
                400, f"logit_bias: Its keys should be token ids, from 0 to {vocabulary - 1}.", param="logit_bias"
            )
        return {int(key): bias for key, bias in self.logit_bias.items()}

    def _choices(
        self,
        model: ServedModel,
        prompt: list[int],
        new: int,
        stop_ids: Collection[int],
        stops: Collection[str],
        **more: Any,
    ) -> list[GenerationRequest]:
        context = model.context
        more["adapter"] = model.adapter
        more["logit_bias"] = self._biases(model.chat.reader.tokenizer.size)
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

    def prepare(self, model: ServedModel) -> PreparedRequest:
        """Makes `n` decoder requests for each prompt, which may be text or token ids."""
        given: Any = self.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"A request may have {MAX_CHOICES} choices, over all its prompts. Send several.")
        new = 16 if self.max_tokens is None else self.max_tokens
        requests = []
        scores = {"top_logprobs": self.logprobs or 0, "scored_from": 1 if self.echo and self.wants_logprobs else None}
        for prompt in prompts:
            ids = model.chat.reader.tokenizer.encode(prompt, as_prompt=True) if isinstance(prompt, str) else prompt
            requests += self._choices(model, ids, new, model.stop_ids, (), **scores)
        form = ReplyFormat()
        grammar = None if self.response_format.type == "text" else self._grammar(model, form, model.stop_ids)
        return PreparedRequest([replace(request, grammar=grammar) for request in requests], form, grammar)
