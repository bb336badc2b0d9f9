"""Converts text to token ids and back, with plain bytes or a Hugging Face, SentencePiece or tiktoken tokenizer."""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.long_texts import WINDOW_CHARACTERS, Tokens, tokens_in_windows
from maxdeck.engine.data.tokenizers.single_file import RAW_FILE, read_raw_tokenizer
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.formats.huggingface import CONFIG_FILE, TOKENIZER_FILES, VOCABULARY_FILES, HuggingFaceModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import any_path, failures_as_bad_input, failures_as_os_errors, read_range
from maxdeck.engine.storage.staging import write_file
from maxdeck.engine.transformers_import import import_transformers

if TYPE_CHECKING:
    import numpy as np

BYTES = "bytes"
SETTINGS_FILE = "tokenizer_config.json"
PROBE = "Two tokenizers, 12 345 ids:\n\t東京 🙂"
_MAX_RAW_BYTES = 2**26


class Tokenizer(Protocol):
    """Defines what maxdeck needs of any tokenizer."""

    size: int
    bos_id: int | None
    eos_id: int | None
    has_chat_template: bool

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """Returns a text's ids. A prompt gets the tokenizer's default special tokens, and other text none."""

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the text of the ids, with special tokens only if asked."""

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text. They may be part of a character."""

    def chat_text(self, messages: Sequence[Mapping[str, str]], *, continues: bool = False) -> str:
        """Applies the chat template, up to the assistant's turn, or leaving the last message open if it `continues`."""

    def files(self) -> dict[str, bytes]:
        """Returns the files that a checkpoint stores in its tokenizer folder."""


class ByteTokenizer:
    """Tokenizes text as its UTF-8 bytes, with the ids 256 and 257 for BOS and EOS."""

    size: int = 258
    bos_id: int | None = 256
    eos_id: int | None = 257
    has_chat_template = False

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """Returns a text's bytes, or BOS alone for an empty prompt."""
        return [256] if as_prompt and not text else list(text.encode())

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the text of the ids, with U+FFFD for invalid UTF-8."""
        special = {256: b"<bos>", 257: b"<eos>"} if keep_special else {}
        return b"".join(bytes([i]) if i < 256 else special.get(i, b"") for i in ids).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's byte, or the name of a special token."""
        return bytes([token]) if token < 256 else self.decode([token], keep_special=True).encode()

    def chat_text(self, messages: Sequence[Mapping[str, str]], *, continues: bool = False) -> str:
        """Raises an InputError, since this tokenizer has no chat template."""
        raise InputError("The bytes tokenizer has no chat template.")

    def files(self) -> dict[str, bytes]:
        """Returns the one file by which a checkpoint is known to use this tokenizer."""
        return {BYTES: b"This model reads UTF-8 bytes. 256 begins a text and 257 ends it.\n"}

    def as_huggingface_files(self) -> dict[str, bytes]:
        """Converts this tokenizer to a byte-level BPE with no merges, whose ids are the bytes.

        That format spells the unprintable bytes from U+0100 on.
        """
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        alphabet = set(pre_tokenizers.ByteLevel.alphabet())
        substitutes = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
        vocabulary = {chr(byte) if chr(byte) in alphabet else next(substitutes): byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocabulary, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<bos>", "<eos>"])
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
        inputs = {"split_special_tokens": True, "model_input_names": ["input_ids", "attention_mask"]}
        return {
            "tokenizer.json": tokenizer.to_str().encode(),
            SETTINGS_FILE: f"{json.dumps(settings | inputs, indent=2)}\n".encode(),
        }


class HuggingFaceTokenizer:
    """Wraps the transformers tokenizer of a local folder, as `inner`. It runs no remote code."""

    def __init__(self, folder: Path) -> None:
        import_transformers()
        from transformers import AutoTokenizer

        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # transformers reports a bad file under many types.
            raise InputError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error
        self._folder = folder
        self.size: int = max(self.inner.get_vocab().values()) + 1
        self.bos_id: int | None = self.inner.bos_token_id
        self.eos_id: int | None = self.inner.eos_token_id
        self.has_chat_template = bool(self.inner.chat_template)

    @cached_property
    def _backend(self) -> Any:
        """Returns the Rust tokenizer, which is faster alone, or None if the class adds rules to it."""
        from transformers import PreTrainedTokenizerFast

        self.inner.encode("")  # Turns off any truncation and padding that the file asks for.
        is_plain = getattr(type(self.inner), "_encode_plus", None) is PreTrainedTokenizerFast._encode_plus
        return self.inner.backend_tokenizer if is_plain else None

    def encode(self, text: str, *, as_prompt: bool = False) -> list[int]:
        """Returns a text's ids. A prompt gets the default special tokens, and BOS if it is empty."""
        if not as_prompt and len(text) > WINDOW_CHARACTERS and getattr(self.inner, "is_fast", False):
            return tokens_in_windows(text, self._with_offsets)[0]
        if not as_prompt and self._backend:
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        ids = self.inner.encode(text, add_special_tokens=as_prompt, verbose=False)
        return [self.bos_id] if as_prompt and not ids and self.bos_id is not None else ids

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        """Returns the text of the ids, without unknown ids and without cleaning up spaces."""
        known = [i for i in ids if i < self.size]  # Cleaning up would take back spaces that a stream has sent.
        return self.inner.decode(known, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text, even if they are part of a character."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        before = self.encode("a")  # Some tokenizers drop the space that starts a text.
        text = self.decode([*before, token], keep_special=True).removeprefix(self.decode(before, keep_special=True))
        if "\ufffd" not in text:
            return text.encode()
        name = self.inner.convert_ids_to_tokens(token)
        if fallback := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(fallback[1])
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        return bytes(map(byte_of.__getitem__, name)) if byte_of.keys() >= {*name} else text.encode()

    def chat_text(self, messages: Sequence[Mapping[str, str]], *, continues: bool = False) -> str:
        """Renders a prompt for generation. Raises an InputError if the template refuses it."""
        ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
        try:
            return self.render(messages, **ending)
        except ValueError as error:
            raise InputError(f"The model's {str(error).removeprefix('the ')}") from error

    def render(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> str:
        """Applies the chat template with these options. Raises a ValueError if it refuses."""
        try:  # transformers renders it in Jinja's sandbox.
            return self.inner.apply_chat_template([*map(dict, messages)], **options | {"tokenize": False})
        except Exception as error:  # A template can raise any type.
            raise ValueError(f"the chat template refuses these messages: {first_line(error).rstrip('.')}") from error

    def template(self) -> str:
        """Returns the Jinja source of the default chat template."""
        return self.inner.get_chat_template()

    def pieces(self, text: str) -> tuple[list[int], "np.ndarray"]:
        """Returns the ids, and as [tokens, 2] the range of characters that each stands for."""
        require_unicode(text)
        return tokens_in_windows(text, self._with_offsets)

    def _with_offsets(self, text: str) -> Tokens:
        found = self.inner(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in found:
            raise InputError("This tokenizer cannot place its tokens in a text. Name one that has a tokenizer.json.")
        return found["input_ids"], found["offset_mapping"]

    def spelled(self, token: int) -> str:
        """Returns the text of a media token, or raises if the vocabulary lacks it."""
        if (text := self.inner.convert_ids_to_tokens(token)) is None:
            raise InputError(f"The tokenizer lacks the model's token {token}, which marks media. Use the model's own.")
        return text

    def special_tokens(self) -> list[str]:
        """Returns the tokens that were added to the vocabulary, except runs of spaces."""
        return [token.content for token in self.inner.added_tokens_decoder.values() if token.content.strip()]

    def files(self) -> dict[str, bytes]:
        """Returns the original files if they load alike on their own, or else what transformers saves.

        The originals are preferred, since a saved copy may lack one of their rules.
        """
        stored = HuggingFaceModel("", self._folder).small_files(TOKENIZER_FILES)
        with tempfile.TemporaryDirectory() as folder:
            with suppress(InputError):
                for name, path in stored.items():
                    write_file(Path(folder, name), [path.read_bytes()])
                if SETTINGS_FILE in stored and HuggingFaceTokenizer(Path(folder))._behaviour() == self._behaviour():
                    return {name: path.read_bytes() for name, path in stored.items()}
            saved = Path(folder, "saved")
            self.inner.save_pretrained(saved)
            return {str(path.relative_to(saved)): path.read_bytes() for path in saved.rglob("*") if path.is_file()}

    def _behaviour(self) -> tuple[object, ...]:
        rules = getattr(self.inner, "backend_tokenizer", None)
        return type(self.inner), rules and rules.to_str(), self.bos_id, self.eos_id


def require_unicode(text: str) -> None:
    """Raises a ValueError if a text has a lone surrogate, which tokenizers cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text is not valid Unicode (it has half of a surrogate pair). Fix it") from None


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """Loads the tokenizer in a local folder, or returns None if it has none."""
    if (folder / BYTES).is_file():
        return ByteTokenizer()
    present = {name for name in (*VOCABULARY_FILES, SETTINGS_FILE, CONFIG_FILE) if (folder / name).exists()}
    if present == {RAW_FILE}:
        return _of_file(folder / RAW_FILE)
    return HuggingFaceTokenizer(folder) if present & {*VOCABULARY_FILES} else None


def tokenizer_of(model: StoredModel) -> Tokenizer | None:
    """Loads a stored model's tokenizer, or returns None if it has none."""
    companions = model.companions
    return tokenizer_in(companions.local_copy([*TOKENIZER_FILES, CONFIG_FILE, BYTES])) if companions else None


def _of_file(path: Path) -> Tokenizer:
    with failures_as_bad_input(path):
        return read_raw_tokenizer(read_range(path, 0, min(path.stat().st_size, _MAX_RAW_BYTES)), path)


def raw_tokenizer_file(name: str) -> Path | None:
    """Returns the path if tokenizer_path names a single tokenizer file, or None if it names a model."""
    if name in ("", BYTES) or name.endswith((".json", ".safetensors")):
        return None
    path = any_path(name)
    with suppress(OSError), failures_as_os_errors(path):
        return path if path.is_file() else None
    return None


def as_huggingface_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns any tokenizer's files in Hugging Face's format, for transformers and chat templates."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.files()
    from tokenizers import Tokenizer as Converted

    files = tokenizer.as_huggingface_files()  # type: ignore[attr-defined]
    converted = Converted.from_str(files["tokenizer.json"].decode())
    if converted.encode(PROBE, add_special_tokens=False).ids != tokenizer.encode(PROBE):
        notice("In Hugging Face's format, which this needs, the tokenizer splits some texts differently.")
    return files


def load_tokenizer(config: Config, fallback: StoredModel | None) -> Tokenizer | None:
    """Loads the tokenizer that tokenizer_path names, or else `fallback`'s own, if it has one."""
    path = config.data.tokenizer_path
    tokenizer: Tokenizer | None
    if not path:
        tokenizer = tokenizer_of(fallback) if fallback else None
    elif file := raw_tokenizer_file(path):
        tokenizer = _of_file(file)
    else:
        tokenizer = ByteTokenizer() if path == BYTES else tokenizer_of(stored_model(config, path))
    if path and tokenizer is None:
        raise InputError(f"tokenizer_path={path} holds no tokenizer. It needs one of {', '.join(VOCABULARY_FILES)}.")
    vocabulary = config.model.vocab_size
    if tokenizer and vocabulary and tokenizer.size > vocabulary + len(config.data.new_tokens):
        raise InputError(
            f"The tokenizer has {tokenizer.size} ids, more than the model's vocabulary of {vocabulary}. "
            f"Use the model's own tokenizer, or for a new model set vocab_size={tokenizer.size}."
        )
    return tokenizer


def have_same_tokens(first: Tokenizer, second: Tokenizer) -> bool:
    """Returns whether two tokenizers agree on a fixed text, and on about a thousand of their shared ids."""
    shared = min(first.size, second.size)
    ids = [*range(0, shared, 1 + shared // 1000)]
    return first.encode(PROBE) == second.encode(PROBE) and first.decode(ids) == second.decode(ids)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the common prefix of two sequences."""
    size = min(len(first), len(second))
    if first[:size] == second[:size]:
        return size
    return next((n for n in range(size) if first[n] != second[n]), size)
