"""Asks a wizard's questions. It skips those that flags answer, checks each answer, and never asks in a pipe."""

import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import typer

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.text import one_line
from maxdeck.tui.terminal import is_interactive

Check = Callable[[str], object]  # Raises InputError.


@dataclass
class Interview:
    """Collects a wizard's answers from flags, defaults or the terminal."""

    given: Mapping[str, str | None]  # By flag, without its dashes, or by an argument's name in capitals.
    takes_defaults: bool
    answers: dict[str, str] = field(default_factory=dict)

    def choice(self, flag: str, question: str, options: Mapping[str, str]) -> str:
        """Asks for one of `options`, which maps names to descriptions. The first is the default."""

        def is_listed(answer: str) -> None:
            if answer not in options:
                raise InputError(f"{answer} is not one of {', '.join(options)}.")

        def ask(questionary: Any, refused: str, **common: Any) -> Any:
            listed = [questionary.Choice(one_line(f"{name}: {meaning}"), name) for name, meaning in options.items()]
            return questionary.select(question, listed, **common)

        return self._answer(flag, next(iter(options)), is_listed, ask)

    def text(self, flag: str, question: str, default: str, check: Check, hints: list[str] | None = None) -> str:
        """Asks for text, completed from `hints` or else from file names. An empty answer means the default."""

        def ask(questionary: Any, refused: str, **common: Any) -> Any:
            message = f"{question} [{default}]" if default else question
            common = common | {"default": refused}
            if hints:
                return questionary.autocomplete(message, hints, **common)
            from prompt_toolkit.completion import PathCompleter

            # questionary.path would swallow the second slash of gs://.
            return questionary.text(message, completer=PathCompleter(expanduser=True), **common)

        return self._answer(flag, default, check, ask)

    def confirm(self, question: str) -> bool:
        """Asks a yes-or-no question, whose default is yes."""
        return self.choice("go", question, {"yes": "go on", "no": "stop here"}) == "yes"

    def flags(self) -> str:
        """Returns the flags that give the same answers without the questions."""
        return " ".join(f"--{flag} {shlex.quote(answer)}" for flag, answer in self.answers.items())

    def _answer(self, flag: str, default: str, check: Check, ask: Callable[..., Any]) -> str:
        answer = self.given.get(flag) or (default if self.takes_defaults else None)
        if answer is None and not is_interactive():
            raise InputError(f"There is no terminal to ask in. Give --{flag}, or --yes to take the defaults.")
        problem = None if answer is None else _problem(check, answer)
        if problem:
            raise InputError(problem if flag.isupper() else f"--{flag}: {problem}")
        refused = ""  # A rejected answer is offered again, for editing.
        while answer is None:
            import questionary
            from prompt_toolkit.output import create_output

            try:
                answer = ask(questionary, refused, output=create_output(sys.stderr)).unsafe_ask().strip() or default
            except (KeyboardInterrupt, EOFError):
                raise typer.Exit(130) from None
            if problem := _problem(check, answer):
                print(f"  {problem}", file=sys.stderr)
                refused = answer
                answer = None
        self.answers[flag] = answer
        return answer


def _problem(check: Check, answer: str) -> str | None:
    try:
        check(answer)
    except InputError as error:
        return one_line(without_tokens(str(error)))
    return None
