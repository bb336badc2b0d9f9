"""Applies a function that needs whole matrices, such as Muon's, to sharded weights.

The devices exchange shards with all-to-alls, so that each matrix is processed on exactly one of them.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from maxdeck.engine.parallel.mesh import as_spec
from maxdeck.engine.plan.sharding import Parts
from maxdeck.kernels.blocks import padded


def on_whole_matrices(
    function: Callable[[Array], Array], arrays: Sequence[Array], mesh: Mesh | AbstractMesh, parts: Parts, rank: int
) -> list[Array]:
    """Applies `function`, which maps [count, *matrix] to the same shape, to every matrix in `arrays`.

    A matrix is the last `rank` axes of an array. All must have one shape and be partitioned as `parts` says. Their
    number is padded with zero matrices until the devices divide it.
    """
    inner = parts[-rank:]
    taken = sum(parts, ("diloco",))  # DiLoCo's replicas each have their own matrices.
    replica_axes = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in taken)
    sharing = math.prod(mesh.shape[axis] for axis in sum(inner, replica_axes))

    def on_shard(*pieces: Array) -> list[Array]:
        flat = [piece.reshape(-1, *piece.shape[-rank:]) for piece in pieces]
        ends = np.cumsum([len(x) for x in flat])
        x = padded(jnp.concatenate(flat), {0: sharing})
        if replica_axes:
            x = x.reshape(lax.axis_size(replica_axes), -1, *x.shape[1:])[lax.axis_index(replica_axes)]
        cuts = [(dimension, axes) for dimension, axes in enumerate(inner, 1) if axes]
        for dimension, axes in cuts:
            x = lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = function(x)
        for dimension, axes in reversed(cuts):
            x = lax.all_to_all(x, axes, dimension, 0, tiled=True)
        results = jnp.split(lax.all_gather(x, replica_axes, tiled=True) if replica_axes else x, ends)
        return [result.reshape(piece.shape) for result, piece in zip(results, pieces, strict=False)]

    spec = as_spec(parts)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)
