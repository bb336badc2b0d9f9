"""From an outside format's names and layouts to ours, and back, through a family's table."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from maxdeck.engine.checkpoints.reader import FLOATS, Reader, Shape, Slices, TensorInfo, blocks, bounded
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.layers.link import Link
from maxdeck.engine.layers.table import Table


def common_dtype(dtypes: Iterable[str]) -> str:
    """One that holds all of them. JAX computes in nothing wider than float32."""
    found = set(dtypes)
    return found.pop() if len(found) == 1 and "float64" not in found else "float32"


def _require_rows(links: list[Link], names: Iterable[str]) -> None:
    if unlisted := set(names) - {name for link in links for name in link.ours}:
        raise InputError(f"The family's weight table has no row for {some(sorted(unlisted))}.")


class ImportedReader:
    """Canonical names over an outside format. Refuses unless every tensor on both sides is accounted for."""

    def __init__(
        self, stored: Reader, table: Table, links: list[Link], shapes: Mapping[str, Shape], origin: str
    ) -> None:
        _require_rows(links, shapes)
        self._stored, found = stored, stored.list()
        self._links: dict[str, list[Link]] = {name: [] for name in shapes}
        claimed, unexplained = {link.theirs for link in links}, set(found)
        missing, problems = [], []
        for link in links:
            spellings = (link.theirs, link.theirs.removeprefix(table.optional_prefix), *set(link.also) - claimed)
            copies = [name for name in dict.fromkeys(spellings) if name in found]
            unexplained.difference_update(copies)
            if not copies:
                missing.append(link.theirs)
            elif problem := self._mismatch(link, copies):
                problems.append(problem)
            for name in link.ours if copies else ():
                self._links[name].append(replace(link, theirs=copies[0]))
        problems = [f"{origin}: {some(problems, 3)}."] if problems else []
        if missing:
            problems.append(f"{origin} lacks tensors that the model needs: {some(missing)}.")
        if strays := sorted(name for name in unexplained if not table.ignores(name)):
            problems.append(f"{origin} has tensors that the model has no place for: {some(strays)}.")
        if problems:
            raise InputError(*problems, "Check that model_name, the shape keys and config.json describe these weights.")
        self._tensors = {
            name: TensorInfo(shape, common_dtype(found[link.theirs].dtype for link in self._links[name]))
            for name, shape in shapes.items()
        }

    def _mismatch(self, link: Link, copies: list[str]) -> str | None:
        for name in copies:
            shape, dtype = self._stored.list()[name]
            if shape != link.their_shape:
                return f"{name} has the shape {shape} where {link.their_shape} is expected"
            if dtype not in FLOATS:
                return f"{name} is stored as {dtype}, in a quantization that is not read (use an unquantized release)"
        for name in copies[1:]:
            pairs = ((self._stored.read(name, box), self._stored.read(copies[0], box)) for box in blocks(shape))
            if not all(np.array_equal(*pair) for pair in pairs):
                return f"{name} differs from {copies[0]} although they are tied (set logits_via_embedding=false)"
        return None

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        links, box = self._links[name], bounded(slices, self._tensors[name].shape)
        if links[0].index is None:
            return links[0].to_ours(name, box, self._stored.read)
        return np.stack([link.to_ours(name, box[1:], self._stored.read) for link in links[box[0]]])


class ExportedReader:
    """An outside format's names over canonical ones."""

    def __init__(self, ours: Reader, links: list[Link]) -> None:
        _require_rows(links, ours.list())
        self._ours, self._links = ours, {link.theirs: link for link in links}
        self._tensors = {
            link.theirs: TensorInfo(link.their_shape, common_dtype(ours.list()[name].dtype for name in link.ours))
            for link in links
        }

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        return self._links[name].to_theirs(bounded(slices, self._tensors[name].shape), self._ours.read)
