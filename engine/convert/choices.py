"""Lists what a model can be converted to, for `maxdeck convert` and its wizards. It is quick to import."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from maxdeck.engine.text import size

if TYPE_CHECKING:
    from maxdeck.engine.checkpoints.listing import Listing
    from maxdeck.engine.formats.models import StoredModel

TARGETS = {
    "hf": "safetensors, for transformers and vLLM",
    "maxdeck": "maxdeck's own checkpoint format, with checksums",
    "maxtext": "an Orbax checkpoint that MaxText loads",
    "gguf": "one file, for llama.cpp",
    "peft": "only the adapter of a LoRA run, for PEFT",
}
HUB = "hf://"
HUB_TARGETS = ("hf", "peft", "gguf")
DTYPES = ("bfloat16", "float16", "float32")
Q8_0 = "q8_0"  # Only GGUF has it.
AS_STORED = "as-stored"
UNSURE = "unsure"


def is_lora_run(listing: "Listing", stored: "StoredModel") -> bool:
    """Returns whether the model is an adapter that maxdeck trained, which alone can be written for PEFT."""
    from maxdeck.engine.formats.models import is_adapter

    return listing.format == "maxdeck" and is_adapter(stored)


def targets_for(listing: "Listing", stored: "StoredModel") -> dict[str, str]:
    """Returns the formats that the model can be written in, with their descriptions. Its own comes last."""
    names = [name for name in TARGETS if name != "peft" or is_lora_run(listing, stored)]
    return {name: TARGETS[name] for name in sorted(names, key=lambda name: name == listing.format)}


def dtypes_for(listing: "Listing", *, is_computed: bool, target: str = "") -> dict[str, str]:
    """Returns the dtypes on offer, with the size of each. Merged or averaged weights have no stored dtype."""
    names = ("float32", "bfloat16", "float16") if is_computed else (AS_STORED, *DTYPES)
    dtypes = {name: _weights_size(listing, name) for name in names}
    return dtypes | {Q8_0: "quantized, to 8.5 bits per parameter"} if target == "gguf" else dtypes


def _weights_size(listing: "Listing", dtype: str) -> str:
    if "rank" in listing.details:
        is_exact = dtype in (AS_STORED, "float32")
        return "4 bytes per parameter" if is_exact else "2 bytes per parameter, which can round a small update away"
    if dtype != AS_STORED:
        return size(listing.parameters * (4 if dtype == "float32" else 2))
    weights = (entry for entry in listing.entries if entry.parameters)
    return size(sum(max(entry.bytes, 2 * entry.parameters) for entry in weights))  # Quantized ones become bfloat16.


def optimizer_choices(listing: "Listing", stored: "StoredModel", target: str) -> dict[str, str]:
    """Returns "keep" and "drop" with their descriptions, or nothing if no optimizer state could be written."""
    state = sum(entry.bytes for entry in listing.entries if entry.part == "optimizer")
    if not state or target in ("hf", "gguf") or is_lora_run(listing, stored):
        return {}
    return {"keep": f"{size(state)} more, and training can continue", "drop": "only the weights"}


def shape_choices(listing: "Listing", stored: "StoredModel", given_keys: Iterable[str] = ()) -> dict[str, str]:
    """Returns the presets that a MaxText checkpoint without a config may have been run as, or else nothing."""
    from maxdeck.engine.config.architecture import SHAPE_KEYS
    from maxdeck.engine.formats.maxtext import MaxTextModel

    lacks_shape = isinstance(stored, MaxTextModel) and not stored.companions
    presets = listing.details.get("presets that fit")
    if not lacks_shape or not presets or {*given_keys} & {"model_name", *SHAPE_KEYS}:
        return {}
    return {UNSURE: "name none"} | dict.fromkeys(presets, "has these sizes")  # A stray Enter must not guess.


def default_destination(model: str, target: str, number: int = 1) -> str:
    """Returns a name for the result that says what it is. A `number` above 1 tells it from earlier ones."""
    words = [word for word in re.split(r"[/:]", model) if word.strip(".") not in ("", "checkpoints", "items")]
    name = "-".join(words[-2:] if words and words[-1].isdecimal() else words[-1:]) or "model"
    suffix = f"-{number}" if number > 1 else ""
    return f"{name}{suffix}.gguf" if target == "gguf" else f"{name}-{target}{suffix}"
