"""Loads single-file tokenizers, SentencePiece's and tiktoken's, and converts them to Hugging Face's format."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from maxdeck.engine.errors import InputError, first_line, require_extra

RAW_FILE = "tokenizer.model"  # Llama 2's is SentencePiece's, and Llama 3's is tiktoken's.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
_WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITALS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = (
    f"{_LEAD}{_CAPITALS}*{_SMALL}+{_ENDING}|{_LEAD}{_CAPITALS}+{_SMALL}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BOS = "<|begin_of_text|>"
_EOS = "<|end_of_text|>"
_END = "<|endoftext|>"
_LLAMA_3 = {0: _BOS, 1: _EOS, 6: "<|start_header_id|>", 7: "<|end_header_id|>", 9: "<|eot_id|>"}
# A tiktoken file has only the ranks. Their number tells how text is split, and which special tokens follow them.
_BY_RANKS = {
    50_256: (_GPT2, {0: _END}),
    100_256: (_WORDS % 3, {1: _END}),
    151_643: (_WORDS % 1, {0: _END, 1: "<|im_start|>", 2: "<|im_end|>"}),
    199_998: (_O200K, {1: _END}),
}


class _SingleFileTokenizer:
    has_chat_template = False
    size: int
    bos_id: int | None
    eos_id: int | None
    _stored: bytes

    def chat_text(self, messages: Sequence[Mapping[str, str]], *, continues: bool = False) -> str:
        raise InputError("This tokenizer has no chat template. Set chat_template_path.")

    def files(self) -> dict[str, bytes]:
        return {RAW_FILE: self._stored}

    def _with_bos(self, ids: list[int], as_prompt: bool) -> list[int]:
        return [self.bos_id, *ids] if as_prompt and self.bos_id is not None else ids

    def _as_huggingface_files(self, converted: Any) -> dict[str, bytes]:
        from tokenizers import processors

        bos, eos = (None if x is None else converted.id_to_token(x) for x in (self.bos_id, self.eos_id))
        if bos:
            converted.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, self.bos_id)])
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        return {
            "tokenizer.json": converted.to_str().encode(),
            "tokenizer_config.json": f"{json.dumps(settings, indent=2)}\n".encode(),
        }


class SentencePieceTokenizer(_SingleFileTokenizer):
    """Runs a SentencePiece model, given the bytes of its file."""

    def __init__(self, stored: bytes) -> None:
        import sentencepiece

        self._stored = stored
        self._inner = sentencepiece.SentencePieceProcessor(model_proto=stored)
        self.size = self._inner.vocab_size()
        self.bos_id, self.eos_id = (x if x >= 0 else None for x in (self._inner.bos_id(), self._inner.eos_id()))

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """Returns a text's ids, after BOS if it is a prompt."""
        return self._with_bos(self._inner.encode(text), as_prompt)

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the ids' text, without unknown ids, and with control tokens only if asked."""
        text = ""
        start = 0
        known = [int(x) for x in ids if x < self.size]
        for end in (n for n, x in enumerate(known) if keep_special and self._inner.is_control(x)):
            text = text + self._inner.decode(known[start:end]) + self._inner.id_to_piece(known[end])
            start = end + 1
        return text + self._inner.decode(known[start:])

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text."""
        piece = self._inner.id_to_piece(token) if token < self.size else ""
        return bytes.fromhex(piece[3:5]) if piece and self._inner.is_byte(token) else piece.replace("▁", " ").encode()

    def as_huggingface_files(self) -> dict[str, bytes]:
        """Converts a unigram or BPE model to tokenizer.json and its settings."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
        from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

        model = ModelProto.FromString(self._stored)
        trained = model.trainer_spec
        rules = model.normalizer_spec
        scores = {x.piece: x.score for x in model.pieces}
        if trained.model_type == trained.UNIGRAM:
            pieces = models.Unigram([*scores.items()], trained.unk_id, trained.byte_fallback)
        elif trained.model_type == trained.BPE:
            ids = {piece: n for n, piece in enumerate(scores)}
            merged = sorted(
                (x.piece for x in model.pieces if x.type in (x.NORMAL, x.USER_DEFINED)), key=lambda x: -scores[x]
            )
            unknown = {"unk_token": trained.unk_piece, "fuse_unk": True, "byte_fallback": trained.byte_fallback}
            pieces = models.BPE(ids, _merges(merged, ids), **unknown)
        else:
            raise InputError("Only a unigram or BPE SentencePiece model can be converted. Name another tokenizer.")
        converted = Tokenizer(pieces)
        steps = []
        if rules.precompiled_charsmap:
            steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        if rules.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
        if rules.add_dummy_prefix:
            steps.append(normalizers.Prepend("▁"))
        converted.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        undone = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if rules.add_dummy_prefix:
            undone.append(decoders.Strip(" ", 1, 0))
        converted.decoder = decoders.Sequence(undone)
        whole = (x for x in model.pieces if x.type in (x.CONTROL, x.UNKNOWN, x.USER_DEFINED) and "▁" not in x.piece)
        converted.add_tokens([AddedToken(x.piece, normalized=False, special=x.type != x.USER_DEFINED) for x in whole])
        return self._as_huggingface_files(converted)


class TiktokenTokenizer(_SingleFileTokenizer):
    """Runs a tiktoken file. Its number of ranks decides the split pattern and the special tokens."""

    def __init__(self, stored: bytes) -> None:
        import tiktoken

        self._stored = stored
        lines = map(bytes.split, stored.strip().splitlines())
        self._ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        count = len(self._ranks)
        has_every_byte = {bytes([n]) for n in range(256)} <= self._ranks.keys()
        if sorted(self._ranks.values()) != [*range(count)] or not has_every_byte:
            raise ValueError("it should rank every byte, and leave no rank out")
        self._pattern, named = _BY_RANKS.get(count) or (_WORDS % 3, _LLAMA_3)  # MaxText takes any file for Llama 3's.
        self.size = count + (256 if named is _LLAMA_3 else max(named) + 1)
        spare = (f"<|reserved_special_token_{n}|>" for n in range(256))
        self._special = {named.get(n - count) or next(spare): n for n in range(count, self.size)}
        self.bos_id = self._special.get(_BOS)
        self.eos_id = self._special.get(_EOS) or self._special[_END]
        rules = {"pat_str": self._pattern, "mergeable_ranks": self._ranks, "special_tokens": self._special}
        self._inner = tiktoken.Encoding("tokenizer", **rules)  # type: ignore[arg-type]

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """Returns a text's ids, after BOS if it is a prompt. Special tokens in it are plain text."""
        return self._with_bos(self._inner.encode_ordinary(text), as_prompt)

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the ids' text, without unknown ids, and with special tokens only if asked."""
        return self._inner.decode([int(x) for x in ids if x < (self.size if keep_special else len(self._ranks))])

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text."""
        return self._inner.decode_single_token_bytes(token) if token < self.size else b""

    def as_huggingface_files(self) -> dict[str, bytes]:
        """Converts the ranks to a byte-level BPE's tokenizer.json and its settings."""
        from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        letters = bytes_to_unicode()
        ids = {token.decode("latin-1").translate(letters): rank for token, rank in self._ranks.items()}
        converted = Tokenizer(models.BPE(ids, _merges(sorted(ids, key=ids.__getitem__), ids), ignore_merges=True))
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        converted.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(self._pattern), "isolated"), as_bytes]
        )
        converted.decoder = decoders.ByteLevel()
        converted.add_special_tokens([*self._special])
        return self._as_huggingface_files(converted)


def _merges(best_first: Sequence[str], known: Mapping[str, int]) -> list[tuple[str, str]]:
    """Returns every way of making each token from two others, since both libraries rank a merge by its result."""
    return [(x[:n], x[n:]) for x in best_first for n in range(1, len(x)) if x[:n] in known and x[n:] in known]


def read_raw_tokenizer(stored: bytes, name: object) -> SentencePieceTokenizer | TiktokenTokenizer:
    """Loads a SentencePiece or tiktoken file, detecting which it is. `name` is for messages."""
    is_tiktoken = re.match(rb"[A-Za-z0-9+/=]+ \d+\r?\n", stored)
    if not is_tiktoken and not stored.startswith(b"\n"):  # A protocol buffer whose first field is a message.
        raise InputError(f"{name} is no SentencePiece or tiktoken file. For a Hugging Face tokenizer, name its folder.")
    require_extra(str(name), "tokenizers", "tiktoken" if is_tiktoken else "sentencepiece")
    try:
        return (TiktokenTokenizer if is_tiktoken else SentencePieceTokenizer)(stored)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the tokenizer {name}: {first_line(error)}. Fetch it again.") from error
