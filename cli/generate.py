"""Defines `maxdeck generate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from maxdeck.cli.options import (
    TEXT_HINT,
    AudioFiles,
    Images,
    InputFile,
    JsonFlag,
    MinP,
    Model,
    Overrides,
    RepetitionPenalty,
    Seed,
    Temperature,
    TopK,
    TopP,
    Videos,
    check_sampling,
    input_rows,
    parse_overrides,
    read_attachments,
    with_multimodal_for,
)
from maxdeck.cli.output import print_json, say
from maxdeck.cli.progress import counted, working
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.infer.model_config import HOST_KEYS, MEDIA_KEYS, decoder_keys, inference_config
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config

_USED_PARAMETERS = ("model", "overrides", "prompt", "output", "seed", "as_json")


def _generate_video(
    context: typer.Context, config: "Config", prompt: str | None, output: str | None, seed: int, as_json: bool
) -> None:
    """Generates a video from a prompt and writes it, with a notice for flags that only apply to text."""
    from maxdeck.engine.data.media.video_files import require_writable, write_video
    from maxdeck.engine.parallel.devices import open_devices

    if config.is_language_model:
        raise InputError(
            f"--output is for video models, and {config.model.load_parameters_path} is not one. Remove it."
        )
    if prompt is None or not output:
        raise InputError('This model makes videos. Give it --prompt "A cat." and --output clip.mp4, or clip.gif.')
    require_writable(output)
    others = (
        flag for flag in context.command.params if flag.name not in _USED_PARAMETERS and flag.name in context.params
    )
    if unused := [
        flag.opts[0] for flag in others if (context.params[str(flag.name)] or None) != (flag.default or None)
    ]:
        notice(f"These flags have no effect on a video model: {short_list(unused)}.")
    with counted("opening") as show:
        devices = open_devices(config.hardware)
        from maxdeck.engine.infer.loading import matmul_precision
        from maxdeck.engine.infer.video import VideoGenerator

        maker = VideoGenerator(config, devices)
        with matmul_precision(config):
            (frames,) = maker.frames(prompt, maker.noise(seed), show)
    fps = maker.video.video_fps
    write_video(output, frames, fps)
    count, height, width, _ = frames.shape
    if as_json:
        print_json({"path": output, "frames": count, "height": height, "width": width, "fps": fps})
    else:
        say(f"Wrote {output}: {count} frames of {width} x {height}, at {fps:g} frames per second.")


def generate(
    context: typer.Context,
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="The text to continue.")] = None,
    input_file: InputFile = None,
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
    sounds: AudioFiles = None,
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

    media = read_attachments(image=images, video=videos, audio=sounds)
    if media and prompt is None:
        raise InputError("--image, --video and --audio go with --prompt TEXT. Give that, and no --input.")
    text_keys = (*decoder_keys(), *HOST_KEYS, *(MEDIA_KEYS if media else ()))
    used_keys = SAMPLING_KEYS if output else text_keys
    config = inference_config(
        model, with_multimodal_for(media, parse_overrides(overrides, TEXT_HINT)), used_keys, takes_video=True
    )
    if not config.is_language_model or output:
        _generate_video(context, config, prompt, output, seed, as_json)
        return
    rows = input_rows("--prompt", prompt, input_file)
    settings = (temperature, top_k, top_p, min_p, repetition_penalty)
    check_sampling(*settings, seed)
    if logprobs and not as_json:
        notice("--logprobs has no effect without --json.")
    from maxdeck.engine.infer.on_hosts import inference_devices
    from maxdeck.engine.parallel import hosts

    given = [content for _, content in rows], media, max_new_tokens, settings, seed, ignore_eos, stop
    with working("generating"), inference_devices(config, *given) as devices:
        from maxdeck.engine.infer.decoding import MAX_DEFAULT_SLOTS, length_for, open_decoder
        from maxdeck.engine.infer.loading import matmul_precision, tokenize_rows, with_media
        from maxdeck.engine.infer.requests import GenerationRequest
        from maxdeck.engine.infer.sampler import Sampling

        prompts, tokenizer = tokenize_rows(config, rows)
        prompts[0], _, placed = with_media(config, tokenizer, prompt or "", media) if media else (prompts[0], (), [])
        if empty := [where for (where, _), ids in zip(rows, prompts, strict=True) if not ids]:
            raise InputError(f"{empty[0]}: the prompt is empty. Give at least one token to continue from.")
        length = length_for(config, max(map(len, prompts)) + max_new_tokens - 1)
        decoding = open_decoder(
            config, devices, tokenizer, most_slots=min(MAX_DEFAULT_SLOTS, len(prompts)), length=length
        )
        eos_ids = decoding.turn_end_ids if media else decoding.stop_ids
        common = max_new_tokens, Sampling(*settings), () if ignore_eos else eos_ids, stop or (), seed
        with matmul_precision(config):
            replies = list(
                decoding.scheduler.run(
                    GenerationRequest(ids, *common, n, media=placed) for n, ids in enumerate(prompts)
                )
            )
    if not hosts.is_first():
        return
    if drafted := sum(reply.drafted_tokens for reply in replies):
        notice(f"The model accepted {sum(reply.accepted_tokens for reply in replies)} of {drafted} drafted tokens.")
    for ids, reply in zip(prompts, replies, strict=True):
        if as_json:
            scores = {"token_logprobs": [each.logprob for each in reply.tokens]} if logprobs else {}
            print_json({"output_ids": reply.ids, "text": reply.text if tokenizer else None, **scores})
        else:
            say(tokenizer.decode(() if media else ids) + reply.text if tokenizer else " ".join(map(str, reply.ids)))
