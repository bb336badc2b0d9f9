"""What every stored format offers. Listing and reading need no JAX."""

from typing import NamedTuple, Protocol

import numpy as np

Slices = tuple[slice, ...]


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Reader(Protocol):
    def list(self) -> dict[str, TensorInfo]: ...

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        """Costs only the bytes asked for, so that a host reads just its own shards."""
