"""The index of runs, tags and notes, deletion, and the settings of a clone."""

import os
import shutil
from pathlib import Path

import pytest
from logged_runs import write_run

from gcs_server import gcs_server
from maxdeck.engine.jobs.requested import settings_to_clone
from maxdeck.engine.runs import index as run_index
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.index import RunIndex
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.recent import full_name, recent_folders
from maxdeck.engine.runs.scores import write_scores
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.lock import exclusive
from support import TESTS, TINY, maxdeck, metrics, refused, write_sentences


@pytest.fixture(autouse=True)
def with_its_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def refreshed(index=None):
    index = index or RunIndex(full_name("runs"))
    list(index.refresh())
    return index


def resume_here(run):
    log = EventLog(run)
    log.emit("start", format=1, step=30, steps=60, process=this_process())
    log.emit("state", state="training")
    return log


def test_the_index_follows_every_kind_of_change():
    first, second = write_run("first", steps=30), write_run("second", "rl", steps=30, learning_rate=1e-3, extra=1)
    Path("runs/not-a-run").mkdir()
    index = refreshed()
    assert {name: entry.kind for name, entry in index.entries.items()} == {"first": "sft", "second": "rl"}
    settings = {
        name: [index.setting(x, key) for key in ("learning_rate", "extra")] for name, x in index.entries.items()
    }
    assert settings == {"first": ["0.0003", None], "second": ["0.001", "1"]}
    assert [each["step"] for each in index.entries["first"].checkpoints] == [29, 19, 9]

    maxdeck("runs", "annotate", "first", "--tags", "best")
    shutil.rmtree(first.checkpoints / "9")
    write_scores(second, 19, {}, {"arc": 0.5})
    write_run("not-a-run", steps=30)
    entries = refreshed(index).entries
    assert entries["first"].tags == ["best"] and len(entries["first"].checkpoints) == 2 and "not-a-run" in entries
    assert [each["metrics"].get("score/arc") for each in entries["second"].checkpoints] == [None, 0.5, None]

    log = resume_here(first)
    shutil.rmtree(second.path)
    log.close()
    assert refreshed(index).entries["first"].is_live and "second" not in index.entries


def test_a_later_index_reads_only_the_runs_that_have_changed(monkeypatch):
    runs = [write_run(name, steps=30) for name in "abc"]
    before = refreshed().entries
    maxdeck("runs", "annotate", "b", "--note", "changed")
    read, fetch = [], Watch.fetch
    monkeypatch.setattr(Watch, "fetch", lambda watch: read.append(watch.run.path.name) or fetch(watch))
    index = RunIndex(full_name("runs"))
    index.load()
    assert index.entries == before and len(before) == len(runs)
    assert refreshed(index).entries["b"].note == "changed" and read == ["b"]


def test_ended_runs_are_checked_in_turn(monkeypatch):
    monkeypatch.setattr(run_index, "CHECKS_ON_DISK", 2)
    names = [write_run(name, steps=3).path.name for name in "abcde"]
    index = refreshed()
    for name in names:
        maxdeck("runs", "annotate", name, "--tags", "seen")
    assert [sum(bool(x.tags) for x in refreshed(index).entries.values()) for _ in range(3)] == [2, 4, 5]


def test_damage_hides_no_other_run():
    runs = [write_run(name, steps=30) for name in ("notes", "newer", "good")]
    runs[0].annotations.write_text("[1")
    log = next((runs[1].events / "host0").iterdir())
    log.write_text(log.read_text().replace('"type":"start"', '"type":"start","format":99'))
    entries = refreshed().entries
    assert entries["notes"].state == entries["good"].state == "done" and "damaged" in entries["notes"].alerts[-1]
    assert "newer maxdeck" in entries["newer"].reason
    for file in Path("cache/maxdeck/run-index").iterdir():
        file.write_text('{"format": 1, "entries": [{"unknown": 1}]}')
    index = RunIndex(full_name("runs"))
    index.load()
    assert refreshed(index).entries.keys() == entries.keys()


def test_tags_and_notes_are_kept_apart_and_checked():
    write_run("mine", steps=3)
    maxdeck("runs", "annotate", "mine", "--tags", "a, b a", "--note", "Two\nlines \x1b[2J")
    assert maxdeck("runs", "annotate", "mine", "--tags", "").out == "tags: -\nnote: Two lines \\x1b[2J\n"
    assert "access token" in refused("runs", "annotate", "mine", "--note", "hf_" + "a" * 34)
    assert "at most 40" in refused("runs", "annotate", "mine", "--tags", "x" * 41)
    assert "Two lines" in maxdeck("runs", "annotate", "mine").out


def test_deletion_refuses_whatever_would_lose_more_than_the_run(monkeypatch):
    base, live, outer = (write_run(name, steps=30) for name in ("base", "live", "outer"))
    write_run("adapter", steps=3, load_parameters_path="runs/base/checkpoints/29")
    write_run("other", steps=3, load_parameters_path="runs/base-2")
    write_run("outer/runs/inner", steps=3)
    Path("project/events").mkdir(parents=True)
    Path("runs/link").symlink_to("other")
    resume_here(live).close()
    causes = {"base": "may need runs/base: adapter.", "live": "is running", "outer": "holds another run"}
    for name, cause in (causes | {"project": "may not be a run", "link": "is a link"}).items():
        assert cause in refused("runs", "delete", "other", name, "--yes")
    assert "Add --yes" in refused("runs", "delete", "other")
    with exclusive(base.path):
        assert "is in use" in refused("runs", "delete", "base", "--yes", "--force")
    with monkeypatch.context() as inside:
        inside.chdir(base.checkpoints)
        assert "working directory" in refused("runs", "delete", "..", "--yes", "--force")
    assert Path("runs/other/config.yml").exists() and base.config.exists() and outer.config.exists()
    maxdeck("runs", "delete", "base", "adapter", "--yes")
    assert sorted(os.listdir("runs")) == ["link", "live", "other", "outer"]  # noqa: PTH208


@pytest.mark.slow
def test_runs_in_a_bucket_are_indexed_annotated_cloned_and_deleted():
    job = ["train", *TINY, f"dataset_path={write_sentences()}", "steps=2", "base_output_directory=gs://bucket/runs"]
    with gcs_server() as files:
        for name in ("one", "one-2"):
            maxdeck(*job, f"run_name={name}")
        index = refreshed(RunIndex(recent_folders()[0]))
        maxdeck("runs", "annotate", "gs://bucket/runs/one", "--tags", "best")
        assert refreshed(index).entries["one"].tags == ["best"] and len(index.entries["one"].checkpoints) == 1
        assert "attention" not in (settings := settings_to_clone(index.run("one"))) and settings["steps"] == 2
        maxdeck("runs", "delete", "gs://bucket/runs/one", "--yes")
        assert [*refreshed(index).entries] == ["one-2"] and not files.find("bucket/runs/one/")


def test_a_clone_has_the_given_keys_and_the_later_changes_and_repeats_the_run(monkeypatch):
    job = [key for key in TINY if "batch" not in key] + ["per_device_batch_size=2", "eval_interval=-1"]
    maxdeck("train", *job, f"dataset_path={write_sentences()}", "num_epoch=1", "steps=3", "run_name=first")
    assert recent_folders() == [str(Path("runs").resolve())]
    settings = settings_to_clone(RunFolder(Path("runs/first")))
    assert settings["per_device_batch_size"] == 2
    assert not settings.keys() & {"global_batch_size", "attention", "remat_policy", "run_name", "data_streams"}

    from maxdeck.engine.jobs.questions import config_text, setting_text

    Path("elsewhere").mkdir()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("elsewhere")
        moved = settings_to_clone(RunFolder(Path("../runs/first")))
        Path("clone.yml").write_text(config_text({key: setting_text(value) for key, value in moved.items()}))
        maxdeck("train", "clone.yml", "run_name=clone")
    assert metrics("elsewhere/runs/clone") == metrics("first")

    maxdeck("train", "runs/first", "steps=4")
    assert settings_to_clone(RunFolder(Path("runs/first"))) == settings | {"steps": 4}


def test_a_run_of_the_first_release_is_listed_and_cloned():
    shutil.copytree(TESTS / "stored_runs/format-1", ".", dirs_exist_ok=True)
    entry = refreshed().entries["stored"]
    assert (entry.state, entry.steps_done, entry.checkpoints[0]["step"]) == ("done", 4, 3)
    settings = settings_to_clone(RunFolder(Path("runs/stored")))
    assert (settings["learning_rate"], settings["global_batch_size"], settings["steps"]) == (0.01, 4, 4)
