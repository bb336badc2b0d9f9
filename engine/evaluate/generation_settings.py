"""Merges a task's generation_kwargs with a model's generation_config.json, as transformers' `generate` does."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.notices import notice

Probability = Annotated[float, Field(ge=0, le=1)]
_DEFAULT_TOP_K = 50
# These change no answer, or are read elsewhere. The harness always passes its own max_length.
_WITHOUT_EFFECT = {
    *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "output_attentions", "output_hidden_states"),
}


class GenerationSettings(BaseModel):
    """Holds the settings of `generate` that maxdeck follows. Each default turns its setting off."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    max_new_tokens: NonNegativeInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    min_length: NonNegativeInt = 0
    no_repeat_ngram_size: NonNegativeInt = 0
    suppress_tokens: list[NonNegativeInt] = []
    begin_suppress_tokens: list[NonNegativeInt] = []
    bad_words_ids: list[Annotated[list[NonNegativeInt], Field(min_length=1)]] = []

    @classmethod
    def merged(cls, of_model: Mapping[str, Any], of_task: Mapping[str, Any]) -> Self:
        """Returns the task's settings, over the model's, over transformers' defaults. A task's null turns one off."""
        given = {"top_k": _DEFAULT_TOP_K} | _without_nulls(of_model) | dict(of_task)
        try:
            settings = cls.model_validate(_without_nulls(given))
        except ValidationError as error:
            fault = error.errors()[0]
            name = fault["loc"][0]
            place = "A task's generation_kwargs" if name in of_task else "The model's generation_config.json"
            raise InputError(f"{place} has {name}={given[str(name)]!r}. {fault['msg']}.") from error
        others = {name: value for name, value in (settings.model_extra or {}).items() if _changes_answers(name, value)}
        if names := [name for name in others if name in of_task]:
            notice(f"These generation_kwargs of a task have no effect: {short_list(names)}.")
        if names := [name for name in others if name not in of_task and name not in _WITHOUT_EFFECT]:
            notice(f"These settings in the model's generation_config.json have no effect: {short_list(names)}.")
        return settings

    @property
    def sampling(self) -> Sampling:
        """Returns the settings that the sampler applies."""
        if not self.do_sample:
            return Sampling(repetition_penalty=self.repetition_penalty)
        return Sampling(self.temperature, max(0, self.top_k), self.top_p, self.min_p, self.repetition_penalty)

    @property
    def bans_tokens(self) -> bool:
        """Returns whether any setting rules out tokens."""
        lengths = (self.min_new_tokens, self.min_length, self.no_repeat_ngram_size)
        return any((*lengths, self.suppress_tokens, self.begin_suppress_tokens, self.bad_words_ids))


def _without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _changes_answers(name: str, value: Any) -> bool:
    return not (name in ("num_beams", "num_return_sequences", "typical_p", "length_penalty") and value == 1)
