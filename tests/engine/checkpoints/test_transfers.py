"""How a save and a restore divide their work: chunks, hosts, memory and requests."""

import json
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdeck.engine.checkpoints import restore
from maxdeck.engine.checkpoints.manager import database, shards
from maxdeck.engine.checkpoints.manager.shards import Shard, ShardQueue
from maxdeck.engine.checkpoints.manager.tiers import RunTier
from maxdeck.engine.checkpoints.manager.writer import CheckpointWriter
from maxdeck.engine.checkpoints.native import CheckedReader
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.formats.native import Checkpoint
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.runs.folder import RunFolder

LAYOUTS = [(), ("a",), (None, "a", "b"), ("c", ("a", "b")), (None, None, ("c", "a"))]


def sharding(spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("a", "b", "c")), PartitionSpec(*spec))


def random_bits(dtype):
    """Every kind of value is among them: NaNs with payloads, subnormals and negative zeros."""
    bits = np.random.default_rng(0).integers(0, 2**32, (4, 12, 20)).astype(f"u{jnp.dtype(dtype).itemsize}")
    values = bits.view(jnp.dtype(dtype))
    values[0, 0, 0] = -0.0
    return values


def stacked(values, layout):
    struct = jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding(layout))
    return {"layers.0-3.w": ArraySpec(struct, tuple(f"layers.{n}.w" for n in range(4)), True, "matrix")}


def save(values, layout, memory=10**9):
    tier = RunTier(RunFolder(Path()), CheckpointConfig(), None, lambda: True)
    outcomes = []
    report = [lambda *saved: None, lambda step, cause: outcomes.append(cause)]
    writer = CheckpointWriter(tier, stacked(values, layout), {}, memory, *report)
    writer.save(0, {"weights": {"layers.0-3.w": jax.device_put(values, sharding(layout))}}, {}, {})
    writer.wait()
    assert not outcomes
    return Checkpoint(Path("checkpoints/0"))


@pytest.mark.short
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize(
    ("saved", "dtype"), [(LAYOUTS[0], "bfloat16"), (LAYOUTS[2], "float32"), (LAYOUTS[3], "float32")]
)
def test_every_bit_survives_any_change_of_sharding_as_with_plain_reads(saved, dtype, is_shared, monkeypatch):
    monkeypatch.setattr(database, "CHUNK_BYTES", 100)
    values = random_bits(dtype)
    checkpoint = save(values, saved, memory=1000)
    plain = np.stack([CheckedReader(checkpoint).read(f"layers.{n}.w") for n in range(4)])
    assert plain.tobytes() == values.tobytes()
    if is_shared:
        monkeypatch.setattr(restore, "SHARED_SHARD_BYTES", 0)
        monkeypatch.setattr(restore, "hosts", SimpleNamespace(**vars(restore.hosts) | {"count": lambda: 2}))
    for layout in LAYOUTS:
        (array,) = restore.restore_groups(checkpoint, {"weights": stacked(values, layout)})["weights"].values()
        assert array.sharding == sharding(layout)
        assert all(np.asarray(x.data).tobytes() == plain[x.index].tobytes() for x in array.addressable_shards)


def test_chunks_are_small_hold_one_layer_and_divide_the_shards(monkeypatch):
    monkeypatch.setattr(database, "CHUNK_BYTES", 100)
    checkpoint = save(random_bits("float32"), LAYOUTS[2])
    (array,) = checkpoint.item.open_arrays(["weights.layers.0-3.w"]).values()
    assert array.chunk_layout.write_chunk.shape == (1, 3, 5)
    assert checkpoint.item.shardings() == {"weights.layers.0-3.w": "(-, a=2, b=2)"}
    assert json.loads(Path("checkpoints/0/items/_METADATA").read_text())["use_ocdbt"]


def test_hosts_that_hold_the_same_shards_divide_them_evenly(monkeypatch):
    arrays = {str(n): jax.device_put(np.zeros((4, 8)), sharding(("a",))) for n in range(6)}
    holders = shards._holders(arrays["0"].sharding, (4, 8))
    monkeypatch.setattr(shards, "_holders", lambda *_: dict(zip(holders, ([0, 1, 2], [3, 4, 5]), strict=True)))
    written = Counter()
    for host in range(6):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        own = shards.shards_to_save(arrays, is_shared=True)
        written.update((shard.key, shard.region[0].start) for shard in own)
        assert len(own) == 2
    assert len(written) == 12 and len(shards.shards_to_save(arrays, is_shared=False)) == 12


@pytest.mark.parametrize("fails", [False, True])
def test_no_more_than_the_limit_leaves_the_devices_before_it_is_written(fails, monkeypatch):
    queue, copied, held = ShardQueue(1200), [], []
    on_host = shards._on_host
    monkeypatch.setattr(shards, "_on_host", lambda batch: (copied.extend(batch), on_host(batch))[1])
    own = [Shard(str(n), (), jnp.zeros(100)) for n in range(20)]
    training = threading.Thread(target=queue.put_all, args=[own])
    training.start()
    training.join(0.3)
    assert training.is_alive() and len(copied) <= 3
    written = []

    def write(batch):
        if fails:
            raise OSError("full")
        held.append(len(copied) - len(written))
        written.extend(shard.key for shard in batch)

    if fails:
        with pytest.raises(OSError, match="full"):
            queue.write_all(write)
        assert len(copied) <= 3
    else:
        queue.write_all(write)
        assert sorted(written) == sorted(shard.key for shard in own) and max(held) <= 3
    training.join()
