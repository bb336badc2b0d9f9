"""Writes a LoRA run as an adapter that PEFT loads."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.adapters import AdaptedReader, output_norms
from maxdeck.engine.checkpoints.export.huggingface import file_pieces, for_transformers_4_and_5
from maxdeck.engine.checkpoints.export.model import Export
from maxdeck.engine.checkpoints.huggingface import RenamedReader, text_model_name
from maxdeck.engine.checkpoints.peft_layout import (
    PREFIX,
    TOKEN_ROWS,
    matrix_shape,
    module_links,
    module_name,
    pieces,
    to_peft_factors,
    transposed,
)
from maxdeck.engine.checkpoints.reader import CombinedReader, InMemoryReader, Reader
from maxdeck.engine.checkpoints.streaming import Advance, RetypedReader
from maxdeck.engine.checkpoints.translated import ExportedReader
from maxdeck.engine.config.model import MULTIMODAL
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.peft import ADAPTER_WEIGHTS
from maxdeck.engine.layers.head import TOKEN_TABLES
from maxdeck.engine.layers.mtp import MTP_PREFIX
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.models.common.family import MediaFamily
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.storage.staging import write_file, write_files
from maxdeck.engine.weight_maps.link import ConcatenatedLink, Link


class PeftExport:
    """Holds the `tensors` and `settings` of an adapter. `specs` are by canonical name."""

    def __init__(
        self,
        adapted: AdaptedReader,
        model_spec: ModelSpec,
        specs: Mapping[str, ArraySpec],
        base_config: Mapping[str, Any] | None,
    ) -> None:
        self._adapted = adapted
        self._model_spec = model_spec
        self._specs = specs
        self._outer = _multimodal_config(model_spec, base_config)
        media = model_spec.media_family(self._outer)
        self._respelled = media.respelled if media else str
        self._text_prefix = (media or MediaFamily).text_prefix
        self._model_class, self._has_text_class = _model_classes(self._outer)
        shapes = {name: info.shape for name, info in adapted.list().items()}
        links = module_links(model_spec, shapes)
        self._merged = ExportedReader(adapted, links)
        self._arrays: dict[str, np.ndarray] = {}
        self._copies: dict[str, str] = {}  # The merged tensor that each key holds.
        self._ranks: dict[str, int] = {}  # By a pattern for all the names of one target.
        self._modules: list[str] = []
        self._parameters: list[str] = []
        self._token_ids: dict[str, list[int]] = {}
        self._is_conv1d = False
        self._is_dora = any(map(adapted.has_gains, shapes))
        links = [link for link in links if not link.ours[0].startswith(MTP_PREFIX)]  # transformers has no MTP layers.
        self._saved = {_module_of(name) for link in links if self._is_saved_whole(link) for name in self._names(link)}
        for link in links:
            self._add(link)
        copies = RenamedReader(self._merged, self._copies)
        widened = {key: "float32" for key, info in copies.list().items() if not info.dtype.startswith("int")}
        self.tensors: Reader = CombinedReader(InMemoryReader(self._arrays), RetypedReader(copies, widened))
        self.settings = self._settings()

    def _is_saved_whole(self, link: Link | ConcatenatedLink) -> bool:
        """Returns whether the parameter's module goes into modules_to_save."""
        if any(self._adapted.replaces(name) for name in link.ours if self._specs[name].role != "buffer"):
            return True
        # PEFT cannot adapt both a module's own parameter and its children, nor both a table and some of its rows.
        is_bare = len(link.their_shape) == 2 and not link.theirs.endswith(".weight")
        return (is_bare or link.ours[0].endswith(".table")) and any(map(self._adapted.rank, link.ours))

    def _names(self, link: Link | ConcatenatedLink) -> list[str]:
        """Returns the parameter's name in each model class that opens the base. A tied table is the head too."""
        is_shared = self._model_spec.shape.tied and link.ours[0] == TOKEN_TABLES[0] and self._is_saved_whole(link)
        spellings = (link.theirs, "lm_head.weight") if is_shared else (link.theirs,)
        names = [module_name(self._model_spec, self._in_base(name)) for name in spellings]
        if not all(names):
            raise InputError(
                f"The run trained {link.ours[0]}, which transformers stores in another form than PEFT can replace. "
                "Use --to hf --merge-lora."
            )
        return [*dict.fromkeys([*names, *map(text_model_name, names)])] if self._has_text_class else names

    def _in_base(self, name: str) -> str:
        """Returns a name as the base has it. A run on a multimodal model's text half has the text model's."""
        if not self._outer:
            return re.sub(r"^model\.", self._model_spec.family.exported_prefix, name)
        if self._model_spec.shape.towers:
            return self._respelled(name)
        return self._respelled(re.sub(r"^model\.", self._text_prefix, name))

    def _add(self, link: Link | ConcatenatedLink) -> None:
        if not module_name(self._model_spec, link.theirs):
            return
        names = self._names(link)
        adapted = self._adapted
        if any(names[0].startswith(f"{module}.") for module in self._saved):  # PEFT needs all of a saved module.
            self._copies |= {PREFIX + name: link.theirs for name in names}
        elif ids := adapted.token_ids(link.ours[0]):
            rows = np.concatenate([self._merged.read(link.theirs, (slice(n, n + 1),)) for n in ids])
            self._arrays |= {PREFIX + _module_of(name) + TOKEN_ROWS: rows.astype(np.float32) for name in names}
            self._token_ids[names[0].split(".")[-2]] = ids
        elif any(map(adapted.rank, link.ours)):
            self._add_factors(link, names)
            if self._is_dora:
                self._add_magnitudes(link, names)

    def _add_magnitudes(self, link: Link | ConcatenatedLink, names: list[str]) -> None:
        """Adds DoRA's magnitudes, which are the norms of the merged weights."""
        if names[0] in self._parameters:
            raise InputError(f"PEFT has no DoRA for {link.theirs}. Use --to hf --merge-lora.")
        found = pieces(link, self._specs)
        theirs = np.zeros(sum(len(piece.places) for piece in found), np.float32)
        for piece in found:
            spec = self._specs[piece.weight]
            norms = output_norms(partial(self._adapted.read, piece.weight), spec.layer_shape, spec.input_axes)
            theirs[piece.places] = np.copysign(norms, self._adapted.gains(piece.weight)).flat[piece.outputs]
        self._arrays |= {f"{PREFIX}{_module_of(name)}.lora_magnitude_vector": theirs for name in names}

    def _add_factors(self, link: Link | ConcatenatedLink, names: list[str]) -> None:
        found = []
        for piece in (piece for piece in pieces(link, self._specs) if self._adapted.rank(piece.weight)):
            experts, inputs, outputs = matrix_shape(self._specs[piece.weight])
            a, b = self._adapted.factors(piece.weight, self._adapted.scale)
            found.append((piece, (a.reshape(experts, inputs, -1), b.reshape(experts, -1, outputs))))
        factors = to_peft_factors(found, link.their_shape)
        is_fused = len(link.their_shape) == 3
        # PEFT can only wrap a plain linear module. Anything else is one of its target_parameters.
        is_grouped = len(found) > len({piece.weight for piece, _ in found})
        is_parameter = is_fused or is_grouped
        is_conv1d = found[0][0].is_inputs_first and not is_parameter
        self._is_conv1d |= is_conv1d
        if is_conv1d or (is_fused and self._model_spec.family.transposed_experts):
            factors = transposed(factors)
        b, a = factors  # [experts, outputs, rank] and [experts, rank, inputs]
        for name in names:
            key = PREFIX + _module_of(name)
            # A second parameter of a module wraps the first one's wrapper. Both tables list gate_up_proj first.
            for end in (".lora_A.weight", ".lora_B.weight"):
                if key + end in self._arrays:
                    self._arrays[f"{key}.base_layer{end}"] = self._arrays[key + end]
            self._arrays[f"{key}.lora_A.weight"] = a.reshape(-1, a.shape[2])
            self._arrays[f"{key}.lora_B.weight"] = b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        targets = names if is_parameter else [*map(_module_of, names)]
        (self._parameters if is_parameter else self._modules).extend(targets)
        self._ranks["|".join(targets)] = a.shape[1]

    def _settings(self) -> dict[str, Any]:
        if not self._ranks:
            raise InputError("Every adapted projection is also trained whole, which PEFT cannot hold. Use --to hf.")
        scale = self._adapted.scale
        usual = Counter(self._ranks.values()).most_common(1)[0][0]
        others = {target: rank for target, rank in self._ranks.items() if rank != usual}
        outermost = [name for name in self._saved if not any(name.startswith(f"{other}.") for other in self._saved)]
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self._model_spec.shape.has_score else "CAUSAL_LM",
            "r": usual,
            "lora_alpha": scale * usual,
            "target_modules": sorted(self._modules),
            "rank_pattern": others,
            "alpha_pattern": {target: scale * rank for target, rank in others.items()},
            "fan_in_fan_out": self._is_conv1d,
            "modules_to_save": sorted(outermost) or None,
            "trainable_token_indices": self._token_ids or None,
        }
        if self._has_text_class and self._modules:  # A list would match by suffix, and so inside the towers too.
            settings["target_modules"] = "|".join(sorted(self._modules))
        if self._is_dora:
            settings["use_dora"] = True
        if self._parameters:
            settings["target_parameters"] = sorted(self._parameters)
        if self._model_spec.shape.tied and self._adapted.replaces(TOKEN_TABLES[0]):
            settings["ensure_weight_tying"] = True
        if self._model_class:  # Without a task, PEFT's Auto classes open the base with this class.
            auto_mapping = {"base_model_class": self._model_class, "parent_library": "transformers"}
            settings |= {"task_type": None, "auto_mapping": auto_mapping}
        return settings


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _multimodal_config(model_spec: ModelSpec, base_config: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Returns the outer config.json of a multimodal base, and nothing for a text model."""
    return model_spec.config.get(MULTIMODAL) or (base_config if base_config and "text_config" in base_config else {})


def _model_classes(outer: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Returns a multimodal model's class, and whether AutoModelForCausalLM opens its text model alone."""
    if not outer:
        return None, False
    from transformers.models.auto import modeling_auto as auto  # Slow to import.

    kind = str(outer.get("model_type"))
    whole = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind) or (outer.get("architectures") or [None])[0]
    return whole, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, whole) != whole


def write(folder: Path, export: Export, advance: Advance) -> None:
    """Writes an export whose weights are a `PeftExport`'s tensors, and whose companions include its settings."""
    tensors = export.tensors.weights
    widest_first = sorted(tensors.list().items(), key=lambda item: -np.dtype(item[1].dtype).itemsize)
    write_file(folder / ADAPTER_WEIGHTS, file_pieces(tensors, dict(widest_first), advance))
    write_files(folder, for_transformers_4_and_5(export.companions))
