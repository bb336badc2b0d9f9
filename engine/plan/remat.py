"""Lists what each remat policy saves for the backward pass, by the names that the layers give their activations."""

from collections.abc import Mapping
from typing import NamedTuple

LAYER_INPUT = "decoder_layer_input"  # Always kept.
_QKV = ("query_proj", "key_proj", "value_proj")
SAVED_UNDER = {  # As in MaxText.
    "full": (),
    "save_out_proj": ("out_proj",),
    "save_qkv_proj": _QKV,
    "save_dot_except_mlp": (*_QKV, "out_proj"),
    "save_dot_with_context_except_mlp": (*_QKV, "out_proj", "context"),
    "save_dot_except_mlpwi": (*_QKV, "out_proj", "mlpwo"),
    "minimal": (*_QKV, "out_proj", "mlpwo", "mlpwi"),
    "minimal_with_context": (*_QKV, "out_proj", "mlpwo", "mlpwi", "context"),
}
OFFLOADED_UNDER = {"qkv_proj_offloaded": _QKV, "minimal_offloaded": SAVED_UNDER["minimal"]}


class SavedActivations(NamedTuple):
    """Holds the names of the activations that are saved on the device, and of those offloaded to the host."""

    device: tuple[str, ...]
    host: tuple[str, ...] = ()


def saved_activations(policy: str, custom: Mapping[str, str]) -> SavedActivations:
    """Returns what a policy other than `none` saves. For the policy `custom`, `custom` gives each name's place."""
    if policy == "custom":
        return SavedActivations(
            *(tuple(name for name in custom if custom[name] == place) for place in ("device", "offload"))
        )
    return SavedActivations((LAYER_INPUT, *SAVED_UNDER.get(policy, ())), OFFLOADED_UNDER.get(policy, ()))
