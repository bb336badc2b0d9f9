"""Defines the questions that set up a job, and turns their answers into a config file. It needs no JAX.

`maxdeck init` asks them one by one, and the new-job screen shows them as a form. Every answer is text.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import yaml

from maxdeck.engine.config.architecture import find_preset
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.lora import LEARNING_RATE_FACTOR, lora_learning_rate
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.config.show import template_settings
from maxdeck.engine.config.sources import is_secret
from maxdeck.engine.config.values import as_text, listed, typed
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.text import figure, one_line

Answers = Mapping[str, str]  # By the name of the question, which is also init's flag.


@dataclass(frozen=True)
class JobChoice:
    """Describes one answer to "What kind of job?"."""

    description: str
    row: str  # An example of its data.
    template: str = ""  # The built-in config that selects the job kind.
    learning_rate: str = ""  # The default, if there is no template to give one.
    usual_data: str = "python-stdlib"
    is_from_scratch: bool = False  # Whether the model gives only a shape, and no weights.
    has_rewards: bool = False
    telling_field: str = ""  # Rows with this field are most likely for this job.

    @property
    def template_settings(self) -> dict[str, Any]:
        """Returns the keys that the job's template sets."""
        return _read_template(self.template) if self.template else {}


_TEXT_ROW = '{"text": "Any text. A plain text file works too."}'
JOBS = {
    "finetune": JobChoice(
        "go on training a published model on your text", _TEXT_ROW, learning_rate="3e-5", telling_field="text"
    ),
    "pretrain": JobChoice("train a model from random weights", _TEXT_ROW, learning_rate="3e-4", is_from_scratch=True),
    "sft": JobChoice(
        "fine-tune a model on conversations",
        '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}',
        template="sft",
        usual_data="chats.jsonl",
    ),
    "dpo": JobChoice(
        "teach a model to prefer some answers",
        '{"prompt": "Hi", "chosen": "Hello!", "rejected": "Go away."}',
        template="dpo",
        usual_data="pairs.jsonl",
        telling_field="chosen",
    ),
    "rl": JobChoice(
        "teach a model from rewards",
        '{"question": "What is 6 times 7?", "answer": "42"}',
        template="rl",
        usual_data="questions.jsonl",
        has_rewards=True,
    ),
}
USUAL_JOB = "sft"
HARDWARE = {"auto": "whatever the host has", "tpu": "a TPU VM", "gpu": "NVIDIA GPUs", "cpu": "no accelerator"}
REWARDS = {
    "math,format": "the sum of the next two",
    "math": "1 for the right final answer",
    "format": "0.1 for ending with one pair of <answer> tags",
}
TRAINING_QUESTIONS = ("lora", "length", "epochs", "learning-rate", "rewards")
NO_LORA = "off"
LORA_RANKS = ("8", "16", "32", "64")
NEW_JOB_SETTINGS = {"checkpoint_period": "500"}  # A new job gets these without a question.
_HEADING = "# `maxdeck config show FILE` lists every key, and `maxdeck config explain KEY` describes one.\n"
_COMMENTS = {  # Other keys get their description.
    "base_config": "The job's built-in template.",
    "load_parameters_path": "The weights to start from. They give the shape and the tokenizer too.",
    "model_name": "The shape. `maxdeck models` lists the presets.",
    "tokenizer_path": "A Hugging Face id or folder, or bytes.",
    "dataset_path": "A file, folder or glob, or a mixture of them. A relative path starts where maxdeck is run.",
    "train_data_columns": "The fields of a row that are read.",
    "hardware": "tpu, gpu, cpu or auto. The batch size, dtype and mesh follow from it.",
    "num_epoch": "Passes over the data. Or set steps.",
    "learning_rate": "The peak, after a warm-up of a tenth of the run.",
    "checkpoint_period": "Steps between checkpoints. Ctrl-C saves too, and the same command resumes.",
    "run_name": "The name of the run's folder.",
}


@dataclass(frozen=True)
class Question:
    """Holds one question. `keys` are the config keys that its answer sets, and `choices` describes the usual ones."""

    name: str
    label: str
    text: str
    keys: tuple[str, ...]
    default: str = ""
    choices: Mapping[str, str] = field(default_factory=dict)


@cache
def _read_template(name: str) -> dict[str, Any]:
    return template_settings(name)


def questions(answers: Answers) -> dict[str, Question]:
    """Returns the questions in order, by name. Which there are, and their defaults, depend on the answers so far."""
    jobs = {name: job.description for name, job in JOBS.items()}
    job = JOBS[answers.get("job") or next(iter(JOBS))]
    asked = [Question("job", "job", "What kind of job?", (), next(iter(JOBS)), jobs), *_model_questions(job, answers)]
    text = "Which data? A file, folder or glob."
    asked.append(Question("data", "data", text, ("dataset_path",), job.usual_data))
    text = "Which fields of a row are read? Usual names are found without this. Put commas between several."
    asked.append(Question("column", "data fields", text, ("train_data_columns",)))
    asked.append(Question("hardware", "hardware", "Where will it run?", ("hardware",), "auto", HARDWARE))
    return {question.name: question for question in (*asked, *_training_questions(job, answers))}


def _model_questions(job: JobChoice, answers: Answers) -> list[Question]:
    if not job.is_from_scratch:
        text = "Which model? A Hugging Face id, a folder or a run."
        return [Question("model", "model", text, ("load_parameters_path",), "HuggingFaceTB/SmolLM2-135M-Instruct")]
    text = "Which shape? A preset, or a Hugging Face id."
    model = Question("model", "model", text, ("model_name",), "openai-community/gpt2")
    shape = answers.get("model") or model.default
    text = "Which tokenizer? A Hugging Face id, a folder, or bytes."
    default = "bytes" if is_preset(shape) else shape
    return [model, Question("tokenizer", "tokenizer", text, ("tokenizer_path",), default)]


def _training_questions(job: JobChoice, answers: Answers) -> list[Question]:
    asked = []
    rate = job.learning_rate or job.template_settings["learning_rate"]
    rank = answers.get("lora") or NO_LORA
    if not job.is_from_scratch:
        ranks = sorted({*LORA_RANKS, rank} - {NO_LORA}, key=lambda text: (len(text), text))
        choices = {NO_LORA: "train all of the weights"}
        choices |= {each: f"freeze the weights, and train an adapter of rank {each}" for each in ranks}
        asked.append(Question("lora", "LoRA rank", "Use LoRA?", ("lora_rank", "enable_lora"), NO_LORA, choices))
        if rank != NO_LORA:
            rate = figure(lora_learning_rate(float(rate)))
    text = "How many tokens in a row? auto is 2,048, or the model's context length if that is less."
    length = job.template_settings.get("max_target_length", "auto")
    asked.append(Question("length", "length", text, ("max_target_length",), length))
    text = "How many passes over the data? Setting steps overrides this."
    asked.append(Question("epochs", "epochs", text, ("num_epoch",), "1"))
    text = f"Which peak learning rate? With LoRA, the default is {LEARNING_RATE_FACTOR} times as high."
    asked.append(Question("learning-rate", "learning rate", text, ("learning_rate",), rate))
    if job.has_rewards:
        text = "Which rewards? math, format, both, or a Python file of reward functions."
        keys = ("reward_functions_path", "reward_functions")
        asked.append(Question("rewards", "rewards", text, keys, next(iter(REWARDS))))
    return asked


def likely_job(fields: Collection[str]) -> str:
    """Returns the job that rows with these fields are most likely for. It is only the first answer to a question."""
    by_field = (name for name, job in JOBS.items() if job.telling_field in fields)
    return next(by_field, USUAL_JOB) if fields else next(iter(JOBS))


def is_preset(model: str) -> bool:
    """Returns whether a name is a preset's, which gives a shape and no weights."""
    return bool(model) and find_preset(model) is not None


def settings_for(question: Question, answer: str) -> dict[str, str]:
    """Returns the config keys that one answer sets. An empty answer sets none."""
    if not answer:
        return {}
    if question.name == "job":
        # With a suffix, a file of the same name beside the config would be read in the template's place.
        return {"base_config": JOBS[answer].template} if JOBS[answer].template else {}
    if question.name == "lora":
        return {} if answer == NO_LORA else {"enable_lora": "true", "lora_rank": answer}
    if question.name == "rewards":
        return {"reward_functions_path" if answer.endswith(".py") else "reward_functions": answer}
    return {question.keys[0]: answer}


def settings_of(answers: Answers) -> dict[str, str]:
    """Returns the config keys that the answers set."""
    asked = questions(answers).values()
    return {key: value for each in asked for key, value in settings_for(each, answers.get(each.name, "")).items()}


def check_training_answer(question: Question, answer: str) -> None:
    """Raises an InputError for a bad answer to one of the `TRAINING_QUESTIONS`."""
    settings = settings_for(question, answer)
    if "reward_functions_path" in settings and not local_path(answer).is_file():
        raise InputError(f"{answer} is not a file. Name a Python file of reward functions; see docs/rl.md.")
    if "reward_functions" in settings and not {*listed(answer)} <= REWARDS.keys():
        raise InputError(f"{answer} is not math, format, math,format or a file whose name ends in .py.")
    if question.name != "rewards":
        merge_settings({}, settings)


def answers_of(settings: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the answers that repeat a run, and the keys that no question covers.

    `settings` are the run's keys that differ from the defaults. So a key that the job's template or a question would
    change is given its default, unless it is among them.
    """
    given = {key: setting_text(x) for key, x in settings.items() if not is_secret(key) and key != "run_name"}
    name = _job_of(given)
    answers = {"job": name}
    for key, value in JOBS[name].template_settings.items():
        given.setdefault(key, default_text(key))
        if typed(given[key]) == typed(value) and key not in ("max_target_length", "learning_rate"):
            del given[key]
    for question in questions(answers).values():
        if question.name == "lora":
            has_lora = typed(given.pop("enable_lora", "false"))
            answers["lora"] = given.pop("lora_rank", default_text("lora_rank")) if has_lora else NO_LORA
        elif key := next((key for key in question.keys if key in given), ""):
            answers[question.name] = given.pop(key)
        elif question.name in ("length", "epochs", "learning-rate"):
            answers[question.name] = default_text(question.keys[0])
    return answers, given


def _job_of(settings: Mapping[str, str]) -> str:
    """Returns the job whose template the settings agree with, or else the job on text that fits them."""
    for name, job in JOBS.items():
        switches = [key for key, value in job.template_settings.items() if typed(value) is True]
        if switches and all(typed(settings.get(key, "")) is True for key in switches):
            return name
    has_weights = bool(settings.get("load_parameters_path"))
    return next(name for name, job in JOBS.items() if not job.template and job.is_from_scratch != has_weights)


def setting_text(value: Any) -> str:
    """Returns a key's value as it would be typed after `key=`."""
    if value is None:
        return "auto"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | tuple) else str(as_text(value))


def default_text(key: str) -> str:
    """Returns a key's default as it would be typed after `key=`."""
    return setting_text(FIELDS[key].default)


def config_text(settings: Mapping[str, str], *, has_comments: bool = True) -> str:
    """Returns the text of a config file. It refuses an access token, whichever key holds it."""
    parts = [_HEADING] if has_comments else []
    for key, text in settings.items():
        if is_secret(key) or without_tokens(text) != text:
            raise InputError(f"{key} holds an access token, which is never written to a config. Set HF_TOKEN instead.")
        line = yaml.safe_dump({key: _yaml_value(key, text)}, allow_unicode=True, sort_keys=False, width=120)
        comment = _COMMENTS.get(key) or (FIELDS[key].description if key in FIELDS else "")
        parts.append(f"# {one_line(comment)}\n{line}" if has_comments and comment else line)
    return ("\n" if has_comments else "").join(parts)


def _yaml_value(key: str, text: str) -> Any:
    """Returns a value that reads back as the text does, and that YAML writes without needless quotes."""
    with suppress(ValueError, RecursionError):
        if text.startswith(("[", "{")) and not (key in FIELDS and FIELDS[key].annotation is str):
            return json.loads(text)
        if (value := typed(text)) is not None and as_text(value) == text:
            return value
    return text
