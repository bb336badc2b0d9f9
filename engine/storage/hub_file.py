"""Reads byte ranges of a file on the Hugging Face hub, without a local copy.

The hub counts each request against a rate limit, and redirects it to a signed URL on a CDN, which has no such limit.
So a job resolves each file once, and again only when the URL has expired.
"""

import threading
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.storage import hub_requests
from maxdeck.engine.storage.backoff import Backoff
from maxdeck.engine.storage.hub_requests import TIMEOUT_SECONDS, cause_of, explained, status_of, waiting_out_limits

_EXPIRED = (400, 401, 403, 410)  # CDNs differ in how they refuse an old signature.
_MAX_RENEWALS = 3  # Another host's renewal may have expired too.
_MAX_RETRIES = 7


class NoRangesError(InputError):
    """Reports a mirror or proxy that sends whole files only."""


class Location(NamedTuple):
    """Holds what the hub says of a file. The URL may be signed, and so is a secret."""

    url: str
    size: int
    etag: str


class HubFile:
    """Refers to one file of one commit. Any number of threads may read it at once."""

    def __init__(self, repository: str, commit: str, path: str, token: str = "") -> None:
        self.name = path.rpartition("/")[2]
        self._repository = repository
        self._commit = commit
        self._path = path
        self._token = token or None
        self._lock = threading.Lock()
        self._locations: list[Location] = []  # The newest is last.

    def __repr__(self) -> str:
        return f"{self._repository}/{self._path}"

    def location(self, number: int = 0) -> Location:
        """Returns the file's location after `number` renewals. One host of the job asks the hub for each."""
        with self._lock:
            if number == len(self._locations):
                key = f"location/{self._commit}/{self}/{number}"
                found = hub_requests.ask_once(key, lambda: hub_requests.ask(self._repository, self._locate))
                self._locations.append(Location(*found))
            return self._locations[number]

    def _locate(self) -> Location:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._repository, self._path, revision=self._commit)
        # The client would otherwise ask for a Xet description, where a plain download's redirect is needed.
        found = get_hf_file_metadata(url, token=self._token, timeout=TIMEOUT_SECONDS, headers={"Accept": "*/*"})
        return Location(found.location, found.size or 0, found.etag or "")

    def read(self, start: int, stop: int) -> bytes:
        """Reads the bytes from `start` up to `stop`. It renews an expired URL, and retries a passing failure."""
        pauses = Backoff(0.5, 30)
        renewals = retries = 0
        number = max(len(self._locations) - 1, 0)
        while True:
            location = self.location(number + renewals)
            try:
                return waiting_out_limits(lambda: self._get(location, start, stop))  # noqa: B023 (called at once)
            except NoRangesError:
                raise
            except Exception as error:  # The client raises its HTTP library's errors as well as its own.
                status = status_of(error)
                if status in _EXPIRED and not _is_on_hub(location.url) and renewals < _MAX_RENEWALS:
                    renewals += 1
                elif status and status < 500 and status != 408:
                    raise explained(error, self._repository) from None  # The cause quotes the signed URL.
                elif retries < _MAX_RETRIES:
                    retries += 1
                    time.sleep(pauses.next_pause())
                else:
                    raise JobError(
                        f"Could not read {self} from the Hugging Face hub in {retries + 1} tries ({cause_of(error)}). "
                        "Check the network, and run the command again."
                    ) from None

    def _get(self, location: Location, start: int, stop: int) -> bytes:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = build_hf_headers(token=self._token if _is_on_hub(location.url) else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", location.url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 and stop - start < location.size:
                raise NoRangesError(
                    f"The server of {self} does not send byte ranges, so it cannot be streamed. Download it with "
                    f"`hf download {self._repository}`, with HF_HOME on a disk that has room."
                )
            data = response.read()
        if len(data) != stop - start:
            raise OSError(f"{len(data):,} bytes came of {stop - start:,}")
        return data


def _is_on_hub(url: str) -> bool:
    """Returns whether a URL has the scheme, host and port of the hub, which alone may see the token."""
    from huggingface_hub import constants

    return urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]
