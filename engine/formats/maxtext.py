"""Finds MaxText's checkpoints, and interprets the leaves of their Linen, NNX and SFT trees."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.orbax import COMMIT_FILE, METADATA_FILE, OrbaxItem
from maxdeck.engine.storage.buckets import entries, in_bucket
from maxdeck.engine.storage.staging import UNFINISHED

SETTINGS_FILE = "maxtext.yml"  # Beside the step's folder, with a config.json, in what `convert` writes.
LAYER_AXIS = 1
_WEIGHT_ITEMS = ("items", "model_params", "default")
_OPTIMIZER_ITEM = "optimizer_state"
_MOMENT = re.compile(r"(?:optimizer\.)?opt_state(?:\.\w+)*?\.(mu|nu)\.(?:params\.)?(.+)")
# Buffers have no gradient. Training saves them beside the parameters, and the converter in separate collections.
_BUFFER = re.compile(r"(?:nnx_aux\.model|params\.[A-Z]\w*Var)\.(.+\.(?:gate\.bias|tid2eid))")
_UNSCANNED = re.compile(r"decoder\.layers[_.](\d+)\.(.+)")
# A stack of blocks or a single layer, then which layer of the block, if it has several, and then the weight.
_LAYER = re.compile(
    r"decoder\.(?P<stack>(?:dense_|moe_)?layers|scanned_blocks|layers_remainder)(?:[_.](?P<index>\d+))?\."
    r"(?:(?P<member>layers?_\d+|local_layers|global_layer)\.)?(?P<weight>.+)"
)
_STACKS = ("dense_layers", "layers", "moe_layers", "scanned_blocks", "layers_remainder")  # In the model's order.


class Scanning(NamedTuple):
    """Describes how MaxText stacks a family's layers: all as one, in blocks of `period`, or the dense ones apart."""

    period: int = 1
    member: str | None = "layers_"  # The prefix of a block's layers. None if the stack can be read but not written.
    has_remainder: bool = False
    dense_layers: int | None = None

    def serves(self, layers: int) -> bool:
        """Returns whether a model with this many layers can be written scanned."""
        return self.member is not None and layers >= self.period and (self.has_remainder or layers % self.period == 0)

    def stored_name(self, name: str, layers: int, is_scanned: bool) -> tuple[str, bool]:
        """Returns MaxText's name for an unscanned name, and whether the tensor is one layer of a stack."""
        if not (layer := _UNSCANNED.fullmatch(name)):
            return name, False
        index = int(layer[1])
        stack = "layers"
        if self.dense_layers is not None and index < self.dense_layers:
            stack = "dense_layers"
        elif self.dense_layers is not None:
            stack = "moe_layers"
            index -= self.dense_layers
        if not is_scanned:
            return f"decoder.{stack}_{index}.{layer[2]}", False
        is_left_over = index >= layers - layers % self.period
        member = f"{self.member}{index % self.period}." if self.period > 1 else ""
        suffix = "_remainder" if is_left_over else ""
        return f"decoder.{stack}{suffix}.{member}{layer[2]}", not is_left_over


class TensorLocation(NamedTuple):
    """Locates one unscanned tensor in a stored array."""

    item: OrbaxItem
    key: str
    layer: tuple[int, ...] = ()  # Its indices from `axis` on: a scan within a scan has two.

    @property
    def axis(self) -> int:
        """Returns the first layer axis of the stored array, if that is scanned."""
        return 0 if is_buffer(self.key) else LAYER_AXIS

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the tensor, without the layer axes."""
        shape = self.item.leaves[self.key].shape
        return shape[: self.axis] + shape[self.axis + len(self.layer) :]


def is_buffer(key: str) -> bool:
    """Returns whether a leaf is a buffer that no gradient updates, such as a router's bias."""
    return bool(_BUFFER.fullmatch(key))


def group_and_name(key: str) -> tuple[str, str]:
    """Returns a leaf's group (weights, mu, nu, optimizer, or other) and its name within the group."""
    key = key.removesuffix(".value")
    if buffer := _BUFFER.fullmatch(key):
        return "weights", buffer[1]
    if "rngs" in key.split(".") or key.startswith("nnx_aux.") or key in ("step", "optimizer.step"):
        return "other", key.removeprefix("optimizer.")
    if moment := _MOMENT.fullmatch(key):
        return moment[1], moment[2]
    if key.startswith(("opt_state.", "optimizer.")):
        return "optimizer", key
    return "weights", re.sub(r"^((params|model|base)\.)*", "", key)


def layer_of(name: str) -> int | None:
    """Returns the layer index in an unscanned name, or None if the tensor is in no layer."""
    layer = _UNSCANNED.fullmatch(name)
    return int(layer[1]) if layer else None


def _unscanned(places: dict[str, TensorLocation]) -> dict[str, TensorLocation]:
    """Names each layer's tensors `decoder.layers_N.*`, however they were stacked and grouped."""
    found = {}
    in_layers = []
    for name, place in places.items():
        if not (part := _LAYER.fullmatch(name)):
            found[name] = place
            continue
        member = part["member"] or ""
        is_stack = part["index"] is None and part["stack"] != "layers_remainder"
        stacked = ["block"] if is_stack else []  # What the array's layer axes count.
        if member == "local_layers":
            stacked.append("within")
        named = {"block": int(part["index"] or 0), "within": int(re.sub(r"\D", "", member) or 0)}
        for indices in itertools.product(*map(range, place.shape[place.axis :][: len(stacked)])):
            at = named | dict(zip(stacked, indices, strict=False))
            order = (_STACKS.index(part["stack"]), at["block"], member == "global_layer", at["within"])
            in_layers.append((order, part["weight"], place._replace(layer=indices)))
    numbers = {order: n for n, order in enumerate(sorted({order for order, _, _ in in_layers}))}
    return found | {f"decoder.layers_{numbers[order]}.{weight}": place for order, weight, place in in_layers}


def layer_names(names: Iterable[str]) -> list[str]:
    """Returns the names within a layer, which identify a family. Most biases are optional, and so left out."""
    found = {layer[2] for name in names if (layer := _UNSCANNED.fullmatch(name))}
    return sorted(name for name in found if not name.endswith(".bias") or name.endswith("query.bias"))


@dataclass(frozen=True)
class MaxTextModel:
    """Refers to one MaxText checkpoint.

    `normalizes_logits` and `adam_decays` are settings of the run, which its checkpoint does not record.
    """

    name: str
    items: tuple[OrbaxItem, ...]
    step: int | None = None
    companions: HuggingFaceModel | None = None
    normalizes_logits: bool = False
    adam_decays: tuple[float, float] = (0.9, 0.95)

    @cached_property
    def groups(self) -> dict[str, dict[str, TensorLocation]]:
        """Returns each group's tensors by their unscanned names, however they are stored."""
        groups: dict[str, dict[str, TensorLocation]] = {"weights": {}}
        for item in self.items:
            for key in sorted(item.leaves, key=is_buffer):  # A buffer overrides its stale copy in params.
                group, name = group_and_name(key)
                groups.setdefault(group, {})[name] = TensorLocation(item, key)
        return {group: places if group == "other" else _unscanned(places) for group, places in groups.items()}

    @property
    def has_corrected_moments(self) -> bool:
        """Returns whether the moments include Adam's bias correction, as `adam_pax`'s do.

        That optimizer is recognised by its state, which is not in an Optax chain.
        """
        return any("opt_state.mu." in place.key for place in self.groups.get("mu", {}).values())

    def sizes(self) -> dict[str, Any]:
        """Returns the config keys for the model's shape that the stored shapes determine."""
        shapes = {name: place.shape for name, place in self.groups["weights"].items()}

        def size(axis: int, *names: str) -> int | None:
            found = (shapes.get(name) or shapes.get(f"decoder.layers_0.{name}") for name in names)
            return next((shape[axis] for shape in found if shape and len(shape) > 1), None)

        fused = "self_attention.qkv_proj.kernel"
        sizes = {
            "base_emb_dim": size(1, "token_embedder.embedding"),
            "base_mlp_dim": size(0, "mlp.wo.kernel"),
            "base_num_decoder_layers": len(set(map(layer_of, shapes)) - {None}) or None,
            "base_num_query_heads": size(-2, "self_attention.query.kernel", fused),
            "base_num_kv_heads": size(-2, "self_attention.key.kernel", fused),
            "head_dim": size(-1, "self_attention.query.kernel", fused),
            "vocab_size": size(0, "token_embedder.embedding"),
            "logits_via_embedding": "decoder.logits_dense.kernel" not in shapes,
            "trainable_position_size": size(0, "decoder.position_embedder.embedding"),
        }
        if "decoder.layers_0.self_attention.wkv_a.kernel" in shapes:  # An MLA head has several sizes.
            del sizes["head_dim"]
        return {key: value for key, value in sizes.items() if value is not None}

    def architecture(self) -> dict[str, Any]:
        """Returns the config.json that `convert` wrote beside the checkpoint, or an empty dict."""
        return self.companions.architecture() if self.companions else {}

    def stop_ids(self) -> list[int]:
        """Returns the EOS token ids, which are known only if `convert` wrote the checkpoint."""
        return self.companions.stop_ids() if self.companions else []


def find_maxtext(name: str, path: Path, steps: list[Path]) -> MaxTextModel | None:
    """Returns the newest finished MaxText checkpoint at `path`, or None if it holds none.

    `path` is a run whose numbered folders are `steps`, or a step, or an item.
    """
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
    """Returns whether Orbax committed a step.

    In a bucket Orbax writes in place and adds a commit file. On a disk it renames, and older versions wrote no such
    file.
    """
    if ".orbax-checkpoint-tmp" in step.name:
        return False
    if any(COMMIT_FILE in entries(folder) for folder in (step, *(step / item for item in _WEIGHT_ITEMS))):
        return True
    return not in_bucket(step) and not any(COMMIT_FILE in entries(other) for other in steps)
