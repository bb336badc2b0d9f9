"""Packs a step's batch again with its documents known, scores each of them, and builds the batch without some."""

import codecs
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from maxdeck.engine import notices
from maxdeck.engine.data.loader.batches import (
    BatchWithExtras,
    LocatedPiece,
    PackedBatches,
    SelectedRows,
    rows_and_known,
)
from maxdeck.engine.data.loader.distributed import rows_of_this_host
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.explain.replay import KeptStep
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.layers.state import bind
from maxdeck.engine.objectives.examples import Examples
from maxdeck.engine.runs.explanation import TokenLoss
from maxdeck.engine.train.step import Trainer, TrainState

Span = tuple[int, Any, slice]  # It indexes a piece in a batch's arrays: its row, an ellipsis, and its positions.


@dataclass(eq=False)
class Document:
    """Holds the pieces that a document has in a batch, and their summed cross-entropy."""

    first: LocatedPiece
    spans: list[Span] = field(default_factory=list)
    total: float = 0.0
    tokens: int = 0  # Those that are trained on.
    excess: float = 0.0  # Its share of the batch's mean loss, beyond that of a median document of its length.
    surprise: float = 0.0  # How far its loss is above the median's. For a pair, that of the answer where it is farther.

    @property
    def loss(self) -> float:
        """Returns the mean cross-entropy."""
        return self.total / max(self.tokens, 1)

    @cached_property
    def origin(self) -> str:
        """Returns the file and the line."""
        return self.first.origin


def _identity(piece: LocatedPiece) -> tuple[int, int]:
    return id(piece.corpus), piece.number


def _token_losses(trainer: Trainer, state: TrainState, batch: Any) -> Array:
    """Returns each target's cross-entropy, in the shape of the batch. It takes one microbatch at a time."""
    model = bind(trainer.model, state.weights | state.buffers)

    def of_microbatch(microbatch: Any) -> Array:
        shape = rows_and_known(microbatch)[0].tokens.shape
        examples = Examples.of(microbatch, math.prod(shape[1:-1]))
        return -model.head.token_logprobs(examples.forward(model).hidden, examples.rows.targets).reshape(shape)

    parts = jax.tree.map(lambda x: x.reshape(-1, trainer.microbatches, *x.shape[1:]).swapaxes(0, 1), batch)
    return jax.lax.map(of_microbatch, parts).swapaxes(0, 1).reshape(rows_and_known(batch)[0].tokens.shape)


def token_scorer(trainer: Trainer) -> Any:
    """Returns a compiled function of a state and a batch that gives every host all the tokens' cross-entropies."""
    return jax.jit(partial(_token_losses, trainer), out_shardings=trainer.layout.replicated)


class KnownBatch:
    """Holds a whole batch on the host, with the documents of its rows."""

    def __init__(self, job: Job, packer: PackedBatches, batch: Any, pieces: dict[int, list[LocatedPiece]]) -> None:
        self._job = job
        self._packer = packer
        self._pieces = pieces
        self._rows = rows_and_known(batch)[0]
        self._losses = np.zeros(self._rows.tokens.shape)
        self.median_loss = 0.0
        documents: dict[tuple[int, int], Document] = {}
        for row, own in pieces.items():
            ends = itertools.accumulate((each.piece.stop - each.piece.start for each in own), initial=0)
            for each, (start, stop) in zip(own, itertools.pairwise(ends), strict=True):
                documents.setdefault(_identity(each), Document(each)).spans.append((row, ..., slice(start, stop)))
        self.documents = [*documents.values()]

    def on_devices(self, without: Collection[Document] = ()) -> Any:
        """Returns the step's batch as skip_documents would give it for these documents."""
        return self._on_devices(without, self._job.kind.batch_packer(self._job.trainer))

    def _on_devices(self, without: Collection[Document], repack: Callable[[Any], Any] | None) -> Any:
        job = self._job
        gone = {_identity(document.first) for document in without}
        rows = {row: [x.piece for x in own if _identity(x) not in gone] for row, own in self._pieces.items()}
        batch: Any = self._packer.batch_of(rows)
        batch = BatchWithExtras(batch, job.dataset.extras(batch)) if job.dataset.extras else batch
        microbatches = job.trainer.microbatches
        own_rows, padded = rows_of_this_host(job.config.batch.global_batch_size, job.layout, microbatches)
        batch = next(iter(SelectedRows([batch], own_rows)))
        return to_devices(repack(batch) if repack else batch, job.layout, microbatches, padded)

    def rank(self, scorer: Any, state: TrainState) -> None:
        """Scores the documents with these weights, and sorts them by excess loss. One that is not finite is first."""
        if not self.documents or self.documents[0].first.corpus.laid_out:  # Its rows are not for next-token prediction.
            return
        if not self._job.kind.generates_text:
            return
        weights = self._rows.weights
        self._losses = np.where(weights > 0, np.asarray(scorer(state, self._on_devices((), None)))[: len(weights)], 0)

        def sums(x: np.ndarray) -> np.ndarray:  # [documents, sides]. Each side of a pair has its own median.
            return np.array([sum(x[span].sum(-1) for span in each.spans) for each in self.documents]).reshape(count, -1)

        count = len(self.documents)
        totals = sums(self._losses)
        tokens = sums(weights)
        means = np.ma.masked_invalid(totals / np.where(tokens > 0, tokens, np.nan))
        medians = np.ma.median(means, 0).filled(0)
        self.median_loss = float(medians.mean())
        excesses = (totals - tokens * medians).sum(1) / max(tokens.sum(), 1)
        surprises = (means - medians).filled(0).max(1)
        for n, document in enumerate(self.documents):
            document.total = float(totals[n].sum())
            document.tokens = int(tokens[n].sum())
            document.excess = float(excesses[n])
            document.surprise = float(surprises[n])
        self.documents.sort(key=lambda x: -x.excess if math.isfinite(x.excess) else -math.inf)

    def sequences(self, document: Document, tokenizer: Tokenizer | None) -> Iterator[list[TokenLoss]]:
        """Yields the tokens of each piece of a document, or of each answer of a pair, with their losses."""
        for span in document.spans:
            arrays = (*(x[span] for x in self._rows), self._losses[span])
            for tokens, targets, _, segments, weights, losses in zip(*map(np.atleast_2d, arrays), strict=True):
                length = int((segments > 0).sum())
                texts = _texts([tokens[0], *targets[:length]], tokenizer)
                scored = zip(texts, [0.0, *losses[:length].tolist()], [False, *(weights[:length] > 0)], strict=True)
                yield [TokenLoss(text=text, loss=loss, is_trained=is_trained) for text, loss, is_trained in scored]


def _texts(ids: Sequence[Any], tokenizer: Tokenizer | None) -> list[str]:
    """Returns each token's text. A character that spans several tokens goes to the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(tokenizer.token_bytes(int(token))) for token in ids]


def known_batches(step: KeptStep, count: int) -> list[KnownBatch]:
    """Returns a step's batch and those after it, `count` in all unless the data ends. Synthetic data has none."""
    dataset = step.job.dataset
    if not dataset.mixture:
        return []
    packer = PackedBatches(dataset.mixture, dataset.config, bos_id=dataset.bos_id)
    found = []
    with notices.suppressed():
        packer.restore(step.position)
        packer.located = {}
        for batch in itertools.islice(packer, count):
            found.append(KnownBatch(step.job, packer, batch, packer.located))
            packer.located = {}
    return found
