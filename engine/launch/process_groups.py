"""Decides which of an elastic job's hosts can train together, and how the job is configured on them."""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maxdeck.engine.config.axes import mesh_problems
from maxdeck.engine.config.schema import ELASTIC_KEYS, Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel.cluster import ProcessInfo
from maxdeck.engine.runs.membership import ProcessGroup

_JAX_PORT = "8476"


@dataclass(frozen=True)
class ElasticCluster:
    """Describes all the hosts that the job was started on, as seen from one. A slice joins and leaves as a whole."""

    config: Config
    place: ProcessInfo
    platform: str
    flags: tuple[str, ...] = ()  # Of `maxdeck train`.

    @property
    def slices(self) -> int:
        """Returns the number of slices at full size."""
        return self.place.count // self.place.slice_size

    @cached_property
    def sizes(self) -> list[int]:
        """Returns the numbers of slices that the config allows, smallest first."""
        fewest = self.config.hosts.elastic_min_slice_count
        if fewest > self.slices:
            raise InputError(f"elastic_min_slice_count={fewest}, but the job has {self.slices} slice(s). Lower it.")
        fewer = range(self.slices if fewest < 0 else fewest, self.slices)
        return [*(size for size in fewer if self._mesh_fits(size)), self.slices]

    def best_of(self, present: Collection[int]) -> list[int]:
        """Returns the hosts of the largest allowed set of whole slices among `present`, or an empty list."""
        each = self.place.slice_size
        slices = (range(first, first + each) for first in range(0, self.place.count, each))
        whole = [hosts for hosts in slices if all(host in present for host in hosts)]
        size = max((size for size in self.sizes if size <= len(whole)), default=0)
        return [host for hosts in whole[:size] for host in hosts]

    def own_address(self) -> str:
        """Returns the coordinator address at which the others reach this host, if it is the first."""
        if not self.place.address:
            return f"{socket.gethostname()}:{os.environ.get('JAX_COORDINATOR_PORT', _JAX_PORT)}"
        first, _, port = self.place.address.rpartition(":")
        if self.place.index == 0:
            return self.place.address
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((first, int(port)))  # Sends nothing. It picks the interface that leads there.
            return f"{probe.getsockname()[0]}:{port}"
        return f"{socket.gethostname()}:{port}"

    def settings(self, team: ProcessGroup) -> dict[str, Any]:
        """Returns the job's keys for a process group. Fewer hosts get more microbatches, to keep memory level."""
        config = self.config
        count = len(team.hosts)
        batch = self.config.batch
        config = config.updated(simulate_devices=config.hardware.simulate_devices * count // self.place.count)
        if count < self.place.count:
            steps = -(-batch.gradient_accumulation_steps * self.place.count // count)
            config = config.updated(gradient_accumulation_steps=min(steps, batch.global_batch_size or steps))
        given = {name for section in config.sections.values() for name in section.model_fields_set}
        return {name: value for name, value in config.flat().items() if name in given - ELASTIC_KEYS}

    def arguments(self, team: ProcessGroup) -> list[str]:
        """Returns the key=value arguments that join this host to a process group."""
        index = team.hosts.index(self.place.index)
        return [f"coordinator_address={team.address}", f"num_processes={len(team.hosts)}", f"process_id={index}"]

    def variables(self, team: ProcessGroup) -> dict[str, str]:
        """Returns the environment variables that select this host's GPU, or connect the group's TPU slices."""
        if self.place.device is not None:
            return {"JAX_LOCAL_DEVICE_IDS": str(self.place.device)}
        if self.platform != "tpu" or self.slices == 1:
            return {}
        return {  # libtpu uses these to find the other slices.
            "MEGASCALE_NUM_SLICES": str(len(team.hosts) // self.place.slice_size),
            "MEGASCALE_SLICE_ID": str(team.hosts.index(self.place.index) // self.place.slice_size),
            "MEGASCALE_COORDINATOR_ADDRESS": team.address.rpartition(":")[0],
        }

    def _mesh_fits(self, slices: int) -> bool:
        hardware = self.config.hardware
        hosts = slices * self.place.slice_size
        if self.platform == "cpu":
            return not any(mesh_problems(hardware, hosts * (hardware.simulate_devices // self.place.count or 1)))
        if gpus := os.environ.get("JAX_LOCAL_DEVICE_IDS"):  # `launch local` has divided one machine's GPUs.
            return not any(mesh_problems(hardware, hosts * len(gpus.split(","))))
        return not any(mesh_problems(hardware, None, slices))
