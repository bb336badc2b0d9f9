"""Estimates the cost of what shares the devices with the trained model: a teacher, frozen encoders, or RL's sampler."""

from typing import NamedTuple

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.trainable import QUANTIZED_BYTES, computed_bytes


class TeacherManifest(NamedTuple):
    """Describes a distillation teacher by its manifest and its weight quantization."""

    manifest: Manifest
    quantization: str


def inference_bytes(manifest: Manifest, quantization: str, config: Config) -> float:
    """Returns the bytes of a model's weights in the compute dtype, with its matrices quantized if asked."""
    size = computed_bytes(config)
    return sum(
        x.elements * (QUANTIZED_BYTES.get(quantization, size) if x.role == "matrix" else size) for x in manifest.tensors
    )


def frozen_bytes(manifest: Manifest, teacher: TeacherManifest | None, config: Config) -> float:
    """Returns the bytes of the frozen encoders and teacher over all devices. They are sharded like the model."""
    return computed_bytes(config) * manifest.encoder_parameters + (inference_bytes(*teacher, config) if teacher else 0)


def frozen_flops(manifest: Manifest, teacher: TeacherManifest | None, config: BatchedConfig) -> float:
    """Returns the FLOPs per token of the forward pass of the teacher or the reference model, if any."""
    reference = manifest if config.kind.holds_reference else None
    other = teacher.manifest if teacher else reference
    return other.training_flops_per_token(config.data.max_target_length) / 3 if other else 0
