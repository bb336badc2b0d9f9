"""A tiny video pipeline, clips to train it on, and a way to train it."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from maxdeck.engine.checkpoints.pipelines import write_pipeline
from maxdeck.engine.checkpoints.reader import InMemoryReader
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.video import tiny_pipeline
from maxdeck.engine.data.media.video_files import write_video
from maxdeck.engine.infer.video import VideoGenerator
from maxdeck.engine.layers.state import array_specs, canonical_arrays, canonical_shapes
from maxdeck.engine.models.video.pipeline import read_pipeline
from support import build, maxdeck, write_jsonl

WAYS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
SIZES = {"video_frames": 9, "video_height": 32, "video_width": 48, "max_caption_length": 12}


def tokenizer():
    from transformers import T5Tokenizer

    words = [f"▁{word}" for word in ("a", "square", "moves", *WAYS)]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *words, *"abcdefghijklmnopqrstuvwxyz&."]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def random_weights(model, seed=0):
    """By canonical name. Biases and norms are random too, and activations keep their size."""
    random, shapes = np.random.default_rng(seed), canonical_shapes(array_specs(model))

    def drawn(name, shape):
        inputs = np.prod(shape[:-1]) if len(shape) == 5 and "vae" in name else shape[0] * (1 + ("out." in name))
        spread = inputs**-0.5 if name.endswith("kernel") else 0.2
        return (name.endswith("scale") + spread * random.normal(size=shape)).astype(np.float32)

    return {name: drawn(name, shape) for name, shape in shapes.items()}


def write_tiny(folder, architecture=None, trained=None, shard_bytes=2**30):
    """Without PyTorch. `trained` has values for some of the encoders' weights."""
    pipeline = read_pipeline(architecture or tiny_pipeline())
    encoders = pipeline.encoders(build())
    frozen = random_weights(encoders) | (canonical_arrays(array_specs(encoders), trained) if trained else {})
    parts = {"transformer": (InMemoryReader(random_weights(pipeline.build(build()))), pipeline.table("hf"))}
    for part, table in encoders.tables().items():
        parts[part] = InMemoryReader({name: x for name, x in frozen.items() if name.startswith(part)}), table
    with tempfile.TemporaryDirectory() as saved:
        tokenizer().save_pretrained(saved)
        files = {path.name: path.read_bytes() for path in Path(saved).iterdir()}
    write_pipeline(Path(folder), pipeline.config, parts, files, shard_bytes, lambda _: None)
    return str(folder)


def moving_square(random, way, frames, height, width, side=6, speed=1):
    travel = speed * (frames - 1) * np.array(WAYS[way])
    start = random.integers(np.maximum(-travel, 0), (height, width) - np.maximum(travel, 0) - side + 1)
    clip = np.zeros((frames, height, width, 3), np.uint8)
    for frame in range(frames):
        top, left = start + speed * frame * np.array(WAYS[way])
        clip[frame, top : top + side, left : left + side] = 255
    return clip


def write_clips(folder, count, *shape, **square):
    random, rows = np.random.default_rng(0), []
    (folder / "clips").mkdir()
    for index, way in enumerate(np.resize([*WAYS], count)):
        write_video(folder / f"clips/{index}.mp4", moving_square(random, way, *shape, **square), 16)
        rows.append({"video": f"clips/{index}.mp4", "caption": f"a square moves {way}"})
    return str(write_jsonl(folder / "clips.jsonl", rows))


def trained(run, field):
    return [row[field] for row in events(run) if row["type"] == "step"]


def events(run):
    return [json.loads(line) for path in sorted(Path(run).glob("events/host0/*")) for line in path.open()]


def maker(model, **keys):
    return VideoGenerator(merge_settings({}, {"load_parameters_path": model, **keys}), jax.devices()[:1])


def train_video(keys, code=0, **changes):
    return maxdeck("train", *(f"{name}={json.dumps(x)}" for name, x in (keys | changes).items()), code=code)
