"""Finds this process's index among a job's hosts, and connects the hosts through `jax.distributed`."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxdeck.engine.config import maxtext
from maxdeck.engine.config.schema import ELASTIC_KEYS, HostsConfig
from maxdeck.engine.errors import InputError, JobError, first_line, short_list
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.gloo import gloo_filtered
from maxdeck.engine.runs import membership
from maxdeck.engine.storage import hub

PROCESS_KEYS = ("coordinator_address", "num_processes", "process_id")
# These make libtpu treat this worker as a whole slice. A worker of a multi-host slice always has four chips.
_ONE_WORKER = {
    **dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"), "1,1,1"),
    **dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), "2,2,1"),
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


@dataclass(frozen=True)
class ProcessInfo:
    """Holds this process's index among the job's processes, and how to reach their coordinator."""

    index: int = 0
    count: int = 1
    address: str = ""
    scheduler: Any = None  # JAX's cluster environment, which provides the address if none is given.
    device: int | None = None  # This process's GPU, if there is one process per GPU.
    slice_size: int = 1  # The number of processes in a slice, which can only work together.
    uses_gloo: bool = False  # Whether its collectives run on the CPU.


def process_key_problems(config: HostsConfig) -> Iterator[str]:
    """Yields a message for each way in which the keys for multi-host jobs contradict each other."""
    missing = [name for name in PROCESS_KEYS if getattr(config, name) in ("", None)]
    if 0 < len(missing) < len(PROCESS_KEYS):
        yield f"{', '.join(PROCESS_KEYS)} must be set together. Set {' and '.join(missing)} too."
    elif not missing and config.skip_jax_distributed_system:
        yield "skip_jax_distributed_system=true runs on this host alone. Remove it, or remove coordinator_address."
    elif not missing and (config.process_id or 0) >= (config.num_processes or 1):
        yield f"process_id={config.process_id} counts from 0, and must be less than num_processes."


def find_process_info(config: HostsConfig, platform: str) -> ProcessInfo:
    """Finds this process's index from the config, a TPU pod's metadata, or Slurm, in that order."""
    if config.skip_jax_distributed_system:
        return ProcessInfo()
    is_cpu = platform == "cpu"
    if config.num_processes:
        return ProcessInfo(config.process_id or 0, config.num_processes, config.coordinator_address, uses_gloo=is_cpu)
    if platform == "tpu":
        place = _on_a_pod()
        if place.count > 1:
            return place
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))  # Only srun sets it, not a batch script's shell.
    if tasks > 1:
        from jax._src.clusters import SlurmCluster

        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", tasks))
        sees_several = "," in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        device = SlurmCluster.get_local_process_id() if tasks > nodes and sees_several else None
        slice_size = tasks if tasks % nodes else tasks // nodes
        return ProcessInfo(SlurmCluster.get_process_id(), tasks, "", SlurmCluster, device, slice_size, is_cpu)
    return ProcessInfo()


def is_elastic(config: HostsConfig, place: ProcessInfo) -> bool:
    """Returns whether the job is elastic. If not, it warns about elastic keys that differ from MaxText's defaults."""
    if config.elastic_enabled and place.count > 1:
        return True
    given = config.model_dump(include=ELASTIC_KEYS, exclude_defaults=True)
    if idle := [name for name, value in given.items() if value != maxtext.table()["defaults"].get(name)]:
        notice(f"These keys have no effect without elastic_enabled=true and several hosts: {short_list(idle)}.")
    return False


def _on_a_pod() -> ProcessInfo:
    from jax._src.clusters import GceTpuCluster, GkeTpuCluster

    try:
        pod = next((kind for kind in (GkeTpuCluster, GceTpuCluster) if kind.is_env_present()), None)
        if pod is None:
            return ProcessInfo()
        count = pod.get_process_count()
        return ProcessInfo(pod.get_process_id(), count, scheduler=pod, slice_size=count // pod._get_num_slices())
    except (OSError, ValueError, RuntimeError) as error:
        notice(f"Could not tell whether this TPU is part of a pod, so it is used on its own: {first_line(error)}")
        return ProcessInfo()


def keep_to_this_worker() -> None:
    """Restricts libtpu to this worker's chips. Otherwise it waits for every worker of the pod, needed or not."""
    if "TPU_PROCESS_BOUNDS" not in os.environ and _on_a_pod().count > 1:
        notice("This TPU is one worker of a pod, and only its own chips are used.")
        for name in [name for name in os.environ if name.startswith(("MEGASCALE_", "TPU_PROCESS_ADDRESSES"))]:
            del os.environ[name]
        os.environ.update(_ONE_WORKER)


@contextlib.contextmanager
def connected_hosts(place: ProcessInfo, config: HostsConfig, folder: Path | None) -> Iterator[None]:
    """Connects the hosts for the duration of the block. Enter it before `open_devices`.

    No host leaves before all have finished, and a host that fails tells the others. All must be able to see `folder`.
    """
    if place.count == 1:
        yield
        return
    try:
        _connect(place, config, folder)
    except RuntimeError as error:
        raise JobError(f"Could not join the other hosts: {first_line(error)}") from error
    output = gloo_filtered() if place.uses_gloo else contextlib.nullcontext()
    with output, hosts.leaving_together(config.jax_distributed_heartbeat_timeout):
        if folder is not None:
            _require_shared(folder)
        # Each host has resolved its models to read the config, and a branch may have moved in between.
        with hub.among_hosts(hosts.from_first(hub.snapshots, topic="commits"), hosts.computed_once):
            yield


def _connect(place: ProcessInfo, config: HostsConfig, folder: Path | None) -> None:
    import jax

    timeout = config.jax_distributed_initialization_timeout
    heartbeat = config.jax_distributed_heartbeat_timeout
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept the loop's SIGTERM.
    address = place.address or place.scheduler.get_coordinator_address(timeout, os.environ.get("JAX_COORDINATOR_PORT"))
    deadline = time.monotonic() + timeout

    def connect() -> None:
        jax.distributed.initialize(
            address,
            place.count,
            place.index,
            place.device,
            cluster_detection_method="deactivate",
            initialization_timeout=timeout + 60,  # At its own timeout, JAX aborts the process.
            heartbeat_timeout_seconds=heartbeat,
            shutdown_timeout_seconds=heartbeat,
        )

    announced = (
        membership.announce_waiting(folder, place.index, place.count) if folder else contextlib.nullcontext(list)
    )
    with announced as absent:

        def report() -> None:
            missing = absent()
            awaited = f"{hosts.named(missing)}, not seen in {folder}" if missing else f"an answer from {address}"
            if time.monotonic() > deadline:
                hosts.exit_without_barrier(1)
                raise JobError(
                    f"Waited {timeout} s for {awaited}. Run the same command on all {place.count} hosts, check that "
                    f"they can reach {address}, or raise jax_distributed_initialization_timeout."
                )
            notice(f"Waiting for {awaited}.")

        hosts.wait_with_progress(connect, report, min(timeout, hosts.PROGRESS_SECONDS))
    if isinstance(sys.stdout, io.TextIOWrapper):  # JAX aborts a process that loses another, with whatever is buffered.
        sys.stdout.reconfigure(line_buffering=True)


def _require_shared(folder: Path) -> None:
    hosts.exchange()  # Wait until every host has removed its marker file, and with it the folder if that is empty.
    with membership.shared_folder_marker(folder) if hosts.is_first() else contextlib.nullcontext("") as name:
        is_seen = membership.wait_for_file(folder, hosts.from_first(name))
        without_access = hosts.exchange(None if is_seen else True)
    if without_access:
        raise InputError(
            f"{hosts.named(without_access)} cannot see what host0 writes to {folder}. "
            "Set base_output_directory to a bucket or to a file system that every host has mounted, "
            "with the same run_name on each."
        )
