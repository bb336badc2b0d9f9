"""A pipeline as one SPMD program: the stages are a mapped axis, and shifting along it passes microbatches on.

With several laps, a group of as many microbatches as stages goes round and round before the next enters. The last
stage's output is then always the first stage's next input, and nothing waits in a buffer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.parallel.statistics import over_first_axis
from maxdeck.engine.plan.layer_runs import Schedule
from maxdeck.kernels.blocks import padded

AXIS = "pipeline"


def into_microbatches(x: Array, count: int, layout: Layout) -> Array:
    """[batch, ...] -> [count, batch / count, ...]. Every nth row, so that none changes its device; then empty ones."""
    x = padded(x, {0: count * layout.ways("batch")})
    return _by_token(_by_token(x, layout).reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), layout, None)


def _by_token(x: Array, layout: Layout, *before: None) -> Array:
    """Rows of ids stay whole, as they are in a batch."""
    inner = x.ndim - len(before) - 2
    return layout.constrain(x, *before, "batch", "residual" if inner else None, *[None] * inner)


def run_pipeline(
    stage: Callable[[Any, Array, Array, Any], tuple[Any, Any]],
    laps: list[Any],
    carry: Any,
    schedule: Schedule,
    layout: Layout,
) -> tuple[Any, list[Any]]:
    """`stage(layers, lap, microbatch, carry) -> (carry, sums)`, where `layers` has [laps, layers, ...] of each array.

    Each of `laps` is a tree of [stages x layers, ...], and so are the sums that are returned for it. `carry` is a tree
    of [batch, length, ...], and `layout` is a stage's.
    """
    stages = schedule.stages
    count = schedule.microbatches
    work = np.arange(schedule.ticks)[:, None] - np.arange(stages)  # [ticks, stages]
    is_busy = (work >= 0) & (work < count * len(laps))
    lap = work // stages % len(laps)
    microbatch = np.clip(work // (stages * len(laps)) * stages + work % stages, 0, count - 1)
    layers = jax.tree.map(lambda *x: jnp.stack([y.reshape(stages, -1, *y.shape[1:]) for y in x], 1), *laps)
    inputs = jax.tree.map(lambda x: into_microbatches(x, count, layout), carry)

    def at(index: int, x: Array) -> Array:
        return jnp.expand_dims(np.arange(stages) == index, range(1, x.ndim))

    def on_stage(layers: Any, lap: Array, microbatch: Array, carry: Any) -> tuple[Any, Any]:
        carry, sums = stage(layers, lap, microbatch, jax.tree.map(lambda x: _by_token(x, layout), carry))
        return jax.tree.map(lambda x: _by_token(x, layout), carry), sums

    def tick(held: Any, now: Any) -> tuple[Any, Any]:
        def shifted(x: Array, fresh: Array) -> Array:
            return jnp.where(at(0, x) & (now[0][0] == 0), fresh[now[1][0]], jnp.roll(x, 1, 0))

        held, sums = jax.vmap(on_stage, spmd_axis_name=AXIS)(
            layers, now[0], now[1], jax.tree.map(shifted, held, inputs)
        )
        return held, (held, sums)

    def finished(x: Array, like: Array) -> Array:
        x = x[np.flatnonzero(is_busy[:, -1] & (lap[:, -1] == len(laps) - 1))]
        x = _by_token(jnp.where(at(stages - 1, x[0]), x, 0).sum(1, x.dtype), layout, None)
        return _by_token(x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), layout)[: len(like)]

    def of_lap(number: int, x: Array) -> Array:
        counts = np.expand_dims(is_busy & (lap == number), [*range(2, x.ndim)])
        return jnp.where(counts, x, 0).reshape(len(x), -1, *x.shape[3:])

    empty = jax.tree.map(lambda x: jnp.zeros((stages, *x.shape[1:]), x.dtype), inputs)
    outputs, sums = lax.scan(tick, empty, (lap, microbatch))[1]
    by_lap = [over_first_axis(jax.tree.map(partial(of_lap, n), sums)) for n in range(len(laps))]
    return jax.tree.map(finished, outputs, carry), by_lap
