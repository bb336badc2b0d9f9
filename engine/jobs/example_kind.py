"""Defines the base of the job kinds whose loss is on whole sequences: DPO, KTO and reward modelling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from maxdeck.engine.config.job_kind import BatchShape
from maxdeck.engine.jobs.kinds.pretrain import Pretrain
from maxdeck.engine.plan.microbatches import most_microbatches

if TYPE_CHECKING:
    from maxdeck.engine.train.step import Trainer

_SEQUENCES_PER_ROW = 16  # In a row that an attention kernel reads without shared prefixes.
# Up to this length, attention is so small a part of a step that it pays to give it twice the rows for shared prompts.
_SHORT_SEQUENCE = 8192


class ExampleKind(Pretrain):
    """Counts its batch in examples, which the loader gives one to a row and `ExamplePacker` then packs."""

    is_next_token = False
    packs_documents = False
    reads_conversations = True

    @property
    def fills_microbatches(self) -> bool:
        """Returns whether pack_examples applies. An expert's capacity is counted in the tokens of a row."""
        config = self.config
        return config.batch.pack_examples and config.losses.capacity_factor <= 0 and not self.trains_on_media

    @property
    def _row_length(self) -> int:
        return self.trained_sequences * (self.config.data.max_target_length or 0)

    @property
    def _is_packed(self) -> bool:
        return self.fills_microbatches and self.config.batch.gradient_accumulation_steps > 1

    def pair_column_problems(self) -> Iterator[str]:
        """Refuses a single named column, which cannot hold a pair."""
        data = self.config.data
        for columns in (data.train_data_columns, data.eval_data_columns):
            if len(columns) == 1 and columns != ("text",):
                yield (
                    f"{self.title} reads two or three columns: optionally the prompt, then the chosen and the rejected "
                    "answer."
                )

    def default_microbatches(self, devices: int, platform: str) -> int:
        """Returns as many microbatches as still keep a device busy."""
        return most_microbatches(self.config.batch.global_batch_size or 0, self._row_length, devices, platform)

    def batch_shape(self, can_share_prefixes: bool) -> BatchShape:
        """Returns the shape of one side of the examples."""
        shape = super().batch_shape(False)
        if not (self._is_packed and can_share_prefixes and self.trained_sequences > 1):
            return shape
        return shape._replace(expanded_rows=2 if shape.length <= _SHORT_SEQUENCE else 1)

    def max_segments(self) -> int | None:
        """Returns the most sequences in a row."""
        return _SEQUENCES_PER_ROW if self._is_packed else super().max_segments()

    def batch_packer(self, trainer: Trainer) -> Callable[[Any], Any] | None:
        """Returns the packer of examples, if the step skips empty microbatches. Otherwise packing saves nothing."""
        from maxdeck.engine.data.loader.example_packing import ExamplePacker
        from maxdeck.engine.data.loader.shared_prefixes import RowShape

        if not trainer.skips_empty:
            return None
        model = trainer.model
        _, length, expanded_rows = self.batch_shape(model.can_share_prefixes)
        shape = RowShape(0, self._row_length, _SEQUENCES_PER_ROW)
        if expanded_rows:
            shape = shape._replace(
                sharing="mask" if model.can_mask_prefixes(self._row_length) else "expand",
                expanded=(self.trained_sequences * expanded_rows, length),
            )
        return ExamplePacker(shape, trainer.microbatches)
