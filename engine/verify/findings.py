"""How far our numbers are from the reference's, and how far they may be."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-4
ROUNDING_FACTOR = 3


class Finding(NamedTuple):
    what: str
    error: float
    limit: float = TOLERANCE

    @property
    def holds(self) -> bool:
        return self.error <= self.limit  # Not so for NaN.

    def __str__(self) -> str:
        return f"{self.what}: off by {self.error:.1e}, where {self.limit:.1e} is allowed"


def distance(ours: Any, theirs: Any, least_norm: float = 1e-30) -> float:
    """As a share of the expected tensor's norm."""
    ours = np.asarray(ours, np.float64)
    theirs = np.asarray(theirs, np.float64)
    return float(np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), least_norm))


def with_small_joined(tensors: Mapping[str, Any], below: int) -> dict[str, Any]:
    """A gradient of a few numbers is a sum that may nearly cancel, so its own relative error is luck."""
    small = [np.ravel(x) for _, x in sorted(tensors.items()) if np.size(x) < below]
    large = {name: x for name, x in tensors.items() if np.size(x) >= below}
    return large | ({"the smallest tensors": np.concatenate(small)} if small else {})


def token_distances(ours: Any, theirs: np.ndarray) -> np.ndarray:
    """Each token's own, since a first token's huge activations would drown the rest."""
    ours = np.asarray(ours, np.float64).reshape(np.prod(np.shape(ours)[:2]), -1)
    if ours.size != theirs.size:
        return np.full(len(ours), np.inf)
    theirs = theirs.reshape(ours.shape)
    return np.linalg.norm(ours - theirs, axis=-1) / np.maximum(np.linalg.norm(theirs, axis=-1), 1e-30)


def token_distance(ours: Any, theirs: np.ndarray) -> float:
    return float(np.sqrt(np.square(token_distances(ours, theirs)).mean()))


def judged(what: str, error: float, rounding: Callable[[], float]) -> Finding:
    """`rounding` is the reference's own error against float64. It is slow, and asked only where it could matter."""
    is_close_call = TOLERANCE < error < 100 * TOLERANCE
    return Finding(what, error, max(TOLERANCE, ROUNDING_FACTOR * rounding()) if is_close_call else TOLERANCE)
