"""Describes what an evaluation runs, and formats its results for display and storage. It needs no JAX."""

from collections.abc import Iterator
from dataclasses import dataclass

EvalResults = dict[str, dict[str, float]]  # By task or file, then by metric.
_NOT_SCORES = ("tokens", "window")


@dataclass(frozen=True)
class EvalPlan:
    """Holds the options of `maxdeck eval`. `texts` are the files or globs given to --perplexity."""

    tasks: list[str]
    texts: list[str]
    include_paths: list[str]
    num_fewshot: int | None
    limit: int | None
    apply_chat_template: bool
    runs_unsafe_code: bool


def with_errors(results: EvalResults) -> Iterator[tuple[str, str, float, float | None]]:
    """Yields each result as its task, metric, value and standard error, which may be None."""
    for task, metrics in results.items():
        for name, value in metrics.items():
            metric, comma, answer_filter = name.partition(",")
            if not metric.endswith("_stderr"):
                yield task, name, value, metrics.get(f"{metric}_stderr{comma}{answer_filter}")


def as_scores(results: EvalResults) -> dict[str, float]:
    """Flattens results to the "task/metric" names that a run's log stores."""
    return {f"{task}/{name}": value for task, name, value, _ in with_errors(results) if name not in _NOT_SCORES}
