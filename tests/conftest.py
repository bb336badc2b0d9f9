import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.resolve()
# With the root on the path, our kernels/ would shadow the package of that name that transformers imports.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # No client asks for a cloud's metadata.
os.environ["HF_HUB_OFFLINE"] = "1"  # Tests of real weights lift this for their own processes.
for _name in ("MAXDECK_NOTIFY_URL", "MAXDECK_NOTIFY_COMMAND"):  # No test job may call the developer's own.
    os.environ.pop(_name, None)
# Eight devices share few cores, and tiny models spend their time compiling.
os.environ["XLA_FLAGS"] = "--xla_cpu_collective_call_terminate_timeout_seconds=600 --xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):  # Its older code generator compiles three times as fast.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
if platform.machine() == "x86_64":  # The default dtype would otherwise depend on the processor.
    os.environ["XLA_FLAGS"] += " --xla_cpu_max_isa=AVX2"
_compiled = tempfile.TemporaryDirectory(prefix="maxdeck-tests-")
os.environ["JAX_COMPILATION_CACHE_DIR"] = _compiled.name
os.environ["XDG_CACHE_HOME"] = _compiled.name
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_blocks(monkeypatch):
    """So that a tiny model's tensors are cut as a large one's are: unevenly, and across heads."""
    monkeypatch.setattr("maxdeck.engine.checkpoints.reader.BLOCK_ELEMENTS", 700)
