"""Reads the settings of block diffusion (arXiv:2503.09573), which are in the model's config and so travel with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError

BLOCK_KEYS = ("training_objective", "causal_block_size", "block_diffusion_mask_id")
BLOCK_DIFFUSION = "block_diffusion"
DEFAULT_SIZE = 32
LARGEST_SIZE = 256
NO_SCORES = "A block-diffusion model does not score a token by those before it. Its run's eval_loss bounds the loss."


class Blocks(NamedTuple):
    """Holds a block-diffusion model's block size and mask token."""

    size: int
    mask_id: int


def read_blocks(architecture: Mapping[str, Any]) -> Blocks | None:
    """Returns the block-diffusion settings, or None for an ordinary causal model."""
    objective, size, mask_id = (architecture.get(name) for name in BLOCK_KEYS)
    if objective in (None, "causal_lm"):
        return None
    if objective != BLOCK_DIFFUSION:
        raise InputError(f"training_objective={objective} is not supported. Use causal_lm or {BLOCK_DIFFUSION}.")
    size = DEFAULT_SIZE if size is None else size
    vocabulary = architecture.get("vocab_size", 2**31)
    if type(size) is not int or not 0 < size <= LARGEST_SIZE:
        raise InputError(f"causal_block_size={size} should be a whole number from 1 to {LARGEST_SIZE}.")
    if type(mask_id) is not int or not 0 <= mask_id < vocabulary:
        raise InputError(
            f"Block diffusion needs block_diffusion_mask_id: a token id below {vocabulary:,} that the data never holds."
        )
    return Blocks(size, mask_id)
