"""Reading a compiled program's text."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxdeck.engine.plan.collectives import Collective, HloProgram
from support import build


def test_a_loop_s_collectives_count_once_for_each_trip():
    def inner(x, _):
        return jnp.sin(jax.lax.psum(x, "fsdp")), None

    def outer(x, _):
        x = jax.lax.scan(inner, x, length=5)[0]
        return jnp.cos(jax.lax.all_gather(x, "fsdp")).prod(0), None

    run = build(fsdp=4).layout.per_shard(lambda x: jax.lax.scan(outer, x, length=3)[0], *[PartitionSpec("fsdp")] * 2)
    text = jax.jit(run).lower(jnp.ones((8, 16))).compile().as_text()
    expected = [Collective("all-reduce", 128, 15), Collective("all-gather", 512, 3)]
    assert HloProgram(text).collectives() == expected
    assert HloProgram(text.replace("known_trip_count", "as_on_a_tpu")).collectives() == expected
