"""Defines `maxdeck train`."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import JobArguments, JsonFlag, display_options
from maxdeck.cli.output import print_json, say, stderr_console, tell, write_line
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import printable
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.parallel.cluster import ProcessInfo
    from maxdeck.engine.runs.folder import RunFolder


DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="Check the config, data and model, but do not train.")]
DashboardFlag = Annotated[bool, typer.Option("--dashboard", help="Run in the background and open the dashboard.")]
DetachFlag = Annotated[bool, typer.Option("--detach", help="Run in the background, even if this terminal closes.")]


def train(
    arguments: JobArguments = None,
    dry_run: DryRunFlag = False,
    dashboard: DashboardFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Pretrain or fine-tune a model, or resume its run.

    Without arguments, it trains a small model for about a minute. To resume a run, repeat its command.

    Examples:
      # The one-minute quickstart
      maxdeck train
      # Fine-tune a Hugging Face model on a text file
      maxdeck train load_parameters_path=openai-community/gpt2 dataset_path=some.txt run_name=mine
      # Check a config file without starting the job
      maxdeck train job.yml learning_rate=1e-4 --dry-run
    """
    from maxdeck.engine.jobs.preflight import load_training_config, placed_run
    from maxdeck.engine.parallel.cluster import is_elastic

    if dry_run and (dashboard or detach):
        raise InputError("--dry-run starts nothing, so it cannot go with --dashboard or --detach.")
    if dashboard and (as_json or not is_interactive()):
        raise InputError("--dashboard needs a terminal (over SSH: ssh -t), and no --json. --detach needs neither.")
    config, run, place = placed_run(load_training_config(arguments or []))
    if is_elastic(config.hosts, place) and not (dry_run or dashboard or detach):
        _run_elastic(config, run, place, as_json)
    elif not (dashboard or detach):
        (_check if dry_run else _run)(config, run, place, as_json)
    elif place.count > 1:
        raise InputError("--detach and --dashboard are for one host. Use `maxdeck launch`, then `maxdeck monitor`.")
    else:
        _run_detached(arguments or [], config, run, dashboard, as_json)


def _run_elastic(config: "Config", run: "RunFolder", place: "ProcessInfo", as_json: bool) -> None:
    from maxdeck.engine.launch.elastic import supervise
    from maxdeck.engine.launch.process_groups import ElasticCluster
    from maxdeck.engine.parallel.devices import choose_platform

    platform = choose_platform(config.hardware, quiet=True)
    ending = supervise(ElasticCluster(config, place, platform, ("--json",) * as_json), run)
    if ending.output:
        write_line(ending.output.rstrip(), sys.stdout)
    raise typer.Exit(ending.code)


def _run_detached(arguments: list[str], config: "Config", run: "RunFolder", dashboard: bool, as_json: bool) -> None:
    from maxdeck.cli import monitor
    from maxdeck.cli.runs import describe_run
    from maxdeck.engine.launch.detach import detach

    job = detach("train", arguments, config, run)
    path = shlex.quote(str(run.path))
    tell("note:", f"Process {job.process.pid} runs on its own, even after Ctrl-C. It prints to {job.output}.", "yellow")
    with working("starting"):
        has_started = job.wait_until_started()
    if not has_started:
        write_line(printable(job.take_output().rstrip()), sys.stderr)
        if code := job.process.returncode:
            raise typer.Exit(code if code > 0 else 128 - code)
    if dashboard:
        watch = monitor.show_dashboard([run], display_options())
        raise typer.Exit(int(watch.state in ("failed", "crashed")))
    if as_json:
        print_json(describe_run(run) | {"pid": job.process.pid if has_started else None})
    elif has_started:
        say(f"Started {run.path}. Next:\n  maxdeck monitor {path}\n  maxdeck runs stop {path}")


def _check(config: "Config", run: "RunFolder", place: "ProcessInfo", as_json: bool) -> None:
    from maxdeck.engine.parallel.cluster import connected_hosts
    from maxdeck.engine.parallel.devices import open_devices
    from maxdeck.engine.runs.event_text import describe_job

    with working("checking"), connected_hosts(place, config.hosts, run.path):
        devices = open_devices(config.hardware)
        from maxdeck.engine.jobs.dry_run import dry_run

        facts = dry_run(config, run, devices)
    if as_json:
        print_json({"path": str(run.path), **facts})
    else:
        say(f"{describe_job(facts)}\nEverything checks out. The run's folder would be {run.path}.")


def _run(config: "Config", run: "RunFolder", place: "ProcessInfo", as_json: bool) -> None:
    from maxdeck.cli.runs import describe_run
    from maxdeck.engine.launch.elastic import ending_held_back
    from maxdeck.engine.parallel.cluster import connected_hosts
    from maxdeck.engine.parallel.devices import open_devices
    from maxdeck.engine.runs.bucket_sync import hold_run_folder
    from maxdeck.tui.progress import Progress

    samples: list[dict[str, Any]] = []

    def keep_sample(event: dict[str, Any]) -> None:
        if event["type"] == "sample" and "name" not in event:
            samples.append(event)

    with (
        connected_hosts(place, config.hosts, run.path),
        hold_run_folder(run) as mirror,
        Progress(stderr_console()) as progress,
    ):
        devices = open_devices(config.hardware, run.path)
        from maxdeck.engine.jobs.run import train

        run, signal_number = train(config, run, devices, [progress, keep_sample], mirror)
    code = 128 + signal_number if signal_number else 0
    if run.host:  # The first host tells how it ended.
        raise typer.Exit(code)
    facts = describe_run(run)
    with ending_held_back():
        if as_json:
            print_json(facts)
        elif facts["state"] == "stopped":
            saved = f"checkpoint {facts['checkpoint']} is saved. The same command resumes {run.path}"
            saved = "nothing is saved" if facts["checkpoint"] is None else saved
            say(f"Stopped before step {facts['steps_done']}; {saved}.")
        else:
            _print_ending(facts, samples, config)
    raise typer.Exit(code)


def _print_ending(facts: dict[str, Any], samples: list[dict[str, Any]], config: "Config") -> None:
    from maxdeck.engine.jobs.inputs import tokenizer_model_name

    for sample in samples:
        text = sample["prompt"] + sample["text"]
        say("\nA sample from the model:\n\n" + "\n".join(f"    {line}" for line in text.splitlines()))
    path = shlex.quote(facts["path"])
    say(f"\n{facts['path']} has done {facts['steps_done']} step(s). Next:")
    if facts["checkpoint"] is not None:
        has_tokenizer = config.data.tokenizer_path or tokenizer_model_name(config)
        takes_text = has_tokenizer or not config.is_language_model  # A video model's text encoder has its own.
        say(f"  maxdeck {config.kind.next_command(path) if takes_text else f'inspect {path}'}")
    say(f"  maxdeck monitor {path}")
    if samples:
        say("  maxdeck train load_parameters_path=openai-community/gpt2 dataset_path=YOUR.txt")
