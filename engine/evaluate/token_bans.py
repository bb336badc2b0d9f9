"""Rules out the tokens that transformers' logits processors would, such as those that repeat an n-gram."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from maxdeck.engine.evaluate.generation_settings import GenerationSettings


class TokenBans:
    """Follows one reply, as a `GrammarMatcher` does, and allows every token that the settings do not ban."""

    def __init__(
        self, settings: GenerationSettings, prompt: Sequence[int], eos_ids: Collection[int], vocabulary: int
    ) -> None:
        self._settings = settings
        self._tokens = list(prompt)
        self._prompt_length = len(prompt)
        self._eos_ids = eos_ids
        self._vocabulary = vocabulary

    def allowed(self) -> np.ndarray:
        """Returns the tokens that may come next, with one bit for each."""
        bits = np.ones(-(-self._vocabulary // 32) * 32, bool)
        bits[[token for token in self._banned() if token < self._vocabulary]] = False
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def accept(self, token: int) -> None:
        """Advances by a token."""
        self._tokens.append(token)

    def _banned(self) -> Iterator[int]:
        settings = self._settings
        tokens = self._tokens
        generated = len(tokens) - self._prompt_length
        yield from settings.suppress_tokens
        if not generated:
            yield from settings.begin_suppress_tokens
        fewest = settings.min_new_tokens
        if generated < (settings.min_length - self._prompt_length if fewest is None else fewest):
            yield from self._eos_ids
        for *start, last in settings.bad_words_ids:
            if self._ends_with(start) if start else last not in self._eos_ids:
                yield last
        if size := settings.no_repeat_ngram_size:
            ends = range(size - 1, len(tokens))
            yield from (tokens[end] for end in ends if self._ends_with(tokens[end - size + 1 : end]))

    def _ends_with(self, ending: list[int]) -> bool:
        return not ending or self._tokens[-len(ending) :] == ending
