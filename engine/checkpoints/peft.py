"""Reads a PEFT adapter under canonical names, as if it were the checkpoint of a maxdeck LoRA run."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.adapters import MAGNITUDES, AdaptedReader, factor_names
from maxdeck.engine.checkpoints.huggingface import RenamedReader, text_model_name
from maxdeck.engine.checkpoints.peft_layout import (
    PREFIX,
    TOKEN_ROWS,
    Factors,
    ParameterPiece,
    from_peft_factors,
    module_links,
    module_name,
    pieces,
    transposed,
)
from maxdeck.engine.checkpoints.reader import CombinedReader, InMemoryReader, Reader
from maxdeck.engine.checkpoints.safetensors import SafetensorsReader, weight_files
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.formats.peft import require_supported, trainable_tokens
from maxdeck.engine.layers.head import CHANGES, TOKEN_TABLES
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.weight_maps.link import ConcatenatedLink, Link
from maxdeck.engine.weight_maps.table import Table

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")
_MAGNITUDE = re.compile(r"(.+)\.lora_magnitude_vector(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save|original_module|token_adapter)(?=\.|$)")
_IN_TOWER = re.compile(r"(model\.)?(embed_)?(vision|visual|audio|multi_modal)")
_HEAD = "lm_head.weight"


class PeftAdapter:
    """Loads a PEFT adapter, whose every tensor must match the model or an unused tower.

    `specs` are by canonical name.
    """

    def __init__(self, model: HuggingFaceModel, model_spec: ModelSpec, specs: Mapping[str, ArraySpec]) -> None:
        self._origin = model.name
        self._model_spec = model_spec
        self._specs = specs
        self._settings = model.adapter_settings() or {}
        require_supported(self._settings, model.name)
        self._table = model_spec.table("hf")
        self._respelled = model_spec.respeller(model.config() or {})
        self._stored = SafetensorsReader(*weight_files(model, is_adapter=True))
        self._links = self._links_by_name()
        self._unmatched = {key for key in self._stored.list() if not self._repeats_embedding(key)}
        self.factors = self._read_factors()
        self.magnitudes = self._read_magnitudes() if self._settings.get("use_dora") else {}
        self.token_rows = self._find_token_rows()
        self.replaced = self._find_replaced()
        unexpected = sorted(key for key in self._unmatched if not self._is_unused(key))
        if unexpected or not self._stored.list():
            raise InputError(
                f"The adapter {model.name} does not fit its base: {short_list(unexpected, 3) or 'it is empty'}. "
                "Name the right base with adapter_base_path=, or merge the adapter with PEFT's merge_and_unload."
            )

    def applied_to(self, base: Reader, inner: AdaptedReader | None) -> AdaptedReader:
        """Returns a reader of the base with this adapter applied. `inner` is the base's own, if any."""
        changes = {}
        token_ids = {}
        for table, (key, ids) in self.token_rows.items():
            source = self.replaced if table in self.replaced.list() else base
            before = np.concatenate([source.read(table, (slice(n, n + 1),)) for n in ids])
            changes[table + CHANGES] = self._stored.read(key).astype(np.float32) - before.astype(np.float32)
            token_ids[table] = ids
        own = CombinedReader(self.replaced, InMemoryReader(self.factors | self.magnitudes | changes))
        return AdaptedReader(base, own, 1.0, token_ids, inner)

    def _plain(self, name: str) -> str:
        """Returns one spelling for all the names that a tensor has in different model classes and versions."""
        name = text_model_name(self._respelled(_WRAPPER.sub("", name.removeprefix(PREFIX))))
        return module_name(self._model_spec, name).removeprefix(self._table.optional_prefix)

    def _links_by_name(self) -> dict[str, Link | ConcatenatedLink]:
        """Returns the links for loaded and stored layouts. Adapters from transformers 4 use stored ones."""
        shapes = {name: spec.layer_shape for name, spec in self._specs.items()}
        as_stored = [link for links in self._table.candidates(shapes) for link in links]
        return {self._plain(link.theirs): link for link in (*as_stored, *module_links(self._model_spec, shapes))}

    def _repeats_embedding(self, key: str) -> bool:
        """Returns whether a key is PEFT's second copy of what a tied embedding and head share."""
        is_shared = ".token_adapter." in key or bool(self._settings.get("ensure_weight_tying"))
        return is_shared and self._model_spec.shape.tied and self._plain(key).startswith("lm_head.")

    def _is_unused(self, key: str) -> bool:
        """Returns whether the key belongs to a part of the base that the model leaves out."""
        name = self._plain(key)
        is_in_tower = not self._model_spec.shape.towers and _IN_TOWER.match(name)
        return bool(not name or is_in_tower or self._table.ignores(self._respelled(key.removeprefix(PREFIX))))

    def _read_factors(self) -> dict[str, np.ndarray]:
        """Returns the factors in maxdeck's names and shapes, with the scale multiplied into B."""
        updates: dict[
            str, list[tuple[ParameterPiece, Factors]]
        ] = {}  # By parameter, which the file may have under two names.
        for match in filter(None, map(_FACTOR.fullmatch, sorted(self._unmatched))):
            keys = match[0], re.sub(r"A(?=(\.weight)?$)", "B", match[0])
            if keys[1] not in self._unmatched:
                continue
            if found := self._update(match[1], keys, is_embedding=bool(match[2])):
                link, factors = found
                updates[link.theirs] = [(piece, factors) for piece in pieces(link, self._specs)]
                self._unmatched.difference_update(keys)
        by_weight = defaultdict[str, list[tuple[ParameterPiece, Factors]]](list)
        for piece, factors in (each for update in updates.values() for each in update):
            by_weight[piece.weight].append((piece, factors))
        arrays: dict[str, np.ndarray] = {}
        for name, parts in by_weight.items():
            spec = self._specs[name]
            a, b = from_peft_factors(parts, spec)
            if rank := a.shape[-1]:
                inputs, outputs = ([spec.struct.shape[axis] for axis in axes] for axes in spec.matrix_axes)
                experts = [len(a)] if spec.is_by_expert else []
                shaped = a.reshape(*experts, *inputs, rank), b.reshape(*experts, rank, *outputs)
                arrays.update(zip(factor_names(name), shaped, strict=True))
        return arrays

    def _read_magnitudes(self) -> dict[str, np.ndarray]:
        """Returns DoRA's magnitudes in maxdeck's names and shapes. Only those of projections are read."""
        arrays: dict[str, np.ndarray] = {}
        for match in filter(None, map(_MAGNITUDE.fullmatch, sorted(self._unmatched))):
            link = self._links.get(self._plain(f"{match[1]}.weight"))
            if link is None or len(link.their_shape) != 2:
                continue
            theirs = self._stored.read(match[0])
            found = pieces(link, self._specs)
            is_projection = link.ours[0].endswith(".kernel") and not self._specs[link.ours[0]].is_by_expert
            if not is_projection or theirs.shape != (sum(len(piece.places) for piece in found),):
                continue
            for piece in found:
                spec = self._specs[piece.weight]
                blank = np.full(spec.layer_shape[spec.input_axes :], np.nan, np.float32)
                ours = arrays.setdefault(piece.weight.removesuffix(".kernel") + MAGNITUDES, blank)
                ours.flat[piece.outputs] = theirs[piece.places]
            self._unmatched.remove(match[0])
        if not arrays:
            raise InputError(f"The adapter {self._origin} has use_dora, and no magnitudes that fit. Save it again.")
        return arrays

    def _update(
        self, module: str, keys: tuple[str, str], *, is_embedding: bool
    ) -> tuple[Link | ConcatenatedLink, Factors] | None:
        """Returns the one parameter of the module that the two factors fit, and its update."""
        a, b = (self._stored.read(key).astype(np.float32) for key in keys)
        if a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
            return None
        fitting = []
        # With target_parameters, a key names only the module. The shapes then tell which parameter is meant.
        for parameter in ("weight", *self._targeted_parameters()):
            link = self._links.get(self._plain(f"{module}.{parameter}"))
            if link is None or len(link.their_shape) < 2:
                continue
            experts = link.their_shape[0] if len(link.their_shape) == 3 else 1
            if len(a) % experts:
                continue
            rank = len(a) // experts
            factors = b.reshape(len(b), rank, experts).transpose(2, 0, 1), a.reshape(experts, rank, -1)
            if is_embedding or self._is_transposed(link, parameter):
                factors = transposed(factors)
            if (factors[0].shape[1], factors[1].shape[2]) == link.their_shape[-2:]:
                scale = self._scale(_WRAPPER.sub("", module.removeprefix(PREFIX)), parameter, rank)
                left, right = factors
                is_a_first = pieces(link, self._specs)[0].is_inputs_first
                fitting.append((link, (left, scale * right) if is_a_first else (scale * left, right)))
        return fitting[0] if len(fitting) == 1 else None

    def _targeted_parameters(self) -> set[str]:
        listed = self._settings.get("target_parameters")
        names = {str(name).rpartition(".")[2] for name in listed} if isinstance(listed, list) else set()
        return (names | {"gate_up_proj", "down_proj"}) - {"weight"}

    def _is_transposed(self, link: Link | ConcatenatedLink, parameter: str) -> bool:
        """Returns whether PEFT's update is (B A)^T. As in PEFT, the module decides, whatever fan_in_fan_out says."""
        if len(link.their_shape) == 3:
            return self._model_spec.family.transposed_experts
        is_projection = parameter == "weight" and link.ours[0].endswith(".kernel")
        return is_projection and pieces(link, self._specs)[0].is_inputs_first  # A Conv1D, as in GPT-2.

    def _scale(self, module: str, parameter: str, rank: int) -> float:
        name = f"{module}.{parameter}"
        listed = self._settings.get("target_parameters") or ()
        try:
            is_parameter = parameter != "weight" or any(f".{name}".endswith(f".{each}") for each in listed)
            target = name if is_parameter else module
            patterns: Any = (self._settings.get("alpha_pattern") or {}).items()
            matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target))
            alpha = float(next(matching, self._settings.get("lora_alpha", 8)))
        except (re.error, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"The lora_alpha or alpha_pattern of {self._origin} cannot be read: {error}.") from error
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _find_token_rows(self) -> dict[str, tuple[str, list[int]]]:
        """Returns the key of the trainable rows and their token ids, for each table that has some."""
        found = {}
        for key in [key for key in self._unmatched if key.endswith(TOKEN_ROWS)]:
            module = key.removesuffix(TOKEN_ROWS)
            link = self._links.get(self._plain(f"{module}.weight"))
            ids = trainable_tokens(self._settings, module)
            fits = link and self._stored.list()[key].shape == (len(ids), *link.their_shape[1:])
            if link and fits and ids and max(ids) < link.their_shape[0] and link.ours[0].endswith(".table"):
                found[link.ours[0]] = (key, ids)
                self._unmatched.remove(key)
        return found

    def _find_replaced(self) -> Reader:
        """Returns the tensors that the adapter holds whole: modules_to_save, biases and resized embeddings."""
        keys: dict[str, str] = {}
        links: dict[str, Link | ConcatenatedLink] = {}
        # A module's trained copy comes last, and so wins over the original that PEFT may save beside it.
        for key in sorted(self._unmatched, key=lambda key: ".original_module." not in key):
            name = self._plain(key)
            if link := self._links.get(name):
                keys[link.theirs] = key
                links[link.theirs] = link
                self._unmatched.remove(key)
            elif name == _HEAD and self._model_spec.shape.tied:
                self._unmatched.remove(key)
                tied = next(link for link in self._links.values() if link.ours[0] == TOKEN_TABLES[0])
                keys[tied.also[-1]] = key  # The import checks that it equals the embedding.
                links[tied.theirs] = tied
        shapes = {name: self._specs[name].layer_shape for link in links.values() for name in link.ours}
        whole = {name for name in shapes if self._specs[name].struct.dtype.kind == "i"}
        return ImportedReader(
            RenamedReader(self._stored, keys), Table(), [*links.values()], shapes, self._origin, whole
        )
