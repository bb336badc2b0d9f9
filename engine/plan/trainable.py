"""Works out which weights a job trains, and how much optimizer state they need."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from maxdeck.engine.config.schema import Config, OptimizerConfig
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.plan.manifest import TOWERS, Manifest, Tensor

BYTES = {"float32": 4, "bfloat16": 2}
QUANTIZED_BYTES = {"int8": 1, "int4": 0.5 + 2 / 64, "nf4": 0.5 + 2 / 64}  # With a scale for each group.


def stored_dtype(config: Config, dtype: str) -> str:
    """Returns the weights' dtype. By default, weights that are never updated are stored in the compute dtype."""
    are_frozen = config.lora.enable_lora and not config.optimizer.trainable_parameters_mask
    return config.compute.weight_dtype or (dtype if are_frozen else "float32")


def computed_bytes(config: Config) -> int:
    """Returns the bytes per element of the compute dtype. If that is unresolved, bfloat16 is assumed."""
    return BYTES[config.compute.dtype or "bfloat16"]


def stored_bytes(config: Config) -> int:
    """Returns the bytes per element of the stored weights."""
    return BYTES[stored_dtype(config, config.compute.dtype or "bfloat16")]


def adapter_parameters(manifest: Manifest, rank: int) -> int:
    """Estimates a LoRA adapter's parameters if every projection is adapted.

    Each projection is taken to lead to or from its `embed` axis, or else its first.
    """
    total = 0
    for tensor in (tensor for tensor in manifest.tensors if tensor.role == "matrix"):
        sizes = {axis: size for axis, size in zip(tensor.axes, tensor.shape, strict=True) if axis != "expert"}
        side = sizes.get("embed", next(iter(sizes.values())))
        whole = math.prod(sizes.values())
        total += tensor.elements // whole * rank * (side + whole // side)
    return total


def is_trained(mask: Sequence[str], name: str) -> bool:
    """Returns whether a canonical name, such as `layers.7.mlp.up.kernel`, matches a mask. An empty one matches all."""
    return not mask or any(re.search(pattern, name) for pattern in mask)


def frozen_towers(config: Config) -> tuple[str, ...]:
    """Returns regular expressions for the frozen tower weights. Without media, no tower has a gradient."""
    frozen = (name for name in ("vision", "audio") if getattr(config.optimizer, f"freeze_{name}_encoder_params"))
    return (
        tuple(rf"^{TOWERS}{name}\.(?!projector)" for name in frozen) if config.kind.trains_on_media else (f"^{TOWERS}",)
    )


def is_frozen(patterns: Sequence[str], name: str) -> bool:
    """Returns whether a canonical name matches one of the patterns."""
    return bool(patterns) and is_trained(patterns, name)


def _names(tensor: Tensor) -> list[str]:
    return [tensor.name.replace("{n}", str(n)) for n in range(*tensor.layers)] if tensor.layers else [tensor.name]


def _weights(manifest: Manifest) -> list[Tensor]:
    return [tensor for tensor in manifest.tensors if tensor.role != "buffer"]


def trained_by_role(manifest: Manifest, mask: Sequence[str], frozen: Sequence[str] = ()) -> Counter[str]:
    """Counts the trained parameters by role. Raises if a pattern of the mask matches no weight."""
    found = Counter[str]()
    for pattern in mask:
        if not any(is_trained([pattern], name) for tensor in _weights(manifest) for name in _names(tensor)):
            examples = short_list(_names(tensor)[0] for tensor in _weights(manifest))
            raise InputError(
                f"In trainable_parameters_mask, {pattern} matches no weight. They have names such as {examples}."
            )
    for tensor in (tensor for tensor in _weights(manifest) if not is_frozen(frozen, tensor.name)):
        chosen = [is_trained(mask, name) for name in _names(tensor)] if mask else [True]
        found[tensor.role] += tensor.elements * sum(chosen) // len(chosen)
    return found


def trained_in_layers(manifest: Manifest, mask: Sequence[str]) -> tuple[tuple[int, frozenset[str]], ...]:
    """Returns the names of the trained weights within each layer that has any.

    Layers can be stacked in one array only if these are the same.
    """
    found = defaultdict[int, set[str]](set)
    for name in (name for tensor in _weights(manifest) if mask for name in _names(tensor) if is_trained(mask, name)):
        if within := re.fullmatch(r"layers\.(\d+)\.(.*)", name):
            found[int(within[1])].add(within[2])
    return tuple((layer, frozenset(names)) for layer, names in found.items())


def slot_bytes(config: OptimizerConfig, role: str) -> int:
    """Returns the optimizer's bytes per parameter of a role. Adafactor's factored moments are left out."""
    first = BYTES[config.mu_dtype or "float32"]
    second = BYTES[config.nu_dtype or "float32"]
    if config.opt_type in ("sgd", "adafactor"):
        return 0
    return first if config.opt_type == "muon" and role in config.muon_roles else first + second
