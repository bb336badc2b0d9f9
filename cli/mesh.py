"""Defines `maxdeck mesh`."""

import sys
from typing import Annotated

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.engine.errors import InputError
from maxdeck.tui.terminal import is_interactive

HARDWARE_HELP = "A slice (v6e-256, 2xv5p-128, h100-16), host, or a chip (v5p) for its smallest slice that fits."


def mesh(
    arguments: JobArguments = None,
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help=HARDWARE_HELP)] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Tokens to train on, such as 2T. Default: 20 per parameter.")
    ] = None,
    price: Annotated[
        str | None, typer.Option(metavar="X", help="What you pay for one chip for an hour. It adds a cost column.")
    ] = None,
    top: Annotated[int | None, typer.Option(min=1, help="Candidates to list. Default: 10, or all in JSON.")] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check the best 3 (or --top) with XLA's compiler.")] = False,
    write: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the best candidate's keys to CONFIG or a new file.")
    ] = None,
    wizard: Annotated[bool, typer.Option("--wizard", help="Choose interactively, as without --hardware.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask. --hardware defaults to this host.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the sharding that fits a job on given hardware.

    It ranks meshes, remat policies and microbatch sizes by estimated memory and step time, and needs no accelerator.
    It never changes a key that you set with key=value. It exits with 1 if nothing fits.

    Examples:
      maxdeck mesh model_name=llama3.1-70b max_target_length=8192 --hardware v5p-128
      # Find the smallest v6e slice that fits, and save the plan as a config
      maxdeck mesh model_name=llama3.1-8b --hardware v6e --write plan.yml
    """
    from maxdeck.cli import mesh_plans
    from maxdeck.cli.wizards import mesh as asking
    from maxdeck.engine.jobs.planning import THIS_HOST, planned_config

    can_ask = is_interactive() and sys.stdout.isatty() and not (yes or as_json)
    if wizard and not can_ask:
        raise InputError("--wizard needs a terminal (over SSH: ssh -t), and neither --json nor --yes.")
    arguments = arguments or ([asking.model()] if can_ask else [])
    job = mesh_plans.PlannedJob(arguments, planned_config(arguments), tokens, price)
    name = hardware or job.config.hardware.compile_topology
    target = write and job.file.writable(write)
    is_on_screen = wizard or (can_ask and not name)
    chips = job.planner.hardware(name or (asking.hardware(HARDWARE_HELP) if can_ask else THIS_HOST))
    candidates = job.planner.rank(chips)
    verdict = job.ranking(chips, candidates[:2]).verdict()
    if is_on_screen:
        chips, candidates = asking.candidate(job, chips, candidates)
        target = target or job.file.writable(asking.file(job))
        verdict = ""  # The screen has shown it, and the user may have chosen another.
    candidates = candidates[: top or (None if as_json else 10)]
    reports = mesh_plans.compile_candidates(candidates[: top or 3], chips) if verify else []
    if as_json:
        mesh_plans.print_ranking_json(job.ranking(chips, candidates), reports)
    else:
        mesh_plans.print_ranking(job.ranking(chips, candidates), reports, verdict)
    verdicts = [report["fits"] for report in reports] or [each.fits for each in candidates]
    if not any(verdicts):
        raise typer.Exit(1)
    best = candidates[verdicts.index(True)]
    if target:
        job.file.write(target, best.settings(job.config))
    if not as_json:
        mesh_plans.print_next(job, chips, best, target or None, repeats=is_on_screen)
