"""Runs one set of tasks and texts on a model, or on one checkpoint after another."""

from collections.abc import Sequence

import jax

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.evaluate import perplexity
from maxdeck.engine.evaluate.evaluated_model import EvaluatedModel, ProgressCallback
from maxdeck.engine.evaluate.plan import EvalPlan, EvalResults
from maxdeck.engine.evaluate.tasks import Tasks, load_tasks
from maxdeck.engine.infer.loading import model_tokenizer, required_tokenizer


class Evaluation:
    """Loads the texts and tasks first, so that mistakes in them show early, and then the model."""

    def __init__(self, plan: EvalPlan, config: Config, devices: Sequence[jax.Device]) -> None:
        tokenizer = required_tokenizer(config) if plan.tasks else model_tokenizer(config)
        if plan.tasks and plan.apply_chat_template and not (tokenizer and tokenizer.has_chat_template):
            raise InputError("--apply-chat-template needs a model that has one. Remove it, or set tokenizer_path.")
        self._texts = {name: perplexity.read_texts(name, config, tokenizer, plan.limit) for name in plan.texts}
        self._window = perplexity.window_length(config)
        self._tasks = None
        if plan.tasks:
            loaded = load_tasks(plan.tasks, plan.include_paths, plan.num_fewshot, plan.runs_unsafe_code)
            self._tasks = Tasks(loaded, plan.limit, plan.apply_chat_template, plan.runs_unsafe_code)
        self.model = EvaluatedModel(config, devices, tokenizer)

    def results(self, progress: ProgressCallback) -> EvalResults:
        """Runs every task and text on the current weights, and returns the metrics."""
        self.model.progress = progress
        of_tasks = self._tasks.scores(self.model) if self._tasks else {}
        return of_tasks | {x: perplexity.perplexity(self.model, ids, self._window) for x, ids in self._texts.items()}
