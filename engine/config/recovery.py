"""The settings for steps that go wrong."""

from typing import Annotated

from pydantic import Field

from maxdeck.engine.config.fields import Int, Positive, Section, Tag, Whole, key


class RecoveryConfig(Section):
    defines_result = True

    skip_step_on_nan: bool = key(False, "A step whose loss or gradient is NaN or infinite changes nothing.")
    skip_step_on_spikes: bool = key(False, "The same for a step whose loss or gradient norm is far above the recent.")
    skip_step_interval: Annotated[Int, Field(ge=2, le=2**14)] = key(128, "How many steps count as recent.")
    skip_step_scaling_factor: Positive = key(6.0, "A spike is this many standard deviations above their mean.")
    max_skipped_steps: Whole | None = key(None, "Give up when more of the recent steps are skipped. Auto: an eighth.")
    max_rollbacks: Whole = key(0, "On giving up, go back to the last checkpoint with later data, this often in a run.")
    hang_timeout_seconds: Whole | None = key(
        None,
        "Write every thread's stack when a step takes longer; 0 never does. Auto: ten steps, and a minute or more.",
        Tag.SAME_RESULT,
    )

    @property
    def skips(self) -> bool:
        return self.skip_step_on_nan or self.skip_step_on_spikes

    @property
    def most_skipped(self) -> int:
        return max(1, self.skip_step_interval // 8) if self.max_skipped_steps is None else self.max_skipped_steps

    def unused_keys(self) -> list[str]:
        unread = {"skip_step_interval", "max_skipped_steps", "max_rollbacks"} if not self.skips else set()
        unread |= set() if self.skip_step_on_spikes else {"skip_step_scaling_factor"}
        return [*self.model_dump(include=unread, exclude_defaults=True)]
