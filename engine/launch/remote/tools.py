"""Calls the programs that launchers work through, such as kubectl, sbatch and sky."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from maxdeck.engine.errors import InputError, JobError

QUERY_SECONDS = 120


@dataclass(frozen=True)
class ToolCall:
    """Holds a program's arguments and the text for its standard input."""

    arguments: list[str]
    input: str = ""

    def __str__(self) -> str:
        """Returns the call in a form that can be pasted into a shell."""
        return shlex.join(self.arguments) + (f" <<'EOF'\n{self.input}EOF" if self.input else "")

    def run(self, variables: Mapping[str, str] | None = None, *, keeps_output: bool = False) -> str:
        """Runs the call with its messages shown. With `keeps_output`, it returns the standard output instead."""
        require_tool(self.arguments[0])
        done = subprocess.run(
            self.arguments,
            input=self.input or None,  # Without any, the tool can prompt the user.
            stdout=subprocess.PIPE if keeps_output else None,
            env={**os.environ, **(variables or {})},
            text=True,
        )
        if done.returncode:
            raise JobError(f"{self.arguments[0]} failed, with exit code {done.returncode}.")
        return done.stdout or ""


def require_tool(tool: str) -> None:
    """Raises an InputError if a program is not on PATH."""
    if not shutil.which(tool):
        raise InputError(f"{tool} is not on PATH. Install it: docs/launching.md lists what each launcher needs.")


def ask_tool(*arguments: str, seconds: float = QUERY_SECONDS, may_fail: bool = False) -> str:
    """Runs a program quietly and returns its standard output. A failure raises a JobError with its last messages."""
    require_tool(arguments[0])
    try:
        done = subprocess.run(
            arguments, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired as error:
        raise JobError(f"{arguments[0]} did not answer within {seconds:.0f} s.") from error
    if done.returncode and not (may_fail and done.stdout):
        messages = (done.stderr.strip() or done.stdout.strip()).splitlines()[-3:]
        raise JobError(f"{arguments[0]} failed, with exit code {done.returncode}: {' '.join(messages)}")
    return done.stdout


def flags(**values: object) -> list[str]:
    """Formats keywords as --flag=value, and leaves out those that are None or empty."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value not in (None, "")]
