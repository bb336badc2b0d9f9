"""Exchanges small messages between a job's hosts, through the coordinator of `jax.distributed` and not the devices.

Every host must make the same calls on a channel, in the same order. On a single host the calls cost nothing.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any
from urllib.parse import quote

from maxdeck.engine.errors import InputError, JobError, first_line, short_list
from maxdeck.engine.notices import notice, without_tokens

PROGRESS_SECONDS = 10
_A_WEEK = 7 * 86400  # A live host may be very slow. The heartbeat detects a dead one.
_FAILURE_GRACE_SECONDS = 2  # Hosts that are about to meet the same error get to report it as their own.
_LONGEST_JOB_SECONDS = 3650 * 86400
_ENDING_KEY = "maxdeck/ending"
_rounds: Counter[str] = Counter()
_some_host_failed: Future[object] = Future()
_latest_collective: Any = None
_skips_shutdown = False


class HostFailedError(JobError):
    """Signals that another host has failed, and that every host has been told."""


def _runtime() -> Any:
    module = sys.modules.get("jax._src.distributed")
    return module.global_state if module and module.global_state.client else None


def index() -> int:
    """Returns this host's index, as the scheduler numbers it. On a TPU, `jax.process_index()` may differ."""
    runtime = _runtime()
    return runtime.process_id if runtime else 0


def count() -> int:
    """Returns the number of connected hosts, which is 1 outside a multi-host job."""
    runtime = _runtime()
    return runtime.num_processes if runtime else 1


def is_first() -> bool:
    """Returns whether this is host 0."""
    return index() == 0


def named(numbers: Iterable[int]) -> str:
    """Formats host indices for a message, as in "host1, host3"."""
    return short_list(f"host{number}" for number in numbers)


def _in_a_thread(work: Callable[[], object]) -> Future[object]:
    outcome: Future[object] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="hosts", daemon=True).start()
    return outcome


def wait_with_progress(
    work: Callable[[], object], report: Callable[[], None], seconds: float = PROGRESS_SECONDS
) -> None:
    """Runs `work` in a thread, and calls `report` every `seconds` until it ends.

    This is for calls that block outside Python. The main thread can then still handle signals and say why it waits.
    """
    outcome = _in_a_thread(work)
    while not wait([outcome], seconds).done:
        report()
    outcome.result()


def note_collective(result: Any) -> None:
    """Records the newest array that needs every host's devices. It will never be ready if one of them has failed."""
    global _latest_collective
    _latest_collective = result


def wait_for_devices(array: Any) -> None:
    """Waits until an array is ready. It raises instead if another host has failed, and so left its collectives."""
    if count() == 1 or array.is_ready():
        array.block_until_ready()
        return
    ready = _in_a_thread(array.block_until_ready)
    wait([ready, _some_host_failed], return_when=FIRST_COMPLETED)
    if not wait([ready], _FAILURE_GRACE_SECONDS).done:
        note_collective(array)
        exchange()  # The host that failed waits there with its reason, which this raises.
    ready.result()


def _gather(message: Any, channel: str, seconds: int = _A_WEEK) -> dict[int, Any]:
    """Waits for all hosts, and returns their messages. Most rounds have none, which keeps them cheap on a large pod."""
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
        if late and channel == "main":  # A wait on a background channel does not delay training.
            notice(f"Waiting for {named(late)}.")

    if message is not None:
        client.key_value_set(f"{prefix}/{number}/{index()}", json.dumps(message))
    client.key_value_set(f"{prefix}/reached/{index()}", str(number), allow_overwrite=True)
    with contextlib.suppress(RuntimeError):  # A failing host waits only briefly, but leaves its reason behind.
        wait_with_progress(lambda: client.wait_at_barrier(prefix, 1000 * seconds), report)
        if is_first() and number:
            client.key_value_delete(f"{prefix}/{number - 1}/")
        return read(str(number))
    reasons = [_reason(host, sent) for host, sent in read(str(number)).items() if "failure" in sent]
    exit_without_barrier(1)
    raise HostFailedError(reasons[0] if reasons else "The other hosts cannot be reached.")


def _reason(host: int, message: dict[str, Any]) -> str:
    return f"host{host} failed: {message['failure']}"


def exchange(value: Any = None, channel: str = "main", *, topic: str = "", seconds: int = _A_WEEK) -> dict[int, Any]:
    """Sends a JSON value to all hosts, and returns every host's value by its index. Values of None are left out.

    Each thread needs its own channel. `topic` labels the call, so that a host never mistakes another call's message for
    this one's. If some host has not called within `seconds`, it raises, and the job must end.
    """
    if count() == 1:
        return {} if value is None else {0: value}
    messages = _gather(None if value is None else {"value": value, "topic": topic}, channel, seconds)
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


def exchange_large(value: Any) -> list[Any]:
    """Returns every host's JSON value, in no fixed order. The values go through the devices, not the coordinator."""
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = max(exchange(len(text), topic="size").values())
    padded = text.ljust(1 << longest.bit_length())  # Each length is compiled.
    return [json.loads(row.tobytes()) for row in process_allgather(np.frombuffer(padded, np.uint8))]


def from_first(value: Any, channel: str = "main", *, topic: str = "") -> Any:
    """Broadcasts host 0's value to all hosts."""
    return exchange(value if is_first() else None, channel, topic=topic).get(0)


def computed_once(key: str, compute: Callable[[], Any]) -> Any:
    """Returns a JSON value that only the first host to ask computes. If that host fails, each computes its own.

    It is no barrier: any hosts may call it, from any thread and in any order.
    """
    if count() == 1:
        return compute()
    client = _runtime().client
    prefix = f"maxdeck/once/{quote(key, safe='')}"
    try:
        client.key_value_set(f"{prefix}/claimed", str(index()))
    except RuntimeError:  # Another host has set it.
        answer: Future[Any] = _in_a_thread(lambda: client.blocking_key_value_get(f"{prefix}/value", 1000 * _A_WEEK))
        wait([answer, _some_host_failed], return_when=FIRST_COMPLETED)
        shared = json.loads(answer.result()) if answer.done() else []
        return shared[0] if shared else compute()
    found = []
    try:
        found.append(compute())
    finally:
        client.key_value_set(f"{prefix}/value", json.dumps(found))
    return found[0]


@contextlib.contextmanager
def failing_together(
    kind: type[Exception], as_error: Callable[[str], Exception], channel: str = "main"
) -> Iterator[None]:
    """Makes all hosts raise if the block raises `kind` on any of them. The others raise `as_error(message)`."""
    try:
        yield
    except kind as error:
        exchange(first_line(error), channel, topic="errors")
        raise
    for host, text in exchange(None, channel, topic="errors").items():
        raise as_error(f"host{host} failed: {text}")


@contextlib.contextmanager
def leaving_together(seconds: int) -> Iterator[None]:
    """Ends the block with a barrier. A host that fails tells the others instead.

    It waits at most `seconds` for them to receive the message, because they may be blocked in a collective.
    """
    client = _runtime().client
    listener = _in_a_thread(lambda: _listen_for_failure(client))
    try:
        yield
        exchange()
    except HostFailedError:
        _abandon_devices_at_exit(1)
        raise
    except Exception as error:
        code = 2 if isinstance(error, InputError) else 1
        try:
            client.key_value_set(_ENDING_KEY, "failed", allow_overwrite=True)
            _gather({"failure": without_tokens(first_line(error))}, "main", seconds)
        except (HostFailedError, RuntimeError):
            exit_without_barrier(code)
        _abandon_devices_at_exit(code)
        raise
    finally:
        with contextlib.suppress(RuntimeError):  # No listener may still be waiting when the client shuts down.
            if not (listener.done() or _skips_shutdown):
                client.key_value_set(_ENDING_KEY, "finished")
        wait([listener], _FAILURE_GRACE_SECONDS)


def _listen_for_failure(client: Any) -> None:
    """Waits for the job's end in a single request, so that no step has to ask whether a host has failed."""
    if client.blocking_key_value_get(_ENDING_KEY, 1000 * _LONGEST_JOB_SECONDS) == "failed":
        _some_host_failed.set_result(None)


def _abandon_devices_at_exit(code: int) -> None:
    """Makes the process exit right after JAX's shutdown barrier, if its devices wait for a host that has failed."""
    if not _skips_shutdown and _latest_collective is not None and not _latest_collective.is_ready():
        atexit.register(_exit_now, code)
        atexit.register(_runtime().shutdown)


def exit_without_barrier(code: int) -> None:
    """Makes the process exit with `code` without JAX's shutdown barrier, which aborts if a host is missing.

    This works because the last `atexit` handler to be registered runs first.
    """
    global _skips_shutdown
    _skips_shutdown = True
    atexit.register(_exit_now, code)


def _exit_now(code: int) -> None:
    with contextlib.suppress(OSError, ValueError):  # Its reader has gone, or it is closed.
        sys.stdout.flush()
    os._exit(code)


def to_host(array: Any) -> Any:
    """Returns the whole of a small array on this host, gathering it from other hosts if needed."""
    from jax.experimental.multihost_utils import process_allgather

    return array if array.is_fully_addressable or array.is_fully_replicated else process_allgather(array, tiled=True)
