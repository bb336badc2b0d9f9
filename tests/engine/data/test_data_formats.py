import gzip
import json
import os
import shutil
from datetime import date
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from data_files import WRITERS, as_ids, dataset, documents_of, numbered, write_array_record, write_ids, write_tfrecord
from hub_server import hub_server
from maxdeck.engine.data.readers.formats import contents, open_rows
from maxdeck.engine.data.readers.spool import Spool
from maxdeck.engine.errors import InputError
from support import TINY, in_a_process, maxdeck, refused, sentences, write_jsonl

TEXTS = [*sentences(20), 'naïve, "日本語"; on\ttwo\nlines', '"', "x" * 200]
ROWS = [{"id": str(n), "text": text} for n, text in enumerate(TEXTS)]


def texts_in(path, *keys):
    return [bytes(ids[1:-1]).decode() for ids in documents_of(dataset(path, *keys).train)]


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_its_texts_and_its_ids(kind):
    WRITERS[kind](f"texts.{kind}", ROWS)
    assert documents_of(dataset(f"texts.{kind}").train) == as_ids(TEXTS)
    assert documents_of(dataset(write_ids(f"ids.{kind}", numbered(9)), "vocab_size=999").train) == numbered(9)
    if kind != "bin":
        assert [row for _, row in contents(open_rows(Path(f"texts.{kind}"), Spool()))] == ROWS


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow"])
def test_a_job_on_text_lists_its_unused_fields(kind):
    WRITERS[kind](f"a.{kind}", ROWS)
    assert "text → document. Unused: id." in maxdeck("data", "preview", *TINY, f"dataset_path=a.{kind}").err


@pytest.mark.parametrize("write", [write_tfrecord, write_array_record])
@pytest.mark.parametrize("encode", [lambda row: json.dumps(row).encode(), lambda row: row["text"].encode()])
def test_records_may_be_json_or_text(write, encode):
    write(path := "a.tfrecord" if write is write_tfrecord else "a.array_record", ROWS, encode)
    assert texts_in(path) == TEXTS


def test_a_tfrecord_is_checked_and_may_be_compressed():
    write_tfrecord("a.tfrecord", [{"text": "x" * 0x8B1F}, *ROWS], lambda row: row["text"].encode())
    whole = Path("a.tfrecord").read_bytes()
    Path("b.tfrecord").write_bytes(gzip.compress(whole))
    assert whole.startswith(b"\x1f\x8b") and texts_in("a.tfrecord")[1:] == texts_in("b.tfrecord")[1:] == TEXTS
    Path("a.tfrecord").write_bytes(whole.replace(b"lines", b"limes"))
    assert "record 22: its checksum" in refused("train", *TINY, "dataset_path=a.tfrecord")


@pytest.mark.parametrize("kind", ["json", "parquet", "arrow", "feather", "tfrecord", "array_record", "bin"])
def test_a_file_that_is_cut_short_is_refused(kind):
    WRITERS[kind](path := Path(f"a.{kind}"), ROWS)
    path.write_bytes(path.read_bytes()[:601])
    assert str(path) in refused("train", *TINY, f"dataset_path={path}")


def test_megatron_by_any_of_its_names():
    write_ids("set/web_text_document.bin", documents := numbered(5))
    for path in ("set", "set/*", "set/web_text_document", "set/web_text_document.idx"):
        assert documents_of(dataset(path, "vocab_size=999", "dataset_type=mmap").train) == documents
    assert "outside the model's vocabulary" in refused(
        "train", *TINY, "dataset_path=set", "tokenizer_path=", "vocab_size=99"
    )
    Path("set/web_text_document.idx").unlink()
    assert "needs both" in refused("train", *TINY, "dataset_path=set/*.bin")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id;text\r\n1;a, b\r\n2;"c\r\nd"\r\n;\r\n', ["a, b", "c\nd"]),
        ("Notes, spring\n\n;;\nid;Text;\n1;a, b;\n\nid;Text;\n2;c;\n", ["a, b", "c"]),
        ("sep=|\nID|TEXT\n1|a;b\n", ["a;b"]),
        ('id, text\n1, "a, b"\n\n2, c,\n', ["a, b", "c"]),
        ('text\na;b;c\r5" nails', ["a;b;c", '5" nails']),
        ('id\ttext\n1\t"Hi," he said\n2\t"open\n3\tc\n', ['"Hi," he said', '"open', "c"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_as_people_save_it(content, texts, encoding):
    Path("a.csv").write_bytes(content.encode(encoding))
    assert texts_in("a.csv") == texts


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt"])
def test_windows_code_pages(name):
    form = {"a.csv": "text\n{}\n", "a.jsonl": '{{"text": "{}"}}', "a.txt": "{}"}[name]
    for text, encoding, keys in (
        ("Un café “noir” à 5 €", "cp1252", ()),
        ("Привет", "cp1251", ["data_encoding=cp1251"]),
    ):
        Path(name).write_bytes(form.format(text).encode(encoding))
        assert texts_in(name, *keys) == [text]


def test_a_workbook_as_people_save_it():
    workbook = openpyxl.Workbook()
    workbook.active.append(["How to fill in the next sheet"])
    sheet = workbook.create_sheet("Rows")
    for row in (
        ["Spring"],
        [],
        [None, "ID", "Text"],
        [None, 1, "a\nb"],
        [],
        [None, 2, 72.0],
        [None, 3, date(2024, 2, 29)],
    ):
        sheet.append(row)
    workbook.save("a.xlsx")
    assert texts_in("a.xlsx") == ["a\nb", "72", "2024-02-29"]
    workbook.copy_worksheet(sheet).title = "Test"
    workbook.save("a.xlsx")
    assert "on the sheets Rows, Test" in refused("train", *TINY, "dataset_path=a.xlsx")


@pytest.mark.parametrize("name", ["a.jsonlines", "a.jsonl.txt", "a.jsonl.000", "a.txt", "a"])
def test_json_is_never_learned_as_text(name):
    for write in (WRITERS["jsonl"], WRITERS["json"]):
        write(name, ROWS)
        assert texts_in(name) == TEXTS
    Path("b.txt").write_text(prose := '{"a": 1} is how an object is written.')
    assert texts_in("b.txt") == [prose]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("web.jsonl", "Dev.jsonl", "web_test.csv"),
        ("train/a.csv", "val/a.csv", "test/a.jsonl"),
        tuple(f"data/{split}-00000-of-00001.parquet" for split in ("train", "validation", "test")),
    ],
)
def test_a_folder_gives_its_training_split(names):
    for name, text in zip(names, ("trained", "watched", "tested"), strict=True):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        WRITERS[name.rpartition(".")[2]](Path("set", name), [{"text": text}])
    assert texts_in("set") == ["trained"]
    assert documents_of(dataset("set", "eval_interval=1").held_out) == as_ids(["watched"])
    Path("set", names[0]).unlink()
    assert "train_split=all" in refused("train", *TINY, "dataset_path=set")


def test_an_evaluation_file_is_never_trained_on():
    Path("set").mkdir()
    for name in ("train", "test", "other"):
        write_jsonl(f"set/{name}.jsonl", [{"text": name}])
    assert texts_in("set/*.jsonl") == ["other", "train"]
    assert texts_in("set", "train_split=all") == ["other", "test", "train"]
    assert texts_in("set", "eval_dataset_path=./set/other.jsonl") == ["train"]
    assert texts_in("set/test.jsonl") == ["test"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'text\n"a\nb"\nc, d\n', "line 4: it has 2 cells"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: a quote is not closed"),
        ("a.csv", b"text\n" + "Привет".encode("cp1251"), "line 2: not UTF-8"),
        ("a.csv", b"text,Text\na,b\n", "two columns are named text"),
        ("a.xlsx", b"PK", "not a readable Excel file"),
        ("a.csv", b"a,b\n1,2\n", "only: a, b"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "not valid JSON"),
        ("a.json", b'[{"text": "a"}, 7]', "row 2: expected one JSON object"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "not valid JSON"),
    ],
)
def test_what_would_be_misread_is_refused(name, content, message):
    Path(name).write_bytes(content)
    assert message in refused("train", *TINY, f"dataset_path={name}")


@pytest.mark.parametrize("block", [1, 7, 64])
def test_rows_may_lie_across_blocks(block, monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.readers.text_files.BLOCK_BYTES", block)
    monkeypatch.setattr("maxdeck.engine.data.readers.spool.BLOCK_BYTES", block)
    rows = [row | {"more": [True, None, -1.5e-7]} for row in ROWS]
    layouts = (json.dumps(rows), json.dumps(TEXTS), "\n".join(json.dumps(row, indent=1) for row in rows))
    for content in (*layouts, "\r\n\n".join(map(json.dumps, rows))):
        Path("a.json").write_text(content)
        assert texts_in("a.json") == TEXTS
    assert dataset("a.json").train.where(3) == "a.json, line 7"


@pytest.mark.parametrize("kind", sorted(WRITERS.keys() - {"bin"}))
def test_a_row_has_a_limit(kind, monkeypatch):
    for module in ("documents", "text_files", "spreadsheets", "tables", "records"):
        monkeypatch.setattr(f"maxdeck.engine.data.readers.{module}.MAX_ROW_BYTES", 999)
    WRITERS[kind](f"a.{kind}", [{"text": "a"}, {"text": "x" * 1000}])
    with pytest.raises(InputError, match="a row may hold"):
        dataset(f"a.{kind}")


def test_a_tables_decimals_and_dates_are_kept():
    rows = [{"answer": Decimal("72.00"), "more": [date(2024, 2, 29)]}, {"answer": Decimal("0.25"), "more": []}]
    WRITERS["parquet"](Path("a.parquet"), rows)
    found = open_rows(Path("a.parquet"), Spool())
    assert json.dumps([found[n].content for n in (0, 1)]) == json.dumps(
        [{"answer": 72, "more": ["2024-02-29"]}, {"answer": 0.25, "more": []}]
    )


def test_expansion_has_a_limit(monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.readers.spool.FREE_EXPANSION_BYTES", 2**16)
    Path("a.txt.gz").write_bytes(gzip.compress(b"x" * 2**22))
    parquet.write_table(pyarrow.table({"text": ["x" * 2**10] * 2**12}), "a.parquet", compression="zstd")
    for name in ("a.txt.gz", "a.parquet"):
        assert "expands to over 200 times" in refused("train", *TINY, f"dataset_path={name}")


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_tfds_folder(kind):
    for version, texts in (("3.1.0", TEXTS), ("10.0.0", TEXTS[::-1])):
        (folder := Path("tfds/c4/en", version)).mkdir(parents=True)
        (folder / "dataset_info.json").write_text("{}")
        for name, part in (
            ("train.%s-00000", texts[:9]),
            ("train.%s-00001", texts[9:20]),
            ("validation.%s-00000", texts[20:]),
        ):
            WRITERS[kind](folder / f"c4-{name % kind}-of-00002", [{"text": text} for text in part])
    data = dataset("tfds", "dataset_type=tfds", "eval_interval=5")
    assert (documents_of(data.train), documents_of(data.held_out)) == (as_ids(TEXTS[:20]), as_ids(TEXTS[20:]))
    assert texts_in("tfds", "dataset_name=c4/en", "train_split=validation") == TEXTS[2::-1]
    assert "only: train, validation" in refused("train", *TINY, "dataset_path=tfds/c4/en/3.1.0", "train_split=test")
    assert "There is no tfds/lm1b" in refused("train", *TINY, "dataset_path=tfds", "dataset_name=lm1b")


CARD = """---
license: mit
configs:
- config_name: web
  default: true
  data_files:
  - {split: train, path: [x/1.*, x/3*]}
  - {split: test, path: "**/2.jsonl"}
- config_name: code
  data_dir: y
---
# A card
"""


@pytest.mark.parametrize(
    ("names", "subset"),
    [
        (["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"], ""),
        (["train/a.jsonl", "train/b.jsonl", "testing/a.jsonl", "other.jsonl"], ""),
        (["my-train.jsonl", "test0.jsonl", "dev.jsonl", "contest.jsonl"], ""),
        (["a.jsonl", "b/c.jsonl"], ""),
        *((["x/1.jsonl", "x/2.jsonl", "x/3.jsonl", "y/train.jsonl", "y/test.jsonl"], x) for x in ("web", "code")),
    ],
)
def test_a_repositorys_splits_are_those_of_datasets(names, subset):
    datasets = pytest.importorskip("datasets")
    for name in names:
        Path("repo", name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(f"repo/{name}", [{"text": name}])
    Path("repo/README.md").write_text(CARD if subset else "# No header")
    for split, rows in datasets.load_dataset(str(Path("repo").resolve()), subset or None, cache_dir="cache").items():
        keys = ["hf_path=repo", f"train_split={split}", *["hf_name=code"] * (subset == "code")]
        assert texts_in("", "dataset_type=hf", *keys) == [*rows["text"]]


def test_what_datasets_saves():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows.select(range(20)), test=rows.select(range(20, 23))).save_to_disk("both")
    rows.save_to_disk("one", num_shards=3)
    shutil.copy("one/data-00000-of-00003.arrow", "one/cache-0a1b.arrow")
    data = dataset("both", "eval_split=test")
    assert (documents_of(data.train), documents_of(data.held_out)) == (as_ids(TEXTS[:20]), as_ids(TEXTS[20:]))
    assert texts_in("one") == texts_in("", "hf_path=arrow", "hf_train_files=one/data-*") == TEXTS


@pytest.mark.slow
def test_a_data_set_on_the_hub_is_cached_or_streamed():
    for number, name in enumerate(("x/1.parquet", "x/3.parquet", "x/2.jsonl")):
        write_ids(f"hub/owner/set/{name}", numbered(9, seed=number, longest=20))
    Path("hub/owner/set/README.md").write_text(CARD)
    preview, token = ["data", "preview", *TINY, "--json", "steps=1"], "hf_" + "x" * 30
    wanted = [row["tokens"] for row in maxdeck(*preview, "hf_path=hub/owner/set").rows()]
    with hub_server(Path("hub").resolve(), token) as (address, downloads):
        variables = os.environ | {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(Path("home").resolve())}
        for keys, fetched in (
            (["hf_path=owner/set"], 2),
            (["hf_path=owner/set@main", "hf_train_files=x/*.parquet"], 0),
            (["dataset_path=hf://datasets/owner/set/x/*.parquet", "stream_above_gb=0"], 2),
        ):
            downloads.clear()
            rows = in_a_process(*preview, *keys, f"hf_access_token={token}", env=variables).rows()
            assert [row["tokens"] for row in rows] == wanted and sum(".parquet" in x for x in downloads) == fetched
        assert "HF_TOKEN" in in_a_process(*preview, "hf_path=owner/set", env=variables, code=2).err
