"""Defines `maxdeck generate`."""

import math
import sys
from typing import Annotated, Any

import typer

from maxdeck.cli.media import Images, Sounds, Videos, attached, with_towers_for
from maxdeck.cli.models import Model, Overrides, keys_of
from maxdeck.cli.output import JsonFlag, print_json, print_table, say
from maxdeck.cli.sampling import MinP, RepetitionPenalty, Seed, Temperature, TopK, TopP, check_sampling
from maxdeck.cli.video import generate_video
from maxdeck.cli.waiting import working
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.infer.model_config import DECODER_KEYS, MEDIA_KEYS, use_config
from maxdeck.engine.notices import notice

Input = Annotated[
    str | None, typer.Option("--input", metavar="FILE.jsonl", help='Rows of {"text": ...} or {"input_ids": [...]}.')
]
_HINT = "Text goes after --prompt or --text."


def generate(
    context: typer.Context,
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")] = None,
    input_file: Input = None,
    max_new_tokens: Annotated[int, typer.Option(min=0, max=2**20, help="The maximum number of new tokens.")] = 100,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = 0,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Continue past the end-of-text token.")] = False,
    as_json: JsonFlag = False,
    min_p: MinP = 0.0,
    repetition_penalty: RepetitionPenalty = 1.0,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")] = None,
    logprobs: Annotated[bool, typer.Option("--logprobs", help="With --json: each token's log-probability.")] = False,
    images: Images = None,
    videos: Videos = None,
    sounds: Sounds = None,
    output: Annotated[str | None, typer.Option(metavar="FILE", help="The .mp4 or .gif of a video model.")] = None,
) -> None:
    """Generate text, or a video, from a prompt.

    The model continues the prompt. With --image, --video or --audio, a model that has a chat template answers it.

    Examples:
      maxdeck generate openai-community/gpt2 --prompt "The capital of France is"
      # Sample from a run's latest checkpoint
      maxdeck generate mine --prompt "Once upon a time" --temperature 0.7
      # Ask about an image
      maxdeck generate Qwen/Qwen3-VL-2B-Instruct --image cat.jpg --prompt "What is this?"
    """
    from maxdeck.engine.config.video import SAMPLING_KEYS

    media = attached(image=images, video=videos, audio=sounds)
    if media and prompt is None:
        raise InputError("--image, --video and --audio go with --prompt TEXT. Give that, and no --input.")
    text_keys = (*DECODER_KEYS, *MEDIA_KEYS) if media else DECODER_KEYS
    used_keys = SAMPLING_KEYS if output else text_keys
    config = use_config(model, with_towers_for(media, keys_of(overrides, _HINT)), used_keys, takes_video=True)
    if config.is_video or output:
        generate_video(context, config, prompt, output, seed, as_json)
        return
    rows = _rows("--prompt", prompt, input_file)
    settings = (temperature, top_k, top_p, min_p, repetition_penalty)
    check_sampling(*settings, seed)
    if logprobs and not as_json:
        notice("--logprobs has no effect without --json.")
    from maxdeck.engine.parallel.devices import open_devices

    with working("generating"):
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.decoding import MOST_SLOTS, length_for, open_decoder
        from maxdeck.engine.infer.loading import matmul_precision, tokenize_rows, with_media
        from maxdeck.engine.infer.requests import Request
        from maxdeck.engine.infer.sampler import Sampling

        prompts, tokenizer = tokenize_rows(config, rows)
        prompts[0], _, placed = with_media(config, tokenizer, prompt or "", media) if media else (prompts[0], (), [])
        if empty := [where for (where, _), ids in zip(rows, prompts, strict=True) if not ids]:
            raise InputError(f"{empty[0]}: the prompt is empty. Give at least one token to continue from.")
        length = length_for(config, max(map(len, prompts)) + max_new_tokens - 1)
        decoding = open_decoder(config, devices, tokenizer, most_slots=min(MOST_SLOTS, len(prompts)), length=length)
        eos_ids = decoding.turn_end_ids if media else decoding.stop_ids
        common = max_new_tokens, Sampling(*settings), () if ignore_eos else eos_ids, stop or (), seed
        with matmul_precision(config):
            replies = list(
                decoding.scheduler.run(Request(ids, *common, n, media=placed) for n, ids in enumerate(prompts))
            )
    if drafted := sum(reply.drafted_tokens for reply in replies):
        notice(f"The model accepted {sum(reply.accepted_tokens for reply in replies)} of {drafted} drafted tokens.")
    for ids, reply in zip(prompts, replies, strict=True):
        if as_json:
            scores = {"token_logprobs": [each.logprob for each in reply.tokens]} if logprobs else {}
            print_json({"output_ids": reply.ids, "text": reply.text if tokenizer else None, **scores})
        else:
            say(tokenizer.decode(() if media else ids) + reply.text if tokenizer else " ".join(map(str, reply.ids)))


def score(
    model: Model,
    overrides: Overrides = None,
    text: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to score.")] = None,
    input_file: Input = None,
    as_json: JsonFlag = False,
) -> None:
    """Compute the loss, perplexity and token log-probabilities of texts.

    Examples:
      maxdeck score openai-community/gpt2 --text "The capital of France is Paris."
      # The log-probability of every token, one JSON line for each row
      maxdeck score mine --input texts.jsonl --json
    """
    config = use_config(model, keys_of(overrides, _HINT))
    rows = _rows("--text", text, input_file)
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


def _rows(flag: str, text: str | None, input_file: str | None) -> list[tuple[str, Any]]:
    """Returns each input row's location, for errors, with its text or token ids."""
    if (text is None) == (input_file is None):
        raise InputError(f"Give either {flag} TEXT or --input FILE.jsonl.")
    if input_file is None:
        return [(flag, text)]
    from pathlib import Path

    from maxdeck.engine.data.readers.formats import contents
    from maxdeck.engine.data.readers.spool import Spool
    from maxdeck.engine.data.readers.text_files import JsonLinesFile
    from maxdeck.engine.storage.files import local_path

    path = local_path(input_file)
    if input_file in ("-", "/dev/stdin"):
        span = Spool().hold(Path("stdin"), [sys.stdin.buffer.read()])
    elif path.is_file():
        span = Spool().open_text(path)
    else:
        raise InputError(f"--input {input_file} is not a file. Use - to read standard input.")
    rows = []
    for where, row in contents(JsonLinesFile(span, None, Spool())):
        field = next((name for name in ("input_ids", "text", "prompt") if name in row), None)
        if field is None:
            raise InputError(f"{where} has neither text nor input_ids, only: {some(row)}.")
        content = row[field]
        mask = row.get("attention_mask")
        if isinstance(content, list) and isinstance(mask, list):
            if len(mask) != len(content):
                raise InputError(f"{where} has {len(content)} ids and an attention_mask of {len(mask)}. Fix the row.")
            content = [token for token, is_real in zip(content, mask, strict=True) if is_real]
        rows.append((where, content))
    if not rows:
        raise InputError(f"{input_file} has no rows.")
    return rows
