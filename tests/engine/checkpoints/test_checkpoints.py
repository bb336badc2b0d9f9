import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tensorstore

from maxdeck.engine.checkpoints import native, reader
from maxdeck.engine.checkpoints.loading import read_array
from maxdeck.engine.checkpoints.manager import writer
from maxdeck.engine.checkpoints.manager.retention import RetentionPolicy
from maxdeck.engine.checkpoints.reader import TensorInfo
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.config.schema import CheckpointConfig
from maxdeck.engine.formats.native import Checkpoint, read_record, seal_record
from maxdeck.engine.layers.state import ArraySpec
from maxdeck.engine.weight_maps.table import Row, Table
from maxdeck.kernels.checksum import checksum
from support import HELPERS, TINY, build, maxdeck, metrics, refused, write_jsonl, write_sentences

CHECKPOINTS = Path("runs/r/checkpoints")


def command(*keys, steps=12):
    schedule = [f"steps={steps}", "learning_rate_schedule_steps=12", "checkpoint_period=4"]
    return ["train", *TINY, f"dataset_path={write_sentences(count=20)}", *schedule, "run_name=r", *keys]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        maxdeck(*command())
        return folder / "runs", metrics("r")


@pytest.fixture
def losses(finished):
    """Of a finished run, a copy of which is in runs/r."""
    shutil.copytree(finished[0], "runs")
    return finished[1]


def saved():
    return sorted(path.name for path in CHECKPOINTS.iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


@pytest.mark.short
def test_a_finished_run_says_so_and_a_larger_steps_extends_it(losses):
    assert saved() == ["11", "4", "8"]
    assert "already finished" in maxdeck(*command()).err
    assert "Resuming at step 12" in maxdeck(*command(steps=14)).err
    assert metrics("r")[:12] == losses and metrics("r", "step") == list(range(14))


DAMAGE = {
    "a bit of the data": lambda folder: flip_a_bit(largest_file(folder)),
    "a bit of the record": lambda folder: flip_a_bit(folder / "maxdeck.json"),
    "a bit of the manifest": lambda folder: flip_a_bit(folder / "items/manifest.ocdbt"),
    "a bit of the tokenizer": lambda folder: flip_a_bit(folder / "tokenizer/bytes"),
    "a short file": lambda folder: largest_file(folder).write_bytes(b"x"),
    "a missing file": lambda folder: largest_file(folder).unlink(),
    "a missing record": lambda folder: (folder / "maxdeck.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_and_says_so(damage, losses):
    damage(CHECKPOINTS / "11")
    err = maxdeck(*command()).err
    assert "checkpoints/11 is damaged" in err and "Resuming at step 9" in err
    assert metrics("r") == losses and saved() == ["11", "11.damaged", "4", "8"]


@pytest.mark.short
@pytest.mark.parametrize("array", ["weights.embed.table", "optimizer.nu.layers.1.mlp.up.kernel"])
def test_array_checksums_catch_what_the_files_do_not(array, losses):
    """As in a file too large to fingerprint: the stored value changes by one bit, and every file is well-formed."""
    folder = (CHECKPOINTS / "11").resolve()
    spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": f"file://{folder}/items/", "path": array}}
    stored = tensorstore.open(spec).result()
    stored[0, 0] = np.nextafter(stored[0, 0].read().result(), np.float32(9))
    (folder / "maxdeck.json").write_bytes(seal_record(read_record(folder) | {"files": {}}))
    assert f"{array} fails its checksum" in maxdeck(*command()).err
    assert metrics("r") == losses


def test_with_no_whole_checkpoint_nothing_is_touched(losses):
    for folder in CHECKPOINTS.iterdir():
        flip_a_bit(largest_file(folder))
    assert "checkpoints/4 is damaged" in refused(*command())
    assert saved() == ["11", "4", "8"] and metrics("r") == losses


def test_a_newer_format_is_not_taken_for_damage(losses):
    (CHECKPOINTS / "11/maxdeck.json").write_bytes(seal_record(read_record(CHECKPOINTS / "11") | {"format": 99}))
    assert "Upgrade maxdeck" in refused(*command())


@pytest.mark.parametrize(
    "keys",
    [
        ["simulate_devices=8", "scan_layers=true"],
        ["simulate_devices=4", "ici_tensor_parallelism=2", "gradient_accumulation_steps=2", "global_batch_size=16"],
    ],
)
def test_another_mesh_sees_the_same_batches(keys, losses):
    tokens = metrics("r", "tokens")
    for step in ("8", "11"):
        shutil.rmtree(CHECKPOINTS / step)
    maxdeck(*command(*keys, steps=9))
    assert "Resuming at step 9" in maxdeck(*command()).err  # And back again.
    assert metrics("r", "tokens") == tokens and len(set(tokens)) > 3
    np.testing.assert_allclose(metrics("r"), losses, atol=1e-5)


@pytest.mark.parametrize(
    "key",
    ["base_mlp_dim=64", "max_target_length=16", "data_shuffle_seed=1", "eval_interval=3", "tokenizer_path=other/one"],
)
def test_changes_that_would_corrupt_a_run_are_refused(key, losses):
    before = Path("runs/r/config.yml").read_text()
    assert "cannot resume with these changes" in refused(*command(key, steps=14))
    assert Path("runs/r/config.yml").read_text() == before


@pytest.mark.parametrize(
    ("path", "count", "message"),
    [("data.jsonl", 3, "has changed"), ("new.jsonl", 3, "other data"), ("moved.jsonl", 20, None)],
)
def test_resuming_on_edited_other_or_moved_data(path, count, message, losses):
    arguments = command(f"dataset_path={path}")
    write_sentences(path, count)
    shutil.rmtree(CHECKPOINTS / "11")
    err = maxdeck(*arguments).err
    assert len(metrics("r")) == 12 and (metrics("r") == losses) == (message is None)
    assert (message or "Resuming") in err


@pytest.mark.slow
def test_a_run_outlives_the_model_that_it_started_from(losses):
    arguments = ["train", "load_parameters_path=runs/r", f"dataset_path={write_sentences()}", "max_target_length=32"]
    arguments += ["global_batch_size=4", "run_name=tuned"]
    assert "Evaluation loss after 0 steps" in maxdeck(*arguments, "steps=2").err
    shutil.rmtree("runs/r/checkpoints")
    assert "Resuming at step 2" in maxdeck("train", "runs/tuned/config.yml", "steps=3").err
    shutil.rmtree("runs/r")
    assert "Resuming at step 3" in maxdeck(*arguments, "steps=4").err


def test_fewer_steps_change_nothing_and_a_spent_schedule_is_announced(losses):
    before = maxdeck("runs", "list", "--json").rows()
    assert "more than steps=5" in maxdeck(*command(steps=5)).err
    assert maxdeck("runs", "list", "--json").rows() == before
    assert "learning rate is 0 from step 12" in maxdeck(*command(steps=14), "--dry-run").err


def test_output_folders_that_would_lose_work_are_refused():
    assert "without [" in refused(*command("run_name=try[1]"))
    assert "Cannot make the run's folder" in refused(*command("base_output_directory=data.jsonl"), "--dry-run")
    Path("runs/r").mkdir(parents=True)
    Path("runs/r/config.yml").write_text("# mine")
    assert "would overwrite its config.yml" in refused(*command())


def test_automatic_choices_are_kept(losses):
    maxdeck(*command("run_name=k", "remat_policy=minimal", "dtype=bfloat16", "weight_dtype=bfloat16", steps=2))
    maxdeck(*command("run_name=k", "dtype=auto", steps=3))
    config = maxdeck("config", "show", "runs/k", "--json").rows()[0]
    assert [config[key] for key in ("remat_policy", "dtype", "weight_dtype", "steps")] == [
        "minimal",
        "bfloat16",
        "bfloat16",
        3,
    ]


def test_the_stored_config_continues_its_run(losses):
    shutil.rmtree(CHECKPOINTS / "11")
    write_sentences(count=20)
    assert "Changed" not in maxdeck("train", "runs/r/config.yml").err
    assert metrics("r") == losses


def test_a_new_run_can_continue_a_full_state(losses):
    maxdeck(*command("run_name=next", f"load_full_state_path={CHECKPOINTS}/4/items"))
    assert metrics("next") == losses[5:] and metrics("next", "step")[0] == 5


def test_a_checkpoint_opens_alone(losses):
    arguments = ["--prompt", "1 the", "--max-new-tokens", 8, "--json"]
    expected = maxdeck("generate", "r", *arguments).rows()
    Path("runs/r/checkpoints/11").rename("moved")
    shutil.rmtree("runs")
    assert maxdeck("generate", "moved", *arguments).rows() == expected and expected[0]["text"]
    assert "does not fit this model" in refused("generate", "moved", *arguments, "base_mlp_dim=64")


@pytest.mark.short
@pytest.mark.slow
def test_buffers_and_dropout_resume_exactly():
    keys = [
        f"model_file={HELPERS / 'odd_family.py'}",
        "base_num_decoder_layers=6",
        "scan_layers=true",
        "dropout_rate=0.2",
    ]
    maxdeck(*command(*keys, "run_name=whole", steps=6))
    maxdeck(*command(*keys, steps=3))
    maxdeck(*command(*keys, steps=6))
    assert metrics("r") == metrics("whole")
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{CHECKPOINTS.resolve()}/5/items/"}).result()
    header = json.loads(store.read("weights.layers.1-3x2.mlp.up.kernel/zarr.json").result().value)
    assert header["shape"] == [2, 32, 48] and header["chunk_grid"]["configuration"]["chunk_shape"] == [1, 32, 48]
    assert "model_file=" in refused("generate", "r", "--prompt", "a")


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_orbax_reads_the_same_arrays(losses):
    import orbax.checkpoint as ocp

    theirs = ocp.PyTreeCheckpointer().restore((CHECKPOINTS / "8/items").resolve())
    reader = native.GroupReader(Checkpoint(CHECKPOINTS / "8"))
    for name in reader.list():
        np.testing.assert_array_equal(reader.read(name), theirs[f"weights.{name}"])


def test_only_the_newest_are_kept():
    maxdeck(*command("max_num_checkpoints_to_keep=2", "async_checkpointing=false", "save_checkpoint_on_start=true"))
    assert saved() == ["11", "8"]


def test_every_nth_and_the_best_are_kept_too():
    """The held-out text is unlike the rest, so its loss is least early on."""
    held_out = write_jsonl("held.jsonl", [{"text": "XYZ?!" * 9}])
    keys = ["max_num_checkpoints_to_keep=1", "checkpoint_period=1", "checkpoint_keep_period=5"]
    keys += ["keep_best_checkpoints=2", f"eval_dataset_path={held_out}", "eval_interval=100"]
    maxdeck(*command(*keys, steps=6))
    maxdeck(*command(*keys))  # The metrics outlive the process.
    evaluations = maxdeck("runs", "metrics", "r", "--evals", "--json").rows()
    assert [row["step"] for row in evaluations] == [0, *range(2, 13)]
    best = {row["step"] - 1 for row in sorted(evaluations[1:], key=lambda row: row["loss"])[:2]}
    assert set(map(int, saved())) == {5, 10, 11} | best and best - {5, 10, 11}
    assert "Set eval_interval" in refused(*command("keep_best_checkpoints=1", "run_name=other"))


def test_the_only_whole_checkpoint_is_never_deleted(losses):
    keeper = RetentionPolicy(CHECKPOINTS, CheckpointConfig(max_num_checkpoints_to_keep=1))
    whole = (CHECKPOINTS / "11/config.yml").read_bytes()
    flip_a_bit(CHECKPOINTS / "11/config.yml")
    keeper.prune()
    assert saved() == ["11", "4", "8"]
    (CHECKPOINTS / "11/config.yml").write_bytes(whole)
    keeper.prune()
    assert saved() == ["11"]


@pytest.mark.short
def test_each_shard_is_read_once_and_alone():
    """Through a table that transposes, as a host of a pod reads its part of a Hugging Face file."""
    tensor, asked = np.arange(32 * 16, dtype=np.float32).reshape(32, 16), []
    stored = SimpleNamespace(
        list=lambda: {"w": TensorInfo(tensor.shape, "float32")}, read=lambda _, box: asked.append(box) or tensor[box]
    )
    table, shapes = Table(Row("q", "w", "(heads dim) embed -> embed heads dim")), {"q": (16, 4, 8)}
    sharding = build(data=2, fsdp=2, tensor=2).weight("matrix", embed=16, heads=4, dim=8).get_value()
    array = read_array(
        ImportedReader(stored, table, [*table.links(shapes)], shapes, ""),
        ArraySpec(sharding, ("q",), False, "matrix"),
        "float32",
    )
    np.testing.assert_array_equal(array, tensor.T.reshape(16, 4, 8))
    assert [tensor[box].shape for box in asked] == [(16, 8)] * 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_the_hosts_tiled_copy_and_checksum(order, dtype, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_ELEMENTS", 100_000)
    view = np.random.default_rng(0).normal(size=(7, 45, 601)).astype(np.float32).transpose(order)
    np.testing.assert_array_equal(whole := reader.as_contiguous(view, dtype), view.astype(dtype))
    parts = [native.block_checksum(whole[box], box, whole.shape) for box in reader.blocks(whole.shape)]
    assert whole.flags.c_contiguous and len(parts) > 1 and sum(parts) % 2**32 == int(checksum(jax.numpy.asarray(whole)))


def test_a_disk_too_small_for_a_checkpoint_is_refused_before_the_first_step(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10**9, 10**9, 2048))
    assert "A checkpoint takes 380 KiB" in refused(*command(steps=1)) and not Path("runs/r/events").exists()
    maxdeck(*command("enable_checkpointing=false", steps=1))


def test_a_folder_that_cannot_rename_folders_is_refused_before_the_first_step(monkeypatch):
    def rename(*paths):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(Path, "rename", rename)
    assert "folders can be renamed" in refused(*command())
    assert not [*Path("runs/r").glob(".probe*")] and not Path("runs/r/events").exists()


def test_saves_that_keep_failing_stop_the_job_and_spare_the_others(losses, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writer, "write_file", full_disk)
    assert "No space left" in maxdeck(*command("checkpoint_retry_seconds=0", steps=14), code=1).err
    assert saved() == ["11", "4", "8"] and maxdeck("runs", "list", "--json").rows()[0][0]["state"] == "failed"


def test_a_nan_is_never_saved():
    err = maxdeck(*command("learning_rate=1e30", "warmup_steps_fraction=0", "checkpoint_period=1"), code=1).err
    assert "without saving" in err
    for folder in CHECKPOINTS.glob("*"):
        reader = native.GroupReader(Checkpoint(folder))
        assert all(np.isfinite(reader.read(name)).all() for name in reader.list())


@pytest.mark.short
def test_the_step_is_compiled_once_through_saves_and_evaluations(caplog):
    with jax.log_compiles():
        maxdeck(*command("eval_interval=3", "adam_b1=0.81"))
    compiled = [record.getMessage() for record in caplog.records if "Finished XLA compilation" in record.getMessage()]
    assert [sum(name in line for line in compiled) for name in ("train_step", "eval_step")] == [1, 1]
