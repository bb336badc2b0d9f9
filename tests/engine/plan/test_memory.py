"""The planner's memory stays close to the GPU compiler's answers that benchmarks/planning.py stored."""

import json
import runpy

import pytest

from support import TESTS

BENCHMARK = runpy.run_path(str(TESTS.parent / "benchmarks" / "planning.py"))


@pytest.mark.parametrize("case", BENCHMARK["GPU_FITTED"] + BENCHMARK["GPU_HELD_OUT"])
def test_an_h100_job_is_estimated_within_a_tenth(case):
    compiled = json.loads(BENCHMARK["ANSWERS"].read_text())[case]["bytes_per_device"]
    candidate, _ = BENCHMARK["planned"](case)
    assert candidate.memory.total == pytest.approx(compiled, rel=0.1)
