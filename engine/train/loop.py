"""The one training loop. A job is a source of batches plus an objective."""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from maxdeck.engine.data.loader.prefetch import Source
from maxdeck.engine.errors import InputError, JobError, LoaderError
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.train.checkpointing import Occasion, Saver
from maxdeck.engine.train.control import Requests
from maxdeck.engine.train.evaluator import Evaluator
from maxdeck.engine.train.metrics import Meter
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.step import Trainer, TrainState


class GaveUpError(JobError):
    """Too many steps were skipped. `position` is the source's after the last of them."""

    def __init__(self, text: str, position: dict[str, Any]) -> None:
        super().__init__(text)
        self.position = position


@dataclass
class Loop:
    steps: int
    trainer: Trainer
    frozen: Any
    source: Source
    log: EventLog
    meter: Meter
    evaluator: Evaluator
    saver: Saver
    profiler: Profiler
    requests: Requests
    position: dict[str, Any] = field(default_factory=dict)  # As trained on. The source may be a batch ahead.

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, int]:
        """Trains from `batch` on, until `steps`, the end of the data, or a stop. Returns the steps done too."""
        self.log.emit("state", state="compiling")
        train_step = self.trainer.compile_train_step(self.frozen, batch)
        stop = self.requests.stop
        first = done = int(state.step)
        try:
            if done == 0:
                self.evaluate(state, done)
            self.resume_steps()
            waited = 0.0
            while batch is not None and not stop.reason:
                if self.profiler.is_due(done):
                    self.switch_profiler(done)
                before = self.position
                self.position = self.source.position()
                state = self.meter.step(done, partial(train_step, state, self.frozen, batch), **self.of_data(waited))
                self.check_skipped(before)
                done += 1
                self.between_steps(state, done)
                if done == self.steps:
                    batch = None
                elif not stop.reason:
                    batch, waited = self.next_batch(state)
            self.settle()
            self.profiler.finish(done)
            if batch is None:
                self.evaluate(state, done)
            if done > first and (stop.reason or self.saver.is_due_at_end()):
                self.save(state, done - 1, "last")
            self.saver.follow_folder()
        except (InputError, LoaderError):  # A bad row must not cost the steps before it.
            if done > first:
                self.save(state, done - 1, "last")
            raise
        finally:
            self.profiler.finish(done)
            self.saver.wait()
        return state, done

    def between_steps(self, state: TrainState, done: int) -> None:
        if self.evaluator.is_due(done):
            self.evaluate(state, done)
            self.resume_steps()
        saves = self.requests.poll(done - 1, self.saver.automatic_request())
        if self.saver.is_due(done - 1) or any(not request.is_timed for request in saves):
            if self.saver.config.ranks_by_evaluation:
                self.evaluate(state, done)
            self.save(state, done - 1, "midway")
        elif saves and done != self.steps and not self.requests.stop.reason:
            self.save(state, done - 1, "timed")
        elif self.saver.is_due_locally(done - 1) and done != self.steps:
            self.save(state, done - 1, "local")

    def next_batch(self, state: TrainState) -> tuple[Any, float]:
        """Also the seconds for which the devices had nothing to do."""
        if self.source.is_ready():
            return self.source.next(state), 0.0
        self.meter.flush()
        asked = time.perf_counter()
        return self.source.next(state), time.perf_counter() - asked

    def of_data(self, waited: float) -> dict[str, Any]:
        epoch = self.position.get("epoch", 0)
        logged = self.position.get("logged", {})
        return {"data_seconds": 0.0, self.source.waits_for: waited, "epoch": epoch, **logged}

    def evaluate(self, state: TrainState, done: int) -> None:
        if self.evaluator.lacks(done):
            self.meter.flush()
            self.evaluator.run(state, done)

    def save(self, state: TrainState, step: int, occasion: Occasion) -> None:
        self.settle()  # Raises on a NaN, which must not be saved.
        self.saver.follow_folder()
        if self.saver.config.enable_checkpointing:
            self.log.emit("state", state="saving")
            metrics = {"loss": self.meter.last_loss, "eval_loss": self.evaluator.losses.get(step + 1)}
            self.saver.save(step, state, self.position, metrics, [*self.meter.recent], occasion)
        if occasion != "last":
            self.resume_steps()

    def settle(self) -> None:
        self.meter.flush()
        self.check_skipped(self.position)

    def check_skipped(self, position: dict[str, Any]) -> None:
        """Only at points where every host has logged the same step, which led to `position`."""
        (step, count) = self.meter.recently_skipped
        config = self.trainer.recovery
        if count > config.most_skipped:
            told = f"By step {step}, {count} of the last {config.skip_step_interval} were skipped"
            raise GaveUpError(f"{told}, over max_skipped_steps={config.most_skipped}", position)

    def switch_profiler(self, done: int) -> None:
        self.meter.flush()
        self.log.emit("state", state="profiling")
        self.profiler.switch(done)
        self.resume_steps()

    def resume_steps(self) -> None:
        self.log.emit("state", state="training")
        self.meter.restart_clock()
