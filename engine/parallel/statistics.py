"""Adds up statistics over microbatches, a pipeline's ticks or replicas. Of a peak, the largest stands instead."""

from typing import Any

import jax
import jax.numpy as jnp

PEAK = "peak/"  # The start of such a statistic's name.


def _is_peak(path: tuple[Any, ...]) -> bool:
    return bool(path) and str(getattr(path[-1], "key", "")).startswith(PEAK)


def added(total: Any, more: Any) -> Any:
    return jax.tree.map_with_path(lambda path, a, b: jnp.maximum(a, b) if _is_peak(path) else a + b, total, more)


def over_first_axis(tree: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: x.max(0) if _is_peak(path) else x.sum(0), tree)
