"""Reads a suite's file into a list of jobs: it expands matrices, substitutes variables, and finds dependencies."""

import itertools
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from maxdeck import templates
from maxdeck.engine.config import maxtext
from maxdeck.engine.config.schema import FIELDS
from maxdeck.engine.config.sources import MAX_CONFIG_BYTES, split_arguments, without_secrets
from maxdeck.engine.config.values import parse_yaml
from maxdeck.engine.errors import InputError, did_you_mean
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.storage.files import local_path, read_text
from maxdeck.engine.suite.expectations import Expectation, read_expectation
from maxdeck.engine.suite.inputs import families

BUILT_IN = templates.FOLDER / "suites"
TRAINING = ("train", "sft", "dpo", "kto", "reward", "distill", "rl", "launch")
COMMANDS = (
    *(*TRAINING, "convert", "inspect", "verify", "generate", "decode", "score", "eval"),
    *("data", "mesh", "compile", "bench", "config", "doctor"),
)
PLACES = ("out", "data", "here")  # A job's own output, the generated data, and the folder of the suite's file.
MAX_JOBS = 1000
MAX_COMMAND = 2**16
DEFAULT_TIME_LIMIT = "30m"
_NAME = r"[A-Za-z0-9][\w.+-]{0,99}"
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")  # $${name} is an escape for the literal text ${name}.
_RESERVED_ARGUMENTS = ("run_name", "base_output_directory", "--detach", "--dashboard", "--dry-run")


@dataclass(frozen=True)
class SuiteJob:
    """Holds one job of a suite: its command, dependencies, time limit and expectations."""

    group: str
    cell: Mapping[str, str]  # Its label on each axis of the matrix.
    words: tuple[str, ...]  # The command, still with ${...} references to folders and to other jobs.
    needs: tuple[str, ...]
    time_limit: float
    expectations: tuple[Expectation, ...]
    token: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        """Returns the job's name: its group's, followed by its labels in the matrix."""
        return "-".join([self.group, *self.cell.values()])

    @property
    def trains(self) -> bool:
        """Returns whether the job is a training command, which creates a run."""
        return self.words[0] in TRAINING

    def mentions(self, name: str) -> bool:
        """Returns whether the command refers to ${name}."""
        return any(found[2] == name for word in self.words for found in _REFERENCE.finditer(word))

    def arguments(self, places: Mapping[str, str]) -> list[str]:
        """Returns the command with references replaced from `places`. A training job's run is put at "out"."""
        words = [_REFERENCE.sub(lambda x: x[0][1:] if x[1] else places[x[2]], word) for word in self.words]
        if not self.trains:
            return words
        parent, _, name = places["out"].rpartition("/")
        return [*words, f"base_output_directory={parent}", f"run_name={name}"]


@dataclass(frozen=True)
class Suite:
    """Holds a suite's jobs, in an order in which each follows those that it needs."""

    path: Path
    jobs: Sequence[SuiteJob]
    bucket: str = ""  # Where the outputs go, if not into the suite's own folder.

    def only(self, names: Sequence[str]) -> "Suite":
        """Returns the suite with only the named jobs or matrices and their dependencies. No names means all."""
        known = {name for job in self.jobs for name in (job.name, job.group)}
        if unknown := next((name for name in names if name not in known), None):
            raise InputError(f"The suite has no job {unknown}.{did_you_mean(unknown, known)} --dry-run lists them.")
        wanted = {job.name for job in self.jobs if not names or {job.name, job.group} & {*names}}
        for job in reversed(self.jobs):
            if job.name in wanted:
                wanted.update(job.needs)
        return replace(self, jobs=[job for job in self.jobs if job.name in wanted])


def find_suite(name: str) -> Path:
    """Returns the path of a suite's file, given that path or the name of a built-in suite."""
    built_in = {path.stem: path for path in BUILT_IN.glob("*.yml")}
    path = local_path(name)
    if path.exists() and not path.is_dir():
        return path.absolute()
    if found := built_in.get(name.removesuffix(".yml")):
        return found
    raise InputError(f"No suite file {name!r}.{did_you_mean(name, built_in)} Built in: {', '.join(sorted(built_in))}.")


def read_suite(path: Path, arguments: Sequence[str], hardware: Slice | None) -> Suite:
    """Reads and checks a suite. Each of `arguments` sets a variable, or else a key of every training job.

    With `hardware`, the variables of the file's full_size section apply.
    """
    content = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path), strict=True)
    top = _mapping(content, str(path), ("jobs", "variables", "full_size", "time_limit"))
    variables, full_size = (_texts(top.get(part), f"{path}, {part}") for part in ("variables", "full_size"))
    if hardware and not full_size:
        notice(f"{path.name} has no full_size section, so its jobs keep their sizes.")
    variables |= {"time_limit": _text(top.get("time_limit", DEFAULT_TIME_LIMIT), f"{path}, time_limit")}
    variables |= full_size if hardware else {}
    given, keys, bucket = _overrides(arguments, variables)
    keys = [f"hardware={hardware.chip.platform}", *keys] if hardware else keys
    groups = _mapping(top.get("jobs"), f"{path}, jobs")
    if not groups:
        raise InputError(f"{path} has no jobs. Under `jobs:`, give each a name and a command: `first: train steps=5`.")
    jobs: dict[str, SuiteJob] = {}
    for group, entry in groups.items():
        where = f"{path}, job {group}"
        fields = {"run": entry} if isinstance(entry, str) else entry
        fields = _mapping(fields, where, ("run", "matrix", "needs", "expect", "time_limit"))
        for cell, values in _cells(fields.get("matrix"), where, hardware):
            job = _job(group, cell, fields, variables | given | values, [*jobs.values()], keys, where)
            if {job.name, group} & {*variables, *PLACES} or job.name.lower() in map(str.lower, jobs):
                raise InputError(f"{where}: a job, variable or built-in name is already called {job.name}. Rename one.")
            if not re.fullmatch(_NAME, job.name, re.ASCII):
                raise InputError(f"{where}: {job.name!r} names a folder, so use up to 100 letters, digits and ._+-.")
            if len(jobs) == MAX_JOBS:
                raise InputError(f"{path} has over {MAX_JOBS:,} jobs. Split it.")
            jobs[job.name] = job
    return Suite(path, [*jobs.values()], bucket)


def _overrides(arguments: Sequence[str], variables: Collection[str]) -> tuple[dict[str, str], list[str], str]:
    given = {}
    keys = []
    bucket = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise InputError(f"Expected name=value, but got {argument!r}. SUITE goes first.")
        if name in variables:  # The shell has taken the quotes off a path with spaces.
            given[name] = shlex.quote(value) if " " in value and "=" not in value else value
        elif name == "base_output_directory":
            bucket = value.rstrip("/") if "://" in value else str(local_path(value).absolute())
        elif {key.partition(".")[0] for key in split_arguments([argument])[1]} <= {*FIELDS, *maxtext.known_keys()}:
            keys.append(argument)
        else:
            hint = did_you_mean(name, variables) or did_you_mean(name, FIELDS)
            raise InputError(
                f"{name} is neither a config key nor one of the suite's variables: {', '.join(variables)}.{hint}"
            )
    return given, keys, bucket


def _cells(matrix: Any, where: str, hardware: Slice | None) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Yields the labels and the values of each combination in a matrix."""
    axes: dict[str, dict[str, str]] = {}
    where = f"{where}, matrix"
    for axis, listed in _mapping(matrix, where).items():
        if listed == "families":
            axes[axis] = families(hardware)
        elif isinstance(listed, list):
            axes[axis] = {x: x for x in _list(listed, where)}
            if invalid := [x for x in axes[axis] if not re.fullmatch(_NAME, x, re.ASCII)]:
                raise InputError(f"{where}: {invalid[0]!r} cannot name a job. Label it: `{axis}: {{label: value}}`.")
        elif isinstance(listed, dict):
            axes[axis] = _texts(listed, where)
        if not axes.get(axis):
            raise InputError(f"{where}: {axis} should be a list of values, a mapping of labels to them, or `families`.")
    for labels in itertools.product(*axes.values()):
        cell = dict(zip(axes, labels, strict=True))
        yield cell, {axis: axes[axis][label] for axis, label in cell.items()}


def _job(
    group: str,
    cell: dict[str, str],
    fields: Mapping[str, Any],
    variables: Mapping[str, str],
    earlier: Sequence[SuiteJob],
    keys: Sequence[str],
    where: str,
) -> SuiteJob:
    def jobs_named(name: str) -> list[str]:
        """Returns the jobs that a name refers to. In another matrix, those are the ones that agree on shared axes."""
        found = [x for x in earlier if x.group == name and all(cell.get(a, v) == v for a, v in x.cell.items())]
        found = found or [x for x in earlier if x.name == name]
        if not found:
            hint = did_you_mean(name, [*variables, *PLACES, *(x.name for x in earlier)])
            raise InputError(f"{where}: {name} is neither a variable nor a job above this one.{hint}")
        return [x.name for x in found]

    def resolve_reference(reference: re.Match[str]) -> str:
        if reference[1] or reference[2] in PLACES:
            return reference[0]
        names = jobs_named(reference[2])
        if len(names) > 1:
            raise InputError(f"{where}: {reference[0]} is {len(names)} jobs. Name one, such as ${{{names[0]}}}.")
        needs.append(names[0])
        return f"${{{names[0]}}}"

    def filled(text: str) -> str:
        return " ".join(_words(text, variables, where))

    needs = [name for each in _list(fields.get("needs", []), where) for name in jobs_named(filled(each))]
    words = _words(_text(fields.get("run", ""), where), variables, where)
    if words[:1] == ["maxdeck"]:
        words = words[1:]
    command, *words = words or [""]
    if command not in COMMANDS:
        raise InputError(f"{where}: `run` should begin with one of {', '.join(COMMANDS)}; it has {command!r}.")
    if command == "launch" and words[:1] != ["local"]:
        raise InputError(f"{where}: a suite runs on this machine. Of the launchers, use only `launch local`.")
    words, token = without_secrets([*words, *keys] if command in (*TRAINING, "bench") else words)
    token = without_secrets(keys)[1] or ("" if token.startswith("$") else token)  # Jobs inherit $HF_TOKEN.
    reserved = [x for x in words if x.partition("=")[0] in _RESERVED_ARGUMENTS]
    if command in TRAINING and reserved:
        raise InputError(f"{where}: the suite names its jobs' runs, and waits for them. Remove {reserved[0]}.")
    words = [command, *(_REFERENCE.sub(resolve_reference, word) for word in words)]
    expected = [read_expectation(filled(text), where) for text in _list(fields.get("expect", []), where)]
    if expected and command not in TRAINING:
        raise InputError(f"{where}: `expect` is about a run's metrics, and {command} makes no run. Remove it.")
    limit = _seconds(filled(_text(fields.get("time_limit", "${time_limit}"), where)), where)
    return SuiteJob(group, cell, tuple(words), tuple(dict.fromkeys(needs)), limit, tuple(expected), token)


def _words(text: str, variables: Mapping[str, str], where: str, within: tuple[str, ...] = ()) -> list[str]:
    """Splits text as a shell would, and substitutes variables. One that stands alone may become several words."""

    def of_variable(name: str) -> list[str]:
        if name in within or len(within) > 8:
            raise InputError(f"{where}: the variable {name} refers to itself, or nests over 8 deep. Write it out.")
        return _words(variables[name], variables, where, (*within, name))

    def inside(reference: re.Match[str]) -> str:
        return " ".join(of_variable(reference[2])) if not reference[1] and reference[2] in variables else reference[0]

    try:  # A pasted command ends its lines with backslashes, and YAML may have joined them.
        split = shlex.split(text.replace("\\\n", "").replace(" \\ ", " "))
    except ValueError as error:
        raise InputError(f"{where}: a quote is left open, or a backslash ends the command. Close it.") from error
    words: list[str] = []
    for word in split:
        whole = _REFERENCE.fullmatch(word)
        is_alone = whole and not whole[1] and whole[2] in variables
        words += of_variable(word[2:-1]) if is_alone else [_REFERENCE.sub(inside, word)]
        if sum(map(len, words)) + len(words) > MAX_COMMAND or "\0" in word:
            raise InputError(f"{where}: a command has at most {MAX_COMMAND:,} characters, and no NUL. Use a CONFIG.")
    return words


def _seconds(text: str, where: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|)", text.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{where}: time_limit {text!r} is not a duration. Write one such as 90s, 10m or 2h.")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def _mapping(value: Any, where: str, known: Sequence[str] = ()) -> dict[str, Any]:
    value = value or {}
    if not isinstance(value, dict):
        raise InputError(f"{where} should hold lines of `name: value`, with a space after each colon.")
    if unknown := next((name for name in value if known and name not in known), None):
        raise InputError(f"{where}: {unknown} is not one of {', '.join(known)}.{did_you_mean(unknown, known)}")
    return value


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where}: expected text, not a list or a mapping. Put it on one line, or in quotes.")
    return value


def _texts(value: Any, where: str) -> dict[str, str]:
    return {name: _text(text, f"{where}, {name}") for name, text in _mapping(value, where).items()}


def _list(value: Any, where: str) -> list[str]:
    return [_text(each, where) for each in (value if isinstance(value, list) else [value]) if each != ""]
