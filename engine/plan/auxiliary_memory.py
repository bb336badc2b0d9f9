"""What shares the devices with the model that is trained: a teacher, a video model's encoders, or RL's sampler."""

import math
from typing import NamedTuple

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.trainable import PACKED_BYTES, computed_bytes

MOST_ROLLOUTS = 256  # At a time.


class Teacher(NamedTuple):
    manifest: Manifest
    packing: str


def _bytes_in_use(manifest: Manifest, packing: str, config: Config) -> float:
    size = computed_bytes(config)
    return sum(x.elements * (PACKED_BYTES.get(packing, size) if x.role == "matrix" else size) for x in manifest.tensors)


def frozen_bytes(manifest: Manifest, teacher: Teacher | None, config: Config) -> float:
    """On all the devices together, which share them as they share the model."""
    return computed_bytes(config) * manifest.encoder_parameters + (_bytes_in_use(*teacher, config) if teacher else 0)


def frozen_flops(manifest: Manifest, teacher: Teacher | None, config: Config) -> float:
    """For a token: the forward pass of the teacher, or of the reference."""
    other = teacher.manifest if teacher else manifest if config.holds_reference else None
    return other.training_flops_per_token(config.data.max_target_length or 0) / 3 if other else 0


def sampler_tensor_ways(config: Config, devices: int) -> int:
    """As many as the heads allow, and then replicas. If those are given, FSDP takes what is left."""
    replicas = max(config.rl.rollout_data_parallelism, 1)
    heads = config.model.base_num_query_heads or 1, config.model.base_num_kv_heads or 1
    ways = config.rl.rollout_tensor_parallelism or math.gcd(devices // replicas, *heads)
    if devices % (ways * replicas):
        raise InputError(
            f"rollout_tensor_parallelism times rollout_data_parallelism must divide the {devices} device(s). "
            "Lower or remove them."
        )
    return ways


def sampler_bytes(manifest: Manifest, config: Config, devices: int, memory: float) -> float:
    """On a device: a copy of the weights, and a cache, which takes at most half of what those leave."""
    if not config.rl.use_rl:
        return 0
    ways = sampler_tensor_ways(config, devices)
    replicas = config.rl.rollout_data_parallelism
    shards = devices // replicas if replicas > 0 else ways
    weights = _bytes_in_use(manifest, config.compute.weight_quantization, config) / shards
    length = config.data.max_target_length or 0
    of_a_slot = sum(cost.count * cost.cached * min(cost.window or length, length) for cost in manifest.costs)
    cache = min(config.batch.global_batch_size or 1, MOST_ROLLOUTS) * of_a_slot / devices
    cache *= 1 if config.decode.quantize_kvcache else computed_bytes(config)
    return weights + min(cache, max(memory - weights, 0) / 2)
