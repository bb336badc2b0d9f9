"""A video model's frozen parts. A run does not save them: it names the pipeline that has them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maxdeck.engine.checkpoints.adapters import fingerprint
from maxdeck.engine.checkpoints.pipelines import open_encoders
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.checkpoints.restore import read_arrays
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, tokenizer_of
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import HuggingFaceModel, part_of, pipeline_architecture
from maxdeck.engine.formats.models import StoredModel, find_model, lasting_name
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.pipelines import TEXT_ENCODER, TOKENIZER, VAE
from maxdeck.engine.layers.state import Arrays, array_specs
from maxdeck.engine.models.video.pipeline import Encoders


@dataclass(frozen=True)
class StoredEncoders:
    model: HuggingFaceModel
    configs: dict[str, Any]
    expected: Mapping[str, int] | None  # The fingerprints that a run recorded.

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = tokenizer_of(part_of(self.model, TOKENIZER))
        if tokenizer is None or tokenizer.size > self.configs[TEXT_ENCODER].get("vocab_size", 0):
            raise InputError(f"{self.model.name} has no tokenizer that fits its text encoder. Download it again.")
        return tokenizer

    def open(self, encoders: Encoders) -> dict[str, Reader]:
        readers = open_encoders(self.model, encoders)
        if changed := [part for part, then in (self.expected or {}).items() if fingerprint(readers[part]) != then]:
            raise InputError(
                f"{self.model.name} has another {changed[0]} than the run was trained with. "
                "Say where that one is with encoders_path=."
            )
        return readers

    def load(self, encoders: Encoders, *parts: str) -> Arrays:
        readers = self.open(encoders)
        specs = array_specs(encoders)
        return {name: x for part in parts or readers for name, x in read_arrays(readers[part], specs).items()}

    def record(self, encoders: Encoders) -> dict[str, Any]:
        fingerprints = {part: fingerprint(reader) for part, reader in self.open(encoders).items()}
        return {"path": lasting_name(self.model), "fingerprints": fingerprints}


def find_encoders(config: Config, given: str, owner: StoredModel | None) -> StoredEncoders:
    """Those that encoders_path has `given`, or else the owner's."""
    record = owner.record() if isinstance(owner, MaxdeckModel) else {}
    recorded = record.get("encoders", {})
    name = given or recorded.get("path") or record.get("config", {}).get("encoders_path")
    if name and not given and not find_model(name, config.run.base_output_directory):
        raise InputError(f"The VAE and text encoder were at {name}. Say where they are now with encoders_path=.")
    model = stored_model(config, name, "encoders_path") if name else owner
    if not isinstance(model, HuggingFaceModel) or not (architecture := pipeline_architecture(model)):
        raise InputError(
            "A video model needs a trained VAE and text encoder. Set encoders_path to a diffusers pipeline, "
            "such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        )
    return StoredEncoders(model, {x: architecture[x] for x in (VAE, TEXT_ENCODER)}, recorded.get("fingerprints"))
