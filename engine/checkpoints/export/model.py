"""Defines what every export format's writer takes, and helpers for their small files."""

import json
from dataclasses import dataclass
from typing import Any

from maxdeck.engine.checkpoints.opening import OpenedModel
from maxdeck.engine.checkpoints.reader import Shape
from maxdeck.engine.config.schema import Config
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.plan.manifest import Manifest


@dataclass(frozen=True)
class Export:
    """Holds everything that a writer needs of a model."""

    config: Config
    model_spec: ModelSpec
    manifest: Manifest
    tensors: OpenedModel
    companions: dict[str, bytes]  # The tokenizer's files, and the generation settings.
    stop_ids: list[int]
    shard_bytes: int
    as_nnx: bool = False  # For MaxText: the tree of its NNX state, not of its training.

    @property
    def shapes(self) -> dict[str, Shape]:
        """Returns the weights' shapes by canonical name."""
        return {name: info.shape for name, info in self.tensors.weights.list().items()}

    @property
    def tensor_bytes(self) -> int:
        """Returns the bytes of the weights and the optimizer slots together."""
        readers = (self.tensors.weights, *self.tensors.slots.values())
        return sum(info.bytes for reader in readers for info in reader.list().values())


def as_json(content: Any) -> bytes:
    """Returns indented JSON with a final newline."""
    return json.dumps(content, indent=2).encode() + b"\n"
