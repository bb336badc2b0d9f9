"""Declares the keys of LoRA."""

import math
from typing import Annotated

from pydantic import Field

from maxdeck.engine.config.fields import (
    BelowOne,
    Count,
    Names,
    Positive,
    Section,
    Tag,
    key,
)

LEARNING_RATE_FACTOR = 10  # An adapter's best rate is about ten times that of training all the weights.
_HIGHEST_DEFAULT_RATE = 3e-4


def lora_learning_rate(default: float) -> float:
    """Returns the learning rate that suits LoRA, in a job whose default is for training all the weights."""
    return max(default, min(float(f"{LEARNING_RATE_FACTOR * default:.6g}"), _HIGHEST_DEFAULT_RATE))


class LoraConfig(Section):
    """Holds the adapter's rank, scale and target modules."""

    defines_result = True

    enable_lora: bool = key(
        False, "Freeze the weights, and train a low-rank adapter (LoRA) on the projections.", Tag.OPTIMIZER_STATE
    )
    lora_rank: Annotated[Count, Field(le=4096)] = key(16, "The adapter's rank.", Tag.OPTIMIZER_STATE)
    lora_alpha: Positive | None = key(
        None, "The adapter's output is scaled by lora_alpha / lora_rank. Auto: twice the rank.", Tag.OPTIMIZER_STATE
    )
    use_rslora: bool = key(
        False, "Rank-stabilized LoRA: divide lora_alpha by the square root of the rank.", Tag.OPTIMIZER_STATE
    )
    use_dora: bool = key(
        False, "Weight-decomposed LoRA (DoRA): also train the magnitude of each output's weights.", Tag.OPTIMIZER_STATE
    )
    lora_dropout: BelowOne = key(0.0, "The share of the adapter's inputs that dropout zeroes in training.")
    lora_module_path: Names = key(
        (), "Adapt only the projections whose name matches one of these regular expressions.", Tag.OPTIMIZER_STATE
    )
    lora_restore_path: str = key("", "A LoRA run or a PEFT adapter to continue training.", Tag.INPUT)

    @property
    def scale(self) -> float:
        """Returns the factor on the adapter's output."""
        alpha = self.lora_alpha or 2 * self.lora_rank
        return alpha / (math.sqrt(self.lora_rank) if self.use_rslora else self.lora_rank)
