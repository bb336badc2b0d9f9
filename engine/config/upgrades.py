"""Keeps the meaning of a stored config that was written before some keys existed."""

from collections.abc import Mapping
from typing import Any

from maxdeck.engine.config.values import parse_value


def implicit_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that such a run had. A stored config lists every key of its time, which identifies it."""
    if not {"architecture", "weight_decay_roles", "enable_dropout"} <= stored.keys():
        return {}
    found: dict[str, Any] = {} if "split_shards" in stored else {"split_shards": False}
    if "share_prompts" not in stored and stored.get("loss_agg_mode") == "sequence-mean-token-mean":
        found["loss_agg_mode"] = None  # It was the default.
    if "dropout_type" in stored:
        return found
    if parse_value(stored.get("dropout_rate")):
        found["dropout_type"] = "branch"
    if stored.get("opt_type") == "muon":
        found |= {"muon_include_routers": False, "muon_newton_schulz": "standard"}
    is_automatic = stored.get("mu_dtype") in (None, "auto") and stored.get("opt_type") in ("adamw", "muon")
    if is_automatic and stored.get("weight_dtype") == "bfloat16" and not parse_value(stored.get("enable_lora")):
        found["mu_dtype"] = "float32"
    if stored.get("grain_packing_type") == "concat_then_split":
        found["bos_at_cuts"] = False
    return found
