"""Measures how far maxdeck's numbers are from the reference's, and decides how far they may be."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-4
ROUNDING_FACTOR = 3


class Finding(NamedTuple):
    """Holds one comparison's error, and the largest error that is allowed."""

    what: str
    error: float
    limit: float = TOLERANCE

    @property
    def holds(self) -> bool:
        """Returns whether the error is within the limit."""
        return self.error <= self.limit  # False for NaN.

    def __str__(self) -> str:
        return f"{self.what}: off by {self.error:.1e}, where {self.limit:.1e} is allowed"


def relative_error(actual: Any, expected: Any, least_norm: float = 1e-30) -> float:
    """Returns the relative error: |actual - expected| / max(|expected|, least_norm), in the L2 norm."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    return float(np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), least_norm))


def with_small_joined(tensors: Mapping[str, Any], below: int) -> dict[str, Any]:
    """Concatenates the tensors with fewer than `below` elements into one.

    A gradient of a few numbers is a sum that may nearly cancel, so its own relative error means little.
    """
    small = [np.ravel(x) for _, x in sorted(tensors.items()) if np.size(x) < below]
    large = {name: x for name, x in tensors.items() if np.size(x) >= below}
    return large | ({"the smallest tensors": np.concatenate(small)} if small else {})


def token_errors(actual: Any, expected: np.ndarray) -> np.ndarray:
    """Returns each token's relative error, so that the first token's huge activations do not hide the rest."""
    actual = np.asarray(actual, np.float64).reshape(np.prod(np.shape(actual)[:2]), -1)
    if actual.size != expected.size:
        return np.full(len(actual), np.inf)
    expected = expected.reshape(actual.shape)
    return np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)


def rms_token_error(actual: Any, expected: np.ndarray) -> float:
    """Returns the root mean square of the tokens' relative errors."""
    return float(np.sqrt(np.square(token_errors(actual, expected)).mean()))


def finding_with_rounding(what: str, error: float, rounding: Callable[[], float]) -> Finding:
    """Returns a finding whose limit allows for the reference's own rounding error.

    `rounding` measures that error against float64. It is slow, so it is called only when it could change the result.
    """
    is_close_call = TOLERANCE < error < 100 * TOLERANCE
    return Finding(what, error, max(TOLERANCE, ROUNDING_FACTOR * rounding()) if is_close_call else TOLERANCE)
