"""Computes the evaluation loss between training steps."""

import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.step import TrainState


@dataclass
class Evaluator:
    """Runs evaluations, and logs each as an event."""

    interval: int  # Below 1, there are no evaluations.
    evaluate: Callable[[TrainState], Iterable[Any]]  # It yields a `Trainer.eval_step` result per batch.
    log: EventLog
    is_stopping: Callable[[], bool]
    losses: dict[int, float] = field(default_factory=dict)  # The latest, by the steps done.

    def is_due(self, done: int) -> bool:
        """Returns whether eval_interval asks for an evaluation after so many steps."""
        return self.interval > 0 and done % self.interval == 0

    def is_pending(self, done: int) -> bool:
        """Returns whether evaluation is on and has not yet run after so many steps."""
        return self.interval > 0 and done not in self.losses

    def run(self, state: TrainState, done: int) -> None:
        """Evaluates the state and logs the result. If the job is asked to stop, it returns without logging."""
        self.log.emit("state", state="evaluating")
        started = time.perf_counter()
        totals = None
        pending = None
        for found in self.evaluate(state):
            if self.is_stopping():
                return
            totals = _added(totals, pending)  # It waits for the previous batch, while the devices work on this one.
            pending = found
        totals = _added(totals, pending)
        if totals:
            sums, counts, averaged = totals
            self.losses = {done: sum(total / max(counts[term], 1) for term, total in sums.items())}
            means = {name: total / max(count, 1) for name, (total, count) in averaged.items()}
            self.log.emit("eval", step=done, loss=self.losses[done], **means, seconds=time.perf_counter() - started)


def _added(totals: Any, found: Any) -> Any:
    """Fetches a batch's results, and adds them to the totals. Either may be None."""
    if found is None:
        return totals
    for value in jax.tree.leaves(found):
        if isinstance(value, jax.Array):
            hosts.wait_for_devices(value)
    found = jax.tree.map(float, found)
    return found if totals is None else jax.tree.map(operator.add, totals, found)
