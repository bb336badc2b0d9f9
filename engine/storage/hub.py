"""Resolves a model on the Hugging Face hub to one commit, and finds its files in the hub's cache or on the hub.

A model is named as owner/name, or as owner/name@revision.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.notices import notice
from maxdeck.engine.storage import hub_requests
from maxdeck.engine.storage.download_progress import progress_of
from maxdeck.engine.storage.files import nearest_existing, write_atomically
from maxdeck.engine.storage.hub_file import HubFile, Location
from maxdeck.engine.storage.hub_requests import TIMEOUT_SECONDS, explained, status_of, waiting_out_limits
from maxdeck.engine.text import size


class Snapshot(NamedTuple):
    """Holds a commit and its files' names. If the hub did not answer, `failure` says why, and they are the cache's."""

    commit: str
    files: Sequence[str]
    failure: str = ""


snapshots: dict[str, Snapshot] = {}  # By model. All of its files must come from one commit, even if its branch moves.
_fills_cache = True
_hub_file = cache(HubFile)  # A job opens a model several times, and resolves each file once.


@contextmanager
def streaming() -> Iterator[None]:
    """Streams the weights that are opened within the block, unless they are in the cache already."""
    global _fills_cache
    before, _fills_cache = _fills_cache, False
    try:
        yield
    finally:
        _fills_cache = before


@contextmanager
def among_hosts(first_hosts: dict[str, Any], ask_once: Callable[[str, Callable[[], Any]], Any]) -> Iterator[None]:
    """Adopts the first host's `snapshots`. Within the block, the hosts stream weights and share the hub's answers."""
    for model, snapshot in first_hosts.items():
        _remember(model, Snapshot(*snapshot))
    before, hub_requests.ask_once = hub_requests.ask_once, ask_once
    try:
        with streaming():
            yield
    finally:
        hub_requests.ask_once = before


def snapshot_of(model: str, token: str = "") -> Snapshot:
    """Returns the commit and the files of a model. The hub is asked only the first time."""
    if model not in snapshots:
        _remember(model, Snapshot(*hub_requests.ask_once(f"snapshot/{model}", lambda: _resolve(model, token))))
    return snapshots[model]


def _remember(model: str, snapshot: Snapshot) -> None:
    snapshots[model] = snapshots[f"{_repository(model)}@{snapshot.commit}"] = snapshot


def _repository(model: str) -> str:
    return model.partition("@")[0]


def _cache_folder(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{_repository(model).replace('/', '--')}"


def _resolve(model: str, token: str) -> Snapshot:
    from huggingface_hub import HfApi, errors

    revision = model.partition("@")[2] or "main"
    reference = _cache_folder(model) / "refs" / revision
    try:
        api = HfApi(token=token or None)
        info = waiting_out_limits(
            lambda: api.model_info(_repository(model), revision=revision, timeout=TIMEOUT_SECONDS)
        )
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        failure = explained(error, model)
        folder = _cache_folder(model) / "snapshots" / (reference.read_text() if reference.is_file() else revision)
        if isinstance(error, errors.RevisionNotFoundError) or not folder.is_dir():
            raise failure from None
        if (status_of(error) or 0) >= 403:
            notice(f"The hub answered {status_of(error)} for {model}, so the commit in its cache is used.")
        cached = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        return Snapshot(folder.name, cached, str(failure))
    assert info.sha
    if revision != info.sha:  # The client records a branch only when it resolves one, and an offline start needs it.
        with suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(reference, info.sha.encode(), durable=False)
    return Snapshot(info.sha, [file.rfilename for file in info.siblings or ()])


def download(model: str, patterns: Sequence[str], token: str = "") -> Path:
    """Downloads the matching files that the hub's cache lacks, and returns the commit's folder there."""
    from huggingface_hub import hf_hub_download, snapshot_download

    commit, files, _ = snapshot_of(model, token)
    folder = _cache_folder(model) / "snapshots" / commit
    wanted = (name for name in files if any(fnmatchcase(name, pattern) for pattern in patterns))
    if missing := [name for name in wanted if not (folder / name).is_file()]:
        options: dict[str, Any] = {"repo_id": _repository(model), "revision": commit, "token": token or None}
        with progress_of(model) as bar:
            hub_requests.ask(model, partial(snapshot_download, allow_patterns=missing, tqdm_class=bar, **options))
        for name in missing:  # After a failure, that may return the cache as it is. This raises the cause.
            if not (folder / name).is_file():
                hub_requests.ask(model, partial(hf_hub_download, filename=name, **options))
    return folder


def locations(model: str, names: Sequence[str], token: str = "") -> list[Location]:
    """Asks the hub where files are, all at once, unless it has been asked before."""
    commit = snapshot_of(model, token).commit
    with ThreadPoolExecutor(16) as threads:
        return [*threads.map(HubFile.location, (_hub_file(_repository(model), commit, x, token) for x in names))]


def large_files(model: str, names: Sequence[str], token: str = "") -> list[Path | HubFile]:
    """Returns each file in the cache, or else on the hub.

    Outside `streaming`, missing files are first downloaded if they take at most half of the disk's free space.
    """
    folder = download(model, [], token)
    missing = [name for name in names if not (folder / name).is_file()]
    if missing and _fills_cache:
        needed = sum(location.size for location in locations(model, missing, token))
        place, is_writable = nearest_existing(folder)
        free = shutil.disk_usage(place).free if is_writable else 0
        if 2 * needed <= free:
            download(model, missing, token)
        else:
            notice(
                f"{model} takes {size(needed)}, and the hub's cache has {size(free)} free, so it is streamed. "
                "To keep a copy, set HF_HOME to a folder on a larger disk."
            )
    commit = snapshot_of(model, token).commit
    return [folder / x if (folder / x).is_file() else _hub_file(_repository(model), commit, x, token) for x in names]
