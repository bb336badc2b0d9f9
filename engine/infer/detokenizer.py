"""Converts tokens to text incrementally, as they are generated."""

from collections.abc import Sequence

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer


class Detokenizer:
    """Detokenizes a stream of tokens, and detects stop strings.

    `text` only grows. In the end it equals what decoding all the tokens at once adds to the prompt's text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop_strings: Sequence[str] = ()) -> None:
        self.text = ""
        self.has_stopped = False
        self._decode = tokenizer.decode
        self._stops = [stop for stop in stop_strings if stop]
        self._held = ""
        # New tokens are decoded after some old ones, since some tokenizers drop the space that starts a text.
        self._old = list(prompt)
        self._new = list[int]()

    def add(self, token: int, *, is_last: bool = False) -> None:
        """Adds a token. Text that may be an incomplete character or the start of a stop string is held back."""
        self._new.append(token)
        before = self._decode(self._old)
        whole = self._decode(self._old + self._new)
        if is_last or (whole != before and not whole.endswith("\ufffd")):  # Else a character may be incomplete.
            piece = whole[len(before) :] if whole.startswith(before) else self._decode(self._new)
            self._old = self._new
            self._new = []
            self._release(self._held + piece, is_last)

    def _release(self, text: str, is_last: bool) -> None:
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(starts)
        if not starts and not is_last:
            starts = [n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self._stops)]
        end = min(starts, default=len(text))
        self.text = self.text + text[:end]
        self._held = text[end:]
