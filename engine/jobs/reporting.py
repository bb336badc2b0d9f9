"""Opens a job's event log, with its sinks, its resource sampler and its watchdog."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from maxdeck.engine import notices
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import to_yaml
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.parallel.xla_flags import flags_in_effect
from maxdeck.engine.runs.events import EVENT_FORMAT
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.log import EventLog, Watcher
from maxdeck.engine.runs.recent import remember_folder
from maxdeck.engine.runs.resource_usage import ResourceMonitor
from maxdeck.engine.runs.sinks.mlperf import MlperfSink
from maxdeck.engine.runs.sinks.wandb import WandbSink
from maxdeck.engine.runs.watchdog import Watchdog
from maxdeck.engine.storage.files import write_atomically

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def open_log(job: Job, run: RunFolder, step: int, watchers: Sequence[Watcher] = ()) -> Iterator[EventLog]:
    """Writes the run's config and opens its log at `step`. An error within the block is logged as the run's failure."""
    run.local.events.mkdir(exist_ok=True)  # First, since this is what marks the folder as a run.
    if not run.host:
        write_atomically(run.local.config, to_yaml(job.config.flat()).encode())
        remember_folder(run.path.parent)
    with contextlib.ExitStack() as stack:
        sinks = [stack.enter_context(contextlib.closing(sink)) for sink in _sinks(job.config, run)]
        sampler = ResourceMonitor(run.local.path, job.layout.mesh.local_devices)
        watchdog = Watchdog(run, job.config.recovery.hang_timeout_seconds)
        log = stack.enter_context(contextlib.closing(EventLog(run, [*watchers, sampler, watchdog], sinks, run.host)))
        log.periodic_tasks.append(watchdog.check)
        log.move_listeners.append(watchdog.move_to)
        facts = job.facts() | {"xla_flags": flags_in_effect(job.layout.platform), "inputs": job.input_digests()}
        kind = job.config.kind
        facts |= {"kind": kind.name, "headline_metrics": list(kind.headline_metrics)}
        facts["generates_batches"] = kind.generates_batches
        log.emit("start", format=EVENT_FORMAT, step=step, **facts, process=this_process())
        sampler.start(log.emit)
        stack.callback(sampler.close)
        stack.enter_context(notices.listening(lambda text: log.emit("notice", text=text)))
        stack.enter_context(compiles_logged(log))
        try:
            yield log
        except Exception as error:
            with contextlib.suppress(OSError):
                reason = notices.without_tokens(first_line(error))
                log.emit("state", state="failed", reason=reason, bad_input=isinstance(error, InputError))
            raise


@contextlib.contextmanager
def compiles_logged(log: EventLog) -> Iterator[None]:
    """Logs an event for each XLA compilation within the block."""

    def listen(event: str, duration_secs: float, **details: Any) -> None:
        if event == _COMPILE_EVENT:
            name = str(details.get("fun_name", "a function")).removeprefix("jit(").removesuffix(")")
            log.emit("compiled", name=name, seconds=duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _sinks(config: Config, run: RunFolder) -> Iterator[Any]:
    if run.host:
        return
    if config.reporting.enable_tensorboard:
        from maxdeck.engine.runs.sinks.tensorboard import TensorBoardSink

        yield TensorBoardSink(run.local.tensorboard)
    if config.reporting.enable_mlperf_logging:
        yield MlperfSink(run.local, config)
    if config.reporting.enable_wandb:
        try:
            sink = WandbSink(run, config)
        except Exception as error:  # A service that is down must not keep a preempted job from resuming.
            notices.notice(f"Weights & Biases did not start, and the run continues without it: {first_line(error)}")
        else:
            yield sink
