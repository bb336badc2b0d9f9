"""Keeps a stored model's LoRA adapter unmerged on the devices, where merging would round its update away."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flax import nnx

from maxdeck.engine.checkpoints.opening import open_resized
from maxdeck.engine.formats.models import StoredModel, is_adapter
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.lora import projections
from maxdeck.engine.layers.state import array_specs, variables
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import suppressed
from maxdeck.engine.plan.trainable import is_trained


def keep_adapter_unmerged(
    model: Any, stored: StoredModel | None, model_spec: ModelSpec, weight_quantization: str, trained: Sequence[str] = ()
) -> None:
    """Gives the model's projections arrays for the adapter of `stored`. `load_weights` then fills them.

    The kernels that match `trained` are in float32, and so are merged.
    """
    if stored is None or not is_adapter(stored) or (_is_exact(model.build) and not weight_quantization):
        return
    specs = {name: spec for name, spec in array_specs(model).items() if spec.role != "adapter"}
    with suppressed():  # Loading opens it again.
        adapted = open_resized(stored, model_spec, specs, grows=True).adapted
    assert adapted is not None
    add_base_adapters(
        model, lambda kernel: 0 if trained and is_trained(trained, kernel) else adapted.rank(kernel), adapted.has_gains
    )
    changed = (name for name, spec in specs.items() if any(map(adapted.changes, spec.canonical_names)))
    store_in_float32(model, changed)


def store_in_float32(model: nnx.Module, names: Iterable[str]) -> None:
    """Makes the small weights among `names`, such as routers and norms, float32.

    Large weights are left alone, since they are cast to the model's dtype at each use.
    """
    by_name = variables(model)
    for variable in (by_name[name] for name in names):
        if variable.role not in ("matrix", "embedding", "buffer"):
            variable.set_value(variable.get_value().update(dtype="float32"))


def add_base_adapters(model: nnx.Module, rank_of: Callable[[str], int], has_gains: Callable[[str], bool]) -> None:
    """Adds factors to each projection for which `rank_of`, given a kernel's canonical name, is not 0.

    Layers that share an array get the largest of their ranks.
    """
    specs = array_specs(model)
    for name, module in projections(model).items():
        kernels = specs[f"{name}.kernel"].canonical_names
        if rank := max(map(rank_of, kernels)):
            module.add_base_adapter(rank)
        if isinstance(module, Linear) and module.base_lora is not None and any(map(has_gains, kernels)):
            module.add_gains(module.base_lora)


def _is_exact(build: Build) -> bool:
    """Returns whether matmuls are exact in float32. By default, accelerators round float32 operands too."""
    is_float32 = build.dtype == build.weight_dtype == "float32" and not build.quantization
    return is_float32 and build.layout.platform == "cpu"
