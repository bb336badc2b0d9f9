"""The media of the requests in some slots. A tower reads an item when a call first reaches its placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import numpy as np

from maxdeck.engine.data.media.placeholders import Placed, ahead, blank_media, coordinates, put
from maxdeck.engine.layers.base import Inserted
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.multimodal.towers import Media, inserted
from maxdeck.engine.layers.state import Arrays, bind


def common_media(first: Sequence[Placed], second: Sequence[Placed], length: int) -> int:
    """Of `length` tokens that two prompts share, those before any placeholder that stands for different things."""
    for pair in zip_longest(first, second):
        if len({each and (each.digest, each.places[0]) for each in pair}) > 1:
            return min(length, *(int(each.places[0]) for each in pair if each))
    return length


@dataclass
class SlotMedia:
    media: Sequence[Placed]
    coordinates: np.ndarray  # These two are for the slot's whole length.
    ahead: np.ndarray
    vectors: dict[int, np.ndarray] = field(default_factory=dict)  # Of the items that are partly read, by number.

    @staticmethod
    def of(media: Sequence[Placed], length: int) -> "SlotMedia":
        return SlotMedia(media, coordinates(media, length), ahead(media, length))


class MediaFeeder:
    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._towers = dict(model.shape.towers)
        self._encode = jax.jit(partial(_encode, model), out_shardings=model.build.layout.replicated)

    def __call__(
        self, arrays: Arrays, spans: Mapping[int, tuple[SlotMedia, slice]], shape: tuple[int, int]
    ) -> dict[str, Any]:
        """Fields of a `Context` of that shape. `spans` has, by row, the places in its slot that the call appends."""
        turns = np.zeros((*shape, 3), np.float32)
        later = np.zeros(shape, np.int32)
        where = np.zeros(shape, bool)
        pieces = []
        for row, (slot, span) in spans.items():
            size = span.stop - span.start
            turns[row, :size] = slot.coordinates[span]
            later[row, :size] = slot.ahead[span]
            for number, each in enumerate(slot.media):
                if (read := (each.places >= span.start) & (each.places < span.stop)).any():
                    whole = slot.vectors.pop(number) if number in slot.vectors else self._vectors(arrays, each)
                    slot.vectors |= {} if read[-1] else {number: whole}
                    pieces.append((row, each.places[read] - span.start, whole[:, read]))
        if not pieces:
            return {"coordinates": turns}
        depth = max(len(values) for _, _, values in pieces)
        vectors = np.zeros((depth, *shape, self._model.shape.norm.size), pieces[0][2].dtype)
        for row, places, values in pieces:
            vectors[: len(values), row, places] = values
            where[row, places] = True
        return {"coordinates": turns, "ahead": later, "inserted": Inserted(where, vectors)}  # type: ignore[arg-type]

    def _vectors(self, arrays: Arrays, each: Placed) -> np.ndarray:
        """[depth, placeholders, embed]. The units are rounded up to a power of two, so that few shapes are compiled."""
        towers = self._model.shape.towers
        units = 1 << (each.item.units - 1).bit_length()
        count = len(each.places)
        length = units * self._towers[each.tower].unit_tokens
        media = blank_media(towers, {each.tower: units}, 1, length)
        put(media, towers, 0, slice(0, length), [each._replace(places=np.arange(count))])
        return np.asarray(self._encode(arrays, media))[:, 0, :count]


def _encode(model: Decoder, arrays: Arrays, media: Media) -> jax.Array:
    return inserted(bind(model, arrays).towers, media).vectors
