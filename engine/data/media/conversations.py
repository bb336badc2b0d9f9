"""Reads conversations that hold images, video or audio."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import Config, DataConfig
from maxdeck.engine.data.chat.attachments import (
    COLUMNS,
    MARK,
    Attachment,
    attachment,
    mark,
    with_parts_marked,
    with_spare_marked,
)
from maxdeck.engine.data.chat.conversations import Conversation
from maxdeck.engine.data.chat.fields import Fields, nested, normalized
from maxdeck.engine.data.chat.messages import holds_messages
from maxdeck.engine.data.chat.preference_corpus import PreferenceCorpus, side_by_side
from maxdeck.engine.data.chat.sft_corpus import ChatCorpus
from maxdeck.engine.data.loader.packing import Row
from maxdeck.engine.data.media.placeholders import (
    MediaReader,
    PlacedMedia,
    blank_rows,
    in_order,
    placed,
    put,
    row_units,
    units_of,
)
from maxdeck.engine.data.readers.paths import DataFile
from maxdeck.engine.data.tokenizers.tokenizer import HuggingFaceTokenizer, common_length
from maxdeck.engine.layers.multimodal.towers import Media


class _Document(np.ndarray):
    """Attaches media to a token array, which the packer then carries like any other."""

    media: Sequence[PlacedMedia] = ()


def _holding(tokens: np.ndarray, media: Sequence[PlacedMedia]) -> _Document:
    document = tokens.view(_Document)
    document.media = media
    return document


def _units(documents: Sequence[Any]) -> Counter[str]:
    return units_of(each for document in documents for each in document.media)


def take_attachments(fields: Fields, config: DataConfig, folder: Path) -> tuple[list[Attachment], list[Attachment]]:
    """Returns the attachments in a row's messages, where markers replace them, and those in its other fields."""
    found = list[Attachment]()
    spare = list[Attachment]()
    for column, kind in ({config.train_image_column: "image"} | COLUMNS).items():
        if given := fields.take_first([normalized(column)], kind):
            spare += [attachment(kind, each, folder) for each in (given if isinstance(given, list) else [given])]
    for name in [name for name in fields.row if name not in fields.uses]:
        value = nested(fields.row[name]) if holds_messages(fields.row[name]) else fields.row[name]
        fields.row[name] = with_parts_marked(value, found, config, folder)
    return found, spare


class MediaChatCorpus(ChatCorpus):
    """Reads conversations with media. A document's `media` is decoded with it, so that a bad file is a bad row."""

    surveyed_rows = 100

    def __init__(
        self, paths: Sequence[DataFile], columns: Sequence[str], config: Config, tokenizer: HuggingFaceTokenizer
    ) -> None:
        data = config.data
        self._reader = MediaReader.of(config, tokenizer, config.data.max_target_length)
        self._capacity = row_units(self._reader.towers, data)
        super().__init__(paths, columns, config, tokenizer)

    def _needs(self, column: str) -> bool:
        return normalized(column) == normalized(self._config.data.train_image_column) or super()._needs(column)

    def __getitem__(self, index: int) -> np.ndarray:
        """Returns a document. One that is too long is cut before the first media that does not fit whole."""
        whole = self._whole(index)
        media = getattr(whole, "media", ())
        end = min(len(whole), self._length + 1)
        fitting = [each for each in media if each.places[-1] < end - 1]
        kept = whole[: min([end, *(each.places[0] for each in media[len(fitting) :])])]
        return _holding(kept, fitting) if len(kept) and self._has_loss_tokens(kept) else kept[:0]

    def has_room(self, row: Row, document: np.ndarray) -> bool:
        """Returns whether a row's media and this document's fit in each tower's capacity for a row."""
        return _units([document, *(piece.document for piece in row)]) <= self._capacity

    def media_of(self, rows: Mapping[int, Row], count: int) -> Media:
        """Returns the media arrays of a batch of `count` rows, filled from these rows' documents."""
        media = blank_rows(self._reader.towers, self._reader.config, count)
        for place, row in rows.items():
            end = 0
            for document, _, start, stop in row:
                span = slice(end, end + stop - start)
                put(media, self._reader.towers, place, span, document.media)  # type: ignore[attr-defined]
                end = span.stop
        return media

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        conversation, attachments = self._marked(fields, folder)
        media = self._reader.prepared(attachments)
        tokens = self._rendered(
            conversation, fields, lambda text: self._reader.filled(text, media), learns_all=not self._only_replies
        )
        own = placed(tokens[:, 0], in_order(conversation.messages, media))
        for each in own:
            tokens[each.places, 1] = 0
        return self._with_media(tokens, own)

    def _with_media(self, tokens: np.ndarray, media: Sequence[PlacedMedia]) -> np.ndarray:
        """Attaches media to a document's tokens, and refuses more than a row can hold."""
        within = _holding(tokens, [each for each in media if each.places[-1] < self._length])
        if over := next(iter(_units([within]) - self._capacity), None):
            needed = _units([within])[over] * dict(self._reader.towers)[over].unit_tokens
            raise ValueError(
                f"its media needs room for {needed} tokens. Raise max_media_tokens_per_seq, or lower max_image_tokens"
            )
        return _holding(tokens, media)

    def _marked(self, fields: Fields, folder: Path) -> tuple[Conversation, list[Attachment]]:
        config = self._reader.config
        found, spare = take_attachments(fields, config, folder)
        conversation = self._row_reader.example(fields)
        if not isinstance(conversation, Conversation):
            raise ValueError("with use_multimodal=true a row must be a conversation. Fix or remove it")
        return conversation._replace(messages=with_spare_marked(conversation.messages, found, spare, config)), found


class MediaPreferenceCorpus(MediaChatCorpus, PreferenceCorpus):
    """Reads preference pairs whose prompts hold media, which are stored once for both sides."""

    def _tokens(self, fields: Fields, folder: Path) -> np.ndarray:
        config = self._reader.config
        found, spare = take_attachments(fields, config, folder)
        for name in [name for name in fields.row if name not in fields.uses]:
            fields.row[name] = _with_first_marks(fields.row[name], found)
        both = []
        for side in self._row_reader.pair(fields):
            if not isinstance(side, Conversation):
                raise ValueError("with use_multimodal=true a pair needs a prompt of its own. Fix or remove the row")
            both.append(side._replace(messages=with_spare_marked(side.messages, [*found], spare, config)))
        media = self._reader.prepared([*found, *spare])
        sides = self._conversations(both, fields, lambda text: self._reader.filled(text, media))
        chosen, rejected = (
            placed(x[:, 0], in_order(each.messages, media)) for x, each in zip(sides, both, strict=True)
        )
        prompt_length = common_length(*(side[: side[:, 1].argmax() or None, 0].tolist() for side in sides))
        is_same = [each.digest for each in chosen] == [each.digest for each in rejected]
        if not is_same or any(each.places[-1] >= prompt_length for each in (*chosen, *rejected)):
            raise ValueError("a pair's media must be in the prompt that both answers share. Fix or remove the row")
        return self._with_media(side_by_side(sides), chosen)


def _with_first_marks(value: Any, found: Sequence[Attachment]) -> Any:
    """Gives equal attachments the same marker, since two whole conversations each have the prompt's."""
    if isinstance(value, list):
        return [_with_first_marks(each, found) for each in value]
    if isinstance(value, dict):
        return {name: _with_first_marks(each, found) for name, each in value.items()}

    def first_mark(match: re.Match[str]) -> str:
        return mark(found.index(found[int(match[1])])) if int(match[1]) < len(found) else match[0]

    return MARK.sub(first_mark, value) if isinstance(value, str) else value
