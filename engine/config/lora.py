"""The sections of the config for LoRA, preferences, distillation and RL."""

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
    defines_result = True

    enable_lora: bool = key(
        False, "Freeze the weights, and train a low-rank change to the projections.", Tag.OPTIMIZER_STATE
    )
    lora_rank: Annotated[Count, Field(le=4096)] = key(16, "The rank of that change.", Tag.OPTIMIZER_STATE)
    lora_alpha: Positive | None = key(None, "It is scaled by alpha / rank. Auto: twice the rank.", Tag.OPTIMIZER_STATE)
    lora_module_path: Names = key(
        (), "Adapt only projections whose name holds one of these regular expressions.", Tag.OPTIMIZER_STATE
    )
    lora_restore_path: str = key("", "A LoRA run or a PEFT adapter to go on training.", Tag.INPUT)

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0
