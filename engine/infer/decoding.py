"""Sets up a stored model behind a scheduler, as the keys of the decode section ask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from maxdeck.engine.config.architecture import context_length
from maxdeck.engine.config.block_diffusion import read_blocks
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.schema import Config, DecodeConfig
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, have_same_tokens
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.infer.block_diffusion import BlockDiffusionScheduler, UnmaskingSchedule, slot_length_for
from maxdeck.engine.infer.generate import check_length, rounded_length
from maxdeck.engine.infer.loading import LoadedModel, load_model, model_tokenizer
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import CHUNK_TOKENS, PAGE_SIZE, Slots, cache_size
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.models.common.compute_options import device_memory_bytes
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.text import size

MAX_DEFAULT_SLOTS = 128
ACCELERATOR_CHUNK_TOKENS = 2048
_CPU_CACHE_SHARE = 1 / 16  # Other programs need the host's memory too.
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
    """Returns the most tokens that a request may have."""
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
    adapters: Sequence[StoredModel] = (),
) -> Decoding:
    """Loads the model and makes its scheduler. A caller that knows its requests gives `most_slots` and `length`."""
    models = load_models(config, devices, tokenizer, adapters)
    scheduler = scheduler_for(config, models, tokenizer, most_slots, length or slot_length(config))
    return Decoding(scheduler, models[0].stop_ids)


def load_models(
    config: Config, devices: Sequence[jax.Device], tokenizer: Tokenizer | None, adapters: Sequence[StoredModel] = ()
) -> list[LoadedModel]:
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
    loaded = load_model(config, devices, adapters=adapters)
    return [loaded, *([load_model(draft, devices, loaded.model.build.layout)] if draft else [])]


def scheduler_for(
    config: Config,
    models: Sequence[LoadedModel],
    tokenizer: Tokenizer | None,
    most_slots: int,
    length: int,
    *,
    keeps_routes: bool = False,
) -> Scheduler:
    """Returns a scheduler over a new KV cache."""
    settings = config.decode
    speculative_tokens = _speculative_tokens(config)
    model = models[0].model
    for each in models:
        check_length(each.model, length)
    length = slot_length_for(model, length)
    is_cpu = model.build.layout.platform == "cpu"
    chunk = settings.prefill_chunk_size or (CHUNK_TOKENS if is_cpu else ACCELERATOR_CHUNK_TOKENS)
    count, tokens = cache_capacity(settings, models, most_slots, length, chunk)
    drafts_by_mtp = bool(speculative_tokens) and len(models) == 1
    options: dict[str, Any] = {"tokens": tokens, "chunk_tokens": chunk, "in_int8": settings.quantize_kvcache}
    options["takes_drafts"] = bool(speculative_tokens)
    keeps = {"keeps_hidden": drafts_by_mtp, "keeps_routes": keeps_routes}
    slots = Slots(model, models[0].arrays, count, length, bank_size=models[0].bank_size, **keeps | options)
    if model.shape.blocks:
        pace = UnmaskingSchedule(settings.denoising_passes, settings.denoising_threshold)
        return BlockDiffusionScheduler(slots, tokenizer, pace=pace)
    drafter = None
    if speculative_tokens:
        own = Slots(models[-1].model, models[-1].arrays, count, length, of_predictor=drafts_by_mtp, **options)
        drafter = Drafter(own, speculative_tokens, slots if drafts_by_mtp else None)
    return Scheduler(slots, tokenizer, shares_prefixes=settings.enable_prefix_caching is not False, drafter=drafter)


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


def cache_capacity(
    settings: DecodeConfig, models: Sequence[LoadedModel], most_slots: int, length: int, chunk: int
) -> tuple[int, int]:
    """Returns the cache's slots and tokens. By default it takes at most half of the memory that the weights leave."""
    layout = models[0].model.build.layout
    shards = layout.ways("batch")

    def device_bytes(structs: Any) -> int:
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(structs))

    def cache_bytes(slots: int, pages: int) -> int:
        sizes = (cache_size(x.model, slots, length, pages, chunk, in_int8=settings.quantize_kvcache) for x in models)
        return device_bytes([each.model.layers.stored_caches(size) for each, size in zip(models, sizes, strict=True)])

    memory = min(hosts.exchange(device_memory_bytes(layout), topic="memory").values())  # All must choose alike.
    free = max(0, memory - device_bytes([each.arrays for each in models]))
    budget = min(free / 2, memory * _CPU_CACHE_SHARE) if layout.platform == "cpu" else free / 2
    slot_bytes = cache_bytes(1, 0)  # Ring buffers and recurrent states.
    page_bytes = cache_bytes(0, 1)
    whole = -(-length // PAGE_SIZE)  # The pages of a sequence that fills the context.
    # Few requests fill the context, so there are slots for as many as use an eighth of it.
    fitting = int(budget // max(1, slot_bytes + page_bytes * -(-whole // 8)))
    count = settings.decode_slots or min(most_slots, shards * max(1, fitting))
    slots = -(-count // shards)
    pages = min(slots * whole, int((budget - slots * slot_bytes) // max(1, page_bytes)))
    if settings.kv_cache_tokens:
        pages = -(-settings.kv_cache_tokens // (shards * PAGE_SIZE))
        if pages < whole:
            raise InputError(
                f"kv_cache_tokens={settings.kv_cache_tokens} cannot hold a request of {length} tokens. "
                f"Set it to at least {shards * whole * PAGE_SIZE}, or use a shorter context."
            )
    pages = max(pages, whole)
    tokens = shards * pages * PAGE_SIZE
    if (total := slots * slot_bytes + pages * page_bytes) > free:
        raise InputError(
            f"The cache for {count} requests and {tokens} tokens needs {size(total)} a device, and the weights leave "
            f"{size(free)}. Lower kv_cache_tokens, decode_slots or max_target_length, or set quantize_kvcache."
        )
    return count, tokens
