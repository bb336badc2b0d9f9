"""Where compiled programs are kept, with JAX's real cache on mock buckets."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from gcs_server import gcs_server
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel import compilation_cache
from maxdeck.engine.parallel.compilation_cache import choose_cache_folder
from maxdeck.engine.runs.folder import list_runs
from maxdeck.engine.storage.buckets import any_path
from s3_server import s3_server
from support import TINY, in_a_process


@pytest.fixture(autouse=True)
def no_folder_in_the_environment(monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")


def folder_for(platform, host_count, run, **keys):
    folder = choose_cache_folder(HardwareConfig(**keys), platform, host_count, any_path(run) if run else None)
    return folder and folder.removesuffix("/zstd")


def test_several_accelerator_hosts_share_a_cache_beside_the_run():
    assert folder_for("gpu", 2, "runs/r") == str(Path("runs/.jax_cache").absolute())
    assert folder_for("tpu", 1, "runs/r") == f"{os.environ['XDG_CACHE_HOME']}/maxdeck/jax"
    assert folder_for("tpu", 2, "runs/r", jax_cache_dir="/shared") == "/shared"
    assert folder_for("cpu", 2, "runs/r") is None and folder_for("tpu", 2, None) is None
    with gcs_server():
        assert folder_for("tpu", 2, "gs://bucket/x/r") == "gs://bucket/x/.jax_cache"
        assert folder_for("tpu", 2, "gs://bucket/r") == "gs://bucket/.jax_cache"
        with pytest.raises(InputError, match="does not exist"):
            folder_for("tpu", 2, "runs/r", jax_cache_dir="gs://missing/cache")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_host_with_an_empty_disk_takes_its_step_from_a_bucket(scheme, tmp_path_factory):
    if scheme == "s3" and not shutil.which("weed"):
        pytest.skip("needs SeaweedFS")
    with s3_server(tmp_path_factory.mktemp("s3")) if scheme == "s3" else gcs_server() as files:
        job = [*TINY, "dataset_type=synthetic", "learning_rate_schedule_steps=9", "run_name=r"]
        job += [f"base_output_directory={scheme}://bucket/x", f"jax_cache_dir={scheme}://bucket/x/.jax_cache"]
        logs = []
        for steps in (2, 4):
            variables = {"JAX_LOG_COMPILES": "1", "XDG_CACHE_HOME": str(Path(f"disk{steps}").absolute())}
            logs.append(in_a_process("train", *job, f"steps={steps}", env=os.environ | variables).err)
        assert ["cache hit for 'jit_train_step'" in log for log in logs] == [False, True]
        assert not any("Error" in log for log in logs) and not Path(f"{scheme}:").exists()
        assert any("jit_train_step" in name for name in files.find("bucket/x/.jax_cache"))
        assert [run.path.name for run in list_runs(any_path(f"{scheme}://bucket/x"))] == ["r"]


def test_environments_that_compress_differently_keep_their_programs_apart(monkeypatch):
    monkeypatch.setattr(compilation_cache, "find_spec", lambda _: None)
    found = set()
    for version in ((3, 13), (3, 14)):
        monkeypatch.setattr(compilation_cache, "sys", SimpleNamespace(version_info=version))
        found.add(compilation_cache.choose_cache_folder(HardwareConfig(), "cpu", 1, None))
    assert len(found) == 2
