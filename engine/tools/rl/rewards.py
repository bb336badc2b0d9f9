"""Scores for completions: two built in, or the user's own functions. Every pattern here takes linear time."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.prompts import Prompt
from maxdeck.engine.errors import InputError, first_line, some
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import call_by_name, run_file

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d++(?:,\d{3}(?!\d))*+(?:\.\d++)?|\.\d++)(?:/\d++)?")
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_OPEN, _CLOSE = "<answer>", "</answer>"


def _marked(text: str) -> str | None:
    if _OPEN in text:
        return text.rpartition(_OPEN)[2].partition(_CLOSE)[0]
    if "\\boxed{" in text:
        rest = text.rpartition("\\boxed{")[2]
        depths = np.cumsum([(letter == "{") - (letter == "}") for letter in rest + "}" * (len(rest) + 1)])
        return rest[: int(np.argmax(depths < 0))]
    return text.rpartition("####")[2] if "####" in text else None


def final_answer(text: str, *, is_whole: bool = False) -> Fraction | str:
    """What is in the last answer tag or box, or after ####. Else the last number, unless the text `is_whole`."""
    text = _FRACTION.sub(r"\1/\2", text)
    if (found := _marked(text)) is None:
        found = text if is_whole else next(reversed(_NUMBER.findall(text)), text)
    plain = "".join(found.replace("\\$", "").replace("$", "").split()).removesuffix(".")
    with suppress(ValueError, ZeroDivisionError):
        if _NUMBER.fullmatch(plain):
            return Fraction(plain.replace(",", ""))
    return plain.lower()


def right_answer(completions: list[str], answer: list[Any] | None = None) -> list[float | None]:
    if answer is None:
        raise ValueError("the row has no field named answer")
    pairs = zip(completions, answer, strict=True)
    return [None if x is None else final_answer(text) == final_answer(str(x), is_whole=True) for text, x in pairs]


def tagged_answer(completions: list[str]) -> list[float]:
    return [0.1 * (x.count(_OPEN) == x.count(_CLOSE) == 1 and x.rstrip().endswith(_CLOSE)) for x in completions]


BUILT_IN: dict[str, Callable[..., Any]] = {"math": right_answer, "format": tagged_answer}


def reward_functions(config: Config) -> dict[str, Callable[..., Any]]:
    own, path = {}, config.rl.reward_functions_path
    if path:
        module = run_file(local_path(path), f"reward_functions_path={path}")
        defined = {
            name: x for name, x in vars(module).items() if inspect.isfunction(x) and x.__module__ == module.__name__
        }
        own = {
            name: x
            for name, x in defined.items()
            if "completions" in inspect.signature(x).parameters and name[0] != "_"
        }
        if not own:
            raise InputError(f"reward_functions_path={path} defines no function that takes `completions`.")
    known = BUILT_IN | own
    if unknown := [name for name in config.rl.reward_functions if name not in known]:
        raise InputError(f"In reward_functions, {unknown[0]} is not one of {some(known, 12)}.")
    return {name: known[name] for name in config.rl.reward_functions or own or BUILT_IN}


class Rewards:
    def __init__(self, config: Config) -> None:
        self.functions, self._settings = reward_functions(config), SimpleNamespace(**config.flat())

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> np.ndarray:
        """[completions, functions], with NaN where one gave None."""
        return np.array([self._of(name, prompts, completions) for name in self.functions], np.float64).T

    def _of(self, name: str, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[float]:
        names = dict.fromkeys(field for prompt in prompts for field in prompt.row)
        fields = {field: [x.row.get(field) for x in prompts] for field in names}
        given = {"prompts": [x.given for x in prompts], "completions": [*completions], "tmvp_config": self._settings}
        try:
            scores = [*call_by_name(self.functions[name], fields | given)]
            if len(scores) != len(completions) or not all(x is None or math.isfinite(x) for x in scores):
                raise ValueError("it should return a finite number, or None, for each completion")
        except Exception as error:  # The user's code raises what it likes.
            for prompt, completion in zip(prompts, completions, strict=True) if len(prompts) > 1 else ():
                self._of(name, [prompt], [completion])  # To find the row.
            where = (
                f"on {completions[0][:80]!r}"
                if len(prompts) == 1
                else f"on this row and {len(prompts) - 1} others together"
            )
            raise InputError(
                f"{prompts[0].where}: the reward {name} failed {where} ({type(error).__name__}: {first_line(error)}). "
                "Mend it or the row, and run the same command again."
            ) from error
        return [math.nan if x is None else float(x) for x in scores]


def totals(scores: np.ndarray) -> np.ndarray:
    """NaN for a completion that no function scored."""
    return np.where(np.isnan(scores).all(-1), np.nan, np.nansum(scores, -1))


def advantages(rewards: np.ndarray) -> np.ndarray:
    """Of [prompts, generations], in each group's standard deviations. What has no reward has none."""
    known = np.maximum((is_known := ~np.isnan(rewards)).sum(-1, keepdims=True), 1)
    leads = np.where(is_known, rewards - np.nansum(rewards, -1, keepdims=True) / known, 0)
    return leads / (np.sqrt(np.square(leads).sum(-1, keepdims=True) / np.maximum(known - 1, 1)) + 1e-4)
