"""Imports a file: applies the table and the computed settings, and checks the job without its model or data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.config import checks, load
from maxdeck.engine.config.importing import training, weights
from maxdeck.engine.config.importing.data_sets import import_data_sets
from maxdeck.engine.config.importing.draft import Draft, Finding
from maxdeck.engine.config.importing.losses import import_loss
from maxdeck.engine.config.importing.rows import import_rows
from maxdeck.engine.config.importing.source import find_job, find_tool, is_off, read_source, word
from maxdeck.engine.config.importing.table import listing, matches, table
from maxdeck.engine.config.maxtext import TEACHER
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.config.sources import is_secret
from maxdeck.engine.config.values import as_text, typed
from maxdeck.engine.errors import InputError, short_list


class Imported(NamedTuple):
    """Holds an imported config. `evidence` says how its method was found, and `command` is the one that runs it."""

    tool: str
    job: str
    evidence: str
    command: str
    settings: dict[str, Any]
    findings: list[Finding]


def import_config(
    path: Path,
    overrides: Mapping[str, Any],
    *,
    tool: str | None = None,
    job: str | None = None,
    devices: int | None = None,
    layout: str | None = None,
) -> Imported:
    """Translates a file, with maxdeck's own `overrides` on top. It opens no network connection."""
    source = read_source(path)
    tool = find_tool(source, tool)
    _refuse_absent_methods(source.settings)
    job, evidence = find_job(source, tool, job)
    draft = Draft(source, tool, job)
    facts = table()["tools"][tool]
    overrides = {key: value for key, value in overrides.items() if not is_secret(key)}
    data = {key: overrides[key] for key in ("dataset_path", "hf_path") if key in overrides}

    import_loss(draft)
    draft.settings |= table()["trainer_settings"] | facts.get("settings", {}) | data
    weights.import_model(draft, is_replaced="load_parameters_path" in overrides)
    import_rows(draft, import_data_sets(draft, is_replaced=bool(data)), layout)
    weights.import_trained_weights(draft)
    weights.import_towers(draft)
    training.import_length(draft)
    training.import_schedule(draft)
    training.import_batch(draft, devices)
    training.import_evaluation(draft)
    training.import_reports(draft)
    _import_plugins(draft)
    _import_copies(draft)
    _import_choices(draft)
    _account_for_the_rest(draft)

    settings = draft.settings | overrides
    if "per_device_batch_size" in overrides and "global_batch_size" not in overrides:
        settings.pop("global_batch_size", None)
    _check(settings, draft)
    command = table()["jobs"][job]["command"]
    return Imported(facts["title"], job, evidence, command, settings, [*draft.findings.values()])


def _refuse_absent_methods(settings: Mapping[str, Any]) -> None:
    problems = [
        f"{name} asks for {method}, which is not built. Remove it to import the job without that."
        for method, names in table()["refused"].items()
        for name in names
        if not is_off(settings.get(name))
    ]
    if problems:
        raise InputError(*problems)


def _import_plugins(draft: Draft) -> None:
    names = [plugin.rpartition(".")[2] for plugin in draft.names("plugins")]
    if unknown := [name for name in names if name not in table()["harmless_plugins"]]:
        draft.not_built("plugins", f"These are not run: {short_list(unknown)}.")
    draft.irrelevant("These plugins change only the speed or the reports.", "plugins")


def _import_copies(draft: Draft) -> None:
    for name, target in table()["copied"].items():
        if not draft.is_open(name):
            continue
        key = target if isinstance(target, str) else target.get(draft.job)
        value = draft.values[name]
        if key and not (name == "neat_packing" and is_off(value)):
            is_number = isinstance(value, str) and key in FIELDS and FIELDS[key].annotation is not str
            draft.map(name, **{key: typed(value) if is_number else value})
        elif not key and draft.job in target and draft.is_on(name):
            draft.not_built(name, f"{draft.job} trains without it.")
        else:
            draft.irrelevant(f"It has no effect on this {draft.job} job.", name)


def _import_choices(draft: Draft) -> None:
    choices = table()["choices"]
    for key, values in choices.items():
        job, _, name = key.rpartition("/")
        applies = job == draft.job if job else f"{draft.job}/{name}" not in choices
        if not applies or name not in draft.values:
            continue
        value = word(draft.text(name))
        found = next((settings for pattern, settings in values.items() if matches(value, [word(pattern)])), None)
        if found is None and name in table()["methods"]:
            known = short_list(values, 12)
            raise InputError(f"{draft.spelling(name)}: {value} is not built. Change it to one of: {known}.")
        if found is None:
            draft.not_built(name, f"The value {value} has no counterpart, so maxdeck's default applies.")
            continue
        draft.map(name, **{own: setting for own, setting in found.items() if own != "not_built"})
        if "not_built" in found:
            draft.not_built(name, found["not_built"])


def _account_for_the_rest(draft: Draft) -> None:
    """Gives every remaining setting a finding. One that the table lacks is assumed to change the result."""
    for name in [name for name in draft.spellings if draft.is_open(name)]:
        section, reason = listing(name)
        neutral = table()["neutral"].get(name)
        value = draft.values[name]
        if section == "irrelevant":
            draft.irrelevant(reason, name)
        elif section and (is_off(value) if neutral is None else word(value) == word(neutral)):
            draft.irrelevant("At this value it has no effect.", name)
        elif section:
            draft.not_built(name, reason, changes_result=section == "not_built")
        else:
            draft.not_built(name, "maxdeck has no counterpart for it in this job, so it is not applied.")
    for name in draft.source.settings:
        if name not in draft.findings:
            draft.findings[name] = Finding(name, "irrelevant", reason="It is empty.")


def _check(settings: Mapping[str, Any], draft: Draft) -> None:
    """Refuses a config that no model or data could make valid, and names the file's settings behind each problem."""
    prefix = f"{TEACHER}."
    teacher = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    own = {key: as_text(value) for key, value in settings.items() if key in FIELDS}
    config, problems = load.validate(own | ({TEACHER: teacher} if teacher else {}))
    problems += [load.unknown_key(key) for key in settings if key not in FIELDS and "." not in key]
    problems += [*checks.shared_problems(config), *checks.training_problems(config)]

    def with_origin(problem: str) -> str:
        key = problem.partition("=")[0].partition(" ")[0]
        names = [finding.name for finding in draft.findings.values() if key in finding.keys]
        return f"{problem} It comes from {short_list(names)} in {draft.source.path}." if names else problem

    if problems:
        raise InputError(*map(with_origin, dict.fromkeys(problems)))
