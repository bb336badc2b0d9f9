"""The MODEL argument, and the key=value that may follow it."""

from typing import Annotated, Any

import typer

from maxdeck.engine.errors import InputError

MODEL_HELP = "A Hugging Face id or folder, a PEFT adapter, or a run or checkpoint of maxdeck or MaxText."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", help="Config keys, such as model_name=llama3.1-8b.")
]


def keys_of(arguments: list[str] | None, hint: str = "") -> dict[str, Any]:
    """Parses key=value arguments. `hint` is added to the error for any other argument."""
    from maxdeck.engine.config.sources import split_arguments

    stray, overrides = split_arguments(arguments or [])
    if stray is not None:
        raise InputError(f"Expected key=value, but got {stray!r}. {hint}".strip())
    return overrides
