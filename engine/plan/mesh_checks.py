"""Checks a job's mesh for sizes that cannot work, and for settings that are probably unintended."""

import math
from collections.abc import Iterator

from maxdeck.engine.config.axes import axis_key, divisors, one_of
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.sharding import LARGE, MeshAxes, Sharding
from maxdeck.engine.text import count


def require_even(sharding: Sharding, axes: MeshAxes, size: int, things: str) -> None:
    """Raises an InputError unless the mesh axes evenly divide `size`. `things` names what it counts."""
    if size % sharding.size(axes):
        raise InputError(
            f"{' x '.join(map(axis_key, axes))} must divide the {size} {things}: {one_of(divisors(size))}."
        )


def uses_diloco(config: Config, sharding: Sharding) -> bool:
    """Returns `enable_diloco`, or if that is unset, whether the mesh has a diloco axis."""
    return sharding.sizes["diloco"] > 1 if config.diloco.enable_diloco is None else config.diloco.enable_diloco


def unused_keys(config: Config, sharding: Sharding) -> list[str]:
    """Returns the parallelism, remat and DiLoCo keys that are set but have no effect with this mesh."""
    sizes = sharding.sizes
    parallel = config.parallel
    diloco = config.diloco
    given = parallel.model_dump(exclude_defaults=True)
    if parallel.context_parallel_strategy != "ring":  # The other strategies may have been chosen automatically.
        given.pop("context_parallel_strategy", None)
    has_effect = {name: sizes["pipeline"] > 1 for name in given if "pipeline" in name}
    has_effect |= {name: sharding.ways("length") > sizes["sequence"] for name in given if "context" in name}
    has_effect |= {"shard_optimizer_over_data": sizes["data"] > 1} if parallel.shard_optimizer_over_data else {}
    has_effect |= dict.fromkeys(
        config.custom_remat.model_dump(exclude_defaults=True), config.compute.remat_policy == "custom"
    )
    for name in diloco.model_dump(exclude_defaults=True, exclude={"enable_diloco"}):
        has_effect[name] = uses_diloco(config, sharding) and (
            name.startswith("diloco_") or diloco.enable_streaming_diloco
        )
    return [name for name, does in has_effect.items() if not does]


def replicated_weights_warning(manifest: Manifest, sharding: Sharding, tolerance: float) -> str | None:
    """Returns a warning if more than `tolerance` of the parameters are in large weights that cannot be sharded."""
    found = {}
    for tensor in (tensor for tensor in manifest.tensors if math.prod(tensor.shape) >= LARGE):
        wanted = {axis for name in (*tensor.axes, "embed") for axis in sharding.at_rest.get(name, ())}
        if missed := wanted.difference(*sharding.stored(tensor.shape, tensor.axes)):
            found[tensor] = missed
    if sum(tensor.elements for tensor in found) <= tolerance * manifest.parameters:
        return None
    largest = max(found, key=lambda tensor: tensor.elements)
    fitting = sorted({n for size in largest.shape for n in divisors(size) if n <= sharding.size(found[largest])})
    return (
        f"{count(sum(tensor.elements for tensor in found))} parameters stay replicated, in "
        f"{short_list(dict.fromkeys(tensor.name for tensor in found), 3)}: "
        f"{' and '.join(sorted(found[largest]))} cannot "
        f"divide {largest.shape}. A size that would is {one_of(fitting[-4:])}."
    )


def mesh_warnings(config: Config, manifest: Manifest, sharding: Sharding) -> Iterator[str]:
    """Yields warnings about unused keys, replicated weights and an expert axis without experts."""
    if idle := unused_keys(config, sharding):
        yield f"These keys have no effect, as the mesh and the rest are set: {short_list(idle)}."
    if whole := replicated_weights_warning(manifest, sharding, config.parallel.sharding_tolerance):
        yield whole
    if sharding.sizes["expert"] > 1 and not any("expert" in tensor.axes for tensor in manifest.tensors):
        yield "This model has no experts, so the expert axis acts as FSDP."
