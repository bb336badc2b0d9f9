"""maxdeck trains language models with JAX on TPUs, GPUs and CPUs. See docs/python.md for these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maxdeck.engine.errors import InputError, JobError
    from maxdeck.models import Candidate, Completion, Model, Token, generate, load
    from maxdeck.training import Run, train

__version__ = "0.1.0"
__all__ = ["Candidate", "Completion", "InputError", "JobError", "Model", "Run", "Token", "generate", "load", "train"]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `maxdeck --help` waits for none of them."""
    if name not in __all__:
        raise AttributeError(f"module 'maxdeck' has no attribute {name!r}")
    homes = {"InputError": "engine.errors", "JobError": "engine.errors", "Run": "training", "train": "training"}
    home = homes.get(name, "models")
    return getattr(import_module(f"maxdeck.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
