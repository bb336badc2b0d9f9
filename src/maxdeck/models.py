"""Implements `maxdeck.load` and `maxdeck.generate`, which use a model on this host's devices."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, overload

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from maxdeck._calls import as_setting, as_settings, logged_notices
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.model_config import TEMPLATE_KEYS, decoder_keys, inference_config
from maxdeck.engine.infer.scores import DEFAULT_TOP_TOKENS, Candidate, Token
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.devices import open_devices

if TYPE_CHECKING:  # They import JAX, which must come after `open_devices`.
    from maxdeck.engine.infer.ranking import Scorer
    from maxdeck.engine.infer.requests import GenerationReply, GenerationRequest
    from maxdeck.engine.infer.scheduler import Scheduler

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # Text, token ids, or messages with a role and a content.
Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Completion:
    """Holds what `generate` returns for one prompt."""

    text: str  # Without the prompt. Empty if the model has no tokenizer.
    ids: list[int]
    logprobs: list[float]  # The model's own, before temperature and filters.
    finish_reason: str  # stop or length.


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_new_tokens: Annotated[int, Field(ge=0, le=2**20)] = 100
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_k: Annotated[int, Field(ge=0, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    stop: str | list[str] = []
    ignore_eos: bool = False


class Model:
    """Holds a model's weights and its latest KV cache on the devices. `load` makes one, for one thread at a time."""

    def __init__(self, config: Config) -> None:
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.decoding import load_models
        from maxdeck.engine.infer.loading import model_tokenizer

        self._config = config
        self._tokenizer = model_tokenizer(config)
        self._loaded = load_models(config, devices, self._tokenizer)
        self._scheduler: Scheduler | None = None
        self._capacity = (0, 0)  # The requests and the tokens that it was made for.

    def __repr__(self) -> str:
        return f"Model({self._config.model.load_parameters_path!r})"

    @property
    def architecture(self) -> dict[str, Any]:
        """Returns the model's config, as in a Hugging Face config.json."""
        return self._config.flat()["architecture"]

    def encode(self, prompt: Prompt) -> list[int]:
        """Returns the token ids that `generate` would continue."""
        return self._encoded(prompt)[0]

    @logged_notices()
    def score(self, text: Prompt) -> list[float]:
        """Returns the log-probability of each token but the first, given those before it."""
        from maxdeck.engine.infer.loading import matmul_precision
        from maxdeck.engine.infer.score import score

        with matmul_precision(self._config):
            return score(self._loaded[0].model, self._loaded[0].arrays, [self.encode(text)])[0]

    @logged_notices()
    def rank(
        self, prompt: Prompt, candidates: Sequence[str | Sequence[int]], *, top_logprobs: int = 0
    ) -> list[Candidate]:
        """Scores continuations of a prompt, which is read once, and returns them likeliest first."""
        from maxdeck.engine.infer.candidates import encode_choices

        scorer = self._scorer(top_logprobs)
        given = as_setting(candidates)
        choices = encode_choices(as_setting(prompt), given, self._tokenizer, self._vocabulary)
        return scorer.ranked(given, self._replies(scorer.candidate_requests(choices))) if given else []

    @logged_notices()
    def next_tokens(self, prompt: Prompt, k: int = DEFAULT_TOP_TOKENS) -> list[Token]:
        """Returns the k likeliest tokens after a prompt, best first."""
        scorer = self._scorer(k)
        (reply,) = self._replies([scorer.next_token_request(self.encode(prompt))])
        return scorer.top_tokens(reply.tokens)[0]

    @logged_notices()
    def top_tokens(self, text: Prompt, k: int = DEFAULT_TOP_TOKENS) -> list[list[Token]]:
        """Returns the k likeliest tokens in the place of each token but the first, as `score` orders them."""
        scorer = self._scorer(k)
        (reply,) = self._replies([scorer.text_request(self.encode(text))])
        return scorer.top_tokens(reply.prompt_tokens)

    @property
    def _vocabulary(self) -> int:
        return self._config.model.vocab_size or 2**31

    def _scorer(self, top: int) -> "Scorer":
        from maxdeck.engine.infer.ranking import Scorer

        return Scorer(self._config, self._tokenizer, top)

    def _encoded(self, prompt: Prompt) -> tuple[list[int], tuple[str, ...]]:
        """Returns a prompt's token ids, and the strings that end its answer."""
        from maxdeck.engine.infer.candidates import encode_prompt

        return encode_prompt(as_setting(prompt), self._tokenizer, self._vocabulary)

    def _request(self, number: int, prompt: Prompt, options: _Options) -> "GenerationRequest":
        from maxdeck.engine.infer.candidates import is_conversation
        from maxdeck.engine.infer.decoding import turn_ends
        from maxdeck.engine.infer.requests import GenerationRequest
        from maxdeck.engine.infer.sampler import Sampling

        (ids, turn_stops) = self._encoded(prompt)
        ends = self._loaded[0].stop_ids
        if options.ignore_eos:
            ends = []
        elif is_conversation(prompt):
            ends = turn_ends(ends, self._tokenizer)
        stops = [*turn_stops, *([options.stop] if isinstance(options.stop, str) else options.stop)]
        sampling = Sampling(**options.model_dump(include=set(Sampling.__annotations__)))
        return GenerationRequest(ids, options.max_new_tokens, sampling, ends, stops, options.seed, number)

    def _complete(self, prompts: Sequence[Prompt], options: _Options) -> list[Completion]:
        replies = self._replies([self._request(number, prompt, options) for number, prompt in enumerate(prompts)])
        return [Completion(x.text, x.ids, [each.logprob for each in x.tokens], str(x.finish_reason)) for x in replies]

    def _replies(self, requests: Sequence["GenerationRequest"]) -> list["GenerationReply"]:
        from maxdeck.engine.infer.decoding import MAX_DEFAULT_SLOTS, length_for, scheduler_for
        from maxdeck.engine.infer.loading import matmul_precision
        from maxdeck.engine.infer.ranking import tokens_needed

        capacity = min(MAX_DEFAULT_SLOTS, len(requests)), length_for(self._config, tokens_needed(requests))
        # Kept only if this call ends well.
        scheduler = self._scheduler
        self._scheduler = None
        if scheduler is None or capacity[0] > self._capacity[0] or capacity[1] > self._capacity[1]:
            del scheduler  # Its cache makes room for the next.
            scheduler = scheduler_for(self._config, self._loaded, self._tokenizer, *capacity)
            self._capacity = capacity
        with matmul_precision(self._config):
            replies = list(scheduler.run(requests))
        self._scheduler = scheduler
        return replies


@logged_notices()
def load(model: Name, /, **keys: Any) -> Model:
    """Loads a Hugging Face id or folder, a PEFT adapter, a run or a checkpoint. `keys` are `maxdeck generate`'s."""
    return Model(inference_config(as_setting(model), as_settings(keys), (*decoder_keys(), *TEMPLATE_KEYS)))


@overload
def generate(model: Model | Name, prompts: Prompt, /, **options: Any) -> Completion: ...
@overload
def generate(model: Model | Name, prompts: Sequence[Prompt], /, **options: Any) -> list[Completion]: ...
@logged_notices()
def generate(model: Model | Name, prompts: Any, /, **options: Any) -> Completion | list[Completion]:
    """Continues a prompt, or a list of them together.

    The options are `maxdeck generate`'s: max_new_tokens=100, temperature=0, top_k=0, top_p=1, min_p=0,
    repetition_penalty=1, seed=0, stop=[] and ignore_eos=False.
    """
    try:
        checked = _Options(**as_setting(options))
    except ValidationError as error:
        problems = (f"{x['loc'][0]}: {x['msg']}. See help(maxdeck.generate)." for x in error.errors())
        raise InputError(*problems) from error
    if not checked.temperature and (checked.top_k or checked.top_p < 1 or checked.min_p or checked.seed):
        notice("top_k, top_p, min_p and seed have no effect at temperature=0.")
    if (prompts := as_setting(prompts)) == []:
        return []
    is_many = isinstance(prompts, list) and isinstance(prompts[0], str | list)
    loaded = model if isinstance(model, Model) else load(model)
    found = loaded._complete(prompts if is_many else [prompts], checked)
    return found if is_many else found[0]
