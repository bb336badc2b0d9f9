"""Makes requests to the Hugging Face hub: it waits out rate limits, and explains failures without their URLs."""

import logging
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.backoff import Backoff

TIMEOUT_SECONDS = 60
_MAX_WAITS = 12  # The hub's limits are for five minutes, so this is up to an hour.
_QUERY = re.compile(r"\?[^\s'\"]+")
T = TypeVar("T")

_lock = threading.Lock()
_limited_until = 0.0


def _alone(key: str, ask: Callable[[], Any]) -> Any:
    return ask()


ask_once: Callable[[str, Callable[[], Any]], Any] = _alone  # Connected hosts put a function here that shares answers.


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _response(error: Exception) -> Any:
    return next((x for cause in _causes(error) if (x := getattr(cause, "response", None)) is not None), None)


def status_of(error: Exception) -> int | None:
    """Returns the HTTP status behind an error, which the hub's client may have wrapped in another."""
    return getattr(_response(error), "status_code", None)


def waiting_out_limits(request: Callable[[], T]) -> T:
    """Makes a request, and repeats it after each 429 once the wait that the hub names is over."""
    unnamed = Backoff(5, 300)
    for _ in range(_MAX_WAITS):
        try:
            return request()
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            if status_of(error) != 429:
                raise
            headers = _response(error).headers
        named = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        named = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", "")) or named
        _wait(int(named[1]) + 1 if named else unnamed.next_pause())  # The hub rounds its seconds down.
    return request()


def _wait(seconds: float) -> None:
    """Sleeps, with one notice for all the threads that meet the same limit."""
    global _limited_until
    with _lock:
        if time.monotonic() >= _limited_until:
            _limited_until = time.monotonic() + seconds
            notice(f"The Hugging Face hub's rate limit is reached (429). Waiting {seconds:.0f} s. HF_TOKEN raises it.")
    time.sleep(seconds)


def cause_of(error: Exception) -> str:
    """Returns an error's first line without the query of any URL, since a signed URL is a credential."""
    return _QUERY.sub("", first_line(error, 160))


def _without_queries(record: logging.LogRecord) -> bool:
    record.msg, record.args = _QUERY.sub("", record.getMessage()), ()
    return True


for _name in ("huggingface_hub.file_download", "huggingface_hub.utils._http"):  # They log the URLs that they retry.
    logging.getLogger(_name).addFilter(_without_queries)
warnings.filterwarnings("ignore", "Not enough free disk space", module="huggingface_hub")  # `explained` says so.


def explained(error: Exception, model: str) -> Exception:
    """Returns the error to show for a failed request about a model, which is given as owner/name[@revision]."""
    from huggingface_hub import constants, errors

    name, _, revision = model.partition("@")
    if any(isinstance(cause, errors.RevisionNotFoundError) for cause in _causes(error)):
        return InputError(f"{name} has no revision {revision}. Name one of its branches, tags or commits.")
    if any(isinstance(cause, errors.GatedRepoError) for cause in _causes(error)):
        return InputError(f"{model} is gated. Accept its licence on the hub, and set HF_TOKEN.")
    if any(re.search("No space left|quota exceeded", str(cause)) for cause in _causes(error)):
        return InputError(
            f"The disk of the hub's cache, {constants.HF_HUB_CACHE}, is full, so {model} was not downloaded. "
            "Free some space, or set HF_HOME to a folder on another disk."
        )
    if constants.HF_HUB_OFFLINE:
        return InputError(
            f"{model} is not a local path, and the Hugging Face hub's cache does not have all of it. "
            "Check the name, or unset HF_HUB_OFFLINE to leave offline mode."
        )
    if status_of(error) == 403:
        return InputError(
            f"The Hugging Face hub forbids reading {model} (403). Check that HF_TOKEN may read this repository, "
            "and that no proxy blocks the hub or its CDN."
        )
    if status_of(error) == 429:
        return JobError(
            f"The Hugging Face hub still limits requests for {model} (429) after {_MAX_WAITS} waits. "
            "Set HF_TOKEN, or copy the model to a bucket with `maxdeck convert`."
        )
    return InputError(
        f"{model} is not a local path, and the Hugging Face hub did not supply it ({cause_of(error)}). "
        "Check the name and the network; a private model needs HF_TOKEN."
    )


def ask(model: str, request: Callable[[], T]) -> T:
    """Makes a request about a model, and raises a failure as `explained` gives it."""
    try:
        return waiting_out_limits(request)
    except Exception as error:
        raise explained(error, model) from None  # The cause may quote a signed URL.
