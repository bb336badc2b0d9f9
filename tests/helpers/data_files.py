"""Data files, written by each format's own library or to its published layout, and ways to read them back."""

import csv
import itertools
import json
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import feather, parquet

from maxdeck.engine.data.dataset import open_dataset
from maxdeck.engine.data.tokenizers.tokenizer import load_tokenizer
from maxdeck.engine.jobs.preflight import load_training_config
from maxdeck.engine.plan.batch import with_batch
from support import TINY, write_jsonl

BOS, EOS = 256, 257


def dataset(path, *keys):
    config = load_training_config(["base.yml", *TINY, *[f"dataset_path={path}"] * bool(path), *keys])
    return open_dataset(with_batch(config, "cpu", 1), load_tokenizer(config, None))


def pairs_in(batches):
    """Every (token, target) that is trained on."""
    real = [np.stack([batch.tokens, batch.targets], -1)[batch.weights > 0] for batch in batches]
    return Counter(map(tuple, np.concatenate(real).tolist()))


def pairs_of(documents):
    return Counter(pair for ids in documents for pair in itertools.pairwise(ids))


def as_ids(texts):
    return [[BOS, *text.encode(), EOS] for text in texts]


def documents_of(corpus):
    return [ids for n in range(len(corpus)) if (ids := corpus[n].tolist())]


def numbered(count, first=0, longest=60, seed=0):
    """Documents in which no id is twice, so that a token tells where it is from."""
    random, ids = np.random.default_rng(seed), itertools.count(first)
    return [list(itertools.islice(ids, random.integers(2, longest))) for _ in range(count)]


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def example(row):
    """A tf.train.Example on the wire: lists of bytes are field 1 of a feature, and packed integers field 3."""

    def feature(value):
        is_text = isinstance(value, str)
        return _field(1 if is_text else 3, _field(1, value.encode() if is_text else b"".join(map(_varint, value))))

    return _field(1, b"".join(_field(1, _field(1, name.encode()) + _field(2, feature(x))) for name, x in row.items()))


def write_tfrecord(path, rows, encode=example):
    from tensorboardX.record_writer import RecordWriter

    writer = RecordWriter(str(path))
    for row in rows:
        writer.write(encode(row))
    writer.close()


def write_array_record(path, rows, encode=example):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), "group_size:1")
    for row in rows:
        writer.write(encode(row))
    writer.close()


def write_megatron(path, rows):
    """Each document as two sequences, as --split-sentences leaves them."""
    documents = [row.get("input_ids") or as_ids([row["text"]])[0] for row in rows]
    sequences = [part for ids in documents for part in (ids[:1], ids[1:])]
    sizes = [len(part) for part in sequences]
    header = b"MMIDIDX\x00\x00" + struct.pack("<QBQQ", 1, 4, len(sizes), len(documents) + 1)
    lists = (np.array(sizes, "<i4"), 4 * np.cumsum([0, *sizes[:-1]]), np.arange(0, len(sizes) + 1, 2))
    Path(path).with_suffix(".idx").write_bytes(header + b"".join(x.tobytes() for x in lists))
    np.concatenate(sequences).astype("<i4").tofile(path)


def write_csv(path, rows, **dialect):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0]], **dialect)
        writer.writeheader()
        writer.writerows(rows)


def write_arrow_stream(path, rows):
    table = pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 7)


WRITERS = {
    "jsonl": write_jsonl,
    "json": lambda path, rows: Path(path).write_text(json.dumps(rows, indent=2)),
    "csv": write_csv,
    "tsv": lambda path, rows: write_csv(path, rows, delimiter="\t"),
    "parquet": lambda path, rows: parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7),
    "arrow": write_arrow_stream,
    "feather": lambda path, rows: feather.write_feather(pyarrow.Table.from_pylist(rows), path),
    "tfrecord": write_tfrecord,
    "array_record": write_array_record,
    "bin": write_megatron,
}


def write_ids(path, documents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    WRITERS[Path(path).suffix[1:]](path, [{"input_ids": ids} for ids in documents])
    return path
