"""Defines `maxdeck score`."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from maxdeck.cli.options import TEXT_HINT, JsonFlag, Model, Overrides, json_rows, parse_overrides, row_content
from maxdeck.cli.output import print_json
from maxdeck.cli.progress import working
from maxdeck.cli.score_tables import Result, print_scores
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.infer.model_config import HOST_KEYS, TEMPLATE_KEYS, inference_config
from maxdeck.engine.infer.scores import DEFAULT_TOP_TOKENS

if TYPE_CHECKING:
    from jax import Device

    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.infer.ranking import Scorer
    from maxdeck.engine.infer.requests import GenerationReply

_SCHEDULER_KEYS = ("decode_slots", "prefill_chunk_size", "enable_prefix_caching", "quantize_kvcache")
_ROWS_HELP = 'Rows of {"text": ...}, {"input_ids": [...]} or {"prompt": ..., "candidates": [...]}.'


class _Row(NamedTuple):
    where: str
    content: Any
    is_prompt: bool = False  # Otherwise it is a text whose own tokens are scored.
    candidates: Any = None


def score(
    model: Model,
    overrides: Overrides = None,
    text: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to score.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text that the candidates follow.")] = None,
    candidates: Annotated[
        list[str] | None, typer.Option("--candidate", metavar="TEXT", help="A continuation to rank. Repeatable.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put each prompt in the chat template, as the user.")] = False,
    input_file: Annotated[str | None, typer.Option("--input", metavar="FILE.jsonl", help=_ROWS_HELP)] = None,
    top: Annotated[
        int, typer.Option("--top-logprobs", metavar="K", min=0, help="Show the K likeliest tokens at each position.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Score texts, rank the continuations of a prompt, or show the likeliest tokens.

    A text gets its loss, perplexity and token log-probabilities. A prompt without candidates gets its next tokens.

    Examples:
      maxdeck score openai-community/gpt2 --text "The capital of France is Paris."
      # Rank two answers
      maxdeck score openai-community/gpt2 --prompt "The capital of France is" --candidate " Paris" --candidate " Rome"
      # The log-probability of every token, one JSON line for each row
      maxdeck score mine --input texts.jsonl --json
    """
    keys = parse_overrides(overrides, TEXT_HINT)
    rows = _rows(text, prompt, candidates or [], input_file)
    rows = _as_user_turns(rows) if chat else rows
    uses_scheduler = top > 0 or any(row.is_prompt for row in rows)
    scheduler_keys = (*_SCHEDULER_KEYS, *TEMPLATE_KEYS) if uses_scheduler else ()
    config = inference_config(model, keys, (*HOST_KEYS, *scheduler_keys))
    from maxdeck.engine.infer.on_hosts import inference_devices
    from maxdeck.engine.parallel import hosts

    with working("scoring"), inference_devices(config, [row._replace(where="") for row in rows], top) as devices:
        results = _scheduled(config, devices, rows, top) if uses_scheduler else _in_batches(config, devices, rows)
    if not hosts.is_first():
        return
    if as_json:
        for result in results:
            print_json(result)
    else:
        print_scores(results)


def _rows(text: str | None, prompt: str | None, candidates: list[str], input_file: str | None) -> list[_Row]:
    if candidates and prompt is None:
        raise InputError('--candidate goes with --prompt TEXT. In a file, give each row its own "candidates".')
    if sum(each is not None for each in (text, prompt, input_file)) != 1:
        raise InputError("Give either --text TEXT, --prompt TEXT or --input FILE.jsonl.")
    if input_file is None:
        return [_Row("--text", text) if prompt is None else _Row("--prompt", prompt, True, candidates)]
    return [_file_row(where, row) for where, row in json_rows(input_file)]


def _file_row(where: str, row: dict[str, Any]) -> _Row:
    if "candidates" not in row:
        return _Row(where, row_content(where, row))
    if "prompt" not in row:
        raise InputError(f"{where} has candidates and no prompt, only: {short_list(row)}. Add the prompt.")
    return _Row(where, row["prompt"], True, row["candidates"])


def _as_user_turns(rows: list[_Row]) -> list[_Row]:
    if others := [row.where for row in rows if not (row.is_prompt and isinstance(row.content, str))]:
        raise InputError(f'{others[0]}: --chat needs --prompt TEXT, or rows with "candidates" and a text as "prompt".')
    return [row._replace(content=[{"role": "user", "content": row.content}]) for row in rows]


def _in_batches(config: "Config", devices: Sequence["Device"], rows: Sequence[_Row]) -> list[Result]:
    """Scores plain texts, which need no KV cache."""
    from maxdeck.engine.infer.loading import load_model, matmul_precision, tokenize_rows
    from maxdeck.engine.infer.score import score

    ids, _ = tokenize_rows(config, [(row.where, row.content) for row in rows])
    loaded = load_model(config, devices)
    with matmul_precision(config):
        return [{"token_logprobs": logprobs} for logprobs in score(loaded.model, loaded.arrays, ids)]


def _scheduled(config: "Config", devices: Sequence["Device"], rows: Sequence[_Row], top: int) -> list[Result]:
    """Scores rows of any kind with the scheduler."""
    from maxdeck.engine.infer.candidates import encode_choices
    from maxdeck.engine.infer.decoding import MAX_DEFAULT_SLOTS, length_for, open_decoder
    from maxdeck.engine.infer.loading import matmul_precision, model_tokenizer
    from maxdeck.engine.infer.ranking import Scorer, tokens_needed

    tokenizer = model_tokenizer(config)
    scorer = Scorer(config, tokenizer, top)
    looking_ahead = Scorer(config, tokenizer, top or DEFAULT_TOP_TOKENS)
    by_row = []
    for row in rows:
        candidates = row.candidates if row.is_prompt else []
        try:
            choices = encode_choices(row.content, candidates, tokenizer, config.model.vocab_size or 2**31)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from error
        own = scorer.candidate_requests(choices) if row.is_prompt else [scorer.text_request(choices.prompt)]
        if row.is_prompt and (top or not candidates):
            own.append(looking_ahead.next_token_request(choices.prompt or choices.context))
        by_row.append(own)
    requests = [request for own in by_row for request in own]
    length = length_for(config, tokens_needed(requests))
    decoding = open_decoder(config, devices, tokenizer, most_slots=min(MAX_DEFAULT_SLOTS, len(requests)), length=length)
    with matmul_precision(config):
        replies = decoding.scheduler.run(requests)
        return [_result(scorer, row, [*islice(replies, len(own))]) for row, own in zip(rows, by_row, strict=True)]


def _result(scorer: "Scorer", row: _Row, replies: Sequence["GenerationReply"]) -> Result:
    result: Result = {}
    last = replies[-1]
    if row.is_prompt:
        result["candidates"] = [*map(asdict, scorer.ranked(row.candidates, replies[: len(row.candidates)]))]
    else:
        result["token_logprobs"] = [each.logprob for each in last.prompt_tokens]
    if last.tokens and not row.is_prompt:
        result["tokens"] = [asdict(scorer.token(each.token, each.logprob)) for each in last.prompt_tokens]
        result["top_logprobs"] = [[*map(asdict, top)] for top in scorer.top_tokens(last.prompt_tokens)]
    if last.tokens:
        result["next_tokens"] = [*map(asdict, scorer.top_tokens(last.tokens)[0])]
    return result
