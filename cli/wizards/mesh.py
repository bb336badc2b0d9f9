"""Asks the questions of `maxdeck mesh` in a terminal."""

from pathlib import Path

import typer

from maxdeck.cli.mesh_plans import PlannedJob
from maxdeck.cli.monitor import run_app
from maxdeck.cli.options import display_options
from maxdeck.cli.wizards.interview import Interview
from maxdeck.engine.config.architecture import presets
from maxdeck.engine.jobs.planning import THIS_HOST, planned_config
from maxdeck.engine.plan.hardware import Slice, chips, find_chip, find_slice, sizes_of
from maxdeck.engine.plan.search import Candidate
from maxdeck.tui.terminal import tune_for_slow_links


def model() -> str:
    """Asks for the model, and returns it as a job argument."""

    def as_argument(answer: str) -> str:
        return answer if answer.endswith((".yml", ".yaml")) else f"model_name={answer}"

    def check(answer: str) -> None:
        planned_config([as_argument(answer)])

    default = "job.yml" if Path("job.yml").is_file() else "llama3.1-8b"
    question = "Which model? A preset, a MODEL or a config file."
    return as_argument(Interview({}, False).text("MODEL", question, default, check, [*presets()]))


def hardware(hint: str) -> str:
    """Asks for a slice, a chip or this host."""

    def check(answer: str) -> object:
        return answer == THIS_HOST or (find_slice if "-" in answer else find_chip)(answer)

    names = [THIS_HOST, *(str(each) for chip in chips() if chip.memory for each in (chip.name, *sizes_of(chip)))]
    return Interview({}, False).text("hardware", f"Which hardware? {hint}", "v6e", check, names)


def file(job: PlannedJob) -> str:
    """Asks which config file to write the plan to."""
    default = job.file if job.file and Path(job.file).is_file() else "job.yml"
    return Interview({}, False).text("write", "Write the plan to which config file?", default, job.writable)


def candidate(job: PlannedJob, chips: Slice, first: Candidate) -> tuple[Slice, list[Candidate]]:
    """Lets the user pick a candidate, and change the hardware, on the planner screen. Returns both."""
    tune_for_slow_links()
    from maxdeck.tui.screens.mesh_planner import MeshPlanner, PlanInputs

    def rank(asked: PlanInputs) -> list[Candidate]:
        sizes = {"global_batch_size": asked.rows, "max_target_length": asked.length, "per_device_batch_size": None}
        return job.planner.rank(asked.hardware, **sizes)

    def choose(asked: PlanInputs, choice: Candidate) -> None:
        chosen.append((asked.hardware, [choice]))

    chosen: list[tuple[Slice, list[Candidate]]] = []
    question = PlanInputs(chips, first.config.batch.global_batch_size or 1, first.config.data.max_target_length or 1)
    run_app(lambda: MeshPlanner(job.planner.name, question, job.tokens, rank, choose), display_options())
    if not chosen:
        raise typer.Exit
    return chosen[0]
