"""A LoRA adapter in PEFT's format, merged into its base's tensors as they are read."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from maxdeck.engine.checkpoints.longer import LongerReader, rows_within
from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo, bounded
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.storage.hub import adapted_tokens

PREFIX = "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # In spite of the name, they replace the table's own.
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte)\.(weight)?")
_NOT_BUILT = ["use_dora", "lora_bias", "layer_replication", "target_parameters"]
_NOT_BUILT += ["alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"]
# These take the adapter's first values out of the base, so that it fits only that changed base.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Update(NamedTuple):
    down: str
    up: str
    scale: float
    is_transposed: bool


class MergedReader:
    """`prefix` is one that the base's file may have left off its names."""

    def __init__(self, base: Reader, adapter: Reader, settings: Mapping[str, Any], prefix: str = "") -> None:
        _refuse_what_is_not_built(settings)
        self._adapter, found = adapter, adapter.list()
        self._updates: dict[str, Update] = {}

        def in_base(key: str) -> str:
            name = re.sub(r"\.(base_layer|modules_to_save|token_adapter)(?=\.)", "", key.removeprefix(PREFIX))
            return name.removeprefix(prefix) if name.removeprefix(prefix) in base.list() else name

        if "lm_head.weight" not in base.list():  # Unlike the rest, tokens' rows stay tied.
            found = {key: x for key, x in found.items() if "lm_head.token_adapter" not in key}
        self._rows = {in_base(key.removesuffix(TOKEN_ROWS) + ".weight"): key for key in found if TOKEN_ROWS in key}
        self._ids = {name: adapted_tokens(settings, key.removesuffix(TOKEN_ROWS)) for name, key in self._rows.items()}
        for name, key in self._rows.items():
            if name not in base.list() or found[key].shape != (len(self._ids[name]), *base.list()[name].shape[1:]):
                raise InputError(f"The adapter's {key} does not fit its base. Name that with adapter_base_path=.")
        if self._rows:
            tables = [name for name in base.list() if _EMBEDDING.fullmatch(name) or name == "lm_head.weight"]
            base = LongerReader(base, dict.fromkeys(tables, max(adapted_tokens(settings), default=0) + 1))
            found = {key: x for key, x in found.items() if TOKEN_ROWS not in key}
        self._sources = {name: (base, name) for name in base.list()}
        # PEFT changes a tied embedding or head alone. Listed apart, the two must then prove equal, or be untied.
        embedding = next(filter(_EMBEDDING.fullmatch, base.list()), None)
        if embedding and any(_EMBEDDING.match(key) or "lm_head" in key for key in found if "token_adapter" not in key):
            self._sources.setdefault("lm_head.weight", (base, embedding))
        self._sources |= {in_base(key): (adapter, key) for key in found if ".lora_" not in key}  # Such as a new head.
        self._tensors = {name: source.list()[key] for name, (source, key) in self._sources.items()}
        unplaced = {key for key in found if ".lora_" in key}
        for factor in filter(None, map(_FACTOR.fullmatch, found)):
            down, up = factor[0], re.sub(r"A(?=(\.weight)?$)", "B", factor[0])
            name = in_base(f"{factor[1]}.weight")
            if up not in found or name not in self._tensors or {len(found[key].shape) for key in (down, up)} != {2}:
                continue
            (rank, inputs), (outputs, same_rank) = found[down].shape, found[up].shape
            is_transposed = bool(factor[2]) or (bool(settings.get("fan_in_fan_out")) and "lm_head" not in name)
            if (rank, self._tensors[name].shape) == (same_rank, (inputs, outputs)[:: 1 if is_transposed else -1]):
                alpha = _alpha(factor[1].removeprefix(PREFIX), settings)
                scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
                self._updates[name] = Update(down, up, scale, is_transposed)
                unplaced -= {down, up}
        if unplaced:
            raise InputError(
                f"The adapter does not fit its base: {some(sorted(unplaced), 3)}. "
                "Name the right one with adapter_base_path=, or merge it with PEFT's merge_and_unload."
            )

    def factors(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each tensor that changes: [inputs, rank], and [rank, outputs] with its scale."""
        if replaced := [name for name, (source, _) in self._sources.items() if source is self._adapter] + [*self._rows]:
            raise InputError(f"The adapter also replaces {some(replaced)}. Start from it with load_parameters_path.")

        def read(key: str) -> np.ndarray:
            return self._adapter.read(key).astype(np.float32).T

        return {name: (read(x.down), x.scale * read(x.up)) for name, x in self._updates.items()}

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        source, key = self._sources[name]
        if name in self._rows:
            box = bounded(slices, self._tensors[name].shape)
            (which, rows), block = rows_within(self._ids[name], box[0]), source.read(key, box).astype(np.float32)
            block[rows] = self._adapter.read(self._rows[name], (slice(None), box[1]))[which]
            return block
        if (update := self._updates.get(name)) is None:
            return source.read(key, slices)
        box = bounded(slices, self._tensors[name].shape)
        outputs, inputs = box[::-1] if update.is_transposed else box
        up, down = self._adapter.read(update.up, (outputs,)), self._adapter.read(update.down, (slice(None), inputs))
        change = (update.scale * up.astype(np.float32)) @ down.astype(np.float32)
        return source.read(key, box).astype(np.float32) + (change.T if update.is_transposed else change)


def _alpha(module: str, settings: Mapping[str, Any]) -> float:
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(matching, settings.get("lora_alpha", 8)))
    except (re.error, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"The adapter's lora_alpha or alpha_pattern cannot be read: {error}.") from error


def _refuse_what_is_not_built(settings: Mapping[str, Any]) -> None:
    refused = [name for name in _NOT_BUILT if settings.get(name)]
    refused += ["peft_type"] * (settings.get("peft_type", "LORA") != "LORA")
    refused += ["init_lora_weights"] * str(settings.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if refused:
        raise InputError(
            f"The adapter has {refused[0]}={settings[refused[0]]}, and only plain LoRA and rsLoRA are built. "
            "Merge it with PEFT's merge_and_unload, and give the result."
        )
