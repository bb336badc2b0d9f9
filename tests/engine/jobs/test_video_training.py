"""Training a video model: its data, its attention, its meshes, and what it learns. None of it needs PyTorch."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from video_support import SIZES, events, maker, train_video, trained, write_clips, write_tiny

from hub_server import model_hub
from maxdeck.engine.checkpoints.opening import open_stored
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.video import VideoConfig, tiny_pipeline, video_presets
from maxdeck.engine.data.media.clips import Clips, open_clips, read_clip
from maxdeck.engine.data.media.video_files import write_video
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.huggingface import pipeline_architecture, pipeline_component
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.layers.state import array_specs, initial_arrays
from maxdeck.engine.models.video import wan
from maxdeck.engine.models.video.pipeline import read_pipeline
from maxdeck.engine.objectives.flow_matching import FlowMatching
from maxdeck.kernels import full_attention
from support import HELPERS, assert_agree, build, normal, write_jsonl

pytest.importorskip("av")
pytest.importorskip("PIL")


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    data, pipeline = write_clips(folder, 10, 9, 32, 48), write_tiny(folder / "wan")
    job = {"architecture": tiny_pipeline(), "encoders_path": pipeline, "dataset_path": data, "global_batch_size": 4}
    return job | SIZES | {"steps": 3, "learning_rate": 1e-2, "dtype": "float32", "simulate_devices": 1}


def dataset(path, video=SIZES, **keys):
    config = merge_settings({"dataset_path": str(path), "global_batch_size": 4, **keys}, {})
    return open_clips(config, VideoConfig(**video), ByteTokenizer())


@pytest.mark.parametrize(
    "kernel",
    [
        partial(full_attention.blockwise_attention, block=64),
        lambda q, k, v: wan._sharded_attention(q, k, v, build(attention="splash", attention_block=128)),
    ],
    ids=["blockwise", "splash"],
)
def test_attention_agrees_with_the_reference_on_uneven_rows(kernel):
    inputs = normal(0, (2, 200, 2, 16), (2, 150, 2, 16), (2, 150, 2, 16))
    assert_agree(kernel, full_attention.reference_attention, inputs)


def test_a_host_decodes_only_its_own_evaluation_clips(keys, monkeypatch):
    data = dataset(keys["dataset_path"], eval_dataset_path=keys["dataset_path"], eval_interval=1, steps=1)
    whole = list(data.evaluation_sets(range(4))[0])
    decoded = []
    monkeypatch.setattr(
        "maxdeck.engine.data.media.clips.read_clip", lambda path, video: decoded.append(path) or read_clip(path, video)
    )
    own = list(data.evaluation_sets([1, 3, 4])[0])  # Row 4 is padding.
    assert [batch.weights.tolist() for batch in own] == [[1, 1, 0], [1, 1, 0], [1, 0, 0]] and len(decoded) == 5
    for part, batch in zip(own, whole, strict=True):
        np.testing.assert_equal([x[:2] for x in part], [x[[1, 3]] for x in batch])


def test_blockwise_attention_never_holds_all_the_scores():
    row = jax.ShapeDtypeStruct((1, 32760, 1, 16), jnp.float32)
    gradient = jax.jit(jax.grad(lambda *qkv: full_attention.blockwise_attention(*qkv).sum(), (0, 1, 2)))
    assert gradient.lower(row, row, row).compile().memory_analysis().temp_size_in_bytes < 32760**2 * 4 / 8


def test_an_epoch_takes_each_clip_once_and_a_resume_is_exact(keys):
    data = dataset(keys["dataset_path"], SIZES | {"caption_dropout": 0.5}, num_epoch=2)
    whole = [*data.batches()]
    assert data.config.run.steps == len(whole) == 5
    seen = [frames.tobytes() for batch in whole for frames in batch.frames]
    assert len({*seen[:10]}) == 10 and {*seen[:10]} == {*seen[10:]} and seen[:10] != seen[10:]
    assert 3 < sum((batch.lengths == 1).sum() for batch in whole) < 17
    first, second = data.batches(), data.batches()
    next(iter(first))
    second.restore(json.loads(json.dumps(first.position())))
    np.testing.assert_equal([*second], whole[1:])
    assert [*dataset(keys["dataset_path"]).batches()][-1].weights.tolist() == [1, 1, 0, 0]


def test_a_clip_is_taken_at_its_own_rate_from_the_middle_of_the_frame():
    frames = np.full((20, 32, 96, 3), 255, np.uint8)
    frames[:, :, 16:80] = 10 * np.arange(20)[:, None, None, None]
    write_video("wide.mp4", frames, 32)
    clip = read_clip(Path("wide.mp4"), VideoConfig(video_frames=9, video_height=16, video_width=16))
    assert clip.shape == (9, 16, 16, 3) and np.abs(clip.mean((1, 2, 3)) - 20 * np.arange(9)).max() < 3


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"video": "absent.mp4", "caption": ""}, "Cannot read .*absent.mp4"),
        ({"video": "rows.jsonl", "caption": ""}, "damaged"),
        ({"video": "short.mp4", "caption": ""}, "lasts 0.25 seconds, and a clip 0.56"),
        ({"video": "good.mp4", "text": ""}, "no text in 'caption'.*caption_column"),
        ({"video": "good.mp4", "caption": "\ud800"}, "not valid Unicode"),
    ],
)
def test_a_bad_row_is_named(row, told):
    for name, frames in (("good.mp4", 9), ("short.mp4", 4)):
        write_video(name, np.zeros((frames, 16, 16, 3), np.uint8), 16)
    write_jsonl("rows.jsonl", [{"video": "good.mp4", "caption": ""}, row])
    with pytest.raises(InputError, match=f"rows.jsonl, line 2.*{told}"):
        next(iter(dataset("rows.jsonl", SIZES | {"caption_dropout": 0}).batches()))


def test_sizes_and_pipelines_that_are_not_built_are_refused():
    shape = video_presets()["wan2.1-t2v-1.3b"]
    assert VideoConfig().tokens(shape) == 32760
    for name, given, nearest in (("video_frames", 80, 81), ("video_height", 490, 496), ("video_width", 8, 16)):
        with pytest.raises(InputError, match=f"{name}={given} .* Take {nearest},"):
            VideoConfig(**{name: given}).tokens(shape)
    for change, told in (({"image_dim": 1280}, "image_dim"), ({"text_dim": 64}, "captions 64 wide")):
        with pytest.raises(InputError, match=told):
            read_pipeline(shape | change)
    Path("model_index.json").write_text('{"_class_name": "WanImageToVideoPipeline"}')
    with pytest.raises(InputError, match=r"not a Wan 2\.1 text-to-video"):
        pipeline_architecture(find_model("."))


def test_from_the_hub_only_the_part_that_is_read_is_fetched(keys):
    with model_hub() as hub:
        hub.publish("owner/wan", keys["encoders_path"])
        pipeline = read_pipeline(pipeline_architecture(stored := find_model("owner/wan")))
        assert not hub.weight_bytes
        open_stored(pipeline_component(stored), pipeline, array_specs(pipeline.build(build())))
    assert [Path(name).parent.name for name in hub.sent if name.endswith(".safetensors")] == ["transformer"]


@pytest.fixture(scope="module")
def on_one_device(keys, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    train_video(keys, run_name="one", base_output_directory=str(runs), eval_dataset_path=keys["dataset_path"])
    return runs / "one"


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [
        {"ici_fsdp_parallelism": 2, "ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "scan_layers": True},
        {"ici_fsdp_parallelism": 8, "gradient_accumulation_steps": 2, "remat_policy": "full"},
        {"ici_pipeline_parallelism": 2, "ici_data_parallelism": 2, "ici_sequence_parallelism": 2},
    ],
    ids=["fsdp-tensor-context", "fsdp-microbatches", "pipeline-data-sequence"],
)
def test_eight_devices_train_as_one_does(keys, on_one_device, mesh):
    train_video(keys, run_name="eight", simulate_devices=8, **mesh)
    for field in ("loss", "grad_norm"):
        np.testing.assert_allclose(trained("runs/eight", field), trained(on_one_device, field), rtol=1e-4)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_only_with_its_own_encoders(keys, on_one_device):
    train_video(keys, run_name="two", steps=2, learning_rate_schedule_steps=3)
    other = write_tiny(
        "other", trained=initial_arrays(array_specs(read_pipeline(tiny_pipeline()).encoders(build())), 1)
    )
    error = train_video(keys, 2, run_name="two", encoders_path=other).err
    assert "The vae of" in error and "is not the one that the run was trained with" in error
    train_video(keys, run_name="two", encoders_path="")
    assert trained("runs/two", "loss") == trained(on_one_device, "loss")
    first, last = (row["loss"] for row in events(on_one_device) if row["type"] == "eval")
    assert last < first


@pytest.mark.slow
def test_lora_saves_only_its_adapter_and_changes_the_video(keys, on_one_device):
    train_video(keys, run_name="lora", load_parameters_path=str(on_one_device), enable_lora=True, encoders_path="")
    assert all(".lora." in name for name in find_model("lora").record()["arrays"]["weights"])
    before, after = (maker(name, **SIZES, num_inference_steps=2) for name in (str(on_one_device), "lora"))
    assert np.abs(before.frames("up", before.noise(0)) - after.frames("up", after.noise(0)).astype(int)).max() > 5


@pytest.mark.slow
@pytest.mark.parametrize("name", video_presets())
def test_a_full_sized_step_is_lowered_for_a_tpu_without_a_score_matrix(name, monkeypatch):
    options = build(fsdp=8, dtype="bfloat16", attention="splash", scan_layers=True, remat_policy="full")
    monkeypatch.setattr(type(layout := options.layout), "platform", "tpu")
    pipeline, video = read_pipeline(video_presets()[name]), VideoConfig()
    objective = FlowMatching.of(pipeline.config, video, options, 0)
    trainer = replace(
        make_trainer(merge_settings({"steps": 10}, {}), pipeline.build(options), layout), objective=objective
    )
    frozen = {name: spec.struct for name, spec in array_specs(objective.encoders).items()}
    batch = Clips(
        *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.by_example(x.shape)) for x in objective.stand_in(8))
    )
    traced = jax.jit(trainer.train_step).trace(trainer.abstract_state(), frozen, batch)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "splash_mha_dkv" in text and "x32768x128x" in text
    assert "32760x32760" not in text and "32768x32768" not in text


@pytest.mark.slow
def test_a_tiny_model_learns_to_move_a_square_as_the_caption_says():
    environment = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": f"{HELPERS}:{os.environ.get('PYTHONPATH', '')}"}
    subprocess.run([sys.executable, "-P", HELPERS / "moving_squares.py"], env=environment, check=True)
