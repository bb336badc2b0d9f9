"""maxdeck generate, maxdeck score"""

import math
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maxdeck.cli.models import Model, Overrides, keys_of, model_config
from maxdeck.cli.output import JsonFlag, print_json, print_table, say, working
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config

Input = Annotated[
    str | None, typer.Option("--input", metavar="FILE.jsonl", help='Rows of {"text": ...} or {"input_ids": [...]}.')
]
_TRAINING_KEYS = {
    *("remat_policy", "dropout_rate", "enable_dropout", "mesh", "compile_topology", "compile_topology_num_slices"),
    *("shard_optimizer_over_data", "optimizer_memory_host_offload", "gather_weights_ahead", "sharding_tolerance"),
}


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")] = None,
    input_file: Input = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, max=2**20, help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Sample from this much probability.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seeds the sampling.")] = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue text with a model."""
    config, rows = _config(model, overrides), _rows("--prompt", prompt, input_file)
    if not math.isfinite(temperature + top_p):
        raise InputError("--temperature and --top-p should be finite numbers.")
    if temperature == 0 and (top_k or top_p < 1 or seed):
        notice("--top-k, --top-p and --seed have no effect at --temperature 0.")
    from maxdeck.engine.parallel.devices import open_devices

    with working("generating"):
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.generate import Generator
        from maxdeck.engine.infer.sampler import Sampling
        from maxdeck.engine.tools.use import load_model, matmul_precision, tokenize_rows

        prompts, tokenizer = tokenize_rows(config, rows)
        if empty := [where for (where, _), ids in zip(rows, prompts, strict=True) if not ids]:
            raise InputError(f"{empty[0]}: the prompt is empty. Give at least one token to continue from.")
        loaded = load_model(config, devices)
        stop_ids, sampling = () if ignore_eos else loaded.stop_ids, Sampling(temperature, top_k, top_p)
        with matmul_precision(config):
            outputs = list(
                Generator(loaded.model, loaded.arrays).generate(prompts, max_new_tokens, sampling, stop_ids, seed)
            )
    for ids, output in zip(prompts, outputs, strict=True):
        if tokenizer is None:
            print_json({"output_ids": output, "text": None}) if as_json else say(" ".join(map(str, output)))
            continue
        # Decoded after its prompt, since some tokenizers drop the space that starts a text.
        before, whole = tokenizer.decode(ids), tokenizer.decode(ids + output)
        text = whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(output)
        print_json({"output_ids": output, "text": text}) if as_json else say(whole)


def score(
    model: Model,
    overrides: Overrides = None,
    text: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to score.")] = None,
    input_file: Input = None,
    as_json: JsonFlag = False,
) -> None:
    """Give the log-probability of each token of a text, after those before it."""
    config, rows = _config(model, overrides), _rows("--text", text, input_file)
    from maxdeck.engine.parallel.devices import open_devices

    with working("scoring"):
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.score import score
        from maxdeck.engine.tools.use import load_model, matmul_precision, tokenize_rows

        ids, _ = tokenize_rows(config, rows)
        loaded = load_model(config, devices)
        with matmul_precision(config):
            results = score(loaded.model, loaded.arrays, ids)
    if as_json:
        for logprobs in results:
            print_json({"token_logprobs": logprobs})
        return

    def line(name: object, logprobs: list[float]) -> tuple[object, ...]:
        if not logprobs:
            return name, 0, None, None
        loss = -sum(logprobs) / len(logprobs)
        return name, len(logprobs), f"{loss:.4f}", f"{math.exp(min(loss, 700)):.5g}"

    total = [line("all", [value for logprobs in results for value in logprobs])] if len(results) > 1 else []
    print_table(("row", "tokens", "loss", "perplexity"), [*(line(n, x) for n, x in enumerate(results, 1)), *total])


def _config(model: str, arguments: list[str] | None) -> "Config":
    keys = keys_of(arguments, "Text goes after --prompt or --text.")
    return model_config(model, keys, ("model", "compute", "hardware", "parallel"), (), _TRAINING_KEYS)


def _rows(flag: str, text: str | None, input_file: str | None) -> list[tuple[str, Any]]:
    """Each row's place, for errors, and its text or ids."""
    if (text is None) == (input_file is None):
        raise InputError(f"Give either {flag} TEXT or --input FILE.jsonl.")
    if input_file is None:
        return [(flag, text)]
    from pathlib import Path

    from maxdeck.engine.data.formats import JsonLinesFile
    from maxdeck.engine.data.spool import Spool
    from maxdeck.engine.storage.files import local_path

    path = local_path(input_file)
    if input_file in ("-", "/dev/stdin"):
        span = Spool().hold(Path("stdin"), [sys.stdin.buffer.read()])
    elif path.is_file():
        span = Spool().open_text(path)
    else:
        raise InputError(f"--input {input_file} is not a file. Use - to read standard input.")
    rows = []
    for where, row in JsonLinesFile(span, "text").rows():
        if (field := next((name for name in ("input_ids", "text", "prompt") if name in row), None)) is None:
            raise InputError(f"{where} has neither text nor input_ids, only: {some(row)}.")
        rows.append((where, row[field]))
    if not rows:
        raise InputError(f"{input_file} has no rows.")
    return rows
