"""Times whole processes up to their answers, beside a plain transformers script, and compiling by a model's depth.

    python benchmarks/startup.py [MODEL] [--rounds 3] [--tokens 64]

Every case decodes greedily in float32 on the CPU. The cases alternate, after one untimed run of those that have a warm
compilation cache. The model's files are then in the page cache for all of them.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from functools import partial
from pathlib import Path

PROGRAM = [sys.executable, "-P", "-m", "maxdeck"]
PROMPT = "Once upon a time"
TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

name, prompt, count = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
inputs = tokenizer(prompt, return_tensors="pt")
ids = model.generate(**inputs, max_new_tokens=int(count), do_sample=False, eos_token_id=None)
print(tokenizer.decode(ids[0], skip_special_tokens=True))
"""
# The model is so narrow that reading and running it take next to nothing.
SAVES_MODELS = """
import sys
from transformers import LlamaConfig, LlamaForCausalLM

sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
for depth in sys.argv[2:]:
    config = LlamaConfig(**sizes, vocab_size=512, num_hidden_layers=int(depth))
    LlamaForCausalLM(config).save_pretrained(f"{sys.argv[1]}/{depth}")
"""
TIMES_COMPILING = """
import sys, time
from maxdeck.engine.infer.model_config import inference_config
from maxdeck.engine.parallel.devices import open_devices

config = inference_config(sys.argv[1], {})
devices = open_devices(config.hardware)
from maxdeck.engine.infer.decoding import open_decoder
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.models.common.family import built_in_families

built_in_families()
began = time.perf_counter()
scheduler = open_decoder(config, devices, None, most_slots=1, length=256).scheduler
list(scheduler.run([GenerationRequest([1, 2, 3, 4], 4)]))
print(time.perf_counter() - began)
"""


def environment(cache):
    """Returns the environment for a process that keeps its compiled programs in the folder `cache`."""
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": str(cache)}


def run(command, cache=None):
    """Returns a command's seconds and its output. Without `cache`, it starts with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as empty:
        began = time.perf_counter()
        done = subprocess.run(command, env=environment(cache or empty), capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - began
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, done.stdout.strip()


def compile_time(model):
    """Returns the seconds from opening a model to its fourth token, without imports and with an empty cache."""
    _, seconds = run([sys.executable, "-P", "-c", TIMES_COMPILING, model])
    return float(seconds), None


def serve(options, cache):
    """Returns the seconds from the start of a server to the end of its first answer, and that text."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    body = {"model": options.model, "prompt": PROMPT, "max_tokens": options.tokens, "temperature": 0}
    address = f"http://127.0.0.1:{port}/v1/completions"
    request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [*PROGRAM, "serve", options.model, "--port", str(port)]
    began = time.perf_counter()
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment(cache), stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                try:
                    with opener.open(request) as reply:
                        return time.perf_counter() - began, PROMPT + json.load(reply)["choices"][0]["text"]
                except urllib.error.URLError as error:
                    if getattr(error, "code", 503) != 503:  # It is neither closed nor still loading.
                        raise
                time.sleep(0.05)
        finally:
            server.kill()
        log.seek(0)
        sys.exit(log.read())


def make_cases(options, folder):
    """Returns the function that times each case, and the case that it is compared with."""
    count = str(options.tokens)
    generate = [*PROGRAM, "generate", options.model, "--prompt", PROMPT, "--max-new-tokens", count, "--ignore-eos"]
    script = [sys.executable, "-P", "-c", TRANSFORMERS, options.model, PROMPT, count]
    cases = {}
    if {"generate", "serve"} & {*options.parts}:
        cases["transformers"] = partial(run, script), None
    if "generate" in options.parts:
        cases["generate, warm"] = partial(run, generate, folder / "cache"), "transformers"
        cases["generate, empty cache"] = partial(run, generate), "transformers"
    if "serve" in options.parts:
        cases["serve, warm"] = partial(serve, options, folder / "cache"), "transformers"
    if "depth" in options.parts:
        shallow, deep = map(str, options.depths)
        run([sys.executable, "-P", "-c", SAVES_MODELS, folder, shallow, deep])
        cases[f"compiling {shallow} layers"] = partial(compile_time, folder / shallow), None
        cases[f"compiling {deep} layers"] = partial(compile_time, folder / deep), f"compiling {shallow} layers"
    return cases


def compare(options):
    """Times the cases in alternating rounds, and prints each one's median and range."""
    with tempfile.TemporaryDirectory() as folder:
        # An installation without bytecode would compile its Python sources in every process, PyTorch's most of all.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        cases = make_cases(options, Path(folder))
        for name, (measure, _) in cases.items():
            if name.endswith("warm") or name == "transformers":
                measure()
        rounds = [{name: measure() for name, (measure, _) in cases.items()} for _ in range(options.rounds)]
    times = {name: sorted(each[name][0] for each in rounds) for name in cases}
    for name, (_, peer) in cases.items():
        median = statistics.median(times[name])
        notes = [f"{median / statistics.median(times[peer]):.2f} of the time of {peer}"] if peer else []
        if peer == "transformers":
            is_same = rounds[0][name][1].strip() == rounds[0][peer][1]
            notes.append("the same text" if is_same else "another text")
        print(f"{name:23}{median:6.2f} s ({times[name][0]:.2f} to {times[name][-1]:.2f})", *notes, sep="  ")


if __name__ == "__main__":
    parts = ["generate", "serve", "depth"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--depths", type=int, nargs=2, default=[6, 60])
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    compare(parser.parse_args())
