"""Ways to run maxdeck, and tiny models and data to run it on."""

import contextlib
import io
import json
import math
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxdeck.cli.main import run
from maxdeck.engine.checkpoints.reader import bounded
from maxdeck.engine.config.axes import AXES, axis_key
from maxdeck.engine.config.schema import HardwareConfig, KernelConfig, ParallelConfig
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.layers.base import Build
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.plan.sharding import read_rules

HELPERS = Path(__file__).parent
TESTS = HELPERS.parent
ONLINE = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "XLA_FLAGS")}
PROGRAM = [sys.executable, "-P", "-m", "maxdeck"]
IDS = [(7 * n * n + 3) % 96 for n in range(24)]
ONE_PLAIN_STEP = ["steps=1", "opt_type=sgd", "gradient_clipping_threshold=0", "learning_rate=1", "eval_interval=-1"]
TINY = [
    *("base_emb_dim=32", "base_mlp_dim=48", "base_num_decoder_layers=2", "base_num_query_heads=4"),
    *("base_num_kv_heads=2", "head_dim=8", "vocab_size=264", "max_target_length=32", "global_batch_size=4"),
    *("tokenizer_path=bytes", "learning_rate=1e-2", "dtype=float32"),
]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def maxdeck(*arguments, code=0):
    """The command line, in this process. Checks the exit code."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        found = run([*map(str, arguments), *["--debug"] * (code == 0)])
    assert found == code, err.getvalue()
    return Result(found, out.getvalue(), err.getvalue())


def refused(*arguments):
    result = maxdeck(*arguments, code=2)
    assert "Traceback" not in result.err and not result.out
    return result.err


def in_a_process(*arguments, code=0, **options):
    done = subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert done.returncode == code, done.stderr
    return Result(done.returncode, done.stdout, done.stderr)


def wait_until(condition, process, pause=0.05):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, [pipe.read() for pipe in (process.stderr, process.stdout) if pipe]
        assert time.monotonic() < deadline
        time.sleep(pause)


def metrics(run_name, field="loss"):
    return [row[field] for row in maxdeck("runs", "metrics", run_name, "--json").rows()]


def forget_the_end(run):
    """Leaves the log of a run that has finished as a kill would have."""
    for path in Path(run).glob("events/host0/*"):
        path.write_text(path.read_text().replace('"state":"done"', '"state":"training"'))
    Path(run, "summary.json").unlink()


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sentences(count, seed=0):
    random, words = np.random.default_rng(seed), ["the", "cat", "sat", "on", "a", "warm", "mat", "today"]
    return [f"{index} " + " ".join(random.choice(words, random.integers(1, 14))) for index in range(count)]


def write_sentences(path="data.jsonl", count=60):
    return write_jsonl(path, ({"text": text} for text in sentences(count)))


def build(**options):
    """Mesh axes go by their names, and the keys of the parallel and kernels sections by theirs."""
    sizes = {axis: options.pop(axis, 1) for axis in AXES}
    parallel = ParallelConfig(**{key: options.pop(key) for key in ParallelConfig.model_fields if key in options})
    axes = HardwareConfig(**{axis_key(axis): size for axis, size in sizes.items()})
    mesh = make_mesh(axes, jax.devices()[: math.prod(sizes.values())])
    kernels = KernelConfig(**{key: options.pop(key) for key in KernelConfig.model_fields if key in options})
    return Build(Layout(mesh, read_rules(parallel)), parallel=parallel, kernels=kernels, **options)


def packed(rows, length):
    """A batch from rows of documents of token ids."""
    batch = np.zeros((4, len(rows), length), np.int32)
    for index, documents in enumerate(rows):
        columns = [(a, b, n, s) for s, ids in enumerate(documents, 1) for n, (a, b) in enumerate(pairwise(ids))]
        batch[:, index, : len(columns)] = np.reshape(columns, (-1, 4)).T
    return Batch(*batch, (batch[3] > 0).astype(np.float32))


def exported(table, tensors):
    links = table.links({name: tensor.shape for name, tensor in tensors.items()})
    return {
        link.theirs: link.to_theirs(bounded((), link.their_shape), lambda n, box: tensors[n][box]) for link in links
    }


def logprobs(model, *keys, ids=IDS):
    rows = write_jsonl("scored.jsonl", [{"input_ids": ids}])
    return maxdeck("score", model, "--json", "--input", rows, *keys).rows()[0]["token_logprobs"]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_close(ours, theirs, tolerance, name=""):
    """Relative to the expected tensor's norm, which must not be zero."""
    ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    assert ours.shape == theirs.shape, name
    assert np.linalg.norm(theirs) > 0, name
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs), name


def normal(seed, *shapes, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    return [jnp.asarray(random.normal(size=shape), dtype) for shape in shapes]


def assert_agree(fast, reference, inputs, tolerance=1e-5):
    def outputs(function):
        value, pull_back = jax.vjp(jax.jit(function), *inputs)
        return value, *pull_back(*normal(9, value.shape, dtype=value.dtype))

    for ours, theirs in zip(outputs(fast), outputs(reference), strict=True):
        assert_close(ours, theirs, tolerance)
