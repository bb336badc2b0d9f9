"""Declares the keys of LoRA."""

from typing import Annotated

from pydantic import Field

from maxdeck.engine.config.fields import (
    Count,
    Names,
    Positive,
    Section,
    Tag,
    key,
)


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
    lora_module_path: Names = key(
        (), "Adapt only the projections whose name matches one of these regular expressions.", Tag.OPTIMIZER_STATE
    )
    lora_restore_path: str = key("", "A LoRA run or a PEFT adapter to continue training.", Tag.INPUT)

    @property
    def scale(self) -> float:
        """Returns lora_alpha / lora_rank."""
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0
