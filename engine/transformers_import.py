"""Imports transformers for its tokenizers, without the seconds that it would spend on importing PyTorch."""

import os
import sys

# Whether nothing in this process will want transformers' models. Only a program that owns its process may set it,
# because transformers looks for PyTorch once, and remembers the answer.
skips_torch = False


def import_transformers() -> None:
    """Imports transformers. With `skips_torch`, it behaves from then on as if PyTorch were not installed."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns that PyTorch is absent.
    hides_torch = skips_torch and "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        if hides_torch:
            del sys.modules["torch"]
