"""Finds and loads a video model's frozen VAE and text encoder.

A run does not save them. It records the pipeline that holds them instead.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maxdeck.engine.checkpoints.adapters import fingerprint
from maxdeck.engine.checkpoints.loading import read_arrays
from maxdeck.engine.checkpoints.pipelines import open_encoders
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, tokenizer_of
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel, pipeline_architecture, pipeline_component
from maxdeck.engine.formats.models import StoredModel, find_model, pinned_name
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.pipelines import TEXT_ENCODER, TOKENIZER, VAE
from maxdeck.engine.layers.state import Arrays, array_specs
from maxdeck.engine.models.video.pipeline import Encoders


@dataclass(frozen=True)
class StoredEncoders:
    """Refers to the VAE and text encoder of a stored diffusers pipeline."""

    model: HuggingFaceModel
    configs: dict[str, Any]
    expected: Mapping[str, int] | None  # The fingerprints that a run recorded.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Returns the pipeline's tokenizer, after checking that it fits the text encoder."""
        tokenizer = tokenizer_of(pipeline_component(self.model, TOKENIZER))
        if tokenizer is None or tokenizer.size > self.configs[TEXT_ENCODER].get("vocab_size", 0):
            raise InputError(f"{self.model.name} has no tokenizer that fits its text encoder. Download it again.")
        return tokenizer

    def open(self, encoders: Encoders) -> dict[str, Reader]:
        """Returns a reader for each part. It refuses a part that differs from the one that the run was trained with."""
        readers = open_encoders(self.model, encoders)
        if changed := [part for part, then in (self.expected or {}).items() if fingerprint(readers[part]) != then]:
            raise InputError(
                f"The {changed[0]} of {self.model.name} is not the one that the run was trained with. "
                "Set encoders_path to the pipeline that has that one."
            )
        return readers

    def load(self, encoders: Encoders, *parts: str) -> Arrays:
        """Loads the arrays of the named parts, or of all parts."""
        readers = self.open(encoders)
        specs = array_specs(encoders)
        return {name: x for part in parts or readers for name, x in read_arrays(readers[part], specs).items()}

    def record(self, encoders: Encoders) -> dict[str, Any]:
        """Returns the pipeline's path and its parts' fingerprints, for a run to store."""
        fingerprints = {part: fingerprint(reader) for part, reader in self.open(encoders).items()}
        return {"path": pinned_name(self.model), "fingerprints": fingerprints}


def find_encoders(config: Config, given: str, owner: StoredModel | None) -> StoredEncoders:
    """Finds the encoders at the `given` encoders_path, or else those that `owner` holds or has recorded."""
    record = owner.record() if isinstance(owner, MaxdeckModel) else {}
    recorded = record.get("encoders", {})
    name = given or recorded.get("path") or record.get("config", {}).get("encoders_path")
    if name and not given and not find_model(name, config.run.base_output_directory):
        raise InputError(f"The VAE and text encoder are no longer at {name}. Set encoders_path to where they are now.")
    model = stored_model(config, name, "encoders_path") if name else owner
    architecture = pipeline_architecture(model) if isinstance(model, HuggingFaceModel) else None
    if not isinstance(model, HuggingFaceModel) or not architecture:
        raise InputError(
            "A video model needs a trained VAE and text encoder. Set encoders_path to a diffusers pipeline, "
            "such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        )
    return StoredEncoders(model, {x: architecture[x] for x in (VAE, TEXT_ENCODER)}, recorded.get("fingerprints"))
