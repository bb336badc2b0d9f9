"""Asks for the arguments that `maxdeck convert` was not given."""

import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from maxdeck.cli.output import write_line
from maxdeck.cli.wizards.interview import Interview
from maxdeck.engine.checkpoints.listing import Listing, list_model
from maxdeck.engine.config.architecture import SHAPE_KEYS
from maxdeck.engine.convert.destination import checked_destination
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import is_adapter
from maxdeck.engine.infer.model_config import found_model
from maxdeck.engine.text import size
from maxdeck.tui.render.tensors import facts
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.cli.convert import ConvertOptions


def ask(request: "ConvertOptions", *, takes_defaults: bool) -> Interview:
    """Fills in the request's missing arguments, and returns the interview for a final confirmation."""
    from maxdeck.cli.options import DTYPES, TARGETS

    can_ask = is_interactive() and not takes_defaults
    if not can_ask and (request.model is None or not takes_defaults):
        raise InputError(f"Give MODEL, DST and --to {'|'.join(TARGETS)}. With --yes, MODEL alone will do.")
    given = {"MODEL": request.model, "DST": request.destination, "to": request.to, "dtype": request.dtype}
    interview = Interview(given, takes_defaults)
    question = "Which model? A Hugging Face id, a folder, a run or a checkpoint."
    request.model = interview.text("MODEL", question, "", lambda name: list_model(found_model(name, request.keys)))
    stored = found_model(request.model, request.keys)
    listing = list_model(stored)
    for name, value in facts(listing).items():
        write_line(f"  {name:<18}{value}", sys.stderr)

    lacks_shape = isinstance(stored, MaxTextModel) and not stored.companions
    presets = listing.details.get("presets that fit")
    if lacks_shape and presets and can_ask and not request.keys.keys() & {"model_name", *SHAPE_KEYS}:
        options = {"unsure": "stop here"} | dict.fromkeys(presets, "has these sizes")  # A stray Enter must not guess.
        answer = interview.choice("model_name", "It stores no config. Which model was it run as?", options)
        if answer != "unsure":
            request.keys["model_name"] = answer
    replace(request, to=None).configs()

    is_lora_run = listing.format == "maxdeck" and is_adapter(stored)
    targets = {name: about for name, about in TARGETS.items() if name != "peft" or is_lora_run or request.to == name}
    request.to = interview.choice(
        "to", "To which format?", dict(sorted(targets.items(), key=lambda x: x[0] == listing.format))
    )
    request.merge_lora |= is_adapter(stored) and request.to != "peft"
    is_computed = request.merge_lora or request.averaged or request.last
    names = ("float32", "bfloat16", "float16") if is_computed else ("as-stored", *DTYPES)
    dtype = interview.choice("dtype", "Which dtype for the weights?", {name: _about(listing, name) for name in names})
    request.dtype = None if dtype == "as-stored" else dtype
    state = sum(entry.bytes for entry in listing.entries if entry.part == "optimizer")
    if (
        state
        and request.to not in ("hf", "gguf")
        and not (is_lora_run or request.drop_optimizer or request.averaged or request.last)
    ):
        options = {"keep": f"{size(state)} more, and training can continue", "drop": "only the weights"}
        request.drop_optimizer = interview.choice("optimizer", "Keep the optimizer state?", options) == "drop"
    words = [word for word in re.split(r"[/:]", request.model) if word.strip(".") not in ("", "checkpoints", "items")]
    name = "-".join(words[-2:] if words and words[-1].isdecimal() else words[-1:]) or "model"

    def is_free(path: str) -> None:
        checked_destination(path, [stored], force=request.force, to=request.to)

    kind = "file" if request.to == "gguf" else "folder"
    default = f"{name}.gguf" if request.to == "gguf" else f"{name}-{request.to}"
    request.destination = interview.text("DST", f"Into which {kind}?", default, is_free)
    return interview


def _about(listing: Listing, dtype: str) -> str:
    if "rank" in listing.details:
        is_exact = dtype in ("as-stored", "float32")
        return "4 bytes per parameter" if is_exact else "2 bytes per parameter, which can round a small update away"
    if dtype != "as-stored":
        return size(listing.parameters * (4 if dtype == "float32" else 2))
    weights = (entry for entry in listing.entries if entry.parameters)
    return size(sum(max(entry.bytes, 2 * entry.parameters) for entry in weights))  # Quantized ones become bfloat16.
