"""Asks before a command runs: for its options, or for a confirmation. Both show the command."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from maxdeck.tui.actions.questions import Answers, Question
from maxdeck.tui.run_catalog import ListedRun

if TYPE_CHECKING:
    from maxdeck.tui.deck_app import DeckApp


async def ask_and_run(
    app: "DeckApp",
    title: str,
    questions: Sequence[Question],
    arguments_of: Callable[[Answers], list[str]],
    *,
    note: str = "",
    shows_output: bool = False,
    working_directory: Path | None = None,
    starts: ListedRun | None = None,
) -> None:
    """Opens a dialog with the questions, and runs the command that `arguments_of` makes of the answers.

    The options from `shows_output` on are those of `DeckApp.start_task`.
    """
    from maxdeck.tui.screens.command_dialog import CommandDialog

    async def run(arguments: list[str] | None) -> None:
        if arguments:
            await app.start_task(
                arguments, title, shows_output=shows_output, working_directory=working_directory, starts=starts
            )

    await app.push_screen(CommandDialog(title, questions, arguments_of, note, working_directory), run)


async def confirm(app: "DeckApp", question: str, then: Callable[[], object]) -> None:
    """Asks a yes-or-no question, and calls `then` on a yes."""
    from maxdeck.tui.screens.dialogs import Confirm

    async def answer(is_confirmed: bool | None) -> None:
        if is_confirmed and inspect.isawaitable(result := then()):
            await result

    await app.push_screen(Confirm(question), answer)


async def confirm_and_run(app: "DeckApp", question: str, arguments: Sequence[str], title: str) -> None:
    """Shows a question and a command, and runs the command on a yes."""
    from maxdeck.engine.launch.tasks import command_text

    await confirm(app, f"{question}\n\n$ {command_text(arguments)}", lambda: app.start_task(arguments, title))
