"""One job a folder in a bucket, which has no locks.

A job holds the highest-numbered object in `.lease/`, and rewrites it as a sign of life. Only one can create the next
number, so two jobs that both find a lease expired cannot both take over.
"""

import json
import time
import uuid
from contextlib import suppress
from pathlib import Path

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.liveness import is_alive, this_process
from maxdeck.engine.runs.records import Process
from maxdeck.engine.storage import buckets

RENEW_SECONDS = 10
EXPIRY_SECONDS = 60


class Lease:
    def __init__(self, run: Path) -> None:
        self._run = run
        self._folder = run / ".lease"
        self._number = -1
        self._token = uuid.uuid4().hex

    def acquire(self) -> None:
        numbers = self._numbers()
        if numbers:
            self._wait_for_expiry(max(numbers))
        self._number = max(numbers, default=-1) + 1
        try:
            self._write(only_if_new=True)
        except OSError:  # Each client has its own error for a race that was lost.
            if self._number not in self._numbers():
                raise
        if not self.is_held():
            raise self._in_use("a job that has just started")
        for number in numbers:
            buckets.remove(self._folder / str(number))

    def is_held(self) -> bool:
        is_newest = max(self._numbers(), default=None) == self._number
        return is_newest and self._token.encode() in (self._read(self._number) or b"")

    def is_free(self) -> bool:
        return not self._numbers()

    def renew(self) -> bool:
        """False if another job has taken over, or the run has been deleted."""
        if is_held := self.is_held():
            self._write()
        return is_held

    def release(self) -> None:
        with suppress(OSError):  # It expires by itself.
            if self.is_held():
                buckets.remove(self._folder / str(self._number))

    def _numbers(self) -> list[int]:
        return [int(name) for name in buckets.entries(self._folder) if name.isdecimal()]

    def _read(self, number: int) -> bytes | None:
        with suppress(FileNotFoundError):
            return buckets.read_whole(self._folder / str(number))
        return None

    def _write(self, *, only_if_new: bool = False) -> None:
        content = {"token": self._token, "process": this_process(), "run": str(self._run), "renewed": time.time()}
        buckets.put(self._folder / str(self._number), json.dumps(content).encode(), only_if_new=only_if_new)

    def _wait_for_expiry(self, number: int) -> None:
        """A job on another host cannot be seen, so it counts as dead once it has stopped renewing."""
        seen = self._read(number)
        try:
            found = json.loads(seen or b"")
            process = Process(**found["process"])
            silence = time.time() - found["renewed"]
            if found["run"] != str(self._run):
                return  # It came with a copy of another run.
        except (ValueError, KeyError, TypeError):
            return
        holder = f"process {process.pid} on {process.host}"
        alive = is_alive(process)
        if alive:
            raise self._in_use(holder)
        # Even an old date is watched for two renewals, in case that host's clock is behind.
        patience = min(max(EXPIRY_SECONDS - silence, 2 * RENEW_SECONDS), EXPIRY_SECONDS)
        if alive is None and silence < 10 * EXPIRY_SECONDS:
            notice(f"{self._run} was held by {holder}. Waiting up to {patience:.0f} s to see whether that still runs.")
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline and (now := self._read(number)) is not None:
                if now != seen:
                    raise self._in_use(holder)
                time.sleep(min(1, RENEW_SECONDS))

    def _in_use(self, holder: str) -> InputError:
        return InputError(f"{self._run} is in use by {holder}. Stop that job, or choose another run_name.")
