"""The default XLA flags: who sets them, whose values win, and whether the compilers know them."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from maxdeck.engine import notices
from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.parallel import devices
from maxdeck.engine.parallel.xla_flags import flag_variables
from maxdeck.engine.plan import hardware
from maxdeck.engine.runs.event_text import describe_event
from support import TINY, maxdeck

TPUS = [chip.name for chip in hardware.chips() if chip.platform == "tpu"]
VMEM = "--xla_tpu_scoped_vmem_limit_kib"


def flags_for(chip, count=8, **keys):
    variables = flag_variables(HardwareConfig(**keys), "tpu" if chip in TPUS else "gpu", chip, count)
    return variables.get("LIBTPU_INIT_ARGS" if chip in TPUS else "XLA_FLAGS", "").split()


@pytest.fixture
def no_own_flags(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.delenv("LIBTPU_INIT_ARGS", raising=False)


@pytest.mark.parametrize("chip", [*TPUS, "h100"])
def test_each_chip_has_flags_and_none_is_set_twice(chip, no_own_flags, monkeypatch):
    flags = flags_for(chip)
    assert flags and len({flag.partition("=")[0] for flag in flags}) == len(flags)
    assert set(flags_for(chip, count=1)) < set(flags)
    for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"):  # As a child process finds them.
        monkeypatch.setenv(name, " ".join(flags))
    assert flags_for(chip) == flags


def test_the_user_s_flags_win(no_own_flags, monkeypatch):
    own = [f"{VMEM}=1", "--noxla_enable_async_all_gather", "--mine"]
    defaults = flags_for("v6e")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", " " + " ".join(own))
    replaced = (f"{VMEM}=98304", "--xla_enable_async_all_gather=true")
    assert flags_for("v6e") == [flag for flag in defaults if flag not in replaced] + own
    assert flags_for("v6e", default_xla_flags=False) == own
    monkeypatch.setenv("XLA_FLAGS", "flags.txt")
    assert flags_for("h100") == ["flags.txt"]


# It pretends to have a v6e, and prints the flags that the backend would find as it starts.
OPENING = """
import os, sys, jax
from maxdeck.cli.main import run
from maxdeck.engine.parallel import devices
from maxdeck.engine.plan import hardware

def start(platform):
    print(os.environ.get("LIBTPU_INIT_ARGS"), flush=True)
    os._exit(0)

hardware.host_accelerators = lambda: hardware.Accelerators("tpu", "TPU v6e", 4)
devices.choose_platform = lambda config, quiet=False: "tpu"
devices.keep_to_this_worker = lambda: None
devices._BACKENDS["tpu"] = "cpu"
jax.devices = start
run(sys.argv[1:])
"""


@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_command_sets_the_flags_before_the_backend_starts(command, no_own_flags):
    job = [*TINY, "dataset_type=synthetic", "skip_jax_distributed_system=true"]
    done = subprocess.run([sys.executable, "-P", "-c", OPENING, command, *job], capture_output=True, text=True)
    assert done.stdout.split() == flags_for("v6e"), done.stderr


def test_flags_that_would_come_too_late_are_not_set(monkeypatch):
    jax.devices()
    monkeypatch.setattr(hardware, "host_accelerators", lambda: hardware.Accelerators("gpu", "NVIDIA GPU", 8))
    before = os.environ["XLA_FLAGS"]
    monkeypatch.setenv("XLA_FLAGS", before)
    told = []
    with notices.listening(told.append):
        devices._set_xla_flags(HardwareConfig(), "gpu", 1)
    assert os.environ["XLA_FLAGS"] == before and "JAX has already started" in told[0]


def test_the_log_names_the_flags_in_effect():
    maxdeck("train", *TINY, "dataset_type=synthetic", "steps=1", "run_name=r", "enable_checkpointing=false")
    start = json.loads(Path("runs/r/events/host0/0000-0000.jsonl").read_text().splitlines()[0])
    assert start["xla_flags"] == os.environ["XLA_FLAGS"].split()
    assert f"XLA flags: {os.environ['XLA_FLAGS']}" in describe_event(start | {"device_kind": "TPU v6 lite"})[1]


@pytest.mark.short
def test_xla_takes_the_flags_for_gpus(no_own_flags):
    program = [sys.executable, "-P", "-c", "import jax; jax.numpy.ones(2) + 1"]
    for flags, is_refused in ((flags_for("h100"), False), (["--xla_gpu_no_such_flag=true"], True)):
        done = subprocess.run(program, env=os.environ | {"XLA_FLAGS": " ".join(flags)}, capture_output=True, text=True)
        assert bool(done.returncode) == is_refused, done.stderr


COMPILE = """
import sys, jax, numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(topologies.get_topology_desc(sys.argv[1], "tpu").devices), "x")
x = jax.ShapeDtypeStruct((1024, 1024), "bfloat16", sharding=NamedSharding(mesh, P("x")))
jax.jit(jax.grad(lambda w, x: ((x @ w @ w) ** 2).sum()), out_shardings=x.sharding).lower(x, x).compile()
"""


@pytest.mark.slow
@pytest.mark.skipif(not (importlib.util.find_spec("libtpu") and shutil.which("unshare")), reason="needs libtpu")
@pytest.mark.parametrize("topology", ["v4:2x2x1", "v5e:2x2", "v5p:2x2x1", "v6e:2x2", "tpu7x:2x2x1"])
def test_libtpu_takes_the_flags_of_each_chip(topology):
    def compiles(flags):
        variables = {"LIBTPU_INIT_ARGS": flags, "ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TPU_LOG_DIR": "disabled"}
        variables |= {"TPU_ACCELERATOR_TYPE": "v6e-8", "TPU_WORKER_HOSTNAMES": "localhost"}
        program = ["unshare", "-rn", sys.executable, "-P", "-c", COMPILE, topology]
        return subprocess.run(program, env=os.environ | variables, check=False).returncode == 0

    assert compiles(" ".join(flags_for(topology.partition(":")[0].removeprefix("tpu"))))
    assert not compiles("--xla_tpu_no_such_flag=true")
