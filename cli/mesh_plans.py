"""Holds the job that `maxdeck mesh` plans for, and prints the ranking."""

import shlex
from functools import partial
from pathlib import Path
from typing import Any

from maxdeck.cli.compile import STAND_IN_NOTE
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import phases
from maxdeck.engine.config.schema import Config
from maxdeck.engine.jobs.planning import Planner, manifest_of, outline_of
from maxdeck.engine.plan import amounts, search
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.plan_file import PlanFile
from maxdeck.engine.plan.ranking import Ranking, next_commands
from maxdeck.engine.plan.search import OPEN_KEYS, Candidate
from maxdeck.engine.text import size

Report = dict[str, Any]  # What `compile_step` returns.


class PlannedJob:
    """Holds a job's arguments, config and planner, the tokens that it will train on, and a chip's price for an hour."""

    def __init__(self, arguments: list[str], config: Config, tokens: str | None, price: str | None) -> None:
        self.config = config
        self.file = PlanFile(arguments)
        self.price = amounts.price(price) if price else None
        self.planner = Planner(config, outline_of(config, manifest_of(config)), self.file.keys.keys() & OPEN_KEYS)
        self.tokens = amounts.token_count(tokens) if tokens else 20 * self.planner.outline.manifest.parameters

    def ranking(self, chips: Slice, candidates: list[Candidate]) -> Ranking:
        """Returns the candidates as plain data."""
        first = candidates[0]
        outline = self.planner.outline
        return Ranking(
            model=self.planner.name,
            hardware=str(chips),
            platform=chips.chip.platform,
            chips=chips.chips * chips.slices,
            devices=chips.all_devices,
            limit_bytes=round(first.limit),
            usable_bytes=round(search.USABLE * first.limit),
            global_batch_size=first.config.batch.global_batch_size,
            max_target_length=first.config.data.max_target_length,
            tokens=self.tokens,
            price=self.price,
            candidates=[search.as_plan(x, outline, self.config, chips, self.tokens, self.price) for x in candidates],
        )

    def words(self, choice: Candidate) -> str:
        """Returns the shell arguments that run the job with a candidate's keys."""
        planned = choice.settings(self.config)
        given = [f"{name}={value}" for name, value in self.file.keys.items() if name not in planned]
        return shlex.join([*filter(None, [self.file.config_name]), *given, *search.overrides(choice, self.config)])


def compile_candidates(candidates: list[Candidate], chips: Slice) -> list[Report]:
    """Compiles each candidate's step for the hardware, without code generation, and returns the reports."""
    from maxdeck.engine.aot.compile import compile_step

    def tell(number: int, phase: str) -> None:
        on_phase(f"{number} of {len(candidates)}: {phase}")

    with phases() as on_phase:
        return [compile_step(x.config, chips, partial(tell, n), is_quick=True) for n, x in enumerate(candidates, 1)]


def print_ranking_json(ranking: Ranking, reports: list[Report]) -> None:
    """Prints the ranking as JSON."""
    data = ranking.model_dump()
    for row, found in zip(data["candidates"], reports, strict=False):
        row["compiled"] = found
    print_json(data)


def print_ranking(ranking: Ranking, reports: list[Report], verdict: str) -> None:
    """Prints the ranking as a table, then the verdict, and the memory and step time of the best candidate."""
    first = ranking.candidates[0]
    batch = f"{ranking.global_batch_size:,} rows of {ranking.max_target_length:,} tokens"
    say(f"{ranking.model} on {ranking.hardware} ({ranking.devices} x {size(ranking.limit_bytes)}): {batch}")
    say(f"These are estimates. {ranking.basis()}\n")
    columns = ranking.table()
    if reports:
        found = [size(x["bytes_per_device"] or 0) + ("" if x["fits"] else " over") for x in reports]
        columns["compiled"] = found + [""] * (len(ranking.candidates) - len(found))
    print_table([*columns], zip(*columns.values(), strict=True))
    if any(report["stand_ins"] for report in reports):
        say(STAND_IN_NOTE)
    say(f"\n{verdict}" if verdict else "")
    say("Peak memory of the first: " + ", ".join(f"{name} {size(x)}" for name, x in first.memory.items()))
    say(first.time_line())
    if not first.fits:
        say("A chip's name alone, as in --hardware v5p, finds its smallest slice that fits.")


def print_next(job: PlannedJob, chips: Slice, best: Candidate, target: Path | None, *, repeats: bool) -> None:
    """Prints the next command to run. With `repeats`, it also prints how to get this plan without the wizard."""
    words = shlex.quote(str(target)) if target else job.words(best)
    say(f"\nWrote {target}." if target else "")
    for purpose, command in next_commands(chips, words).items():
        say(f"{purpose}\n  {command}")
    if repeats:
        name = "host" if chips.chip.platform == "cpu" else chips
        say(f"To do it again without the wizard:\n  maxdeck mesh {job.words(best)} --hardware {name} --write {words}")
