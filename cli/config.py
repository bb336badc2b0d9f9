"""Defines `maxdeck config show`, `explain`, `diff` and `import`."""

import json
from typing import Annotated

import typer

from maxdeck.cli.options import JobArguments, JsonFlag, parse_overrides
from maxdeck.cli.output import print_json, print_table, say, tell, write_line

app = typer.Typer(help="Show, compare and import configs, and explain their keys.")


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

    It says whether the key is supported, has no effect or is refused, and whether MaxText's default differs. For a
    key of TRL, Axolotl or LLaMA-Factory, it names maxdeck's.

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


@app.command("import")
def import_file(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A YAML file of TRL, Axolotl or LLaMA-Factory.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="maxdeck's keys, which win over the file.")
    ] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write this file instead of printing.")] = None,
    tool: Annotated[
        str | None, typer.Option("--from", help="trl, axolotl or llama-factory. By default, the keys tell.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(help="TRL's script: sft, dpo, orpo, simpo, kto, reward, grpo, rloo or distillation.")
    ] = None,
    rows: Annotated[
        str | None, typer.Option(help="What TRL's rows hold: messages, prompt-messages, prompt-text or text.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, help="The GPUs that the file was written for. It fixes the global batch size.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite the --output file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Translate a config of TRL, Axolotl or LLaMA-Factory.

    The result has that tool's defaults where maxdeck's differ. Its comments list each setting as mapped, irrelevant or
    not built. Nothing is downloaded, and no access token is copied.

    Examples:
      maxdeck config import qlora.yaml --output job.yml
      # A file of TRL's does not name its script
      maxdeck config import trl.yaml --job dpo --devices 8
    """
    import shlex
    from dataclasses import asdict

    from maxdeck.engine.config.importing import report
    from maxdeck.engine.config.importing.translate import import_config
    from maxdeck.engine.errors import InputError
    from maxdeck.engine.notices import notice, without_tokens
    from maxdeck.engine.storage.files import local_path, write_atomically

    source = local_path(file)
    target = local_path(output) if output else None
    if target and target.resolve() == source.resolve():
        raise InputError(f"--output {output} is the file to import. Name a new file.")
    if target and (target.is_dir() or (target.exists() and not (force and target.is_file()))):
        raise InputError(f"{output} exists. Name a new file, or add --force to overwrite a file.")
    imported = import_config(source, parse_overrides(overrides), tool=tool, job=job, devices=devices, layout=rows)
    text = report.to_yaml(imported, source.name)
    if target:
        try:
            write_atomically(target, text.encode())
        except OSError as error:
            raise InputError(f"Cannot write {output}: {error.strerror}.") from error
    if as_json:
        facts = imported._asdict() | {"findings": [*map(asdict, imported.findings)]}
        print_json(json.loads(without_tokens(json.dumps(facts, default=str))))
    elif not target:
        write_line(text.rstrip())
    statuses = [finding.status for finding in imported.findings if not finding.is_default]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("mapped", "irrelevant", "not built"))
    notice(f"{source.name} is for {imported.job} in {imported.tool}, going by {imported.evidence}. Settings: {counts}.")
    if "per_device_batch_size" in imported.settings:
        notice("The batch size is for each device. To keep the global batch of several GPUs, add --devices N.")
    for finding in imported.findings:
        if finding.changes_result:
            tell("warning:", f"{report.label(finding)}: {finding.reason}", "yellow")
    if output:
        notice(f"Wrote {output}. Check it with: maxdeck {imported.command} {shlex.quote(output)} --dry-run")
