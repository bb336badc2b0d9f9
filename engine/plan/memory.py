"""Estimates a device's peak memory in a step. docs/planning.md has the method, and how close it comes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.plan.batch import assumed_segments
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

# Read from the GPU compiler's buffer assignments for the fitted cases of benchmarks/planning.py.
_TRANSPOSED_TO_GATHER = 0.35  # Of scanned dense weights under FSDP, of which XLA keeps a transposed copy.
_EXPERT_TRANSPOSES = 1.4  # Further copies of the current layer's experts, in the layouts that their kernel takes.
_RECOMPUTED_AHEAD = 0.7  # Of a pattern's other layers. The scheduler recomputes them while it waits for collectives.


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
    peaks = _peaks_on_gpu if chip.platform == "gpu" else _peaks_on_tpu
    peak = max(peaks(division, config, chip), key=sum)
    devices = math.prod(division.sharding.sizes.values())
    sampler = config.kind.sampler_bytes(division.outline.manifest, devices, chip.platform, chip.memory * 2**30)
    return peak._replace(weights=peak.weights + sampler)


def _peaks_on_tpu(division: DeviceShare, config: BatchedConfig, chip: Chip) -> Iterator[MemoryEstimate]:
    """Yields the needs at each of the three peaks, as libtpu lays a step out. A CPU is estimated in the same way."""
    layers = division.parts[1:]
    tokens = division.tokens(config)
    size = computed_bytes(config)
    weight_size = division.weight_bytes
    stored, moments, optimizer = _state(division, config)
    in_layers = sum(x.layers * x.stored for x in layers)
    accumulated = 4 * moments * (config.batch.gradient_accumulation_steps > 1)
    is_cast = size != stored_bytes(config)
    state = weight_size * stored + size * in_layers * is_cast  # XLA casts all the layers at once.
    kept = _kept_bytes(division, config, chip)

    vocab_rows = division.vocab_rows
    width = division.outline.table.shape[1]
    chunk = min(loss_chunk(math.ceil(tokens), chip.platform, config.compute.loss_chunk_tokens), tokens)
    logits = chunk * vocab_rows * _BYTES_A_LOGIT + tokens * width * 3 * size
    yield MemoryEstimate(
        state + size * vocab_rows * width, optimizer, accumulated + 4 * vocab_rows * width, kept, logits
    )

    busiest = max(layers, key=lambda x: _LIVE_IN_A_LAYER * x.activations * division.passes(x, tokens)[1] + x.gathered)
    live_activations = size * _LIVE_IN_A_LAYER * busiest.activations * division.passes(busiest, tokens)[1]
    piped = sum(
        part.layers * part.stored for part in layers if part.is_pipelined
    )  # Their sum over the ticks is a copy.
    gradients = accumulated + 4 * (stored - division.stored_table + piped) * division.trained_share
    yield MemoryEstimate(
        state + size * _WEIGHT_COPIES * busiest.gathered + gathered_ahead(division, config, chip),
        optimizer,
        gradients,
        kept + live_activations,
        0,
    )
    yield MemoryEstimate(weight_size * stored, optimizer, gradients + 4 * vocab_rows * width, 0, 0)


def _peaks_on_gpu(division: DeviceShare, config: BatchedConfig, chip: Chip) -> Iterator[MemoryEstimate]:
    """Yields the needs at each of the three peaks, as XLA's GPU compiler lays a step out.

    Unlike libtpu, it casts one layer at a time, and reduce-scatters ZeRO-1's gradients as it computes them.
    """
    tokens = division.tokens(config)
    size = computed_bytes(config)
    stored, updated, optimizer = _state(division, config)
    is_scanned = scans_layers(config, "gpu", division)
    accumulated = 4 * updated * (config.batch.gradient_accumulation_steps > 1)
    weights = division.weight_bytes * stored + _gpu_weight_copies(division, config)
    kept = _kept_bytes(division, config, chip) + _softmax_statistics(division, config)

    width = division.outline.table.shape[1]
    table = division.vocab_rows * width
    is_stored_for_use = size == stored_bytes(config) and not _uses_fsdp(division)
    table_gradient = 0 if config.lora.enable_lora else 4 * table
    chunk = min(loss_chunk(math.ceil(tokens), "gpu", config.compute.loss_chunk_tokens), tokens)
    # The fused loss has float32 logits and their cotangent in the compute dtype. Autodiff's cotangent is float32, and
    # it adds each chunk's gradient of the table to a sum in the compute dtype.
    is_fused = config.kind.is_next_token
    logit_bytes = 4 + (size if is_fused else 4)
    summed = 0 if is_fused else table_gradient * size / 4
    # On several GPUs, the loop is double-buffered, and a second gradient of the table follows the float32 logits.
    is_double_buffered = is_fused and math.prod(division.sharding.sizes.values()) > 1
    second = max(0, table_gradient - 4 * chunk * division.vocab_rows) if is_double_buffered else 0
    yield MemoryEstimate(
        weights + (0 if is_stored_for_use else size * table),
        optimizer,
        accumulated + table_gradient + summed + second,
        kept,
        chunk * division.vocab_rows * logit_bytes + tokens * width * 3 * size,
    )

    layers = division.parts[1:]
    busiest = max(layers, key=lambda x: x.activations * division.passes(x, tokens)[1] + x.gathered)
    period = division.outline.period if is_scanned else 1
    at_once = 1 + _RECOMPUTED_AHEAD * (period - 1)
    # Sequence parallelism gathers the input of both branches, and scatters their output.
    whole_rows = 4 * width * (division.sharding.ways("residual") > division.sharding.ways("length"))
    # Expert parallelism has a buffer to send and one to receive, in both directions.
    is_exchanged = busiest.routed and division.sharding.ways("expert") > 1
    exchanged = 4 * width * busiest.routed * division.buffer_factor(busiest.routed) if is_exchanged else 0
    live = size * (at_once * busiest.activations + whole_rows + exchanged) * division.passes(busiest, tokens)[1]
    piped = sum(part.layers * part.stored for part in layers if part.is_pipelined)
    gradients = accumulated + 4 * updated * (1 + piped / stored)
    yield MemoryEstimate(
        weights + size * (_WEIGHT_COPIES * period * busiest.gathered + _EXPERT_TRANSPOSES * busiest.gathered_experts),
        optimizer,
        gradients if is_scanned else accumulated,  # Unrolled, gradients take the place of freed activations.
        kept + live,
        0,
    )

    is_zero1 = updated < stored * division.trained_share  # It gathers the new weights beside the old ones.
    at_the_end = 4 * stored * division.trained_share if is_zero1 else gradients + table_gradient
    yield MemoryEstimate(division.weight_bytes * stored, optimizer, at_the_end, 0, 0)


def _uses_fsdp(division: DeviceShare) -> bool:
    return division.sharding.size(division.sharding.at_rest["embed"]) > 1


def _gpu_weight_copies(division: DeviceShare, config: BatchedConfig) -> float:
    """Returns the bytes of the copies of weights that stay on a GPU from the forward pass into the backward pass."""
    layers = division.parts[1:]
    size = computed_bytes(config)
    is_sharded = _uses_fsdp(division)
    copies = 0.0
    if config.compute.remat_policy == "none" and (is_sharded or size != stored_bytes(config)):
        copies += size * sum(x.layers * x.gathered for x in layers)  # Each matmul saves its cast and gathered weights.
    if is_sharded and scans_layers(config, "gpu", division):
        each = min(stored_bytes(config), division.weight_bytes)
        dense = sum(x.layers * (x.stored - x.stored_experts) for x in layers)
        # An all-gather joins the leading axis, which for experts is never the sharded one. So all are transposed.
        experts = sum(x.layers * x.stored_experts for x in layers if x.gathered_experts > x.stored_experts)
        copies += each * (_TRANSPOSED_TO_GATHER * dense + experts)
    if is_sharded and config.batch.gradient_accumulation_steps > 1:
        # XLA moves the gathered embedding table, and the zeros of its gradient, out of the loop over microbatches.
        copies += 2 * stored_bytes(config) * division.vocab_rows * division.outline.table.shape[1]
    return copies


def _softmax_statistics(division: DeviceShare, config: BatchedConfig) -> float:
    """Returns the bytes of cuDNN's saved softmax statistics, which have a full row for each possible document."""
    policy = config.compute.remat_policy or "full"
    if policy != "none" and "context" not in saved_activations(policy, dict(config.custom_remat)).device:
        return 0
    segments = config.kind.max_segments() or assumed_segments(config)
    rows = segments + 1 if segments > 1 else 1
    heads = division.outline.heads / division.sharding.ways("heads")
    attending = (part for part in division.parts[1:] if part.attention_flops)
    return 4 * rows * heads * sum(x.layers * math.prod(division.passes(x, division.tokens(config))) for x in attending)


def _kept_bytes(division: DeviceShare, config: BatchedConfig, chip: Chip) -> float:
    kept = computed_bytes(config) * kept_elements(division, config, division.tokens(config))
    is_scanned_without_remat = config.compute.remat_policy == "none" and scans_layers(config, chip.platform, division)
    return kept * _KEPT_BY_A_SCAN if is_scanned_without_remat else kept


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
