"""Opens the devices for inference: this host's, or those of several hosts that all run the same command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.cluster import ProcessInfo, connected_hosts, find_process_info
from maxdeck.engine.parallel.devices import choose_platform, open_devices
from maxdeck.engine.storage.digests import digest_of

if TYPE_CHECKING:
    from jax import Device


@contextmanager
def inference_devices(config: Config, *inputs: object) -> Iterator[list["Device"]]:
    """Connects the hosts if the keys ask for several, and yields all their devices.

    Every host schedules the same calls for itself, so the hosts' `inputs` must have the same `repr`.
    """
    place = ProcessInfo()
    if config.hosts.decode_on_all_hosts or config.hosts.num_processes:
        place = find_process_info(config.hosts, choose_platform(config.hardware, quiet=True))
    with connected_hosts(place, config.hosts, None):
        require_same_inputs(config.decode, config.compute, config.parallel, config.data.max_target_length, inputs)
        yield open_devices(config.hardware)


def require_same_inputs(*inputs: object) -> None:
    """Raises on every host unless all were given inputs with the same `repr`."""
    if hosts.count() == 1:
        return
    digests = hosts.exchange(digest_of(repr(inputs)), topic="inputs")
    if others := [host for host, digest in digests.items() if digest != digests[0]]:
        raise InputError(
            f"{hosts.named(others)} got other input or options than host0. Run the same command on every host, with "
            "the same files."
        )
