"""A job with an objective of the user's own, which a config cannot hold."""

from dataclasses import replace

from maxdeck.engine.errors import InputError
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.tools.job import Job


def objective_record(objective: Objective | None) -> dict[str, str]:
    """For a checkpoint, so that no command resumes it with the built-in loss."""
    return {"objective": type(objective).__name__} if objective else {}


def with_objective(job: Job, objective: Objective | None) -> Job:
    config, stored = job.config, job.own_checkpoints.record() if job.own_checkpoints else {}
    before, now = (each.get("objective") for each in (stored, objective_record(objective)))
    if stored and before != now:
        raise InputError(
            f"The run {config.run.run_name} was trained with {before or 'the built-in loss'}, and this job has "
            f"{now or 'the built-in loss'}. Resume it as it was started (see docs/python.md), or set another run_name."
        )
    if objective is None:
        return job
    is_other_job = config.is_video or config.rl.use_rl or config.distill.is_on
    if is_other_job or job.blueprint.shape.blocks or job.blueprint.shape.predictors:
        raise InputError(
            "An objective of your own is for train, sft and dpo, without diffusion or mtp_num_layers. Remove it."
        )
    return replace(job, trainer=replace(job.trainer, objective=objective))
