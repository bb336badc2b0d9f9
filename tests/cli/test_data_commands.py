"""`data stats`, `data prepare` and `data preview`, and tokenizers that are one file."""

import base64
import io
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from data_files import dataset, numbered, write_ids
from maxdeck.engine.data.tokenizers.tokenizer import (
    ByteTokenizer,
    HuggingFaceTokenizer,
    as_huggingface_files,
    tokenizer_in,
)
from maxdeck.engine.storage.staging import write_file
from support import TINY, maxdeck, refused, sentences, write_jsonl, write_sentences


def test_stats_are_exact_for_small_data_and_close_for_a_sample(monkeypatch):
    documents = numbered(2000)
    keys = ["vocab_size=99999", f"dataset_path={write_ids('a.jsonl', documents)}"]
    with Path("a.jsonl").open("a") as file:
        file.write("\n{oops\n")
    batches = list(dataset("a.jsonl", keys[0], "max_bad_rows=1").batches())
    rows = np.concatenate([batch.segments for batch in batches])
    lengths = sorted(map(len, documents))
    (exact,) = maxdeck("data", "stats", *TINY, *keys, "--json").rows()[0]["data_sets"]
    assert (exact["documents"], exact["tokens"], exact["steps_per_epoch"]) == (2000, sum(lengths), len(batches))
    assert (exact["lengths"]["median"], exact["lengths"]["max"], exact["bad_rows"]) == (lengths[999], lengths[-1], 1)
    assert exact["padding"] == pytest.approx((rows[rows.any(1)] == 0).mean())
    assert "a.jsonl, line 2002" in maxdeck("data", "stats", *TINY, *keys).out
    monkeypatch.setattr("maxdeck.engine.data.stats.SAMPLED_TOKENS", 20_000)
    (sampled,) = maxdeck("data", "stats", *TINY, *keys, "--json").rows()[0]["data_sets"]
    assert exact["is_exact"] and not sampled["is_exact"]
    for name in ("documents", "tokens", "steps_per_epoch"):
        assert sampled[name] == pytest.approx(exact[name], rel=0.06)
    assert maxdeck("data", "stats", *TINY, *keys, "--json", "--all").rows()[0]["data_sets"] == [exact]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_prepared_data_gives_the_same_batches_and_resumes(workers, monkeypatch):
    monkeypatch.setattr("maxdeck.engine.data.prepare.PART_BYTES", 2000)
    rows = [{"text": text} for text in ("", *sentences(200))]
    write_jsonl("a.jsonl", [*rows[:150], {"text": 7}, *rows[151:]])
    command = ["data", "prepare", *TINY, "dataset_path=a.jsonl", "-o", "tokens", "--workers", workers]
    assert "a.jsonl, line 151" in refused(*command)
    assert "only partly prepared" in refused("train", *TINY, "dataset_path=tokens")
    assert "other add_bos" in refused(*command, "add_bos=false")
    (found,) = maxdeck(*command, "max_bad_rows=1", "--json").rows()
    assert 0 < found["parts_written"] < found["parts"] and (found["documents"], found["bad_rows"]) == (199, 1)
    np.testing.assert_equal(*(list(dataset(path, "max_bad_rows=1").batches()) for path in ("tokens", "a.jsonl")))
    assert maxdeck(*command, "max_bad_rows=1", "--json").rows() == [found | {"parts_written": 0}]

    index, ids = Path("tokens/part-00000.idx").read_bytes(), np.fromfile("tokens/part-00000.bin", "<u2")
    version, code, count, _ = struct.unpack_from("<QBQQ", index, 9)
    sizes, offsets = np.frombuffer(index, "<i4", count, 34), np.frombuffer(index, "<i8", count, 34 + 4 * count)
    assert (index[:9], version, code) == (b"MMIDIDX\0\0", 1, 8)
    assert ids[offsets[1] // 2 :][: sizes[1]].tolist() == [256, *sentences(200)[1].encode(), 257]
    assert "holds the data itself" in refused(*command, "-o", ".")


def test_preview_goes_on_from_the_runs_checkpoint_and_names_each_origin():
    job = [*TINY, "run_name=r", "steps=4", f"dataset_path={write_sentences(count=90)}"]
    maxdeck("train", *job)
    write_jsonl("b.jsonl", ({"text": f"line {n}."} for n in range(1, 90)))
    rows = maxdeck("data", "preview", *job, "dataset_path=b.jsonl", "--step", 6, "--json").rows()
    assert [row["tokens"] for row in rows] == list(dataset("b.jsonl", "max_segments_per_seq=8").batches())[
        2
    ].tokens.tolist()
    assert all(f"<bos>{x['origin'].split(', ')[1]}.<eos>" == x["text"] for row in rows for x in row["documents"])


TEXTS = ["the cat sat", " two  spaces \n and\ta tab ", "naïve 日本語 🙂 12345", "It's", ""]


def sentencepiece_file(kind):
    sentencepiece = pytest.importorskip("sentencepiece")
    like_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options = {"vocab_size": 300, **like_llama} if kind == "bpe" else {"vocab_size": 40}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(200)),
        model_writer=(model := io.BytesIO()),
        model_type=kind,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue(), sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode


def tiktoken_file(_):
    pytest.importorskip("tiktoken")
    tokens = [*(bytes([n]) for n in range(256)), b"th", b"the", b"at", b" c", b" cat", b"12", b"123", b"34"]
    known = {"the cat sat": [257, 260, 32, 115, 258], "12345": [262, 52, 53]}
    return b"".join(b"%s %d\n" % (base64.b64encode(x), n) for n, x in enumerate(tokens)), known.get


@pytest.mark.parametrize("kind", ["bpe", "unigram", "tiktoken"])
def test_a_tokenizer_in_one_file_and_its_conversion(kind):
    content, theirs = (tiktoken_file if kind == "tiktoken" else sentencepiece_file)(kind)
    write_file(Path("own/tokenizer.model"), [content])
    ours = tokenizer_in(Path("own"))
    for name, converted in as_huggingface_files(ours).items():
        write_file(Path("converted", name), [converted])
    converted = HuggingFaceTokenizer(Path("converted"))
    assert (converted.size, converted.bos_id, converted.eos_id) == (ours.size, ours.bos_id, ours.eos_id)
    for text in (*TEXTS, "12345", *sentences(9)):
        ids = ours.encode(text)
        assert theirs(text) in (ids, None) and converted.encode(text, as_prompt=True) == [ours.bos_id, *ids]
        assert kind == "unigram" or ours.decode([ours.bos_id, *ids]) == converted.decode(ids) == text
    data = dataset(write_sentences(), "tokenizer_path=own/tokenizer.model", "vocab_size=600")
    assert data.train[0].tolist() == [ours.bos_id, *ours.encode(sentences(60)[0]), ours.eos_id]


@pytest.mark.parametrize("splits", [False, True])
def test_the_quick_encoding_is_transformers_own(splits):
    files = as_huggingface_files(ByteTokenizer())
    cutting = {"truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}}
    for name, changes in (("tokenizer.json", cutting), ("tokenizer_config.json", {"split_special_tokens": splits})):
        write_file(Path("own", name), [json.dumps(json.loads(files[name]) | changes).encode()])
    ours, texts = HuggingFaceTokenizer(Path("own")), [*TEXTS, "a <eos> b"]
    assert [*map(ours.encode, texts)] == [ours.inner.encode(text, add_special_tokens=False) for text in texts]
    assert ours._backend and len(ours.encode(texts[-1])) == (9 if splits else 5)


def test_a_run_keeps_its_sentencepiece_file():
    Path("tokenizer.llama2").write_bytes(sentencepiece_file("bpe")[0])
    job = [*TINY, f"dataset_path={write_sentences()}", "vocab_size=300", "tokenizer_path=tokenizer.llama2"]
    maxdeck("data", "prepare", *job[-3::2], "-o", "tokens")  # With no model.
    assert "tokenizer_path=tokenizer.llama2" in refused("train", *TINY, "dataset_path=tokens")
    maxdeck("train", *job, "dataset_path=tokens", "steps=1", "run_name=r")
    shutil.move("tokenizer.llama2", "moved")
    maxdeck("convert", "r", "exported", "--to", "hf")
    assert tokenizer_in(Path("exported")).encode("the cat") == tokenizer_in(
        Path("runs/r/checkpoints/0/tokenizer")
    ).encode("the cat")
    assert "no SentencePiece or tiktoken file" in refused("train", *job, f"tokenizer_path={write_sentences()}")
