"""The data loader alone, on one core: tokens a second into packed batches, memory, and the time to resume.

    python benchmarks/data.py FOLDER [--tokenizer openai-community/gpt2]

The text is the Python standard library's, in documents of 20 to 400 lines. Each measure has a process of its own.
"""

import argparse
import itertools
import json
import os
import random
import resource
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
from throughput import PROGRAM

JOB = "model_name=llama3.1-8b max_target_length=2048 global_batch_size=64 steps=2000000 hardware=cpu"


def write_texts(path, megabytes):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    lines, draw = [line for source in sources for line in source.read_text().splitlines(True)], random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            start = draw.randrange(len(lines))
            file.write(json.dumps({"text": "".join(lines[start : start + int(20 ** draw.uniform(1, 2))])}) + "\n")


def opened(*keys):
    from maxdeck.engine.data.dataset import open_dataset
    from maxdeck.engine.jobs.preflight import load_training_config
    from maxdeck.engine.jobs.preview import resolve_for_data

    config, tokenizer = resolve_for_data(load_training_config([*JOB.split(), *keys], needs_devices=False))
    return open_dataset(config, tokenizer), tokenizer


def feeding(steps, *keys):
    batches = iter(opened(*keys)[0].batches())
    started = time.perf_counter()
    tokens = [np.count_nonzero(batch.segments) for batch in itertools.islice(batches, int(steps))]
    return {"rate": sum(tokens) / (time.perf_counter() - started), "padding": 1 - np.mean(tokens) / 64 / 2048}


def beside_the_tokenizer(path, *keys):
    """An epoch of batches, against the library's quickest call on texts in memory.

    They take turns of about a second, since a shared machine's speed drifts. Each has its own tokenizer and cache.
    """
    keys = (f"dataset_path={path}", "num_epoch=1", *keys)
    own, batches = opened(*keys)[1].inner.backend_tokenizer, iter(opened(*keys)[0].batches())
    texts = [json.loads(line)["text"] for line in Path(path).read_text().splitlines()]
    tokens, seconds = np.zeros(2), np.zeros(2)
    for start in itertools.count(0, 512):
        chunks = (texts[n : n + 64] for n in range(start, start + 512, 64))
        theirs = (len(x.ids) for chunk in chunks for x in own.encode_batch_fast(chunk, add_special_tokens=False))
        ours, before = (np.count_nonzero(batch.segments) for batch in itertools.islice(batches, 8)), tokens.sum()
        for side, counts in enumerate((theirs, ours)):
            started = time.perf_counter()
            tokens[side] += sum(counts)
            seconds[side] += time.perf_counter() - started
        if tokens.sum() == before:
            break
    return {"rates": (tokens / seconds).tolist()}


def resuming(step, *keys):
    """From a position that is as far on as that step's would be."""
    batches = (dataset := opened(*keys)[0]).batches()
    each = len(dataset.train) // dataset.config.data.data_streams
    epoch, document = divmod(int(step) // 16 * 16, each)
    cursors = [[epoch, document, 0, 10, 10]] * dataset.config.data.data_streams
    started = time.perf_counter()
    batches.restore(batches.position() | {"batches": int(step), "streams": cursors})
    next(iter(batches))
    return {"seconds": time.perf_counter() - started}


def alone(measure, *arguments):
    command = [sys.executable, "-P", __file__, "--measure", measure.__name__, *map(str, arguments)]
    variables = {"JAX_PLATFORMS": "cpu", "TOKENIZERS_PARALLELISM": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout)


def report(folder, tokenizer):
    keys = [f"tokenizer_path={tokenizer}"]
    for megabytes in (20, 200):
        write_texts(texts := folder / f"{megabytes}.jsonl", megabytes)
        prepare = ["data", "prepare", *JOB.split(), *keys, f"dataset_path={texts}", "-o", texts.with_suffix("")]
        started = time.perf_counter()
        subprocess.run([*PROGRAM, *prepare], check=True)
        print(f"Prepared {megabytes} MB in {time.perf_counter() - started:.1f} s, on all cores")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in range(3):
        own, raw = alone(beside_the_tokenizer, folder / "20.jsonl", *keys)["rates"]
        print(f"Raw text, one epoch: {raw:,.0f} tokens/s, {raw / own:.0%} of the tokenizer's {own:,.0f}")
    for packing in ("first_fit", "best_fit", "concat_then_split"):
        found = alone(feeding, 640, f"dataset_path={folder}/200", *keys, f"grain_packing_type={packing}")
        print(f"Prepared, {packing}: {found['rate']:,.0f} tokens/s, {found['padding']:.1%} padding")
    for suffix, steps in (("", 640), (".jsonl", 64)):
        peaks = (
            alone(feeding, steps, f"dataset_path={folder}/{n}{suffix}", *keys, "data_streams=16") for n in (20, 200)
        )
        print(f"Peak memory, {suffix or 'prepared'}, 20 and 200 MB:", *(f"{x['peak']:.0f} MB" for x in peaks))
    for step in (10, 1_000_000):
        seconds = min(alone(resuming, step, f"dataset_path={folder}/200", *keys)["seconds"] for _ in range(3))
        print(f"From restoring step {step:,} to its batch: {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measured = globals()[sys.argv[2]](*sys.argv[3:])
        print(json.dumps(measured | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("folder", type=Path)
        parser.add_argument("--tokenizer", default="openai-community/gpt2")
        options = parser.parse_args()
        options.folder.mkdir(parents=True, exist_ok=True)
        report(options.folder, options.tokenizer)
