"""Places media among tokens: the text that stands for each item, its placeholders' positions, and a batch's arrays."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.config.schema import Config, DataConfig
from maxdeck.engine.data.chat.attachments import MARK, Attachment
from maxdeck.engine.data.media.files import file_bytes, from_base64, opened, require_reader
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.multimodal.towers import SEGMENTS, Media, MediaItem, Towers
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import notice


class PreparedMedia(NamedTuple):
    """Holds one media item, preprocessed for the tower that takes it."""

    tower: str
    item: MediaItem
    digest: bytes  # Of the file.


class PlacedMedia(NamedTuple):
    """Holds one preprocessed media item, with the positions of its placeholder tokens."""

    tower: str
    item: MediaItem
    digest: bytes
    places: np.ndarray  # Of its placeholders among the tokens.

    @property
    def runs(self) -> list[np.ndarray]:
        """Returns the indices into `places` of each run of adjacent placeholders."""
        return np.split(np.arange(len(self.places)), np.flatnonzero(np.diff(self.places) > 1) + 1)


def towers_of(config: Config) -> Towers:
    """Returns the model's vision and audio encoders, or none if the job does not use them."""
    model = config.model
    return read_model_spec(model.architecture, model.model_file).shape.towers if model.has_towers else ()


@dataclass(frozen=True)
class MediaReader:
    """Preprocesses attachments for a model's towers. A ValueError says what is wrong with one, or with its text."""

    towers: Towers
    tokenizer: Tokenizer
    config: DataConfig
    context: int | None = None  # In tokens. Unless told otherwise, an image or a video is scaled to at most half.
    say_once: Callable[[str], None] = field(default_factory=lambda: cache(notice))

    @staticmethod
    def of(config: Config, tokenizer: Tokenizer, context: int | None = None) -> "MediaReader":
        """Returns a reader for the towers and data keys of a config."""
        return MediaReader(towers_of(config), tokenizer, config.data, context)

    def prepared(self, attachments: Sequence[Attachment], room: float = math.inf) -> list[PreparedMedia]:
        """Decodes and preprocesses attachments. It raises as soon as they exceed `room` tokens."""
        media = []
        for number, each in enumerate(attachments, 1):
            media.append(self._prepared(number, *each))
            if (room := room - len(media[-1].item.pieces)) < 0:
                raise ValueError("the media does not fit the context. Send less, or raise max_target_length")
        return media

    def _prepared(self, number: int, kind: str, source: Path | str) -> PreparedMedia:
        name, tower = next(((name, x) for name, x in self.towers if kind in x.kinds), ("", None))
        if tower is None:
            raise ValueError(f"this model takes no {kind}" + ("" if self.towers else " without use_multimodal=true"))
        require_reader(kind)
        asked = {"image": self.config.max_image_tokens, "video": self.config.max_video_tokens}.get(kind)
        try:
            data = file_bytes(source) if isinstance(source, Path) else from_base64(source)
            item = tower.prepare(opened(kind, data), asked or (self.context and max(1, self.context // 2)))
        except (ValueError, InputError) as error:
            shown = f"the {kind} {source}" if isinstance(source, Path) else f"attachment {number} ({kind})"
            raise ValueError(f"{shown}: {str(error).replace('The video', 'it').rstrip('.')}") from error
        if asked and item.pieces.count(item.token) > asked:
            self.say_once(f"This model cannot scale every {kind} down to max_{kind}_tokens={asked}.")
        return PreparedMedia(name, item, hashlib.sha256(data).digest())

    def filled(self, text: str, media: Sequence[PreparedMedia]) -> str:
        """Replaces each media marker with the tokens that its family writes there."""

        def written(found: re.Match[str]) -> str:
            if int(found[1]) >= len(media):
                return found[0]
            if not isinstance(self.tokenizer, HuggingFaceTokenizer):
                raise InputError("Media needs the model's own tokenizer, which has tokens for it.")
            pieces = media[int(found[1])].item.pieces
            spelled = {x: x if isinstance(x, str) else self.tokenizer.spelled(x) for x in {*pieces}}
            return "".join(map(spelled.__getitem__, pieces))

        return MARK.sub(written, text)


def in_order(messages: Sequence[Mapping[str, Any]], media: Sequence[PreparedMedia]) -> list[PreparedMedia]:
    """Returns the media in the order in which their markers appear in the messages."""
    numbers = (int(number) for message in messages for number in MARK.findall(message["content"]))
    return [media[number] for number in numbers if number < len(media)]


def placed(ids: Sequence[int] | np.ndarray, media: Sequence[PreparedMedia]) -> list[PlacedMedia]:
    """Finds each item's placeholders among the token ids. `media` must be in the order of the text."""
    counts = [each.item.pieces.count(each.item.token) for each in media]
    wanted = np.repeat([each.item.token for each in media], counts)
    places = np.flatnonzero(np.isin(ids, wanted))
    if not np.array_equal(np.take(ids, places), wanted):
        raise ValueError(
            f"the media needs {len(wanted)} placeholder tokens, and the text has {len(places)}. Remove any that are "
            "written out in it, and check that the chat template keeps every message"
        )
    return [PlacedMedia(*each, own) for each, own in zip(media, np.split(places, np.cumsum(counts)), strict=False)]


def coordinates(media: Sequence[PlacedMedia], length: int) -> np.ndarray:
    """Returns M-RoPE positions as [length, 3].

    Text counts up on all three axes, and continues after the largest position of a run of placeholders.
    """
    found = np.tile(np.arange(length, dtype=np.float32)[:, None], 3)
    for each in media:
        for run in each.runs if each.item.offsets is not None else ():
            first = each.places[run[0]]
            end = each.places[run[-1]] + 1
            offsets = each.item.offsets[run]  # type: ignore[index]
            found[first:end] = found[first] + offsets
            found[end:] += offsets.max() + 1 - len(run)
    return found


def ahead(media: Sequence[PlacedMedia], length: int) -> np.ndarray:
    """Returns how many later tokens each token may attend to, which is 0 outside bidirectional media."""
    found = np.zeros(length, np.int32)
    for each in media:
        for run in each.runs if each.item.is_two_way else ():
            found[each.places[run]] = run[-1] - run
    return found


def blank_media(towers: Towers, units: Mapping[str, int], rows: int, length: int) -> Media:
    """Returns zeroed media arrays, with capacity for so many `units` of each tower in a row."""
    inputs = {
        name: {
            key: np.zeros((rows, units[name], *x.shape), x.dtype)
            for key, x in (tower.blank() | {SEGMENTS: np.zeros((), np.int32)}).items()
        }
        for name, tower in towers
        if name in units
    }
    sources = {name: np.zeros((rows, length), np.int32) for name in inputs}
    return Media(inputs, sources, np.zeros((rows, length, 3), np.float32), np.zeros((rows, length), np.int32))


def units_of(media: Iterable[PlacedMedia]) -> Counter[str]:
    """Returns how many input units of each tower the media take."""
    found = Counter[str]()
    for each in media:
        found[each.tower] += each.item.units
    return found


def one_row(towers: Towers, media: Sequence[PlacedMedia], length: int) -> Media:
    """Returns the media arrays of a single sequence, with no more capacity than it needs."""
    row = blank_media(towers, units_of(media), 1, length)
    put(row, towers, 0, slice(0, length), media)
    return row


def row_units(towers: Towers, config: DataConfig) -> Counter[str]:
    """Returns how many input units of each tower a row of a training batch can hold."""
    length = config.max_target_length or 0
    tokens = min(config.max_media_tokens_per_seq or length, length)
    return Counter({name: max(1, tokens // tower.unit_tokens) for name, tower in towers})


def blank_rows(towers: Towers, config: DataConfig, rows: int) -> Media:
    """Returns zeroed media arrays for a training batch."""
    return blank_media(towers, row_units(towers, config), rows, config.max_target_length or 0)


def put(batch: Media, towers: Towers, row: int, span: slice, media: Sequence[PlacedMedia]) -> None:
    """Adds a document's media to a row, in which its tokens lie at `span`."""
    length = span.stop - span.start
    batch.coordinates[row, span] = coordinates(media, length)
    batch.ahead[row, span] = ahead(media, length)
    for name, item, _, places in media:
        inputs = batch.inputs[name]
        first = np.count_nonzero(inputs[SEGMENTS][row])
        before = inputs[SEGMENTS][row].max()
        for key, values in (item.arrays | {SEGMENTS: item.arrays.get(SEGMENTS, 1) + before}).items():
            inputs[key][row, first : first + item.units] = values
        batch.sources[name][row, span.start + places] = (
            1 + first * dict(towers)[name].unit_tokens + np.arange(len(places))
        )
