"""Implements lm-evaluation-harness's model interface. Text is tokenized and truncated as its `hf` backend does."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from maxdeck.engine.errors import InputError
from maxdeck.engine.evaluate.evaluated_model import EvaluatedModel
from maxdeck.engine.evaluate.generation_settings import GenerationSettings
from maxdeck.engine.evaluate.token_bans import TokenBans
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.notices import notice


class HarnessModel(TemplateLM):
    """Answers the harness's log-likelihood and generation requests with maxdeck's decoder."""

    tokenizer_name = "maxdeck"  # Only names the harness's request cache, which is not used.

    def __init__(self, model: EvaluatedModel) -> None:
        super().__init__()
        assert model.tokenizer
        self._model = model
        self._tokenizer = model.tokenizer
        self._generation_config = model.generation_config()

    @property
    def eot_token_id(self) -> int:
        """Returns the end-of-text token, or 0 if the tokenizer has none."""
        return self._tokenizer.eos_id or 0

    @property
    def prefix_token_id(self) -> int:
        """Returns the token that stands in for an empty context: BOS if there is one, or else EOS."""
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Tokenizes a string. By default it adds special tokens unless the string starts with BOS."""
        if add_special_tokens is None:  # A chat template may have added BOS already.
            add_special_tokens = not string.startswith(
                self._tokenizer.decode([self.prefix_token_id], keep_special=True)
            )
        return self._tokenizer.encode(string, as_prompt=add_special_tokens)

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """Formats a conversation with the model's chat template."""
        return self._tokenizer.chat_text(chat_history, continues=not add_generation_prompt)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability, and whether greedy decoding would produce it."""
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Scores requests in the given order, so that a question's choices share its cached prefix."""
        prepared = []
        for _texts, context, answer in requests:
            if len(answer) > self._model.context:
                raise InputError(f"An answer of {len(answer)} tokens exceeds the context. Raise max_target_length.")
            ids = self._truncate_left(context + answer, self._model.context + 1)
            prepared.append(GenerationRequest(ids, 0, scored_from=len(ids) - len(answer)))
        scores = (reply.prompt_tokens for reply in self._model.replies("scoring answers", prepared))
        return [(sum(x.logprob for x in each), all(x.is_likeliest for x in each)) for each in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        """Returns each whole text's log-probability, summed over windows of the context length."""
        windows = []
        totals = [0.0] * len(requests)
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self._model.context, context_len=1)
            windows += [(index, *make_disjoint_window(window)) for window in rolling]
        for (index, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Generates an answer for each request, cut at its first stop string."""
        prepared = [self._generation(index, *request.args) for index, request in enumerate(requests)]
        return [
            postprocess_generated_text(self._tokenizer.decode(reply.ids), [*reply.request.stop_strings], None)
            for reply in self._model.replies("writing answers", prepared)
        ]

    def _generation(self, index: int, prompt: str, given: dict[str, Any]) -> GenerationRequest:
        of_task = normalize_gen_kwargs(given)
        new = of_task.pop("max_gen_toks")
        stops = [stop for stop in of_task.pop("until") if stop]
        model = self._model
        if new >= model.context:
            raise InputError(f"A task asks for {new} new tokens, which fill the context. Raise max_target_length.")
        settings = GenerationSettings.merged(self._generation_config, of_task)
        ids = self._truncate_left(self.tok_encode(prompt) or [self.prefix_token_id], model.context - new)
        if settings.max_new_tokens is not None and settings.max_new_tokens != new:
            notice(
                f"The model's generation_config.json has max_new_tokens={settings.max_new_tokens}. "
                "As in the harness's hf back end, that replaces a task's own limit."
            )
            new = min(settings.max_new_tokens, model.context - len(ids))
        # A special token never appears in decoded text, so a stop string that is one is matched by id.
        special = [
            ids[0] for ids in map(self._tokenizer.encode, stops) if len(ids) == 1 and not self._tokenizer.decode(ids)
        ]
        bans = partial(TokenBans, settings, ids, model.eos_ids, model.vocabulary) if settings.bans_tokens else None
        stop_ids = [*model.stop_ids, *special]
        return GenerationRequest(ids, new, settings.sampling, stop_ids, stops, stream=index, grammar=bans)

    def _truncate_left(self, ids: list[int], count: int) -> list[int]:
        if len(ids) > count:
            notice(f"Some prompts lose their beginnings, to fit the context of {self._model.context} tokens.")
        return ids[-count:]
