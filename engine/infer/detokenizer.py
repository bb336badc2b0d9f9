"""Converts tokens to text incrementally, as they are generated."""

from collections.abc import Collection, Sequence

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer


class Detokenizer:
    """Detokenizes a stream of tokens, and detects stop strings.

    `text` only grows. In the end it equals what decoding all the tokens at once adds to the prompt's text. It leaves
    out special tokens, or with `hidden_ids` only those tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stop_strings: Sequence[str] = (),
        hidden_ids: Collection[int] | None = None,
    ) -> None:
        self.text = ""
        self.has_stopped = False
        self._tokenizer = tokenizer
        self._hidden_ids = hidden_ids
        self._stops = [stop for stop in stop_strings if stop]
        self._held = ""
        # New tokens are decoded after some old ones, since some tokenizers drop the space that starts a text.
        self._old = list(prompt)
        self._new = list[int]()

    def add(self, token: int, *, is_last: bool = False) -> None:
        """Adds a token. Text that may be an incomplete character or the start of a stop string is held back."""
        self._new.append(token)
        self._advance(is_last)

    def flush(self) -> None:
        """Releases what has been held back, once no more tokens will come."""
        self._advance(is_last=True)

    def _decode(self, ids: list[int]) -> str:
        if self._hidden_ids is None:
            return self._tokenizer.decode(ids)
        return self._tokenizer.decode([token for token in ids if token not in self._hidden_ids], keep_special=True)

    def _advance(self, is_last: bool) -> None:
        if self.has_stopped:
            return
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
