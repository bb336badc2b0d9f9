"""Tests the pauses between retries, and the download that uses them."""

from pathlib import Path
from types import SimpleNamespace

from maxdeck.engine.data.readers import spool
from maxdeck.engine.storage.backoff import Backoff


def test_pauses_double_up_to_a_limit_and_start_again():
    backoff = Backoff(5, 30)
    assert [backoff.next_pause() for _ in range(5)] == [5, 10, 20, 30, 30]
    backoff.reset()
    assert not backoff.has_failed and backoff.next_pause() == 5


def test_a_failing_download_is_retried_with_one_notice(monkeypatch):
    pauses = []
    notices = []

    def read_range(path, start, stop):
        if len(pauses) < 6:
            raise OSError("reset")
        return b"data"

    monkeypatch.setattr(spool, "read_range", read_range)
    monkeypatch.setattr(spool, "notice", notices.append)
    monkeypatch.setattr(spool, "time", SimpleNamespace(monotonic=lambda: 0, sleep=pauses.append))
    guard = SimpleNamespace(check=lambda at_once: None)
    assert spool._read_with_retries(Path("a.jsonl"), 0, 4, guard) == b"data"
    assert pauses == [1, 2, 4, 8, 15, 15]
    assert notices == ["a.jsonl is unreachable (reset). Retrying for 10 minutes."]
