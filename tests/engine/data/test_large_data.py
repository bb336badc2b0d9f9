"""Data that is too large for a host's disk: files read by ranges, split tables, and each stream's share of shards."""

import itertools
import shutil
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from pyarrow import parquet

from data_files import dataset, numbered, pairs_in, pairs_of, write_ids
from gcs_server import gcs_server
from maxdeck.engine.data.loader import shards as sharding
from maxdeck.engine.data.loader.streams import BadRows, DataStream
from maxdeck.engine.data.readers import formats, records, spool
from maxdeck.engine.data.readers.riegeli import RiegeliRecords
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import read_record, seal_record
from maxdeck.engine.storage import digests
from maxdeck.engine.storage.buckets import any_path
from support import TINY, contents, maxdeck, metrics, refused

ROOMY = "vocab_size=99999"
STREAMED = [ROOMY, "stream_above_gb=0", "steps=999", "num_epoch=1"]


@pytest.fixture(autouse=True)
def a_shard_a_file(monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.opening.SHARD_BYTES", 1)


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("gcp_storage_emulator")
    with gcs_server():
        yield


@pytest.fixture
def ranges(server, monkeypatch):
    """The name, size and thread of every read from the bucket, in which every file counts as large."""
    monkeypatch.setattr(formats, "COPIED_BYTES", 0)
    monkeypatch.setattr(formats, "FETCHED_BYTES", 0)
    asked, read_range = [], spool.read_range

    def counted(path, start, stop):
        asked.append((path.name, stop - start, threading.current_thread()))
        return read_range(path, start, stop)

    monkeypatch.setattr(spool, "read_range", counted)
    return asked


def uploaded(folder):
    address = f"gs://bucket/{Path.cwd().name}"
    for name, content in contents(folder).items():
        any_path(f"{address}/{name}").write_bytes(content)
    return address


def write_shards(documents, count):
    for number in range(count):
        write_ids(f"set/{number:02}.jsonl", documents[number::count])
    return "set"


@pytest.mark.parametrize("kind", ["bin", "array_record"])
def test_an_indexed_file_in_a_bucket_is_read_by_rows_ahead_of_their_turn_and_never_copied(kind, ranges):
    write_ids(f"set/a.{kind}", numbered(80))
    data = dataset(uploaded("set"), ROOMY)
    assert data.train.scratch_bytes == 0
    ranges.clear()
    np.testing.assert_equal([*data.batches()], [*dataset("set", ROOMY).batches()])
    assert len(ranges) >= 80 and all(thread is not threading.current_thread() for _, _, thread in ranges)


def test_an_object_that_is_replaced_stops_its_reader(ranges, monkeypatch):
    write_ids("set/a.bin", numbered(20))
    corpus = dataset(uploaded("set"), ROOMY).train
    write_ids("set/a.bin", numbered(20, first=1))
    uploaded("set")
    monkeypatch.setattr(digests, "OBJECT_CHECK_SECONDS", 0)
    with pytest.raises(InputError, match="changed while it was being read"):
        corpus[0]


@pytest.mark.parametrize("options", ["", ",uncompressed", ",brotli", ",snappy", ",pad_to_block_boundary"])
@pytest.mark.parametrize("group", [1, 7])
def test_records_by_ranges_are_those_that_the_library_reads(options, group):
    """Records of every size cross the 64 KiB blocks at many places, also within a chunk's header."""
    random = np.random.default_rng(group)
    sizes = [0, 200_000, *random.integers(0, 300, 20 if "pad" in options else 2000), 65_500, 1]
    writer = ArrayRecordWriter("a", f"group_size:{group}{options}")
    for size in sizes:
        writer.write(random.bytes(size))
    writer.close()
    ours = RiegeliRecords(Spool().fetch(Path("a")))
    assert ours.num_records() == len(sizes) and ours.read([*range(len(sizes))]) == ArrayRecordReader("a").read_all()


@pytest.mark.parametrize("options", ["group_size:1,transpose", "group_size:30"])
def test_records_that_ranges_would_not_serve_are_downloaded(options, ranges, monkeypatch):
    monkeypatch.setattr(records, "_RANGED_CHUNK_BYTES", 1 if "30" in options else 2**20)
    Path("set").mkdir()
    writer = ArrayRecordWriter("set/a.array_record", options)
    for number in range(30):
        writer.write(f"text {number}".encode())
    writer.close()
    corpus = dataset(uploaded("set")).train
    assert corpus.scratch_bytes and bytes(corpus[29][1:-1].tolist()) == b"text 29"


def test_a_damaged_record_file_gives_a_value_error():
    whole = Path(write_ids("a.array_record", numbered(5))).read_bytes()
    random = np.random.default_rng(0)
    failures = 0
    for place in [*random.integers(64, 900, 60), *random.integers(len(whole) - 2**16, len(whole) - 65400, 40)]:
        Path("b").write_bytes(whole[:place] + random.bytes(3) + whole[place + 3 :])
        try:
            damaged = RiegeliRecords(Spool().fetch(Path("b")))
            damaged.read([*range(min(5, damaged.num_records()))])
        except (ValueError, InputError):
            failures += 1
    assert failures > 10


@pytest.mark.parametrize("group_rows", [10, 70, 400])
def test_a_large_table_is_streamed_by_row_groups_and_only_its_wanted_column_is_fetched(group_rows, ranges, monkeypatch):
    documents = numbered(400, longest=8)
    unused = [np.random.default_rng(n).bytes(4000) for n in range(400)]
    Path("set").mkdir()
    table = pyarrow.table({"input_ids": documents, "x": unused})
    parquet.write_table(table, "set/a.parquet", row_group_size=group_rows, write_statistics=False)
    size = Path("set/a.parquet").stat().st_size
    monkeypatch.setattr(sharding, "SPLIT_BYTES", size // 4 + 1)
    data = dataset(uploaded("set"), *STREAMED, "data_streams=2")
    shards = data.mixture[0][0]
    assert len(shards) == (1 if group_rows == 400 else 4) and len(shards.first) * shards.scale == pytest.approx(
        400, 0.2
    )
    assert shards[len(shards) - 1].where(len(shards[len(shards) - 1]) - 1).endswith("a.parquet, row 400")
    batches = [*data.batches()]
    assert pairs_in(batches) == pairs_of(documents)
    assert max(count for _, count, _ in ranges) <= 2**16 < size // 20
    np.testing.assert_equal(batches, [*dataset("set", *STREAMED, "data_streams=2").batches()])


@pytest.mark.parametrize(("files", "streams"), [(3, 8), (5, 4), (7, 4), (6, 8), (8, 4)])
def test_a_stream_opens_at_most_two_of_the_shards_that_are_left_over(files, streams):
    documents = numbered(24 * files, longest=8)
    data = dataset(write_shards(documents, files), *STREAMED, f"data_streams={streams}", "global_batch_size=8")
    assert pairs_in(data.batches()) == pairs_of(documents)
    for number in range(streams):
        turns = DataStream(data.mixture[0][0], data.config.data, number, BadRows(0))._turns(0)
        assert len(turns) <= files // streams + 2
        assert sum(len(turn.documents(24)) for turn in turns) == 24 * files // streams


def test_a_host_downloads_only_the_first_file_and_those_that_it_reads(ranges):
    data = dataset(uploaded(write_shards(numbered(120), 6)), *STREAMED, "data_streams=8", "global_batch_size=8")
    batches = data.batches([3])
    for _ in itertools.takewhile(lambda _: not batches.position()["has_ended"], batches):
        pass
    assert len(Counter(name for name, _, _ in ranges).keys() - {"00.jsonl"}) <= 3  # One is for a next epoch.


def test_a_run_from_before_shards_were_split_keeps_its_order():
    """The first tokens are those that the last release gave for this command."""
    keys = [*STREAMED, "data_streams=2", "global_batch_size=2", "packing=false"]
    released = [[17, 23], [0, 12], [32, 43], [25, 29], [38, 27], [20, 7]]
    data = dataset(write_shards(numbered(12, longest=8), 3), *keys, "split_shards=false")
    assert [batch.tokens[:, 0].tolist() for batch in data.batches()] == released
    assert [batch.tokens[:, 0].tolist() for batch in dataset("set", *keys).batches()] != released


@pytest.mark.slow
def test_a_checkpoint_that_lacks_split_shards_resumes_without_it():
    job = ["train", *TINY, f"dataset_path={write_shards(numbered(24, longest=8), 3)}", *STREAMED, "data_streams=2"]
    job += ["packing=false", "learning_rate_schedule_steps=6"]
    maxdeck(*job, "split_shards=false", "run_name=whole", "steps=6")
    maxdeck(*job, "split_shards=false", "run_name=r", "steps=2")
    record = read_record(Path("runs/r/checkpoints/1"))
    del record["config"]["split_shards"]
    Path("runs/r/checkpoints/1/maxdeck.json").write_bytes(seal_record(record))
    assert "Resuming at step 2" in maxdeck(*job, "run_name=r", "steps=6").err and metrics("r") == metrics("whole")


def test_shards_that_would_fill_the_disk_are_refused_at_the_start(monkeypatch):
    for number in range(6):
        write_ids(f"set/{number}.parquet", numbered(50))
    one = dataset("set", *STREAMED).train.scratch_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 3 * one))
    error = refused("train", *TINY, "dataset_path=set", *STREAMED, "data_streams=2")
    assert "2 data stream(s) keep up to" in error and "Set TMPDIR" in error
    assert dataset("set", *STREAMED).mixture[0][0].scratch_bytes(1) == 2 * one
