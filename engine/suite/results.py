"""Stores the results of one run of a suite: what each job did, and on which machine and code."""

import os
import platform
import subprocess
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from maxdeck import __version__, templates
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.hardware import host_accelerators
from maxdeck.engine.runs.records import Amount, Name, Record, Whole
from maxdeck.engine.storage.files import local_path, read_json, write_atomically

RESULTS_FILE = "suite.json"
HOME = Path("suites")
FORMAT = 1
State = Literal["waiting", "running", "passed", "failed", "timed out", "skipped", "stopped"]
FAILURES = ("failed", "timed out")


class JobOutcome(Record):
    """Records one job's command, state, duration and metric curves."""

    name: Name
    group: Name
    arguments: list[str]  # The arguments of `maxdeck`.
    output: str  # A training job's run folder, or another job's ${out}.
    state: State = "waiting"
    attempt: Whole = 0  # Which of the environments it ran in.
    seconds: Amount = 0
    exit_code: int | None = None
    reason: str = ""
    progress: str = ""
    hardware: Name = ""
    curves: dict[Name, list[tuple[Whole, float]]] = {}

    @property
    def has_output(self) -> bool:
        """Returns whether the job ran and had a use for its output path."""
        return self.exit_code is not None and bool(self.curves or any(self.output in x for x in self.arguments))

    def log(self, folder: Path) -> Path:
        """Returns the path of the job's log within the suite run's folder."""
        return folder / "logs" / f"{Path(self.output).name}.txt"


class SuiteResults(Record):
    """Records one run of a suite, including the attempts that --rerun-failed adds. It is stored as suite.json."""

    format: int = FORMAT
    suite: Name
    run_id: Name
    directory: str  # The working directory of the commands.
    overrides: list[str] = []
    hardware: str = ""
    only: list[str] = []
    environments: list[dict[Name, Name]] = []  # One for each attempt.
    jobs: list[JobOutcome] = []

    @property
    def passed(self) -> bool:
        """Returns whether there are jobs and all of them passed."""
        return bool(self.jobs) and all(job.state == "passed" for job in self.jobs)

    def tally(self) -> str:
        """Returns a count of the jobs by state, such as "3 of 4 passed, 1 failed"."""
        states = [job.state for job in self.jobs]
        others = (f"{states.count(state)} {state}" for state in dict.fromkeys(states) if state != "passed")
        return ", ".join([f"{states.count('passed')} of {len(states)} passed", *others])

    def save(self, folder: Path) -> None:
        """Writes suite.json atomically."""
        write_atomically(folder / RESULTS_FILE, self.model_dump_json(indent=1).encode())


def read_results(folder: Path) -> SuiteResults:
    """Reads a folder's suite.json, and refuses one that is damaged or in another format."""
    path = folder / RESULTS_FILE
    content = read_json(path)
    if content.get("format") != FORMAT:
        raise InputError(f"{path} is not in format {FORMAT} of a suite's results. A newer maxdeck may read it.")
    try:
        return SuiteResults(**content)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged, at {place}. Run the suite again.") from error


def newest_results(name: str) -> Path:
    """Returns the folder of the latest run that `name` means: a run's folder, its parent, or a suite."""
    given = local_path(name)
    for place in (given, HOME / given.name, HOME / given.stem):
        if found := [path for depth in range(3) for path in place.glob("*/" * depth + RESULTS_FILE)]:
            return max(found, key=lambda path: (path.parent == place, path.stat().st_mtime)).parent
    raise InputError(f"No suite has run in {name}, or under {HOME}/ by that name. `maxdeck suite run` starts one.")


def new_run_id() -> str:
    """Returns a run id made of the UTC time and four random hex digits."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}"


def environment(suite_file: Path) -> dict[str, str]:
    """Describes the commit, date, hardware and library versions that an attempt runs with."""
    found = host_accelerators()
    return {
        **(_checkout(suite_file) or _checkout(templates.FOLDER / "__init__.py") or {"commit": "not in a checkout"}),
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "hardware": f"{found.count} x {found.name}" if found else f"{os.cpu_count()} CPU cores ({platform.machine()})",
        "maxdeck": __version__,
        "Python": platform.python_version(),
        "JAX": metadata.version("jax"),
        "Flax": metadata.version("flax"),
    }


def _checkout(file: Path) -> dict[str, str]:
    """Describes the Git repository that tracks `file`, or returns nothing if none does."""

    def git(*words: str) -> str:
        options = {"cwd": file.parent, "stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "timeout": 20}
        return subprocess.check_output(["git", *words], **options).decode(errors="replace").strip()  # type: ignore[call-overload]

    with suppress(OSError, subprocess.SubprocessError):
        file = file.resolve()
        git("ls-files", "--error-unmatch", "--", file.name)
        changes = ", with uncommitted changes" if git("status", "--porcelain", "--untracked-files=no") else ""
        return {
            "repository": Path(git("rev-parse", "--show-toplevel")).name,
            "branch": git("rev-parse", "--abbrev-ref", "HEAD"),
            "commit": git("rev-parse", "HEAD") + changes,
        }
    return {}
