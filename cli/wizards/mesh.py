"""maxdeck mesh"""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.compile import phases, planned_config
from maxdeck.cli.output import JobArguments, JsonFlag, print_json, print_table, say
from maxdeck.engine.errors import InputError
from maxdeck.engine.text import count, size
from maxdeck.tui.terminal import is_interactive

if TYPE_CHECKING:
    from maxdeck.engine.plan.ranking import Candidate
    from maxdeck.engine.plan.slices import Slice
    from maxdeck.engine.tools.planning import Planner

_VERIFIED = 3
_HARDWARE_HELP = "A slice (v6e-256, 2xv5p-128, h100-16), `host`, or a chip (v5p) for its smallest slice that fits."


def mesh(
    arguments: JobArguments = None,
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help=_HARDWARE_HELP)] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The budget, as 2T. Default: 20 a parameter.")] = None,
    top: Annotated[int | None, typer.Option(min=1, help="Candidates to list. Default: 10, or all in JSON.")] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help=f"Compile the best {_VERIFIED}, or --top, with libtpu.")
    ] = False,
    write: Annotated[
        str | None, typer.Option(metavar="FILE", help="Put the choice in this config, new or not.")
    ] = None,
    wizard: Annotated[bool, typer.Option("--wizard", help="Choose on a screen, as without --hardware.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask nothing: without --hardware, plan for this host.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank the meshes, remat policies and microbatches for a job, by estimates. Exits 1 if none fits.

    Keys after CONFIG stay as they are given. Example: maxdeck mesh model_name=llama3.1-70b --hardware v5p-128
    """
    from maxdeck.engine.config.sources import split_arguments
    from maxdeck.engine.plan.division import Outline
    from maxdeck.engine.plan.ranking import OPEN_KEYS
    from maxdeck.engine.tools import planning

    arguments, can_ask = [*(arguments or [])], is_interactive() and sys.stdout.isatty() and not (yes or as_json)
    if wizard and not can_ask:
        raise InputError("--wizard needs a terminal (over SSH: ssh -t), and neither --json nor --yes.")
    arguments = arguments or ([_ask_for_model()] if can_ask else [])
    config, (file, keys) = planned_config(arguments), split_arguments(arguments)
    name = hardware or config.hardware.compile_topology
    on_screen, target = wizard or (can_ask and not name), _config_to_write(write, file)
    name = name or (_ask_for_hardware() if can_ask else planning.THIS_HOST)
    planner = planning.Planner(config, Outline(planning.manifest_of(config)), keys.keys() & OPEN_KEYS)
    budget = _token_count(tokens) if tokens else 20 * planner.outline.manifest.parameters
    chips = planner.hardware(name)
    candidates = planner.rank(chips)
    if on_screen:
        chips, candidates = _choose(planner, chips, candidates[0], budget)
        target = target or _config_to_write(_ask_for_file(file), file)
    shown = candidates[: top or (len(candidates) if as_json else 10)]
    reports = _compiled(shown[: top or _VERIFIED], chips) if verify else []
    (_print_data if as_json else _print_table)(planner, chips, shown, budget, reports)
    fitting = (
        [x for x, report in zip(shown, reports, strict=False) if report["fits"]]
        if verify
        else [x for x in shown if x.fits]
    )
    if fitting and target:
        _write(target, file, keys, fitting[0].settings(config))
    if fitting and not as_json:
        _print_next(planner, chips, fitting[0], arguments, target, repeats=on_screen)
    raise typer.Exit(0 if fitting else 1)


def _token_count(text: str) -> float:
    from maxdeck.engine.config.values import typed

    scale = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}.get(text[-1].lower())
    if isinstance(number := typed(text[:-1] if scale else text), str | bool | None) or not 0 < number < 1e30:
        raise InputError(f"--tokens {text} is no number of tokens. Write it as 300B, 1.5T or 2e12.")
    return number * (scale or 1)


def _ask_for_model() -> str:
    from maxdeck.cli.wizards.asking import Interview
    from maxdeck.engine.config.shape import presets

    def as_argument(answer: str) -> str:
        return answer if answer.endswith((".yml", ".yaml")) else f"model_name={answer}"

    question, default = (
        "Which model? A preset, a MODEL or a config file.",
        "job.yml" if Path("job.yml").is_file() else "llama3.1-8b",
    )
    return as_argument(
        Interview({}, False).text("MODEL", question, default, lambda x: planned_config([as_argument(x)]), [*presets()])
    )


def _ask_for_hardware() -> str:
    from maxdeck.cli.wizards.asking import Interview
    from maxdeck.engine.plan.chips import chips
    from maxdeck.engine.plan.slices import find_chip, find_slice, sizes_of

    def check(answer: str) -> object:
        return answer == "host" or (find_slice if "-" in answer else find_chip)(answer)

    names = ["host", *(str(each) for chip in chips() if chip.memory for each in (chip.name, *sizes_of(chip)))]
    return Interview({}, False).text("hardware", f"Which hardware? {_HARDWARE_HELP}", "v6e", check, names)


def _ask_for_file(file: str | None) -> str:
    from maxdeck.cli.wizards.asking import Interview

    default = file if file and Path(file).is_file() else "job.yml"
    return Interview({}, False).text(
        "write", "Which config should get it?", default, lambda x: _config_to_write(x, file)
    )


def _config_to_write(name: str | None, source: str | None) -> Path | None:
    from maxdeck.engine.storage.files import local_path

    if name is None:
        return None
    if (path := local_path(name)).suffix not in (".yml", ".yaml") or not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{name} should be a .yml file in a folder that exists.")
    if path.exists() and not (source and path.resolve() == local_path(source).resolve()):
        raise InputError(f"{name} exists, and this plan is not for it. Give it as CONFIG too, or name a new file.")
    return path


def _write(path: Path, source: str | None, keys: dict[str, Any], settings: dict[str, Any]) -> None:
    from maxdeck.engine.config.editing import write_settings
    from maxdeck.engine.config.schema import SECRETS

    base = (
        {"base_config": str(Path(source).resolve()) if Path(source).exists() else source}
        if source and not path.exists()
        else {}
    )
    write_settings(path, base | {name: x for name, x in keys.items() if name not in SECRETS} | settings)


def _choose(planner: "Planner", chips: "Slice", first: "Candidate", budget: float) -> tuple["Slice", list["Candidate"]]:
    from maxdeck.cli.monitor import manners_of, run_app
    from maxdeck.tui.terminal import spare_the_link

    spare_the_link()
    from maxdeck.tui.planner import Planning, Question

    def rank(asked: Question) -> list["Candidate"]:
        sizes = {"global_batch_size": asked.rows, "max_target_length": asked.length, "per_device_batch_size": None}
        return planner.rank(asked.hardware, **sizes)

    chosen: list[tuple[Slice, list[Candidate]]] = []
    question = Question(chips, first.config.batch.global_batch_size or 1, first.config.data.max_target_length or 1)
    run_app(
        lambda: Planning(planner.name, question, budget, rank, lambda x, one: chosen.append((x.hardware, [one]))),
        manners_of(),
    )
    if not chosen:
        raise typer.Exit
    return chosen[0]


def _compiled(candidates: list["Candidate"], chips: "Slice") -> list[dict[str, Any]]:
    from maxdeck.engine.tools.compile import compile_step

    with phases() as on_phase:
        return [
            compile_step(each.config, chips, lambda phase, n=n: on_phase(f"{n} of {len(candidates)}: {phase}"))  # type: ignore[misc]
            for n, each in enumerate(candidates, 1)
        ]


def _print_data(
    planner: "Planner", chips: "Slice", shown: list["Candidate"], budget: float, reports: list[Any]
) -> None:
    from maxdeck.engine.plan.report import as_data

    rows, config = [as_data(each, planner.config, chips, budget) for each in shown], shown[0].config
    for row, report in zip(rows, reports, strict=False):
        row["compiled"] = report
    sizes = {"global_batch_size": config.batch.global_batch_size, "max_target_length": config.data.max_target_length}
    facts = {"hardware": str(chips), "devices": chips.all_devices, "limit_bytes": round(shown[0].limit), **sizes}
    print_json({"estimated": True, **facts, "tokens": budget, "candidates": rows})


def _print_table(
    planner: "Planner", chips: "Slice", shown: list["Candidate"], budget: float, reports: list[Any]
) -> None:
    from maxdeck.engine.plan.report import COLUMNS, as_row

    best, config = shown[0], shown[0].config
    say(
        f"{planner.name} on {chips} ({chips.all_devices} x {size(best.limit)}): {config.batch.global_batch_size:,} rows "
        f"of {config.data.max_target_length:,} tokens. Estimates; days are to {count(budget)} tokens.\n"
    )
    compiled = [size(x["bytes_per_device"] or 0) + " over" * (not x["fits"]) for x in reports] + [""] * len(shown)
    rows = [(*as_row(each, budget), found) for each, found in zip(shown, compiled, strict=False)]
    print_table((*COLUMNS, "compiled" if reports else ""), rows)
    parts = ", ".join(f"{name} {size(x)}" for name, x in best.memory._asdict().items())
    say(f"\nThe first, at its peak: {parts}.")
    say(
        f"It computes for {best.timing.compute:.3g}s and communicates for {best.timing.communication:.3g}s, partly at once."
    )
    if not best.fits:
        say(
            f"Nothing fits. Try a smaller batch or length, or find the smallest slice that does: --hardware {chips.chip.name}"
        )


def _print_next(
    planner: "Planner", chips: "Slice", best: "Candidate", arguments: list[str], target: Path | None, *, repeats: bool
) -> None:
    from maxdeck.engine.notices import without_tokens
    from maxdeck.engine.plan.report import overrides

    asked = without_tokens(
        shlex.join([x for x in arguments if not x.startswith("hf_access_token")] + overrides(best, planner.config))
    )
    job, name = shlex.quote(str(target)) if target else asked, "host" if chips.chip.platform == "cpu" else chips
    say(f"\nWrote {target}." if target else "")
    if chips.chip.platform == "tpu":
        say(f"To prove it with the compiler:\n  maxdeck compile {job} --hardware {chips}")
    else:
        say(f"To run it:\n  maxdeck train {job}")
    if repeats:
        say(f"To choose the same without the screen:\n  maxdeck mesh {asked} --hardware {name} --write {job}")
