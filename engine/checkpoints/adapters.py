"""One of our own LoRA checkpoints, merged into its base's tensors as they are read."""

import zlib
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from maxdeck.engine.checkpoints.longer import rows_within
from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo, bounded
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.adapter import A, B
from maxdeck.engine.layers.head import CHANGES
from maxdeck.engine.layers.predictor import PREDICTORS
from maxdeck.engine.plan.manifest import TOWERS

_SAMPLED_TENSORS = 8


def fingerprint(weights: Reader) -> int:
    """Of a row each of a few matrices, in bfloat16, so that a copy in another format or type has the same one."""
    names = sorted(
        name for name in weights.list() if name.endswith(".kernel") and not name.startswith((PREDICTORS, TOWERS))
    )
    rows = (weights.read(name, (slice(0, 1),)) for name in names[:: -(-len(names) // _SAMPLED_TENSORS)])
    return zlib.crc32(b"".join(row.astype(ml_dtypes.bfloat16).tobytes() for row in rows))


def require_same_base(weights: Reader, base: str, adapter: str, expected: int) -> None:
    if fingerprint(weights) != expected:
        raise InputError(
            f"{base} does not have the weights that the adapter {adapter} was trained on. "
            "Say where those are with adapter_base_path=."
        )


class AdaptedReader:
    """`own` has the factors, and any tensors that replace the base's. Without a base, that is all of them."""

    def __init__(self, base: Reader | None, own: Reader, scale: float, token_ids: Sequence[int] = ()) -> None:
        self.own, self.scale, self.token_ids = own, scale, token_ids
        sources = {name: each for each in (base, own) if each for name in each.list()}
        self._sources = {name: each for name, each in sources.items() if not name.endswith((A, B, CHANGES))}
        self._tensors = {name: source.list()[name] for name, source in self._sources.items()}

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        box, module = bounded(slices, self._tensors[name].shape), name.removesuffix(".kernel")
        block = self._sources[name].read(name, box)
        if name + CHANGES in self.own.list():
            (which, rows), block = rows_within(self.token_ids, box[0]), block.astype(np.float32)
            block[rows] += self.own.read(name + CHANGES, (slice(None), box[1]))[which]
        if module + A not in self.own.list():
            return block
        before = len(self.own.list()[module + A].shape) - 1  # The axes of the experts, and of the inputs.
        stacked = before + len(self.own.list()[module + B].shape) - 1 - len(box)
        a = self.own.read(module + A, box[:before])
        b = self.own.read(module + B, (*box[:stacked], slice(None), *box[before:]))
        rank, first = a.shape[-1], a.shape[:stacked]
        change = a.reshape(*first, -1, rank) @ (self.scale * b).reshape(*first, rank, -1)
        return block.astype(np.float32) + change.reshape(block.shape)
