"""Defines `maxdeck config show`, `explain` and `diff`."""

import json
from typing import Annotated

import typer

from maxdeck.cli.options import JobArguments, JsonFlag
from maxdeck.cli.output import print_json, print_table, say

app = typer.Typer(help="Show and compare configs, and explain their keys.")


def _format_default(default: object) -> str:
    return "auto" if default is None else json.dumps(default)


@app.command()
def show(
    arguments: JobArguments = None,
    changed: Annotated[bool, typer.Option("--changed", help="Show only keys that differ from the defaults.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a job's config as YAML that can be loaded again.

    Examples:
      maxdeck config show job.yml --changed
      # The config that a run was trained with
      maxdeck config show mine
    """
    from maxdeck.engine.config import show
    from maxdeck.engine.config.load import load_job

    settings = load_job(arguments or [], lambda _: ()).flat()
    if changed:
        settings = show.without_defaults(settings)
    if as_json:
        print_json(settings)
    else:
        say(show.to_yaml(settings).rstrip())


@app.command()
def explain(
    key: Annotated[str, typer.Argument(metavar="KEY", help="A config key of maxdeck or MaxText.")],
    as_json: JsonFlag = False,
) -> None:
    """Explain a config key of maxdeck or MaxText.

    It says whether the key is supported, has no effect or is refused, and whether MaxText's default differs.

    Examples:
      maxdeck config explain remat_policy
    """
    from maxdeck.engine.config.show import explain

    facts = explain(key.partition("=")[0])
    if as_json:
        print_json(facts)
        return
    say(f"{facts['key']}: {facts['description']}")
    say(f"  status: {facts['status'].replace('_', ' ')}")
    if "default" in facts:
        say(f"  default: {_format_default(facts['default'])}")
    if facts.get("choices"):
        say(f"  choices: {', '.join(facts['choices'])}")
    if "maxtext_default" in facts:
        say(f"  MaxText's default: {json.dumps(facts['maxtext_default'])}")
    for job, both in facts.get("job_defaults", {}).items():
        say(f"  in {job}: {_format_default(both['default'])}; in MaxText's: {json.dumps(both['maxtext_default'])}")
    for maxtext_value, value in facts.get("maxtext_values", {}).items():
        say(f"  MaxText's {maxtext_value} means {value or 'none'} here")


@app.command()
def diff(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="CONFIG [key=value ...] [CONFIG [key=value ...]]", help="Files, templates or runs."),
    ],
    as_json: JsonFlag = False,
) -> None:
    """List the keys that differ between two configs or runs.

    A single config is compared with the defaults.

    Examples:
      maxdeck config diff job.yml mine
    """
    from maxdeck.engine.config.load import load_job
    from maxdeck.engine.config.show import differences

    starts = [index for index, argument in enumerate(arguments) if index and "=" not in argument.split("/")[0]]
    sides = (arguments[: starts[0]], arguments[starts[0] :]) if starts else (["base"], arguments)
    before, after = (load_job(side, lambda _: ()).flat() for side in sides)
    found = differences(before, after)
    if as_json:
        print_json({name: {"before": old, "after": new} for name, (old, new) in found.items()})
    elif found:
        print_table(("key", "before", "after"), [(name, *map(json.dumps, pair)) for name, pair in found.items()])
    else:
        say("No differences.")
