"""Writes a LoRA run as an adapter that PEFT loads."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.adapters import AdaptedReader
from maxdeck.engine.checkpoints.export import Export, write_files
from maxdeck.engine.checkpoints.peft import PREFIX, TOKEN_ROWS
from maxdeck.engine.checkpoints.peft_factors import Factors, Piece, joined, matrix_shape, pieces
from maxdeck.engine.checkpoints.reader import Reader, Slices, TensorInfo
from maxdeck.engine.checkpoints.safetensors import ADAPTER_WEIGHTS
from maxdeck.engine.checkpoints.streaming import Advance
from maxdeck.engine.checkpoints.to_huggingface import file_pieces, for_both_versions
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.layers.adapter import A, B
from maxdeck.engine.layers.head import CHANGES
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.models.registry import Blueprint
from maxdeck.engine.storage.staging import write_file


class PeftReader:
    """The adapter's tensors under PEFT's keys, and its `settings`. `specs` are by canonical name."""

    def __init__(self, adapted: AdaptedReader, blueprint: Blueprint, specs: dict[str, ArraySpec]) -> None:
        own, shapes = adapted.own, {name: info.shape for name, info in adapted.list().items()}
        links = list(blueprint.table("hf").links(shapes))
        self._whole = ExportedReader(adapted, links)
        self._factors: dict[str, np.ndarray] = {}
        self._renamed: dict[str, str] = {}
        ranks, tables, is_transposed = {}, [], False
        for link in links:
            name = re.sub(r"^model\.", blueprint.family.exported_prefix, link.theirs)
            if any(ours in own.list() and specs[ours].role != "buffer" for ours in link.ours):
                copies = [name, *link.also] if blueprint.shape.tied else [name]  # PEFT unties what it saves.
                self._renamed |= {PREFIX + copy: link.theirs for copy in copies}
            elif link.ours[0] + CHANGES in own.list():
                tables.append(module := name.removesuffix(".weight"))
                rows = [self._whole.read(link.theirs, (slice(n, n + 1),)) for n in adapted.token_ids]
                self._factors[PREFIX + module + TOKEN_ROWS] = np.concatenate(rows).astype(np.float32)
            elif any(ours.removesuffix(".kernel") + A in own.list() for ours in link.ours):
                found = [(x, _factors(own, x, specs)) for x in pieces(link, specs) if x.projection + A in own.list()]
                is_transposed, module = found[0][0].is_transposed, name.removesuffix(".weight")
                a, b = joined(found, link.their_shape[is_transposed])
                self._factors |= {f"{PREFIX}{module}.lora_A.weight": a.T, f"{PREFIX}{module}.lora_B.weight": b.T}
                ranks[module] = len(b)
        self._tensors = {key: TensorInfo(x.shape, "float32") for key, x in self._factors.items()}
        self._tensors |= {key: self._whole.list()[name] for key, name in self._renamed.items()}
        saved = sorted({key.removeprefix(PREFIX).rpartition(".")[0] for key in self._renamed})
        self.settings = _settings(ranks, adapted.scale) | {
            "fan_in_fan_out": is_transposed,
            "modules_to_save": saved or None,
            "trainable_token_indices": {table: [*adapted.token_ids] for table in tables} or None,
        }

    def list(self) -> dict[str, TensorInfo]:
        return self._tensors

    def read(self, name: str, slices: Slices = ()) -> np.ndarray:
        return self._factors[name][slices] if name in self._factors else self._whole.read(self._renamed[name], slices)


def _factors(own: Reader, piece: Piece, specs: dict[str, ArraySpec]) -> Factors:
    spec = specs[f"{piece.projection}.kernel"]
    box = (slice(piece.expert, piece.expert + 1),) * spec.is_by_expert
    (_, inputs, outputs), (a, b) = matrix_shape(spec), (own.read(piece.projection + end, box) for end in (A, B))
    return a.reshape(inputs, -1), b.reshape(-1, outputs)


def _settings(ranks: dict[str, int], scale: float) -> dict[str, Any]:
    usual = min(ranks.values(), default=1)
    others = {module: rank for module, rank in ranks.items() if rank != usual}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": usual,
        "lora_alpha": scale * usual,
        # By their last word alone, PEFT finds experts in transformers 5 too, which fuses them.
        # It also has no vision_model within a tower.
        "target_modules": sorted({re.sub(r".*\.(experts\.\d+|vision_model)\.", "", module) for module in ranks}),
        "rank_pattern": others,
        "alpha_pattern": {module: scale * rank for module, rank in others.items()},
    }


def write(folder: Path, export: Export, advance: Advance) -> None:
    """The export's weights are a `PeftReader`'s, and its settings are among the companions."""
    tensors = export.tensors.weights
    widest_first = sorted(tensors.list().items(), key=lambda item: item[1].dtype != "float32")
    write_file(folder / ADAPTER_WEIGHTS, file_pieces(tensors, dict(widest_first), advance))
    write_files(folder, for_both_versions(export.companions))
