"""Finds lm-evaluation-harness tasks, built in or in local files, and runs them."""

import os
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from maxdeck.engine.errors import InputError, did_you_mean, first_line, short_list
from maxdeck.engine.evaluate.evaluated_model import EvaluatedModel
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path

_HARNESS_SEED = 1234  # The harness's default, which picks the few-shot examples.


@dataclass(frozen=True)
class Tasks:
    """Holds loaded harness tasks, and the options to run them with."""

    loaded: dict[str, Any]
    limit: int | None
    applies_chat_template: bool
    runs_unsafe_code: bool

    def scores(self, model: EvaluatedModel) -> dict[str, dict[str, float]]:
        """Returns the scores by task or group, then by metric. A metric's filter, if any, follows a comma."""
        from lm_eval.evaluator import evaluate

        from maxdeck.engine.evaluate.harness_model import HarnessModel

        with _harness_environment():
            for task in self.loaded["tasks"].values():
                task.set_fewshot_seed(_HARNESS_SEED)
            chat = dict.fromkeys(("apply_chat_template", "fewshot_as_multiturn"), self.applies_chat_template)
            options = {"limit": self.limit, "log_samples": False, "confirm_run_unsafe_code": self.runs_unsafe_code}
            results = evaluate(lm=HarnessModel(model), task_dict=self.loaded, **chat, **options)["results"]
        return {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in metrics.items()
                if "," in name and isinstance(value, int | float | np.number)
            }
            for task, metrics in results.items()
        }


@contextmanager
def _harness_environment() -> Iterator[None]:
    """Sets the harness's default seeds, and sends what it prints to stderr."""
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # It would fork, which JAX's threads do not survive.
    random.seed(0)
    np.random.seed(_HARNESS_SEED)
    with redirect_stdout(sys.stderr):
        yield


def _is_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def load_tasks(names: Sequence[str], folders: Sequence[str], shots: int | None, runs_unsafe_code: bool) -> Any:
    """Loads tasks and their data, downloading it if needed, so that a mistake shows before the model loads."""
    from lm_eval.tasks import TaskManager

    files = {name: local_path(name) for name in names if _is_file(name)}
    paths = [local_path(folder) for folder in folders]
    if missing := [*(x for x in files.values() if not x.is_file()), *(x for x in paths if not x.is_dir())]:
        raise InputError(
            f"{missing[0]} was not found. --tasks takes names and YAML files, and --include-path a folder."
        )
    with _harness_environment():
        manager = TaskManager(include_path=paths, include_defaults=False)  # Listing built-in tasks takes seconds.
        if any(name not in manager.all_subtasks and not _is_one_task(name) for name in names):
            manager = TaskManager(include_path=paths)
        wanted = [str(path) for path in files.values()]
        for name in (name for name in names if name not in files):
            matches = manager.match_tasks([name])
            if not matches:
                hint = did_you_mean(name, manager.all_tasks)
                raise InputError(f"There is no task {name}.{hint} `lm_eval ls tasks` lists them.")
            wanted += matches
        try:
            loaded = manager.load(list(dict.fromkeys(wanted)))
        except Exception as error:  # A task's file, templates and data each fail in their own way.
            raise InputError(f"Cannot load {short_list(names)}: {_cause(error)}") from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not runs_unsafe_code:
            raise InputError(f"{name} runs the code that the model writes. To allow it, add --confirm-run-unsafe-code.")
        own = task.get_config("num_fewshot")
        if shots and own == 0:
            notice(f"--num-fewshot has no effect on {name}, which is defined without examples.")
        keeps_own = shots is None or own == 0
        task.set_config("num_fewshot", (own or 0) if keeps_own else shots)
    return loaded


def _cause(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1} of {error.problem_mark.name} is not valid YAML: {error.problem}."
    raised_in = traceback.extract_tb(error.__traceback__)[-1].name
    if not str(error) and raised_in.startswith("doc_to_"):  # The harness's error for these keys has no message.
        return f"{raised_in} is missing or empty. Give it a column's name or a template."
    return f"{type(error).__name__}: {first_line(error)}"


def _is_one_task(name: str) -> bool:
    """Returns whether a name is a YAML file of one task. A group's file may list built-in tasks."""
    return _is_file(name) and b"group" not in local_path(name).read_bytes()
