"""Decides where an epoch of a data set continues when the data has changed since the checkpoint."""

from collections.abc import Mapping
from typing import Any, Literal

from maxdeck.engine.data.corpus import TextCorpus
from maxdeck.engine.data.loader.shards import Shards
from maxdeck.engine.data.readers.paths import format_of
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.digests import method_of

Continuation = Literal["same place", "start of shard", "start of epoch"]
_EDITED_SHARE = 0.1  # If more of the sampled documents differ, the data counts as reordered or replaced.


def is_unchanged(stored: Mapping[str, Any], shards: Shards) -> bool:
    """Compares the data with a stored position. One that has no digest is compared by the files' sizes."""
    if "digest" in stored:
        return stored["digest"] == shards.digest
    # Such a position measured only some columns of a table of conversations, so its fingerprint tells nothing.
    has_tables = any(format_of(path) in ("parquet", "arrow") for path in shards.files)
    is_measured_otherwise = has_tables and len(shards) == 1 and not isinstance(shards.first, TextCorpus)
    return stored["fingerprint"] == shards.fingerprint or is_measured_otherwise


def continuation(stored: Mapping[str, Any], shards: Shards, *, read_in_order: int | None = None) -> Continuation:
    """Compares the data with the `Shards.signature` in a stored position, and tells the user of any change.

    `read_in_order` is how many documents have been read, if they are not shuffled.
    """
    if is_unchanged(stored, shards):
        return "same place"
    has_same_sizes = stored["fingerprint"] == shards.fingerprint
    is_streamed = len(shards) > 1
    has_same_count = stored.get("count") == shards.count and stored.get("is_streamed") == is_streamed
    sample = stored.get("sample", [])
    if not has_same_count:
        is_comparable = read_in_order is not None and not is_streamed and not stored.get("is_streamed")
        sample = [pair for pair in sample if pair[0] < (read_in_order or 0)] if is_comparable else []
    current = {index: shards.checksum(index) for index, _ in sample}
    differing = [index for index, checksum in sample if current[index] != checksum]
    if sample and not differing and has_same_sizes and method_of(stored["digest"]) != method_of(shards.digest):
        return "same place"  # The files have been copied to another kind of store.

    changed = f"{shards.name} has changed since the checkpoint"
    is_reordered = not is_streamed and any(current[index] in {old for _, old in sample} for index in differing)
    # A document that is removed shifts all later ones, so then not even one may differ.
    tolerated = max(1, _EDITED_SHARE * len(sample)) if has_same_count and len(sample) > 1 else 0
    if not sample or is_reordered or len(differing) > tolerated:
        notice(
            f"{changed}, and its documents are not in their old places. The current epoch starts again from "
            "the beginning, so documents already seen in this epoch are seen again. Any held-out part is drawn anew."
        )
        return "start of epoch"
    if is_streamed:
        notice(f"{changed}. Shards that this epoch has finished are not read again; those under way start again.")
        return "start of shard"
    notice(
        f"{changed}. {len(sample) - len(differing)} of {len(sample)} sampled documents are unchanged and in their old "
        "places, so the epoch continues where it was. An edited document that it has passed is seen in the next epoch."
    )
    return "same place"
