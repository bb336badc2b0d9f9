"""Reads a base model with a LoRA adapter, either merged into the weights or kept beside them."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from maxdeck.engine.checkpoints.reader import CombinedReader, Reader, Shape, Slices, TensorInfo, blocks, bounded
from maxdeck.engine.checkpoints.resized_embeddings import rows_within
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import weights_digest
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.layers.head import CHANGES
from maxdeck.engine.layers.lora import BASE_A, BASE_B, BASE_GAINS, MAGNITUDE_CHANGES, A, B
from maxdeck.engine.layers.mtp import MTP_PREFIX
from maxdeck.engine.parallel import hosts
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.storage.digests import are_known_to_differ, digest_of

_SAMPLED_TENSORS = 8
MAGNITUDES = ".lora.magnitudes"  # PEFT stores these, in place of their changes. NaN marks an output that has none.


def fingerprint(weights: Reader) -> int:
    """Returns a CRC of one row each of a few matrices. It is in bfloat16, so that converted copies agree."""
    names = sorted(
        name for name in weights.list() if name.endswith(".kernel") and not name.startswith((MTP_PREFIX, TOWERS))
    )
    rows = (weights.read(name, (slice(0, 1),)) for name in names[:: -(-len(names) // _SAMPLED_TENSORS)])
    return zlib.crc32(b"".join(row.astype(ml_dtypes.bfloat16).tobytes() for row in rows))


def shared_fingerprint(weights: Reader, model: StoredModel) -> int:
    """Returns `fingerprint`, which one host computes for all. A kernel's row is a file's column, and costs it all."""
    if hosts.count() == 1:
        return fingerprint(weights)
    key = digest_of([weights_digest(model), sorted(weights.list().items())])
    return hosts.computed_once(f"fingerprint/{key}", lambda: fingerprint(weights))


def require_same_base(weights: Reader, base: StoredModel, adapter: str, recorded: Mapping[str, Any]) -> None:
    """Raises unless the base has the weights that an adapter was trained on.

    The digest covers every weight, but only compares copies in one format. The fingerprint compares any two.
    """
    is_other = recorded.get("digest") and are_known_to_differ(weights_digest(base), recorded["digest"])
    if is_other or shared_fingerprint(weights, base) != recorded["fingerprint"]:
        raise InputError(
            f"{base.name} does not have the weights that the adapter {adapter} was trained on. "
            "Say where those are with adapter_base_path=."
        )


def factor_names(weight: str) -> tuple[str, str]:
    """Returns the names of the LoRA factors A and B of a kernel."""
    module = weight.removesuffix(".kernel")
    return module + A, module + B


def output_norms(read: Callable[[Slices], np.ndarray], shape: Shape, input_axes: int) -> np.ndarray:
    """Returns the norm of each output's weights in a kernel, which it reads block by block."""
    squares = np.zeros(shape[input_axes:], np.float64)
    for region in (bounded(block, shape) for block in blocks(shape)):
        squares[region[input_axes:]] += np.square(read(region), dtype=np.float64).sum(tuple(range(input_axes)))
    return np.sqrt(squares).astype(np.float32)


class AdaptedReader:
    """Reads the merged weights, in float32 where they are computed.

    `own` has the factors, the changes to the rows of `token_ids`, and any tensors that replace the base's. Without a
    base, that is all of them. If the base has an adapter itself, `inner` is its reader.

    A merged weight is `(read_unmerged + a @ b) * gains`, where only DoRA has gains.
    """

    def __init__(
        self,
        base: Reader | None,
        own: Reader,
        scale: float,
        token_ids: Mapping[str, Sequence[int]],
        inner: "AdaptedReader | None" = None,
    ) -> None:
        self.base = base or own
        self.scale = scale
        self.own = own
        self._token_ids = token_ids
        self._inner = inner
        self._unadapted = CombinedReader(self.base, own)
        self._tensors = {n: x for n, x in self._unadapted.list().items() if not n.endswith((A, B, CHANGES, MAGNITUDES))}
        self._own_gains = cache(self._computed_gains)

    def _inner_for(self, name: str) -> "AdaptedReader | None":
        """Returns the inner adapter, unless this one replaces the weight that it changed."""
        return None if name in self.own.list() else self._inner

    def without_inner(self) -> "AdaptedReader":
        """Returns the same weights, but counts any inner adapter as a part of the base."""
        return AdaptedReader(self.base, self.own, self.scale, self._token_ids)

    def replaces(self, name: str) -> bool:
        """Returns whether this adapter or an inner one holds the whole tensor."""
        return name in self.own.list() or bool(self._inner and self._inner.replaces(name))

    def changes(self, name: str) -> bool:
        """Returns whether this adapter or an inner one replaces the tensor or has factors for it."""
        return self.replaces(name) or self.rank(name) > 0 or self.has_gains(name)

    def token_ids(self, table: str) -> list[int]:
        """Returns the ids of the rows that this adapter or an inner one changes."""
        own = self._token_ids[table] if table + CHANGES in self.own.list() else ()
        inner = self._inner_for(table)
        return sorted({*own, *(inner.token_ids(table) if inner else ())})

    def rank(self, name: str) -> int:
        """Returns the rank of the whole update to a weight, inner adapters included. It is 0 if there is none."""
        a = self.own.list().get(factor_names(name)[0])
        inner = self._inner_for(name)
        return (a.shape[-1] if a else 0) + (inner.rank(name) if inner else 0)

    def has_gains(self, name: str) -> bool:
        """Returns whether this adapter or an inner one has DoRA's magnitudes for a weight."""
        inner = self._inner_for(name)
        return self._magnitudes_name(name) is not None or bool(inner and inner.has_gains(name))

    def gains(self, name: str) -> np.ndarray:
        """Returns the factor on each of a weight's outputs, inner adapters included. It reads all of the weight."""
        inner = self._inner_for(name)
        return self._own_gains(name) * (inner.gains(name) if inner else np.float32(1))

    def _magnitudes_name(self, name: str) -> str | None:
        names = (name.removesuffix(".kernel") + suffix for suffix in (MAGNITUDES, MAGNITUDE_CHANGES))
        return next((each for each in names if each in self.own.list()), None)

    def _computed_gains(self, name: str) -> np.ndarray:
        if (stored := self._magnitudes_name(name)) is None:
            return np.ones((), np.float32)
        magnitudes = self.own.read(stored)
        shape = self._tensors[name].shape
        input_axes = len(shape) - magnitudes.ndim
        if stored.endswith(MAGNITUDE_CHANGES):
            magnitudes = magnitudes + output_norms(partial(self._unadapted.read, name), shape, input_axes)
        norms = output_norms(partial(self._read_without_gains, name), shape, input_axes)
        return np.divide(magnitudes, norms, out=np.ones_like(norms), where=(norms > 0) & ~np.isnan(magnitudes))

    def factors(self, name: str, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Returns `a` and `b` such that `scale * a @ b` is the whole update to a weight whose rank is not 0."""
        inner = self._inner_for(name)
        found = [inner.factors(name, scale)] if inner and inner.rank(name) else []
        if factor_names(name)[0] in self.own.list():
            a, b = map(self.own.read, factor_names(name))
            b = b / inner.gains(name) if inner and inner.has_gains(name) else b
            found.append((a, b * np.float32(self.scale / scale)))
        lefts, rights = zip(*found, strict=True)
        expert_axes = lefts[0].ndim + rights[0].ndim - 2 - len(self._tensors[name].shape)
        return np.concatenate(lefts, -1), np.concatenate(rights, expert_axes)

    def read_unmerged(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a projection's kernel without the update that `factors` gives."""
        inner = self._inner_for(name)
        return inner.read_unmerged(name, slices) if inner else self._unadapted.read(name, slices)

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a weight, with the changed rows and the low-rank update added, and times any gains."""
        block = self._read_without_gains(name, slices)
        if self._magnitudes_name(name) is None:
            return block
        gains = self._own_gains(name)
        return block * gains[bounded(slices, self._tensors[name].shape)[-gains.ndim :]]

    def _read_without_gains(self, name: str, slices: Slices) -> np.ndarray:
        region = bounded(slices, self._tensors[name].shape)
        name_a, name_b = factor_names(name)
        block = self._unadapted.read(name, region)
        own = self.own
        if name + CHANGES in own.list():
            which, rows = rows_within(self._token_ids[name], region[0])
            block = block.astype(np.float32)
            block[rows] += own.read(name + CHANGES, (slice(None), region[1]))[which]
        if name_a not in own.list():
            return block
        before = len(own.list()[name_a].shape) - 1  # The axes of the experts, and of the inputs.
        stacked = before + len(own.list()[name_b].shape) - 1 - len(region)
        a = own.read(name_a, region[:before])
        b = own.read(name_b, (*region[:stacked], slice(None), *region[before:]))
        rank = a.shape[-1]
        first = a.shape[:stacked]
        change = a.reshape(*first, -1, rank) @ (self.scale * b).reshape(*first, rank, -1)
        return block.astype(np.float32) + change.reshape(block.shape)

    def list(self) -> dict[str, TensorInfo]:
        """Returns the merged model's tensors, without the adapter's factors."""
        return self._tensors


class UnmergedReader:
    """Reads weights for a model whose projections have a `base_lora`. `shapes` are those of its factors.

    The factors are padded with zeros to the model's rank. An update of a larger rank is merged.
    """

    def __init__(self, merged: Reader, adapted: AdaptedReader | None, shapes: Mapping[str, Shape]) -> None:
        self._merged = merged
        self._adapted = adapted
        self._tensors = {**merged.list(), **{name: TensorInfo(shape, "float32") for name, shape in shapes.items()}}

    def list(self) -> dict[str, TensorInfo]:
        """Returns the model's tensors, and the factors of the base's adapter."""
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Reads a slice of a padded factor, or of a weight without the update that its factors hold."""
        is_factor = name.endswith((BASE_A, BASE_B, BASE_GAINS))
        module = name.rsplit(".", 2)[0] if is_factor else name.removesuffix(".kernel")
        factor_a = self._tensors.get(module + BASE_A)
        kernel = f"{module}.kernel"
        adapted = (
            self._adapted
            if factor_a and self._adapted and 0 < self._adapted.rank(kernel) <= factor_a.shape[-1]
            else None
        )
        if not is_factor:
            return adapted.read_unmerged(name, slices) if adapted else self._merged.read(name, slices)
        if name.endswith(BASE_GAINS):
            return np.full(self._tensors[name].shape, adapted.gains(kernel) if adapted else 1, np.float32)[slices]
        padded = np.zeros(self._tensors[name].shape, np.float32)
        if adapted:
            factor = adapted.factors(kernel)[name.endswith(BASE_B)]
            padded[tuple(map(slice, factor.shape))] = factor
        return padded[slices]
