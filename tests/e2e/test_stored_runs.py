"""Runs that earlier versions wrote must always open. Never edit or rewrite one: add a folder for each new format.

Each has its job and data, a run of the first four steps, and the losses of all eight.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import TESTS, logprobs, maxdeck, metrics

pytestmark = pytest.mark.short


@pytest.mark.parametrize("stored", sorted((TESTS / "stored_runs").iterdir()), ids=lambda path: path.name)
def test_it_displays_converts_and_resumes(stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    losses = json.loads(Path("losses.json").read_text())
    frame = maxdeck("monitor", "stored", "--once").out
    assert "done" in frame and "4/4" in frame and metrics("stored") == losses[:4]
    assert maxdeck("inspect", "stored", "--json").rows()[0]["total_parameters"] == 3256
    maxdeck("convert", "stored", "out", "--to", "hf")
    np.testing.assert_allclose(logprobs("out"), logprobs("stored"), atol=1e-5)
    err = maxdeck("train", "job.yml", "steps=8").err
    assert "Resuming at step 4" in err and "Changed since the checkpoint: steps: 4 -> 8." in err
    np.testing.assert_allclose(metrics("stored"), losses, atol=1e-4)
    assert "already finished" in maxdeck("train", "runs/stored/config.yml").err
    assert maxdeck("config", "show", stored / "runs/stored", "--json").rows()[0]["steps"] == 4
