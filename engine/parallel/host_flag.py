"""Tells all hosts whether any of them has something to exchange, through the devices and not the coordinator.

A barrier at the coordinator takes a request from every host. An all-reduce of one number does not load any host, and
it costs no wait if it is dispatched one step before it is read.
"""

from functools import cache

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdeck.engine.parallel import hosts


@cache
def _all_reduce(mesh: Mesh) -> tuple[jax.stages.Compiled, dict[bool, jax.Array]]:
    """Returns the program that takes the maximum over all devices, and this host's input for each value of its flag."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def on_own_devices(value: bool) -> jax.Array:
        return jax.make_array_from_callback((mesh.size,), sharding, lambda _: np.array([value], np.int32))

    def any_host(flags: jax.Array) -> jax.Array:
        return flags.max()

    inputs = {value: on_own_devices(value) for value in (False, True)}
    program = jax.jit(any_host, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return program.lower(inputs[False]).compile(), inputs


class HostFlag:
    """Computes the logical OR of one flag per host. Every host's main thread must make the same calls."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._result: jax.Array | bool = True

    def send(self, is_set: bool) -> None:
        """Dispatches the all-reduce behind the work that the devices already have, and does not wait for it."""
        if hosts.count() == 1:
            self._result = is_set
            return
        program, inputs = _all_reduce(self._mesh)
        result = program(inputs[is_set])
        hosts.note_collective(result)
        self._result = result

    def receive(self) -> bool:
        """Returns whether any host set the flag in the latest `send`. Before the first one, it returns True."""
        if isinstance(self._result, bool):
            return self._result
        hosts.wait_for_devices(self._result)
        return bool(np.asarray(self._result))
