"""Keeps secrets out of the process's command line, which every user of the machine can read with `ps`."""

import json
import os
import sys

_VARIABLE = "MAXDECK_HIDDEN_ARGUMENTS"
_TOKEN_KEY = "hf_access_token"
_API_KEY_OPTION = "--api-key"


def hide_secrets(arguments: list[str]) -> list[str]:
    """Returns the arguments as they were typed.

    If one holds a secret, the process first replaces itself with one whose command line has `***` in its place. The
    secret travels in the environment, which only the same user can read.
    """
    if hidden := os.environ.pop(_VARIABLE, None):  # Removed, so that child processes do not inherit it.
        return json.loads(hidden)
    masked = [_masked(argument, previous) for previous, argument in zip(["", *arguments], arguments, strict=False)]
    if masked != arguments:
        interpreter_arguments = sys.orig_argv[1 : -len(arguments)]
        environment = os.environ | {_VARIABLE: json.dumps(arguments)}
        os.execve(sys.executable, [sys.executable, *interpreter_arguments, *masked], environment)
    return arguments


def _masked(argument: str, previous: str) -> str:
    if previous == _API_KEY_OPTION:
        return "***"
    key, _, value = argument.partition("=")
    if value and (_TOKEN_KEY in argument or key == _API_KEY_OPTION):
        return f"{key}=***"
    return argument
