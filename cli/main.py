"""Builds the command tree, and turns failures into messages and exit codes."""

import gc
import os
import signal
import sys
from collections.abc import Callable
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
    doctor,
    eval,
    generate,
    inspect,
    launch,
    manage_runs,
    mesh,
    models,
    monitor,
    post_training,
    preview_server,
    profile,
    runs,
    score,
    serve,
    suite,
    sweep,
    train,
    verify,
)
from maxdeck.cli.help import HelpCommand, HelpGroup
from maxdeck.cli.hidden_arguments import hide_secrets
from maxdeck.cli.options import AsciiFlag, LightFlag, NoMouseFlag, OutputDirectory, ReadonlyFlag, display_options
from maxdeck.cli.output import tell
from maxdeck.cli.progress import counted
from maxdeck.cli.wizards import bringup, init
from maxdeck.engine import notices, transformers_import
from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.storage import download_progress
from maxdeck.engine.train.signals import quit_now
from maxdeck.tui.terminal import is_interactive


class _Maxdeck(HelpGroup):
    panels = {
        "Train": ("init", "train", "sft", "dpo", "kto", "reward", "distill", "rl", "sweep"),
        "Follow runs": ("monitor", "runs", "profile"),
        "Check configs and data": ("config", "data", "models"),
        "Use and evaluate a model": ("generate", "chat", "serve", "decode", "score", "eval"),
        "Inspect and convert checkpoints": ("inspect", "convert"),
        "Scale up": ("mesh", "compile", "bench", "launch"),
        "Add and test models": ("bringup", "verify", "suite"),
        "Set up this host": ("doctor", "completion"),
    }


_COMMANDS: dict[str, Callable[..., None]] = {
    "init": init.init,
    "train": train.train,
    **{command.__name__: command for command in post_training.COMMANDS},
    "sweep": sweep.sweep,
    "monitor": monitor.monitor,
    "profile": profile.profile,
    "models": models.models,
    "generate": generate.generate,
    "chat": chat.chat,
    "serve": serve.serve,
    "decode": decode.decode,
    "score": score.score,
    "eval": eval.evaluate,
    "inspect": inspect.inspect,
    "convert": convert.convert,
    "mesh": mesh.mesh,
    "compile": compile.compile_,
    "bench": bench.bench,
    "bringup": bringup.bringup,
    "verify": verify.verify,
    "doctor": doctor.doctor,
    "completion": completion.completion,
}
# These use transformers only for its tokenizers.
_WITHOUT_TORCH = {
    "generate",
    "chat",
    "serve",
    "decode",
    "score",
    "train",
    "sft",
    "dpo",
    "kto",
    "reward",
    "distill",
    "rl",
}
_GROUPS = {"runs": runs.app, "config": config.app, "data": data.app, "launch": launch.app, "suite": suite.app}

app = typer.Typer(
    cls=_Maxdeck,
    add_completion=False,
    rich_markup_mode=None,  # `[CONFIG]` is not markup.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for name, command in _COMMANDS.items():
    app.command(name, cls=HelpCommand)(command)
app.command(hidden=True)(completion.complete)
app.command(hidden=True)(preview_server.preview_server)
for command in manage_runs.COMMANDS:
    runs.app.command()(command)
for name, group in _GROUPS.items():
    app.add_typer(group, name=name, cls=HelpGroup, no_args_is_help=True)
    for subcommand in group.registered_commands:
        subcommand.cls = HelpCommand


@app.callback(invoke_without_command=True)
def options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks. Works with any command.")] = False,
    directory: OutputDirectory = "runs",
    readonly: ReadonlyFlag = False,
    no_mouse: NoMouseFlag = False,
    ascii_: AsciiFlag = False,
    light: LightFlag = False,
) -> None:
    """Train language, multimodal and video models with JAX on TPUs, GPUs and CPUs.

    Without a command, in a terminal, it opens the deck, where you start, follow and use runs. Add --help to any
    command to see its options and examples.

    Examples:
      # Check this host, then train a small model for about a minute
      maxdeck doctor
      maxdeck train
    """
    if version:
        print(f"maxdeck {__version__}")
        raise typer.Exit
    if context.invoked_subcommand:
        if directory != "runs" or readonly or no_mouse or ascii_ or light:
            raise InputError(
                f"Options before a command only apply to the deck. Put them after {context.invoked_subcommand}."
            )
    elif is_interactive() and sys.stdout.isatty():
        monitor.show_deck(directory, display_options(readonly, no_mouse, ascii_, light))
    else:
        print(context.get_help())


def run(arguments: list[str]) -> int:
    """Runs one command line in this process, and returns its exit code: 2 for bad input, 1 for other failures."""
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
    """Runs the `maxdeck` program: hides secrets from `ps`, sets up signals, and exits with the command's code."""
    arguments = hide_secrets(sys.argv[1:])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, quit_now)  # Training replaces this once it has something to save.
    gc.set_threshold(20_000)  # At Python's 700, collecting takes a fifth of the time that imports and tracing do.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Hides XLA's warnings.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.stderr.isatty():
        download_progress.display = counted
    transformers_import.skips_torch = bool(arguments) and arguments[0] in _WITHOUT_TORCH
    code = run(arguments)
    gc.freeze()  # Python would otherwise search all objects for garbage several times as it exits.
    sys.exit(code)
