"""Gives a job the user's own objective: from the file that objective_path names, or from a Python program."""

from dataclasses import replace
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs.code_digest import code_digest
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.storage.digests import are_known_to_differ
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.user_code import run_file


def with_named_objective(job: Job) -> Job:
    """Returns the job with the loss in objective_path, if that is set. The run knows the file by its content."""
    path = job.config.run.objective_path
    before = job.saved_record["config"].get("objective_path", "") if job.own_checkpoints else path
    if bool(before) != bool(path):
        raise InputError(
            f"The run {job.config.run.run_name} was trained with objective_path={before or 'none'}. Resume it with "
            "that, or choose another run_name."
        )
    if not path:
        return job
    objective: Any = getattr(run_file(local_path(path), f"objective_path={path}"), "OBJECTIVE", None)
    if isinstance(objective, type) or not (hasattr(objective, "weights") and hasattr(objective, "loss")):
        raise InputError(
            f"objective_path={path} should set OBJECTIVE to an object with the methods weights and loss, such as "
            "TokenLoss(function). See docs/python.md."
        )
    return _with_loss(job, objective)


def with_objective(job: Job, objective: Objective | None) -> Job:
    """Returns the job with that loss. A run resumes only with the loss that its checkpoint records."""
    config = job.config
    record = {"objective": type(objective).__name__, "objective_digest": code_digest(objective)} if objective else {}
    if job.own_checkpoints:
        _require_same_objective(config.run.run_name, job.own_checkpoints, record)
    if objective is None:
        return job
    if config.run.objective_path:
        raise InputError("The job has both objective_path and an objective from Python. Remove one.")
    return replace(_with_loss(job, objective), extra_record=job.extra_record | record)


def _with_loss(job: Job, objective: Objective) -> Job:
    if not job.kind.takes_custom_objective or job.model_spec.shape.predictors:
        raise InputError(
            "An objective of your own is for train, sft and dpo, without diffusion or mtp_num_layers. Remove it."
        )
    # A custom loss gets the batches as the loader makes them, with one pair in each row.
    return replace(job, trainer=replace(job.trainer, objective=objective, skips_empty=False))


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
