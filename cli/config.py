"""maxdeck config show, explain, diff"""

import json
from typing import Annotated

import typer

from maxdeck.cli.output import JobArguments, JsonFlag, print_json, print_table, say

app = typer.Typer(help="Show, explain and compare settings.")


def _ours(default: object) -> str:
    return "auto" if default is None else json.dumps(default)


@app.command()
def show(
    arguments: JobArguments = None,
    changed: Annotated[bool, typer.Option("--changed", help="Only what differs from the defaults.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a job's settings, as YAML that loads again. CONFIG may be a run."""
    from maxdeck.engine.config import show
    from maxdeck.engine.config.load import load_job

    settings = load_job(arguments or [], lambda _: ()).flat()
    defaults = show.defaults()
    if changed:
        settings = {name: value for name, value in settings.items() if value != defaults[name]}
    print_json(settings) if as_json else say(show.to_yaml(settings).rstrip())


@app.command()
def explain(
    key: Annotated[str, typer.Argument(metavar="KEY", help="One of maxdeck's, or of MaxText's.")],
    as_json: JsonFlag = False,
) -> None:
    """Say what a key does: whether it is honoured, has no effect or is refused, and where MaxText's default differs."""
    from maxdeck.engine.config.show import explain

    facts = explain(key.partition("=")[0])
    if as_json:
        print_json(facts)
        return
    say(f"{facts['key']}: {facts['description']}")
    say(f"  status: {facts['status'].replace('_', ' ')}")
    if "default" in facts:
        say(f"  default: {_ours(facts['default'])}")
    if facts.get("choices"):
        say(f"  choices: {', '.join(facts['choices'])}")
    if "maxtext_default" in facts:
        say(f"  MaxText's default: {json.dumps(facts['maxtext_default'])}")
    for job, both in facts.get("job_defaults", {}).items():
        say(f"  in {job}: {_ours(both['default'])}; in MaxText's: {json.dumps(both['maxtext_default'])}")
    for theirs, ours in facts.get("maxtext_values", {}).items():
        say(f"  MaxText's {theirs} means {ours or 'none'} here")


@app.command()
def diff(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="CONFIG [key=value ...] [CONFIG [key=value ...]]", help="Files, templates or runs."),
    ],
    as_json: JsonFlag = False,
) -> None:
    """List the keys in which two configs or runs differ. One alone is compared with the defaults."""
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
