"""Plans the devices, the sharding and the memory of RL's sampler, without JAX."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.plan.auxiliary_memory import inference_bytes
from maxdeck.engine.plan.hardware import GPUS_PER_HOST
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.trainable import computed_bytes
from maxdeck.engine.rl.config import RlConfig

if TYPE_CHECKING:
    from jax import Device

_CHIPS_PER_POD_HOST = 4


class SamplerMesh(NamedTuple):
    """Describes the mesh of one sampler. Each host has a sampler of its own, unless one spans them all."""

    samplers: int
    replicas: int
    fsdp: int
    tensor: int


def by_host(devices: Sequence["Device"]) -> list[list["Device"]]:
    """Returns each host's devices, in order."""
    found = defaultdict(list)
    for device in sorted(devices, key=lambda x: (x.process_index, x.id)):
        found[device.process_index].append(device)
    return [*found.values()]


def split_devices(config: Config, devices: Sequence["Device"]) -> tuple[Sequence["Device"], Sequence["Device"]]:
    """Returns the trainer's devices, which are the first of each host, and the sampler's, which are the last."""
    settings = config.section(RlConfig)
    if not settings.splits_devices:
        return devices, devices
    hosts = by_host(devices)
    fractions = settings.trainer_devices_fraction, settings.sampler_devices_fraction
    trainer, sampler = (int(fraction * len(hosts[0]) + 1e-6) for fraction in fractions)
    if not (trainer and sampler):
        raise InputError(
            f"trainer_devices_fraction and sampler_devices_fraction must each give at least one of a host's "
            f"{len(hosts[0])} device(s). Set both to 1 to share them."
        )
    return [x for own in hosts for x in own[:trainer]], [x for own in hosts for x in own[-sampler:]]


def sampler_mesh(config: Config, devices: int, hosts: int) -> SamplerMesh:
    """Returns the sampler's mesh, by default with as much tensor parallelism as the heads and a host allow.

    Replicas take the remaining devices. If their number is given, FSDP takes what is left.
    """
    settings = config.section(RlConfig)
    asked_replicas = max(settings.rollout_data_parallelism, 0)
    asked_tensor = settings.rollout_tensor_parallelism or 1
    samplers = 1 if asked_tensor > devices // hosts or asked_replicas % hosts else hosts
    size = devices // samplers
    replicas = asked_replicas // samplers
    heads = config.model.base_num_query_heads or 1, config.model.base_num_kv_heads or 1
    tensor = settings.rollout_tensor_parallelism or math.gcd(size // max(replicas, 1), *heads)
    if size % (tensor * max(replicas, 1)):
        raise InputError(
            f"rollout_tensor_parallelism times rollout_data_parallelism must divide the {devices} device(s). "
            "Lower or remove them."
        )
    replicas = replicas or size // tensor
    return SamplerMesh(samplers, replicas, size // (replicas * tensor), tensor)


def sampler_slots(config: Config, samplers: int) -> int:
    """Returns the most completions that one sampler decodes at a time."""
    settings = config.section(RlConfig)
    prompts = math.ceil((config.batch.global_batch_size or 1) / settings.num_generations / samplers)
    return min(prompts * settings.num_generations * (1 + settings.off_policy_steps), settings.max_concurrency)


def sampler_bytes(manifest: Manifest, config: Config, devices: int, platform: str, memory: float) -> float:
    """Returns a trainer device's bytes for the sampler's weights and KV cache, which gets at most half of the rest."""
    is_pod = platform != "cpu" and devices > GPUS_PER_HOST
    hosts = devices // (GPUS_PER_HOST if platform == "gpu" else _CHIPS_PER_POD_HOST) if is_pod else 1
    has_own_devices = config.section(RlConfig).has_own_sampler_devices
    if has_own_devices:  # The trainer's devices then only hold a host's copy of the weights, on its way there.
        return inference_bytes(manifest, config.compute.weight_quantization, config) * hosts / devices
    mesh = sampler_mesh(config, devices, hosts)
    weights = inference_bytes(manifest, config.compute.weight_quantization, config) / (mesh.fsdp * mesh.tensor)
    length = config.data.max_target_length or 0
    elements_per_request = sum(cost.count * cost.cached * min(cost.window or length, length) for cost in manifest.costs)
    cache = sampler_slots(config, mesh.samplers) * mesh.samplers * elements_per_request / devices
    cache *= 1 if config.decode.quantize_kvcache else computed_bytes(config)
    return weights + min(cache, max(memory - weights, 0) / 2)
