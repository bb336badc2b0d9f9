"""Pairs a model family with one shape, from which models, manifests and weight tables are built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers import costs
from maxdeck.engine.layers.attention.mla import LatentShape
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import SCORE, Decoder, DecoderShape
from maxdeck.engine.layers.mtp import with_mtp_rows
from maxdeck.engine.models.common.family import Family, MediaFamily, built_in_families
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.weight_maps.table import Row, Table


@dataclass(frozen=True)
class ModelSpec:
    """Holds a family and one architecture of it."""

    family: Family
    shape: DecoderShape
    config: Architecture = field(default_factory=dict)  # The config, with the defaults that the family assumed.
    media: MediaFamily | None = None  # This is set if the model has towers.

    def build(self, build: Build) -> Decoder:
        """Creates the model, without values."""
        return Decoder(self.shape, self.family.block, build)

    def manifest(self, build: Build) -> Manifest:
        """Returns the model's manifest for the planner, which is the same on any mesh.

        It is built for one stage, because layers that are split into pipeline repeats would look different from each
        other.
        """
        return costs.manifest(self.build(replace(build, scan_layers=True, stages=1)), self.family.name)

    def attentions(self) -> list[AttentionShape | LatentShape]:
        """Returns the attention shapes of the layers that use an attention kernel."""
        shapes = (getattr(layer, "attention", None) for layer in self.shape.layers)
        return [shape for shape in shapes if isinstance(shape, AttentionShape | LatentShape)]

    def attention_sizes(self) -> set[tuple[int, int, int | None]]:
        """Returns each combination of head size, value size and window that an attention kernel must support."""
        return {(x.head_dim, getattr(x, "value_dim", None) or x.head_dim, x.window) for x in self.attentions()}

    def respeller(self, stored: Architecture) -> Callable[[str], str]:
        """Returns a function that converts the tensor names of a checkpoint with this config.json to the table's.

        It also serves a multimodal checkpoint of which only the text model is wanted.
        """
        media = self.media_family(stored)
        return media.respelled if media else str

    def media_family(self, stored: Mapping[str, Any]) -> MediaFamily | None:
        """Returns the multimodal family of a checkpoint with this config.json, even if its towers are not built."""
        return self.media or built_in_families(MediaFamily).get(str(stored.get("model_type")))

    def table(self, outside: str) -> Table:
        """Returns the weight table for an external format: "hf", "maxtext" or "gguf"."""
        table = self.family.weights.get(outside)
        if table is None:
            if self.shape.towers:
                raise InputError(
                    f"Towers have no {outside} format. Set use_multimodal=false to use only the text model."
                )
            raise InputError(
                f"The {self.family.name} family has no table for {outside} weights. Add weights={{'{outside}': ...}}."
            )
        table = table if isinstance(table, Table) else table(self.shape)
        shape = self.shape
        if shape.has_score:
            if outside != "hf":
                raise InputError(f"A reward model has no {outside} format. Use --to hf.")
            return Table(*table.rows, Row(SCORE, "score.weight"), optional_prefix=table.optional_prefix)
        return with_mtp_rows(table, len(shape.layers), shape.predictors) if outside == "hf" else table
