"""Sets up a stored model behind a scheduler, as the keys of the decode section ask."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.config.block_diffusion import read_blocks
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, have_same_tokens
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.infer.block_diffusion import BlockDiffusionScheduler, UnmaskingSchedule, slot_length_for
from maxdeck.engine.infer.generate import check_length, rounded_length
from maxdeck.engine.infer.loading import LoadedModel, load_model, model_tokenizer
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.models.common.compute_options import device_memory_bytes
from maxdeck.engine.notices import notice
from maxdeck.engine.text import size

MAX_DEFAULT_SLOTS = 32
DEFAULT_LENGTH = 2048
DEFAULT_SPECULATIVE_TOKENS = 3
_SHARED_WITH_DRAFT = {"base_output_directory", "dtype", "weight_dtype", "matmul_precision", "attention"}
_DENOISING_KEYS = {"denoising_passes", "denoising_threshold"}


@dataclass(frozen=True)
class Decoding:
    """Holds a scheduler and its model's stop tokens. Run the scheduler under `loading.matmul_precision`."""

    scheduler: Scheduler
    stop_ids: list[int]

    @property
    def turn_end_ids(self) -> list[int]:
        """Returns the tokens that end a chat turn."""
        return turn_ends(self.stop_ids, self.scheduler.tokenizer)


def turn_ends(stop_ids: Sequence[int], tokenizer: Tokenizer | None) -> list[int]:
    """Returns the stop tokens with the tokenizer's EOS, which is the only place where some chat models name theirs."""
    return sorted({*stop_ids, *([tokenizer.eos_id] if tokenizer and tokenizer.eos_id is not None else [])})


def slot_length(config: Config) -> int:
    """Returns the tokens that each request's KV cache holds."""
    return config.data.max_target_length or min(
        DEFAULT_LENGTH, context_length(config.model.architecture) or DEFAULT_LENGTH
    )


def length_for(config: Config, tokens: int) -> int:
    """Returns a cache length for so many tokens, rounded up so that other prompts reuse the compiled programs."""
    limit = max(0, config.model.trainable_position_size or 0)
    return rounded_length(tokens, limit)


def open_decoder(
    config: Config,
    devices: Sequence[jax.Device],
    tokenizer: Tokenizer | None,
    *,
    most_slots: int = MAX_DEFAULT_SLOTS,
    length: int | None = None,
) -> Decoding:
    """Loads the model and makes its scheduler. A caller that knows its requests gives `most_slots` and `length`."""
    models = load_models(config, devices, tokenizer)
    scheduler = scheduler_for(config, models, tokenizer, most_slots, length or slot_length(config))
    return Decoding(scheduler, models[0].stop_ids)


def load_models(config: Config, devices: Sequence[jax.Device], tokenizer: Tokenizer | None) -> list[LoadedModel]:
    """Loads the model, and then its draft model if it has one."""
    has_draft = bool(config.decode.draft_model_path)
    speculative_tokens = _speculative_tokens(config)
    if has_draft and not speculative_tokens:
        notice("draft_model_path has no effect with num_speculative_tokens=0.")
    if speculative_tokens and not has_draft and not config.model.architecture.get("mtp_num_layers"):
        raise InputError("num_speculative_tokens needs draft_model_path, or a model trained with mtp_num_layers.")
    draft = _draft_config(config, tokenizer) if has_draft and speculative_tokens else None
    if speculative_tokens and any(read_blocks(each.model.architecture) for each in (config, draft or config)):
        raise InputError("Block diffusion neither takes drafts nor makes them. Remove draft_model_path.")
    unread = {"enable_prefix_caching"} if read_blocks(config.model.architecture) else _DENOISING_KEYS
    if unused := config.decode.model_dump(include=unread, exclude_defaults=True):
        notice(f"These keys have no effect on this model: {short_list(unused)}.")
    loaded = load_model(config, devices)
    return [loaded, *([load_model(draft, devices, loaded.model.build.layout)] if draft else [])]


def scheduler_for(
    config: Config,
    models: Sequence[LoadedModel],
    tokenizer: Tokenizer | None,
    most_slots: int,
    length: int,
    *,
    keeps_routes: bool = False,
    is_long_lived: bool = False,
) -> Scheduler:
    """Returns a scheduler over a new KV cache. One that `is_long_lived` may compile more shapes to pad less."""
    settings = config.decode
    speculative_tokens = _speculative_tokens(config)
    in_int8 = config.decode.quantize_kvcache
    for each in models:
        check_length(each.model, length)
    length = slot_length_for(models[0].model, length)
    count = _slots_with_room(models, settings.decode_slots, most_slots, length, in_int8)
    drafts_by_mtp = bool(speculative_tokens) and len(models) == 1
    drafter = None
    kept = {"keeps_hidden": drafts_by_mtp, "keeps_routes": keeps_routes}
    # Padding costs a CPU as much as tokens do.
    base = 2 if is_long_lived and models[0].model.build.layout.platform == "cpu" else 4
    slots = Slots(models[0].model, models[0].arrays, count, length, in_int8=in_int8, row_base=base, **kept)
    if models[0].model.shape.blocks:
        pace = UnmaskingSchedule(settings.denoising_passes, settings.denoising_threshold)
        return BlockDiffusionScheduler(slots, tokenizer, chunk_tokens=settings.prefill_chunk_size, pace=pace)
    if speculative_tokens:
        own = Slots(models[-1].model, models[-1].arrays, count, length, in_int8=in_int8, of_predictor=drafts_by_mtp)
        drafter = Drafter(own, speculative_tokens, slots if drafts_by_mtp else None)
    chunk = settings.prefill_chunk_size
    shares = settings.enable_prefix_caching is not False
    return Scheduler(slots, tokenizer, chunk_tokens=chunk, shares_prefixes=shares, drafter=drafter)


def _speculative_tokens(config: Config) -> int:
    given = config.decode.num_speculative_tokens
    if given is not None:
        return given
    return DEFAULT_SPECULATIVE_TOKENS if config.decode.draft_model_path else 0


def _draft_config(config: Config, tokenizer: Tokenizer | None) -> Config:
    path = config.decode.draft_model_path
    shared = {n: x for n, x in config.flat().items() if n in _SHARED_WITH_DRAFT}
    token = config.model.hf_access_token.get_secret_value()
    draft = merge_settings({}, {**shared, "hf_access_token": token, "load_parameters_path": path})
    draft.require_language_model("Speculative decoding")
    theirs = model_tokenizer(draft)
    if tokenizer and theirs and not (theirs.size == tokenizer.size and have_same_tokens(theirs, tokenizer)):
        raise InputError(f"draft_model_path={path} has another tokenizer. Take a smaller model of the same family.")
    return draft


def _slots_with_room(models: Sequence[LoadedModel], asked: int | None, most: int, length: int, in_int8: bool) -> int:
    """Returns how many requests to decode together. By default their caches take half of what the weights leave."""
    layout = models[0].model.build.layout
    shards = layout.ways("batch")

    def bytes_of_slot(each: LoadedModel) -> int:
        empty = jax.jit(lambda: each.model.layers.empty_cache(shards, length, in_int8=in_int8))
        return empty.lower().compile().memory_analysis().output_size_in_bytes  # type: ignore[union-attr]

    weights = sum(x.addressable_shards[0].data.nbytes for each in models for x in jax.tree.leaves(each.arrays))
    free = max(0, device_memory_bytes(layout) - weights)
    needed = max(1, sum(map(bytes_of_slot, models)))
    count = asked or min(most, shards * max(1, int(free / 2 // needed)))
    if (total := -(-count // shards) * needed) > free:
        raise InputError(
            f"The cache for {count} requests of {length} tokens needs {size(total)} a device, and the weights leave "
            f"{size(free)}. Lower decode_slots or max_target_length, or set quantize_kvcache."
        )
    return count
