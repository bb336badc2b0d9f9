"""The decoding step on chips that are not there. Compiling for a GPU needs JAX's CUDA plugin, and no card."""

import json
import os
import subprocess
import sys

import decoding_step
import pytest

from maxdeck.engine.aot.compile import compiler_package
from maxdeck.engine.aot.targets import simulated_layout

PYTHON = os.environ.get("CUDA_JAX_PYTHON") or (sys.executable if compiler_package("gpu") else None)
SHARDED = {"ici_tensor_parallelism": 4, "ici_data_parallelism": 2, "ici_fsdp_parallelism": 1, "scan_layers": True}


@pytest.mark.parametrize(
    ("hardware", "keys"),
    [pytest.param("v6e-1", {}, marks=pytest.mark.slow), ("v5e-8", SHARDED | {"prompt_tokens": 100})],
)
def test_the_step_lowers_for_a_tpu_with_the_paged_kernel(hardware, keys):
    programs, _ = decoding_step.lowered_programs(simulated_layout, hardware, **keys)
    assert "ragged_paged_attention_kernel" in programs[-1].as_text()


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="needs JAX's CUDA plugin, here or in CUDA_JAX_PYTHON")
@pytest.mark.parametrize("scan_layers", [False, True])
@pytest.mark.parametrize("kernel", ["triton", "xla"])
def test_on_an_h100_the_temporaries_are_a_small_part_of_the_cache(kernel, scan_layers):
    keys = {"scan_layers": scan_layers, "paged_attention_kernel": kernel, "prompt_tokens": 100}
    command = [PYTHON, "-P", decoding_step.__file__, json.dumps(keys)]
    done = subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["has_kernel"] == (kernel == "triton")
    assert found["temporaries"] < 0.05 * found["cache"]
