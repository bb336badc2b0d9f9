"""`maxdeck train`: takes the run's folder, finds the state to start from, and runs the loop."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import jax

from maxdeck.engine import notices
from maxdeck.engine.checkpoints.manager.retention import pin
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.distributed import open_feed, read_together, sharing_data_errors
from maxdeck.engine.data.loader.prefetch import Source, to_devices
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.infer.generate import Generator
from maxdeck.engine.infer.sampler import Sampling
from maxdeck.engine.jobs.custom import with_objective
from maxdeck.engine.jobs.frozen import frozen_arrays, with_known
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.reporting import open_log
from maxdeck.engine.jobs.rollback import Rollback, plan_rollback, rolled_back
from maxdeck.engine.jobs.room import out_of_memory_explained
from maxdeck.engine.jobs.same_job import plan_same_job
from maxdeck.engine.jobs.start import has_finished_unsaved, require_same_result, starting_state
from maxdeck.engine.layers.state import Arrays
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.hardware import peak_tflops
from maxdeck.engine.rl.rollouts import Rollouts
from maxdeck.engine.runs.bucket_sync import Mirror
from maxdeck.engine.runs.control import Inbox
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog, Watcher
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.train.checkpointing import Saver
from maxdeck.engine.train.control import Requests, deferred_signals
from maxdeck.engine.train.evaluator import Evaluator
from maxdeck.engine.train.loop import GaveUpError, Loop
from maxdeck.engine.train.metrics import Meter
from maxdeck.engine.train.profiler import Profiler
from maxdeck.engine.train.relocator import Relocator
from maxdeck.engine.train.step import TrainState


class Ending(NamedTuple):
    run: RunFolder  # Another than the job began with, if that was moved or deleted.
    signal_number: int | None  # Of the signal that stopped the job, if one did.


def train(
    config: Config,
    run: RunFolder,
    devices: Sequence[jax.Device],
    watchers: Sequence[Watcher] = (),
    mirror: Mirror | None = None,
    objective: Objective | None = None,
) -> Ending:
    """Trains or resumes a run, which the caller holds."""
    with contextlib.ExitStack() as locks:
        training = _Training(run, devices, watchers, mirror, objective, locks)
        outcome = training.attempt(config, None)
        while isinstance(outcome, Rollback):
            outcome = training.attempt(config, outcome)
    return Ending(training.run, outcome)


@dataclass
class _Training:
    run: RunFolder
    devices: Sequence[jax.Device]
    watchers: Sequence[Watcher]
    mirror: Mirror | None
    objective: Objective | None
    locks: contextlib.ExitStack

    def move_to(self, run: RunFolder) -> None:
        self.run = run

    def attempt(self, config: Config, rollback: Rollback | None) -> Rollback | int | None:
        run = self.run
        early_notices = list[str]()
        with contextlib.ExitStack() as stack:
            stack.enter_context(jax.default_matmul_precision(config.compute.matmul_precision))
            with notices.listening(early_notices.append):
                job = plan_same_job(config, run, make_mesh(config.hardware, self.devices))
                job = with_objective(job, self.objective)
                stack.enter_context(out_of_memory_explained(job))
                if hosts.from_first(hosts.is_first() and has_finished_unsaved(job, run)):
                    notice(f"{run.path} has already finished. Raise steps or choose another run_name to train again.")
                    return None
                job = with_known(job)
                source = stack.enter_context(contextlib.closing(_open_source(job)))
                frozen = cache(partial(frozen_arrays, job))
                state = starting_state(job, source, frozen)
                state = rolled_back(job, state, source, rollback) if rollback else state
                first = int(state.step)
                batch = source.next(state) if first < (job.config.run.steps or 0) else None
            if batch is not None:
                signalled = stack.enter_context(deferred_signals())
                inbox = Inbox(run)
                log = stack.enter_context(open_log(job, run, first, self.watchers))
                for text in early_notices:
                    log.emit("notice", text=text)
                requests = Requests(signalled, inbox, log, Profiler(job.config.reporting, first, log), self.mirror)
                log.chores += [inbox.collect, requests.answer_ctrl_c]
                log.followers += [inbox.move_to, self.move_to]
                _pin_timed_origins(job)
                return _to_the_end(job, self.make_loop(job, source, requests, frozen()), state, batch)
            if rollback:
                raise JobError("No data is left after the batches that the rollback passes over. Raise num_epoch.")
            if job.own_checkpoints:
                require_same_result(job, run)
            if not job.local_checkpoints:
                _report_finished(job, run, first)
                return None
        # The run's own folder has yet to get the last checkpoint.
        return self.attempt(config.updated(local_checkpoint_directory="", local_checkpoint_period=0), None)

    def make_loop(self, job: Job, source: Source, requests: Requests, frozen: Arrays) -> Loop:
        config = job.config
        layout = job.layout
        trainer = job.trainer
        log = requests.log
        meter = Meter(log, config.run, job.flops_per_token, layout.mesh.size, peak_tflops(layout.device.device_kind))
        files = job.checkpoint_files() if config.checkpoint.enable_checkpointing else {}
        record = job.checkpoint_record()
        relocator = Relocator(log, config, self.locks)
        saver = Saver(config.checkpoint, trainer, record, files, log, self.mirror, relocator)
        eval_step = jax.jit(trainer.eval_step)

        def held_out(state: TrainState) -> Iterator[Any]:
            if isinstance(source, Rollouts):
                return read_together(source.held_out(state))
            batches = read_together(job.dataset.evaluation_batches())
            return (eval_step(state, frozen, to_devices(batch, layout, trainer.microbatches)) for batch in batches)

        if isinstance(source, Rollouts):
            source.log_samples(log)
        evaluator = Evaluator(config.run.eval_interval or -1, held_out, log, requests.is_stopping)
        steps = config.run.steps or 0
        return Loop(steps, trainer, frozen, source, log, meter, evaluator, saver, requests.profiler, requests)


class _SharedRollouts(Rollouts):
    """A reward that fails on one host stops every host at the same step."""

    def next(self, state: TrainState) -> Any | None:
        with sharing_data_errors():
            return super().next(state)


def _open_source(job: Job) -> Source:
    if job.config.rl.use_rl:
        return _SharedRollouts(job)
    return open_feed(job.dataset, job.tokenizer, job.layout, job.trainer.microbatches)


def _pin_timed_origins(job: Job) -> None:
    """A base, reference or teacher is needed at every resume, and its own run would delete a timed checkpoint."""
    for origin in (job.base, job.frozen_origin) if hosts.is_first() else ():
        if origin and isinstance(origin.model, MaxdeckModel) and origin.model.record().get("timed"):
            pin(origin.model.checkpoints[0])


def _to_the_end(job: Job, loop: Loop, state: TrainState, batch: Any) -> Rollback | int | None:
    config = job.config
    stop = loop.requests.stop
    steps = loop.steps
    rollbacks = int(state.history.rollbacks) if state.history else 0
    try:
        state, done = loop.run(state, batch)
    except GaveUpError as error:
        return plan_rollback(config.recovery, error, rollbacks, may_go_on=not stop.reason)
    signal_number = stop.signal_number
    if stop.reason and done < steps:
        loop.log.emit("state", state="stopped", reason=stop.reason)
        return signal_number
    if done < steps:
        notice(f"The data ran out after {done} of {steps} steps, and num_epoch={config.data.num_epoch} stops here.")
    if config.run.final_sample_tokens and not stop.reason:
        _log_sample(job, state, loop.log)
    loop.log.emit("state", state="done", reason="steps" if done == steps else "data")
    return signal_number


def _report_finished(job: Job, run: RunFolder, done: int) -> None:
    if job.full_state:
        raise InputError(
            f"{job.full_state.name} has done {done} steps and its data allows no more. Raise steps or num_epoch."
        )
    if done > (job.config.run.steps or 0):
        notice(f"{run.path} has already finished {done} steps, more than steps={job.config.run.steps}.")
        return
    key = "steps" if done >= (job.config.run.steps or 0) else "num_epoch"
    if not run.host and read_summary(run).state != "done":  # Killed between its last save and its last event.
        with open_log(job, run, done) as log:
            log.emit("checkpoint", step=done - 1)
            log.emit("state", state="done", reason="steps" if key == "steps" else "data")
    notice(f"{run.path} has already finished, after {done} steps. A larger {key} extends it.")


def _log_sample(job: Job, state: TrainState, log: EventLog) -> None:
    prompt = job.config.run.prompt
    if job.tokenizer is None or not (ids := job.tokenizer.encode(prompt, as_prompt=True)):
        notice("final_sample_tokens has no effect without a tokenizer and a prompt.")
        return
    log.emit("state", state="sampling")
    room = (job.model_spec.shape.learned_positions or 2**31) - len(ids)
    generator = Generator(job.trainer.model, state.weights | state.buffers)
    count = min(job.config.run.final_sample_tokens, room)
    sampling = Sampling(temperature=0.7, top_p=0.9)
    (output,) = generator.generate([ids], count, sampling, job.stop_ids)
    log.emit("sample", step=int(state.step), prompt=prompt, text=job.tokenizer.decode(output))
