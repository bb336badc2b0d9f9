"""Makes batches of video clips and captions. Each batch follows from its number alone, so a resume is exact."""

import html
import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.data.dataset import SYNTHETIC_STEPS, Dataset, asked_length, with_steps
from maxdeck.engine.data.loader.batches import Batches, SelectedRows
from maxdeck.engine.data.loader.streams import shuffled
from maxdeck.engine.data.media.video_files import read_frames, video_info
from maxdeck.engine.data.readers.formats import contents, open_rows
from maxdeck.engine.data.readers.locations import DatasetFiles, evaluation_data, training_data
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, require_unicode
from maxdeck.engine.errors import InputError, require_extra, short_list
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import any_path

_READING_THREADS = 8


class Clips(NamedTuple):
    """Holds a batch of video clips with their tokenized captions."""

    frames: Any  # [rows, frames, height, width, 3] in uint8
    tokens: Any  # [rows, max_caption_length]
    lengths: Any  # [rows], of the captions.
    numbers: Any  # [rows]: how many clips the run has taken before each. They seed its noise.
    weights: Any  # [rows]: 0 for a row that only fills the batch.

    @staticmethod
    def empty(rows: int, video: VideoConfig) -> "Clips":
        """Returns a batch of zeros, in which no row has any weight."""
        frames = np.zeros((rows, video.video_frames, video.video_height, video.video_width, 3), np.uint8)
        tokens = np.zeros((rows, video.max_caption_length), np.int32)
        return Clips(frames, tokens, np.zeros(rows, np.int32), np.zeros(rows, np.uint32), np.zeros(rows, np.float32))


class ClipExample(NamedTuple):
    """Holds one row of video data. `where` is its file and line, for messages."""

    where: str
    video: Path
    caption: str


def caption_tokens(tokenizer: Tokenizer, text: str, length: int) -> tuple[np.ndarray, int]:
    """Returns a caption's padded ids and their real length. A truncated caption keeps its end token."""
    try:
        require_unicode(text)
    except ValueError as error:
        raise InputError(f"In the caption, {error}.") from error
    ids = tokenizer.encode(" ".join(html.unescape(html.unescape(text)).split()), as_prompt=True)
    ids = ids[:-1][: length - 1] + ids[-1:]
    return np.pad(np.array(ids, np.int32), (0, length - len(ids))), len(ids)


def read_clip(path: Path, video: VideoConfig) -> np.ndarray:
    """Reads the start of a video at `video_fps`, scaled and centre-cropped to the clip's size."""
    from PIL import Image, ImageOps

    def fit(frame: np.ndarray) -> np.ndarray:
        size = video.video_width, video.video_height
        return np.asarray(ImageOps.fit(Image.fromarray(frame), size, Image.Resampling.LANCZOS))

    info = video_info(path)
    indices = [round(n * info.fps / video.video_fps) for n in range(video.video_frames)]
    if indices[-1] >= info.frames:
        seconds = info.frames / info.fps
        needed = video.video_frames / video.video_fps
        raise InputError(
            f"{path} lasts {seconds:.2f} seconds, and a clip {needed:.2f}. "
            "Remove it, lower video_frames, or raise video_fps."
        )
    return read_frames(path, indices, fit)


def read_examples(located: DatasetFiles, video: VideoConfig) -> list[ClipExample]:
    """Reads every row's video path and caption. A relative path starts from the folder of the row's file."""
    examples = []
    columns = (video.video_column, video.caption_column)
    for path in located.files:
        for where, row in contents(open_rows(path, Spool(), known=columns, needs=columns.__contains__)):
            for key, column in zip(("video_column", "caption_column"), columns, strict=True):
                if not isinstance(row.get(column), str):
                    raise InputError(f"{where} has no text in {column!r}. Its fields are {short_list(row)}: see {key}.")
            name, caption = (row[column] for column in columns)
            try:
                examples.append(ClipExample(where, any_path(name) if "://" in name else path.parent / name, caption))
            except InputError as error:
                raise InputError(f"{where}: {error}") from error
    if not examples:
        raise InputError(f'{located.name} has no rows. Each is like {{"video": "clips/1.mp4", "caption": "A cat."}}.')
    return examples


@dataclass(frozen=True, kw_only=True)
class ClipDataset(Dataset):
    """Holds a video job's examples, whose files are decoded when a batch needs them."""

    video: VideoConfig
    tokenizer: Tokenizer | None
    examples: Sequence[ClipExample]  # Synthetic data has none.
    evaluated_examples: Sequence[ClipExample]

    @property
    def rows(self) -> int:
        """Returns the global batch size."""
        return self.config.batch.global_batch_size or 0

    def batches(self, part: Sequence[int] | None = None) -> Batches:
        """Returns the training batches. They are always whole, so `part` is ignored."""
        return ClipBatches(self)

    def training_batch(self, index: int) -> Clips | None:
        """Returns the training batch with this number, or None after the last epoch."""
        numbers = range(index * self.rows, (index + 1) * self.rows)
        data = self.config.data
        count = len(self.examples)
        if not self.examples:
            filled = np.ones(self.rows, np.float32)
            return Clips.empty(self.rows, self.video)._replace(numbers=np.array(numbers, np.uint32), weights=filled)

        def taken(number: int) -> ClipExample:
            epoch, place = divmod(number, count)
            seed = data.data_shuffle_seed
            example = self.examples[shuffled(place, count, seed + epoch) if data.enable_data_shuffling else place]
            is_dropped = random.Random(f"{seed}/{number}").random() < self.video.caption_dropout
            return example._replace(caption="") if is_dropped else example

        end = (data.num_epoch or 0) * count
        found = {number: taken(number) for number in numbers if end < 0 or number < end}
        return self._batch(found) if found else None

    def evaluation_sets(self, part: Sequence[int]) -> list[Batches]:
        """Returns the rows `part` of the evaluation clips' batches. No other clip is decoded."""
        examples = self.evaluated_examples

        def batch_from(start: int) -> Clips:
            numbers = [start + row for row in part if row < self.rows and start + row < len(examples)]
            return self._batch({number: examples[number] for number in numbers})

        # `_batch` puts this host's clips first.
        return [SelectedRows(map(batch_from, range(0, len(examples), self.rows)), range(len(part)))]

    def _batch(self, examples: dict[int, ClipExample]) -> Clips:
        assert self.tokenizer
        batch = Clips.empty(self.rows, self.video)
        length = self.video.max_caption_length
        with ThreadPoolExecutor(_READING_THREADS) as threads:
            clips = threads.map(lambda example: read_clip(example.video, self.video), examples.values())
            for row, (number, example) in enumerate(examples.items()):
                try:
                    batch.frames[row] = next(clips)
                    batch.tokens[row], batch.lengths[row] = caption_tokens(self.tokenizer, example.caption, length)
                except InputError as error:
                    raise InputError(f"{example.where}: {error}") from error
                batch.numbers[row] = number % 2**32
                batch.weights[row] = 1
        return batch


class ClipBatches:
    """Iterates over a video data set's training batches."""

    def __init__(self, dataset: ClipDataset) -> None:
        self._dataset = dataset
        self._taken = 0

    def __iter__(self) -> Iterator[Clips]:
        while (batch := self._dataset.training_batch(self._taken)) is not None:
            self._taken += 1
            yield batch

    def position(self) -> dict[str, Any]:
        """Returns the number of batches given, the epoch, and the number of examples."""
        count = len(self._dataset.examples)
        epoch = max(self._taken - 1, 0) * self._dataset.rows // count if count else 0
        return {"batches": self._taken, "epoch": epoch, "examples": count}

    def restore(self, position: dict[str, Any]) -> None:
        """Continues from a stored position, with a notice if the number of examples has changed."""
        self._taken = position["batches"]
        count = len(self._dataset.examples)
        if position.get("examples", count) != count:
            notice(f"The data had {position['examples']:,} rows and now has {count:,}, so its order changes from here.")

    def close(self) -> None:
        """Does nothing, since each video is closed once it is read."""


def open_clips(config: BatchedConfig, video: VideoConfig, tokenizer: Tokenizer | None) -> ClipDataset:
    """Reads a video job's examples, and resolves `steps`, `num_epoch` and `eval_interval`."""
    run = config.run
    examples = list[ClipExample]()
    evaluated = list[ClipExample]()
    if config.data.dataset_type != "synthetic":
        require_extra("Training on videos", "media", "av", "PIL")
        examples = read_examples(training_data(config)[0], video)
        if located := evaluation_data(config):
            evaluated = read_examples(located, video)
    if (run.eval_interval or 0) > 0 and not evaluated:
        raise InputError("No videos are held out of the training data. Set eval_dataset_path, or remove eval_interval.")
    steps, epochs = asked_length(config)
    steps = steps or math.ceil(epochs * len(examples) / (config.batch.global_batch_size or 1)) or SYNTHETIC_STEPS
    config = with_steps(config.updated(num_epoch=epochs), steps, is_evaluated=bool(evaluated))
    return ClipDataset(config, video=video, tokenizer=tokenizer, examples=examples, evaluated_examples=evaluated)
