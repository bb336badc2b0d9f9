"""The automatic remat policy offloads projections before it recomputes everything, where that fits and should pay."""

import pytest

from lowering import lower
from maxdeck.engine.config.axes import mesh_shape
from maxdeck.engine.jobs.planning import manifest_of, planned_config
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import find_slice
from maxdeck.engine.plan.offloading import offload_or_full
from maxdeck.engine.plan.per_device import DeviceShare, ModelOutline
from maxdeck.engine.plan.sharding import Sharding, read_rules
from maxdeck.engine.plan.timing import Network

GIB = 2**30
ROWS = ["per_device_batch_size=1", "max_target_length=8192"]
OFFLOADS = "qkv_proj_offloaded"


def chosen(model, name, *keys, device_gib=70, host_gib=200):
    hardware = find_slice(name)
    config = with_batch(planned_config([f"model_name={model}", *ROWS, *keys]), "tpu", hardware.all_devices)
    shape = mesh_shape(config.hardware, hardware.all_devices, hardware.islands)
    sharding = Sharding(tuple(shape.sizes.items()), read_rules())
    division = DeviceShare(ModelOutline(manifest_of(config)), config, sharding)
    return offload_or_full(division, config, Network(hardware, shape), device_gib * GIB, host_gib * GIB)


def test_it_offloads_only_where_the_transfer_is_quicker_than_recomputing():
    assert chosen("llama3.1-70b", "v6e-256") == OFFLOADS
    assert chosen("llama3.1-70b", "v5p-512") == "full"  # Its link to the host is half as fast.
    assert chosen("llama3.1-8b", "v6e-256") == "full"  # Narrow layers are cheap to recompute.


def test_it_needs_room_on_the_device_and_on_the_host():
    """The queries, keys and values are 80 layers x 8192 tokens x 10240 x 2 bytes, which is 12.5 GiB."""
    assert chosen("llama3.1-70b", "v6e-256", host_gib=40) == OFFLOADS
    assert chosen("llama3.1-70b", "v6e-256", host_gib=25) == "full"
    assert chosen("llama3.1-70b", "v6e-256", device_gib=10) == "full"


def test_a_gpu_host_stays_within_xlas_limit_on_pinned_memory(monkeypatch):
    job = ("llama3.1-70b", "h100-64", "dcn_fsdp_parallelism=8")
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    assert chosen(*job) == "full"
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "128")
    assert chosen(*job) == OFFLOADS


@pytest.mark.short
def test_a_job_that_leaves_the_policy_open_gets_a_step_that_offloads():
    job = ["model_name=llama3.1-70b", "enable_lora=true", "base_num_decoder_layers=16", "max_target_length=8192"]
    step = lower("v6e-8", *job, "per_device_batch_size=2")
    assert step.config.compute.remat_policy == OFFLOADS and "pinned_host" in step.text
    asked = lower("v6e-8", *job, "per_device_batch_size=2", "remat_policy=full")
    assert "pinned_host" not in asked.text
