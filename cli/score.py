"""Defines `maxdeck score`."""

import math
from typing import Annotated

import typer

from maxdeck.cli.options import (
    TEXT_HINT,
    InputFile,
    JsonFlag,
    Model,
    Overrides,
    input_rows,
    parse_overrides,
)
from maxdeck.cli.output import print_json, print_table
from maxdeck.cli.progress import working
from maxdeck.engine.infer.model_config import inference_config


def score(
    model: Model,
    overrides: Overrides = None,
    text: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to score.")] = None,
    input_file: InputFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute the loss, perplexity and token log-probabilities of texts.

    Examples:
      maxdeck score openai-community/gpt2 --text "The capital of France is Paris."
      # The log-probability of every token, one JSON line for each row
      maxdeck score mine --input texts.jsonl --json
    """
    config = inference_config(model, parse_overrides(overrides, TEXT_HINT))
    rows = input_rows("--text", text, input_file)
    from maxdeck.engine.parallel.devices import open_devices

    with working("scoring"):
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.loading import load_model, matmul_precision, tokenize_rows
        from maxdeck.engine.infer.score import score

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
