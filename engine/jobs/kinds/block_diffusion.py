"""Defines block-diffusion training (arXiv:2503.09573), on text or on conversations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from maxdeck.engine.config.block_diffusion import BLOCK_DIFFUSION, read_blocks
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.kinds.sft import Sft

if TYPE_CHECKING:
    from maxdeck.engine.data.corpus import Corpus
    from maxdeck.engine.data.readers.paths import DataFile
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.objectives.objective import Objective


class BlockDiffusionJob(Sft):
    """Trains a model to fill in the masked tokens of each block. The model's own config selects this kind."""

    name = BLOCK_DIFFUSION
    title = "Block diffusion"
    switch = f"training_objective={BLOCK_DIFFUSION}"
    takes_custom_objective = False

    @property
    def is_selected(self) -> bool:
        """Returns whether the model is a block-diffusion model."""
        return self.config.model.architecture.get("training_objective") == BLOCK_DIFFUSION

    def problems(self) -> Iterator[str]:
        """Refuses z-loss."""
        if self.config.optimizer.z_loss_multiplier:
            yield "Block diffusion has no z-loss. Remove z_loss_multiplier."

    def open_corpus(self, paths: Sequence[DataFile], tokenizer: Tokenizer | None, min_pieces: int) -> Corpus:
        """Opens the files with each document padded to whole blocks."""
        from maxdeck.engine.data.block_diffusion import in_whole_blocks

        blocks = read_blocks(self.config.model.architecture)
        assert blocks
        corpus = super().open_corpus(paths, tokenizer, min_pieces)
        corpus.laid_out = partial(in_whole_blocks, blocks=blocks, eos_id=tokenizer.eos_id if tokenizer else None)
        return corpus

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the masked-token loss."""
        from maxdeck.engine.layers.attention.dispatch import require_whole_rows
        from maxdeck.engine.objectives.block_diffusion import BlockDiffusion

        blocks = model.shape.blocks
        length = self.config.data.max_target_length
        assert blocks and length
        if length % blocks.size:
            raise InputError(f"max_target_length={length} must be a multiple of causal_block_size={blocks.size}.")
        require_whole_rows(model.build)
        return BlockDiffusion(blocks, self.config.data.data_shuffle_seed)


KIND = BlockDiffusionJob
