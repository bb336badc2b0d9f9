"""A stored model behind a scheduler, as the keys of the decode section ask."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from maxdeck.engine.config.load import resolve
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.shape import context_length
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.drafts import Drafter
from maxdeck.engine.infer.generate import check_length, rounded_length
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.notices import notice
from maxdeck.engine.text import size
from maxdeck.engine.tools.choices import device_memory_bytes
from maxdeck.engine.tools.use import Loaded, load_model, model_tokenizer

MOST_SLOTS, USUAL_LENGTH, USUAL_DRAFT = 32, 2048, 3
_SHARED_WITH_DRAFT = {"base_output_directory", "dtype", "weight_dtype", "matmul_precision", "attention"}
_PROBE = "Two tokenizers, 12 345 ids:\n\t東京 🙂"


@dataclass(frozen=True)
class Decoding:
    """Drive the scheduler under `use.matmul_precision`."""

    scheduler: Scheduler
    stop_ids: list[int]

    @property
    def turn_end_ids(self) -> list[int]:
        """A model that was tuned to chat may name the end of a turn in its tokenizer alone."""
        eos = self.scheduler.tokenizer and self.scheduler.tokenizer.eos_id
        return sorted({*self.stop_ids, *([eos] if isinstance(eos, int) else [])})


def slot_length(config: Config) -> int:
    return config.data.max_target_length or min(USUAL_LENGTH, context_length(config.model.architecture) or USUAL_LENGTH)


def length_for(config: Config, tokens: int) -> int:
    """Rounded up, so that other prompts find their programs compiled."""
    limit = max(0, config.model.trainable_position_size or 0)
    return rounded_length(tokens, limit)


def open_decoder(
    config: Config,
    devices: Sequence[jax.Device],
    tokenizer: Tokenizer | None,
    *,
    most_slots: int = MOST_SLOTS,
    length: int | None = None,
) -> Decoding:
    """`most_slots` and `length` are for a caller that knows its requests."""
    settings, length = config.decode, length or slot_length(config)
    draft_config = _draft_config(config, tokenizer) if settings.draft_model_path else None
    guesses = settings.num_speculative_tokens
    guesses = USUAL_DRAFT * bool(draft_config) if guesses is None else guesses
    if draft_config and not guesses:
        notice("draft_model_path has no effect with num_speculative_tokens=0.")
    if guesses and not draft_config and not config.model.architecture.get("mtp_num_layers"):
        raise InputError("num_speculative_tokens needs draft_model_path, or a model trained with mtp_num_layers.")
    loaded = load_model(config, devices)
    draft = load_model(draft_config, devices, loaded.model.build.layout) if draft_config and guesses else None
    models, in_int8 = [loaded, *([draft] if draft else [])], settings.quantize_kvcache
    for each in models:
        check_length(each.model, length)
    count = _slots_with_room(models, settings.decode_slots, most_slots, length, in_int8)
    predicts = bool(guesses) and draft is None
    slots = Slots(loaded.model, loaded.arrays, count, length, in_int8=in_int8, keeps_hidden=predicts)
    drafter = None
    if guesses:
        own = Slots(models[-1].model, models[-1].arrays, count, length, in_int8=in_int8, of_predictor=predicts)
        drafter = Drafter(own, guesses, slots if predicts else None)
    chunk, shares = settings.prefill_chunk_size, settings.enable_prefix_caching is not False
    scheduler = Scheduler(slots, tokenizer, chunk_tokens=chunk, shares_prefixes=shares, drafter=drafter)
    return Decoding(scheduler, loaded.stop_ids)


def _draft_config(config: Config, tokenizer: Tokenizer | None) -> Config:
    path, shared = config.decode.draft_model_path, {n: x for n, x in config.flat().items() if n in _SHARED_WITH_DRAFT}
    token = config.model.hf_access_token.get_secret_value()
    draft = resolve({}, {**shared, "hf_access_token": token, "load_parameters_path": path})
    theirs = model_tokenizer(draft)
    if tokenizer and theirs and (theirs.size, theirs.encode(_PROBE)) != (tokenizer.size, tokenizer.encode(_PROBE)):
        raise InputError(f"draft_model_path={path} has another tokenizer. Take a smaller model of the same family.")
    return draft


def _slots_with_room(models: Sequence[Loaded], asked: int | None, most: int, length: int, in_int8: bool) -> int:
    """Half of what the weights leave is kept for the work of a call, unless the number was given."""
    layout = models[0].model.build.layout
    shards = layout.ways("batch")

    def bytes_of_slot(each: Loaded) -> int:
        empty = jax.jit(lambda: each.model.layers.empty_cache(shards, length, in_int8=in_int8))
        return empty.lower().compile().memory_analysis().output_size_in_bytes  # type: ignore[union-attr]

    weights = sum(x.addressable_shards[0].data.nbytes for each in models for x in jax.tree.leaves(each.arrays))
    free, needed = max(0, device_memory_bytes(layout) - weights), max(1, sum(map(bytes_of_slot, models)))
    count = asked or min(most, shards * max(1, int(free / 2 // needed)))
    if -(-count // shards) * needed > free:
        raise InputError(
            f"The cache for {count} requests of {length} tokens needs {size(-(-count // shards) * needed)} a device, "
            f"and the weights leave {size(free)}. Lower decode_slots or max_target_length, or set quantize_kvcache."
        )
    return count
