"""Asks `maxdeck mesh` for a ranking in a child process, since a model that is no preset needs JAX."""

import asyncio
import os
import shlex
import subprocess
from dataclasses import dataclass

from maxdeck.engine.config.sources import without_secrets
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.ranking import Ranking
from maxdeck.engine.program import PROGRAM, path_argument, token_variables
from maxdeck.engine.text import describe_exit


@dataclass(frozen=True)
class PlanInputs:
    """Holds what a ranking is for, as the user typed it. An empty text means the default."""

    model: str = ""
    hardware: str = ""
    rows: str = ""
    length: str = ""
    tokens: str = ""
    price: str = ""
    keys: str = ""

    def job_arguments(self) -> list[str]:
        """Returns the job's `[CONFIG] [key=value ...]`. Raises an InputError if `keys` cannot be split into words."""
        try:
            keys = shlex.split(self.keys)
        except ValueError as error:
            raise InputError(f"{error}. Close the quote, or remove it.") from error
        is_config = self.model.endswith((".yml", ".yaml"))
        arguments = [path_argument(self.model) if is_config else f"model_name={self.model}", *keys]
        if self.rows:
            arguments.append(f"global_batch_size={self.rows}")
        if self.rows and is_config:
            arguments.append("per_device_batch_size=auto")  # The file's own would contradict the rows.
        if self.length:
            arguments.append(f"max_target_length={self.length}")
        return arguments

    def flags(self) -> list[str]:
        """Returns the options of `maxdeck mesh` for these inputs."""
        options = {"hardware": self.hardware, "tokens": self.tokens, "price": self.price}
        return [f"--{name}={value}" for name, value in options.items() if value]


async def rank_in_child(inputs: PlanInputs) -> tuple[Ranking, list[str]]:
    """Returns the ranking and the planner's notes, or raises its refusal. Cancelling it ends the child."""
    arguments, token = without_secrets(inputs.job_arguments())
    try:
        child = await asyncio.create_subprocess_exec(
            *(*PROGRAM, "mesh", "--json", *inputs.flags(), "--", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | token_variables(token),
        )
    except (OSError, ValueError) as error:
        raise InputError(f"The planner did not start: {error}") from error
    try:
        output, errors = await child.communicate()
    finally:
        if child.returncode is None:
            child.kill()
            await child.communicate()
    lines = errors.decode(errors="replace").splitlines()
    try:  # It exits with 1 if nothing fits, and still prints the ranking.
        return Ranking.model_validate_json(output), _labelled(lines, "note: ")
    except ValueError:
        ending = f"The planner {describe_exit(child.returncode or 0)}."
        raise InputError(*_labelled(lines, "error: ") or [ending]) from None


def _labelled(lines: list[str], label: str) -> list[str]:
    return [line.removeprefix(label) for line in lines if line.startswith(label)]
