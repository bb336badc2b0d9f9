"""Decides whether a job that has no room to keep its projections should offload them or recompute them."""

import os

from maxdeck.engine.config.resolved import BatchedConfig
from maxdeck.engine.plan.memory import estimate_memory, kept_elements, state_bytes
from maxdeck.engine.plan.per_device import DeviceShare
from maxdeck.engine.plan.remat import OFFLOADED_UNDER
from maxdeck.engine.plan.timing import Network, estimate_time
from maxdeck.engine.plan.trainable import computed_bytes

ASSUMED_HOST_BYTES = 48 * 2**30  # For each device, where the host is not this machine.
_USABLE_ON_A_HOST = 0.5  # The rest is for the data loader, the compiler and the file cache.
_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DEFAULT_PINNED_GB = 64


def offload_or_full(
    division: DeviceShare, config: BatchedConfig, network: Network, usable_bytes: float, host_bytes: float
) -> str:
    """Returns the fastest of `full` and the offloading remat policies that fit, by the planner's estimates.

    `usable_bytes` is what a step may use of a device, and `host_bytes` is one device's share of its host's memory.
    """
    chip = network.hardware.chip
    offered = {"full": config.updated(remat_policy="full")}
    for policy in OFFLOADED_UNDER:
        tried = config.updated(remat_policy=policy)
        fits_device = estimate_memory(division, tried, chip).total < usable_bytes
        if fits_device and _fits_host(division, tried, network, host_bytes):
            offered[policy] = tried
    return min(offered, key=lambda policy: estimate_time(division, offered[policy], network).seconds)


def _fits_host(division: DeviceShare, config: BatchedConfig, network: Network, host_bytes: float) -> bool:
    """Returns whether the host has room for what is offloaded, beside the copy of the state that a save makes."""
    pinned = computed_bytes(config) * kept_elements(division, config, division.tokens(config), on_host=True)
    if config.parallel.optimizer_memory_host_offload:
        pinned += division.stored * division.slot_bytes
    hardware = network.hardware
    if hardware.chip.platform == "gpu" and pinned * hardware.devices / hardware.hosts > _pinned_limit_bytes():
        return False
    return pinned + state_bytes(division, config) < _USABLE_ON_A_HOST * host_bytes


def _pinned_limit_bytes() -> float:
    """Returns the pinned memory that XLA allows a process on a GPU host."""
    given = os.environ.get(_PINNED_LIMIT, "")
    return 1e9 * (int(given) if given.isdecimal() else _DEFAULT_PINNED_GB)
