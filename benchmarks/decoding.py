"""Times decoding beside transformers, llama.cpp and the limit that memory bandwidth sets.

    python benchmarks/decoding.py [MODEL] [--dtype bfloat16] [--device cuda] [--llama-server PATH]

The loads are one request, 32 mixed requests, and 8 prompts of 512 tokens with 8 samples each. The time includes reading
the prompts, and only the tokens that were asked for count. Every round has new prompts of the same lengths, so an
engine may share a prefix within a round, and gains nothing from an earlier one.

Each engine is a process of its own, and they alternate. Before a load's first round, a peer tries its settings one at a
time on a shortened load, and keeps the best. A MODEL that is a config.json file stands for random weights of that
shape, whose answers cannot be compared.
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
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from throughput import CPU_DTYPES, KEEPING

LOADS = ("one", "mixed", "samples")
LENGTH = 768
SLOTS = 64


class Load(NamedTuple):
    """Holds requests, each of which is a prompt and a count of new tokens. Several samples are at temperature 1."""

    requests: list
    samples: int = 1

    @property
    def sequences(self):
        """Returns the number of answers."""
        return len(self.requests) * self.samples

    @property
    def length(self):
        """Returns the most tokens that a prompt and its answer have together."""
        return max(len(prompt) + new for prompt, new in self.requests)


class Engine(NamedTuple):
    """Describes how to run an engine."""

    choices: Callable  # Maps a load to the values that each setting may take. The first is tried first.
    start: Callable  # Maps a load and settings to a context that gives a function from such a load to its answers.


def make_load(name, seed, scale):
    """Returns a load whose lengths are multiplied by `scale`. The seed changes only the prompts' tokens."""
    draw = random.Random(0)
    mixed = [(draw.randint(16, 256), draw.randint(16, 128)) for _ in range(32)]
    lengths = {"one": [(16, 128)], "mixed": mixed, "samples": [(512, 64)] * 8}[name]
    scaled = ([max(2, round(scale * count)) for count in pair] for pair in lengths)
    draw.seed(f"{name} {seed}")
    requests = [([draw.randrange(1000, 20000) for _ in range(prompt)], new) for prompt, new in scaled]
    return Load(requests, 8 if name == "samples" else 1)


def has_weights(options):
    return not options.model.endswith(".json")


def random_scheduler(options):
    from maxdeck.engine.config.load import merge_settings
    from maxdeck.engine.parallel.devices import open_devices

    keys = {"dtype": options.dtype, "weight_dtype": options.dtype}
    config = merge_settings({"architecture": json.loads(Path(options.model).read_text())}, keys)
    devices = open_devices(config.hardware)
    from maxdeck.engine.infer.decoding import scheduler_for
    from maxdeck.engine.infer.loading import LoadedModel, inference_model
    from maxdeck.engine.layers.state import array_specs, initial_arrays
    from maxdeck.engine.models.registry import read_model_spec

    model = inference_model(config, read_model_spec(config.model.architecture, ""), devices)
    return scheduler_for(config, [LoadedModel(model, initial_arrays(array_specs(model), 0), [])], None, SLOTS, LENGTH)


def stored_scheduler(options):
    from maxdeck.engine.infer.model_config import inference_config
    from maxdeck.engine.parallel.devices import open_devices

    config = inference_config(options.model, {"dtype": options.dtype})
    devices = open_devices(config.hardware)
    from maxdeck.engine.infer.decoding import open_decoder
    from maxdeck.engine.infer.loading import model_tokenizer

    return open_decoder(config, devices, model_tokenizer(config), most_slots=SLOTS, length=LENGTH).scheduler


def maxdeck(options, _):
    """Runs maxdeck's scheduler, with its default settings."""
    scheduler = (stored_scheduler if has_weights(options) else random_scheduler)(options)
    from maxdeck.engine.infer.requests import GenerationRequest
    from maxdeck.engine.infer.sampler import Sampling

    def run(load):
        sampling = Sampling(temperature=float(load.samples > 1))
        repeated = (request for request in load.requests for _ in range(load.samples))
        requests = (GenerationRequest(*each, sampling, stream=number) for number, each in enumerate(repeated))
        return [reply.ids for reply in scheduler.run(requests)]

    return Engine(lambda _: {}, lambda _: nullcontext(run))


def torch_model(options, device, dtype):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if has_weights(options):
        return AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=dtype).eval()


def torch_dtypes(options):
    return CPU_DTYPES[::-1] if options.device == "cpu" else ["bfloat16"]


def sampling_options(load):
    """Returns transformers' options for a load's sampling. It would otherwise keep only the top 50 tokens."""
    if load.samples == 1:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}


def transformers(options, _):
    """Runs `generate` on padded batches, sorted by their answers' lengths. Samples get copies of one prompt's cache."""
    import torch
    from transformers import CompileConfig

    compiling = CompileConfig(mode="reduce-overhead" if options.device != "cpu" else "default")
    compiling._compile_all_devices = True
    static = {"cache_implementation": "static", "max_cache_len": LENGTH, "compile_config": compiling}
    model_in = cache(partial(torch_model, options, options.device))

    @torch.no_grad()
    def generate(model, requests, load, mode):
        width = max(len(prompt) for prompt, _ in requests)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt, _ in requests], device=options.device)
        given = sampling_options(load) | (static if mode == "torch.compile" else {})
        if load.samples > 1 and mode == "eager":
            given["cache"] = model.base_model(ids[:, :-1], use_cache=True).past_key_values
            given["cache"].batch_repeat_interleave(load.samples)
        ids = ids.repeat_interleave(load.samples, 0)
        most = max(new for _, new in requests)
        rows = model.generate(ids, attention_mask=ids > 0, max_new_tokens=most, pad_token_id=0, **given)
        return rows[:, width:].reshape(len(requests), load.samples, -1).tolist()

    def run(dtype, batch, mode, load):
        model = model_in(dtype)
        model.generation_config.eos_token_id = None
        ranked = sorted(range(len(load.requests)), key=lambda n: load.requests[n][1])
        size = max(1, batch // load.samples)
        answers = {}
        for group in (ranked[first : first + size] for first in range(0, len(ranked), size)):
            answers |= zip(group, generate(model, [load.requests[n] for n in group], load, mode), strict=True)
        return [answer[:new] for n, (_, new) in enumerate(load.requests) for answer in answers[n]]

    def choices(load):
        modes = ["eager", "torch.compile"] if options.torch_compile or options.device != "cpu" else ["eager"]
        batches = [size for size in (16, 8, 32, 64) if size <= load.sequences] or [1]
        return {"dtype": torch_dtypes(options), "batch": batches, "mode": modes}

    return Engine(choices, lambda _, dtype, batch, mode: nullcontext(partial(run, dtype, batch, mode)))


def continuous_batching(options, _):
    """Runs the manager behind transformers' `generate_batch`, which can give each request its own length."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model_in = cache(partial(torch_model, options, options.device))

    def run(manager, load):
        names = [manager.add_request(prompt, max_new_tokens=new, eos_token_id=-1) for prompt, new in load.requests]
        answers = {}
        while len(answers) < load.sequences:
            result = manager.get_result(timeout=1)
            if (result and result.error) or not manager.is_running():
                raise RuntimeError(f"Continuous batching failed: {result and result.error}")
            if result and result.is_finished():
                answers[result.request_id] = result.generated_tokens
        return [answers[name] for name in names] if load.samples == 1 else [*answers.values()]

    @contextmanager
    def start(load, dtype, batch, batch_tokens):
        generation = GenerationConfig(eos_token_id=-1, num_return_sequences=load.samples, **sampling_options(load))
        batching = ContinuousBatchingConfig(
            page_size=32,
            num_blocks=2 * load.sequences * (load.length // 32 + 2),
            max_batch_tokens=batch_tokens,
            max_requests_per_batch=batch,
        )
        manager = model_in(dtype).continuous_batching_context_manager(generation, continuous_batching_config=batching)
        with manager as started:
            yield partial(run, started)

    def choices(load):
        batches = [size for size in (16, 8, 32, 64) if size <= load.sequences] or [1]
        batch_tokens = [256, 1024] if load.sequences > 1 else [256]
        return {"dtype": torch_dtypes(options), "batch": batches, "batch_tokens": batch_tokens}

    return Engine(choices, start)


def llama_cpp(options, stack):
    """Runs llama.cpp's server on maxdeck's exports. One request is run only at the precision of maxdeck's weights."""
    from transformers import AutoTokenizer

    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @cache
    def exported(dtype):
        file = folder / f"{dtype}.gguf"
        convert = ["convert", options.model, file, "--to", "gguf", "--dtype", dtype]
        subprocess.run([sys.executable, "-P", "-m", "maxdeck", *convert], check=True, capture_output=True)
        return file

    # The server answers with an error if a text is not valid UTF-8, so it may not choose a part of a character.
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    banned = [[token, False] for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode(token)]

    def ask(address, samples, request):
        body = {"prompt": request[0], "n_predict": request[1], "n_cmpl": samples, "cache_prompt": True}
        body |= {"ignore_eos": True, "return_tokens": True, "logit_bias": banned}
        if samples > 1:
            body |= {"temperature": 1, "samplers": ["temperature"]}
        else:
            body |= {"top_k": 1, "samplers": ["top_k"]}
        with opener.open(f"{address}/completion", json.dumps(body).encode()) as reply:
            found = json.loads(reply.read().decode(errors="replace"))
        return [each["tokens"] for each in (found if samples > 1 else [found])]

    def run(address, load):
        with ThreadPoolExecutor(SLOTS) as threads:
            return [*itertools.chain(*threads.map(partial(ask, address, load.samples), load.requests))]

    @contextmanager
    def start(load, matmul, flash_attention, cache_layout, slots):
        dtype, micro_batch = matmul.split("/")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = f"--host 127.0.0.1 --port {port} -t {len(os.sched_getaffinity(0))} --cache-ram 0 -fa {flash_attention}"
        flags += f" -ub {micro_batch} -np {slots} -c {slots * 256 * (load.length // 256 + 1)}"
        flags += " --kv-unified" if cache_layout == "unified" else " --no-kv-unified"
        command = [options.llama_server, "-m", exported(dtype), *flags.split()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
                        break
                    time.sleep(0.1)
                yield partial(run, f"http://127.0.0.1:{port}")
            finally:
                server.kill()

    def choices(load):
        is_batch = load.sequences > 1
        # The dtype and the micro-batch are tried together. A build with BLAS gives it matmuls of 32 tokens or more, and
        # converts 16-bit weights to float32 for each.
        matmuls = ["float32/512", "float16/512", "float32/24", "float16/24", "bfloat16/24"]
        return {
            "matmul": matmuls if is_batch else [f"{options.dtype}/512"],
            "flash_attention": ["on", "off"],
            "cache_layout": ["separate", "unified"] if is_batch else ["separate"],
            "slots": [size for size in (32, 16, 64) if size <= load.sequences] or [1],
        }

    return Engine(choices, start)


def bandwidth(options, _):
    """Reads as many bytes as the weights have for each token, as decoding must, and does next to nothing with them."""
    import torch

    model = torch_model(options, "meta", options.dtype)
    looked_up = model.get_input_embeddings().weight.nbytes * (not model.config.tie_word_embeddings)
    size = sum(x.nbytes for x in model.parameters()) - looked_up
    data, ones = torch.ones(size // 4 // 4096, 4096, device=options.device), torch.ones(4096, device=options.device)
    reductions = {"sum": data.sum, "matrix by vector": lambda: data @ ones}

    def read(reduce, load):
        return [[reduce().sum().item() for _ in range(new)] for _, new in load.requests]

    return Engine(lambda _: {"read": [*reductions]}, lambda _, **x: nullcontext(partial(read, reductions[x["read"]])))


ENGINES = {
    "maxdeck": maxdeck,
    "transformers": transformers,
    "generate_batch": continuous_batching,
    "llama.cpp": llama_cpp,
    "bandwidth": bandwidth,
}


def timed(engine, settings, load, warm_up):
    """Returns the seconds that a load takes after the load `warm_up`, and its answers."""
    with engine.start(load, **settings) as run:
        run(warm_up)
        began = time.perf_counter()
        answers = run(load)
        seconds = time.perf_counter() - began
    wanted = [new for _, new in load.requests for _ in range(load.samples)]
    assert [*map(len, answers)] == wanted, f"With {settings}, the answers have other lengths than were asked for."
    return seconds, answers


def best_settings(choices, seconds_with):
    """Returns the best settings that are found by changing one at a time."""
    probe = cache(lambda *values: seconds_with(dict(zip(choices, values, strict=True))))
    best = {name: values[0] for name, values in choices.items()}
    for name in (name for name, values in choices.items() if len(values) > 1):
        best = min((best | {name: value} for value in choices[name]), key=lambda each: probe(*each.values()))
    return best


def be_engine(options):
    """Times each round of a load that is named on stdin."""
    chosen = {}
    warm = set()
    spare_seeds = itertools.count(-1, -1)
    # Libraries print too, and only results may reach the parent.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def measure(name, seed, scale, settings):
        warm_up = make_load(name, next(spare_seeds), scale)
        compiles = options.engine == "maxdeck" or settings.get("mode") == "torch.compile"
        program = (name, scale, *settings.values())
        if not compiles or program in warm:
            warm_up = warm_up._replace(requests=[(warm_up.requests[0][0][:4], 2)])
        warm.add(program)
        return timed(engine, settings, make_load(name, seed, scale), warm_up)

    def probe(name, settings):
        seconds, _ = measure(name, next(spare_seeds), options.scale * options.probe_scale, settings)
        print(f"  probe of {name}, {options.engine}, {described(settings)}: {seconds:.2f} s", file=sys.stderr)
        return seconds

    with ExitStack() as stack:
        engine = ENGINES[options.engine](options, stack)
        for name, seed in map(str.split, sys.stdin):
            if name not in chosen:
                chosen[name] = best_settings(engine.choices(make_load(name, 0, 1)), partial(probe, name))
            seconds, answers = measure(name, seed, options.scale, chosen[name])
            print(json.dumps([seconds, chosen[name], answers]), file=results, flush=True)


def described(settings):
    return " ".join(f"{name}={value}" for name, value in settings.items())


def run_rounds(options):
    """Returns the seconds, the settings and the answers of each round, by load and engine."""
    names = options.engines
    if "llama.cpp" in names and not (has_weights(options) and shutil.which(options.llama_server)):
        print("llama.cpp is left out. It needs stored weights, and --llama-server or PATH to find it.", file=sys.stderr)
        names = [name for name in names if name != "llama.cpp"]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The engines share a GPU.
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    results = {}
    with ExitStack() as stack:

        @cache
        def process_of(name):
            command = [sys.executable, __file__, *sys.argv[1:], "--engine", name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            environment = os.environ | ({} if name == "maxdeck" else KEEPING)
            return stack.enter_context(subprocess.Popen(command, env=environment, **pipes))

        for number, load, name in itertools.product(range(options.rounds), options.loads, names):
            if name == "bandwidth" and load != "one":
                continue
            process_of(name).stdin.write(f"{load} {number}\n")
            line = process_of(name).stdout.readline() or sys.exit(f"{name} failed on the load {load}.")
            results.setdefault((load, name), []).append(json.loads(line))
            print(f"round {number + 1}, {load}, {name}: {json.loads(line)[0]:.1f} s", file=sys.stderr)
    return results


def report(options, results):
    """Prints each engine's speed on each load, and the first engine's relative to it."""
    first = {}
    for (load, name), rounds in results.items():
        _, settings, answers = rounds[0]
        speeds = sorted(sum(map(len, answers)) / seconds for seconds, *_ in rounds)
        median = statistics.median(speeds)
        our_name, our_median, ours = first.setdefault(load, (name, median, answers))
        notes = [described(settings)]
        if name != our_name:
            notes.insert(0, f"{our_name} is {our_median / median:.2f}x")
        if has_weights(options) and name not in (our_name, "bandwidth") and load != "samples":
            same = sum(a == b for a, b in zip(answers, ours, strict=True))
            notes.append(f"{same} of {len(ours)} answers equal {our_name}'s")
        print(f"{load:8}{name:15}{median:7.1f} tokens/s ({speeds[0]:.1f} to {speeds[-1]:.1f})", *notes, sep="  ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="maxdeck's.")
    parser.add_argument("--device", default="cpu", help="PyTorch's. maxdeck takes an accelerator if it finds one.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--loads", nargs="+", default=LOADS, choices=LOADS)
    parser.add_argument("--engines", nargs="+", default=[*ENGINES], choices=ENGINES)
    parser.add_argument("--llama-server", default="llama-server", metavar="PATH")
    parser.add_argument("--torch-compile", action="store_true", help="Try it on a CPU too, where it takes minutes.")
    parser.add_argument("--scale", type=float, default=1, help="Shortens all prompts and answers, for a trial.")
    parser.add_argument("--probe-scale", type=float, default=1 / 8, help="Shortens the loads that try settings.")
    parser.add_argument("--engine", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    be_engine(options) if options.engine else report(options, run_rounds(options))
