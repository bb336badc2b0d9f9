"""Every test and ratio that needs an NVIDIA GPU, the most valuable first, within ten minutes.

    python benchmarks/gpu.py FOLDER                  # on one GPU
    python benchmarks/gpu.py FOLDER experts dense    # only these parts
    python benchmarks/gpu.py FOLDER --rehearse       # the same commands on a CPU, with tiny shapes

As each part ends, its result is printed and appended to FOLDER/results.jsonl. FOLDER/output.txt has all that the parts
printed. A part that fails does not stop the others. One that is still running when the time is up is ended, and those
that never started are listed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from throughput import PROGRAM

ROOT = Path(__file__).resolve().parent.parent
RATIOS = {"experts": "experts", "dense": "llama-1b", "packed": "packed", "fp8": "fp8"}
PARTS = ["tests", "experts", "dense", "fp8", "packed", "check"]


def command_of(part, args):
    if part == "tests":
        files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
        return [sys.executable, "-P", "-m", "pytest", "-m", "gpu", "-n", "0", "-q", "--tb=line", *files]
    if part == "check":  # A whole step of a hybrid with experts, and its decoding, against the CPU's reference.
        keys = "model_name=qwen3-next-80b-a3b base_num_decoder_layers=2 architecture.full_attention_interval=2"
        keys += " base_emb_dim=256 vocab_size=2048 base_num_query_heads=4 gdn_num_key_heads=2 gdn_num_value_heads=4"
        keys += " num_experts=8 num_experts_per_tok=2 global_batch_size=2 dtype=bfloat16"
        return [*PROGRAM, "bench", "--check", *keys.split(), f"max_target_length={128 if args.rehearse else 1024}"]
    steps = "50" if part == "experts" else "25"  # A run must last five seconds for its log to have the peak memory.
    options = ["--shape", RATIOS[part], "--rounds", "1", "--steps", steps, "--peer-python", args.peer_python]
    return [sys.executable, ROOT / "benchmarks/throughput.py", "gpu", *options, *["--rehearse"] * args.rehearse]


def run(command, environment, log, seconds):
    """Returns the outcome and what the command printed on its standard output."""
    options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "env": environment, "start_new_session": True}
    with subprocess.Popen(command, **options) as process:
        try:
            printed = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired as error:
            return "out of time", (error.stdout or b"").decode()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its children would keep the GPU's memory.
    return "failed" if process.returncode else "passed", printed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; else all")
    parser.add_argument("--seconds", type=int, default=590, help="the limit for all the parts together")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch, if this one does not")
    args = parser.parse_intermixed_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"There is no part called {unknown[0]}. The parts are: {', '.join(PARTS)}.")
    args.folder.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"JAX_PLATFORMS": "cpu" if args.rehearse else "cuda,cpu"}
    deadline, outcomes = time.monotonic() + args.seconds, set()
    with (args.folder / "output.txt").open("a") as log, (args.folder / "results.jsonl").open("a") as results:
        for part in args.parts or PARTS:
            started = time.monotonic()
            outcome, printed = "not started", ""
            if started < deadline:
                outcome, printed = run(command_of(part, args), environment, log, deadline - started)
            result = {"part": part, "outcome": outcome, "seconds": round(time.monotonic() - started)}
            print(json.dumps(result | {"is_rehearsal": args.rehearse, "output": printed}), file=results, flush=True)
            for stream in (sys.stdout, log):
                print(f"== {part}: {outcome}, {result['seconds']} s\n{printed}", file=stream, flush=True)
            outcomes.add(outcome)
    sys.exit(outcomes != {"passed"})


if __name__ == "__main__":
    main()
