"""MaxText's checkpoints: where their items lie, and which leaf is what in the trees of Linen, NNX and SFT."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.storage.buckets import entries, in_bucket
from maxdeck.engine.storage.hub import HuggingFaceModel
from maxdeck.engine.storage.orbax import COMMIT_FILE, METADATA_FILE, OrbaxItem
from maxdeck.engine.storage.staging import UNFINISHED

SETTINGS_FILE = "maxtext.yml"  # Beside the step's folder, with a config.json, in what `convert` writes.
LAYER_AXIS = 1
_WEIGHT_ITEMS, _OPTIMIZER_ITEM = ("items", "model_params", "default"), "optimizer_state"
_MOMENT = re.compile(r"(?:optimizer\.)?opt_state(?:\.\w+)*?\.(mu|nu)\.(?:params\.)?(.+)")
_SCANNED, _UNSCANNED = re.compile(r"decoder\.layers\.(\D.*)"), re.compile(r"decoder\.layers[_.](\d+)\.(.+)")


class Place(NamedTuple):
    item: OrbaxItem
    key: str
    layer: int | None  # Its index along LAYER_AXIS, in a scanned array.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.item.leaves[self.key].shape
        return shape if self.layer is None else shape[:LAYER_AXIS] + shape[LAYER_AXIS + 1 :]


def meaning(key: str) -> tuple[str, str]:
    """A leaf's group (weights, mu, nu, optimizer, or other) and its name within the group."""
    key = key.removesuffix(".value")
    if "rngs" in key.split(".") or key.startswith("nnx_aux.") or key in ("step", "optimizer.step"):
        return "other", key.removeprefix("optimizer.")
    if moment := _MOMENT.fullmatch(key):
        return moment[1], moment[2]
    if key.startswith(("opt_state.", "optimizer.")):
        return "optimizer", key
    return "weights", re.sub(r"^((params|model|base)\.)*", "", key)


def scanned_name(name: str) -> tuple[str, int] | None:
    """`decoder.layers_3.mlp.wo.kernel` is layer 3 of `decoder.layers.mlp.wo.kernel`."""
    layer = _UNSCANNED.fullmatch(name)
    return (f"decoder.layers.{layer[2]}", int(layer[1])) if layer else None


def layer_names(names: Iterable[str]) -> list[str]:
    """What tells the families apart: the names within a layer, other than the biases that a setting can add."""
    found = {layer[2] for name in names if (layer := _UNSCANNED.fullmatch(name))}
    return sorted(name for name in found if not name.endswith(".bias"))


@dataclass(frozen=True)
class MaxTextModel:
    """The last two fields are what the run was started with, which a checkpoint does not say."""

    name: str
    items: tuple[OrbaxItem, ...]
    step: int | None = None
    companions: HuggingFaceModel | None = None
    normalizes_logits: bool = False
    adam_decays: tuple[float, float] = (0.9, 0.95)

    @cached_property
    def groups(self) -> dict[str, dict[str, Place]]:
        """Each group's tensors by their unscanned names, however they are stored."""
        groups: dict[str, dict[str, Place]] = {"weights": {}}
        for item in self.items:
            for key, leaf in item.leaves.items():
                group, name = meaning(key)
                places = groups.setdefault(group, {})
                if (inner := _SCANNED.fullmatch(name)) and group != "other" and len(leaf.shape) > LAYER_AXIS:
                    layers = range(leaf.shape[LAYER_AXIS])
                    places |= {f"decoder.layers_{n}.{inner[1]}": Place(item, key, n) for n in layers}
                else:
                    places[_UNSCANNED.sub(r"decoder.layers_\1.\2", name)] = Place(item, key, None)
        return groups

    @property
    def has_corrected_moments(self) -> bool:
        """`adam_pax` keeps Adam's bias correction inside its moments, and its state outside a chain."""
        return any("opt_state.mu." in place.key for place in self.groups.get("mu", {}).values())

    def sizes(self) -> dict[str, Any]:
        """The shape keys that the stored shapes settle."""
        shapes = {name: place.shape for name, place in self.groups["weights"].items()}

        def size(axis: int, *names: str) -> int | None:
            found = (shapes.get(name) or shapes.get(f"decoder.layers_0.{name}") for name in names)
            return next((shape[axis] for shape in found if shape and len(shape) > 1), None)

        fused = "self_attention.qkv_proj.kernel"
        sizes = {
            "base_emb_dim": size(1, "token_embedder.embedding"),
            "base_mlp_dim": size(0, "mlp.wo.kernel"),
            "base_num_decoder_layers": len({layer[1] for layer in map(scanned_name, shapes) if layer}) or None,
            "base_num_query_heads": size(-2, "self_attention.query.kernel", fused),
            "base_num_kv_heads": size(-2, "self_attention.key.kernel", fused),
            "head_dim": size(-1, "self_attention.query.kernel", fused),
            "vocab_size": size(0, "token_embedder.embedding"),
            "logits_via_embedding": "decoder.logits_dense.kernel" not in shapes,
            "trainable_position_size": size(0, "decoder.position_embedder.embedding"),
        }
        return {key: value for key, value in sizes.items() if value is not None}

    def architecture(self) -> dict[str, Any]:
        """Empty, unless `convert` wrote it."""
        return self.companions.architecture() if self.companions else {}

    def stop_ids(self) -> list[int]:
        return self.companions.stop_ids() if self.companions else []


def find_maxtext(name: str, path: Path, steps: list[Path]) -> MaxTextModel | None:
    """`path` is a run whose numbered folders are `steps`, or a step, or an item."""
    if not steps:
        is_item = METADATA_FILE in entries(path)
        if is_item and path.name not in (*_WEIGHT_ITEMS, _OPTIMIZER_ITEM):
            return MaxTextModel(name, (OrbaxItem(path),))
        steps = [path.parent if is_item else path]
    unfinished = None
    for step in steps:
        inside = entries(step)
        items = [step / item for item in (*_WEIGHT_ITEMS, _OPTIMIZER_ITEM) if inside.get(item)]
        if not items or not any(mark in {*inside, *entries(items[0])} for mark in (METADATA_FILE, "ocdbt.process_0")):
            continue
        if is_finished(step, steps):
            beside = entries(step.parent)
            companions = HuggingFaceModel(name, step.parent) if {SETTINGS_FILE, "config.json"} <= {*beside} else None
            number = int(step.name) if step.name.isdecimal() else None
            if UNFINISHED not in beside:
                return MaxTextModel(name, tuple(map(OrbaxItem, items)), number, companions)
        unfinished = step
    if unfinished:
        raise InputError(f"{unfinished} was never finished: it has no {COMMIT_FILE}. Use an earlier checkpoint.")
    return None


def is_finished(step: Path, steps: list[Path]) -> bool:
    """In a bucket Orbax writes in place and marks the end. On a disk it renames, and older versions left no mark."""
    if ".orbax-checkpoint-tmp" in step.name:
        return False
    if any(COMMIT_FILE in entries(folder) for folder in (step, *(step / item for item in _WEIGHT_ITEMS))):
        return True
    return not in_bucket(step) and not any(COMMIT_FILE in entries(other) for other in steps)
