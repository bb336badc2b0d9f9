"""Says how maxdeck starts itself as another process."""

import sys

PROGRAM = (sys.executable, "-P", "-m", "maxdeck")


def token_variables(token: str) -> dict[str, str]:
    """Returns the environment that passes a token to a process, since any user can read its arguments."""
    return {"HF_TOKEN": token} if token else {}
