"""Broken sources and failing disks: a clear error, and no harm to the source or to what was at the destination."""

import importlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from maxdeck.engine.errors import first_line
from support import TINY, contents, in_a_process, logprobs, maxdeck, refused

SHARD, INDEX = Path("model/model-00002-of-00003.safetensors"), Path("model/model.safetensors.index.json")
CONVERT = ("convert", "model", "out", "--force", "--to")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    maxdeck("train", *TINY, "dataset_type=synthetic", "steps=1", f"base_output_directory={folder}", "run_name=r")
    maxdeck("convert", folder / "r", folder / "model", "--to", "hf", "--max-shard-size", "60KB")
    maxdeck("convert", folder / "r", folder / "out", "--to", "maxdeck", "--dtype", "bfloat16", "--drop-optimizer")
    return folder


@pytest.fixture(autouse=True)
def copies(made, in_a_scratch_folder):
    for name in ("model", "out"):
        shutil.copytree(made / name, name)


def edit_index(change):
    index = json.loads(INDEX.read_text())
    INDEX.write_text(json.dumps(index | {"weight_map": index["weight_map"] | change}))


def edit_header(change):
    data = SHARD.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    change(max((entry for name, entry in header.items() if name != "__metadata__"), key=lambda e: e["data_offsets"]))
    text = json.dumps(header).encode()
    SHARD.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def terabytes(entry):
    entry.update(shape=[2**20, 2**20], data_offsets=[entry["data_offsets"][0], entry["data_offsets"][0] + 2**42])


def keep_only(*names):
    for path in Path("model").glob("model*"):
        path.unlink()
    for name in names:
        Path("model", name).write_bytes(b"\x80\x04")


FAULTS = {
    "no tensors": (keep_only, "holds no tensors"),
    "only a pickle": (
        lambda: keep_only("training_args.bin", "pytorch_model.bin"),
        "Pickled weights (pytorch_model.bin)",
    ),
    "a truncated shard": (lambda: os.truncate(SHARD, SHARD.stat().st_size - 9), "cut short"),
    "an empty shard": (lambda: os.truncate(SHARD, 0), "cut short"),
    "a pointer for a shard": (lambda: SHARD.write_text("version https://git-lfs"), "git lfs pull"),
    "a missing shard": (SHARD.unlink, f"lacks {SHARD.name}"),
    "a missing shard, and no index": (lambda: (SHARD.unlink(), INDEX.unlink()), f"lacks {SHARD.name}"),
    "an index with the wrong file": (lambda: edit_index({"lm_head.weight": SHARD.name}), "and it is not"),
    "an index with a tensor too many": (lambda: edit_index({"ghost": SHARD.name}), "says that ghost is in"),
    "an index that points up": (lambda: edit_index({"x": f"../model/{SHARD.name}"}), "in its own folder"),
    "an index that points anywhere": (lambda: edit_index({"x": str(SHARD.resolve())}), "in its own folder"),
    "a header of terabytes": (lambda: SHARD.write_bytes((2**42).to_bytes(8, "little") + b"{}"), "claims a header of"),
    "a tensor of terabytes": (lambda: edit_header(terabytes), "claims 4,398,"),
    "a shape of terabytes": (lambda: edit_header(lambda entry: entry.update(shape=[2**40])), "does not agree"),
    "a header of nonsense": (lambda: edit_header(dict.clear), "no list of tensors"),
}


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
def test_a_broken_source(spoil, message):
    spoil()
    before = contents(".")
    assert message in refused(*CONVERT, "maxdeck") and message in refused("inspect", "model")
    assert contents(".") == before


@pytest.mark.parametrize("to", ["maxdeck", "maxtext"])
def test_a_lost_chunk_is_not_read_as_zeros(to):
    maxdeck(*CONVERT, to)
    next(Path("out").rglob("*embed*/c/0/0")).unlink()
    assert "is damaged" in refused("convert", "out", "back", "--to", "hf")
    assert not Path("back").exists()


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_flipped_bit_is_not_converted(is_cut, request):
    chunk = Path("out/items/weights.layers.1.mlp.up.kernel/c/0/0")
    chunk.write_bytes(bytes([chunk.read_bytes()[0] ^ 1]) + chunk.read_bytes()[1:])
    if is_cut:
        request.getfixturevalue("small_blocks")
    assert "layers.1.mlp.up.kernel fails its checksum" in refused("convert", "out", "back", "--to", "hf")


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_what_is_not_finite_is_named(value):
    assert not maxdeck(*CONVERT, "hf").err
    SHARD.write_bytes(SHARD.read_bytes()[:-4] + np.float32(value).tobytes())
    assert "The source has NaN or infinity in model." in maxdeck(*CONVERT, "hf", "--dtype", "bfloat16").err


def test_stop_ids_that_are_no_ids():
    Path("model/generation_config.json").write_text('{"eos_token_id": "</s>"}')
    assert "should be a token's id" in refused(*CONVERT, "hf")


def test_too_little_room_is_seen_first(monkeypatch):
    before = contents(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 50_000))
    assert "has 48.8 KiB free" in refused(*CONVERT, "hf")
    assert contents(".") == before


@pytest.mark.short
@pytest.mark.parametrize("to", ["hf", "maxdeck"])
def test_a_write_that_fails_midway(to):
    """A limit on the size of a file stands in for a disk that something else has filled."""
    before, limit = contents("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limit[1]))
    try:
        err = maxdeck(*CONVERT, to, code=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert "Could not write" in err and "File too large" in err and contents(".") == before


_PAUSED = """
import sys, time
from maxdeck.cli.main import main
from maxdeck.engine.checkpoints.export import huggingface
huggingface.side_files = lambda export: print("written", flush=True) or time.sleep(600)
main()
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_in_mid_conversion(number):
    before, expected = contents("."), logprobs("out")
    Path("scored.jsonl").unlink()
    with subprocess.Popen([sys.executable, "-P", "-c", _PAUSED, *CONVERT, "hf"], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"written\n"
            assert "Another process is writing" in refused(*CONVERT, "hf")
        finally:
            job.send_signal(number)
    left = contents(".")
    assert {name: data for name, data in left.items() if not name.startswith(".out.partial/")} == before
    assert (left == before) == (number == signal.SIGTERM) and job.returncode == (-9 if left != before else 143)
    assert logprobs("out") == expected
    maxdeck(*CONVERT, "hf")
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "scored.jsonl"]


def test_what_is_never_overwritten(made):
    Path("notes").mkdir()
    Path("notes/thesis.txt").write_text("years")
    shutil.copytree(Path("model").resolve(), "links", copy_function=os.symlink)
    Path("loop").symlink_to("loop")
    before = contents(".")
    assert "never replaced" in refused("convert", "links", "model", "--to", "maxdeck", "--force")
    assert "leads back to itself" in refused("convert", "model", "loop", "--to", "hf")
    assert "mistaken for a step" in refused("convert", "model", made / "r/checkpoints/9", "--to", "hf")
    assert "add --force" in refused("convert", "model", "out", "--to", "hf")
    for destination, message in [
        ("model", "never replaced"),
        (".", "never replaced"),
        ("notes", "other than a model"),
        ("notes/thesis.txt", "is a file"),
        ("notes/thesis.txt/x", "Cannot write in"),
    ]:
        assert message in refused("convert", "model", destination, "--to", "hf", "--force")
    assert contents(".") == before


def test_files_that_are_refused_by_name():
    for name, message in (("last.ckpt", "Pickled weights (last.ckpt)"), ("q4.gguf", "format of q4.gguf")):
        Path(name).write_bytes(b"x")
        assert message in in_a_process("inspect", name, code=2).err


def test_a_package_that_fails_to_import_is_named_and_not_the_library_above_it(monkeypatch):
    Path("mismatched.py").write_text("raise RuntimeError('no such operator')")
    Path("generated.py").write_text("exec('1 / 0', {})")
    Path("above.py").write_text("import mismatched")
    monkeypatch.syspath_prepend(Path.cwd())

    def lazily(name):
        try:
            importlib.import_module(name)
        except Exception as cause:
            error = ModuleNotFoundError("Could not import a class")
            error.__cause__ = cause
            return first_line(error)

    assert lazily("above").startswith("mismatched fails to import (no such operator). Install")
    assert lazily("generated").startswith("generated fails to import (division by zero)")
    assert lazily("not_installed") == "Could not import a class"
