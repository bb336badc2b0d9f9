"""Asks the questions of `maxdeck mesh` in a terminal."""

from functools import partial
from pathlib import Path

import typer

from maxdeck.cli.mesh_plans import PlannedJob
from maxdeck.cli.monitor import run_app
from maxdeck.cli.options import display_options
from maxdeck.cli.wizards.interview import Interview
from maxdeck.engine.config.architecture import presets
from maxdeck.engine.jobs.planning import THIS_HOST, planned_config
from maxdeck.engine.plan.hardware import Slice, chips, find_chip, find_slice, sizes_of
from maxdeck.engine.plan.ranking import Ranking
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
    question = "Write the plan to which config file?"
    return Interview({}, False).text("write", question, job.file.suggested_name(), job.file.writable)


def candidate(job: PlannedJob, chips: Slice, candidates: list[Candidate]) -> tuple[Slice, list[Candidate]]:
    """Lets the user pick a candidate, and change the hardware, on the ranking's screen. Returns both."""
    tune_for_slow_links()
    from maxdeck.tui.dashboard_state import in_background
    from maxdeck.tui.mesh_client import PlanInputs
    from maxdeck.tui.screens.mesh_ranking import MeshRanking

    first = PlanInputs(hardware=THIS_HOST if chips.chip.platform == "cpu" else str(chips))
    ranked = {first: (chips, candidates)}
    chosen: list[tuple[Slice, list[Candidate]]] = []

    def rank_now(asked: PlanInputs) -> tuple[Ranking, list[str]]:
        hardware = chips if asked.hardware == first.hardware else job.planner.hardware(asked.hardware)
        sizes = {"global_batch_size": int(asked.rows), "max_target_length": int(asked.length)}
        ranked[asked] = hardware, job.planner.rank(hardware, **sizes, per_device_batch_size=None)
        return job.ranking(*ranked[asked]), []

    async def rank(asked: PlanInputs) -> tuple[Ranking, list[str]]:
        return await in_background(partial(rank_now, asked))

    def choose(asked: PlanInputs, _ranking: Ranking, index: int) -> None:
        hardware, found = ranked[asked]
        chosen.append((hardware, [found[index]]))
        screen.app.exit()

    screen = MeshRanking(first, job.ranking(chips, candidates), rank, choose)
    run_app(lambda: screen, display_options())
    if not chosen:
        raise typer.Exit
    return chosen[0]
