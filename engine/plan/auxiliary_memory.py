"""What shares the devices with the model that is trained: a teacher, a video model's encoders, or RL's sampler."""

from typing import NamedTuple

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.trainable import PACKED_BYTES, computed_bytes


class Teacher(NamedTuple):
    manifest: Manifest
    packing: str


def inference_bytes(manifest: Manifest, packing: str, config: Config) -> float:
    size = computed_bytes(config)
    return sum(x.elements * (PACKED_BYTES.get(packing, size) if x.role == "matrix" else size) for x in manifest.tensors)


def frozen_bytes(manifest: Manifest, teacher: Teacher | None, config: Config) -> float:
    """On all the devices together, which share them as they share the model."""
    return computed_bytes(config) * manifest.encoder_parameters + (inference_bytes(*teacher, config) if teacher else 0)


def frozen_flops(manifest: Manifest, teacher: Teacher | None, config: BatchedConfig) -> float:
    """For a token: the forward pass of the teacher, or of the reference."""
    reference = manifest if config.kind.holds_reference else None
    other = teacher.manifest if teacher else reference
    return other.training_flops_per_token(config.data.max_target_length) / 3 if other else 0
