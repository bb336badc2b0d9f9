"""The commands, with a video model."""

import subprocess
import sys

import numpy as np
import pytest
from video_support import SIZES, write_clips, write_tiny

from maxdeck.engine.data.media.video_files import read_frames, video_info
from support import maxdeck, refused

pytest.importorskip("av")
pytest.importorskip("PIL")

KEYS = [f"{name}={value}" for name, value in SIZES.items()]


@pytest.mark.slow
def test_a_pipeline_is_tuned_sampled_and_exported(tmp_path):
    job = f"load_parameters_path={write_tiny('wan')}", f"dataset_path={write_clips(tmp_path, 4, 9, 32, 48)}", *KEYS
    job += "enable_lora=true", "global_batch_size=4", "steps=2", "learning_rate=0.1", "simulate_devices=2"
    assert "checks out" in maxdeck("train", *job, "--dry-run").out
    assert "--output clip.mp4" in maxdeck("train", *job, "run_name=mine").out
    assert "PEFT" in refused("convert", "mine", "exported", "--to", "peft")
    for _ in range(2):
        maxdeck("convert", "mine", "exported", "--to", "hf", "--merge-lora", "--force")
    maxdeck("convert", "exported", "own", "--to", "maxdeck")
    maxdeck("inspect", "exported", "--diff", "own")
    assert maxdeck("bench", *job[:1], *KEYS, "global_batch_size=2", "--json").rows()[0]["step"]["seconds"] > 0
    frames = {}
    for model in ("wan", "mine", "exported", "own"):
        keys = ["num_inference_steps=2", "simulate_devices=1", "dtype=float32", *KEYS * (model != "mine")]
        made = maxdeck("generate", model, "--prompt", "a square", "--output", f"{model}.mp4", "--top-k", 3, *keys)
        assert "no effect on a video model: --top-k." in made.err
        assert video_info(f"{model}.mp4") == (9, 16, 32, 48)
        frames[model] = read_frames(f"{model}.mp4", range(9)).astype(int)
    tuned, exported = (np.abs(frames[name] - frames["mine"]).mean() for name in ("wan", "exported"))
    assert exported < tuned / 3 and (frames["own"] == frames["exported"]).all()


def test_the_other_commands_know_a_video_model_or_say_that_they_do_not():
    assert "patch_embedding" in maxdeck("inspect", write_tiny("wan"), "--json").out
    assert {"name": "wan2.1-t2v-14b", "parameters": 14_288_491_584}.items() <= maxdeck("models", "--json").rows()[0][
        -1
    ].items()
    assert "32,760" in maxdeck("mesh", "model_name=wan2.1-t2v-14b", "--hardware", "v5p-128").out
    for command in (
        "score wan --text a",
        "decode load_parameters_path=wan",
        "data stats model_name=wan2.1-t2v-1.3b dataset_type=synthetic",
        "distill model_name=gpt3-52k teacher_overrides.load_parameters_path=wan dataset_type=synthetic",
    ):
        assert "for language models" in refused(*command.split())
    assert "--output clip.mp4" in refused("generate", "wan", "--prompt", "a")
    assert "encoders_path" in refused("train", "model_name=wan2.1-t2v-1.3b", f"dataset_path={__file__}")


@pytest.mark.slow
def test_text_jobs_import_no_video_code():
    code = "import sys, maxdeck.engine.jobs.run, maxdeck.engine.models.registry as registry\n"
    code += "registry.built_in_families(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert "video.wan" not in loaded and "data.clips" not in loaded
