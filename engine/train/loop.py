"""Defines the one training loop, which every job kind runs with its own source of batches and its own objective."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from maxdeck.engine.data.loader.prefetch import BatchSource
from maxdeck.engine.errors import InputError, JobError, LoaderError
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.summary import PAUSED
from maxdeck.engine.text import with_finite_numbers
from maxdeck.engine.train.checkpointing import Occasion, Saver
from maxdeck.engine.train.control import Requests
from maxdeck.engine.train.evaluator import Evaluator
from maxdeck.engine.train.layer_monitor import LayerMonitor
from maxdeck.engine.train.metrics import MetricsLogger
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.step import Trainer, TrainState


class GaveUpError(JobError):
    """Reports that too many steps were skipped. `position` is the source's position after the last of them."""

    def __init__(self, text: str, position: dict[str, Any]) -> None:
        super().__init__(text)
        self.position = position


def steps_at(share: float, steps: int) -> int:
    """Returns the steps that are done once a run has reached this share of its length."""
    return max(1, round(share * steps))


@dataclass
class Loop:
    """Runs training steps, with evaluation, checkpoints, profiling and control requests between them."""

    steps: int
    trainer: Trainer
    frozen: Any
    source: BatchSource
    log: EventLog
    meter: MetricsLogger
    evaluator: Evaluator
    saver: Saver
    profiler: Profiler
    requests: Requests
    layer_monitor: LayerMonitor
    steer: Callable[["Loop", TrainState, int], TrainState]  # It may replace `steps`, `source` and the intervals.
    pause_at: float | None = None  # The share of the steps after which a sweep compares this run with the others.
    position: dict[str, Any] = field(default_factory=dict)  # That of the last step. The source may be ahead.

    def run(self, state: TrainState, batch: Any) -> tuple[TrainState, int]:
        """Trains from `batch` on, until `steps`, the end of the data or a stop. Returns the state and steps done."""
        if not self.trainer.compile_seconds:  # In a sweep, an earlier run may have compiled it.
            self.log.emit("state", state="compiling")
        train_step = self.trainer.compile_train_step(self.frozen, batch)
        self.profiler.program = train_step
        stop = self.requests.stop
        first = int(state.step)
        done = first
        self.layer_monitor.start(first, self.trainer.compile_seconds)
        try:
            if done == 0 and self.evaluator.is_due(0):
                self.evaluate(state, done)
            self.resume_steps()
            waited = 0.0
            while batch is not None and not stop.reason:
                if self.layer_monitor.is_due(done):
                    self.probe_layers(state, batch, done)
                if self.profiler.is_due(done):
                    self.switch_profiler(done)
                previous_position = self.position
                self.position = self.source.position()
                # The meter dispatches this step and then logs the previous one, so the devices never wait for the host.
                dispatch = partial(train_step, state, self.frozen, batch)
                state = self.meter.step(done, dispatch, **self.data_metrics(waited))
                self.check_skipped(previous_position)
                done += 1
                self.between_steps(state, done)
                state = self.steer(self, state, done)
                if done == self.steps or self.evaluator.key_that_stops:
                    batch = None
                elif not stop.reason:
                    batch, waited = self.next_batch(state)
            self.flush_metrics()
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
        """Evaluates, polls for requests and saves, if any of those is due after `done` steps."""
        is_paused = self.pause_at is not None and done >= steps_at(self.pause_at, self.steps)
        if self.evaluator.is_due(done) or is_paused:
            self.evaluate(state, done)
            self.resume_steps()
        is_last = done == self.steps or bool(self.evaluator.key_that_stops)
        is_best = self.saver.config.load_best_checkpoint and self.evaluator.best_step == done
        saves = self.requests.poll(done - 1, self.saver.automatic_request(), is_last=is_last)
        if is_paused and not is_last:
            self.requests.stop.reason = self.requests.stop.reason or PAUSED
        if self.saver.is_due(done - 1) or any(not request.is_timed for request in saves):
            if self.saver.config.ranks_by_evaluation:
                self.evaluate(state, done)
            self.save(state, done - 1, "midway")
        elif is_best:
            self.save(state, done - 1, "midway" if is_last else "best")
        elif saves and not is_last and not self.requests.stop.reason:
            self.save(state, done - 1, "timed")
        elif self.saver.is_due_locally(done - 1) and not is_last:
            self.save(state, done - 1, "local")

    def next_batch(self, state: TrainState) -> tuple[Any, float]:
        """Returns the next batch, and the seconds for which the devices were idle while it was read."""
        if self.source.is_ready():
            return self.source.next(state), 0.0
        self.meter.flush()
        asked = time.perf_counter()
        return self.source.next(state), time.perf_counter() - asked

    def data_metrics(self, waited: float) -> dict[str, Any]:
        """Returns the data's metrics for a step's event. `waited` is the time spent waiting for its batch."""
        epoch = self.position.get("epoch", 0)
        logged = self.position.get("logged", {})
        return {"data_seconds": 0.0, self.source.waits_for: waited, "epoch": epoch, **logged}

    def evaluate(self, state: TrainState, done: int) -> None:
        """Evaluates the state, unless that has already been done at this step."""
        if self.evaluator.is_pending(done):
            self.meter.flush()
            self.evaluator.run(state, done)

    def save(self, state: TrainState, step: int, occasion: Occasion) -> None:
        """Saves a checkpoint of the state after `step`, if checkpointing is on."""
        self.flush_metrics()  # Raises on a NaN, which must not be saved.
        self.saver.follow_folder()
        if self.saver.config.enable_checkpointing:
            self.log.emit("state", state="saving")
            metrics = {"loss": self.meter.last_loss, "eval_loss": self.evaluator.losses.get(step + 1)}
            record = {"metrics": with_finite_numbers(metrics, lambda _: None), **self.evaluator.history.record()}
            self.saver.save(step, state, self.position, record, [*self.meter.recent], occasion)
        if occasion != "last":
            self.resume_steps()

    def flush_metrics(self) -> None:
        """Waits for the last step and logs it. It raises if that step's loss or the skipped steps end the run."""
        self.meter.flush()
        self.check_skipped(self.position)

    def check_skipped(self, position: dict[str, Any]) -> None:
        """Gives up if too many steps were skipped. Every host must have logged the step that led to `position`."""
        (step, count) = self.meter.recently_skipped
        config = self.trainer.recovery
        if count > config.most_skipped:
            cause = f"By step {step}, {count} of the last {config.skip_step_interval} were skipped"
            raise GaveUpError(f"{cause}, over max_skipped_steps={config.most_skipped}", position)

    def probe_layers(self, state: TrainState, batch: Any, done: int) -> None:
        """Measures the next step layer by layer, once the devices are idle."""
        self.flush_metrics()
        self.layer_monitor.run(state, batch, done, self.steps - done, self.meter.usual_seconds)
        self.resume_steps()

    def switch_profiler(self, done: int) -> None:
        """Starts or ends a trace, once the devices are idle."""
        self.meter.flush()
        self.log.emit("state", state="profiling")
        self.profiler.switch(done)
        self.resume_steps()

    def resume_steps(self) -> None:
        """Logs that training continues, and keeps the pause out of the next step's time."""
        self.log.emit("state", state="training")
        self.meter.restart_clock()
