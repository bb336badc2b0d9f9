"""The commands on sound, and the checkpoints that hear. test_media_families.py has what each family gets."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from media_models import (
    OMNI,
    answered,
    samples_of,
    save_image,
    save_media_model,
    save_sound,
    their_answer,
    their_inputs,
    torch,
    user,
)
from references import transformers
from safetensors.torch import load_file, save_file

from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.loading import read_arrays
from maxdeck.engine.checkpoints.translated import ImportedReader
from maxdeck.engine.data.media.files import read_audio
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.layers.multimodal.towers import SEGMENTS
from maxdeck.engine.layers.state import array_specs, bind, canonical_shapes
from maxdeck.engine.models import whisper
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Ignore, Table, Under
from support import ONLINE, assert_close, build, logprobs, maxdeck, metrics, refused, write_jsonl

pytestmark = pytest.mark.slow


@pytest.mark.hub
def test_the_published_whisper_encoder():
    fetch = "import huggingface_hub as h; print(h.snapshot_download('openai/whisper-tiny', ignore_patterns=%r))"
    command = [sys.executable, "-c", fetch % ["*.bin", "*.h5", "*.msgpack"]]
    folder = subprocess.run(command, env=ONLINE, capture_output=True, text=True, check=True).stdout.strip()
    stored, extractor = find_model(folder), json.loads(Path(folder, "preprocessor_config.json").read_text())
    shape = whisper.WhisperShape.read(HfConfig(stored.architecture()), HfConfig(extractor))
    specs = array_specs(model := whisper.Whisper(shape, build()))
    table = Table(Under("", "model.encoder", *whisper.HF_ENCODER), Ignore("model.decoder.*", "not built"))
    tensors, shapes = open_tensors(stored), canonical_shapes(specs)
    arrays = read_arrays(ImportedReader(tensors, table, [*table.links(shapes, tensors.list())], shapes, folder), specs)

    save_sound("sound.wav", 7.3)
    units = shape.units(read_audio(Path("sound.wav").read_bytes(), 16000), with_padding=True)
    inputs = {name: x[None] for name, x in (units | {SEGMENTS: np.ones(750, int)}).items()}
    ours = jax.jit(lambda arrays: (bound := bind(model, arrays)).final_norm(bound.encoded(inputs)))(arrays)
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)(samples_of("sound.wav"), return_tensors="pt")
    expected = transformers.WhisperModel.from_pretrained(folder).encoder(features.input_features)[0].detach().numpy()
    print("relative error", np.linalg.norm(ours - expected) / np.linalg.norm(expected))
    assert_close(ours, expected, 1e-4)


@pytest.mark.parametrize("name", ["qwen2_audio", OMNI])
def test_generate_verify_and_sft(name):
    model, processor = save_media_model(name)
    sound, seen = save_sound("a.wav", 1.7), [save_image("a.png", 30, 30)] * (name == OMNI)
    ids, expected = their_answer(model, processor, [user(*seen, sound, "What?")], 8)
    media = ["--audio", "a.wav", *["--image", "a.png"] * len(seen), "--prompt", "What?"]
    (found,) = maxdeck("generate", "model", *media, "--max-new-tokens", 8, "--json", "--logprobs").rows()
    assert found["output_ids"] == ids
    np.testing.assert_allclose(found["token_logprobs"], expected, atol=2e-4)
    assert maxdeck("verify", "model", "use_multimodal=true", "--json").rows()[0]["logits_error_with_media"] < 1e-4

    inputs = their_inputs(processor, messages := answered(*seen, sound, "What?", answer="A tone."))
    scores = model(**inputs).logits[0, -9:-1].log_softmax(-1).gather(1, inputs["input_ids"].T[-8:])
    job = ["load_parameters_path=model", "use_multimodal=true", "max_target_length=128", "global_batch_size=2"]
    job += [f"dataset_path={write_jsonl('chats.jsonl', [{'messages': messages}] * 4)}", "learning_rate=1e-2"]
    maxdeck("sft", *job, "freeze_audio_encoder_params=false", "steps=4", "dtype=float32", "run_name=mine")
    first, *_, last = metrics("mine")
    assert first == pytest.approx(-scores.mean().item(), rel=1e-4) and last < first


def test_a_sound_that_does_not_fit_is_refused():
    save_media_model("qwen2_audio")
    for seconds, cause in ((3.1, "up to 3 seconds"), (0.01, "too short")):
        save_sound("a.wav", seconds)
        assert cause in refused("generate", "model", "--audio", "a.wav", "--prompt", "What?")


def test_the_published_layout_of_qwen3_omni_opens_as_its_thinker():
    save_media_model(OMNI)
    save_sound("a.wav", 1.2)
    asked = [
        "generate",
        "model",
        "--audio",
        "a.wav",
        "--prompt",
        "What?",
        "--max-new-tokens",
        4,
        "--json",
        "--logprobs",
    ]
    before = maxdeck(*asked).rows(), logprobs("model")
    tensors = {f"thinker.{name}": x for name, x in load_file("model/model.safetensors").items()}
    assert {name.split(".")[1] for name in tensors} == {"audio_tower", "visual", "model", "lm_head"}
    save_file(
        tensors | {f"{x}.model.norm.weight": torch.ones(2) for x in ("talker", "code2wav")}, "model/model.safetensors"
    )
    config = {"model_type": "qwen3_omni_moe", "thinker_config": json.loads(Path("model/config.json").read_text())}
    Path("model/config.json").write_text(json.dumps(config))
    assert (maxdeck(*asked).rows(), logprobs("model")) == before
    assert "takes no audio" in refused(*asked, "use_audio=false")
