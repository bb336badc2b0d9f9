"""Converts between an external format's names and layouts and maxdeck's, through a family's weight table."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.reader import FLOATS, Reader, Shape, Slices, TensorInfo, blocks, bounded
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.weight_maps.link import ConcatenatedLink, Link, overlap
from maxdeck.engine.weight_maps.table import Table

Links = Sequence[Link | ConcatenatedLink]
_INDICES = ("int32", "int64")  # maxdeck and JAX use the first, and PyTorch the second.


class FileOrder(NamedTuple):
    """Describes how a canonical tensor lies in its file, so that it can be cut into contiguous parts."""

    stored_as: str  # The external tensor, or the first of them.
    axes: tuple[int, ...]  # The canonical axes, from the file's outermost to its innermost.
    row_axes: int  # How many of those lie outside the file's rows.


def common_dtype(dtypes: Iterable[str]) -> str:
    """Returns a dtype that holds all of these, but none wider than float32, in which JAX computes."""
    found = {"int32" if dtype in _INDICES else dtype for dtype in dtypes}
    return found.pop() if len(found) == 1 and "float64" not in found else "float32"


def _require_rows(links: Links, names: Iterable[str]) -> None:
    if unlisted := set(names) - {name for link in links for name in link.ours}:
        raise InputError(f"The family's weight table has no row for {short_list(sorted(unlisted))}.")


class ImportedReader:
    """Reads an external format by canonical name. It raises unless every tensor on both sides is matched.

    With `is_remote`, two copies of a tied tensor are compared by a few rows, since every host would download both.
    """

    def __init__(
        self,
        stored: Reader,
        table: Table,
        links: Links,
        shapes: Mapping[str, Shape],
        origin: str,
        whole_numbers: Container[str] = (),
        *,
        is_remote: bool = False,
    ) -> None:
        _require_rows(links, shapes)
        self._stored = stored
        self._is_remote = is_remote
        found = stored.list()
        self._links: dict[str, list[Link | ConcatenatedLink]] = {name: [] for name in shapes}
        self._found_as: dict[str, str] = {}
        claimed = {link.theirs for link in links}
        unexplained = set(found)
        missing = []
        problems = []
        for link in links:
            spellings = (link.theirs, link.theirs.removeprefix(table.optional_prefix), *set(link.also) - claimed)
            copies = [name for name in dict.fromkeys(spellings) if name in found]
            unexplained.difference_update(copies)
            if not copies:
                missing.append(link.theirs)
            elif problem := self._mismatch(link, copies, link.ours[0] in whole_numbers):
                problems.append(problem)
            for name in link.ours if copies else ():
                self._links[name].append(link)
                self._found_as[link.theirs] = copies[0]
        for name, values in table.constants.items():
            for spelling in unexplained & {name, name.removeprefix(table.optional_prefix)}:
                unexplained.remove(spelling)
                if stored.read(spelling).tolist() != list(values):
                    problems.append(f"{spelling} does not have the values that the config gives")
        problems = [f"{origin}: {short_list(problems, 3)}."] if problems else []
        if missing:
            problems.append(f"{origin} lacks tensors that the model needs: {short_list(missing)}.")
        if unexpected := sorted(name for name in unexplained if not table.ignores(name)):
            problems.append(f"{origin} has tensors that the model has no place for: {short_list(unexpected)}.")
        if problems:
            raise InputError(*problems, "Check that model_name, the shape keys and config.json describe these weights.")
        self._tensors = {
            name: TensorInfo(
                shape, common_dtype(found[self._found_as[link.theirs]].dtype for link in self._links[name])
            )
            for name, shape in shapes.items()
        }

    def _mismatch(self, link: Link | ConcatenatedLink, copies: list[str], is_whole: bool) -> str | None:
        for name in copies:
            shape, dtype = self._stored.list()[name]
            if shape != link.their_shape:
                return f"{name} has the shape {shape} where {link.their_shape} is expected"
            if is_whole and dtype not in _INDICES:
                return f"{name} is stored as {dtype}, and should be whole numbers"
            if not is_whole and dtype not in FLOATS:
                return f"{name} is stored as {dtype}, in a quantization that is not read (use an unquantized release)"
        for name in copies[1:]:
            rows = [(slice(n, n + 1),) for n in (0, shape[0] // 2, shape[0] - 1)] if self._is_remote and shape else None
            pairs = ((self._stored.read(name, x), self._stored.read(copies[0], x)) for x in rows or blocks(shape))
            if not all(np.array_equal(*pair) for pair in pairs):
                return f"{name} differs from {copies[0]} although they are tied (set logits_via_embedding=false)"
        return None

    def list(self) -> dict[str, TensorInfo]:
        """Returns the model's tensors by canonical name."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a canonical tensor from the external tensors that hold it."""
        links = self._links[name]
        region = bounded(slices, self._tensors[name].shape)
        if isinstance(links[0], ConcatenatedLink) or (links[0].index is None and links[0].start is None):
            return links[0].to_ours(name, region, self._read_external)
        if links[0].index is not None:
            return np.stack([link.to_ours(name, region[1:], self._read_external) for link in links[region[0]]])
        pieces = ((link, link.start or 0) for link in links if isinstance(link, Link))
        wanted = (
            (x, overlap(slice(region[0].start - at, region[0].stop - at), slice(0, x.our_shape[0]))) for x, at in pieces
        )
        return np.concatenate(
            [link.to_ours(name, (rows, *region[1:]), self._read_external) for link, rows in wanted if rows]
        )

    def file_orders(self, *, is_mxfp4: bool) -> dict[str, FileOrder]:
        """Returns how each tensor lies in its file. MXFP4 stores the experts' matrices transposed."""
        orders = {}
        for name, (found, *_) in self._links.items():
            link = found.parts[found.ours.index(name)] if isinstance(found, ConcatenatedLink) else found
            axes, row_axes = link.file_order(is_mxfp4 and len(link.their_shape) == 3)
            if link.index is not None:
                axes, row_axes = [0, *(axis + 1 for axis in axes)], row_axes + 1
            orders[name] = FileOrder(link.theirs, tuple(axes), row_axes)
        return orders

    def _read_external(self, name: str, region: Slices) -> np.ndarray:
        return self._stored.read(self._found_as[name], region)


class ExportedReader:
    """Reads canonical tensors under an external format's names and layouts."""

    def __init__(self, ours: Reader, links: Links, constants: Mapping[str, tuple[int, ...]] | None = None) -> None:
        _require_rows(links, ours.list())
        self._constants = {name: np.array(values, np.int64) for name, values in (constants or {}).items()}
        self._canonical = ours
        self._links = {link.theirs: link for link in links}
        self._tensors = {
            link.theirs: TensorInfo(link.their_shape, common_dtype(ours.list()[name].dtype for name in link.ours))
            for link in links
        }
        self._tensors |= {
            name: info._replace(dtype="int64") for name, info in self._tensors.items() if info.dtype == "int32"
        }
        self._tensors |= {name: TensorInfo(values.shape, "int64") for name, values in self._constants.items()}

    def list(self) -> dict[str, TensorInfo]:
        """Returns the tensors of the external format, in which integers are int64."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of an external tensor from the canonical tensors that it holds."""
        if name in self._constants:
            return self._constants[name][slices]
        return self._links[name].to_theirs(bounded(slices, self._tensors[name].shape), self._canonical.read)
