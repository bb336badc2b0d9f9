"""`maxdeck data preview`: a job's batch, built on the CPU exactly as training builds it."""

import itertools
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.batches import Batch
from maxdeck.engine.data.dataset import open_dataset
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel.devices import expected_hardware
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.runs.folder import folder_of
from maxdeck.engine.tools.job import job_tokenizer
from maxdeck.engine.tools.resume import with_stored_choices


def preview(config: Config, step: int) -> list[dict[str, Any]]:
    """The rows of one step's batch. Reaching a late step means packing all those before it."""
    own = folder_of(config).saved_model()
    if own:
        config = with_stored_choices(config, own.record(), None)
    config = with_batch(config, *expected_hardware(config.hardware))
    tokenizer = job_tokenizer(config, own)
    batch = next(itertools.islice(open_dataset(config, tokenizer).batches(), step, None), None)
    if batch is None:
        raise InputError(f"The data ends before step {step}. Ask for an earlier one, or raise num_epoch.")
    rows = zip(*(x.reshape(-1, x.shape[-1]) for x in batch), strict=True)  # A pair takes two.
    return [_describe(Batch(*row), tokenizer) for row in rows]


def _describe(row: Batch, tokenizer: Tokenizer | None) -> dict[str, Any]:
    documents = []
    for segment in range(1, row.segments.max() + 1):
        places = np.flatnonzero(row.segments == segment)
        ids = [*row.tokens[places].tolist(), int(row.targets[places[-1]])]
        text = tokenizer.decode(ids, keep_special=True) if tokenizer else None
        document: dict[str, Any] = {"targets": len(places), "text": text}
        if tokenizer and not row.weights[places].all():
            document["parts"] = _parts(ids, [False, *(row.weights[places] > 0).tolist()], tokenizer)
        documents.append(document)
    return {name: values.tolist() for name, values in row._asdict().items()} | {"documents": documents}


def _parts(ids: list[int], is_learned: list[bool], tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Each is decoded after those before it, since a tokenizer may drop the space that begins a text."""
    parts, end, before = [], 0, ""
    for learned, run in itertools.groupby(is_learned):
        end += (count := len([*run]))
        text = tokenizer.decode(ids[:end], keep_special=True)
        parts.append({"text": text[len(before) :], "tokens": count, "learned": learned})
        before = text
    return parts
