"""Defines `maxdeck monitor`, and starts the full-screen displays, including the home screen."""

import gc
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.options import AsciiFlag, LightFlag, NoMouseFlag, OutputDirectory, ReadonlyFlag, display_options
from maxdeck.cli.output import say, tell, write_line
from maxdeck.engine.errors import InputError
from maxdeck.engine.program import PROGRAM
from maxdeck.tui import terminal
from maxdeck.tui.terminal import DisplayOptions

if TYPE_CHECKING:
    from maxdeck.engine.runs.folder import RunFolder
    from maxdeck.engine.runs.watch import Watch


def monitor(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN ...]", help="Run folders or names. Default: the latest run.")
    ] = None,
    directory: OutputDirectory = "runs",
    once: Annotated[bool, typer.Option("--once", help="Print one frame as plain text, and exit.")] = False,
    readonly: ReadonlyFlag = False,
    no_mouse: NoMouseFlag = False,
    ascii_: AsciiFlag = False,
    light: LightFlag = False,
) -> None:
    """Watch runs in a full-screen dashboard.

    A run can be live, finished or crashed, on a disk or in a bucket. Quitting the dashboard never stops a job.

    Examples:
      # The most recently updated run
      maxdeck monitor
      # One frame of plain text, for a script or a log
      maxdeck monitor mine --once
    """
    from maxdeck.engine.runs.folder import find_run

    folders = list(dict.fromkeys(find_run(name, directory) for name in runs)) if runs else [_latest_run(directory)]
    options = display_options(readonly, no_mouse, ascii_, light)
    if once:
        _print_frames(folders, ascii_ or terminal.needs_ascii(sys.stdout))
    elif terminal.is_interactive():
        show_dashboard(folders, options)
    else:
        raise InputError("The dashboard needs a terminal (over SSH: ssh -t). --once prints one plain frame.")


def show_dashboard(runs: Sequence["RunFolder"], options: DisplayOptions) -> "Watch":
    """Shows the dashboard until the user quits. Returns the last known state of the first run."""
    gc.disable()  # Garbage collection during imports would take a tenth of the time to the first frame.
    from maxdeck.engine.runs.watch import Watch

    watches = [Watch(run) for run in runs]
    watches[0].take(watches[0].fetch())  # So that the first frame is a full one.
    terminal.tune_for_slow_links()
    from maxdeck.tui.dashboard_state import DashboardState
    from maxdeck.tui.screens.dashboard import Dashboard

    run_app(lambda: Dashboard(DashboardState(watches, options)), options)
    for watch in watches:
        path = shlex.quote(str(watch.run.path))
        hint = ""
        if watch.is_live:
            hint = f" `maxdeck monitor {path}` shows it again, and `maxdeck runs stop {path}` ends it."
        say(f"{watch.run.path}: {watch.state}, {watch.summary.steps_done} step(s) done.{hint}")
    return watches[0]


def show_home(directory: str, options: DisplayOptions) -> None:
    """Shows the home screen, and returns to it after each command that the user starts from it."""
    from maxdeck.engine.storage.buckets import any_path

    terminal.tune_for_slow_links()
    from maxdeck.tui.screens.home import Home

    while command := run_app(lambda: Home(any_path(directory), options), options):
        # A wizard cannot ask from inside the screen's event loop. Ctrl-C ends it, and this too.
        subprocess.run([*PROGRAM, *command], check=False)
        tell("", "Press Enter for the home screen, or Ctrl-C to leave.", "none")
        if not sys.stdin.readline():
            return


def run_app(first_screen: Callable[[], Any], options: DisplayOptions) -> tuple[str, ...] | None:
    """Runs the Textual app on a screen. Returns the arguments of the command that the user chose, if any."""
    import signal

    from maxdeck.tui.app import MaxdeckApp

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    app = MaxdeckApp(first_screen, options)
    gc.freeze()
    gc.enable()
    command = app.run(mouse=options.has_mouse)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if app.return_code:
        raise typer.Exit(app.return_code)
    return command


def _latest_run(directory: str) -> "RunFolder":
    from maxdeck.engine.runs.folder import list_runs
    from maxdeck.engine.runs.watch import read_summary
    from maxdeck.engine.storage.buckets import any_path

    if not (runs := list_runs(any_path(directory))):
        raise InputError(f"There are no runs in {directory}. Name a run's folder, or start one with `maxdeck train`.")
    return max(runs, key=lambda run: read_summary(run).updated or 0) if len(runs) > 1 else runs[0]


def _print_frames(runs: Sequence["RunFolder"], is_ascii: bool) -> None:
    from rich.console import Console

    from maxdeck.engine.runs.watch import Watch
    from maxdeck.tui.render.axes import View
    from maxdeck.tui.render.frame import frame

    console = Console(highlight=False, markup=False, emoji=False)
    view = View(glyphs="ascii" if is_ascii else "braille")
    for index, run in enumerate(runs):
        with console.capture() as captured:
            console.print(frame(Watch(run).catch_up(), view, console.width))
        text = "\n".join(line.rstrip() for line in captured.get().splitlines())
        if index:
            write_line("")
        write_line(terminal.as_ascii(text) if is_ascii else text)
