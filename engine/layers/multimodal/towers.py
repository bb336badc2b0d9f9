"""How images, video and audio enter a language model: a tower turns each into the vectors of its placeholder tokens.

A tower reads units of a fixed size, such as a tile, a few patches or a second of sound. Media of any size and number
then differ only in their count of units, and one compiled shape serves them all.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.layers.base import Build, Inserted

SEGMENTS = "segments"  # Among a tower's inputs: 1, 2, ... for the units that attend to one another; 0 for padding.


class Picture(NamedTuple):
    pixels: np.ndarray  # [height, width, 3] in uint8, upright.


class Clip(NamedTuple):
    frames: int
    fps: float
    height: int
    width: int
    read: Callable[[Sequence[int], Callable[[np.ndarray], np.ndarray]], np.ndarray]  # Those frames, each so changed.


class Sound(NamedTuple):
    read: Callable[[int], np.ndarray]  # One channel in float32, at that many samples a second.


class Item(NamedTuple):
    """One image, video or sound, as its tower takes it."""

    arrays: dict[str, np.ndarray]  # Each [units, ...]. Without SEGMENTS, all the units are one.
    pieces: Sequence[int | str]  # What stands for it in a prompt: token ids and text.
    token: int  # The placeholder. Its places among `pieces` take the tower's outputs in turn.
    offsets: np.ndarray | None = None  # [placeholders, 3]: rotary coordinates, from the start of each run of them.
    is_two_way: bool = False  # Within a run, in the layers that allow it, a placeholder sees the later ones too.

    @property
    def units(self) -> int:
        return len(next(iter(self.arrays.values())))


class Tower(Protocol):
    """A frozen shape. Its module maps arrays [rows, units, ...] to [depth, rows, units x unit_tokens, embed].

    The first along `depth` replaces the placeholders' embeddings, and the nth is added to the nth layer's output.
    What is under its `projector` is trained even when the tower is frozen.
    """

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of image, video and audio."""

    @property
    def unit_tokens(self) -> int: ...

    @property
    def unit_positions(self) -> int:
        """The places that a unit takes in its layers, for the planner."""

    def blank(self) -> dict[str, np.ndarray]:
        """One unit of zeros, without the axis of units."""

    def prepare(self, raw: Any, most_tokens: int | None) -> Item:
        """From a Picture, a Clip or a Sound. A ValueError says what is wrong with it."""

    def make(self, build: Build) -> Any: ...


Towers = tuple[tuple[str, Tower], ...]  # Named vision and audio.


class Media(NamedTuple):
    """What some rows of tokens hold beside them. A row of zeros has none."""

    inputs: dict[str, dict[str, Any]]  # For each tower.
    sources: dict[str, Any]  # For each tower, [rows, length]: the output that a token takes, from 1; or 0.
    coordinates: Any  # These two are as in `Context`.
    ahead: Any


def inserted(towers: Mapping[str, Any], media: Media) -> Inserted:
    outputs = {name: towers[name](inputs) for name, inputs in media.inputs.items()}
    depth = max(map(len, outputs.values()))

    def placed(output: Array, sources: Array) -> Array:
        padded = jnp.pad(output, [(0, depth - len(output)), (0, 0), (1, 0), (0, 0)])
        return jnp.take_along_axis(padded, sources[None, :, :, None], 2, mode="clip")

    vectors: Any = sum(placed(output, media.sources[name]) for name, output in outputs.items())
    return Inserted(jnp.stack([*media.sources.values()]).any(0), vectors)
