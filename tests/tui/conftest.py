import pytest


@pytest.fixture(autouse=True)
def with_its_own_cache(tmp_path, monkeypatch):
    """The cache has the recent folders and the tasks, which the deck would list."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
