"""Which hosts of an elastic run are there, and which of them train together. They meet in the run's `.hosts/`.

Each host keeps renaming an empty file, whose name says what it is doing, so one listing shows them all. Silence is
counted in listings and not in seconds: clocks may differ, and a bucket that is out of reach loses no host.
"""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.storage import buckets
from maxdeck.engine.storage.buckets import entries, failures_as_bad_input, in_bucket, remove
from maxdeck.engine.storage.staging import write_file

State = Literal["waiting", "training", "gone", "done"]
_MARK = re.compile(r"host([0-9]+)-([0-9]+)-([a-z]+)-([0-9]+)")
_TEAM = re.compile(r"team([0-9]+)")
_FEWEST_LOOKS = 4


class Mark(NamedTuple):
    host: int
    written: int
    state: str
    team: int  # The last that it belonged to, or knew of when it came.

    def __str__(self) -> str:
        return "host" + "-".join(map(str, self))


class Team(NamedTuple):
    """The hosts of one start of the job, and where the first of them listens."""

    number: int
    hosts: list[int]
    address: str


class Roster:
    def __init__(self, run: Path, host: int, silence_seconds: int) -> None:
        self.pause = 2.0 if buckets.in_bucket(run) else 0.5
        self.newest_team = 0
        self._run = run
        self._folder = run / ".hosts"
        self._host = host
        self._patience = max(_FEWEST_LOOKS, silence_seconds / self.pause)
        self._marks: dict[int, Mark] = {}
        self._silences: dict[int, int] = {}
        self._looks = 0
        self._own = ""
        with buckets.failures_as_bad_input(run, "write to"):
            self._look()
            self._found = {*self._marks.values()}  # Those may be left from long ago.
            self._refuse_a_twin()
            self._post("waiting", self.newest_team, [*buckets.entries(self._folder)])

    def beat(self, state: State, team: int) -> None:
        """Reads what the others do, and tells them what this host does."""
        with suppress(OSError):
            names = self._look()
            if self._own not in names:
                raise JobError(f"{self._run} has been moved or deleted.")
            self._post(state, team, names)

    @property
    def present(self) -> set[int]:
        return {self._host} | {x.host for x in self._heard() if x.state in ("waiting", "training")}

    @property
    def is_settled(self) -> bool:
        """Whether a host that started at about the same time would have shown itself."""
        return self._looks > self._patience

    @property
    def others_train(self) -> bool:
        return any(x.state == "training" and x.host != self._host for x in self._recent())

    @property
    def is_done(self) -> bool:
        return any(x.state == "done" and x not in self._found for x in self._marks.values())

    def has_ended(self, team: Team) -> bool:
        marks = (self._marks[host] for host in team.hosts if host in self._marks)
        return self.newest_team > team.number or any(x.team >= team.number and x.state != "training" for x in marks)

    def silent(self, team: Team) -> list[int]:
        return [host for host in team.hosts if self._silences.get(host, 0) >= self._patience]

    def read_team(self) -> Team | None:
        with suppress(OSError, ValueError):  # It may be half written.
            return Team(*json.loads(buckets.read_whole(self._folder / f"team{self.newest_team}")))
        return None

    def form_team(self, hosts: list[int], address: str) -> None:
        """Of two hosts that try at once, one wins. Both find out from the next listing."""
        path = self._folder / f"team{self.newest_team + 1}"
        content = json.dumps(Team(self.newest_team + 1, hosts, address)).encode()
        with suppress(OSError):
            if buckets.in_bucket(path):
                buckets.put(path, content, only_if_new=True)
            else:
                with path.open("xb") as file:
                    file.write(content)
            buckets.remove(self._folder / f"team{self.newest_team - 1}")

    def _recent(self) -> list[Mark]:
        return [mark for host, mark in self._marks.items() if self._silences[host] < self._patience]

    def _heard(self) -> list[Mark]:
        return [mark for mark in self._recent() if mark not in self._found]

    def _look(self) -> list[str]:
        names = [*buckets.entries(self._folder)]
        marks = sorted(Mark(int(x[1]), int(x[2]), x[3], int(x[4])) for x in map(_MARK.fullmatch, names) if x)
        marks_now = self._marks | {mark.host: mark for mark in marks}
        for host, mark in marks_now.items():
            self._silences[host] = self._silences[host] + 1 if mark == self._marks.get(host) else 0
        self._marks, self._looks = marks_now, self._looks + 1
        self.newest_team = max([self.newest_team, *(int(x[1]) for x in map(_TEAM.fullmatch, names) if x)])
        return names

    def _post(self, state: State, team: int, names: list[str]) -> None:
        name = str(Mark(self._host, time.time_ns(), state, team))
        write_file(self._folder / name, [b""])
        self._own = name
        for earlier in names:
            if earlier.startswith(f"host{self._host}-"):
                buckets.remove(self._folder / earlier)

    def _refuse_a_twin(self) -> None:
        mark = self._marks.get(self._host)
        for _ in range(_FEWEST_LOOKS if mark and mark.state in ("waiting", "training") else 0):
            time.sleep(self.pause)
            self._look()
            if self._marks[self._host] != mark:
                raise InputError(f"{self._run} has a host{self._host} already. Stop it, or choose another run_name.")


FRESH_SECONDS = 30
SYNC_SECONDS = 5  # A network file system may show a new file late.
_WAITING = re.compile(r"\.host([0-9]+)-at-([0-9]+)")


@contextlib.contextmanager
def _mark(path: Path) -> Iterator[str]:
    with failures_as_bad_input(path.parent, "write to"):
        write_file(path, [b""])
    try:
        yield path.name
    finally:
        with contextlib.suppress(OSError):
            remove(path)
            if not in_bucket(path):
                path.parent.rmdir()  # If it holds nothing else.


@contextlib.contextmanager
def waiting(folder: Path, host: int, hosts: int) -> Iterator[Callable[[], list[int]]]:
    """Yields a function that lists the hosts that are not waiting. A mark has a date, since a kill leaves it behind."""
    with contextlib.ExitStack() as marks:

        def absent() -> list[int]:
            marks.close()
            now = int(time.time())
            with contextlib.suppress(Exception):  # The check of the folder reports this, once the hosts have met.
                marks.enter_context(_mark(folder / f".host{host}-at-{now}"))
            found = filter(None, map(_WAITING.fullmatch, entries(folder)))
            return sorted({*range(hosts)} - {host} - {int(x[1]) for x in found if now - int(x[2]) < FRESH_SECONDS})

        absent()
        yield absent


def proof(folder: Path) -> contextlib.AbstractContextManager[str]:
    return _mark(folder / f".shared-{uuid.uuid4().hex}")


def appears(folder: Path, name: str) -> bool:
    deadline = time.monotonic() + SYNC_SECONDS
    while not (is_there := (folder / name).exists()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return is_there
