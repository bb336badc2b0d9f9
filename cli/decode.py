"""Defines `maxdeck decode`, the counterpart of MaxText's decode script."""

from typing import TYPE_CHECKING

from maxdeck.cli.options import JobArguments, JsonFlag, read_attachments
from maxdeck.cli.output import print_json, say
from maxdeck.cli.progress import working
from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config, DecodeConfig
    from maxdeck.engine.data.chat.attachments import Attachment


def decode(arguments: JobArguments = None, as_json: JsonFlag = False) -> None:
    """Generate text with MaxText's decode keys and a job's config.

    It continues the text in prompt=. It adds max_target_length - max_prefill_predict_length tokens, or stops at the
    end-of-text token.

    Examples:
      maxdeck decode load_parameters_path=openai-community/gpt2 prompt="I love to" max_prefill_predict_length=16 \
        max_target_length=48
    """
    config = _config(arguments or [])
    settings = config.decode
    prompt = config.run.prompt
    temperature, top_k, top_p = _sampling(settings)
    from maxdeck.engine.infer.on_hosts import inference_devices
    from maxdeck.engine.parallel import hosts

    with working("generating"), inference_devices(config, prompt, config.run.init_weights_seed) as devices:
        from maxdeck.engine.infer.decoding import open_decoder, slot_length
        from maxdeck.engine.infer.loading import matmul_precision, tokenize_rows, with_media
        from maxdeck.engine.infer.requests import GenerationRequest
        from maxdeck.engine.infer.sampler import Sampling

        ((ids,), tokenizer) = tokenize_rows(config, [("prompt", prompt)])
        prefill_length = settings.max_prefill_predict_length
        length = slot_length(config)
        media = _attached(settings)
        ids, _, placed = with_media(config, tokenizer, prompt, media, prefill_length) if media else (ids, (), [])
        if not len(ids) <= prefill_length < length:
            raise InputError(
                f"max_prefill_predict_length={prefill_length} should be at least the prompt's {len(ids)} tokens, "
                f"and below max_target_length={length}."
            )
        decoding = open_decoder(config, devices, tokenizer, most_slots=1)
        sampling = Sampling(temperature, top_k, top_p)
        seed = config.run.init_weights_seed
        with matmul_precision(config):
            ends = decoding.turn_end_ids if media else decoding.stop_ids
            (reply,) = decoding.scheduler.run(
                [GenerationRequest(ids, length - prefill_length, sampling, ends, seed=seed, media=placed)]
            )
    if not hosts.is_first():
        return
    if as_json:
        print_json({"output_ids": reply.ids, "text": reply.text})
    else:
        say(f"Input `{prompt}` -> `{reply.text}`")


def _config(arguments: list[str]) -> "Config":
    """Loads the config. Like a resumed job, it prefers the run's own checkpoint to the run's initial weights."""
    from maxdeck.engine.config.load import merge_settings, named_run_model
    from maxdeck.engine.config.sources import find_config, read_config, split_arguments

    name, keys = split_arguments(arguments)
    from_file = read_config(find_config(name)) if name else {}
    run_keys = {key: value for key, value in (from_file | keys).items() if key in ("run_name", "base_output_directory")}
    run = None if "load_parameters_path" in keys else named_run_model(merge_settings({}, run_keys))
    if run:
        notice(f"Using the newest checkpoint of {run.name}.")
        keys["load_parameters_path"] = run.name
    has_media = any((from_file | keys).get(f"{kind}_path") for kind in ("image", "video", "audio"))
    config = merge_settings(from_file, {"use_multimodal": True} | keys if has_media else keys)
    if not (weights := config.model.load_parameters_path or config.checkpoint.load_full_state_path):
        raise InputError("There are no weights to decode with. Set load_parameters_path, or a trained run's run_name.")
    return config.updated(load_parameters_path=weights).require_language_model("This command")


def _attached(settings: "DecodeConfig") -> list["Attachment"]:
    return read_attachments(image=settings.image_path, video=settings.video_path, audio=settings.audio_path)


def _sampling(settings: "DecodeConfig") -> tuple[float, int, float]:
    strategy = settings.decode_sampling_strategy
    top_k = settings.decode_sampling_top_k if strategy in ("topk", "composite") else None
    top_p = settings.decode_sampling_nucleus_p if strategy in ("nucleus", "composite") else None
    if top_k == 0 or (top_p is not None and top_p < 0):
        key = "decode_sampling_top_k above 0" if top_k == 0 else "decode_sampling_nucleus_p from 0 to 1"
        raise InputError(f"decode_sampling_strategy={strategy} needs {key}.")
    is_greedy = strategy == "greedy"
    temperature = settings.decode_sampling_temperature
    unused = {
        "temperature": is_greedy and temperature != 1,
        "top_k": top_k is None and settings.decode_sampling_top_k > 0,
        "nucleus_p": top_p is None and settings.decode_sampling_nucleus_p >= 0,
    }
    for name in filter(unused.get, unused):
        notice(f"decode_sampling_{name} has no effect with decode_sampling_strategy={strategy}.")
    return 0 if is_greedy else temperature, top_k or 0, 1 if top_p is None else top_p
