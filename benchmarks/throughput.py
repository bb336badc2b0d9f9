"""Training speed: `maxdeck train` beside its peers, on the same shapes, in alternating rounds.

    python benchmarks/throughput.py cpu --maxtext-python peer/bin/python
    python benchmarks/throughput.py gpu              # against torch.compile; and FP8 and packed rows against our own
    python benchmarks/throughput.py gpu --rehearse   # the same commands, on a CPU and with tiny shapes

All use float32 master weights, AdamW and clipping. Each run is a process of its own, and compiles from nothing.
maxdeck has its default settings. A peer runs with each of its dtypes and settings, and its best counts.
"""

import argparse
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

WARM_UP_STEPS = 3
PROGRAM = [sys.executable, "-P", "-m", "maxdeck"]
BATCHES = {"cpu": (8, 256), "gpu": (4, 4096), "rehearsal": (2, 128)}
# Without these instructions a processor emulates bfloat16, many times more slowly than it computes float32.
HAS_BFLOAT16 = bool({"avx512_bf16", "amx_bf16", "bf16"} & {*Path("/proc/cpuinfo").read_text().split()})
CPU_DTYPES = ["float32", *["bfloat16"] * HAS_BFLOAT16]
# maxdeck has glibc keep freed memory, and the peers gain as much from that.
KEEPING = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def shape(model_type, *sizes, **others):
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    usual = {"model_type": model_type, "max_position_embeddings": 4096, "tie_word_embeddings": False}
    return usual | dict(zip(names.split(), sizes, strict=True)) | others


def experts(count, chosen, width):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width, "norm_topk_prob": True}


DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4, **experts(4, 2, 256)}
DELTA |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "shared_expert_intermediate_size": 256}
LLAMA_1B = shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, tie_word_embeddings=True)
SHAPES = {
    "cpu": {
        "dense": shape("llama", 256, 1024, 4, 4, 4, 64, 8192),
        "experts": shape("qwen3_moe", 256, 1024, 4, 4, 4, 64, 8192, **experts(64, 8, 128)),
        "delta": shape("qwen3_next", 256, 1024, 4, 2, 1, 256, 8192, **DELTA),
    },
    "gpu": {
        "llama-1b": LLAMA_1B,
        "qwen3-0.6b": shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, tie_word_embeddings=True),
        "experts": shape("qwen3_moe", 2048, 6144, 4, 32, 4, 128, 32768, **experts(128, 8, 768)),
        "fp8": shape("llama", 4096, 14336, 8, 32, 8, 128, 32768),
        "packed": LLAMA_1B,
    },
}


class Timing(NamedTuple):
    step_seconds: float
    to_first_step: float | None = None
    peak_bytes: int | None = None


def output_of(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        sys.exit(result.stderr[-4000:])
    return result.stdout


def train(folder, hardware, config, steps, keys):
    """The events of a real run."""
    rows, length = BATCHES[hardware]
    job = {"architecture": config, "global_batch_size": rows, "max_target_length": length}
    job |= {"hardware": "cpu", "dtype": "bfloat16"} if hardware == "rehearsal" else {"hardware": hardware}
    job |= {"dataset_type": "synthetic", "steps": steps, "enable_checkpointing": False}
    Path(folder, "job.yml").write_text(json.dumps(job | {"run_name": "bench", "jax_cache_dir": f"{folder}/cache"}))
    output_of([*PROGRAM, "train", "job.yml", *keys], cwd=folder)
    logs = sorted(Path(folder, "runs/bench/events/host0").glob("*.jsonl"))
    return [json.loads(line) for log in logs for line in log.read_text().splitlines()]


def documents(folder, tokens, vocabulary):
    """Keys for data in which each document fills that many places of a row."""
    rows = ({"text": [(n + 7 * at) % vocabulary for at in range(tokens + 1)]} for n in range(2**19 // tokens))
    Path(folder, "ids.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["dataset_type=grain", "dataset_path=ids.jsonl"]


def by_maxdeck(hardware, config, steps, keys=(), document_tokens=None):
    with tempfile.TemporaryDirectory() as folder:
        data = documents(folder, document_tokens, config["vocab_size"]) if document_tokens else ()
        keys, started = [*keys, *data], time.time()
        events = train(folder, hardware, config, WARM_UP_STEPS + steps, keys)
    logged = [event for event in events if event["type"] == "step"]
    sampled = [event for event in events if event["time"] > logged[0]["time"]]  # None, if the run is short.
    peaks = [chip.get("memory_used", 0) for event in sampled for chip in event.get("chips", ())]
    seconds = statistics.median(step["step_seconds"] for step in logged[WARM_UP_STEPS:])
    return Timing(seconds, logged[0]["time"] - started, max(peaks, default=None) or None)


def in_transformers(hardware, config, steps, dtype, is_compiled, options):
    import torch
    import transformers
    from transformers.integrations import moe

    is_gpu, device = hardware == "gpu", "cuda" if hardware == "gpu" else "cpu"
    if is_compiled:  # There "sdpa" is given a mask, which rules out the fast kernels. This name has none.
        transformers.AttentionInterface.register("causal", transformers.AttentionInterface()["sdpa"])
        options |= {"attn_implementation": "causal"}
    # Autocast does not reach the grouped matmul, which in float32 is a loop and four times slower on a GPU.
    grouped_mm, compute_dtype = moe._grouped_mm, getattr(torch, dtype)
    moe._grouped_mm = lambda rows, weight, offs: grouped_mm(rows, weight.to(compute_dtype), offs)
    with torch.device(device):
        ids = torch.randint(config["vocab_size"], BATCHES[hardware])
        config = transformers.AutoConfig.for_model(**config, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward, seconds = torch.compile(model) if is_compiled else model, []
    for _ in range(WARM_UP_STEPS + steps):
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if is_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    peak = torch.cuda.max_memory_allocated() if is_gpu else None
    return Timing(statistics.median(seconds[WARM_UP_STEPS:]), None, peak)


def by_transformers(python, hardware, config, steps, *settings):
    command = [python, __file__, "cpu", "--as-peer", json.dumps([hardware, config, steps, *settings])]
    printed = output_of(command, env=os.environ | (KEEPING if hardware == "cpu" else {}))
    return Timing(*json.loads(printed.splitlines()[-1]))


def maxtext_keys(config):
    """The same shape in MaxText's words, which `convert` knows."""
    with tempfile.TemporaryDirectory() as folder:
        train(folder, "cpu", config, 1, ["enable_checkpointing=true", "global_batch_size=1", "max_target_length=8"])
        printed = output_of([*PROGRAM, "convert", "bench", "out", "--to", "maxtext", "--json"], cwd=folder)
    return [key for key in json.loads(printed)["maxtext_overrides"] if not key.startswith(("load_", "scan_layers"))]


def by_maxtext(python, keys, steps):
    """Without a network, since its cloud clients would look for one."""
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    plain = "skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false log_config=false"
    plain += " enable_checkpointing=false enable_tensorboard=false enable_dropout=false packing=false run_name=peer"
    plain += " dataset_type=synthetic remat_policy=none attention=dot_product megablox=false"
    with tempfile.TemporaryDirectory() as folder:
        job = "per_device_batch_size={} max_target_length={}".format(*BATCHES["cpu"]).split()
        job += [f"steps={WARM_UP_STEPS + steps}", f"base_output_directory={folder}", f"jax_cache_dir={folder}/cache"]
        command = [*alone, python, "-u", "-P", "-m", "maxtext.trainers.pre_train.train", *plain.split(), *job, *keys]
        variables = {"PATH": os.environ["PATH"], "HOME": folder, "JAX_PLATFORMS": "cpu", "DECOUPLE_GCLOUD": "TRUE"}
        started, streams = time.time(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=variables | KEEPING, **streams) as process:
            lines = [(time.time(), line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines[-40:]))
    logged = [
        (at, found) for at, line in lines if (found := re.search(r"completed step: \d+, seconds: ([\d.]+)", line))
    ]
    return Timing(statistics.median(float(found[1]) for _, found in logged[WARM_UP_STEPS:]), logged[0][0] - started)


def shrunk(config):
    """The same architecture, small enough for a rehearsal."""
    most = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 8}
    most |= {"num_experts": 16, "moe_intermediate_size": 32}
    return config | {name: size for name, size in most.items() if name in config}


def contestants(name, args):
    """Ours is the first."""
    config, hardware = SHAPES[args.hardware][name], args.hardware
    if args.rehearse:
        config, hardware = shrunk(config), "rehearsal"
    ours, length = partial(by_maxdeck, hardware, config, args.steps, keys=args.overrides), BATCHES[hardware][1]
    if name == "fp8":
        return {"maxdeck, fp8": partial(ours, keys=[*args.overrides, "quantization=fp8"]), "maxdeck, bfloat16": ours}
    if name == "packed":
        return {f"maxdeck, documents of {n}": partial(ours, document_tokens=n) for n in (length // 8, length)}
    found, is_cpu = {"maxdeck": ours}, hardware == "cpu"
    forms = ["grouped_mm", *["eager"] * is_cpu] if "num_experts" in config else [None]
    modes = itertools.product(CPU_DTYPES, (False, True)) if is_cpu else [("bfloat16", True)]
    for (dtype, is_compiled), form in itertools.product(modes, forms):
        who = f"transformers, {dtype}, {'torch.compile' if is_compiled else 'eager'}" + f", {form} experts" * bool(form)
        settings = dtype, is_compiled, {"experts_implementation": form} if form else {}
        found[who] = partial(by_transformers, args.peer_python, hardware, config, args.steps, *settings)
    if args.maxtext_python:
        # Far slower on a CPU: its sparse_matmul, 5 times with 64 experts; its scan over the delta rule, 30 times.
        keys = [*maxtext_keys(config), "sparse_matmul=false"]
        for dtype, scan in itertools.product(CPU_DTYPES, ["false", *["true"] * (name != "delta")]):
            settings = [*keys, f"dtype={dtype}", f"scan_layers={scan}"]
            found[f"MaxText, {dtype}, scan_layers={scan}"] = partial(
                by_maxtext, args.maxtext_python, settings, args.steps
            )
    return found


def compare(name, args):
    """After the first round, a peer goes on only with its best setting."""
    runs, tokens = contestants(name, args), math.prod(BATCHES["rehearsal" if args.rehearse else args.hardware])
    timings = {who: [] for who in runs}
    for _ in range(args.rounds):
        for who, run in runs.items():
            try:
                timings[who].append(run())
            except SystemExit as failure:  # One of a peer's settings may not support this model.
                if sum(other.startswith(who.split(",")[0]) for other in runs) < 2 or who.startswith("maxdeck"):
                    raise
                print(f"  {name}, {who} failed: {str(failure).strip().splitlines()[-1]}", file=sys.stderr)
                timings[who].append(Timing(math.inf))
                continue
            print(f"  {name}, {who}: {tokens / timings[who][-1].step_seconds:,.0f} tokens/s", file=sys.stderr)
        best = {who.split(",")[0]: who for who in sorted(runs, key=lambda who: -timings[who][0].step_seconds)}
        runs = {who: run for who, run in runs.items() if who in best.values() or who.startswith("maxdeck")}
    medians = {
        who: Timing(*(column[0] and statistics.median(column) for column in zip(*timings[who], strict=True)))
        for who in runs
    }
    ours = next(iter(medians.values()))
    for who, (seconds, to_first_step, peak) in medians.items():
        line = f"{name}, {who}: {tokens / seconds:,.0f} tokens/s, ratio {seconds / ours.step_seconds:.2f}"
        line += f", first step after {to_first_step:.1f} s" if to_first_step else ""
        print(line + (f", {peak / 2**30:.1f} GiB" if peak else ""), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hardware", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", help="key=value for maxdeck")
    parser.add_argument("--shape", action="append", choices=sorted({*SHAPES["cpu"], *SHAPES["gpu"]}), help="else all")
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's comparisons on a CPU, with tiny shapes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="else 10 on a CPU, and 100 on a GPU")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch, if this one does not")
    parser.add_argument("--maxtext-python", help="a Python that has MaxText; for the CPU")
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        print(json.dumps(in_transformers(*args.as_peer)))
        return
    args.steps = args.steps or {"cpu": 10, "gpu": 100}[args.hardware]
    for name in args.shape or SHAPES[args.hardware]:
        compare(name, args)


if __name__ == "__main__":
    main()
