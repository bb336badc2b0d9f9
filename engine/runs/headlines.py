"""Chooses a run's headline metrics, which are the ones that say how its kind of job is going."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

# A log that does not name its headline metrics gets the first of these whose leading metric it holds.
_INFERRED = (("reward", "completion_tokens", "kl"), ("margin", "accuracy", "loss"))
_DEFAULT = ("loss",)


class Headline(NamedTuple):
    """Holds the name of a run's most important metric, and its latest value if there is one."""

    name: str
    value: float | None


def headline_metrics(named: Sequence[str], logged: Collection[str]) -> tuple[str, ...]:
    """Returns the `named` metrics that are among the `logged` ones, or all of them if none is logged yet."""
    wanted = named or next((names for names in _INFERRED if names[0] in logged), _DEFAULT)
    return tuple(name for name in wanted if name in logged) or tuple(wanted)
