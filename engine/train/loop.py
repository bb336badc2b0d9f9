"""The one training loop. A job is a source of batches plus an objective."""

import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax

from maxdeck.engine.config.schema import RunConfig
from maxdeck.engine.data.feed import Source
from maxdeck.engine.errors import InputError, JobError, LoaderError
from maxdeck.engine.parallel import hosts
from maxdeck.engine.runs.control import Inbox, Request
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.mirror import Mirror
from maxdeck.engine.train.meter import Meter
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.saver import Occasion, Saver
from maxdeck.engine.train.signals import StopRequest
from maxdeck.engine.train.step import Trainer, TrainState


class GaveUpError(JobError):
    """Too many steps were skipped. `position` is the source's after the last of them."""

    def __init__(self, text: str, position: dict[str, Any]) -> None:
        super().__init__(text)
        self.position = position


@dataclass
class Loop:
    config: RunConfig
    trainer: Trainer
    source: Source
    held_out: Callable[[TrainState], Iterable[Any]]  # For each batch, what `Trainer.eval_step` gives.
    log: EventLog
    meter: Meter
    saver: Saver
    profiler: Profiler
    signalled: StopRequest  # This host's own.
    inbox: Inbox
    mirror: Mirror | None = None
    frozen: Any = None
    eval_losses: dict[int, float] = field(default_factory=dict)  # The latest, by the steps done.
    trained_position: dict[str, Any] = field(default_factory=dict)  # The source may be a batch ahead of it.

    @cached_property
    def stop(self) -> StopRequest:
        """With several hosts, a signal counts only once all have heard of it."""
        return self.signalled if hosts.count() == 1 else StopRequest()

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, int]:
        """Trains from `batch` on, until `steps`, the end of the data, or a stop. Returns the steps done too."""
        train_step = self.compile(batch)
        first = done = int(state.step)
        try:
            if done == 0:
                self.evaluate(state, done)
            self.resume_steps()
            waited = 0.0
            while batch is not None and not self.stop.reason:
                if self.profiler.is_due(done):
                    self.switch_profiler(done)
                before, self.trained_position = self.trained_position, self.source.position()
                data = {
                    "data_seconds": 0.0,
                    self.source.waits_for: waited,
                    "epoch": self.trained_position.get("epoch", 0),
                    **self.trained_position.get("logged", {}),
                }
                state = self.meter.step(done, partial(train_step, state, self.frozen, batch), **data)
                self.check_skipped(before)
                done += 1
                if self.is_evaluation_due(done):
                    self.evaluate(state, done)
                    self.resume_steps()
                if self.heed_requests(done - 1) or self.saver.is_due(done - 1):
                    if self.saver.config.ranks_by_evaluation:
                        self.evaluate(state, done)
                    self.save(state, done - 1, "midway")
                elif self.saver.is_due_locally(done - 1) and done != self.config.steps:
                    self.save(state, done - 1, "local")
                if done == self.config.steps:
                    batch = None
                elif not self.stop.reason:
                    batch, waited = self.next_batch(state)
            self.settle()
            self.profiler.finish(done)
            if batch is None:
                self.evaluate(state, done)
            if done > first and (self.stop.reason or self.saver.is_due_at_end()):
                self.save(state, done - 1, "last")
        except (InputError, LoaderError):  # A bad row must not cost the steps before it.
            if done > first:
                self.save(state, done - 1, "last")
            raise
        finally:
            self.profiler.finish(done)
            self.saver.wait()
        return state, done

    def compile(self, batch: Any) -> jax.stages.Compiled:
        self.log.emit("state", state="compiling")
        return self.trainer.compile_train_step(self.frozen, batch)

    def next_batch(self, state: TrainState) -> tuple[Any, float]:
        """Also the seconds for which the devices had nothing to do."""
        if self.source.is_ready():
            return self.source.next(state), 0.0
        self.meter.flush()
        asked = time.perf_counter()
        return self.source.next(state), time.perf_counter() - asked

    def settle(self) -> None:
        self.meter.flush()
        self.check_skipped(self.trained_position)

    def check_skipped(self, position: dict[str, Any]) -> None:
        """Only at points where every host has logged the same step, which led to `position`."""
        (step, count), config = self.meter.recently_skipped, self.trainer.recovery
        if count > config.most_skipped:
            told = f"By step {step}, {count} of the last {config.skip_step_interval} were skipped"
            raise GaveUpError(f"{told}, over max_skipped_steps={config.most_skipped}", position)

    def heed_requests(self, step: int) -> bool:
        """True if one of them is to save."""
        self.log.raise_if_displaced()
        if self.mirror:
            self.mirror.raise_if_lost()
        requests = self.agree(self.inbox.take() + [Request("save", is_retry=True)] * self.saver.wants_another_try())
        for action, steps, is_retry in requests:
            if not is_retry:
                self.log.emit("request", action=action, step=step)
            if action == "stop":
                self.stop.reason = self.stop.reason or "requested"
            elif action == "profile":
                self.profiler.request(steps)
        return any(request.action == "save" for request in requests)

    def agree(self, requests: list[Request]) -> list[Request]:
        """Shares the requests and the signals, so that every host acts on them at the same step."""
        number = self.signalled.signal_number
        heard = hosts.exchange((requests, number) if requests or number else None).values()
        for theirs in filter(None, (theirs for _, theirs in heard)):
            self.stop.note_signal(theirs)
        return [Request(*request) for asked, _ in heard for request in asked]

    def switch_profiler(self, done: int) -> None:
        self.meter.flush()
        self.log.emit("state", state="profiling")
        self.profiler.switch(done)
        self.resume_steps()

    def resume_steps(self) -> None:
        self.log.emit("state", state="training")
        self.meter.restart_clock()

    def save(self, state: TrainState, step: int, occasion: Occasion) -> None:
        self.settle()  # Raises on a NaN, which must not be saved.
        if self.saver.config.enable_checkpointing:
            self.log.raise_if_displaced(is_saving=True)
            self.log.emit("state", state="saving")
            metrics = {"loss": self.meter.last_loss, "eval_loss": self.eval_losses.get(step + 1)}
            self.saver.save(step, state, self.trained_position, metrics, occasion)
        if occasion != "last":
            self.resume_steps()

    def is_evaluation_due(self, done: int) -> bool:
        return self.eval_interval > 0 and done % self.eval_interval == 0

    def evaluate(self, state: TrainState, done: int) -> None:
        if self.eval_interval <= 0 or done in self.eval_losses:
            return
        self.meter.flush()
        self.log.emit("state", state="evaluating")
        started = time.perf_counter()
        totals = None
        for found in self.held_out(state):
            self.agree([])
            if self.stop.reason:
                return
            found = jax.tree.map(float, found)
            totals = found if totals is None else jax.tree.map(operator.add, totals, found)
        if totals:
            sums, counts, averaged = totals
            self.eval_losses = {done: sum(total / max(counts[term], 1) for term, total in sums.items())}
            means = {name: total / max(count, 1) for name, (total, count) in averaged.items()}
            self.log.emit(
                "eval", step=done, loss=self.eval_losses[done], **means, seconds=time.perf_counter() - started
            )

    @property
    def eval_interval(self) -> int:
        return self.config.eval_interval or -1
