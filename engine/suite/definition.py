"""A suite's file, as a list of jobs: matrices spread out, variables filled in, and what each job needs worked out."""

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
TRAINING = ("train", "sft", "dpo", "distill", "rl")
COMMANDS = (
    *(*TRAINING, "convert", "inspect", "verify", "generate", "decode", "score", "eval"),
    *("data", "mesh", "compile", "bench", "config", "doctor"),
)
PLACES = ("out", "data", "here")  # A job's own output, the generated data, and the folder of the suite's file.
MAX_JOBS = 1000
MAX_COMMAND = 2**16
USUAL_TIME_LIMIT = "30m"
_NAME = r"[A-Za-z0-9][\w.+-]{0,99}"
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")  # With two dollars, it is the text itself.
_OURS = ("run_name", "base_output_directory", "--detach", "--dashboard", "--dry-run")


@dataclass(frozen=True)
class SuiteJob:
    group: str
    cell: Mapping[str, str]  # Its label on each axis of the matrix.
    words: tuple[str, ...]  # They still hold references to places and to other jobs.
    needs: tuple[str, ...]
    time_limit: float
    expectations: tuple[Expectation, ...]
    token: str = field(default="", repr=False)

    @property
    def name(self) -> str:
        return "-".join([self.group, *self.cell.values()])

    @property
    def trains(self) -> bool:
        return self.words[0] in TRAINING

    def mentions(self, name: str) -> bool:
        return any(found[2] == name for word in self.words for found in _REFERENCE.finditer(word))

    def arguments(self, places: Mapping[str, str]) -> list[str]:
        words = [_REFERENCE.sub(lambda x: x[0][1:] if x[1] else places[x[2]], word) for word in self.words]
        parent, _, name = places["out"].rpartition("/")
        return words + [f"base_output_directory={parent}", f"run_name={name}"] * self.trains


@dataclass(frozen=True)
class Suite:
    path: Path
    jobs: Sequence[SuiteJob]
    bucket: str = ""  # Where the outputs go, if not into the suite's own folder.

    def only(self, names: Sequence[str]) -> "Suite":
        """Those jobs or matrices, and what they need."""
        known = {name for job in self.jobs for name in (job.name, job.group)}
        if stray := next((name for name in names if name not in known), None):
            raise InputError(f"The suite has no job {stray}.{did_you_mean(stray, known)} --dry-run lists them.")
        wanted = {job.name for job in self.jobs if not names or {job.name, job.group} & {*names}}
        for job in reversed(self.jobs):
            wanted |= {*job.needs} if job.name in wanted else set()
        return replace(self, jobs=[job for job in self.jobs if job.name in wanted])


def find_suite(name: str) -> Path:
    built_in = {path.stem: path for path in BUILT_IN.glob("*.yml")}
    if (path := local_path(name)).exists() and not path.is_dir():
        return path.absolute()
    if found := built_in.get(name.removesuffix(".yml")):
        return found
    raise InputError(f"No suite file {name!r}.{did_you_mean(name, built_in)} Built in: {', '.join(sorted(built_in))}.")


def read_suite(path: Path, arguments: Sequence[str], hardware: Slice | None) -> Suite:
    """Each of `arguments` sets a variable, or else a key of every training job."""
    content = parse_yaml(read_text(path, MAX_CONFIG_BYTES), str(path), strict=True)
    top = _mapping(content, str(path), ("jobs", "variables", "full_size", "time_limit"))
    variables, full_size = (_texts(top.get(part), f"{path}, {part}") for part in ("variables", "full_size"))
    if hardware and not full_size:
        notice(f"{path.name} has no full_size section, so its jobs keep their sizes.")
    variables |= {"time_limit": _text(top.get("time_limit", USUAL_TIME_LIMIT), f"{path}, time_limit")}
    variables |= full_size if hardware else {}
    given, keys, bucket = _overrides(arguments, variables)
    keys = [f"hardware={hardware.chip.platform}", *keys] if hardware else keys
    if not (groups := _mapping(top.get("jobs"), f"{path}, jobs")):
        raise InputError(f"{path} has no jobs. Under `jobs:`, give each a name and a command: `first: train steps=5`.")
    jobs: dict[str, SuiteJob] = {}
    for group, entry in groups.items():
        where = f"{path}, job {group}"
        fields = {"run": entry} if isinstance(entry, str) else entry
        fields = _mapping(fields, where, ("run", "matrix", "needs", "expect", "time_limit"))
        for cell, values in _cells(fields.get("matrix"), where, hardware):
            job = _job(group, cell, fields, variables | given | values, [*jobs.values()], keys, where)
            if {job.name, group} & {*variables, *PLACES} or job.name.lower() in map(str.lower, jobs):
                raise InputError(f"{where}: a job, a variable or a place is already called {job.name}. Rename one.")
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
            raise InputError(f"{name} is no key, and none of the suite's variables: {', '.join(variables)}.{hint}")
    return given, keys, bucket


def _cells(matrix: Any, where: str, hardware: Slice | None) -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """The labels, and the values, of each combination."""
    axes: dict[str, dict[str, str]] = {}
    for axis, listed in _mapping(matrix, where := f"{where}, matrix").items():
        if listed == "families":
            axes[axis] = families(hardware)
        elif isinstance(listed, list):
            axes[axis] = {x: x for x in _list(listed, where)}
            if strays := [x for x in axes[axis] if not re.fullmatch(_NAME, x, re.ASCII)]:
                raise InputError(f"{where}: {strays[0]!r} cannot name a job. Label it: `{axis}: {{label: value}}`.")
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
    def meant(name: str) -> list[str]:
        """Of another matrix, the jobs that agree with this one on the axes that both have."""
        found = [x for x in earlier if x.group == name and all(cell.get(a, v) == v for a, v in x.cell.items())]
        if not (found := found or [x for x in earlier if x.name == name]):
            hint = did_you_mean(name, [*variables, *PLACES, *(x.name for x in earlier)])
            raise InputError(f"{where}: {name} is no variable, and no job above this one.{hint}")
        return [x.name for x in found]

    def settled(reference: re.Match[str]) -> str:
        if reference[1] or reference[2] in PLACES:
            return reference[0]
        if len(names := meant(reference[2])) > 1:
            raise InputError(f"{where}: {reference[0]} is {len(names)} jobs. Name one, such as ${{{names[0]}}}.")
        needs.append(names[0])
        return f"${{{names[0]}}}"

    def filled(text: str) -> str:
        return " ".join(_words(text, variables, where))

    needs = [name for each in _list(fields.get("needs", []), where) for name in meant(filled(each))]
    words = _words(_text(fields.get("run", ""), where), variables, where)
    command, *words = words[words[:1] == ["maxdeck"] :] or [""]
    if command not in COMMANDS:
        raise InputError(f"{where}: `run` should begin with one of {', '.join(COMMANDS)}; it has {command!r}.")
    words, token = without_secrets([*words, *keys] if command in (*TRAINING, "bench") else words)
    token = without_secrets(keys)[1] or ("" if token.startswith("$") else token)  # Jobs inherit $HF_TOKEN.
    if command in TRAINING and (ours := next((x for x in words if x.partition("=")[0] in _OURS), None)):
        raise InputError(f"{where}: the suite names its jobs' runs, and waits for them. Remove {ours}.")
    words = [command, *(_REFERENCE.sub(settled, word) for word in words)]
    expected = [read_expectation(filled(text), where) for text in _list(fields.get("expect", []), where)]
    if expected and command not in TRAINING:
        raise InputError(f"{where}: `expect` is about a run's metrics, and {command} makes no run. Remove it.")
    limit = _seconds(filled(_text(fields.get("time_limit", "${time_limit}"), where)), where)
    return SuiteJob(group, cell, tuple(words), tuple(dict.fromkeys(needs)), limit, tuple(expected), token)


def _words(text: str, variables: Mapping[str, str], where: str, within: tuple[str, ...] = ()) -> list[str]:
    """Split as a shell would. A variable that stands alone may be several words."""

    def of_variable(name: str) -> list[str]:
        if name in within or len(within) > 8:
            raise InputError(f"{where}: the variable {name} holds itself, or nests over 8 deep. Write it out.")
        return _words(variables[name], variables, where, (*within, name))

    def inside(reference: re.Match[str]) -> str:
        return " ".join(of_variable(reference[2])) if not reference[1] and reference[2] in variables else reference[0]

    try:  # A pasted command ends its lines with backslashes, and YAML may have joined them.
        split = shlex.split(text.replace("\\\n", "").replace(" \\ ", " "))
    except ValueError as error:
        raise InputError(f"{where}: a quote is left open, or a backslash ends the command. Close it.") from error
    words: list[str] = []
    for word in split:
        is_alone = (whole := _REFERENCE.fullmatch(word)) and not whole[1] and whole[2] in variables
        words += of_variable(word[2:-1]) if is_alone else [_REFERENCE.sub(inside, word)]
        if sum(map(len, words)) + len(words) > MAX_COMMAND or "\0" in word:
            raise InputError(f"{where}: a command has at most {MAX_COMMAND:,} characters, and no NUL. Use a CONFIG.")
    return words


def _seconds(text: str, where: str) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|h|)", text.strip().lower())
    if not found or not float(found[1]):
        raise InputError(f"{where}: time_limit {text!r} is no length of time. Write one such as 90s, 10m or 2h.")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def _mapping(value: Any, where: str, known: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value := value or {}, dict):
        raise InputError(f"{where} should hold lines of `name: value`, with a space after each colon.")
    if stray := next((name for name in value if known and name not in known), None):
        raise InputError(f"{where}: {stray} is not one of {', '.join(known)}.{did_you_mean(stray, known)}")
    return value


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{where}: expected text, not a list or a mapping. Put it on one line, or in quotes.")
    return value


def _texts(value: Any, where: str) -> dict[str, str]:
    return {name: _text(text, f"{where}, {name}") for name, text in _mapping(value, where).items()}


def _list(value: Any, where: str) -> list[str]:
    return [_text(each, where) for each in (value if isinstance(value, list) else [value]) if each != ""]
