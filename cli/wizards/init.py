"""Defines `maxdeck init`, which asks the questions of `engine/jobs/questions.py` one by one."""

import json
import shlex
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated

import typer

from maxdeck.cli.output import say
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.cli.wizards.interview import Check, Interview
    from maxdeck.engine.jobs.questions import Question


def init(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Where to write the config.")] = "job.yml",
    job: Annotated[str | None, typer.Option(metavar="finetune|pretrain|sft|dpo|rl", help="The kind of job.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to start from. For pretraining, also a preset.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="For pretraining: a Hugging Face id or folder, or bytes.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The training data: a file, folder or glob.")] = None,
    column: Annotated[str | None, typer.Option(help="The field that holds the text. sft and dpo take several.")] = None,
    hardware: Annotated[str | None, typer.Option(metavar="auto|tpu|gpu|cpu", help="Where it will run.")] = None,
    lora: Annotated[str | None, typer.Option(metavar="off|RANK", help="Train a LoRA adapter of this rank.")] = None,
    length: Annotated[str | None, typer.Option(metavar="N", help="The tokens in a row, or auto.")] = None,
    epochs: Annotated[str | None, typer.Option(metavar="N", help="The passes over the data.")] = None,
    learning_rate: Annotated[str | None, typer.Option(metavar="RATE", help="The peak learning rate.")] = None,
    rewards: Annotated[
        str | None, typer.Option(metavar="NAMES|FILE.py", help="For RL: math, format, both, or a Python file.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Use the defaults instead of asking.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE.")] = False,
) -> None:
    """Create a config file for a job by answering a few questions.

    Each flag answers one question. With --yes, the other questions take their defaults. Without a terminal,
    so do those about LoRA, the length, the epochs, the learning rate and the rewards.

    Examples:
      maxdeck init job.yml
      maxdeck init sft.yml --job sft --data chats.jsonl --lora 16 --yes
    """
    from maxdeck.cli.wizards.interview import Interview
    from maxdeck.engine.jobs.questions import NEW_JOB_SETTINGS, config_text
    from maxdeck.engine.storage.files import local_path, write_atomically

    path = local_path(file)
    if path.suffix not in (".yml", ".yaml") or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{file} should be a .yml file in a folder that exists.")
    if path.exists() and not force:
        raise InputError(f"{file} exists. Name another file, or add --force to overwrite it.")
    given = {"job": job, "model": model, "tokenizer": tokenizer, "data": data, "column": column, "hardware": hardware}
    given |= {"lora": lora, "length": length, "epochs": epochs, "learning-rate": learning_rate, "rewards": rewards}
    interview = Interview(given, takes_defaults=yes)
    text = config_text(_ask(interview) | NEW_JOB_SETTINGS | {"run_name": path.stem.lstrip(".")})
    try:
        write_atomically(path, text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    say(f"Wrote {file}. To start the job and watch it:\n  maxdeck train {shlex.quote(file)} --dashboard")
    say(f"To write it again without the questions:\n  maxdeck init {shlex.quote(file)} {interview.flags()} --force")


def _ask(interview: "Interview") -> dict[str, str]:
    """Asks every question, and returns the config keys that the answers set."""
    from maxdeck.cli.wizards import answer_checks
    from maxdeck.engine.config.architecture import presets
    from maxdeck.engine.jobs.questions import JOBS, questions, settings_of

    def question(name: str) -> "Question":
        return questions(interview.answers)[name]

    def ask(name: str, check: "Check", hints: list[str] | None = None) -> str:
        return interview.text(name, question(name).text, question(name).default, check, hints)

    job = JOBS[interview.choice("job", question("job").text, question("job").choices)]
    if job.is_from_scratch:
        model = ask("model", answer_checks.check_shape, list(presets()))
        ask("tokenizer", partial(answer_checks.check_tokenizer, model))
    else:
        ask("model", answer_checks.check_weights)
    columns = (_ask_for_rows if job.template else _ask_for_text)(interview, question("data"))
    hardware = interview.choice("hardware", question("hardware").text, question("hardware").choices)
    if problem := answer_checks.hardware_problem(hardware):
        notice(f"The config is for another host, since it cannot run on this one: {problem}")
    _ask_about_training(interview)
    for flag, answer in interview.given.items():
        if answer and flag not in questions(interview.answers):
            notice(f"--{flag} has no effect with --job {interview.answers['job']}.")
    return settings_of(interview.answers | {"column": json.dumps(columns) if columns else ""})


def _ask_for_text(interview: "Interview", question: "Question") -> list[str]:
    """Asks for a data set of texts, and returns the field that holds them if it has to be named."""
    from maxdeck.cli.wizards import answer_checks

    text_fields = cache(answer_checks.text_fields)
    data = interview.text("data", question.text, question.default, text_fields)
    if (fields := text_fields(data)) and ("text" not in fields or interview.given["column"]):
        return [interview.choice("column", "Which field holds the text?", fields)]
    if interview.given["column"]:
        notice("--column has no effect: plain text has no fields.")
    return []


def _ask_for_rows(interview: "Interview", question: "Question") -> list[str]:
    """Asks for a data set of conversations, pairs or prompts, and returns the fields that --column names."""
    from maxdeck.cli.wizards import answer_checks
    from maxdeck.engine.config.values import listed

    columns = listed(interview.text("column", "", "", str)) if interview.given["column"] else []
    check = partial(answer_checks.check_rows, interview.answers["job"], columns)
    interview.text("data", question.text, question.default, check)
    return columns


def _ask_about_training(interview: "Interview") -> None:
    """Asks the remaining questions. Each has a sound default, so a script need not answer them."""
    from maxdeck.engine.jobs.questions import TRAINING_QUESTIONS, check_training_answer, questions
    from maxdeck.tui.terminal import is_interactive

    interview.takes_defaults |= not is_interactive()
    for name in TRAINING_QUESTIONS:
        question = questions(interview.answers).get(name)  # An answer can change the next question's default.
        if question and question.choices and not interview.given[name]:
            interview.choice(name, question.text, question.choices)
        elif question:
            interview.text(name, question.text, question.default, partial(check_training_answer, question))
