"""Asks for the arguments that `maxdeck convert` was not given."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from maxdeck.cli.output import write_line
from maxdeck.cli.wizards.interview import Interview
from maxdeck.engine.checkpoints.listing import list_model
from maxdeck.engine.convert import choices
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import is_adapter
from maxdeck.engine.infer.model_config import found_model
from maxdeck.tui.render.tensors import facts
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.cli.convert import ConvertOptions


def ask(request: "ConvertOptions", *, takes_defaults: bool) -> Interview:
    """Fills in the request's missing arguments, and returns the interview for a final confirmation."""
    can_ask = is_interactive() and not takes_defaults
    if not can_ask and (request.model is None or not takes_defaults):
        raise InputError(f"Give MODEL, DST and --to {'|'.join(choices.TARGETS)}. With --yes, MODEL alone will do.")
    given = {"MODEL": request.model, "DST": request.destination, "to": request.to, "dtype": request.dtype}
    interview = Interview(given, takes_defaults)
    question = "Which model? A Hugging Face id, a folder, a run or a checkpoint."
    request.model = interview.text("MODEL", question, "", lambda name: list_model(found_model(name, request.keys)))
    stored = found_model(request.model, request.keys)
    listing = list_model(stored)
    for name, value in facts(listing).items():
        write_line(f"  {name:<18}{value}", sys.stderr)

    if can_ask and (shapes := choices.shape_choices(listing, stored, request.keys)):
        answer = interview.choice("model_name", "It stores no config. Which model was it run as?", shapes)
        if answer != choices.UNSURE:
            request.keys["model_name"] = answer
    replace(request, to=None).configs()

    targets = choices.targets_for(listing, stored)
    if request.dtype == choices.Q8_0:
        targets = {"gguf": targets["gguf"]}
    elif (request.destination or "").startswith(choices.HUB):
        targets = {name: targets[name] for name in choices.HUB_TARGETS if name in targets}
    # A format that the flag names is not refused here, since the conversion says better why it does not apply.
    targets |= {request.to: ""} if request.to else {}
    request.to = interview.choice("to", "To which format?", targets)
    request.merge_lora |= is_adapter(stored) and request.to != "peft"
    is_averaged = bool(request.averaged or request.last)
    dtypes = choices.dtypes_for(listing, is_computed=request.merge_lora or is_averaged, target=request.to)
    dtype = interview.choice("dtype", "Which dtype for the weights?", dtypes)
    request.dtype = None if dtype == choices.AS_STORED else dtype
    options = choices.optimizer_choices(listing, stored, request.to)
    if options and not (request.drop_optimizer or is_averaged):
        request.drop_optimizer = interview.choice("optimizer", "Keep the optimizer state?", options) == "drop"

    kind = "file" if request.to == "gguf" else "folder"
    default = choices.default_destination(request.model, request.to)
    question = f"Into which {kind}?"
    if request.to in choices.HUB_TARGETS:
        question += f" {choices.HUB}OWNER/NAME pushes it to the hub."
    request.destination = interview.text("DST", question, default, lambda name: request.checked_target(name, [stored]))
    return interview
