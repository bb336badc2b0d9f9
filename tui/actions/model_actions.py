"""Defines the actions on any stored model: a run, one of its checkpoints, or a download."""

from functools import partial
from typing import TYPE_CHECKING

from maxdeck.engine.errors import InputError
from maxdeck.tui.actions.commands import ask_and_run
from maxdeck.tui.actions.questions import Answers, Question
from maxdeck.tui.views.view import Action

if TYPE_CHECKING:
    from maxdeck.engine.checkpoints.listing import Listing
    from maxdeck.tui.deck_app import DeckApp

_MORE_OPTIONS = Question("more options", "Any other flags or key=value, such as hardware=cpu beside a live job.")


def for_model(app: "DeckApp", model: str) -> list[Action]:
    """Returns the actions that use a model's weights: chat, export and evaluate."""
    return [
        Action("c", "chat", "Chat with the model", partial(_chat, app, model), writes=True),
        Action("e", "export", "Convert it to another format", partial(app.open_wizard, "convert", source=model), True),
        Action("E", "evaluate", "Score it on benchmarks or by perplexity", partial(_evaluate, app, model), writes=True),
    ]


def for_pair(app: "DeckApp", model: str, other: str) -> list[Action]:
    """Returns the actions on two marked models."""
    arguments = ["inspect", model, "--diff", other]
    differences = partial(app.start_task, arguments, "Compare two models", shows_output=True)
    return [
        Action("d", "diff", "Compare the two, tensor by tensor", differences),
        Action("c", "chat with both", "Chat with the two, side by side", partial(_chat, app, model, other), True),
    ]


def new_job(app: "DeckApp", model: str) -> Action:
    """Returns the action that sets up a job on a model."""
    return Action(
        "n", "new job", "Set up a job that starts from it", partial(app.open_wizard, "new", model=model), True
    )


def inspect(app: "DeckApp", model: str) -> Action:
    """Returns the action that opens the tensor browser."""

    async def show(listing: "Listing") -> None:
        from maxdeck.tui.screens.checkpoint_browser import Browser

        await app.push_screen(Browser(listing))

    def read() -> "Listing":
        from maxdeck.engine.checkpoints.listing import list_model
        from maxdeck.engine.infer.model_config import found_model

        return list_model(found_model(model, {}))

    command = ["inspect", model, "--tui"]
    return Action("enter", "inspect", "Browse its tensors", partial(app.wait_for, command, read, show))


def diff(app: "DeckApp", model: str, other: str) -> Action:
    """Returns the action that compares a model's tensors with another's, by default `other`."""

    def arguments(answers: Answers) -> list[str]:
        if not answers["other"]:
            raise InputError("Name the other model.")
        return ["inspect", model, "--diff", answers["other"]]

    question = Question("other", "A checkpoint, a run, a folder or a Hugging Face id.", other, picks="model")
    ask = partial(ask_and_run, app, f"Compare {model}", [question], arguments, shows_output=True)
    return Action("d", "diff", "Compare its tensors with another model's", ask)


async def _chat(app: "DeckApp", *models: str) -> None:
    from maxdeck.tui.screens.chat import Chat

    await app.push_screen(Chat(models))


async def _evaluate(app: "DeckApp", model: str) -> None:
    flags = {"perplexity on": "--perplexity", "tasks": "--tasks", "limit": "--limit"}

    def arguments(answers: Answers) -> list[str]:
        if not answers["perplexity on"] and not answers["tasks"]:
            raise InputError("Give a file, or tasks.")
        options = (word for label, flag in flags.items() if answers[label] for word in (flag, answers[label]))
        return ["eval", model, *options, *_MORE_OPTIONS.words(answers)]

    questions = [
        Question("perplexity on", "A text, JSONL or Parquet file.", picks="data"),
        Question("tasks", "Tasks of lm-evaluation-harness, such as hellaswag,arc_easy."),
        Question("limit", "Evaluate only the first so many questions or rows."),
        _MORE_OPTIONS,
    ]
    await ask_and_run(app, f"Evaluate {model}", questions, arguments, shows_output=True)
