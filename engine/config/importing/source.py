"""Reads another trainer's config file, and finds out which tool and which method it is for."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maxdeck.engine.config.importing.table import table
from maxdeck.engine.config.sources import MAX_CONFIG_BYTES
from maxdeck.engine.config.values import parse_yaml, typed
from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.storage.files import read_text

_STAGES = {"pt": "pretrain", "rm": "reward"}
_TEXT_TYPES = ("completion", "pretrain")
_ABSENT_METHODS = ("ppo", "cpo", "gkd", "bco", "xpo", "prm", "gdpo", "ebft")


class Source(NamedTuple):
    """Holds a file's text, and its settings with a dotted name for each key of a group."""

    path: Path
    text: str
    settings: dict[str, Any]


def word(value: Any) -> str:
    """Returns a scalar in one spelling, so that `True` equals `"true"`, and `1.0` equals `1`."""
    parsed = typed(value) if isinstance(value, str) else value
    return f"{parsed:g}" if isinstance(parsed, float) else str(parsed).lower()


def is_off(value: Any) -> bool:
    """Returns whether a value switches nothing on."""
    return word(value) in ("none", "false", "no", "0", "[]", "{}")


def read_source(path: Path) -> Source:
    """Reads a file as those tools do, with YAML 1.1's types, anchors and merge keys."""
    text = read_text(path, MAX_CONFIG_BYTES)
    parse_yaml(text, str(path))  # It explains syntax errors, and refuses repeated keys and aliases without end.
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{line}: not plain YAML. Remove tabs and tags, and put dates in quotes.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold lines of `key: value`, with a space after each colon.")
    settings: dict[str, Any] = {}
    for name, value in content.items():
        if name in table()["groups"] and isinstance(value, dict) and value:
            settings |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            settings[str(name)] = value
    return Source(path, text, settings)


def find_tool(source: Source, named: str | None) -> str:
    """Returns the table's name for the tool that reads the file. `named` is the user's word for it, if any."""
    keys = {name.partition(".")[0] for name in source.settings}
    tools = table()["tools"]
    marked = [name for name, tool in tools.items() if keys & {*tool["marks"]}]
    if named:
        wanted = named.lower().replace("_", "-").replace("llamafactory", "llama-factory")
        if wanted not in tools:
            raise InputError(f"--from {named} is not a tool. Choose trl, axolotl or llama-factory.")
        return next((name for name in marked if name.startswith(wanted)), wanted)
    if "compute_environment" in keys:
        raise InputError(f"{source.path} configures Accelerate, which maxdeck does not need. Name the training config.")
    if keys & {"base_config", "load_parameters_path", "dataset_path"}:
        raise InputError(f"{source.path} is already a config of maxdeck or MaxText. Give it to `maxdeck train`.")
    if not marked:
        raise InputError(
            f"{source.path} names no model or data in the way of TRL, Axolotl or LLaMA-Factory. If it is for one of "
            "them, add --from trl, --from axolotl or --from llama-factory."
        )
    return marked[0]


def find_job(source: Source, tool: str, named: str | None) -> tuple[str, str]:
    """Returns the method, and how it was found. A method that maxdeck lacks is refused."""
    jobs = table()["jobs"]
    given = {name: value for name, value in source.settings.items() if value is not None}
    if tool == "axolotl":
        job, evidence = _axolotl_job(given)
    elif tool == "llama-factory":
        if is_off(given.get("do_train")) and not ("dataset" in given and "do_train" not in given):
            raise InputError(
                f"{source.path} does not train: it is for inference, evaluation or export. Use `maxdeck chat`, "
                "`maxdeck eval` or `maxdeck convert` for those."
            )
        stage = word(given.get("stage", "sft"))
        job, evidence = _STAGES.get(stage, stage), "its stage"
    elif named:
        job, evidence = named.lower(), "--job"
    else:
        job, evidence = _guessed_job(source, given)
    if named and named.lower() != job:
        raise InputError(f"{source.path} is for {job}, going by {evidence}. Remove --job {named}.")
    if job == "dpo" and (loss := word(given.get("pref_loss", "sigmoid"))) != "sigmoid":
        job = loss
    if job not in jobs:
        hint = did_you_mean(job, jobs) if named and job not in _ABSENT_METHODS else ""
        raise InputError(f"The method {job} is not built.{hint} These can be imported: {', '.join(jobs)}.")
    return job, evidence


def _axolotl_job(given: Mapping[str, Any]) -> tuple[str, str]:
    if not is_off(given.get("rl")):
        return word(given["rl"]), "its rl key"
    if not is_off(given.get("reward_model")):
        return "reward", "its reward_model key"
    entries = given.get("datasets")
    types = [entry.get("type") for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    is_text = "pretraining_dataset" in given or (types and all(each in _TEXT_TYPES for each in types))
    return "pretrain" if is_text else "sft", "its data sets"


def _guessed_job(source: Source, given: Mapping[str, Any]) -> tuple[str, str]:
    """Finds the method of a file that does not name its script, from its keys or else from the names in it."""
    for job, marks in table()["job_marks"].items():
        if found := [name for name in marks if name in given]:
            return job, f"its key {found[0]}"
    comments = " ".join(re.findall(r"#.*?(?:trl (\w+)|$)", source.text, re.MULTILINE))
    places = {
        "its file name": source.path.stem,
        "its first line": source.text.partition("\n")[0] if source.text.startswith("#") else "",
        "a comment": comments,
        "its output_dir": re.split(r"[/\\]", str(given.get("output_dir", "")).rstrip("/"))[-1],
        "its train_dataset": str(given.get("train_dataset", "")),
    }
    for evidence, text in places.items():
        found = [job for job in (*table()["jobs"], *_ABSENT_METHODS) if job in re.split(r"[^a-z]+", text.lower())]
        if len(found) == 1:
            return found[0], evidence
    raise InputError(
        f"{source.path} does not say which script it is for. Add --job with one of: {', '.join(table()['jobs'])}."
    )
