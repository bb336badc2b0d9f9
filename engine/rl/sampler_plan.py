"""Plans the sharding and the memory of RL's sampler, without JAX."""

import math

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.auxiliary_memory import inference_bytes
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.trainable import computed_bytes
from maxdeck.engine.rl.config import RlConfig

MAX_CONCURRENT_ROLLOUTS = 256  # No more completions than this are decoded at a time.


def sampler_tensor_ways(config: Config, devices: int) -> int:
    """Returns the sampler's tensor parallelism, by default as much as the heads allow.

    Replicas take the remaining devices. If their number is given, FSDP takes what is left.
    """
    replicas = max(config.section(RlConfig).rollout_data_parallelism, 1)
    heads = config.model.base_num_query_heads or 1, config.model.base_num_kv_heads or 1
    ways = config.section(RlConfig).rollout_tensor_parallelism or math.gcd(devices // replicas, *heads)
    if devices % (ways * replicas):
        raise InputError(
            f"rollout_tensor_parallelism times rollout_data_parallelism must divide the {devices} device(s). "
            "Lower or remove them."
        )
    return ways


def sampler_bytes(manifest: Manifest, config: Config, devices: int, memory: float) -> float:
    """Returns a device's bytes for the sampler's weights and its KV cache, which gets at most half of the rest."""
    ways = sampler_tensor_ways(config, devices)
    replicas = config.section(RlConfig).rollout_data_parallelism
    shards = devices // replicas if replicas > 0 else ways
    weights = inference_bytes(manifest, config.compute.weight_quantization, config) / shards
    length = config.data.max_target_length or 0
    elements_per_request = sum(cost.count * cost.cached * min(cost.window or length, length) for cost in manifest.costs)
    cache = min(config.batch.global_batch_size or 1, MAX_CONCURRENT_ROLLOUTS) * elements_per_request / devices
    cache *= 1 if config.decode.quantize_kvcache else computed_bytes(config)
    return weights + min(cache, max(memory - weights, 0) / 2)
