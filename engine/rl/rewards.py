"""Scores completions with the built-in rewards or the user's functions, which are called as TRL calls them."""

import ast
import asyncio
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, first_line, short_list
from maxdeck.engine.rl.advantages import totals
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.rl.episodes import Episode
from maxdeck.engine.rl.math_answers import ANSWER_CLOSE, ANSWER_OPEN, is_right
from maxdeck.engine.rl.prompts import Prompt
from maxdeck.engine.rl.time_limit import TimeLimitExceeded, time_limit
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import call_by_name, run_file

Reward = Callable[..., Any]
SAMPLE_COMPLETION = "<think>One and one.</think> <answer>2</answer>"  # For checks before there is a model.
ENVIRONMENT = "environment"
REWARD_MODEL = "reward_model"
_TAGS = ("<reasoning>", "</reasoning>", ANSWER_OPEN, ANSWER_CLOSE)  # MaxText asks for these.
_TRIES_BEFORE_GIVING_UP = 4
_MEASURES_ACCURACY = re.compile("accura|correct")


def right_answer(completions: list[str], answer: list[Any], tmvp_config: Any) -> list[float | None]:
    """Gives 1 for a right final answer and 0 for a wrong one by default, or None for a row without a reference."""

    def score(text: str, reference: Any) -> float:
        if is_right(text, reference):
            return float(tmvp_config.reward_exact_answer)
        is_marked = ANSWER_OPEN in text or "\\boxed" in text  # The keys' names are MaxText's, and so is their use.
        return float(tmvp_config.penalty_incorrect_format if is_marked else tmvp_config.penalty_incorrect_answer)

    return [None if x is None else score(text, x) for text, x in zip(completions, answer, strict=True)]


def tagged_answer(completions: list[str], tmvp_config: Any) -> list[float]:
    """Gives 0.1 by default to a completion that has one pair of answer tags, and ends with it."""

    def score(text: str) -> float:
        is_exact = text.count(ANSWER_OPEN) == text.count(ANSWER_CLOSE) == 1 and text.rstrip().endswith(ANSWER_CLOSE)
        single_tags = sum(text.count(tag) == 1 for tag in _TAGS)
        return float(
            is_exact * tmvp_config.reward_exact_format_match
            + single_tags * tmvp_config.reward_partial_format_match
            + (len(_TAGS) - single_tags) * tmvp_config.penalty_incorrect_format
        )

    return [*map(score, completions)]


def from_environment(environment_rewards: list[float | None]) -> list[float | None]:
    """Gives what the environment gave."""
    return environment_rewards


def from_reward_model(reward_model_scores: list[float | None]) -> list[float | None]:
    """Gives the reward model's score."""
    return reward_model_scores


BUILT_IN: dict[str, Reward] = {"math": right_answer, "format": tagged_answer}


def _takes_completions(value: Any) -> bool:
    with suppress(ValueError, TypeError):
        parameters = inspect.signature(value).parameters
        return not inspect.isclass(value) and not parameters.keys().isdisjoint(("completions", "completion_ids"))
    return False


def reward_functions(config: Config, has_environment: bool) -> dict[str, Reward]:
    """Returns the job's reward functions by name. By default an imported one counts, unless the file calls it."""
    offered = {}
    own = []
    path = config.section(RlConfig).reward_functions_path
    if path:
        module = run_file(local_path(path), f"reward_functions_path={path}")
        offered = {name: x for name, x in vars(module).items() if name[0] != "_" and _takes_completions(x)}
        names = (node for node in ast.walk(ast.parse(local_path(path).read_bytes())) if isinstance(node, ast.Name))
        helpers = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        defined = {name for name, x in offered.items() if inspect.isfunction(x) and x.__module__ == module.__name__}
        own = [name for name in offered if name in defined or name not in helpers] or [*offered]
        if not own:
            raise InputError(f"reward_functions_path={path} defines no function that takes `completions`.")
    others: dict[str, Reward] = {ENVIRONMENT: from_environment} if has_environment else {}
    if config.section(RlConfig).reward_model_path:
        others[REWARD_MODEL] = from_reward_model
    own += others
    known = BUILT_IN | offered | others
    if unknown := [name for name in config.section(RlConfig).reward_functions if name not in known]:
        raise InputError(f"In reward_functions, {unknown[0]} is not one of {short_list(known, 12)}.")
    defaults = BUILT_IN if config.kind.learns_from_rewards else {}
    return {name: known[name] for name in config.section(RlConfig).reward_functions or own or defaults}


class _WatchedText(str):
    """Records whether a function reads a completion as messages, as in `completion[0]["content"]`."""

    keys: list[str]

    def _like(self, text: str) -> "_WatchedText":
        watched = _WatchedText(text)
        watched.keys = self.keys
        return watched

    def __getitem__(self, index: Any) -> str:
        return self.get(index) if isinstance(index, str) else self._like(super().__getitem__(index))

    def __iter__(self) -> Iterator[str]:
        return map(self._like, super().__iter__())

    def get(self, key: str, default: Any = None) -> str:
        self.keys.append(key)
        raise TypeError("a text has no keys")


class Rewards:
    """Calls a job's reward functions. It first tries each on `sample`, to learn whether it takes texts or messages."""

    def __init__(
        self,
        config: Config,
        sample: Sequence[Prompt],
        sample_ids: Sequence[int],
        has_environment: bool = False,
        reward_model: Callable[[Sequence[Episode]], list[float]] | None = None,
    ) -> None:
        self._reward_model = reward_model
        self.functions = reward_functions(config, has_environment)
        self._config = config
        self._weights = config.section(RlConfig).reward_weights or (1.0,) * len(self.functions)
        if len(self._weights) != len(self.functions):
            names = ", ".join(self.functions)
            raise InputError(f"reward_weights has {len(self._weights)} number(s). Give one for each of {names}.")
        self.max_steps = config.run.steps
        self._settings = SimpleNamespace(**config.flat())
        self._step = 0
        self._loop = asyncio.Runner()  # One loop for the run, since an async client is bound to its first.
        self.require_answers(sample)
        built_in = (*BUILT_IN.values(), from_environment, from_reward_model)
        own = [name for name, function in self.functions.items() if function not in built_in]
        self._taking_messages = {name for name in own if self._takes_messages(name, sample[:4], [*sample_ids])}

    def describe(self) -> str:
        """Returns the sentence that says what the reward consists of."""
        pairs = zip(self._weights, self.functions, strict=True)
        return f"The reward is the sum of {', '.join(name if x == 1 else f'{x:g} * {name}' for x, name in pairs)}."

    def totals(self, scores: np.ndarray) -> np.ndarray:
        """Returns the rewards for scores [..., functions]."""
        return totals(scores, np.array(self._weights))

    @property
    def accuracy_function(self) -> str | None:
        """Returns the function that decides whether a completion is right, whatever the order in their file."""
        if "math" in self.functions:
            return "math"
        if by_name := sorted(name for name in self.functions if _MEASURES_ACCURACY.search(name.lower())):
            return by_name[0]
        is_order_meant = self._config.section(RlConfig).reward_functions or len(self.functions) == 1
        first = next(iter(self.functions))
        return first if is_order_meant and first != REWARD_MODEL else None

    def are_right(self, scores: np.ndarray) -> np.ndarray:
        """Returns which of the accuracy function's scores mean a right answer."""
        is_built_in = self.functions[self.accuracy_function or ""] is right_answer
        return np.asarray(scores >= (self._settings.reward_exact_answer if is_built_in else 1))

    def __call__(self, episodes: Sequence[Episode], step: int = 0) -> np.ndarray:
        """Returns the scores as [episodes, functions], with NaN where a function gave None. A failure raises."""
        scores = self.tolerantly(episodes, step)
        if failed := next((episode for episode in episodes if episode.error), None):
            raise failure_of(failed)
        return scores

    def tolerantly(self, episodes: Sequence[Episode], step: int = 0) -> np.ndarray:
        """Returns the scores, with a row of NaN for an episode that has failed, or on which a function now fails."""
        self._step = step
        if not self._config.section(RlConfig).reward_functions_path:
            self.require_answers([episode.prompt for episode in episodes])
        if self._reward_model:
            finished = [episode for episode in episodes if not episode.error]
            for episode, score in zip(finished, self._reward_model(finished), strict=True):
                episode.reward_model_score = score
        scores = np.full((len(episodes), len(self.functions)), np.nan)
        for column, name in enumerate(self.functions):
            if rows := [row for row, episode in enumerate(episodes) if not episode.error]:
                scores[rows, column] = self._scores(name, [episodes[row] for row in rows])
        scores[[bool(episode.error) for episode in episodes]] = np.nan
        return scores

    def require_answers(self, prompts: Sequence[Prompt]) -> None:
        """Refuses prompts without a reference for the math reward. Beside custom rewards, some may lack one."""
        lacking = [prompt for prompt in prompts if prompt.answer is None]
        is_allowed = self._config.section(RlConfig).reward_functions_path and len(lacking) < len(prompts)
        if lacking and not is_allowed and right_answer in self.functions.values():
            raise InputError(
                f"{lacking[0].where}: the math reward needs a field named answer, not only "
                f"{short_list(lacking[0].row)}. Map it with row_template, or name your own rewards in "
                "reward_functions_path."
            )

    def _takes_messages(self, name: str, prompts: Sequence[Prompt], sample_ids: list[int]) -> bool:
        watched = _WatchedText(SAMPLE_COMPLETION)
        watched.keys = []
        with suppress(Exception, TimeLimitExceeded):  # The user's code raises what it likes.
            self._call(name, [Episode(x, watched, sample_ids) for x in prompts], as_messages=False)
            return bool(watched.keys)
        with suppress(Exception, TimeLimitExceeded):
            self._call(name, [Episode(x, SAMPLE_COMPLETION, sample_ids) for x in prompts], as_messages=True)
            return True
        return bool(watched.keys)

    def _call(self, name: str, episodes: Sequence[Episode], *, as_messages: bool) -> list[float]:
        prompts = [episode.prompt for episode in episodes]
        function = self.functions[name]
        names = dict.fromkeys(field for prompt in prompts for field in prompt.row)
        arguments: dict[str, Any] = {field: [x.row.get(field) for x in prompts] for field in names}
        if function is right_answer or "answer" not in arguments:
            arguments["answer"] = [prompt.answer for prompt in prompts]
        arguments |= {
            "prompts": [x.given_messages if as_messages else x.given for x in prompts],
            "completions": [x.turns if as_messages else x.text for x in episodes],
            "completion_ids": [[*episode.tokens] for episode in episodes],
            "environments": [episode.environment for episode in episodes],
            "environment_rewards": [episode.environment_reward for episode in episodes],
            "reward_model_scores": [episode.reward_model_score for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=self._step, max_steps=self.max_steps),
            "tmvp_config": self._settings,
        }
        arguments |= dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
        with time_limit(self._config.section(RlConfig).reward_timeout_seconds):
            scores = call_by_name(function, arguments)
            scores = [*(self._loop.run(scores) if inspect.iscoroutine(scores) else scores)]
        if len(scores) != len(episodes) or not all(x is None or math.isfinite(x) for x in scores):
            raise ValueError("it should return a finite number, or None, for each completion")
        return [math.nan if x is None else float(x) for x in scores]

    def _scores(self, name: str, episodes: Sequence[Episode]) -> list[float]:
        """Returns one function's scores. If it fails, it is tried on each episode, and then on those that passed."""
        try:
            return self._call(name, episodes, as_messages=name in self._taking_messages)
        except (Exception, TimeLimitExceeded) as error:  # The user's code raises what it likes.
            cause = f"({type(error).__name__}: {first_line(error)})"
            is_too_slow = isinstance(error, TimeLimitExceeded)
        if len(episodes) == 1:
            episodes[0].error = f"the reward {name} failed on {episodes[0].text[:80]!r} {cause}"
            return [math.nan]
        alone = self._scores_alone(name, episodes, is_too_slow=is_too_slow)
        passed = [episode for episode in episodes if not episode.error]
        if len(passed) == len(episodes):  # Such as a connection that was lost for a moment.
            return alone if is_too_slow else self._again(name, episodes, cause)
        scores = np.full(len(episodes), np.nan)
        has_passed = [not episode.error for episode in episodes]
        scores[has_passed] = self._scores(name, passed) if passed else []  # A function may compare its completions.
        return scores.tolist()

    def _scores_alone(self, name: str, episodes: Sequence[Episode], *, is_too_slow: bool) -> list[float]:
        """Scores each episode by itself. After a timeout, it gives up if a few from across the batch all fail too."""
        first_tries = episodes[:: -(-len(episodes) // _TRIES_BEFORE_GIVING_UP)] if is_too_slow else []
        scores = {episode: self._scores(name, [episode])[0] for episode in first_tries}
        if 0 < len(first_tries) < len(episodes) and all(episode.error for episode in first_tries):
            raise failure_of(first_tries[0])
        return [scores[x] if x in scores else self._scores(name, [x])[0] for x in episodes]

    def _again(self, name: str, episodes: Sequence[Episode], cause: str) -> list[float]:
        try:
            return self._call(name, episodes, as_messages=name in self._taking_messages)
        except (Exception, TimeLimitExceeded) as error:
            raise InputError(
                f"{episodes[0].prompt.where}: the reward {name} failed on this row and {len(episodes) - 1} others "
                f"together {cause}. Fix it, and run the same command again."
            ) from error


def failure_of(episode: Episode) -> InputError:
    """Returns the error that stops a job for a failed episode."""
    return InputError(f"{episode.prompt.where}: {episode.error}. Fix it or the row, and run the same command again.")
