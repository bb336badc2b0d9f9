"""Defines `maxdeck bench`."""

from typing import Annotated, Any

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.output import print_json, print_table, say
from maxdeck.cli.progress import phases
from maxdeck.engine.errors import InputError

_REPEATS = 5


def bench(
    arguments: JobArguments = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Try remat policies and block sizes, and save the best.")
    ] = False,
    repeats: Annotated[
        int, typer.Option(min=1, max=1000, help="Repeats of each timing. The median is reported.")
    ] = _REPEATS,
    as_json: JsonFlag = False,
    check: Annotated[
        bool, typer.Option("--check", help="Instead of timing, compare each fast kernel with its CPU reference.")
    ] = False,
) -> None:
    """Benchmark a training step and its kernels on this host.

    Speeds are compared with that of a large matmul. It needs no data or weights.

    Examples:
      maxdeck bench model_name=qwen3-0.6b max_target_length=4096
      # Find the fastest remat policy and block sizes, and use them in later runs
      maxdeck bench model_name=qwen3-0.6b max_target_length=4096 --tune
    """
    from maxdeck.engine.jobs.planning import planned_config
    from maxdeck.engine.parallel.devices import open_devices

    if check and (tune or repeats != _REPEATS):
        raise InputError("--check times nothing, so it cannot go with --tune or --repeats. Run them separately.")
    config = planned_config(arguments)
    with phases("opening the devices") as on_phase:
        devices = open_devices(config.hardware)
        from maxdeck.engine.bench import tuning
        from maxdeck.engine.bench.timing import Bench
        from maxdeck.engine.infer.loading import matmul_precision

        with matmul_precision(config):
            timing = Bench(config, devices, repeats, on_phase)
            tried = tuning.tune(timing) if tune else []
            report = _checked(timing) if check else timing.report(timing.job()) | {"tried": tried}
    if as_json:
        print_json(report)
    elif check:
        _print_findings(report)
    else:
        _print_report(report)
    raise typer.Exit(int(check and not report["matches"]))


def _checked(timing: Any) -> dict[str, Any]:
    from maxdeck.engine.bench.checking import check

    job, findings = check(timing)
    rows = [finding._asdict() | {"holds": finding.holds} for finding in findings]
    return {"job": job.facts(), "matches": all(row["holds"] for row in rows), "findings": rows}


def _print_findings(report: dict[str, Any]) -> None:
    from maxdeck.engine.runs.event_text import describe_setup

    say(f"{report['job']['model']}\n{describe_setup(report['job'])}\n")
    rows = (
        (x["what"], f"{x['error']:.1e}", f"{x['limit']:.1e}", "ok" if x["holds"] else "FAILED")
        for x in report["findings"]
    )
    print_table(("compared", "error", "limit", ""), rows)
    plainer = "attention=xla leaves out the Pallas and cuDNN kernels for attention and recurrence."
    say("\nAll match their references." if report["matches"] else f"\nNot all match. {plainer}")


def _milliseconds(seconds: float | None) -> str:
    return "out of memory" if seconds is None else f"{1e3 * seconds:,.2f} ms"


def _print_report(report: dict[str, Any]) -> None:
    from maxdeck.engine.runs.event_text import describe_setup

    if report["tried"]:
        cells = []
        for trial in report["tried"]:
            change = " ".join(f"{name}={str(value).lower()}" for name, value in trial["change"].items())
            verdict = "kept" if change and trial["kept"] else ""
            cells.append((change or "baseline", _milliseconds(trial["seconds"]), verdict))
        print_table(("tried", "step", ""), cells)
        say("New runs of this job on this host will use the best values, except for keys that you set.\n")
    job = report["job"]
    step = report["step"]
    say(f"{job['model']}, {job['global_batch_size']} x {job['max_target_length']} tokens\n{describe_setup(job)}\n")

    def row(name: str, calls: int, x: dict[str, float]) -> tuple[object, ...]:
        shares = (f"{share:.0%}" for share in (x["share_of_ceiling"], calls * x["seconds"] / step["seconds"]))
        return name, _milliseconds(x["seconds"]), calls, f"{x['tflops_per_device']:.3g}", *shares

    lines = [row("step", 1, step), *(row(x["name"], x["calls"], x) for x in report["kernels"])]
    print_table(("", "time", "calls", "TFLOP/s", "of the ceiling", "of the step"), lines)
    ceiling = f"a large {job['dtype']} matmul: {report['ceiling_tflops']:.3g} TFLOP/s"
    say(f"\n{step['tokens_per_second']:,.0f} tokens/s. The ceiling is {ceiling}.")
    say("Each kernel is timed alone, forward and backward.")
