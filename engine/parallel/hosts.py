"""How a job's hosts agree. Messages go through the coordinator of `jax.distributed`, so no device waits for one.

Every host must make the same calls on a channel, in the same order. On a single host they cost nothing.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any

from maxdeck.engine.errors import InputError, JobError, first_line, some
from maxdeck.engine.notices import notice, without_tokens

PATIENCE_SECONDS = 10
_A_WEEK = 7 * 86400  # A host that is alive may be slow. The heartbeat finds one that is not.
_rounds: Counter[str] = Counter()


class HostFailedError(JobError):
    """Another host has failed, and every host has been told."""


def _runtime() -> Any:
    module = sys.modules.get("jax._src.distributed")
    return module.global_state if module and module.global_state.client else None


def index() -> int:
    """The scheduler's number. On a TPU, `jax.process_index()` may be another."""
    return runtime.process_id if (runtime := _runtime()) else 0


def count() -> int:
    return runtime.num_processes if (runtime := _runtime()) else 1


def is_first() -> bool:
    return index() == 0


def named(numbers: Iterable[int]) -> str:
    return some(f"host{number}" for number in numbers)


def patiently(work: Callable[[], object], report: Callable[[], None], seconds: float = PATIENCE_SECONDS) -> None:
    """Runs a call that blocks outside Python in a thread, so that this one can hear signals and say why it waits."""
    outcome: Future[object] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="hosts", daemon=True).start()
    while not wait([outcome], seconds).done:
        report()
    outcome.result()


def _gather(message: Any, channel: str, seconds: int = _A_WEEK) -> dict[int, Any]:
    """Most rounds have no message, which keeps them cheap on a large pod."""
    client = _runtime().client
    number = _rounds[channel]
    _rounds[channel] += 1
    prefix = f"maxdeck/{channel}"

    def read(folder: str) -> dict[int, Any]:
        found = client.key_value_dir_get(f"{prefix}/{folder}/")
        return dict(sorted((int(key.rpartition("/")[2]), json.loads(value)) for key, value in found))

    def report() -> None:
        reached = read("reached")
        late = [host for host in range(count()) if reached.get(host, -1) < number]
        if late and channel == "main":  # A wait in the background holds nothing up.
            notice(f"Waiting for {named(late)}.")

    if message is not None:
        client.key_value_set(f"{prefix}/{number}/{index()}", json.dumps(message))
    client.key_value_set(f"{prefix}/reached/{index()}", str(number), allow_overwrite=True)
    with contextlib.suppress(RuntimeError):  # A host that fails waits only so long, and leaves its reason behind.
        patiently(lambda: client.wait_at_barrier(prefix, 1000 * seconds), report)
        if is_first() and number:
            client.key_value_delete(f"{prefix}/{number - 1}/")
        return read(str(number))
    reasons = [_reason(host, sent) for host, sent in read(str(number)).items() if "failure" in sent]
    skip_farewell(1)
    raise HostFailedError(reasons[0] if reasons else "The other hosts cannot be reached.")


def _reason(host: int, message: dict[str, Any]) -> str:
    return f"host{host} failed: {message['failure']}"


def exchange(value: Any = None, channel: str = "main", *, topic: str = "") -> dict[int, Any]:
    """Returns each host's value, as JSON, by its number; None is left out. Another thread needs its own channel.

    `topic` labels the call, so that a host never takes the message of another call for one of this.
    """
    if count() == 1:
        return {} if value is None else {0: value}
    messages = _gather(None if value is None else {"value": value, "topic": topic}, channel)
    for host, message in messages.items():
        if "failure" in message:
            raise HostFailedError(_reason(host, message))
    for host, message in messages.items():
        if message["topic"] != topic:
            raise JobError(
                f"The hosts are out of step: host{host} sent {message['topic']!r} while host{index()} waited for "
                f"{topic!r}. The same command resumes from the newest checkpoint."
            )
    return {host: message["value"] for host, message in messages.items()}


def from_first(value: Any, channel: str = "main", *, topic: str = "") -> Any:
    return exchange(value if is_first() else None, channel, topic=topic).get(0)


@contextlib.contextmanager
def failing_together(
    kind: type[Exception], as_error: Callable[[str], Exception], channel: str = "main"
) -> Iterator[None]:
    """For work that may fail on one host, where all must then take the same way."""
    try:
        yield
    except kind as error:
        exchange(first_line(error), channel, topic="errors")
        raise
    for host, text in exchange(None, channel, topic="errors").items():
        raise as_error(f"host{host} failed: {text}")


@contextlib.contextmanager
def leaving_together(seconds: int) -> Iterator[None]:
    """A host that fails waits `seconds` for the others to hear of it. They may be held in a collective."""
    try:
        yield
    except HostFailedError:
        raise
    except Exception as error:
        try:
            _gather({"failure": without_tokens(first_line(error))}, "main", seconds)
        except (HostFailedError, RuntimeError):
            skip_farewell(2 if isinstance(error, InputError) else 1)
        raise
    exchange()


def skip_farewell(code: int) -> None:
    """At exit JAX waits for all the hosts, and aborts if one does not come. The last to register runs first."""
    atexit.register(os._exit, code)


def to_host(array: Any) -> Any:
    """All of a small array, wherever its shards are."""
    from jax.experimental.multihost_utils import process_allgather

    return array if array.is_fully_addressable or array.is_fully_replicated else process_allgather(array, tiled=True)
