"""Defines `maxdeck bringup`."""

import shlex
import sys
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from maxdeck.cli.options import JsonFlag, Overrides, parse_overrides
from maxdeck.cli.output import print_json, write_line
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.text import printable

if TYPE_CHECKING:
    from maxdeck.cli.wizards.interview import Interview
    from maxdeck.engine.bringup.checklist import BringUp, ChecklistStep
    from maxdeck.engine.verify.findings import Finding

_KEYS = ("hf_access_token",)


def bringup(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="A Hugging Face id or folder.")] = None,
    overrides: Overrides = None,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Where to write model.py, or to resume.")] = None,
    layers: Annotated[
        str | None, typer.Option(metavar="all|N|none", help="How many layers of the real weights to verify.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Use the defaults instead of asking.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Rewrite the files, discarding any edits.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add support for a new Hugging Face architecture.

    It writes the model family's file, DIR/model.py, and verifies it against transformers. Run it again after editing
    that file: it keeps your edits and repeats the checks. It needs the verify extra.

    Examples:
      maxdeck bringup EleutherAI/pythia-70m --out pythia --yes
    """
    from maxdeck.cli.wizards.interview import Interview
    from maxdeck.engine.bringup.answers import (
        CHECKLIST_FILE,
        check_folder,
        default_folder,
        layer_count,
        published_model,
    )
    from maxdeck.engine.bringup.report import RESUMING, STEPS, LayerMatch, layer_line, step_lines
    from maxdeck.engine.storage.files import local_path
    from maxdeck.tui.terminal import is_interactive

    def show(text: str) -> None:
        write_line(printable(text), sys.stderr if as_json else None)

    def show_step(step: "ChecklistStep") -> bool:
        show("\n".join(step_lines(step.name, step.passed, step.notes)))
        return step.passed

    def show_layer(spinner: ExitStack, index: int, total: int, finding: "Finding") -> None:
        spinner.close()
        show(layer_line(LayerMatch(index, total, finding.holds, *finding)))

    keys = parse_overrides(overrides)
    if others := [name for name in keys if name not in _KEYS]:
        raise InputError(f"bringup takes the model as it is published. Remove {short_list(others)}.")
    if model is None and (yes or not is_interactive()):
        raise InputError("Give MODEL, a Hugging Face id or folder, and --out DIR.")
    if layers is not None:
        layer_count(layers)
    interview = Interview({"MODEL": model, "out": out, "layers": layers}, takes_defaults=yes or not is_interactive())
    model = interview.text(
        "MODEL", "Which model? A Hugging Face id or folder.", "", lambda name: published_model(name, keys)
    )
    stored = published_model(model, keys)
    out = interview.text("out", "Into which folder?", default_folder(stored), lambda path: check_folder(path, force))
    with working("reading the config and the tensors' headers"):
        from maxdeck.engine.checkpoints.source_model import host_build

        host_build()
        from maxdeck.engine.bringup.checklist import BringUp

        job = BringUp(stored, local_path(out), keys)
        is_resumed = job.model_file.exists() and not force
        if is_resumed:
            job.resume()
        notes = job.describe()
    show("\n  ".join(notes))
    if is_resumed:
        show(f"{RESUMING} {job.folder / CHECKLIST_FILE}, with {job.model_file} as it is now.")
    else:
        with working(STEPS["fit"]):
            fitted = job.write()
    passed = is_resumed or show_step(fitted)
    for name, check in (("table", job.check_table), ("suite", job.check_suite)):
        if passed:
            with working(STEPS[name]):
                step = check()
            passed = show_step(step)
    count = _ask_layers(interview, job) if passed else 0
    if count != 0:
        with ExitStack() as spinner:  # It runs until the first layer, whose line it would garble.
            spinner.enter_context(working(STEPS["verify"]))
            step = job.check_weights(count, partial(show_layer, spinner))
        passed = show_step(step)
    elif passed:
        passed = show_step(job.record_skipped("verify", "the real weights were not compared"))

    file = shlex.quote(str(job.model_file))
    again = f"maxdeck bringup {shlex.quote(model)} --out {shlex.quote(out)}"
    if passed:
        show(f"Done. To use it:\n  maxdeck generate {shlex.quote(model)} model_file={file} --prompt Hello")
        show(f"To do this again without the questions:\n  {again} --layers {interview.answers['layers']} --force")
    else:
        show(f"Not done. Fix {file} as the unchecked step describes, then continue with:\n  {again}")
    if as_json:
        steps = [{"name": x.name, "passed": x.passed, "notes": x.notes} for x in job.steps.values()]
        nearest = job.relative and job.relative.model_spec.family.name
        print_json({"matches": passed, "model_file": str(job.model_file), "nearest": nearest, "steps": steps})
    raise typer.Exit(0 if passed else 1)


def _ask_layers(interview: "Interview", job: "BringUp") -> int | None:
    from maxdeck.engine.bringup.answers import layer_count
    from maxdeck.engine.text import size
    from maxdeck.engine.verify.job import layers_that_fit

    source = job.source()
    fetched = size(sum(info.bytes for info in job.tensors.values()))
    fitting = layers_that_fit(source)
    whole = len(source.model_spec.shape.layers)
    question = f"Verify how many layers of the real weights ({fetched})? {fitting} of {whole} fit in memory."
    return layer_count(
        interview.text(
            "layers", question, "all" if fitting == whole else str(fitting or "none"), layer_count, ["all", "none"]
        )
    )
