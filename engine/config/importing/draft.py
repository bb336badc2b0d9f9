"""Holds an import in progress: the file's settings, maxdeck's, and what became of each of the former."""

from dataclasses import dataclass, field
from typing import Any, Literal

from maxdeck.engine.config.importing.source import Source, is_off
from maxdeck.engine.config.importing.table import table
from maxdeck.engine.config.values import typed
from maxdeck.engine.errors import InputError


@dataclass
class Finding:
    """Says what became of one setting. `keys` are maxdeck's. It holds no value, since a value may be a secret."""

    name: str
    status: Literal["mapped", "irrelevant", "not built"] = "mapped"
    keys: list[str] = field(default_factory=list)
    reason: str = ""
    changes_result: bool = False
    is_default: bool = False


class Draft:
    """Collects maxdeck's settings. Its methods take the table's name for a setting, and report the file's own."""

    def __init__(self, source: Source, tool: str, job: str) -> None:
        facts = table()["tools"][tool]
        self.source = source
        self.tool = tool
        self.job = job
        self.settings: dict[str, Any] = {**table()["jobs"][job]["settings"]}
        self.findings: dict[str, Finding] = {}
        self.values: dict[str, Any] = table()["trainer_defaults"] | table()["job_defaults"].get(job, {})
        self.values |= facts["defaults"] | facts.get("job_defaults", {}).get(job, {})
        self.spellings: dict[str, str] = {}
        self._default_names = {common: own for own, common in reversed(facts["aliases"].items()) if tool != "trl"}
        # In Axolotl, a key of the trl group wins over its twin outside.
        for name, value in sorted(source.settings.items(), key=lambda item: item[0].startswith("trl.")):
            if value is not None and value != "":
                self._add(facts["aliases"].get(name, name.removeprefix("trl.")), name, value)

    def _add(self, common: str, name: str, value: Any) -> None:
        if earlier := self.spellings.get(common):
            if common == "add_tokens":
                value = [*self.names(common), *_as_names(value)]
            self.findings[earlier] = Finding(earlier, reason=f"It is read as part of {name}.")
            if value != self.values[common] and common != "add_tokens":
                reason = f"{name} sets the same thing, and wins."
                self.findings[earlier] = Finding(earlier, "not built", reason=reason, changes_result=True)
        self.spellings[common] = name
        self.values[common] = value

    @property
    def samples(self) -> bool:
        """Returns whether the job trains on completions that it samples."""
        return bool(self.settings.get("use_rl"))

    def spelling(self, name: str) -> str:
        """Returns the tool's own name for a setting."""
        return self.spellings.get(name) or self._default_names.get(name, name)

    def is_open(self, name: str) -> bool:
        """Returns whether a setting has a value, and nothing has been decided about it yet."""
        return name in self.values and self.spelling(name) not in self.findings

    def is_on(self, name: str) -> bool:
        """Returns whether a setting switches something on."""
        return not is_off(self.values.get(name))

    def text(self, name: str, default: str = "") -> str:
        """Returns a setting that must be a single value, as text."""
        value = self.values.get(name, default)
        if isinstance(value, dict | list):
            raise InputError(f"In {self.source.path}, {self.spelling(name)} should be a single value. Correct it.")
        return str(value)

    def number(self, name: str, default: float = 0) -> float:
        """Returns a setting that must be a number. YAML 1.1 reads one such as 1e-5 as text."""
        value = typed(self.text(name, str(default)))
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 2**53:
            raise InputError(f"In {self.source.path}, {self.spelling(name)} should be a number. Correct it.")
        return int(value) if value == int(value) else value

    def count(self, name: str, default: int = 1) -> int:
        """Returns a setting that must be a positive whole number."""
        value = self.number(name, default)
        if value < 1 or not isinstance(value, int):
            raise InputError(f"In {self.source.path}, {self.spelling(name)} should be a whole number above 0.")
        return value

    def names(self, name: str) -> list[str]:
        """Returns a setting that is a list, or text with commas."""
        return _as_names(self.values.get(name, []))

    def map(self, *names: str, **settings: Any) -> None:
        """Sets maxdeck's keys, and credits them to those of the named settings that have a value."""
        self.settings |= settings
        for name in names:
            if finding := self._finding(name):
                finding.keys += [key for key in settings if key not in finding.keys]

    def irrelevant(self, reason: str, *names: str) -> None:
        """Records that the named settings, unless already accounted for, cannot matter here."""
        for name in names:
            if name in self.spellings and self.is_open(name):
                self.findings[self.spelling(name)] = Finding(self.spelling(name), "irrelevant", reason=reason)

    def not_built(self, name: str, reason: str, *, changes_result: bool = True) -> None:
        """Records that a setting, or the tool's behaviour without it, is not carried over in full."""
        self.values.setdefault(name, None)
        if finding := self._finding(name):
            finding.status = "not built"
            finding.reason = f"{finding.reason} {reason}".strip()
            finding.changes_result |= changes_result

    def nested(self, prefix: str, entry: dict[Any, Any]) -> None:
        """Adds the keys of a list's entry as settings of their own, so that each of them must be accounted for."""
        for key, value in entry.items():
            if value is not None:
                self._add(f"{prefix}.{key}", f"{prefix}.{key}", value)

    def _finding(self, name: str) -> Finding | None:
        if name not in self.values:
            return None
        own = self.spelling(name)
        if self.is_open(name):
            self.findings[own] = Finding(own, is_default=name not in self.spellings)
        return self.findings[own]


def _as_names(value: Any) -> list[str]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else str(value).split(",")
    return [str(item).strip() for item in items if str(item).strip()]
