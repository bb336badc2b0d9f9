"""Renders a suite's results as one HTML page, as Markdown and as JUnit XML. Job output is escaped in each."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import jinja2

from maxdeck import templates
from maxdeck.engine.suite.process import censor
from maxdeck.engine.suite.results import FAILURES, JobOutcome, SuiteResults
from maxdeck.engine.text import duration, figure, one_line, printable

MAX_LOG_BYTES = 2**18
MAX_FAILING_LINES = 20
_FAILING = re.compile(r"^error:|^Traceback |^[\w.]+(Error|Exception)\b|^Fatal |^[EF]\d{4} |\bloss (nan|inf)\b")


@dataclass(frozen=True)
class ReportRow:
    """Holds a job's outcome with its command, its log, and the log lines that explain a failure."""

    job: JobOutcome
    command: str
    log: str
    failing: list[str]


def row_of(job: JobOutcome, results: SuiteResults, folder: Path) -> ReportRow:
    """Reads a job's log, removes secrets, and picks out the lines that explain a failure."""
    censored = censor(os.environ)
    log = censored(printable(_head_and_tail(job.log(folder)).replace("\r\n", "\n")))
    lines = [line for line in log.splitlines() if line.strip()]
    marked = [line for line in lines if _FAILING.search(line)] or (lines[-5:] if job.exit_code else [])
    failing = [line[:2000] for line in marked[-MAX_FAILING_LINES:] if job.state in FAILURES]
    command = f"cd {shlex.quote(results.directory)} && {shlex.join(['maxdeck', *job.arguments])}"
    return ReportRow(job, censored(printable(command)), log, failing)


def _head_and_tail(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        length = path.stat().st_size
        if length <= MAX_LOG_BYTES:
            return file.read().decode(errors="replace")
        start = file.read(MAX_LOG_BYTES // 4)
        file.seek(length - MAX_LOG_BYTES * 3 // 4)
        gap = f"\n[The middle is left out. {path} has the whole log.]\n".encode()
        return (start + gap + file.read()).decode(errors="replace")


def _polyline(points: Sequence[tuple[int, float]]) -> str:
    """Returns SVG polyline points, scaled to 100 by 100. A single value becomes a level line."""

    def scaled(values: Sequence[float]) -> list[float]:
        return [100 * (x - min(values)) / (max(values) - min(values)) if len({*values}) > 1 else 50 for x in values]

    xs, ys = map(scaled, zip(*points, strict=True))
    pairs = zip(xs, ys, strict=True) if len(points) > 1 else ((0, 50), (100, 50))
    return " ".join(f"{x:.1f},{100 - y:.1f}" for x, y in pairs)


def _inline(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$!#@]", r"\\\g<0>", one_line(text))


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def _rendered(template: str, results: SuiteResults, rows: Sequence[ReportRow]) -> str:
    options = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}
    jinja = jinja2.Environment(autoescape=".html" in template, undefined=jinja2.StrictUndefined, **options)  # type: ignore[arg-type]
    jinja.filters |= {"duration": duration, "figure": figure, "polyline": _polyline}
    jinja.filters |= {"inline": _inline, "fenced": _fenced}
    groups = {job.group: [x for x in results.jobs if x.group == job.group] for job in results.jobs}
    facts = dict.fromkeys(name for each in results.environments for name in each)
    page = jinja.from_string((templates.FOLDER / template).read_text())
    return printable(page.render(results=results, rows=rows, groups=groups, facts=facts))


def as_junit(results: SuiteResults, rows: Sequence[ReportRow]) -> str:
    """Renders the results as JUnit XML, with one test case per job."""
    root = ElementTree.Element("testsuites")
    states = [row.job.state for row in rows]
    failures = sum(state in FAILURES for state in states)
    counts = {"tests": len(rows), "failures": failures, "skipped": len(rows) - failures - states.count("passed")}
    totals = {name: str(n) for name, n in counts.items()} | {"time": f"{sum(row.job.seconds for row in rows):.1f}"}
    suite = ElementTree.SubElement(root, "testsuite", totals, name=results.suite, errors="0")
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {"run id": results.run_id, **(results.environments or [{}])[-1]}.items():
        ElementTree.SubElement(properties, "property", name=name, value=value)
    for row in rows:
        job = row.job
        case = ElementTree.SubElement(suite, "testcase", name=job.name, classname=results.suite, time=str(job.seconds))
        if job.state != "passed":
            kind = "failure" if job.state in FAILURES else "skipped"
            ElementTree.SubElement(case, kind, message=job.reason or job.state).text = "\n".join(row.failing)
        ElementTree.SubElement(case, "system-out").text = f"{row.command}\n{row.log}"
    ElementTree.indent(root)
    text = printable(ElementTree.tostring(root, "unicode"))
    return '<?xml version="1.0" encoding="utf-8"?>\n' + re.sub("[\ufffe\uffff]", "\ufffd", text) + "\n"


# Each report's renderer, by its file name in the run's folder.
WRITERS: dict[str, Callable[[SuiteResults, Sequence[ReportRow]], str]] = {
    "report.html": lambda *both: _rendered("suite.html.jinja", *both),
    "report.md": lambda *both: _rendered("suite.md.jinja", *both),
    "junit.xml": as_junit,
}


def report(name: str, results: SuiteResults, folder: Path) -> bytes:
    """Renders the report whose file name is `name`."""
    return WRITERS[name](results, [row_of(job, results, folder) for job in results.jobs]).encode()
