import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from data_files import BOS, EOS, dataset, pairs_in, pairs_of
from support import TINY, maxdeck, metrics, refused, sentences, write_jsonl, write_sentences

pytestmark = pytest.mark.short
TEXTS = [*sentences(40), "naïve — 日本語 \u2028 on", "x" * 200]


def compress(path, codec):
    with pyarrow.CompressedOutputStream(f"{path}.{codec[1]}", codec[0]) as stream:
        stream.write(Path(path).read_bytes())
    return f"{path}.{codec[1]}"


@pytest.mark.parametrize("codec", [None, ("gzip", "gz"), ("zstd", "zst")])
@pytest.mark.parametrize("path", ["data.jsonl", "data.parquet"])
def test_every_target_is_seen_once_an_epoch(path, codec):
    write_jsonl("data.jsonl", ({"id": n, "text": text} for n, text in enumerate(TEXTS)))
    parquet.write_table(pyarrow.table({"id": range(len(TEXTS)), "text": TEXTS}), "data.parquet", row_group_size=7)
    found = pairs_in(dataset(compress(path, codec) if codec else path, "data_streams=2").batches())
    assert found == pairs_of([BOS, *text.encode(), EOS] for text in TEXTS)


@pytest.mark.parametrize(
    "keys",
    [
        [],
        ["packing=false"],
        ["data_streams=4"],
        ["max_segments_per_seq=2"],
        ["grain_packing_type=best_fit"],
        ["grain_packing_type=concat_then_split", "bos_at_cuts=false"],
    ],
)
def test_packing_keeps_documents_whole_and_apart(keys):
    random, ids = np.random.default_rng(0), itertools.count()
    documents = [list(itertools.islice(ids, random.integers(2, 90))) for _ in range(70)]  # The pad id, 0, is a token.
    write_jsonl("data.jsonl", ({"input_ids": document} for document in documents))
    batches = list(dataset("data.jsonl", "vocab_size=8000", "num_epoch=2", *keys).batches())
    assert pairs_in(batches) == pairs_of(documents * 2)
    most = {"packing=false": 1, "max_segments_per_seq=2": 2}.get("".join(keys), 32)
    for tokens, _, positions, segments, weights in (row for batch in batches for row in zip(*batch, strict=True)):
        assert segments.max() <= most and (weights == (segments > 0)).all()
        for segment in range(1, segments.max() + 1):
            own = segments == segment
            assert positions[own].tolist() == list(range(own.sum())) == (tokens[own] - tokens[own][0]).tolist()


@pytest.mark.parametrize("line", ["one line of text\n", "para\n\n", "windows\r\n", "spaced words ", "日本語"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_cut_without_losing_a_byte(line, encoding):
    text = "".join(f"{n}{line}" for n in range(400))
    Path("data.txt").write_bytes(text.encode(encoding))
    corpus = dataset("data.txt").train
    assert len(corpus) > 8
    found = np.concatenate([corpus[n] for n in range(len(corpus))]).tolist()
    assert found == [BOS, *text.replace("\r\n", "\n").encode(), EOS]


def test_jsonl_as_people_save_it():
    first, second = b'\xef\xbb\xbf{"text": "ab"}\r\n\r\n  \r\n{"text": ""}\r\n', b'\xef\xbb\xbf{"text": "cd"}'
    Path("data.JSONL.gz").write_bytes(gzip.compress(first) + gzip.compress(second))
    assert pairs_in(dataset("data.JSONL.gz", "add_bos=false").batches()) == pairs_of([[*b"ab", EOS], [*b"cd", EOS]])


def test_each_epoch_has_a_new_order_and_the_seed_fixes_it():
    def order(*keys):
        data = dataset(
            write_sentences(), "packing=false", "global_batch_size=1", "max_target_length=99", "num_epoch=2", *keys
        )
        rows = [batch.tokens.tobytes() for batch in data.batches()]
        return rows[:60], rows[60:]

    first, second = order()
    assert first != second and sorted(first) == sorted(second)
    assert order() == (first, second) != order("data_shuffle_seed=1")


@pytest.mark.parametrize("streams", [1, 4])
def test_every_position_restores_exactly(streams):
    data = dataset(write_sentences(count=90), "num_epoch=2", f"data_streams={streams}")
    batches = data.batches()
    seen = [(batch, json.dumps(batches.position())) for batch in batches]
    assert len(seen) == data.config.run.steps
    for index, (_, position) in enumerate(seen):
        resumed = data.batches()
        resumed.restore(json.loads(position))
        np.testing.assert_equal(list(itertools.islice(resumed, 3)), [batch for batch, _ in seen[index + 1 : index + 4]])


def test_held_out_documents_are_never_trained_on():
    documents = [[n, n + 1] for n in range(100)]
    data = dataset(write_jsonl("data.jsonl", ({"input_ids": ids} for ids in documents)), "eval_interval=5")
    trained, held_out = pairs_in(data.batches()), pairs_in(itertools.islice(data.evaluation_sets(range(4))[0], 9))
    assert len(held_out) == 5 and trained + held_out == pairs_of(documents)


def test_folders_and_globs():
    Path("set/.cache").mkdir(parents=True)
    for name, text in (("a.jsonl", "ab"), ("b.jsonl", "cd"), (".cache/c.jsonl", "no")):
        write_jsonl(f"set/{name}", [{"body": text}])
    Path("set/README.md").write_text("not data")
    Path("elsewhere").mkdir()
    Path("set/b.jsonl").rename("elsewhere/b.jsonl")
    Path("set/linked").symlink_to("../elsewhere")
    for path in ("set", "set/**/*.jsonl"):
        found = pairs_in(dataset(path, "train_data_columns=body", "add_bos=false", "add_eos=false").batches())
        assert found == pairs_of([b"ab", b"cd"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"body": "a"}', "train_data_columns"),
        (b'{"text": null}', "found null"),
        (b'{"text": 7}', "found 7"),
        (b'["a"]', "one JSON object"),
        (b'{"text": "caf\xc3\xa9 caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"input_ids": [1, 264]}', "264 is outside"),
        (b'{"input_ids": [1, -1]}', "-1 is outside"),
        (b'{"input_ids": [1, true]}', "token ids"),
    ],
)
def test_a_bad_row_gives_its_file_and_line(row, message):
    Path("data.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' + row + b"\r\n")
    err = refused("train", *TINY, "dataset_path=data.jsonl")
    assert "data.jsonl, line 3" in err and message in err
    assert not list(Path("runs").glob("*"))


def test_bad_files():
    parquet.write_table(pyarrow.table({"text": ["a", None]}), "null.parquet")
    files = {"cut.txt.gz": gzip.compress(b"abc" * 99)[:-12], "fake.parquet": b"text", "empty.txt": b"", "a.npy": b"a"}
    for name, content in (files | {"binary.txt": b"a\nb\0c"}).items():
        Path(name).write_bytes(content)
    messages = {"null.parquet": "row 2", "cut.txt.gz": "cut short", "fake.parquet": "not a readable Parquet"}
    messages |= {"empty.txt": "nothing to learn", "a.npy": ".npy files are not read", "binary.txt": "line 2: not UTF-8"}
    for name, message in messages.items():
        assert message in refused("train", *TINY, f"dataset_path={name}")
    assert "more than the model's vocabulary" in refused("train", *TINY, "dataset_path=binary.txt", "vocab_size=100")


def test_a_late_bad_row_stops_the_job_after_saving():
    rows = [{"text": text} for text in sentences(1000)]
    write_jsonl("data.jsonl", [*rows[:301], {"txt": "oops"}, *rows[302:]])  # The survey at the start skips this row.
    command = ["train", *TINY, "dataset_path=data.jsonl", "enable_data_shuffling=false", "run_name=r", "steps=120"]
    assert "data.jsonl, line 302" in refused(*command)
    done = len(metrics("r"))
    assert 50 < done < 120 and Path(f"runs/r/checkpoints/{done - 1}").is_dir()
    write_jsonl("data.jsonl", rows)
    assert f"Resuming at step {done}" in maxdeck(*command).err


def test_the_log_says_whether_the_data_stops_or_repeats():
    command = ["train", *TINY, f"dataset_path={write_sentences(count=12)}", "steps=12"]
    assert "The data ran out after" in maxdeck(*command, "run_name=once", "num_epoch=1").err
    assert sum(metrics("once", "tokens")) == sum(len(text) + 1 for text in sentences(12))
    assert "A larger num_epoch" in maxdeck(*command, "run_name=once", "num_epoch=1").err
    assert "repeats from here on" in maxdeck(*command, "run_name=again").err
    assert "repeats from here on" in next(Path("runs/again/events").rglob("*.jsonl")).read_text()
    assert len(metrics("again")) == 12 and metrics("again", "epoch")[-1] >= 2


def test_preview_shows_the_batch_that_is_trained_on():
    write_jsonl("data.jsonl", [{"text": "a\x1b[31m[bold]"}, *({"text": text} for text in sentences(30))])
    arguments = [*TINY, "dataset_path=data.jsonl", "enable_data_shuffling=false"]
    rows = maxdeck("data", "preview", *arguments, "--step", 2, "--json").rows()
    assert [row["targets"] for row in rows] == list(dataset("data.jsonl", arguments[-1]).batches())[2].targets.tolist()
    assert r"'<bos>a\x1b[31m[bold]<eos>'" in maxdeck("data", "preview", *arguments).out


def test_data_that_repeats_for_ever_needs_steps():
    keys = [*TINY, f"dataset_path={write_sentences()}", "num_epoch=-1", "steps=auto"]
    assert "needs an end" in refused("train", *keys, "--dry-run")
    assert maxdeck("train", *keys, "learning_rate_schedule_steps=3", "--dry-run", "--json").rows()[0]["steps"] == 3


def test_a_dry_run_reads_every_row():
    rows = [{"text": "fine"}] * 3000
    rows[1777] = {"text": None}
    keys = ["train", *TINY, f"dataset_path={write_jsonl('data.jsonl', rows)}", "steps=1", "--dry-run"]
    assert "line 1778" in refused(*keys)
    assert "checks out" in maxdeck(*keys, "max_bad_rows=1").out
