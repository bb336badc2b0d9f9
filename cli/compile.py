"""maxdeck compile"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from maxdeck.cli.output import JobArguments, JsonFlag, print_json, print_table, say
from maxdeck.cli.waiting import phases
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import duration, size

HardwareOption = Annotated[
    str | None, typer.Option("--hardware", metavar="NAME", help="A slice, such as v6e-256 or v5p-128. Two: 2xv6e-256.")
]


def compile_(
    arguments: JobArguments = None,
    hardware: HardwareOption = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Stop before machine code, which takes most of the time.")
    ] = False,
    again: Annotated[bool, typer.Option("--again", help="Compile even if the answer is remembered.")] = False,
    hlo: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the compiled program's text.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the file of --hlo.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compile the real step for TPUs that this host lacks: its memory and collectives. Exits 1 if it does not fit.

    Example: maxdeck compile model_name=llama3.1-8b max_target_length=8192 --hardware v6e-8
    """
    from maxdeck.engine.plan.slices import find_slice
    from maxdeck.engine.tools.compile import compile_step
    from maxdeck.engine.tools.planning import planned_config

    config = planned_config(arguments)
    if not (name := hardware or config.hardware.compile_topology):
        raise InputError("Name the hardware to compile for: --hardware v6e-8, or compile_topology=v6e-8.")
    if hlo and (not hlo.parent.is_dir() or hlo.is_dir() or (hlo.exists() and not force)):
        raise InputError(f"Cannot write {hlo}. Name a new file in a folder that exists, or add --force.")
    with phases() as on_phase:
        chips = find_slice(name, abs(config.hardware.compile_topology_num_slices))
        report = compile_step(config, chips, on_phase, is_quick=quick, again=again, hlo=hlo)
    print_json(report) if as_json else _print_report(report)
    raise typer.Exit(0 if report["fits"] else 1)


def _print_report(report: dict[str, Any]) -> None:
    from maxdeck.engine.runs.story import mesh_suffix

    needed = report["bytes_per_device"]
    limit = size(report["limit_bytes"])
    say(
        f"{report['hardware']}{mesh_suffix(report['axes'])}: {report['global_batch_size']} x "
        f"{report['max_target_length']} tokens, {report['dtype']}, remat {report['remat_policy']}"
    )
    if sampler := report.get("sampler_bytes"):
        say(f"The sampler takes about {size(sampler)} of each device, beside what follows.")
    if not report["fits"]:
        say(f"It does not fit: a device needs {size(needed) if needed else 'more'}, and has {limit}.")
        say("`maxdeck mesh`, with the same arguments, looks for what does.")
        return
    on_host = f" The host keeps {size(report['host_bytes'])} for each." * (report["host_bytes"] > 2**20)
    say(f"It fits: {size(needed)} of {limit} a device.{on_host}\n")
    times = Counter[str]()
    total = Counter[str]()
    largest = Counter[str]()
    for each in report["collectives"]:
        times[each["kind"]] += each["times"]
        total[each["kind"]] += each["times"] * each["bytes"]
        largest[each["kind"]] = max(largest[each["kind"]], each["bytes"])
    rows = [(kind, f"{times[kind]:,}", size(largest[kind]), size(sent)) for kind, sent in total.most_common()]
    print_table(("collective", "a step", "largest", "in all"), rows) if rows else say("No collectives.")
    say("\nKernels: " + (", ".join(f"{name} x {n}" for name, n in report["kernels"].items()) or "XLA's alone"))
    if report["rematerializations"]:
        say(f"XLA had to replicate {report['rematerializations']} array(s) to change their sharding, which is slow.")
    say(
        f"{'Compiled' if report['finished'] else 'Laid out'} in {duration(report['seconds'])}"
        + (", earlier. --again repeats it." if report["remembered"] else ".")
    )
