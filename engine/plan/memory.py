"""Estimates a device's peak memory in a step. docs/planning.md has the method, and how close it comes."""

import math
from typing import NamedTuple

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.plan.hardware import Chip
from maxdeck.engine.plan.mesh_checks import uses_diloco
from maxdeck.engine.plan.per_device import DeviceShare
from maxdeck.engine.plan.remat import LAYER_INPUT, saved_activations
from maxdeck.engine.plan.trainable import computed_bytes, stored_bytes

# Fitted to libtpu's answers by benchmarks/planning.py.
_LIVE_IN_A_LAYER = 1.15  # Times a layer's activations, while its backward pass runs.
_KEPT_BY_A_SCAN = 2.3  # Without remat. It stores intermediates that XLA would otherwise fuse away.
_WEIGHT_COPIES = 2.3  # Of the current layer: gathered, transposed, and its gradient.
_IN_TRANSIT = 0.15  # Of an offloaded optimizer's state.
_BYTES_A_LOGIT = 4


class MemoryEstimate(NamedTuple):
    """Holds one device's bytes by use at the peak, which comes in the loss or in the backward pass."""

    weights: float
    optimizer: float
    gradients: float
    activations: float
    logits: float

    @property
    def total(self) -> float:
        """Returns the bytes of all uses together."""
        return sum(self)


def loss_chunk(tokens: int, platform: str, given: int | None) -> int:
    """Returns the tokens per chunk of the loss: `given`, or else a default.

    Each chunk rereads the output table's whole gradient, so default chunks are large; but a device has at least two.
    """
    return given or max(1, min(512 if platform == "cpu" else 4096, -(-tokens // 2)))


def _state(division: DeviceShare, config: BatchedConfig) -> tuple[float, float, float]:
    """Returns the weights that a device stores, the number that it updates, and its optimizer's bytes."""
    sharding = division.sharding
    stored = division.stored
    parallel = config.parallel
    own = stored / (sharding.sizes["data"] if parallel.shard_optimizer_over_data else 1)
    slots = own * (division.slot_bytes + 8 * division.trained_share * uses_diloco(config, sharding))
    return stored, own * division.trained_share, slots * (_IN_TRANSIT if parallel.optimizer_memory_host_offload else 1)


def state_bytes(division: DeviceShare, config: BatchedConfig) -> float:
    """Returns a device's bytes of weights, gradients and optimizer state."""
    stored, updated, optimizer = _state(division, config)
    return division.weight_bytes * stored + 4 * updated + optimizer


def scans_layers(config: BatchedConfig, platform: str, division: DeviceShare) -> bool:
    """Returns `scan_layers`. If that is unset, layers are scanned on TPUs, with remat, or if there are over 32."""
    is_deep = sum(len(group.layers) for group in division.outline.groups) > 32
    prefers_scan = platform == "tpu" or config.compute.remat_policy != "none" or is_deep
    return prefers_scan if config.compute.scan_layers is None else config.compute.scan_layers


def gathered_ahead(division: DeviceShare, config: BatchedConfig, chip: Chip) -> float:
    """Returns the bytes of the weights that are gathered ahead for the scan's next iteration, or 0.

    One iteration is a whole pattern of layers.
    """
    wanted = config.parallel.gather_weights_ahead
    size = computed_bytes(config)
    if chip.platform != "tpu" or wanted is False or not division.sharding.at_rest["embed"]:
        return 0
    needed = size * division.outline.period * max(part.gathered for part in division.parts[1:])
    return needed if wanted or needed < 0.1 * chip.memory * 2**30 else 0


def estimate_memory(division: DeviceShare, config: BatchedConfig, chip: Chip) -> MemoryEstimate:
    """Returns the largest of a device's needs in the loss, in a layer's backward pass and at the update."""
    layers = division.parts[1:]
    tokens = division.tokens(config)
    size = computed_bytes(config)
    weight_size = division.weight_bytes
    stored, moments, optimizer = _state(division, config)
    in_layers = sum(x.layers * x.stored for x in layers)
    accumulated = 4 * moments * (config.batch.gradient_accumulation_steps > 1)
    is_cast = size != stored_bytes(config)
    state = weight_size * stored + size * in_layers * is_cast  # XLA casts all the layers at once.
    kept = size * kept_elements(division, config, tokens)
    if config.compute.remat_policy == "none" and scans_layers(config, chip.platform, division):
        kept *= _KEPT_BY_A_SCAN

    vocab_rows = division.vocab_rows
    width = division.outline.table.shape[1]
    chunk = min(loss_chunk(math.ceil(tokens), chip.platform, config.compute.loss_chunk_tokens), tokens)
    logits = chunk * vocab_rows * _BYTES_A_LOGIT + tokens * width * 3 * size
    in_loss = MemoryEstimate(
        state + size * vocab_rows * width, optimizer, accumulated + 4 * vocab_rows * width, kept, logits
    )

    busiest = max(layers, key=lambda x: _LIVE_IN_A_LAYER * x.activations * division.passes(x, tokens)[1] + x.gathered)
    live_activations = size * _LIVE_IN_A_LAYER * busiest.activations * division.passes(busiest, tokens)[1]
    piped = sum(
        part.layers * part.stored for part in layers if part.is_pipelined
    )  # Their sum over the ticks is a copy.
    gradients = accumulated + 4 * (stored - division.stored_table + piped) * division.trained_share
    in_layer = MemoryEstimate(
        state + size * _WEIGHT_COPIES * busiest.gathered + gathered_ahead(division, config, chip),
        optimizer,
        gradients,
        kept + live_activations,
        0,
    )
    at_the_end = MemoryEstimate(weight_size * stored, optimizer, gradients + 4 * vocab_rows * width, 0, 0)
    peak = max(in_loss, in_layer, at_the_end, key=sum)
    devices = math.prod(division.sharding.sizes.values())
    sampler = config.kind.sampler_bytes(division.outline.manifest, devices, chip.memory * 2**30)
    return peak._replace(weights=peak.weights + sampler)


def kept_elements(division: DeviceShare, config: BatchedConfig, tokens: float, *, on_host: bool = False) -> float:
    """Returns the activation elements that are saved for the backward pass, on the device or on the host."""
    policy = config.compute.remat_policy or "full"
    sharding = division.sharding
    total = 0.0
    names = saved_activations(policy, dict(config.custom_remat))[on_host]
    residual = division.outline.residual * sharding.ways("length") / sharding.ways("residual")
    for part in division.parts[1:]:
        passes, each = division.passes(part, tokens)
        named = residual * (LAYER_INPUT in names) + sum(part.named[name] for name in names)
        total += part.layers * passes * each * (part.activations if policy == "none" and not on_host else named)
    towers = division.towers
    total += tokens * (towers.activations if policy == "none" and not on_host else sum(towers.named[x] for x in names))
    return total + (4 * tokens * sharding.sizes["pipeline"] * residual if division.schedule and not on_host else 0)
