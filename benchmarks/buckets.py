"""Times a job's save to a bucket and its restore, with a delay added to every request, beside bare TensorStore.

    python benchmarks/buckets.py s3|gs large          # A 2 GB state, beside TensorStore on the same bytes.
    python benchmarks/buckets.py s3|gs deep [SRC]     # 80 tiny layers; SRC is another checkout's src folder to compare.

The store is a server on loopback: SeaweedFS, whose `weed` must be on PATH, or the emulator of Cloud Storage. A save's
time is the one in the job's log. A restore's runs from the job's note "Restoring" to its line "Resuming".
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import tensorstore

from maxdeck.engine.storage.buckets import any_path, read_whole, remove
from maxdeck.engine.storage.tensorstores import folder_spec

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
from delay_proxy import delay_proxy
from gcs_server import gcs_server
from s3_server import s3_server

JOB = ["model_name=llama3.2-1b", "vocab_size=512", "scan_layers=true", "dataset_type=synthetic", "max_target_length=8"]
JOB += ["global_batch_size=8", "dtype=float32", "learning_rate_schedule_steps=99", "max_num_checkpoints_to_keep=1"]
SHAPES = {  # Width, the MLP's width, heads, layers, devices.
    "large": (1024, 3072, 16, 13, 4),
    "deep": (128, 256, 2, 80, 8),
}
ENDPOINTS = {"s3": ["AWS_ENDPOINT_URL"], "gs": ["STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"]}


def train(case, directory, steps, traffic, source=None):
    """Runs a job up to `steps`. Returns the seconds and requests of its restore, and the seconds of its save."""
    width, mlp, heads, layers, devices = SHAPES[case]
    keys = [f"base_emb_dim={width}", f"base_mlp_dim={mlp}", f"base_num_query_heads={heads}", "head_dim=64"]
    keys += [f"base_num_kv_heads={heads}", f"base_num_decoder_layers={layers}", f"simulate_devices={devices}"]
    keys += [f"base_output_directory={directory}", "run_name=r", f"steps={steps}"]
    environment = os.environ | ({"PYTHONPATH": source} if source else {})
    command = [sys.executable, "-P", "-m", "maxdeck", "train", *JOB, *keys]
    result, lines = {}, []
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=-1, text=True) as job:
        for line in job.stderr:
            lines.append(line)
            if "Restoring" in line:
                started = time.perf_counter()
                traffic.take()
            elif "Resuming at" in line:
                result = {"restore": time.perf_counter() - started, "requests": traffic.take()["requests"]}
    if job.returncode:
        sys.exit("".join(lines))
    log = read_whole(any_path(f"{directory}/r/events/host0/{steps - 1:04d}-0000.jsonl"))
    return result | {"save": next(x["seconds"] for x in map(json.loads, log.splitlines()) if x["type"] == "checkpoint")}


def bare_tensorstore(checkpoint, scratch):
    """Reads all of a checkpoint's arrays at once, and writes them again in one transaction. Returns the seconds."""
    record = json.loads(read_whole(checkpoint / "maxdeck.json"))
    keys = [f"{group}.{name}" for group, arrays in record["arrays"].items() for name in arrays]
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 10**8}})

    def spec(folder, key, **options):
        database = {"driver": "ocdbt", "base": folder_spec(folder), "cache_pool": "cache_pool#index", **options}
        caching = {"recheck_cached_data": False, "recheck_cached_metadata": False}
        return {"driver": "zarr3", "kvstore": database | {"path": f"{key}/"}, **caching}

    started = time.perf_counter()
    stores = [x.result() for x in [tensorstore.open(spec(checkpoint / "items", key), context=context) for key in keys]]
    values = [read.result() for read in [store.read() for store in stores]]
    read_seconds = time.perf_counter() - started

    started = time.perf_counter()
    transaction = tensorstore.Transaction(atomic=True)
    options = {"target_data_file_size": 2**26, "manifest": {"driver": "memory"}}
    writes = []
    for key, store, array in zip(keys, stores, values, strict=True):
        target = spec(scratch, key, **options) | {"metadata": store.spec().to_json()["metadata"]}
        opened = tensorstore.open(target, open=True, assume_metadata=True, context=context, transaction=transaction)
        writes.append(opened.result().write(array, can_reference_source_data_indefinitely=True))
    for write in writes:
        write.result()
    transaction.commit_sync()
    write_seconds = time.perf_counter() - started
    remove(scratch)
    return {"restore": read_seconds, "save": write_seconds}


def measure(args, traffic):
    """Returns each side's results, over rounds in which the sides take turns."""
    root = f"{args.store}://bucket"
    sides = {"maxdeck": None} | ({"other": args.source} if args.source else {})
    results = defaultdict(lambda: defaultdict(list))
    for side, source in sides.items():
        train(args.case, f"{root}/{side}", 1, traffic, source)
    for steps in range(2, 2 + args.rounds):
        found = {side: train(args.case, f"{root}/{side}", steps, traffic, source) for side, source in sides.items()}
        if args.case == "large":
            checkpoint = any_path(f"{root}/maxdeck/r/checkpoints/{steps - 1}")
            found["TensorStore"] = bare_tensorstore(checkpoint, any_path(f"{root}/bare"))
        for side, figures in found.items():
            for name, value in figures.items():
                results[name][side].append(value)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", choices=ENDPOINTS)
    parser.add_argument("case", choices=SHAPES)
    parser.add_argument("source", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay", type=float, default=0.04, help="seconds")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(s3_server(folder) if args.store == "s3" else gcs_server())
        variables = ENDPOINTS[args.store]
        address, traffic = stack.enter_context(delay_proxy(os.environ[variables[0]], args.delay))
        stack.enter_context(mock.patch.dict(os.environ, dict.fromkeys(variables, address)))
        any_path(f"{args.store}://bucket").fs.clear_instance_cache()
        results = measure(args, traffic)
    for name, sides in results.items():
        ours = statistics.median(sides["maxdeck"])
        for side, values in sides.items():
            each = " ".join(f"{value:8.2f}" for value in values)
            print(f"{name:<9}{side:<12}{each}   {statistics.median(values) / ours:6.2f} of maxdeck's median")


if __name__ == "__main__":
    main()
