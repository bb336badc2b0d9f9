"""After too many skipped steps: back to the newest checkpoint, and on with the batches after those steps."""

from typing import Any, NamedTuple

from maxdeck.engine.config.recovery import RecoveryConfig
from maxdeck.engine.data.loader.distributed import whole_position
from maxdeck.engine.data.loader.prefetch import Source
from maxdeck.engine.errors import JobError
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.notices import notice
from maxdeck.engine.train import spike_guard
from maxdeck.engine.train.loop import GaveUpError
from maxdeck.engine.train.saved_state import with_history
from maxdeck.engine.train.step import TrainState


class Rollback(NamedTuple):
    position: dict[str, Any]
    number: int


def plan_rollback(config: RecoveryConfig, cause: GaveUpError, earlier: int, *, may_go_on: bool) -> Rollback:
    if earlier >= config.max_rollbacks or not may_go_on:
        raise JobError(
            f"{cause}, so the run stopped without saving. Look at that step with `maxdeck data preview`, lower "
            f"learning_rate, or raise max_rollbacks, which is {config.max_rollbacks}."
        ) from cause
    notice(f"{cause}. Rollback {earlier + 1} of {config.max_rollbacks} passes over the batches since the checkpoint.")
    return Rollback(whole_position(cause.position), earlier + 1)


def rolled_back(job: Job, state: TrainState, source: Source, rollback: Rollback) -> TrainState:
    assert state.history
    source.restore(rollback.position)
    stored = spike_guard.as_stored(state.history) | {"skipped": [], "rollbacks": rollback.number}
    return with_history(job.trainer, state, stored)
