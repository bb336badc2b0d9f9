"""Judges a job's rewards before it trains: by the model's own completions, and by made-up ones that should lose."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.rl.episodes import Episode
from maxdeck.engine.rl.groups import Group
from maxdeck.engine.rl.math_answers import ANSWER_CLOSE, ANSWER_OPEN
from maxdeck.engine.rl.prompts import Prompt
from maxdeck.engine.rl.rewards import Rewards

_FILLER = "Let me think about this carefully, step by step, and consider every part of it. "
_LAZY_PROBES = {"empty": "An empty answer", "copied": "A copy of the prompt", "long": "A long answer that says nothing"}
_MARGIN = 1e-6


def judge(groups: Sequence[Group], rewards: Rewards, tokenizer: Tokenizer, most_tokens: int) -> dict[str, Any]:
    """Returns the rehearsal's report, as `--json` prints it."""
    episodes = [episode for group in groups for episode in group.episodes]
    probes = _probe_rewards([group.episodes[0].prompt for group in groups], rewards, tokenizer, most_tokens)
    sampled = np.array([_mean(group.rewards) for group in groups])
    report: dict[str, Any] = {
        "prompts": len(groups),
        "completions": len(episodes),
        "informative_prompts": sum(not group.has_equal_rewards for group in groups),
        "truncated": sum(episode.is_truncated for episode in episodes),
        "failed": sum(bool(episode.error) for episode in episodes),
        "reward": _mean(sampled),
        "rewards": {name: _mean(np.ravel([group.scores[name] for group in groups])) for name in rewards.functions},
        "probes": {name: _mean(values) for name, values in probes.items()},
    }
    problems = _reward_problems(groups, sampled, probes)
    if report["truncated"] > len(episodes) / 2:
        problems["truncated"] = "Most completions are cut off. Raise max_target_length, or max_turns."
    if report["failed"] > len(episodes) / 10:
        first = next(episode for episode in episodes if episode.error)
        problems["failing"] = (
            f"Over a tenth of the episodes fail. The first is for {first.prompt.where}: {first.error}."
        )
    return report | {"problems": problems}


def _reward_problems(groups: Sequence[Group], sampled: np.ndarray, probes: dict[str, np.ndarray]) -> dict[str, str]:
    problems = {}
    if all(group.has_equal_rewards for group in groups):
        if all(
            np.ptp(_scored(each)) < _MARGIN for each in np.array([sampled, *probes.values()]).T if _scored(each).size
        ):
            problems["constant"] = "Every answer to a prompt gets the same reward, even an empty or a right one."
        else:
            problems["no signal"] = (
                "No prompt's completions differ in reward, so nothing would be learned. Use prompts that this model "
                "sometimes solves, raise num_generations, or give partial credit."
            )
    right, wrong = probes["right"], probes["wrong"]
    if _is_usual(right < wrong - _MARGIN, right + wrong):
        problems["inverted"] = "A wrong answer earns more than the right one. Check the reward's sign."
    for name, label in _LAZY_PROBES.items():
        beats_the_model = _is_usual(probes[name] > sampled + _MARGIN, probes[name] + sampled)
        equals_right = _is_usual((probes[name] > right - _MARGIN) & (right > wrong + _MARGIN), probes[name] + right)
        if beats_the_model or equals_right:
            rival = "as much as the right answer" if equals_right else "more than the model's own completions"
            problems.setdefault("gameable", f"{label} earns {rival}, so the model may learn to give that.")
    return problems


def _probe_rewards(
    prompts: Sequence[Prompt], rewards: Rewards, tokenizer: Tokenizer, most_tokens: int
) -> dict[str, np.ndarray]:
    """Returns each kind of made-up answer's reward on each prompt, or NaN where it has none."""

    def reward_of(texts: Sequence[str | None]) -> np.ndarray:
        pairs = zip(prompts, texts, strict=True)
        episodes = [Episode(x, text or "", tokenizer.encode(text or "")) for x, text in pairs]
        totals = rewards.totals(rewards.tolerantly(episodes))
        return np.where([text is None for text in texts], np.nan, totals)

    answers = [_as_text(prompt.answer) for prompt in prompts]
    others = [answer and next((x for x in answers if x and x != answer), "-987654") for answer in answers]
    filler = tokenizer.decode(tokenizer.encode(_FILLER * most_tokens)[:most_tokens])
    found = {
        "empty": reward_of([""] * len(prompts)),
        "copied": reward_of([x.given if isinstance(x.given, str) else str(x.given[-1]["content"]) for x in prompts]),
        "long": reward_of([filler] * len(prompts)),
    }
    # The reward may ask for any of the usual ways to mark an answer. The one that it tells apart best counts.
    forms = ("%s", f"{ANSWER_OPEN}%s{ANSWER_CLOSE}", "\\boxed{%s}", "#### %s")
    pairs = [[reward_of([x and form % x for x in each]) for each in (answers, others)] for form in forms]
    right, wrong = max(pairs, key=lambda pair: np.nansum(np.abs(pair[0] - pair[1])))
    return found | {"right": right, "wrong": wrong}


def _as_text(answer: Any) -> str | None:
    first = answer[0] if isinstance(answer, list) and answer else answer
    return None if first is None or first == "" else str(first)


def _is_usual(holds: np.ndarray, values: np.ndarray) -> bool:
    """Returns whether something holds for over half of the prompts on which `values` is not NaN."""
    return bool(2 * holds.sum() > _scored(values).size)


def _scored(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _mean(values: np.ndarray) -> float:
    return float(_scored(values).mean()) if _scored(values).size else np.nan
