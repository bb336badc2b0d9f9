"""Defines `maxdeck runs set` and `fork`, which change the course of a run."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import JsonFlag, OutputDirectory
from maxdeck.cli.output import print_json, say
from maxdeck.cli.progress import working
from maxdeck.cli.runs import RunArgument, WaitFlag, describe_run, watch_live_run
from maxdeck.cli.train import DashboardFlag, DetachFlag, train
from maxdeck.engine.errors import InputError

if TYPE_CHECKING:
    from maxdeck.engine.runs.folder import RunFolder

Keys = Annotated[list[str] | None, typer.Argument(metavar="key=value ...", help="The keys to change.")]


def set(run: RunArgument, keys: Keys = None, wait: WaitFlag = False, directory: OutputDirectory = "runs") -> None:
    """Change a live run at its next step.

    Nothing is compiled again. The change is logged and marked on the charts, and a resume keeps it.

    These keys can change: steps, num_epoch, learning_rate, lr_schedule_type, learning_rate_schedule_steps,
    warmup_steps_fraction, warmup_steps, learning_rate_final_fraction, wsd_decay_steps_fraction, wsd_decay_style,
    cooldown_steps, cooldown_final_fraction, gradient_clipping_threshold, adam_weight_decay, adam_b1, adam_b2,
    muon_weight_decay, muon_beta, mixture_weights, eval_interval, checkpoint_period and checkpoint_interval_seconds.

    Examples:
      maxdeck runs set mine learning_rate=1e-4 checkpoint_period=500 --wait
    """
    from maxdeck.engine.config.live import checked_request, with_values
    from maxdeck.engine.config.load import validate
    from maxdeck.engine.config.schema import FIELDS
    from maxdeck.engine.config.sources import read_config
    from maxdeck.engine.runs import control

    asked = overrides_in(keys)
    if not asked:
        raise InputError("Nothing to change. Add key=value, such as learning_rate=1e-4.")
    watch = watch_live_run(run, directory, "set")
    done = watch.summary.steps_done
    config, _ = validate({name: value for name, value in read_config(watch.run.config).items() if name in FIELDS})
    settings = checked_request(config, asked, step=done, batch=done, data_sets=watch.summary.facts.data_sets)
    changed = with_values(config, settings)
    changed.optimizer.report_idle_steps(changed.run.steps or 0)
    request = control.change_request(asked)
    control.send_request(watch.run, request)
    say(f"Asked {watch.run.path} to change {', '.join(settings)} at its next step.")
    if wait:
        with working("waiting"):
            outcome = control.wait_for_outcome(watch, request)
        say(outcome)


def fork(
    run: RunArgument,
    keys: Keys = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="N", help="The checkpoint to branch from, or `start`. Default: the newest."),
    ] = None,
    cooldown: Annotated[
        int | None,
        typer.Option(min=1, max=2**30, metavar="STEPS", help="Decay the learning rate to 0 over these steps, and end."),
    ] = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Only create the branch, to launch it later.")] = False,
    dashboard: DashboardFlag = False,
    detach: DetachFlag = False,
    directory: OutputDirectory = "runs",
    as_json: JsonFlag = False,
) -> None:
    """Branch a new run, and train it.

    The branch continues from a checkpoint with the optimizer's state and the position in the data, and its charts
    include its parent's history. It needs a run_name, and takes any key that a resume takes. To resume a branch, repeat
    its command.

    Examples:
      maxdeck runs fork mine run_name=cooled --cooldown 5
    """
    from maxdeck.engine.jobs.fork import prepare_branch
    from maxdeck.engine.runs.folder import find_run

    overrides = overrides_in(keys)
    if no_train and (dashboard or detach):
        raise InputError("--no-train starts nothing, so it cannot go with --dashboard or --detach.")
    if "coordinator_address" in overrides:
        raise InputError("Fork once with --no-train, and then train or launch the branch's folder on all hosts.")
    with working("forking"):
        branch = prepare_branch(find_run(run, directory), step, overrides, cooldown or 0)
    if no_train and as_json:
        print_json(describe_run(branch.run))
    elif no_train:
        say(f"{branch.run.path} is ready. Next:\n  maxdeck train {shlex.quote(str(branch.run.path))}")
    else:
        arguments = [str(branch.run.config), *(f"{name}={value}" for name, value in branch.keys.items()), *(keys or ())]
        try:
            train(arguments, dashboard=dashboard, detach=detach, as_json=as_json)
        except (InputError, typer.Exit) as ending:
            is_refused = isinstance(ending, InputError) or ending.exit_code == 2
            if is_refused and branch.is_new:
                _remove_if_untrained(branch.run)
            raise


def overrides_in(keys: list[str] | None) -> dict[str, Any]:
    """Parses arguments that must all be key=value."""
    from maxdeck.engine.config.sources import split_arguments

    word, overrides = split_arguments(keys or [])
    if word is not None:
        raise InputError(f"Expected key=value, with no spaces around the =, but got {word!r}.")
    return overrides


def _remove_if_untrained(branch: "RunFolder") -> None:
    """Removes a branch whose job was refused, so that the corrected command starts afresh."""
    from maxdeck.engine.runs.deletion import delete_run
    from maxdeck.engine.runs.summary import FORKED
    from maxdeck.engine.runs.watch import read_summary

    if read_summary(branch).reason == FORKED:
        delete_run(branch)
