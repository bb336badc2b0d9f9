"""Defines `maxdeck suite run` and `report`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maxdeck.cli.options import JsonFlag
from maxdeck.cli.output import print_json, print_table, say, stderr_console
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.plan.hardware import Slice
    from maxdeck.engine.suite.results import SuiteResults

app = typer.Typer(help="Run a matrix of test jobs, and report which passed.", rich_markup_mode=None)


@app.command()
def run(
    name: Annotated[str, typer.Argument(metavar="SUITE", help="A .yml file, or kernels, models or post-training.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="The suite's variables, or keys for every training job."),
    ] = None,
    hardware: Annotated[
        str, typer.Option(metavar="NAME", help="Run at full size on this host, named as host, v6e-8, h100-8...")
    ] = "",
    only: Annotated[
        list[str] | None, typer.Option(metavar="JOB", help="Run only this job and its dependencies. Repeatable.")
    ] = None,
    out: Annotated[str, typer.Option(metavar="FOLDER", help="Where to write. Default: suites/SUITE/RUN-ID.")] = "",
    rerun_failed: Annotated[
        bool, typer.Option("--rerun-failed", help="Repeat the jobs that did not pass in the latest run or --out.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the commands, and run nothing.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a suite's jobs, and write its reports.

    Each job runs in its own process. The command exits with 1 unless all jobs pass.

    Examples:
      maxdeck suite run post-training
      # Repeat the jobs that did not pass
      maxdeck suite run post-training --rerun-failed
    """
    from maxdeck.engine.config.sources import without_secrets
    from maxdeck.engine.launch.command import refuse_tokens
    from maxdeck.engine.storage.files import local_path
    from maxdeck.engine.storage.lock import exclusive
    from maxdeck.engine.suite import results as stored
    from maxdeck.engine.suite.definition import find_suite, read_suite
    from maxdeck.engine.suite.running import planned, run_jobs
    from maxdeck.tui.suite import SuiteTable

    path = find_suite(name)
    if rerun_failed:
        folder = stored.newest_results(out or str(stored.HOME / path.stem))
        results = stored.read_results(folder)
        _require_same_suite(results, path.stem, folder)
    else:
        results = stored.SuiteResults(suite=path.stem, run_id=stored.new_run_id(), directory=str(Path.cwd()))
        folder = local_path(out) if out else stored.HOME / path.stem / results.run_id
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder. Name another --out, or add --rerun-failed.")
    arguments = [*results.overrides, *(arguments or [])]
    results.overrides = without_secrets(arguments)[0]
    results.hardware = hardware or results.hardware
    suite = read_suite(path, arguments, _this_host(results.hardware, is_checked=not dry_run))
    results.only = [*results.only, *(only or [])] if results.only or not rerun_failed else []
    results.jobs = planned(suite.only(results.only), results, folder.absolute())
    refuse_tokens(*results.overrides, *(word for job in results.jobs for word in job.arguments))
    suite = suite.only(only or results.only)
    if dry_run:
        due = [job for job in results.jobs if job.state != "passed" and job.name in {x.name for x in suite.jobs}]
        lines = [f"# {job.name}\n{shlex.join(['maxdeck', *job.arguments])}" for job in due]
        return print_json(results.model_dump(mode="json")) if as_json else say("\n".join(lines))
    with exclusive(folder), SuiteTable(stderr_console(), results) as show:
        results.environments.append(stored.environment(path))
        signal_number = run_jobs(suite, results, folder.absolute(), show)
        _write_reports(results, folder, {})
    again = shlex.join(["maxdeck", "suite", "run", name, "--rerun-failed", *(["--out", out] if out else [])])
    endings = [f"The report: {folder / 'report.html'}"]
    if not results.passed:
        endings.append(f"Next: {again}")
    _print(results, folder, as_json, *endings)
    raise typer.Exit(128 + signal_number if signal_number else int(not results.passed))


@app.command()
def report(
    name: Annotated[
        str, typer.Argument(metavar="[FOLDER]", help="A run's folder, or a SUITE for its newest. Default: the newest.")
    ] = "suites",
    html: Annotated[str, typer.Option(metavar="FILE", help="Write the HTML page here.")] = "",
    markdown: Annotated[str, typer.Option(metavar="FILE", help="Write Markdown here.")] = "",
    junit: Annotated[str, typer.Option(metavar="FILE", help="Write JUnit XML here.")] = "",
    force: Annotated[bool, typer.Option("--force", help="Overwrite existing files.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a suite run's results as HTML, Markdown and JUnit XML.

    By default it writes all three into the run's folder. If you name files, it writes only those. The HTML page is
    self-contained.

    Examples:
      maxdeck suite report --junit results.xml
    """
    from maxdeck.engine.storage.files import local_path, nearest_existing
    from maxdeck.engine.suite.report import WRITERS
    from maxdeck.engine.suite.results import newest_results, read_results

    folder = newest_results(name)
    results = read_results(folder)
    named = {kind: local_path(x) for kind, x in zip(WRITERS, (html, markdown, junit), strict=True) if x}
    for path in named.values():
        if not nearest_existing(path.parent)[1] or (path.exists() and not path.is_file()):
            raise InputError(f"Cannot write a file at {path}. Name another.")
        if (path.exists() and not force) or [*named.values()].count(path) > 1:
            raise InputError(f"{path} exists, or is named twice. Name another, or add --force.")
    _print(results, folder, as_json, *(f"Wrote {path}" for path in _write_reports(results, folder, named)))


def _this_host(name: str, *, is_checked: bool) -> "Slice | None":
    from maxdeck.engine.config.schema import HardwareConfig
    from maxdeck.engine.jobs.planning import THIS_HOST, this_host
    from maxdeck.engine.parallel.devices import choose_platform, expected_hardware
    from maxdeck.engine.plan.hardware import find_slice

    if not name:
        return None
    found = this_host(HardwareConfig()) if name == THIS_HOST else find_slice(name)
    if found.hosts * found.slices > 1:
        raise InputError(f"A suite runs on one host, and {found} has several. Name a smaller slice.")
    if is_checked and name != THIS_HOST:
        settings = HardwareConfig(hardware=found.chip.platform)  # type: ignore[arg-type]
        choose_platform(settings)
        chips = expected_hardware(settings)[1]
        if chips != found.chips:
            notice(f"This host has {chips} chip(s), not the {found.chips} of {found}. The jobs use those that it has.")
    return found


def _require_same_suite(results: "SuiteResults", name: str, folder: Path) -> None:
    if results.suite != name:
        raise InputError(f"{folder} holds a run of {results.suite}, not of {name}. Name that suite, or another --out.")
    if results.directory != str(Path.cwd()):
        raise InputError(f"That run's paths are relative to {results.directory}. Go there, or start a new run.")


def _write_reports(results: "SuiteResults", folder: Path, named: dict[str, Path]) -> list[Path]:
    from maxdeck.engine.storage.files import write_atomically
    from maxdeck.engine.suite import report

    named = named or {kind: folder / kind for kind in report.WRITERS}
    for kind, path in named.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, report.report(kind, results, folder))
    return [*named.values()]


def _print(results: "SuiteResults", folder: Path, as_json: bool, *endings: str) -> None:
    from maxdeck.engine.suite.report import row_of
    from maxdeck.tui.suite import cells

    if as_json:
        return print_json({"path": str(folder), "passed": results.passed, **results.model_dump(mode="json")})
    print_table(("job", "result", "time", ""), map(cells, results.jobs))
    for job in results.jobs:
        for line in row_of(job, results, folder).failing[-1:]:
            say(f"{job.name}: {line}")
    return say("\n".join([f"{results.tally()}.", *endings]))
