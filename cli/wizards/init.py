"""maxdeck init"""

import shlex
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.output import say
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.cli.wizards.interview import Interview

JOBS = {
    "finetune": "go on training a published model on your text",
    "pretrain": "train a model from random weights",
    "sft": "fine-tune a model on conversations",
    "dpo": "teach a model to prefer some answers",
    "rl": "teach a model from rewards",
}
_RATES = {"finetune": 3e-5, "pretrain": 3e-4}  # The other jobs have a template, which has theirs.
HARDWARE = {"auto": "whatever the host has", "tpu": "a TPU VM", "gpu": "NVIDIA GPUs", "cpu": "no accelerator"}
_USUAL_FILES = {"sft": "chats.jsonl", "dpo": "pairs.jsonl", "rl": "questions.jsonl"}
_WHICH_DATA = "Which data? A file, folder or glob."
_COMMENTS = {
    "base_config": "The job's template.",
    "load_parameters_path": "The weights to start from. They give the shape and the tokenizer too.",
    "model_name": "The shape. `maxdeck models` lists the presets.",
    "tokenizer_path": "A Hugging Face id or folder, or bytes.",
    "dataset_path": "A file, folder or glob, or a mixture of them. A relative path starts where maxdeck is run.",
    "train_data_columns": "The fields of a row that are read.",
    "hardware": "tpu, gpu, cpu or auto. The batch size, dtype and mesh follow from it.",
    "num_epoch": "Passes over the data. Or set steps.",
    "learning_rate": "The peak, after a warm-up of a tenth of the run.",
    "checkpoint_period": "Steps between checkpoints. Ctrl-C saves too, and the same command resumes.",
    "run_name": "The run's folder under ./runs.",
}


def init(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Where to write the config.")] = "job.yml",
    job: Annotated[str | None, typer.Option(metavar="|".join(JOBS), help="The kind of job.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to start from. For pretraining, also a preset.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="For pretraining: a Hugging Face id or folder, or bytes.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The training data: a file, folder or glob.")] = None,
    column: Annotated[str | None, typer.Option(help="The field that holds the text. sft and dpo take several.")] = None,
    hardware: Annotated[str | None, typer.Option(metavar="|".join(HARDWARE), help="Where it will run.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Use the defaults instead of asking.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Overwrite FILE.")] = False,
) -> None:
    """Create a config file for a job by answering a few questions.

    Each flag answers one question. With --yes, the other questions take their defaults.

    Examples:
      maxdeck init job.yml
      maxdeck init sft.yml --job sft --data chats.jsonl --yes
    """
    from maxdeck.cli.wizards.interview import Interview
    from maxdeck.engine.storage.files import local_path, write_atomically

    path = local_path(file)
    if path.suffix not in (".yml", ".yaml") or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{file} should be a .yml file in a folder that exists.")
    if path.exists() and not force:
        raise InputError(f"{file} exists. Name another file, or add --force to overwrite it.")
    given = {"job": job, "model": model, "tokenizer": tokenizer, "data": data, "column": column, "hardware": hardware}
    interview = Interview(given, takes_defaults=yes)
    settings = _ask(interview) | {"run_name": path.stem.lstrip(".")}
    try:
        write_atomically(path, _commented(settings).encode())
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from error
    say(f"Wrote {file}. To start the job and watch it:\n  maxdeck train {shlex.quote(file)} --dashboard")
    say(f"To write it again without the questions:\n  maxdeck init {shlex.quote(file)} {interview.flags()} --force")


def _ask(interview: "Interview") -> dict[str, Any]:
    from maxdeck.cli.wizards import answer_checks
    from maxdeck.engine.config.architecture import find_preset, presets
    from maxdeck.engine.config.sources import JOB_TEMPLATES, read_config

    job = interview.choice("job", "What kind of job?", JOBS)
    settings: dict[str, Any] = {} if job in _RATES else {"base_config": f"{job}.yml"}
    if job != "pretrain":
        question = "Which model? A Hugging Face id, a folder or a run."
        model = interview.text("model", question, "HuggingFaceTB/SmolLM2-135M-Instruct", answer_checks.check_weights)
        settings["load_parameters_path"] = model
        if interview.given["tokenizer"]:
            notice("--tokenizer has no effect: a model is fine-tuned with its own.")
    else:
        question = "Which shape? A preset, or a Hugging Face id."
        model = interview.text("model", question, "openai-community/gpt2", answer_checks.check_shape, list(presets()))
        question = "Which tokenizer? A Hugging Face id, a folder, or bytes."
        default = "bytes" if find_preset(model) else model
        tokenizer = interview.text("tokenizer", question, default, partial(answer_checks.check_tokenizer, model))
        settings |= {"model_name": model, "tokenizer_path": tokenizer}
    settings |= _ask_for_text(interview) if job in _RATES else _ask_for_rows(interview, job)
    settings["hardware"] = interview.choice("hardware", "Where will it run?", HARDWARE)
    if problem := answer_checks.hardware_problem(settings["hardware"]):
        notice(f"The config is for another host, since it cannot run on this one: {problem}")
    rate = _RATES.get(job) or float(read_config(JOB_TEMPLATES / f"{job}.yml")["learning_rate"])
    return settings | {"num_epoch": 1, "learning_rate": rate, "checkpoint_period": 500}


def _ask_for_text(interview: "Interview") -> dict[str, Any]:
    from maxdeck.cli.wizards import answer_checks

    text_fields = cache(answer_checks.text_fields)
    data = interview.text("data", _WHICH_DATA, "python-stdlib", text_fields)
    if (fields := text_fields(data)) and ("text" not in fields or interview.given["column"]):
        column = interview.choice("column", "Which field holds the text?", fields)
        return {"dataset_path": data, "train_data_columns": [column]}
    if interview.given["column"]:
        notice("--column has no effect: plain text has no fields.")
    return {"dataset_path": data}


def _ask_for_rows(interview: "Interview", job: str) -> dict[str, Any]:
    from maxdeck.cli.wizards import answer_checks
    from maxdeck.engine.config.values import listed

    columns = listed(interview.text("column", "", "", str)) if interview.given["column"] else []
    data = interview.text("data", _WHICH_DATA, _USUAL_FILES[job], partial(answer_checks.check_rows, job, columns))
    return {"dataset_path": data} | ({"train_data_columns": columns} if columns else {})


def _commented(settings: dict[str, Any]) -> str:
    import yaml

    heading = "# `maxdeck config show FILE` lists every key, and `maxdeck config explain KEY` describes one.\n"
    lines = {key: yaml.safe_dump({key: value}, allow_unicode=True) for key, value in settings.items()}
    return "\n".join([heading, *(f"# {_COMMENTS[key]}\n{line}" for key, line in lines.items())])
