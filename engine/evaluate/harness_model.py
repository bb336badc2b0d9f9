"""The model interface of lm-evaluation-harness. Text is tokenized and cut as its `hf` back end does it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from maxdeck.engine.errors import InputError, some
from maxdeck.engine.evaluate.subject import Subject
from maxdeck.engine.infer.requests import Request
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.notices import notice

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class HarnessModel(TemplateLM):
    tokenizer_name = "maxdeck"  # For a cache of requests that is not used.

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        assert subject.tokenizer
        self._subject = subject
        self._tokenizer = subject.tokenizer

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id or 0

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_id is None else self._tokenizer.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A chat template may have put the first one there already.
            add_special_tokens = not string.startswith(
                self._tokenizer.decode([self.prefix_token_id], keep_special=True)
            )
        return self._tokenizer.encode(string, as_prompt=add_special_tokens)

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.chat_text(chat_history, continues=not add_generation_prompt)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """In their order, which keeps a question's choices together, to share its tokens."""
        asked = []
        for _texts, context, answer in requests:
            if len(answer) > self._subject.context:
                raise InputError(f"An answer of {len(answer)} tokens is beyond the context. Raise max_target_length.")
            ids = self._last(context + answer, self._subject.context + 1)
            asked.append(Request(ids, 0, scored_from=len(ids) - len(answer)))
        scores = (reply.prompt_tokens for reply in self._subject.replies("scoring answers", asked))
        return [(sum(x.logprob for x in each), all(x.is_likeliest for x in each)) for each in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        windows = []
        totals = [0.0] * len(requests)
        for index, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self._subject.context, context_len=1)
            windows += [(index, *make_disjoint_window(window)) for window in rolling]
        for (index, *_), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            totals[index] += logprob
        return totals

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        asked = [self._generation(index, *request.args) for index, request in enumerate(requests)]
        return [
            postprocess_generated_text(self._tokenizer.decode(reply.ids), [*reply.request.stop_strings], None)
            for reply in self._subject.replies("writing answers", asked)
        ]

    def _generation(self, index: int, prompt: str, given: dict[str, Any]) -> Request:
        settings = normalize_gen_kwargs(given)
        new = settings.pop("max_gen_toks")
        stops = [stop for stop in settings.pop("until") if stop]
        if new >= self._subject.context:
            raise InputError(f"A task asks for {new} new tokens, which fill the context. Raise max_target_length.")
        drawing = {name: value for name in _SAMPLING if (value := settings.pop(name, None)) is not None}
        drawing["temperature"] = drawing.get("temperature", 1.0) * settings.pop("do_sample")
        if settings:
            notice(f"These generation_kwargs of a task have no effect: {some(settings)}.")
        # A special token never shows in the text.
        special = [
            ids[0] for ids in map(self._tokenizer.encode, stops) if len(ids) == 1 and not self._tokenizer.decode(ids)
        ]
        ids = self._last(self.tok_encode(prompt) or [self.prefix_token_id], self._subject.context - new)
        return Request(ids, new, Sampling(**drawing), [*self._subject.stop_ids, *special], stops, stream=index)

    def _last(self, ids: list[int], count: int) -> list[int]:
        if len(ids) > count:
            notice(f"Some prompts lose their beginnings, to fit the context of {self._subject.context} tokens.")
        return ids[-count:]
