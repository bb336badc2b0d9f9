"""What readers keep of events. Building one checks its types and makes its text safe for a terminal."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from maxdeck.engine.text import one_line, printable

MAX_TEXT = 2000


def _shortened(value: Any) -> str:
    text = printable(value)
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "..."


Words = Annotated[str, BeforeValidator(_shortened)]
Name = Annotated[str, BeforeValidator(lambda value: one_line(value)[:200])]
Amount = Annotated[float, Field(ge=0, lt=2**62)]
Whole = Annotated[int, Field(ge=0, lt=2**62)]
Moment = Annotated[float, Field(ge=0, lt=2**35)]  # Unix seconds.
Level = Literal["info", "warning", "error"]


class Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings", defer_build=True)


class Process(Record):
    host: Name
    pid: Annotated[int, Field(gt=0, lt=2**31)]
    started: Moment
    namespace: Name = ""  # Within which the pid means something.


class Facts(Record):
    """From the latest start."""

    model: Name = ""
    steps: Whole | None = None
    parameters: Whole | None = None
    hosts: Annotated[int, Field(gt=0, le=2**14)] = 1
    devices: Whole | None = None
    device_kind: Name = ""
    mesh: dict[Name, Whole] = {}
    checkpointing: bool = True
    process: Process | None = None
    inputs: dict[Name, Name] | None = None  # The digest of each.


class LogLine(Record):
    time: Moment
    level: Level = "info"
    text: Words


class Saved(Record):
    step: Whole
    time: Moment
    seconds: Amount | None = None
    bytes: Whole | None = None


class Sample(Record):
    step: Whole | None = None
    prompt: Words = ""
    text: Words


class Table(Record):
    step: Whole | None = None
    columns: Annotated[list[Name], BeforeValidator(lambda columns: columns[:32])]
    rows: Annotated[list[list[float | Name]], BeforeValidator(lambda rows: [row[:32] for row in rows[:128]])]


class Memory(Record):
    """Here and in the samples below, None is "not reported", never zero."""

    memory_used: Amount | None = None
    memory_total: Amount | None = None

    @property
    def memory_share(self) -> float | None:
        return share(self.memory_used, self.memory_total)


class Chip(Memory):
    utilization: Amount | None = None  # The share of the time that it was busy.


class Host(Memory):
    time: Moment
    hostname: Name = ""
    step_seconds: Amount | None = None
    data_seconds: Amount | None = None
    cpu: Amount | None = None
    disk_free: Amount | None = None
    chips: Annotated[list[Chip], Field(max_length=512)] = []

    @property
    def chip_memory_share(self) -> float | None:
        return max((chip.memory_share for chip in self.chips if chip.memory_share is not None), default=None)


class Alert(Record):
    rule: Name
    level: Level
    text: Words
    advice: Words
    step: Whole | None = None  # Of an incident. A lasting condition has none.


def share(part: float | None, whole: float | None) -> float | None:
    return min(part / whole, 1) if part is not None and whole else None
