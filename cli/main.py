"""The command tree, and the one place where failures become messages and exit codes."""

import gc
import os
import signal
import sys
from typing import Annotated

import typer

from maxdeck import __version__
from maxdeck.cli import (
    bench,
    chat,
    compile,
    completion,
    config,
    convert,
    data,
    decode,
    evaluate,
    inspect,
    launch,
    lookup,
    mesh,
    monitor,
    post_training,
    runs,
    serve,
    suite,
    train,
    use,
    verify,
)
from maxdeck.cli.hidden_arguments import hide_secrets
from maxdeck.cli.output import OutputDirectory, tell
from maxdeck.cli.waiting import counted
from maxdeck.cli.wizards import bringup, init
from maxdeck.engine import notices
from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.storage import downloads
from maxdeck.engine.train.signals import quit_now
from maxdeck.tui.terminal import is_interactive

app = typer.Typer(
    help="Train language models with JAX on TPUs, GPUs and CPUs. Start with: maxdeck train\n\n"
    "With no command, in a terminal: the home screen.",
    add_completion=False,
    rich_markup_mode=None,  # Plain help is quick, and `[CONFIG]` is not markup.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (
    *(init.init, train.train, *post_training.COMMANDS),
    *(monitor.monitor, use.generate, use.score, chat.chat, serve.serve),
    *(decode.decode, evaluate.evaluate, inspect.inspect, convert.convert, mesh.mesh, compile.compile_),
    *(bench.bench, verify.verify, bringup.bringup, lookup.models, lookup.doctor, completion.completion),
):
    app.command({evaluate.evaluate: "eval", compile.compile_: "compile"}.get(command))(command)
app.command(hidden=True)(completion.complete)
for name, group in {"config": config, "data": data, "runs": runs, "launch": launch, "suite": suite}.items():
    app.add_typer(group.app, name=name, no_args_is_help=True)


@app.callback(invoke_without_command=True)
def options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks. It goes before or after any command.")
    ] = False,
    directory: OutputDirectory = "runs",
    readonly: monitor.ReadonlyFlag = False,
    no_mouse: monitor.NoMouseFlag = False,
    ascii_: monitor.AsciiFlag = False,
    light: monitor.LightFlag = False,
) -> None:
    if version:
        print(f"maxdeck {__version__}")
        raise typer.Exit
    if context.invoked_subcommand:
        if directory != "runs" or readonly or no_mouse or ascii_ or light:
            raise InputError(
                f"Options before a command are the home screen's. Put them after {context.invoked_subcommand}."
            )
    elif is_interactive() and sys.stdout.isatty():
        monitor.show_home(directory, monitor.manners_of(readonly, no_mouse, ascii_, light))
    else:
        print(context.get_help())


def run(arguments: list[str]) -> int:
    told: set[str] = set()

    def tell_once(text: str) -> None:
        if text not in told:
            told.add(text)
            tell("note:", text, "yellow")

    try:
        with notices.listening(tell_once):
            app([argument for argument in arguments if argument != "--debug"], prog_name="maxdeck")
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else 1
    except Exception as error:
        if "--debug" in arguments:
            import traceback

            tell("debug:", traceback.format_exc(), "dim")
        if isinstance(error, InputError):
            for problem in error.problems:
                tell("error:", problem, "bold red")
            return 2
        unexpected = f"{type(error).__name__}: {first_line(error)}. Add --debug for the traceback."
        tell("error:", str(error) if isinstance(error, JobError | OSError) else unexpected, "bold red")
        return 1
    return 0


def main() -> None:
    arguments = hide_secrets(sys.argv[1:])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, quit_now)  # Until a job has something to save.
    gc.set_threshold(20_000)  # At Python's 700, collecting takes a fifth of the time that imports and tracing do.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA's own warnings.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.stderr.isatty():
        downloads.display = counted
    sys.exit(run(arguments))
