"""Tiny multimodal models with transformers' own processors, and media for them."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from references import CONFIGS, reference, torch, transformers

from maxdeck.engine.config.architecture import merged
from maxdeck.engine.data.media.video_files import read_frames, video_info, write_video

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("av")
pytest.importorskip("torchvision")

MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
SOUND_MARKERS = ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"]
TILE_MARKERS = ["<|image_start|>", "<|image_end|>", "<|patch|>", "<|image|>"]
TILE_MARKERS += ["<|tile_x_separator|>", "<|tile_y_separator|>", "<|video|>"]
OMNI = "qwen3_omni_moe_thinker"
OMNI_VIDEO_SIZE = {"shortest_edge": 256, "longest_edge": 1024}
_TEXT = {"vocab_size": 280, "bos_token_id": 256, "eos_token_id": 257, "max_position_embeddings": 1024}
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
_HEARING = {"d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 24, "encoder_layers": 2, "num_mel_bins": 20}
_GEMMA4 = {"boi_token_id": 259, "eoi_token_id": 260, "image_token_id": 261, "video_token_id": 272}
_POOLED = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
_POOLED |= {"position_embedding_size": 160}
MODELS = {
    "llama4": {
        "image_token_index": 268,
        "vision_config": _SIGLIP
        | {"image_size": 16, "patch_size": 4, "intermediate_size": 64}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 24),
        "text_config": CONFIGS["llama4"][1],
    },
    "gemma4": _GEMMA4
    | {"vision_config": _POOLED | {"standardize": True}}
    | {"text_config": CONFIGS["gemma4-experts"][1] | {"use_bidirectional_attention": "vision", "pad_token_id": 0}},
    "gemma4-small": _GEMMA4
    | {"vision_config": _POOLED | {"use_clipped_linears": True}}
    | {"text_config": CONFIGS["gemma4-small"][1] | {"vocab_size_per_layer_input": 280, "pad_token_id": 3}},
    "qwen2_audio": {
        "audio_token_index": 265,
        "audio_config": _HEARING | {"max_source_positions": 150},
        "text_config": {k: x for k, x in CONFIGS["qwen2"][1].items() if "tie" not in k},
    },
    OMNI: _DEEP
    | {"audio_start_token_id": 263, "audio_token_id": 265, "position_id_per_seconds": 2}
    | {"audio_config": _HEARING | {"downsample_hidden_size": 6, "n_window_infer": 200, "output_dim": 32}}
    | {"text_config": CONFIGS["qwen3_moe"][1] | _ROTARY | {"moe_intermediate_size": 12, "norm_topk_prob": False}},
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
    inner.add_special_tokens(["<s>", "</s>", *MARKERS, *SOUND_MARKERS, *TILE_MARKERS])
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
    if name == "llama4":
        tokenizer = _tokenizer({"image": "<|image|>"})
        images = transformers.Llama4ImageProcessor(size={"height": 16, "width": 16}, max_patches=6)
        reference.resize_by_pillow(images)
        return transformers.Llama4Processor(images, tokenizer, 4, chat_template=tokenizer.chat_template)
    if name.startswith("gemma4"):
        names = {"boi_token": start, "eoi_token": end, "image_token": image}
        names |= dict(zip(("boa_token", "eoa_token", "audio_token"), SOUND_MARKERS, strict=True))
        tokenizer = _tokenizer({"image": image, "video": "<|video|>"}, **names)
        sizes = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        images, videos = (
            transformers.Gemma4ImageProcessorPil(**sizes),
            transformers.Gemma4VideoProcessor(num_frames=2, **sizes),
        )
        hearing = transformers.Gemma4AudioFeatureExtractor()
        return transformers.Gemma4Processor(hearing, images, tokenizer, videos, tokenizer.chat_template)
    (before, after, sound), hearing = SOUND_MARKERS, transformers.WhisperFeatureExtractor(20, chunk_length=3)
    parts = {"image": start + image + end, "video": start + video + end, "audio": before + sound + after}
    names = {"image_token": image, "video_token": video, "vision_bos_token": start, "vision_eos_token": end}
    tokenizer = _tokenizer(parts, **names, audio_token=sound, audio_bos_token=before, audio_eos_token=after)
    if name == "qwen2_audio":
        return transformers.Qwen2AudioProcessor(hearing, tokenizer, tokenizer.chat_template)
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 256, "longest_edge": 1600}, **_PATCHES)
    if name == OMNI:
        videos = transformers.Qwen2VLVideoProcessor(**_PATCHES)
        return transformers.Qwen3OmniMoeProcessor(images, videos, hearing, tokenizer, tokenizer.chat_template)
    videos = transformers.Qwen3VLVideoProcessor(size={"shortest_edge": 256, "longest_edge": 4096}, **_PATCHES)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, tokenizer.chat_template)


def save_media_model(name, folder="model", **changes):
    config = merged(MODELS[name] | {"model_type": name.partition("-")[0]}, merged({"text_config": _TEXT}, changes))
    model, processor = reference.randomised(config, with_towers=True), _processor(name)
    for title, bound in model.named_buffers():  # Gemma 4's, so that they clip some values.
        if title.endswith(("put_min", "put_max")):
            bound.uniform_(1, 2).mul_(-1 if title.endswith("min") else 1)
    reference.save(model, folder)
    processor.save_pretrained(folder)
    if name == OMNI:
        file = Path(folder, "processor_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"videos_kwargs": {"size": OMNI_VIDEO_SIZE}}))
    return model, processor


def save_image(path, height, width, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)).save(path)
    return {"type": "image", "path": str(path)}


def save_video(path, frames=25, height=16, width=24):
    write_video(path, np.random.default_rng(0).integers(256, size=(frames, height, width, 3), dtype=np.uint8), 10)
    return {"type": "video", "path": str(path)}


def save_sound(path, seconds):
    """A rising tone in noise."""
    time = np.arange(int(16000 * seconds)) / 16000
    samples = 8000 * np.sin(3000 * time**2) + np.random.default_rng(0).normal(0, 300, len(time))
    with wave.open(str(path), "w") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.astype("<i2").tobytes())
    return {"type": "audio", "path": str(path)}


def samples_of(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15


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
        if isinstance(processor, transformers.Qwen3OmniMoeProcessor):
            media["videos_kwargs"] = {"do_sample_frames": True, "fps": 2.0, "size": OMNI_VIDEO_SIZE}
            media["videos_kwargs"]["video_metadata"] = media.pop("video_metadata")
    if sounds := [samples_of(x["path"]) for x in parts if x["type"] == "audio"]:
        media["audio"] = sounds
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    inputs = processor(text=[text], **media, return_tensors="pt", add_special_tokens=False)
    return {name: x.float() if x.is_floating_point() else x for name, x in inputs.items() if torch.is_tensor(x)}


def their_answer(model, processor, messages, count):
    """The ids, and their log-probabilities."""
    inputs = their_inputs(processor, messages, add_generation_prompt=True)
    found = model.generate(
        **inputs, max_new_tokens=count, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    ids = found.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return ids, [float(x[0].log_softmax(-1)[token]) for x, token in zip(found.logits, ids, strict=True)]


def answered(*parts, answer="It is noise."):
    return [user(*parts), {"role": "assistant", "content": answer}]
