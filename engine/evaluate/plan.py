"""What an evaluation is asked, and its results in the forms that they are shown and stored in. Needs no JAX."""

from collections.abc import Iterator
from dataclasses import dataclass

Results = dict[str, dict[str, float]]  # By task or file, then by metric.
_NO_SCORES = ("tokens", "window")


@dataclass(frozen=True)
class Plan:
    tasks: list[str]
    texts: list[str]
    include_paths: list[str]
    num_fewshot: int | None
    limit: int | None
    apply_chat_template: bool
    runs_unsafe_code: bool


def with_errors(results: Results) -> Iterator[tuple[str, str, float, float | None]]:
    """Each task, metric, value and standard error."""
    for task, metrics in results.items():
        for name, value in metrics.items():
            metric, comma, answer_filter = name.partition(",")
            if not metric.endswith("_stderr"):
                yield task, name, value, metrics.get(f"{metric}_stderr{comma}{answer_filter}")


def as_scores(results: Results) -> dict[str, float]:
    return {f"{task}/{name}": value for task, name, value, _ in with_errors(results) if name not in _NO_SCORES}
