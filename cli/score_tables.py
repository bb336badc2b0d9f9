"""Prints the results of `maxdeck score` as tables."""

import json
import math
from collections.abc import Sequence
from typing import Any

from maxdeck.cli.output import print_table, say

Result = dict[str, Any]  # What --json prints for a row.


def print_scores(results: Sequence[Result]) -> None:
    """Prints a table for each kind of result that any row has."""
    numbered = [*enumerate(results, 1)]
    texts = [(number, result["token_logprobs"]) for number, result in numbered if "token_logprobs" in result]
    total = [_loss_line("all", [value for _, logprobs in texts for value in logprobs])] if len(texts) > 1 else []
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("row", "tokens", "loss", "perplexity"): [*(_loss_line(*each) for each in texts), *total],
        ("row", "rank", "logprob", "probability", "tokens", "candidate"): [
            (number, rank, f"{x['logprob']:.4f}", f"{x['probability']:.4f}", len(x["ids"]), _quoted(x["candidate"]))
            for number, result in numbered
            for rank, x in enumerate(result.get("candidates", ()), 1)
        ],
        ("row", "of", "position", "logprob", "likeliest tokens"): [
            (number, *line) for number, result in numbered for line in _position_lines(result)
        ],
        ("row", "rank", "logprob", "probability", "next token"): [
            (number, rank, f"{x['logprob']:.4f}", f"{math.exp(x['logprob']):.4f}", _spelled(x))
            for number, result in numbered
            for rank, x in enumerate(result.get("next_tokens", ()), 1)
        ],
    }
    for index, header in enumerate(filter(tables.get, tables)):
        if index:
            say()
        print_table(header, tables[header], keeps_spaces=True)


def _loss_line(name: object, logprobs: list[float]) -> tuple[object, ...]:
    if not logprobs:
        return name, 0, None, None
    loss = -sum(logprobs) / len(logprobs)
    return name, len(logprobs), f"{loss:.4f}", f"{math.exp(min(loss, 700)):.5g}"


def _position_lines(result: Result) -> list[tuple[object, ...]]:
    """Returns a line for each scored position: its token or its candidate, its log-probability and its top tokens."""
    scored = [([*map(_spelled, result.get("tokens", ()))], result)]
    scored += [([_quoted(x["candidate"])] * len(x["ids"]), x) for x in result.get("candidates", ())]
    return [
        (names[n], n + 1, f"{each['token_logprobs'][n]:.4f}", "  ".join(map(_with_logprob, top)))
        for names, each in scored
        for n, top in enumerate(each.get("top_logprobs", ()))
    ]


def _with_logprob(token: Result) -> str:
    return f"{_spelled(token)} {token['logprob']:.2f}"


def _spelled(token: Result) -> str:
    return _quoted(token["id"] if token["text"] is None else token["text"])


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
