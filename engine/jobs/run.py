"""Runs a training job: builds it, restores or creates its state, and hands both to the loop."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax

from maxdeck.engine import notices
from maxdeck.engine.checkpoints.manager.retention import pin
from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.distributed import whole_position
from maxdeck.engine.data.loader.prefetch import BatchSource
from maxdeck.engine.errors import DivergedError, InputError, JobError
from maxdeck.engine.formats.native import MaxdeckModel, read_record
from maxdeck.engine.jobs.build import build_job_on_all_hosts, training_mesh
from maxdeck.engine.jobs.custom_objective import with_objective
from maxdeck.engine.jobs.early_compile import start_compiling
from maxdeck.engine.jobs.initial_state import has_finished_unsaved, require_same_result, starting_state
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.memory_check import forecast_of, out_of_memory_explained
from maxdeck.engine.jobs.reporting import open_log
from maxdeck.engine.jobs.requested import record_request
from maxdeck.engine.jobs.samples import EvaluationSamples, log_final_sample
from maxdeck.engine.jobs.shared_work import SharedWork
from maxdeck.engine.jobs.steering import Steering, steered_command
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.parallel import hosts
from maxdeck.engine.plan.hardware import peak_tflops
from maxdeck.engine.runs.bucket_sync import BucketSync
from maxdeck.engine.runs.control import RequestInbox
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import Watcher
from maxdeck.engine.runs.notifications import notifying
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.train import spike_guard
from maxdeck.engine.train.checkpointing import Saver, require_saving_works
from maxdeck.engine.train.control import Requests
from maxdeck.engine.train.early_stopping import LossHistory
from maxdeck.engine.train.evaluator import Evaluator
from maxdeck.engine.train.layer_monitor import LayerMonitor
from maxdeck.engine.train.loop import GaveUpError, Loop, steps_at
from maxdeck.engine.train.metrics import MetricsLogger
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.relocator import Relocator
from maxdeck.engine.train.saved_state import with_history
from maxdeck.engine.train.signals import StopRequest, deferred_signals
from maxdeck.engine.train.step import TrainState


class Outcome(NamedTuple):
    """Describes how `train` ended."""

    run: RunFolder  # It differs from the job's first folder if that was moved or deleted.
    signal_number: int | None  # The signal that stopped the job, if one did.


class Rollback(NamedTuple):
    """Asks for a restart from the newest checkpoint, with the data that follows the skipped steps."""

    position: dict[str, Any]
    number: int  # It counts the run's rollbacks, from 1.


@dataclass(frozen=True)
class SweepStage:
    """Asks for the part of a run that comes before its sweep's next comparison."""

    pause_at: float  # The share of its steps after which the run is evaluated, and stopped unless that is all of them.
    shared: SharedWork
    signals: StopRequest = field(default_factory=StopRequest)  # It also records one that comes too late for this run.


def train(
    config: Config,
    run: RunFolder,
    devices: Sequence[jax.Device],
    watchers: Sequence[Watcher] = (),
    mirror: BucketSync | None = None,
    objective: Objective | None = None,
    stage: SweepStage | None = None,
) -> Outcome:
    """Trains or resumes a run. The caller must hold the run's lock."""
    with notifying(run) as notifier, contextlib.ExitStack() as locks:
        runner = _Runner(run, devices, [*watchers, notifier], mirror, objective, stage, locks)
        result = runner.attempt(config, None)
        while isinstance(result, Rollback):
            result = runner.attempt(config, result)
    return Outcome(runner.run, result)


@dataclass
class _Runner:
    """Holds what stays the same across a process's attempts at one run."""

    run: RunFolder
    devices: Sequence[jax.Device]
    watchers: Sequence[Watcher]
    mirror: BucketSync | None
    objective: Objective | None
    stage: SweepStage | None
    locks: contextlib.ExitStack
    inbox: RequestInbox | None = None  # It outlasts a rollback, with the requests that it holds.

    def move_to(self, run: RunFolder) -> None:
        """Follows the run to a new folder."""
        self.run = run

    def attempt(self, config: Config, rollback: Rollback | None) -> Rollback | int | None:
        """Sets the job up and trains it. Returns a rollback to make, or the signal that stopped it, or None."""
        run = self.run
        stage = self.stage
        early_notices = list[str]()
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.default_matmul_precision(config.compute.matmul_precision))
            # The log opens only once the first batch exists, so that a refused job leaves the run as it was.
            with notices.listening(early_notices.append):
                command = steered_command(config, run.local)
                job = build_job_on_all_hosts(command.config, run, training_mesh(config, self.devices))
                job = with_objective(job, self.objective)
                stack.enter_context(out_of_memory_explained(job))
                if hosts.from_first(hosts.is_first() and has_finished_unsaved(job, run)):
                    notice(f"{run.path} has already finished. Raise steps or choose another run_name to train again.")
                    return None
                job = job.kind.precompute(job)
                if stage:
                    stage.shared.share_tokens(job)
                source = job.kind.open_source(job)
                steering = stack.enter_context(contextlib.closing(Steering(command, job, source)))
                if not stage:  # A sweep's run may use an earlier run's step.
                    start_compiling(job)
                frozen = cache(job.load_frozen)
                state = starting_state(job, source, frozen)
                if rollback:
                    state = _apply_rollback(job, state, source, rollback)
                first_step = int(state.step)
                state = steering.rewind(state)
                steps = steering.job.config.run.steps
                if stage and steps_at(stage.pause_at, steps) <= first_step < steps:
                    return None
                history = _stored_loss_history(job, first_step)
                stopped_by = history.key_that_stops(job.config.run)
                samples = EvaluationSamples(job)
                batch = steering.source.next(state) if first_step < steps and not stopped_by else None
            if batch is not None:
                require_saving_works(job.config.checkpoint, job.trainer, run)
                signals = stack.enter_context(deferred_signals(stage.signals if stage else None))
                inbox = self.inbox = self.inbox or RequestInbox(run)
                record_request(run, config, job.config)
                log = stack.enter_context(open_log(job, run, first_step, self.watchers))
                for text in early_notices:
                    log.emit("notice", text=text)
                steering.log_resume(log, first_step)
                profiler = Profiler(job.config.reporting, first_step, log, partial(forecast_of, job))
                requests = Requests(signals, inbox, log, profiler, job.layout.mesh, self.mirror)
                log.periodic_tasks += [inbox.collect, requests.answer_ctrl_c]
                log.move_listeners += [inbox.move_to, self.move_to]
                _pin_timed_origins(job)
                relocator = Relocator(log, job.config, self.locks)
                loop = self.make_loop(steering, requests, relocator, frozen(), history, samples)
                return _run_loop(steering, loop, state, batch)
            if rollback:
                raise JobError("No data is left after the batches that the rollback skips. Raise num_epoch.")
            if job.own_checkpoints:
                require_same_result(job, run)
            if not job.local_checkpoints:
                _report_finished(job, run, first_step, stopped_by)
                return None
        # Only the hosts' own disks have the last checkpoint. Training again from an earlier one saves it in the run.
        return self.attempt(config.updated(local_checkpoint_directory="", local_checkpoint_period=0), None)

    def make_loop(
        self,
        steering: Steering,
        requests: Requests,
        relocator: Relocator,
        frozen: Arrays,
        history: LossHistory,
        samples: EvaluationSamples,
    ) -> Loop:
        """Returns the training loop with its metrics, evaluation and checkpointing."""
        job = steering.job
        source = steering.source
        config = job.config
        layout = job.layout
        log = requests.log
        meter = MetricsLogger(
            log, config.run, job.flops_per_token, layout.mesh.size, peak_tflops(layout.device.device_kind)
        )
        files = job.checkpoint_files() if config.checkpoint.enable_checkpointing else {}
        saver = Saver(config.checkpoint, job.trainer, job.checkpoint_record(), files, log, self.mirror, relocator)
        job.kind.attach_log(source, log)
        stage = self.stage
        trainer = stage.shared.trainer_for(job) if stage else job.trainer
        evaluation = job.kind.evaluation(replace(job, trainer=trainer), source, frozen)
        # A sweep ranks by evaluations that a resume would not repeat, so a signal waits for them.
        is_stopping = (lambda: False) if stage else requests.is_stopping
        evaluator = Evaluator(config.run, evaluation, log, is_stopping, history, partial(samples.log, log))
        steps = config.run.steps
        layers = LayerMonitor(config.reporting.layer_stats_interval, job.trainer, frozen, log)
        return Loop(
            steps,
            trainer,
            frozen,
            source,
            log,
            meter,
            evaluator,
            saver,
            requests.profiler,
            requests,
            layers,
            steering.steer,
            stage.pause_at if stage else None,
        )


def _run_loop(steering: Steering, loop: Loop, state: TrainState, batch: Any) -> Rollback | int | None:
    """Runs the loop, and logs how it ended."""
    stop = loop.requests.stop
    earlier_rollbacks = int(state.history.rollbacks) if state.history else 0
    try:
        state, done = loop.run(state, batch)
    except GaveUpError as error:
        loop.requests.put_back()
        return _plan_rollback(steering.job.config.recovery, error, earlier_rollbacks, may_continue=not stop.reason)
    job = steering.job
    config = job.config
    steps = loop.steps
    signal_number = stop.signal_number
    stopped_by = loop.evaluator.key_that_stops if done < steps else None
    if stop.reason and done < steps and not stopped_by:
        loop.log.emit("state", state="stopped", reason=stop.reason)
        return signal_number
    if stopped_by:
        notice(f"The run finishes after {done} of {steps} steps, by {stopped_by}={config.flat()[stopped_by]}.")
    elif done < steps:
        notice(f"The data ran out after {done} of {steps} steps, and num_epoch={config.data.num_epoch} stops here.")
    if config.run.final_sample_tokens and not stop.reason:
        log_final_sample(job, state, loop.log)
    loop.log.emit("state", state="done", reason=stopped_by or ("steps" if done == steps else "data"))
    return signal_number


def _plan_rollback(config: RecoveryConfig, cause: GaveUpError, earlier: int, *, may_continue: bool) -> Rollback:
    """Returns the next rollback, or fails the job if it has had max_rollbacks of them."""
    if earlier >= config.max_rollbacks or not may_continue:
        raise DivergedError(
            f"{cause}, so the run stopped without saving. Find the cause with `maxdeck runs explain`, lower "
            f"learning_rate, or raise max_rollbacks, which is {config.max_rollbacks}."
        ) from cause
    notice(f"{cause}. Rollback {earlier + 1} of {config.max_rollbacks} skips the batches since the checkpoint.")
    return Rollback(whole_position(cause.position), earlier + 1)


def _apply_rollback(job: Job, state: TrainState, source: BatchSource, rollback: Rollback) -> TrainState:
    """Moves the source past the skipped steps, and returns the state with its count of skipped steps cleared."""
    assert state.history
    source.restore(rollback.position)
    stored = spike_guard.as_stored(state.history) | {"skipped": [], "rollbacks": rollback.number}
    return with_history(job.trainer, state, stored)


def _pin_timed_origins(job: Job) -> None:
    """Keeps another run from deleting a timed checkpoint that this run needs as its base, reference or teacher."""
    if not hosts.is_first():
        return
    for origin in (job.base, job.frozen.origin if job.frozen else None):
        if origin and isinstance(origin.model, MaxdeckModel) and origin.model.record().get("timed"):
            pin(origin.model.checkpoints[0])


def _stored_loss_history(job: Job, done: int) -> LossHistory:
    """Returns the evaluations' history from the checkpoint that was restored. A new run has none."""
    own = job.own_checkpoints.checkpoints if job.own_checkpoints else ()
    restored = next((folder for folder in own if folder.name == str(done - 1)), None)
    return LossHistory(**read_record(restored).get("loss_history", {})) if restored else LossHistory()


def _report_finished(job: Job, run: RunFolder, done: int, stopped_by: str | None) -> None:
    """Tells the user that no step is left to train."""
    steps = job.config.run.steps
    if job.full_state:
        raise InputError(
            f"{job.full_state.name} has done {done} steps and its data allows no more. Raise steps or num_epoch."
        )
    if done > steps:
        notice(f"{run.path} has already finished {done} steps, more than steps={steps}.")
        return
    reason = "steps" if done == steps else stopped_by or "data"
    extension = {"steps": "A larger steps", "data": "A larger num_epoch"}.get(reason, f"Another {reason}")
    if not run.host and read_summary(run).state != "done":  # It was killed between its last save and its last event.
        with open_log(job, run, done) as log:
            log.emit("checkpoint", step=done - 1)
            log.emit("state", state="done", reason=reason)
    notice(f"{run.path} has already finished, after {done} steps. {extension} extends it.")
