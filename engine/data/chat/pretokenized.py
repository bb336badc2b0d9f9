"""Reads rows that hold token ids, with the masks that transformers and TRL store beside them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from maxdeck.engine.data.chat.fields import nested, normalized

TOKEN_FIELD = "input_ids"
IGNORED_LABEL = -100
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
MASK_FIELDS = ("attention_mask", "labels", *LOSS_MASKS)


def masks_in(row: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Returns a row's masks by its own field names. A `labels` that is not a list is a class, and no mask."""
    found = {name: nested(value) for name, value in row.items() if normalized(name) in MASK_FIELDS}
    return {name: value for name, value in found.items() if isinstance(value, list)}


def with_masks(ids: Any, masks: Mapping[str, list[Any]]) -> np.ndarray:
    """Returns the ids without padding, as [tokens, 2] with their loss weights. A bad mask raises a ValueError."""
    ids = np.array(ids, np.int32)
    is_real, is_learned = np.ones((2, len(ids)), bool)
    for name, values in masks.items():
        if len(values) != len(ids) or not {*map(type, values)} <= {int, bool, float}:
            raise ValueError(f"{name} should hold one number for each of the {len(ids)} ids. Fix the row")
        mask = np.array(values)
        if normalized(name) == "attention_mask":
            is_real = mask != 0
        elif normalized(name) in LOSS_MASKS:
            is_learned &= mask != 0
        else:
            is_learned &= mask != IGNORED_LABEL
    for name, labels in masks.items():
        if normalized(name) == "labels" and (np.array(labels) != ids)[is_real & is_learned].any():
            raise ValueError(
                f"{name} should equal {TOKEN_FIELD} wherever it is not {IGNORED_LABEL}, without a shift. Fix the row, "
                f"or set ignored_columns={name}"
            )
    return np.stack([ids, is_learned], 1).astype(np.int32)[is_real]
