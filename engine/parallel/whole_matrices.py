"""Work that needs whole matrices, on sharded weights. The devices trade pieces, so that each matrix is done once."""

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
    """`function` keeps the shape of [count, *matrix]. A matrix is the last `rank` axes of an array.

    The arrays hold matrices of one shape, and `parts` divides each of them. The count is filled up with zeros.
    """
    # Replicas of DiLoCo have matrices of their own.
    inner = parts[-rank:]
    taken = sum(parts, ("diloco",))
    copies = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in taken)
    sharing = math.prod(mesh.shape[axis] for axis in sum(inner, copies))

    def on_shard(*pieces: Array) -> list[Array]:
        flat = [piece.reshape(-1, *piece.shape[-rank:]) for piece in pieces]
        ends = np.cumsum([len(x) for x in flat])
        x = padded(jnp.concatenate(flat), {0: sharing})
        if copies:
            x = x.reshape(lax.axis_size(copies), -1, *x.shape[1:])[lax.axis_index(copies)]
        cuts = [(dimension, axes) for dimension, axes in enumerate(inner, 1) if axes]
        for dimension, axes in cuts:
            x = lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = function(x)
        for dimension, axes in reversed(cuts):
            x = lax.all_to_all(x, axes, dimension, 0, tiled=True)
        results = jnp.split(lax.all_gather(x, copies, tiled=True) if copies else x, ends)
        return [result.reshape(piece.shape) for result, piece in zip(results, pieces, strict=False)]

    spec = as_spec(parts)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)
