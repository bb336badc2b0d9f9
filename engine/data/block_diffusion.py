"""Lays out documents for block diffusion training: in whole blocks, each token with its own weight."""

import numpy as np

from maxdeck.engine.config.block_diffusion import Blocks


def in_whole_blocks(document: np.ndarray, blocks: Blocks, eos_id: int | None) -> np.ndarray:
    """Pads a document to whole blocks, and returns it as [tokens, 2] with each token's weight.

    A shorter last block would give away where the document ends, which the sampler's blocks never do. A document that
    has ended is padded with its last token, and one that was truncated with masks. A row holds all of a document but
    its last token, and takes each weight from the next token: so one more token is added, and the weights shift by one.
    """
    if len(document) < 2:
        return document
    ids, weights = document.T if document.ndim > 1 else (document, np.ones_like(document))
    filler = ids[-1] if document.ndim > 1 or ids[-1] == eos_id else blocks.mask_id
    spare = -len(ids) % blocks.size
    return np.stack([np.pad(ids, (0, spare + 1), constant_values=filler), np.pad(weights, (1, spare))], 1)
