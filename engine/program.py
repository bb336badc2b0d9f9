"""How maxdeck starts itself as another process."""

import sys

PROGRAM = (sys.executable, "-P", "-m", "maxdeck")


def token_variables(token: str) -> dict[str, str]:
    """Any user can read a process's arguments, so a token goes by its environment."""
    return {"HF_TOKEN": token} if token else {}
