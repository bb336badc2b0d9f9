"""Tracks the hosts of a job through marker files in the run's folder, for when they have no connection to each other.

`Membership` serves elastic runs: which hosts are present, and which of them train together. Each host keeps renaming an
empty file in `.hosts/` whose name says what it is doing, so one listing shows them all. Silence is counted in listings
and not in seconds, because clocks may differ, and an unreachable bucket must not count as a lost host.

The functions at the end serve the start of any multi-host job. They name the hosts that have not arrived, from dated
markers that a single listing can judge, and they check that all hosts see the same folder.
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
_MIN_LISTINGS = 4
FRESH_SECONDS = 30  # A waiting host's marker counts for this long.
SYNC_SECONDS = 5  # A network file system may show a new file late.
_WAITING = re.compile(r"\.host([0-9]+)-at-([0-9]+)")


class Heartbeat(NamedTuple):
    """Holds one host's heartbeat. Its string form is the name of the marker file."""

    host: int
    written: int
    state: str
    group: int  # The last process group that it belonged to, or knew of when it arrived.

    def __str__(self) -> str:
        return "host" + "-".join(map(str, self))


class ProcessGroup(NamedTuple):
    """Holds the hosts of one start of the job, and the address of their coordinator."""

    number: int
    hosts: list[int]
    address: str


class Membership:
    """Holds one host's view of the other hosts of an elastic run, and publishes its own state."""

    def __init__(self, run: Path, host: int, silence_seconds: int) -> None:
        self.pause = 2.0 if buckets.in_bucket(run) else 0.5
        self.newest_group = 0
        self._run = run
        self._folder = run / ".hosts"
        self._host = host
        self._max_silent_listings = max(_MIN_LISTINGS, silence_seconds / self.pause)
        self._marks: dict[int, Heartbeat] = {}
        self._silences: dict[int, int] = {}
        self._listings = 0
        self._own = ""
        with buckets.failures_as_bad_input(run, "write to"):
            self._read_markers()
            self._initial_marks = {*self._marks.values()}  # These may be left from an earlier job.
            self._refuse_duplicate_host()
            self._post("waiting", self.newest_group, [*buckets.entries(self._folder)])

    def beat(self, state: State, group: int) -> None:
        """Reads the other hosts' heartbeats, and writes this host's."""
        with suppress(OSError):
            names = self._read_markers()
            if self._own not in names:
                raise JobError(f"{self._run} has been moved or deleted.")
            self._post(state, group, names)

    @property
    def present(self) -> set[int]:
        """Returns the hosts that are waiting or training, including this one."""
        return {self._host} | {x.host for x in self._fresh() if x.state in ("waiting", "training")}

    @property
    def is_settled(self) -> bool:
        """Returns whether enough time has passed for a host that started at the same time to appear."""
        return self._listings > self._max_silent_listings

    @property
    def others_train(self) -> bool:
        """Returns whether another host's recent heartbeat says that it is training."""
        return any(x.state == "training" and x.host != self._host for x in self._recent())

    @property
    def is_done(self) -> bool:
        """Returns whether a host has reported, since this one started, that the run is finished."""
        return any(x.state == "done" and x not in self._initial_marks for x in self._marks.values())

    def has_ended(self, group: ProcessGroup) -> bool:
        """Returns whether a newer process group exists, or a member of this one has stopped training."""
        marks = (self._marks[host] for host in group.hosts if host in self._marks)
        return self.newest_group > group.number or any(x.group >= group.number and x.state != "training" for x in marks)

    def silent(self, group: ProcessGroup) -> list[int]:
        """Returns the members of a process group whose heartbeat has stopped."""
        return [host for host in group.hosts if self._silences.get(host, 0) >= self._max_silent_listings]

    def read_group(self) -> ProcessGroup | None:
        """Returns the newest process group, or None if it cannot be read yet."""
        with suppress(OSError, ValueError):  # It may be half written.
            return ProcessGroup(*json.loads(buckets.read_whole(self._folder / f"team{self.newest_group}")))
        return None

    def form_group(self, hosts: list[int], address: str) -> None:
        """Proposes the next process group. If two hosts try at once, the next listing shows which one won."""
        path = self._folder / f"team{self.newest_group + 1}"
        content = json.dumps(ProcessGroup(self.newest_group + 1, hosts, address)).encode()
        with suppress(OSError):
            if buckets.in_bucket(path):
                buckets.put(path, content, only_if_new=True)
            else:
                with path.open("xb") as file:
                    file.write(content)
            buckets.remove(self._folder / f"team{self.newest_group - 1}")

    def _recent(self) -> list[Heartbeat]:
        return [mark for host, mark in self._marks.items() if self._silences[host] < self._max_silent_listings]

    def _fresh(self) -> list[Heartbeat]:
        return [mark for mark in self._recent() if mark not in self._initial_marks]

    def _read_markers(self) -> list[str]:
        names = [*buckets.entries(self._folder)]
        marks = sorted(Heartbeat(int(x[1]), int(x[2]), x[3], int(x[4])) for x in map(_MARK.fullmatch, names) if x)
        marks_now = self._marks | {mark.host: mark for mark in marks}
        for host, mark in marks_now.items():
            self._silences[host] = self._silences[host] + 1 if mark == self._marks.get(host) else 0
        self._marks = marks_now
        self._listings += 1
        self.newest_group = max([self.newest_group, *(int(x[1]) for x in map(_TEAM.fullmatch, names) if x)])
        return names

    def _post(self, state: State, group: int, names: list[str]) -> None:
        name = str(Heartbeat(self._host, time.time_ns(), state, group))
        write_file(self._folder / name, [b""])
        self._own = name
        for earlier in names:
            if earlier.startswith(f"host{self._host}-"):
                buckets.remove(self._folder / earlier)

    def _refuse_duplicate_host(self) -> None:
        mark = self._marks.get(self._host)
        for _ in range(_MIN_LISTINGS if mark and mark.state in ("waiting", "training") else 0):
            time.sleep(self.pause)
            self._read_markers()
            if self._marks[self._host] != mark:
                raise InputError(f"{self._run} has a host{self._host} already. Stop it, or choose another run_name.")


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
def announce_waiting(folder: Path, host: int, hosts: int) -> Iterator[Callable[[], list[int]]]:
    """Marks this host as waiting, and yields a function that lists the hosts that are not.

    A marker has a date, since a kill leaves it behind.
    """
    with contextlib.ExitStack() as marks:

        def absent() -> list[int]:
            marks.close()
            now = int(time.time())
            with contextlib.suppress(Exception):  # The check of the folder reports this, once the hosts connect.
                marks.enter_context(_mark(folder / f".host{host}-at-{now}"))
            found = filter(None, map(_WAITING.fullmatch, entries(folder)))
            return sorted({*range(hosts)} - {host} - {int(x[1]) for x in found if now - int(x[2]) < FRESH_SECONDS})

        absent()
        yield absent


def shared_folder_marker(folder: Path) -> contextlib.AbstractContextManager[str]:
    """Returns a context that creates a uniquely named file in the folder and yields its name, for others to find."""
    return _mark(folder / f".shared-{uuid.uuid4().hex}")


def wait_for_file(folder: Path, name: str) -> bool:
    """Returns whether a file that another host wrote shows up here within `SYNC_SECONDS`."""
    deadline = time.monotonic() + SYNC_SECONDS
    while not (folder / name).exists():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)
    return True
