"""Computes a model's mean loss and perplexity on the texts of a file."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np

from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.chat.pretokenized import TOKEN_FIELD, masks_in, with_masks
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.readers.documents import is_blank
from maxdeck.engine.data.readers.formats import open_documents, open_span
from maxdeck.engine.data.readers.paths import find_files
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.evaluate.evaluated_model import EvaluatedModel
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.infer.decoding import slot_length
from maxdeck.engine.infer.requests import GenerationRequest

_TEXT_PIECE_BYTES = 2**22  # Tokenizing takes about 100 times a text's size in memory.
_SLOTS = 4  # Prompts are prefilled a few at a time, so more KV-cache slots would only take memory.


def read_texts(pattern: str, config: Config, tokenizer: Tokenizer | None, limit: int | None) -> list[np.ndarray]:
    """Returns each text as [tokens, 2]: its ids, and whether each is scored."""

    def document(content: Any, begins_text: bool) -> np.ndarray:
        if isinstance(content, dict) and TOKEN_FIELD in content:
            return with_masks(token_ids(content[TOKEN_FIELD], None, vocabulary), masks_in(content))
        ids = [] if is_blank(content) else token_ids(content, tokenizer, vocabulary, as_prompt=begins_text)
        return with_masks(ids, {})

    def documents() -> Iterator[np.ndarray]:
        for path in find_files(pattern, "--perplexity"):
            span = open_span(path, spool, config.data.data_encoding)
            file = open_documents(span, config.data.train_data_columns[0], spool, _TEXT_PIECE_BYTES)
            for row in range(len(file)):
                try:
                    yield document(*file[row][:2])
                except ValueError as error:
                    raise InputError(f"{file.where(row)}: {error}.") from error

    spool = Spool()
    vocabulary = config.model.vocab_size or 2**31
    texts = list(islice((text for text in documents() if text[1:, 1].any()), limit))
    if not texts:
        raise InputError(f"{pattern} has nothing to score. A text needs two tokens or more.")
    return texts


def window_length(config: Config) -> int:
    """Returns the window to score in: max_target_length, else the length trained at, else the decoder's."""
    stored = stored_model(config, config.model.load_parameters_path)
    trained = stored.record()["config"].get("max_target_length") if isinstance(stored, MaxdeckModel) else None
    return config.data.max_target_length or trained or slot_length(config)


def perplexity(model: EvaluatedModel, texts: Sequence[np.ndarray], window: int) -> dict[str, Any]:
    """Returns the loss and perplexity. Windows overlap by one token, so all but a text's first are scored once."""
    pieces = [text[start : start + window + 1] for text in texts for start in range(0, len(text) - 1, window)]
    requests = [GenerationRequest(piece[:, 0].tolist(), 0, scored_from=1) for piece in pieces]
    replies = zip(model.replies("perplexity", requests, _SLOTS), pieces, strict=True)
    counted = (token for reply, piece in replies for token in compress(reply.prompt_tokens, piece[1:, 1]))
    tokens = sum(int(text[1:, 1].sum()) for text in texts)
    loss = -math.fsum(token.logprob for token in counted) / tokens
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": tokens, "window": window}
