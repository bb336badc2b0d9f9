"""Holds the job that `maxdeck mesh` plans for, and prints the ranking."""

import os
import shlex
from functools import partial
from pathlib import Path
from typing import Any

from maxdeck.cli.compile import STAND_IN_NOTE
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import phases
from maxdeck.engine.config.load import template_for
from maxdeck.engine.config.schema import SECRETS, Config
from maxdeck.engine.config.sources import split_arguments, write_settings
from maxdeck.engine.config.values import typed
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.planning import Planner, manifest_of, outline_of
from maxdeck.engine.plan import search
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.search import OPEN_KEYS, Candidate
from maxdeck.engine.storage.files import local_path
from maxdeck.engine.text import count, size

Report = dict[str, Any]  # What `compile_step` returns.


class PlannedJob:
    """Holds a job's arguments, config and planner, and the number of tokens that it will train on."""

    def __init__(self, arguments: list[str], config: Config, tokens: str | None) -> None:
        self.config = config
        (self.file, keys) = split_arguments(arguments)
        self.keys = {name: value for name, value in keys.items() if name not in SECRETS}
        self.planner = Planner(config, outline_of(config, manifest_of(config)), keys.keys() & OPEN_KEYS)
        self.tokens = _token_count(tokens) if tokens else 20 * self.planner.outline.manifest.parameters

    def writable(self, name: str) -> Path:
        """Returns the path of a config that may be written: a new file, or the job's own config."""
        path = local_path(name)
        if path.suffix not in (".yml", ".yaml") or not path.parent.is_dir() or path.is_dir():
            raise InputError(f"{name} should be a .yml file in a folder that exists.")
        if path.exists() and not (self.file and path.resolve() == local_path(self.file).resolve()):
            raise InputError(f"{name} exists, and this plan is not for it. Give it as CONFIG too, or name a new file.")
        return path

    def write(self, path: Path, choice: Candidate) -> None:
        """Writes the command line's keys and a candidate's keys to a config file."""
        base = None if path.exists() else self.file or template_for(self.keys)
        if base and local_path(base).exists():
            base = os.path.relpath(local_path(base), path.parent)
        write_settings(path, ({"base_config": base} if base else {}) | self.keys | choice.settings(self.config))

    def words(self, choice: Candidate) -> str:
        """Returns the shell arguments that run the job with a candidate's keys."""
        given = [f"{name}={value}" for name, value in self.keys.items() if name not in choice.settings(self.config)]
        return shlex.join([*filter(None, [self.file]), *given, *search.overrides(choice, self.config)])


def _token_count(text: str) -> float:
    scale = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}.get(text[-1].lower())
    number = typed(text[:-1] if scale else text)
    if isinstance(number, str | bool | None) or not 0 < number < 1e30:
        raise InputError(f"--tokens {text} is not a number of tokens. Write it as 300B, 1.5T or 2e12.")
    return number * (scale or 1)


def compile_candidates(candidates: list[Candidate], chips: Slice) -> list[Report]:
    """Compiles each candidate's step for the hardware, without code generation, and returns the reports."""
    from maxdeck.engine.aot.compile import compile_step

    def tell(number: int, phase: str) -> None:
        on_phase(f"{number} of {len(candidates)}: {phase}")

    with phases() as on_phase:
        return [compile_step(x.config, chips, partial(tell, n), is_quick=True) for n, x in enumerate(candidates, 1)]


def print_ranking_json(job: PlannedJob, chips: Slice, candidates: list[Candidate], reports: list[Report]) -> None:
    """Prints the ranking as JSON."""
    rows = [search.as_data(each, job.config, chips, job.tokens) for each in candidates]
    first = candidates[0]
    for row, found in zip(rows, reports, strict=False):
        row["compiled"] = found
    sizes = {name: first.config.flat()[name] for name in ("global_batch_size", "max_target_length")}
    facts = {"hardware": str(chips), "devices": chips.all_devices, "limit_bytes": round(first.limit), **sizes}
    print_json({"estimated": True, **facts, "tokens": job.tokens, "candidates": rows})


def print_ranking(job: PlannedJob, chips: Slice, candidates: list[Candidate], reports: list[Report]) -> None:
    """Prints the ranking as a table, then the memory and step time of the best candidate."""
    first = candidates[0]
    config = candidates[0].config
    batch = f"{config.batch.global_batch_size:,} rows of {config.data.max_target_length:,} tokens"
    say(f"{job.planner.name} on {chips} ({chips.all_devices} x {size(first.limit)}): {batch}")
    say(f"These are estimates. Days are for {count(job.tokens)} tokens.\n")
    found = [size(x["bytes_per_device"] or 0) + ("" if x["fits"] else " over") for x in reports]
    found += [""] * len(candidates)
    rows = [(*search.as_row(each, job.tokens), cell) for each, cell in zip(candidates, found, strict=False)]
    print_table((*search.COLUMNS, "compiled" if reports else ""), rows)
    if any(report["stand_ins"] for report in reports):
        say(STAND_IN_NOTE)
    say("\nPeak memory of the first: " + ", ".join(f"{name} {size(x)}" for name, x in first.memory._asdict().items()))
    say(search.time_line(first))
    if not first.fits:
        say("Nothing fits. Try a smaller batch or length. --hardware v5p finds that chip's smallest slice that does.")


def print_next(job: PlannedJob, chips: Slice, best: Candidate, target: Path | None, *, repeats: bool) -> None:
    """Prints the next command to run. With `repeats`, it also prints how to get this plan without the wizard."""
    words = shlex.quote(str(target)) if target else job.words(best)
    say(f"\nWrote {target}." if target else "")
    if chips.chip.platform != "cpu":
        say(f"To check it with the compiler:\n  maxdeck compile {words} --hardware {chips}")
    if chips.chip.platform != "tpu":
        say(f"To run it:\n  maxdeck train {words}")
    if repeats:
        name = "host" if chips.chip.platform == "cpu" else chips
        say(f"To do it again without the wizard:\n  maxdeck mesh {job.words(best)} --hardware {name} --write {words}")
