"""Stores RL's rollouts in the run's folder, as one gzipped JSONL file for each batch, and reads them back."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.notices import notice, without_tokens
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage import buckets

_FILE_NAME = re.compile(r"(\d+)\.jsonl\.gz")


class StoredCompletion(BaseModel):
    """Holds one episode, and how it was scored."""

    text: str  # The model's last turn.
    messages: list[dict[str, Any]]  # All the turns after the prompt.
    ids: list[int]
    ending: str
    error: str = ""
    scores: dict[str, float | None]
    reward: float | None
    advantage: float


class StoredGroup(BaseModel):
    """Holds one prompt of a batch, with its completions."""

    step: int
    where: str  # The row's file and line.
    prompt: Any  # A text, or messages.
    row: dict[str, Any]
    answer: Any
    completions: list[StoredCompletion]

    @property
    def rewards(self) -> list[float]:
        """Returns the rewards of the completions that have one."""
        return [each.reward for each in self.completions if each.reward is not None]

    def mentions(self, query: str) -> bool:
        """Returns whether the prompt, the answer, a turn or an error has this text, in upper or lower case."""
        texts = _strings([self.prompt, self.answer, *([each.messages, each.error] for each in self.completions)])
        return any(query.casefold() in text.casefold() for text in texts)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in ("role", "type", "id", "tool_call_id")]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif value is not None:
        yield str(value)


# The keys by which groups can be sorted. The smallest comes first.
ORDERS: dict[str, Callable[[StoredGroup], float]] = {
    "step": lambda group: -group.step,
    "best": lambda group: -max(group.rewards, default=-float("inf")),
    "worst": lambda group: min(group.rewards, default=-float("inf")),
    "spread": lambda group: min(group.rewards, default=0) - max(group.rewards, default=0),
    "length": lambda group: -max(len(each.ids) for each in group.completions),
}


def _path(run: RunFolder, step: int) -> Path:
    return run.rollouts / f"{step:08d}.jsonl.gz"


def stored_sizes(run: RunFolder) -> dict[int, int]:
    """Returns the bytes of each stored batch, by its step, in order."""
    matches = ((_FILE_NAME.fullmatch(name), size) for name, size in buckets.file_sizes(run.rollouts).items())
    return dict(sorted((int(match[1]), size) for match, size in matches if match))


def stored_steps(run: RunFolder) -> tuple[int, ...]:
    """Returns the steps of the stored batches, or none if the run cannot be read."""
    with suppress(OSError):
        return tuple(stored_sizes(run))
    return ()


def read_batch(run: RunFolder, step: int) -> list[StoredGroup]:
    """Returns the groups of one batch, or none if a live job has just deleted it."""
    path = _path(run, step)
    with buckets.failures_as_bad_input(path):
        try:
            lines = gzip.decompress(buckets.read_whole(path)).splitlines()
            return [StoredGroup.model_validate_json(line) for line in lines]
        except FileNotFoundError:
            return []
        except (gzip.BadGzipFile, EOFError, zlib.error, ValidationError) as error:
            raise InputError(f"{path} is damaged. Delete it.") from error


class RolloutWriter:
    """Writes a job's batches. Beyond its budget, it deletes batches so that the rest stay spread over the run."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget = budget_bytes
        self._sizes: dict[int, int] = {}
        self._listed: RunFolder | None = None
        self._has_warned = False

    def write(self, run: RunFolder, step: int, groups: Iterable[StoredGroup]) -> None:
        """Stores one batch. A failure costs only the record, and never the job."""
        if not self._budget:
            return
        lines = b"\n".join(to_json(group.model_dump(), fallback=str, bytes_mode="base64") for group in groups)
        data = gzip.compress(without_tokens(lines.decode()).encode() + b"\n", compresslevel=3)
        try:
            if self._listed != run:
                self._sizes = stored_sizes(run)
                self._listed = run
            for undone in [later for later in self._sizes if later >= step]:  # A resume samples these again.
                self._delete(run, undone)
            buckets.write_whole(_path(run, step), data)
            self._sizes[step] = len(data)
            while sum(self._sizes.values()) > self._budget:
                self._delete(run, _most_redundant([*self._sizes]))
        except OSError as error:
            if not self._has_warned:
                notice(f"Some rollouts are not stored in {run.rollouts}, and the job continues: {first_line(error)}")
            self._has_warned = True

    def _delete(self, run: RunFolder, step: int) -> None:
        buckets.remove(_path(run, step))
        del self._sizes[step]


def _most_redundant(steps: Sequence[int]) -> int:
    """Returns the step whose neighbours are closest together. The first and the last go only when no other is left."""
    gaps = {step: after - before for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)}
    return min(gaps, key=gaps.__getitem__, default=steps[0])
