"""Gives a job an objective from Python, which a config cannot hold."""

from dataclasses import replace

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs.code_digest import code_digest
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.storage.digests import are_known_to_differ


def with_objective(job: Job, objective: Objective | None) -> Job:
    """Returns the job with that loss. A run resumes only with the loss that its checkpoint records."""
    config = job.config
    record = {"objective": type(objective).__name__, "objective_digest": code_digest(objective)} if objective else {}
    if job.own_checkpoints:
        _require_same_objective(config.run.run_name, job.own_checkpoints, record)
    if objective is None:
        return job
    if not job.kind.takes_custom_objective or job.model_spec.shape.predictors:
        raise InputError(
            "An objective of your own is for train, sft and dpo, without diffusion or mtp_num_layers. Remove it."
        )
    return replace(job, trainer=replace(job.trainer, objective=objective), extra_record=job.extra_record | record)


def _require_same_objective(run_name: str, own: MaxdeckModel, current: dict[str, str]) -> None:
    stored = own.record()
    before, now = (each.get("objective", "the built-in loss") for each in (stored, current))
    old_digest, new_digest = (each.get("objective_digest") for each in (stored, current))
    if before != now or are_known_to_differ(old_digest, new_digest):
        other = "one with other code or values" if before == now else now
        raise InputError(
            f"The run {run_name} was trained with {before}, and this job has {other}. Resume it as it was started "
            f"(see docs/python.md). To continue its state in a new run, set run_name and "
            f"load_full_state_path={own.name}."
        )
    if old_digest and old_digest != new_digest:
        notice("The run began under another Python version, so only the name of its objective's class is compared.")
