"""Computes the evaluation loss between training steps."""

import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax

from maxdeck.engine.config.resolved import ResolvedRunConfig
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.early_stopping import LossHistory
from maxdeck.engine.train.step import TrainState


@dataclass
class Evaluator:
    """Runs evaluations, and logs each as an event."""

    config: ResolvedRunConfig  # With an eval_interval below 1, there are no evaluations.
    evaluate: Callable[[TrainState], Iterable[Any]]  # It yields a `Trainer.eval_step` result per batch.
    log: EventLog
    is_stopping: Callable[[], bool]
    history: LossHistory
    log_samples: Callable[[TrainState, int], None]
    best_step: int | None = None  # The steps done at this attempt's best scheduled evaluation.
    losses: dict[int, float] = field(default_factory=dict)  # The latest, by the steps done.

    def is_due(self, done: int) -> bool:
        """Returns whether eval_interval asks for an evaluation after so many steps."""
        since_start = done - self.config.eval_start_step
        return self.config.eval_interval > 0 and since_start >= 0 and since_start % self.config.eval_interval == 0

    @property
    def key_that_stops(self) -> str | None:
        """Returns the key by which the evaluations so far finish the run, if they do."""
        return self.history.key_that_stops(self.config)

    def is_pending(self, done: int) -> bool:
        """Returns whether evaluation is on and has not yet run after so many steps."""
        return self.config.eval_interval > 0 and done not in self.losses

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
            # Others do not count, so that a pause or a requested save does not change when the run ends.
            is_scheduled = done > 0 and self.is_due(done)
            if is_scheduled and self.history.add(self.losses[done], self.config.early_stopping_threshold):
                self.best_step = done
        self.log_samples(state, done)


def _added(totals: Any, found: Any) -> Any:
    """Fetches a batch's results, and adds them to the totals. Either may be None."""
    if found is None:
        return totals
    for value in jax.tree.leaves(found):
        if isinstance(value, jax.Array):
            hosts.wait_for_devices(value)
    found = jax.tree.map(float, found)
    return found if totals is None else jax.tree.map(operator.add, totals, found)
