"""Renders why a form's command failed or was refused."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from maxdeck.engine.launch.tasks import TaskStatus
from maxdeck.engine.text import printable

_LAST_LINES = 10


def failure_messages(status: TaskStatus) -> list[str]:
    """Returns a failed command's errors. Lines from other programs, such as gcloud, come before them."""
    lines = [line for line in status.stderr.splitlines() if line.strip() and not line.startswith("note: ")]
    messages = [line.removeprefix("error: ") for line in lines[-_LAST_LINES:]]
    return messages or [f"The command was {status.state}." if status.state != "failed" else "The command failed."]


def problems(heading: str, messages: Sequence[str]) -> RenderableType:
    """Renders a heading and the messages beneath it."""
    return Group(Text(heading, "bold red"), *(Text(printable(message), overflow="fold") for message in messages))
