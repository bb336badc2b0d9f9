"""Tiny multimodal models with transformers' own processors, and media for them."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from references import CONFIGS, reference, torch, transformers

from maxdeck.engine.config.shape import merged
from maxdeck.engine.data.video_files import read_frames, video_info, write_video

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("av")
pytest.importorskip("torchvision")

MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_TEXT = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": 257, "max_position_embeddings": 1024}
_ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_PATCHES = {"patch_size": 4, "temporal_patch_size": 2}
_QWEN = {
    **{"vision_start_token_id": 259, "vision_end_token_id": 260, "image_token_id": 261, "video_token_id": 262},
    "vision_config": _PATCHES
    | {"depth": 5, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
    | {"num_position_embeddings": 25},
}
_DEEP = merged(_QWEN, {"vision_config": {"deepstack_visual_indexes": [0, 3]}})
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_DENSE = {"text_config": {k: x for k, x in CONFIGS["qwen3"][1].items() if "tie" not in k} | _ROTARY}
MODELS = {
    "qwen3_vl": _DEEP | _DENSE | {"tie_word_embeddings": True},
    "qwen3_vl_moe": _DEEP | {"text_config": CONFIGS["qwen3_moe"][1] | _ROTARY | {"moe_intermediate_size": 12}},
    "qwen3_5": _QWEN | {"text_config": CONFIGS["qwen3_5"][1]},
    "qwen3_5_moe": _QWEN | {"text_config": CONFIGS["qwen3_5_moe"][1]},
    "cosmos3_omni": _DEEP | _DENSE,
    "gemma3": {
        **{"boi_token_index": 259, "eoi_token_index": 260, "image_token_index": 261, "mm_tokens_per_image": 9},
        "vision_config": _SIGLIP | {"image_size": 24, "patch_size": 4, "vision_use_head": False},
        "text_config": CONFIGS["gemma3"][1],
    },
}


def cases(*quick, of=MODELS):
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in of]


def _tokenizer(parts, **names):
    """It reads bytes, and joins two newlines, as Gemma's does. `parts` is what its template writes for media."""
    alphabet = {letter: n for n, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    vocabulary = alphabet | {"<s>": 256, "</s>": 257, "ĊĊ": 258}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<s>", "</s>", *MARKERS])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, extra_special_tokens=names, **ends)
    tokenizer.chat_template = (
        "<s>{% for m in messages %}{{ m.role + '\n' }}{% if m.content is string %}{{ m.content | trim }}{% else %}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else " + json.dumps(parts) + "[part.type] }}"
        "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}{{ 'assistant\n' }}{% endif %}"
    )
    return tokenizer


def _processor(name):
    start, end, image, video = MARKERS
    if name == "gemma3":
        tokenizer = _tokenizer({"image": start}, boi_token=start, eoi_token=end, image_token=image)
        images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}, image_std=[0.5, 0.4, 0.3])
        return transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=9)
    tokenizer = _tokenizer({"image": start + image + end, "video": start + video + end})
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 1600}, **_PATCHES)
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 256, "longest_edge": 4096}, **_PATCHES)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template)


def save_media_model(name, folder="model", **changes):
    config = merged(MODELS[name] | {"model_type": name}, merged({"text_config": _TEXT}, changes))
    model, processor = reference.randomised(config, with_towers=True), _processor(name)
    reference.save(model, folder)
    processor.save_pretrained(folder)
    return model, processor


def save_image(path, height, width, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return {"type": "image", "path": str(path)}


def save_video(path, frames=25, height=16, width=24):
    write_video(path, np.random.default_rng(0).integers(256, size=(frames, height, width, 3), dtype=np.uint8), 10)
    return {"type": "video", "path": str(path)}


def draw_shapes(folder, count, seed):
    """Rows that ask for a shape's name. Its colour, size and place are random."""
    random, rows = np.random.default_rng(seed), []
    Path(folder).mkdir()
    for number in range(count):
        name, radius = random.choice(["disc", "square", "cross", "ring"]), random.uniform(7, 10)
        y, x = np.abs(np.indices((24, 24)) - 11.5 - random.uniform(-2, 2, (2, 1, 1))) / radius
        inside = {"disc": np.hypot(x, y) < 1, "square": np.maximum(x, y) < 1}
        inside |= {
            "cross": inside["square"] & (np.minimum(x, y) < 0.3),
            "ring": inside["disc"] & (np.hypot(x, y) > 0.6),
        }
        pixels = inside[name][..., None] * random.integers(128, 256, 3)
        Image.fromarray(pixels.astype(np.uint8)).save(path := f"{folder}/{number}.png")
        rows.append({"image": path, "question": "What?", "answer": str(name)})
    return rows


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def their_inputs(processor, messages, **options):
    """transformers is given the decoded frames of a video, and picks among them itself."""
    parts = [part for x in messages if not isinstance(x["content"], str) for part in x["content"]]
    images, videos = ([Path(x["path"]) for x in parts if x["type"] == kind] for kind in ("image", "video"))
    media = {"images": [[Image.open(path) for path in images]]} if images else {}
    if infos := [*map(video_info, videos)]:
        media["videos"] = [read_frames(path, range(x.frames)) for path, x in zip(videos, infos, strict=True)]
        media["video_metadata"] = [{"total_num_frames": x.frames, "fps": x.fps} for x in infos]
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    inputs = processor(text=[text], **media, return_tensors="pt", add_special_tokens=False)
    return {name: x for name, x in inputs.items() if torch.is_tensor(x)}
