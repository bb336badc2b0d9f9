"""Training tokens a second: `maxdeck train` beside transformers, on one shape, in alternating rounds.

    python benchmarks/throughput.py cpu
    python benchmarks/throughput.py gpu      # Llama-3.2-1B's shape, against torch.compile

Both sides use float32 master weights, AdamW and clipping. Each runs in a process of its own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_UP_STEPS = 3
SHAPES = {
    "cpu": {"width": 256, "mlp": 1024, "layers": 4, "heads": 4, "kv_heads": 4, "vocabulary": 8192, "tied": False},
    "gpu": {"width": 2048, "mlp": 8192, "layers": 16, "heads": 32, "kv_heads": 8, "vocabulary": 128256, "tied": True},
}
BATCHES = {"cpu": (8, 256), "gpu": (4, 4096)}


def maxdeck_steps(hardware, steps, overrides=()):
    """The logged steps of a real run, after its warm-up."""
    shape, (rows, length) = SHAPES[hardware], BATCHES[hardware]
    program = [sys.executable, "-P", "-m", "maxdeck"]
    with tempfile.TemporaryDirectory() as folder:
        keys = {
            "base_emb_dim": shape["width"],
            "base_mlp_dim": shape["mlp"],
            "base_num_decoder_layers": shape["layers"],
            "base_num_query_heads": shape["heads"],
            "base_num_kv_heads": shape["kv_heads"],
            "head_dim": 64,
            "vocab_size": shape["vocabulary"],
            "logits_via_embedding": shape["tied"],
            "global_batch_size": rows,
            "max_target_length": length,
            "hardware": hardware,
            "dtype": "float32" if hardware == "cpu" else "bfloat16",
            "dataset_type": "synthetic",
            "steps": WARM_UP_STEPS + steps,
            "enable_checkpointing": False,
            "base_output_directory": folder,
            "run_name": "bench",
        }
        output_of([*program, "train", "base.yml", *(f"{key}={value}" for key, value in keys.items()), *overrides])
        lines = output_of([*program, "runs", "metrics", str(Path(folder, "bench")), "--json"]).splitlines()
    return [json.loads(line) for line in lines[WARM_UP_STEPS:]]


def transformers_seconds(hardware, steps):
    import torch
    import transformers

    shape, device = SHAPES[hardware], "cpu" if hardware == "cpu" else "cuda"
    config = transformers.LlamaConfig(
        hidden_size=shape["width"],
        intermediate_size=shape["mlp"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=64,
        vocab_size=shape["vocabulary"],
        tie_word_embeddings=shape["tied"],
        use_cache=False,
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).train()
        ids = torch.randint(shape["vocabulary"], BATCHES[hardware])
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = model if hardware == "cpu" else torch.compile(model)
    seconds = []
    for _ in range(WARM_UP_STEPS + steps):
        started = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=hardware != "cpu"):
            loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if hardware != "cpu":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[WARM_UP_STEPS:]


def output_of(command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hardware", choices=SHAPES)
    parser.add_argument("overrides", nargs="*", help="key=value for maxdeck")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has torch, if this one does not")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        print(json.dumps(transformers_seconds(args.hardware, args.steps)))
        return
    tokens, ours, theirs = BATCHES[args.hardware][0] * BATCHES[args.hardware][1], [], []
    for number in range(args.rounds):
        steps = maxdeck_steps(args.hardware, args.steps, args.overrides)
        ours.append(tokens / statistics.median(step["step_seconds"] for step in steps))
        peer = output_of([args.peer_python, __file__, args.hardware, "--as-peer", f"--steps={args.steps}"])
        theirs.append(tokens / statistics.median(json.loads(peer.splitlines()[-1])))
        print(f"round {number + 1}: maxdeck {ours[-1]:,.0f} tokens/s, transformers {theirs[-1]:,.0f}", flush=True)
    ours, theirs = statistics.median(ours), statistics.median(theirs)
    print(f"median: maxdeck {ours:,.0f} tokens/s, transformers {theirs:,.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
