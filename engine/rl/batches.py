"""Packs completions into a batch of fixed shape. They fill the first microbatches, and a step skips the empty ones."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.batches import Batch, BatchWithExtras
from maxdeck.engine.data.loader.shared_prefixes import (
    Placement,
    RowShape,
    SequenceSize,
    filling_order,
    place,
    prefixes_of,
)
from maxdeck.engine.data.media import placeholders
from maxdeck.engine.data.media.placeholders import PlacedMedia
from maxdeck.engine.layers.multimodal.towers import Media
from maxdeck.engine.objectives.policy import Sampled
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.train.step import Trainer


class Completion(NamedTuple):
    """Holds one scored completion as JSON data, since a checkpoint between two updates on a batch stores it."""

    prompt: list[int]
    tokens: list[int]  # Empty for one that counts only in the metrics.
    logprobs: list[float | None]  # None for a token that is not learned.
    advantage: float
    logged: dict[str, float | None]


class CompletionPacker:
    """Makes a job's batches from its completions."""

    def __init__(self, config: Config, trainer: Trainer) -> None:
        model = trainer.model
        self._towers = model.shape.towers
        models = [model, *config.kind.other_models(trainer)]
        rows, length, expanded_rows = config.kind.batch_shape(all(each.can_share_prefixes for each in models))
        replicas = trainer.layout.mesh.shape["diloco"]
        # Each of DiLoCo's replicas learns from its own rows alone, so each gets its share of the completions.
        self._per_replica = math.ceil(rows / replicas) * math.ceil((config.batch.global_batch_size or 1) / rows)
        rows = trainer.layout.plan.padded_rows(rows, trainer.microbatches)
        can_mask = all(each.can_mask_prefixes(length) for each in models)
        self.shape = RowShape(
            rows,
            length,
            config.section(RlConfig).completions_per_row,
            "none" if not expanded_rows else "mask" if can_mask else "expand",
            (expanded_rows, config.data.max_target_length or 0),
            placeholders.row_units(self._towers, config.data),
        )
        if self.shape.sharing == "expand" and expanded_rows == 1:  # Its rows could hold no more than ordinary ones.
            self.shape = self.shape._replace(sharing="none")
        self._orders = [
            filling_order(own.tolist(), trainer.microbatches) for own in np.array_split(range(rows), replicas)
        ]

    def __call__(
        self,
        completions: Sequence[Completion],
        metrics: Sequence[str] = (),
        routes: np.ndarray | None = None,
        media: Mapping[int, Sequence[PlacedMedia]] = {},
    ) -> BatchWithExtras:
        """Returns the batch. `routes` has a row for each completion, and `media` an entry for those that have any."""
        placements = dict[int, Placement]()
        for replica, order in enumerate(self._orders):
            numbers = [n for n, each in enumerate(completions) if each.tokens and n // self._per_replica == replica]
            sizes = [_size(completions[number], media.get(number, ())) for number in numbers]
            placements |= zip(numbers, place(sizes, self.shape, order), strict=True)
        shape = self.shape.rows, self.shape.length
        tokens, targets, positions, segments = np.zeros((4, *shape), np.int32)
        weights, logprobs, advantages = np.zeros((3, *shape), np.float32)
        replayed = None if routes is None else np.zeros((*shape, *routes.shape[2:]), routes.dtype)
        for number, (row, segment, indices, shared, _) in placements.items():
            each = completions[number]
            ids = np.array(each.prompt + each.tokens)
            sampled = np.array(each.logprobs, np.float32)  # None becomes NaN.
            new = row, indices[-len(each.tokens) :]
            tokens[row, indices] = ids[:-1]
            targets[row, indices] = ids[1:]
            positions[row, indices] = np.arange(len(indices))
            segments[row, indices[shared:]] = segment
            weights[new] = ~np.isnan(sampled)
            logprobs[new] = np.nan_to_num(sampled)
            advantages[new] = each.advantage
            if replayed is not None and routes is not None:
                replayed[row, indices] = routes[number, : len(indices)]
        logged = {name: _total_and_count(completions, name, self.shape.rows) for name in metrics}
        prefixes = prefixes_of([*placements.values()], self.shape)
        extras = Sampled(logprobs, advantages, logged, replayed, prefixes, self._media_rows(placements, media))
        return BatchWithExtras(Batch(tokens, targets, positions, segments, weights), extras)

    def _media_rows(
        self, placements: Mapping[int, Placement], media: Mapping[int, Sequence[PlacedMedia]]
    ) -> Media | None:
        if not self._towers:
            return None
        rows = placeholders.blank_media(self._towers, self.shape.media, self.shape.rows, self.shape.length)
        for number, (row, _, indices, shared, _) in placements.items():
            own = media.get(number, ())
            if shared:
                rows.coordinates[row, indices] = placeholders.coordinates(own, len(indices))
            else:
                placeholders.put(rows, self._towers, row, slice(indices[0], indices[-1] + 1), own)
        return rows


def _size(completion: Completion, media: Sequence[PlacedMedia]) -> SequenceSize:
    prefix = completion.prompt[:-1]  # The last token is not shared, since it predicts each completion's first.
    identity = np.array(prefix).tobytes() + b"".join(each.digest for each in media)
    return SequenceSize(len(prefix) + len(completion.tokens), len(prefix), identity, placeholders.units_of(media))


def _total_and_count(completions: Sequence[Completion], metric: str, rows: int) -> np.ndarray:
    values = [value for each in completions if (value := each.logged.get(metric)) is not None]
    totals = np.zeros((rows, 2), np.float32)
    totals[0] = sum(values), len(values)
    return totals
