"""Decoding speed beside transformers' `generate`, llama.cpp and the limit that memory bandwidth sets.

    python benchmarks/decoding.py [MODEL] [--dtype bfloat16] [--device cuda]

A MODEL that is a config.json file stands for random weights of that shape, whose answers cannot be compared.
Each engine is a process of its own, runs each load once to warm up, and then is timed in alternating rounds. The time
includes reading the prompts, and only the tokens that were asked for count. A peer's best setting stands.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from throughput import CPU_DTYPES

LENGTH = 512


def loads():
    """Each request is a prompt and a count of new tokens."""
    draw = random.Random(0)

    def request(prompt, new):
        return [draw.randrange(1000, 20000) for _ in range(prompt)], new

    mixed = [request(draw.randint(16, 256), draw.randint(16, 128)) for _ in range(32)]
    return {"one": [request(16, 128)], "mixed": mixed}


def has_weights(options):
    return not options.model.endswith(".json")


def random_scheduler(options):
    from maxdeck.engine.config.load import merge_settings
    from maxdeck.engine.parallel.devices import open_devices

    keys = {"dtype": options.dtype, "weight_dtype": options.dtype, "enable_prefix_caching": False}
    config = merge_settings({"architecture": json.loads(Path(options.model).read_text())}, keys)
    devices = open_devices(config.hardware)
    from maxdeck.engine.infer.decoding import MAX_DEFAULT_SLOTS, scheduler_for
    from maxdeck.engine.infer.loading import LoadedModel, inference_model
    from maxdeck.engine.layers.state import array_specs, initial_arrays
    from maxdeck.engine.models.registry import read_model_spec

    model = inference_model(config, read_model_spec(config.model.architecture, ""), devices)
    return scheduler_for(
        config, [LoadedModel(model, initial_arrays(array_specs(model), 0), [])], None, MAX_DEFAULT_SLOTS, LENGTH
    )


def stored_scheduler(options):
    from maxdeck.engine.infer.model_config import inference_config
    from maxdeck.engine.parallel.devices import open_devices

    config = inference_config(
        options.model, {"dtype": options.dtype, "enable_prefix_caching": False}, ["enable_prefix_caching"]
    )
    devices = open_devices(config.hardware)
    from maxdeck.engine.infer.decoding import open_decoder
    from maxdeck.engine.infer.loading import model_tokenizer

    return open_decoder(config, devices, model_tokenizer(config), length=LENGTH).scheduler


def maxdeck(options, _):
    scheduler = (stored_scheduler if has_weights(options) else random_scheduler)(options)
    from maxdeck.engine.infer.requests import GenerationRequest

    return {"": lambda requests: [reply.ids for reply in scheduler.run(GenerationRequest(*each) for each in requests)]}


def torch_model(options, device):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if has_weights(options):
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=options.dtype).eval()


def transformers(options, _):
    import torch
    from transformers import CompileConfig

    compiling = CompileConfig(mode="reduce-overhead" if options.device != "cpu" else "default")
    compiling._compile_all_devices = True
    static = {"cache_implementation": "static", "max_cache_len": LENGTH, "compile_config": compiling}

    def generate(model, size, mode, requests):
        answers, ranked = {}, sorted(range(len(requests)), key=lambda n: requests[n][1])
        for group in (ranked[first : first + size] for first in range(0, len(ranked), size)):
            width, new = max(len(requests[n][0]) for n in group), max(requests[n][1] for n in group)
            ids = torch.tensor([[0] * (width - len(requests[n][0])) + requests[n][0] for n in group]).to(options.device)
            plain = {"attention_mask": ids > 0, "max_new_tokens": new, "do_sample": False, "pad_token_id": 0}
            rows = model.generate(ids, **plain, **(static if mode == "torch.compile" else {}))
            answers |= {n: row[width : width + requests[n][1]].tolist() for n, row in zip(group, rows, strict=True)}
        return [answers[n] for n in range(len(requests))]

    settings = {}
    for dtype in CPU_DTYPES if options.device == "cpu" else ["bfloat16"]:
        model = torch_model(options, options.device).to(getattr(torch, dtype))
        model.generation_config.eos_token_id = None
        for size, mode in itertools.product((32, 16, 8), ("eager", "torch.compile")):
            settings[f"{dtype}, {mode}, batches of {size}"] = partial(generate, model, size, mode)
    return settings


def llama_cpp(options, stack):
    file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
    convert = ["convert", options.model, file, "--to", "gguf", "--dtype", options.dtype]
    subprocess.run([sys.executable, "-P", "-m", "maxdeck", *convert], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} -t {len(os.sched_getaffinity(0))} -np 32 -c {32 * LENGTH} --cache-ram 0"
    server = subprocess.Popen(
        ["llama-server", "-m", file, *flags.split()], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT
    )
    stack.callback(server.kill)

    def ask(request):
        body = {"prompt": request[0], "n_predict": request[1], "temperature": 0, "top_k": 1}
        body |= {"ignore_eos": True, "return_tokens": True, "cache_prompt": False}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as reply:
            return json.loads(reply.read().decode(errors="replace"))["tokens"]

    while server.poll() is None:
        with suppress(OSError):
            ask(([1], 1))
            break
        time.sleep(0.5)
    return {"": lambda requests: list(ThreadPoolExecutor(32).map(ask, requests))}


def bandwidth(options, _):
    """A token has to read every weight once. This reads as many bytes, and does next to nothing with them."""
    import torch

    model = torch_model(options, "meta")
    looked_up = model.get_input_embeddings().weight.nbytes * (not model.config.tie_word_embeddings)
    size = sum(x.nbytes for x in model.parameters()) - looked_up
    data, ones = torch.ones(size // 4 // 4096, 4096, device=options.device), torch.ones(4096, device=options.device)

    def read(reduce, requests):
        return [[reduce().sum().item() for _ in range(new)] for _, new in requests]

    return {"sum": partial(read, data.sum), "matrix by vector": partial(read, lambda: data @ ones)}


ENGINES = {"maxdeck": maxdeck, "transformers": transformers, "llama.cpp": llama_cpp, "bandwidth": bandwidth}


def be_engine(options):
    """Runs each load that is named on stdin, with each of its settings."""
    with ExitStack() as stack:
        settings, warm = ENGINES[options.engine](options, stack), set()
        for name in map(str.strip, sys.stdin):
            requests, timed = loads()[name], []
            for setting, run in settings.items():
                if name not in warm:
                    compiles = options.engine == "maxdeck" or "torch.compile" in setting
                    run(requests if compiles else [(ids, 4) for ids, _ in requests[:8]])
                began, answers = time.perf_counter(), run(requests)
                timed.append((time.perf_counter() - began, setting, answers))
            warm.add(name)
            print(json.dumps(min(timed)), flush=True)


def compare(options):
    command, results = [sys.executable, __file__, *sys.argv[1:], "--engine"], {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    has_llama_cpp = has_weights(options) and shutil.which("llama-server")
    names = [name for name in options.engines if name != "llama.cpp" or has_llama_cpp]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share a GPU.
    with ExitStack() as stack:
        engines = {}
        for _ in range(options.rounds):
            for load, name in ((load, name) for load in options.loads for name in names):
                if (load, name) != ("mixed", "bandwidth"):
                    engines[name] = engines.get(name) or stack.enter_context(
                        subprocess.Popen([*command, name], **pipes)
                    )
                    engines[name].stdin.write(load + "\n")
                    results.setdefault((load, name), []).append(json.loads(engines[name].stdout.readline()))
    for (load, name), rounds in results.items():
        tokens, (_, setting, answers) = sum(new for _, new in loads()[load]), min(rounds)
        speeds, ours = sorted(tokens / each[0] for each in rounds), results[load, names[0]][0][2]
        same = sum(a == b for a, b in zip(answers, ours, strict=True))
        is_comparable = has_weights(options) and name not in (names[0], "bandwidth")
        agreement = f"{same} of {len(ours)} answers equal {names[0]}'s" if is_comparable else ""
        print(
            f"{load:6}{name:13}{statistics.median(speeds):7.1f} tokens/s ({speeds[0]:.1f} to {speeds[-1]:.1f})",
            *filter(None, (setting, agreement)),
            sep="  ",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu", help="PyTorch's. maxdeck takes an accelerator if it finds one.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loads", nargs="+", default=[*loads()], choices=loads())
    parser.add_argument("--engines", nargs="+", default=[*ENGINES], choices=ENGINES)
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    be_engine(options) if options.engine else compare(options)
