"""Describes the options that an action asks for before it runs its command."""

import shlex
from collections.abc import Mapping
from typing import Literal, NamedTuple

from maxdeck.engine.errors import InputError

Answers = dict[str, str]  # By each question's label.


class Question(NamedTuple):
    """Describes one option of a command. `picks` chooses the list that Enter opens."""

    label: str
    help: str
    value: str = ""
    picks: Literal["model", "data"] | None = None
    choices: Mapping[str, str] | None = None  # Each option, with its description.

    def words(self, answers: Answers) -> list[str]:
        """Returns the answer as a shell would split it."""
        try:
            return shlex.split(answers[self.label])
        except ValueError as error:
            raise InputError(f"A quote in {self.label} is not closed.") from error
