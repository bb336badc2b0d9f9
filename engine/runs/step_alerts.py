"""Raises alerts from the sequence of logged steps. The rules that look at the present state are in health.py.

These spike rules only warn, on the host and afterwards, from the median and the median absolute deviation. They are
separate from `train/spike_guard.py`, which skips updates inside the compiled step by MaxText's mean-and-sigma rule.
"""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from maxdeck.engine.runs.event_text import describe_program
from maxdeck.engine.runs.records import Alert, Name, Record
from maxdeck.engine.text import figure

WINDOW = 64
_REFRESH = 16  # Medians are slow, and move slowly.
_KEPT = 100
_ROLLOUT_METRICS = ("entropy", "completion_tokens", "reward", "equal_rewards")


class StepTime(NamedTuple):
    """Holds one step's duration, and how much of it was spent waiting for data."""

    step_seconds: float
    data_seconds: float


class MetricBaseline(Record):
    """Tracks the median and the scaled median absolute deviation of a metric's latest values."""

    values: list[float] = []
    usual: float | None = None
    deviation: float = 0.0

    def learn(self, value: float) -> None:
        """Adds a value, and every few values recomputes the statistics."""
        self.values.append(value)
        if len(self.values) >= 2 * _REFRESH and len(self.values) % _REFRESH == 0:
            del self.values[:-WINDOW]
            self.usual = usual = statistics.median(self.values)
            self.deviation = 1.4826 * statistics.median(abs(seen - usual) for seen in self.values)


class RolloutTrends(Record):
    """Compares the means of RL's metrics over its latest steps with their means over its first ones."""

    first: dict[str, float] = {}
    latest: list[dict[str, float]] = []

    def problems(self, values: Mapping[str, float]) -> Iterator[tuple[str, str, str]]:
        """Adds a step. Every few steps, it yields the rule, the text and the advice of each problem."""
        if all(math.isfinite(values.get(name, math.nan)) for name in _ROLLOUT_METRICS):
            self.latest.append({name: values[name] for name in _ROLLOUT_METRICS})
        if len(self.latest) < _REFRESH:
            return
        now = {name: statistics.fmean(step[name] for step in self.latest) for name in _ROLLOUT_METRICS}
        self.latest = []
        first = self.first = self.first or now
        if now["entropy"] < 0.1 * first["entropy"]:
            text = f"The entropy fell from {figure(first['entropy'])} to {figure(now['entropy'])}."
            advice = "Unless the task is solved, lower learning_rate, or raise epsilon_high or entropy_coef."
            yield "entropy collapse", text, advice
        has_improved = now["reward"] > first["reward"] + 0.1 * abs(first["reward"])
        if now["completion_tokens"] > 2 * first["completion_tokens"] and not has_improved:
            lengths = f"{first['completion_tokens']:.0f} to {now['completion_tokens']:.0f}"
            advice = "Read them with `maxdeck runs rollouts --sort length`. loss_algo=dr-grpo has no bias to length."
            yield "growing length", f"Completions grew from {lengths} tokens, and the reward did not rise.", advice
        if now["equal_rewards"] > 0.9:
            text = f"In {now['equal_rewards']:.0%} of the groups all rewards are equal, so they teach nothing."
            advice = "The prompts are too easy or too hard. Change them, or set dynamic_sampling_rounds."
            yield "equal rewards", text, advice


class IncidentDetector(Record):
    """Watches steps and compiles for incidents, such as loss spikes. It is stored in the summary."""

    incidents: list[Alert] = []
    loss: MetricBaseline = MetricBaseline()
    grad_norm: MetricBaseline = MetricBaseline()
    rollouts: RolloutTrends = RolloutTrends()
    pace: list[StepTime] = []
    compiled_at: dict[Name, list[int]] = {}
    last_seen: dict[str, int] = {}  # The latest step at which each rule held.

    def restart(self, step: int) -> None:
        """Forgets the statistics, and the incidents from `step` on."""
        self.incidents = [incident for incident in self.incidents if (incident.step or 0) < step]
        self.loss = MetricBaseline()
        self.grad_norm = MetricBaseline()
        self.rollouts = RolloutTrends(first=self.rollouts.first if step >= _REFRESH else {})
        self.pace = []
        self.compiled_at = {}
        self.last_seen = {}

    def see_step(self, step: int, values: Mapping[str, float]) -> None:
        """Checks one step's metrics for skips, non-finite values and spikes."""
        seconds = values.get("step_seconds", -1)
        if 0 <= seconds < 2**32:
            self.pace.append(StepTime(seconds, min(seconds, max(0, values.get("data_seconds", 0)))))
            del self.pace[:-WINDOW]
        if "entropy" in values:
            for rule, text, advice in self.rollouts.problems(values):
                self._raise(rule, step, text, advice)
        loss = values.get("loss")
        norm = values.get("grad_norm")
        if values.get("skipped"):
            advice = "The weights are as they were."
            self._raise("skipped step", step, f"Step {step} was skipped.", advice)
            return
        for name, value in (("loss", loss), ("gradient norm", norm)):
            if value is not None and not math.isfinite(value):
                advice = "Resume with a lower learning_rate, a longer warm-up, or dtype=float32."
                self._raise("nan", step, f"The {name} is {value} at step {step}.", advice)
                return
        if loss is not None:
            usual = self.loss.usual
            if usual is not None and loss > usual + max(8 * self.loss.deviation, 0.1 * abs(usual), 0.1):
                advice = "If it stays up, lower learning_rate."
                text = f"The loss jumped to {figure(loss)} at step {step}, from about {figure(usual)}."
                self._raise("loss spike", step, text, advice)
            self.loss.learn(loss)
        if norm is not None:
            usual = self.grad_norm.usual
            if usual is not None and norm > max(10 * usual, 1):
                advice = "Keep gradient_clipping_threshold on. If it recurs, lower learning_rate or adam_b2."
                text = f"The gradient norm jumped to {figure(norm)} at step {step}, from about {figure(usual)}."
                self._raise("gradient blow-up", step, text, advice)
            self.grad_norm.learn(norm)

    def see_compile(self, step: int, name: str) -> None:
        """Notes a compile, and alerts on one at a third step. Several at one step, as in a save, count once."""
        if name not in self.compiled_at and len(self.compiled_at) >= _KEPT:
            return
        steps = self.compiled_at[name] = sorted({*self.compiled_at.get(name, ()), step})[-3:]
        if len(steps) == 3:
            advice = (
                "Its inputs change shape or type. Pad them to one size; JAX_EXPLAIN_CACHE_MISSES=1 names the cause."
            )
            text = f"{describe_program(name).capitalize()} was compiled at steps {', '.join(map(str, steps))}."
            self._raise("recompiling", step, text, advice)

    def _raise(self, rule: str, step: int, text: str, advice: str) -> None:
        is_new = step - self.last_seen.get(rule, -WINDOW) >= WINDOW  # One incident for a bad stretch.
        self.last_seen[rule] = step
        if is_new:
            alert = Alert(rule=rule, level="error" if rule == "nan" else "warning", text=text, advice=advice, step=step)
            self.incidents = [*self.incidents[1 - _KEPT :], alert]
