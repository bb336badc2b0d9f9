"""The mean loss of a file's tokens, each after those before it in its window."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.documents import is_blank
from maxdeck.engine.data.formats import open_documents, open_span
from maxdeck.engine.data.paths import find_files
from maxdeck.engine.data.spool import Spool
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.requests import Request
from maxdeck.engine.storage.native import MaxdeckModel
from maxdeck.engine.tools.decoding import slot_length
from maxdeck.engine.tools.evaluate.subject import Subject

_TEXT_PIECE_BYTES = 2**22  # A tokenizer needs a hundred times a text's size.
_SLOTS = 4  # Prompts are read a few at a time, so more would only take memory.


def read_texts(pattern: str, config: Config, tokenizer: Tokenizer | None, limit: int | None) -> list[np.ndarray]:
    def documents() -> Iterator[np.ndarray]:
        for path in find_files(pattern, "--perplexity"):
            file = open_documents(open_span(path, spool), config.data.train_data_columns[0], spool, _TEXT_PIECE_BYTES)
            for row in range(len(file)):
                try:
                    content, begins_text, _ = file[row]
                    ids = [] if is_blank(content) else token_ids(content, tokenizer, vocabulary, as_prompt=begins_text)
                except ValueError as error:
                    raise InputError(f"{file.where(row)}: {error}.") from error
                yield np.array(ids, np.int32)

    spool, vocabulary = Spool(), config.model.vocab_size or 2**31
    if not (texts := list(islice((ids for ids in documents() if len(ids) > 1), limit))):
        raise InputError(f"{pattern} has nothing to score. A text needs two tokens or more.")
    return texts


def window_length(config: Config) -> int:
    """A model that was trained here has seen nothing longer than its rows."""
    stored = stored_model(config, config.model.load_parameters_path)
    trained = stored.record()["config"].get("max_target_length") if isinstance(stored, MaxdeckModel) else None
    return config.data.max_target_length or trained or slot_length(config)


def perplexity(subject: Subject, texts: Sequence[np.ndarray], window: int) -> dict[str, Any]:
    """Windows share one token, so that every token but a text's first is scored once."""
    pieces = (ids[start : start + window + 1] for ids in texts for start in range(0, len(ids) - 1, window))
    requests = [Request(piece.tolist(), 0, scored_from=1) for piece in pieces]
    replies, tokens = subject.replies("perplexity", requests, _SLOTS), sum(len(ids) - 1 for ids in texts)
    loss = -math.fsum(scored.logprob for reply in replies for scored in reply.prompt_tokens) / tokens
    return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": tokens, "window": window}
