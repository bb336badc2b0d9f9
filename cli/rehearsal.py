"""Runs `maxdeck rl --rehearse`, and prints its report."""

import math
from typing import Any

import typer

from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import counted
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import figure

_PROBES = {
    "right": "the right answer",
    "wrong": "a wrong answer",
    "empty": "an empty answer",
    "copied": "a copy of the prompt",
    "long": "a long answer that says nothing",
}


def rehearse(arguments: list[str], prompts: int, as_json: bool) -> None:
    """Samples and scores without training. It exits with 1 if it finds a problem."""
    from maxdeck.engine.jobs.preflight import load_training_config, placed_run
    from maxdeck.engine.parallel.devices import open_devices

    config, run, place = placed_run(load_training_config(arguments))
    if place.count > 1:
        raise InputError("--rehearse runs on one host. Add skip_jax_distributed_system=true.")
    with counted("loading") as progress:
        devices = open_devices(config.hardware)
        from maxdeck.engine.jobs import rehearsal

        report = rehearsal.rehearse(config, run, devices, prompts, progress)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    raise typer.Exit(1 if report["problems"] else 0)


def _print_report(report: dict[str, Any]) -> None:
    say("{informative_prompts} of {prompts} prompts can teach something: their rewards differ.".format_map(report))
    say("{truncated} of {completions} completions were cut off, and {failed} failed.\n".format_map(report))
    rows = [("the model's completions", report["reward"]), *((f"  {x}", y) for x, y in report["rewards"].items())]
    rows += [(label, report["probes"][name]) for name, label in _PROBES.items()]
    scored = [(label, figure(reward, 3)) for label, reward in rows if not math.isnan(reward)]
    print_table(("answer", "mean reward"), scored, keeps_spaces=True)
    say()
    for name, text in report["problems"].items():
        say(f"{name}: {text}")
    if not report["problems"]:
        say("No problem was found.")
