"""`launch sky` against SkyPilot's own parsers. No API server starts, and no cloud is asked."""

import json
import os
from pathlib import Path

import pytest
from launching import LONG_JOB, TOKEN, listed, use_own_records

from support import HELPERS, maxdeck

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def sky(tmp_path, monkeypatch):
    if not (python := os.environ.get("SKYPILOT_PYTHON")):
        pytest.skip("SKYPILOT_PYTHON does not name the Python of an environment that has SkyPilot.")
    use_own_records(monkeypatch, tmp_path)
    Path("bin").mkdir()
    Path("bin/sky").write_text(f'#!/bin/sh\nexec {python} -P {HELPERS}/skypilot_side.py "$@"\n')
    Path("bin/sky").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SKYPILOT_DISABLE_USAGE_COLLECTION", "1")
    monkeypatch.setattr("maxdeck.engine.launch.remote.workload.BUCKETS", ("/",))  # So that no bucket is opened.


def launch(*options):
    result = maxdeck("launch", "sky", *LONG_JOB, f"base_output_directory={Path.cwd()}/runs", *options, "--yes")
    return result, json.loads(Path("submitted.json").read_text())


def test_a_spot_tpu_is_launched_listed_read_and_released():
    result, task = launch("--hardware=v5e-16", "--spot", f"hf_access_token={TOKEN}", "--option=--disk-size=300")
    assert (task["accelerators"], task["nodes"], task["cloud"]) == ({"tpu-v5litepod-16": 1}, 1, "GCP")
    assert task["spot"] and task["arguments"]["runtime_version"] == "v2-alpha-tpuv5-lite"
    assert task["recovery"]["recover_on_exit_codes"] == [143] and task["files"] == ["bundle.tar.gz"]
    assert task["secrets"] == {"HF_TOKEN": TOKEN} and TOKEN not in result.out + result.err
    assert listed()["mine"]["state"] == "running"
    assert maxdeck("launch", "logs", "mine").out == "== rank 0\nstep 0  loss 5.6\n"
    maxdeck("launch", "stop", "mine")
    assert json.loads(Path("submitted.json").read_text())["status"] == "CANCELLED"


def test_gpus_are_asked_for_by_node():
    _, task = launch("--hardware=a100-16", "--infra=aws", "--restarts=1", "--no-wait")
    assert (task["accelerators"], task["nodes"], task["cloud"]) == ({"A100-80GB": 8}, 2, "AWS")
    assert not task["spot"] and task["recovery"]["max_restarts_on_errors"] == 1
