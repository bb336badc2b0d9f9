"""Feeds requests' media into decoding. A tower encodes an item when a call first reaches its placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from maxdeck.engine.data.media.placeholders import PlacedMedia, ahead, blank_media, coordinates, put
from maxdeck.engine.layers.base import MediaEmbeddings
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.multimodal.towers import Media, media_embeddings
from maxdeck.engine.layers.state import Arrays, bind


def common_media(first: Sequence[PlacedMedia], second: Sequence[PlacedMedia], length: int) -> int:
    """Shortens a common prefix of `length` tokens to end before the first placeholder whose media differ."""
    for pair in zip_longest(first, second):
        if len({each and (each.digest, each.places[0]) for each in pair}) > 1:
            return min(length, *(int(each.places[0]) for each in pair if each))
    return length


@dataclass
class SlotMedia:
    """Holds the media of the request in one KV-cache slot."""

    media: Sequence[PlacedMedia]
    coordinates: np.ndarray  # This and `ahead` are as in `Context`, for the slot's whole length.
    ahead: np.ndarray
    vectors: dict[int, np.ndarray] = field(default_factory=dict)  # The embeddings of partly prefilled items.

    @staticmethod
    def of(media: Sequence[PlacedMedia], length: int) -> "SlotMedia":
        """Creates the record for a slot of `length` tokens."""
        return SlotMedia(media, coordinates(media, length), ahead(media, length))


class MediaFeeder:
    """Runs the towers during prefill, and provides their embeddings to each call of the model."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._towers = dict(model.shape.towers)
        self._encode = jax.jit(partial(encode_media, model), out_shardings=model.build.layout.replicated)

    def __call__(
        self, arrays: Arrays, spans: Mapping[int, tuple[SlotMedia, slice]], shape: tuple[int, ...]
    ) -> dict[str, Any]:
        """Returns the media fields of a `Context` for tokens of that `shape`.

        `spans` maps the place of each slot's first token, counting along the rows, to its media and its new positions.
        """
        rope_coordinates = np.zeros((*shape, 3), np.float32)
        later_tokens = np.zeros(shape, np.int32)
        where = np.zeros(shape, bool)
        pieces = []
        for first, (slot, span) in spans.items():
            row, column = divmod(first, shape[1])
            columns = slice(column, column + span.stop - span.start)
            rope_coordinates[row, columns] = slot.coordinates[span]
            later_tokens[row, columns] = slot.ahead[span]
            for number, each in enumerate(slot.media):
                is_in_span = (each.places >= span.start) & (each.places < span.stop)
                if is_in_span.any():
                    whole = slot.vectors.pop(number) if number in slot.vectors else self._vectors(arrays, each)
                    if not is_in_span[-1]:  # The next call needs the rest.
                        slot.vectors[number] = whole
                    pieces.append((row, each.places[is_in_span] - span.start + column, whole[:, is_in_span]))
        if not pieces:
            return {"coordinates": rope_coordinates}
        depth = max(len(values) for _, _, values in pieces)
        vectors = np.zeros((depth, *shape, self._model.shape.norm.size), pieces[0][2].dtype)
        for row, places, values in pieces:
            vectors[: len(values), row, places] = values
            where[row, places] = True
        return {"coordinates": rope_coordinates, "ahead": later_tokens, "inserted": MediaEmbeddings(where, vectors)}  # type: ignore[arg-type]

    def _vectors(self, arrays: Arrays, each: PlacedMedia) -> np.ndarray:
        """Encodes one item as [depth, placeholders, embed]. Units are padded to a power of two, to limit compiles."""
        towers = self._model.shape.towers
        units = 1 << (each.item.units - 1).bit_length()
        count = len(each.places)
        length = units * self._towers[each.tower].unit_tokens
        media = blank_media(towers, {each.tower: units}, 1, length)
        put(media, towers, 0, slice(0, length), [each._replace(places=np.arange(count))])
        return np.asarray(self._encode(arrays, media))[:, 0, :count]


def encode_media(model: Decoder, arrays: Arrays, media: Media) -> jax.Array:
    """Returns the towers' embeddings, [depth, rows, length, embed]."""
    return media_embeddings(bind(model, arrays).towers, media).vectors
