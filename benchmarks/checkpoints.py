"""Time and peak memory of `inspect` and `convert`, on made-up models of 4 and 8 GB, beside `cp` and `sync`.

    python benchmarks/checkpoints.py FOLDER [CASE ...]      # FOLDER needs 25 GB free; GNU time must be on PATH

The page cache is left as it is, so both the copy and the conversion read a source that was just written.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from maxdeck.engine.checkpoints.reader import TensorInfo
from maxdeck.engine.checkpoints.safetensors import header_bytes
from maxdeck.engine.formats.orbax import OrbaxItem

PROGRAM = [sys.executable, "-P", "-m", "maxdeck"]
WIDTH, VOCABULARY = 2048, 32000
CASES = {  # Layers, the MLP's width, experts.
    "dense": (30, 7168, 0),
    "dense-twice": (60, 7168, 0),
    "experts": (2, 1280, 128),
    "experts-twice": (4, 1280, 128),
}
# Saves the arrays again as MaxText does from one device: each one compressed chunk that spans all the layers.
_AS_ORBAX_SAVES = """
import jax, sys, orbax.checkpoint as ocp
tree = jax.device_put(ocp.PyTreeCheckpointer().restore(sys.argv[1] + "/0/items"))
ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True)).save(sys.argv[1] + "/0/items", tree, force=True)
"""


def shapes_of(layers, hidden, experts):
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    mlp = {"mlp.gate_proj": (hidden, WIDTH), "mlp.up_proj": (hidden, WIDTH), "mlp.down_proj": (WIDTH, hidden)}
    if experts:
        parts = dict(zip(("w1", "w3", "w2"), mlp.values(), strict=True))
        mlp = {f"block_sparse_moe.experts.{e}.{name}": shape for e in range(experts) for name, shape in parts.items()}
        mlp["block_sparse_moe.gate"] = (experts, WIDTH)
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"} | mlp
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": TensorInfo(shape, "bfloat16") for name, shape in shapes.items()}


def write_model(folder, layers, hidden, experts, files=1, is_sparse=False):
    """Returns its largest tensor's bytes."""
    folder.mkdir()
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": hidden, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 16}
    config |= {"num_local_experts": experts, "num_experts_per_tok": 2} if experts else {}
    (folder / "config.json").write_text(json.dumps(config))
    tensors, random = list(shapes_of(layers, hidden, experts).items()), np.random.default_rng(0)
    noise = None if is_sparse else (0.02 * random.standard_normal(2**26 + 2**20, np.float32)).astype(ml_dtypes.bfloat16)
    index = {}
    for n in range(files):
        name, shard = f"model-{n + 1:05d}-of-{files:05d}.safetensors", dict(tensors[n::files])
        index |= dict.fromkeys(shard, name)
        with (folder / name).open("wb") as file:
            end = file.write(header_bytes(shard)) + sum(info.bytes for info in shard.values())
            for info in () if is_sparse else shard.values():
                file.write(noise[random.integers(2**20) :][: math.prod(info.shape)].tobytes())
            file.truncate(end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return max(info.bytes for _, info in tensors)


def measured(*command):
    """Seconds, and the peak of resident memory in MB, mapped files included."""
    with tempfile.NamedTemporaryFile("r") as peak:  # By GNU time: a child of this process would inherit its peak.
        started = time.perf_counter()
        done = subprocess.run(["time", "-f%M", "-o", peak.name, *map(str, command)], capture_output=True, check=False)
        if done.returncode:
            sys.exit(done.stderr.decode())
        return time.perf_counter() - started, int(peak.read()) * 1024 / 1e6


def report_inspect(label, model):
    seconds, peaks = zip(*(measured(*PROGRAM, "inspect", model) for _ in range(5)), strict=True)
    print(f"  inspect {label:<28}{statistics.median(seconds):6.2f} s {max(peaks):6.0f} MB", flush=True)


def copy_seconds(source):
    os.sync()
    seconds, _ = measured("sh", "-c", 'cp -r --reflink=never "$0" "$0-copy" && sync', source)
    shutil.rmtree(f"{source}-copy")
    return seconds


def run_case(name, folder):
    largest = write_model(folder / "hf", *CASES[name], files=4)
    print(f"{name}: {sum(path.stat().st_size for path in (folder / 'hf').iterdir()) / 1e9:.2f} GB")

    def convert(source, to, label, largest, copy=None):
        os.sync()
        seconds, peak = measured(*PROGRAM, "convert", source, folder / "out", "--to", to)
        ratio = f", {seconds / copy:.1f}x a copy of {copy:.1f} s" if copy else ""
        print(
            f"  {label:<36}{seconds:6.1f} s {peak:6.0f} MB of {1000 + 2 * largest / 1e6:.0f} allowed{ratio}", flush=True
        )

    report_inspect("hf", folder / "hf")
    for to in ("hf", "maxdeck", "maxtext"):
        convert(folder / "hf", to, f"hf to {to}", largest, None if "twice" in name else copy_seconds(folder / "hf"))
        result = (folder / "out").rename(folder / "result")
        if to == "maxtext":
            shutil.rmtree(folder / "hf")
            measured("env", "JAX_PLATFORMS=cpu", sys.executable, "-P", "-c", _AS_ORBAX_SAVES, result.resolve())
            largest = max(TensorInfo(*leaf).bytes for leaf in OrbaxItem(result / "0/items").leaves.values())
        if to != "hf":
            report_inspect(to, result)
            convert(result, "hf", f"{to} to hf", largest)
            shutil.rmtree(folder / "out")
        shutil.rmtree(result)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=[*CASES, "huge"], help=f"of {', '.join(CASES)} and huge")
    args = parser.parse_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            if name != "huge":
                run_case(name, Path(folder))
                continue
            write_model(Path(folder, "hf"), 61, 7168, 256, files=163, is_sparse=True)
            print("huge: 1.4 TB of sparse files, 47,278 tensors in 163 shards")
            report_inspect("hf", Path(folder, "hf"))


if __name__ == "__main__":
    main()
