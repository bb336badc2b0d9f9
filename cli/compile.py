"""Defines `maxdeck compile`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import phases
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import duration, size

STAND_IN_NOTE = (
    "cuDNN compiles only on a card, so its attention was replaced by empty calls with the same inputs and outputs. "
    "Its workspace is not counted."
)
HardwareOption = Annotated[
    str | None, typer.Option("--hardware", metavar="NAME", help="TPUs or GPUs, such as v6e-256, 2xv5p-128 or h100-8.")
]


def compile_(
    arguments: JobArguments = None,
    hardware: HardwareOption = None,
    lower_only: Annotated[
        bool, typer.Option("--lower-only", help="Only lower the step and list its kernels. This needs no extra.")
    ] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Skip code generation, which takes most of the time.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Compile even if the result is cached.")] = False,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the program as text.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the --hlo file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile a training step ahead of time for TPUs or GPUs.

    It reports the step's memory, collectives and kernels. It needs the tpu or the cuda extra, but no chip. It exits
    with 1 if the step does not fit in memory.

    Examples:
      maxdeck compile model_name=llama3.1-8b max_target_length=8192 --hardware v6e-8
      maxdeck compile model_name=qwen3-30b-a3b ici_expert_parallelism=8 --hardware h100-16 --lower-only
    """
    from maxdeck.engine.aot.compile import compile_step, lower_step
    from maxdeck.engine.jobs.planning import planned_config
    from maxdeck.engine.plan.hardware import find_slice

    config = planned_config(arguments)
    if not (name := hardware or config.hardware.compile_topology):
        raise InputError("Name the hardware to compile for: --hardware v6e-8, or compile_topology=v6e-8.")
    if hlo and (not hlo.parent.is_dir() or hlo.is_dir() or (hlo.exists() and not force)):
        raise InputError(f"Cannot write {hlo}. Name a new file in a folder that exists, or add --force.")
    if lower_only and quick:
        raise InputError("--quick shortens a compilation, and --lower-only compiles nothing. Remove one of them.")
    chips = find_slice(name, abs(config.hardware.compile_topology_num_slices))
    with phases() as on_phase:
        if lower_only:
            report = lower_step(config, chips, on_phase, hlo=hlo)
        else:
            report = compile_step(config, chips, on_phase, is_quick=quick, again=again, hlo=hlo)
    if as_json:
        print_json(report)
    elif lower_only:
        _print_lowering(report)
    else:
        _print_report(report)
    raise typer.Exit(0 if lower_only or report["fits"] else 1)


def _job_line(report: dict[str, Any]) -> str:
    from maxdeck.engine.runs.event_text import mesh_suffix

    return (
        f"{report['hardware']}{mesh_suffix(report['axes'])}: {report['global_batch_size']} x "
        f"{report['max_target_length']} tokens, {report['dtype']}, remat {report['remat_policy']}"
    )


def _print_lowering(report: dict[str, Any]) -> None:
    say(_job_line(report) + "\n")
    if report["kernels"]:
        print_table(("kernel", "per step"), [(name, f"{times:,}") for name, times in report["kernels"].items()])
    else:
        say("The step has no kernels but XLA's.")
    say(f"\nLowered in {duration(report['seconds'])}. It was not compiled, so its memory is not known.")


def _print_report(report: dict[str, Any]) -> None:
    needed = report["bytes_per_device"]
    limit = size(report["limit_bytes"])
    say(_job_line(report))
    if report["stand_ins"]:
        say(STAND_IN_NOTE)
    if sampler := report.get("sampler_bytes"):
        say(f"The sampler takes about {size(sampler)} of each device, in addition to the following.")
    if not report["fits"]:
        say(f"It does not fit: a device needs {size(needed) if needed else 'more'}, and has {limit}.")
        say("Run `maxdeck mesh` with the same arguments to find a sharding that fits.")
        return
    on_host = f" The host holds {size(report['host_bytes'])} per device." if report["host_bytes"] > 2**20 else ""
    say(f"It fits: {size(needed)} of {limit} per device.{on_host}\n")
    times = Counter[str]()
    total = Counter[str]()
    largest = Counter[str]()
    for each in report["collectives"]:
        times[each["kind"]] += each["times"]
        total[each["kind"]] += each["times"] * each["bytes"]
        largest[each["kind"]] = max(largest[each["kind"]], each["bytes"])
    rows = [(kind, f"{times[kind]:,}", size(largest[kind]), size(sent)) for kind, sent in total.most_common()]
    if rows:
        print_table(("collective", "per step", "largest", "total"), rows)
    else:
        say("No collectives.")
    say("\nKernels: " + (", ".join(f"{name} x {n}" for name, n in report["kernels"].items()) or "only XLA's"))
    if report["rematerializations"]:
        say(f"XLA had to replicate {report['rematerializations']} array(s) to change their sharding, which is slow.")
    say(
        f"{'Compiled' if report['finished'] else 'Compiled without code generation'} in {duration(report['seconds'])}"
        + (" (cached). Add --again to recompile." if report["remembered"] else ".")
    )
