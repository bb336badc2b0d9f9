"""Says how maxdeck starts itself as another process."""

import re
import sys

PROGRAM = (sys.executable, "-P", "-m", "maxdeck")


def token_variables(token: str) -> dict[str, str]:
    """Returns the environment that passes a token to a process, since any user can read its arguments."""
    return {"HF_TOKEN": token} if token else {}


def path_argument(path: str) -> str:
    """Returns a path in a form that no command takes for a flag or for key=value."""
    return f"./{path}" if re.match(r"-|[^/]*=", path) else path
