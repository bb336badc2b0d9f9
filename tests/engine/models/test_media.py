"""The commands on media, against transformers. test_media_families.py has what each family gets."""

import base64
import io
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from media_models import (
    MODELS,
    Image,
    answered,
    cases,
    draw_shapes,
    save_image,
    save_media_model,
    save_video,
    their_answer,
    their_inputs,
    torch,
    user,
)

from maxdeck.engine.config.load import load_job, merge_settings
from maxdeck.engine.data.chat.attachments import Attachment
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.infer.loading import required_tokenizer
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.layers.base import Build
from maxdeck.engine.models.registry import read_model_spec
from support import ONE_PLAIN_STEP, assert_close, build, maxdeck, metrics, refused, write_jsonl

slow = pytest.mark.slow
SFT = ["sft", "load_parameters_path=model", "use_multimodal=true", "dtype=float32", "max_target_length=160"]


def inline(part):
    return "data:image/png;base64," + base64.b64encode(Path(part["path"]).read_bytes()).decode()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", "prefill_chunk_size=7"),  # Less than an image, and more than the window.
        *(pytest.param(name, "prefill_chunk_size=16", marks=slow) for name in MODELS if name != "qwen2_audio"),
        *(pytest.param(name, "simulate_devices=8 scan_layers=true", marks=slow) for name in ("gemma3", "qwen3_vl")),
    ],
)
def test_generate_gives_transformers_answer(name, keys):
    model, processor = save_media_model(name)
    first, second = save_image("a.png", 70, 45), save_image("b.png", 20, 20, 1)
    clip = [] if name in ("gemma3", "llama4") else [save_video("clip.mp4", 25, *(28, 40) if "gemma4" in name else ())]
    ids, logprobs = their_answer(model, processor, [user(*clip, "Is ", first, " like ", second, "?")], 12)
    media = ["--image", "a.png", "--image", "b.png", *["--video", "clip.mp4"] * len(clip)]
    options = ["--prompt", "Is <|image|> like <|image|>?", "--max-new-tokens", 12, "--json", "--logprobs"]
    (found,) = maxdeck("generate", "model", *media, *options, *keys.split()).rows()
    assert found["output_ids"] == ids
    np.testing.assert_allclose(found["token_logprobs"], logprobs, atol=2e-4)


@slow
def test_a_text_job_refuses_media_until_it_is_ignored():
    save_media_model("gemma3")
    rows = write_jsonl("rows.jsonl", [{"prompt": "What?", "completion": "A cat.", "image": "a.png"}] * 8)
    keys = [
        f"dataset_path={rows}",
        "max_target_length=64",
        "global_batch_size=2",
        "steps=3",
        "run_name=r",
        "eval_interval=-1",
    ]
    assert "use_multimodal=true" in refused("sft", "load_parameters_path=model", *keys)
    assert "Unused: image." in maxdeck("sft", "load_parameters_path=model", *keys, "ignored_columns=image").err
    assert sum(path.read_text().count("Unused: image.") for path in Path("runs/r").glob("events/host0/*")) == 1


@slow
def test_chat_decode_and_the_saved_conversation(monkeypatch):
    model, processor = save_media_model("qwen3_vl")
    first, _ = save_image("a.png", 30, 30), save_image("b.png", 30, 30, 1)
    lines = b"What?\n/image b.png\nAnd <|image|>?\n/save talk.jsonl\n/new\n/image b.png\nWhat?\n/save talk.jsonl\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    maxdeck("chat", "model", "--image", "a.png", "--temperature", 0, "--max-new-tokens", 6)
    long, short = (json.loads(line)["messages"] for line in Path("talk.jsonl").read_bytes().splitlines())
    assert [part["type"] for part in long[2]["content"]] == ["text", "image", "text"] and long[1] != short[1]
    for *asked, reply in (long[:2], long, short):
        assert reply["content"] == processor.decode(
            their_answer(model, processor, asked, 6)[0], skip_special_tokens=True
        )
    keys = ["load_parameters_path=model", "image_path=a.png", "prompt=What?", "max_target_length=70"]
    expected, _ = their_answer(model, processor, [user(first, "What?")], 6)
    assert maxdeck("decode", *keys, "--json").rows()[0]["output_ids"] == expected


@slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_serve_tells_images_apart_and_opens_nothing(name):
    openai = pytest.importorskip("openai")
    from api_server import serving, wait_for_warm_up

    model, processor = save_media_model(name)
    images = [save_image(f"{n}.png", 30, 30, n) for n in range(2)]
    question = "A question that is long enough for its cache to be worth sharing."
    with serving("model", Path("log"), "use_multimodal=true", "max_target_length=192", "decode_slots=2") as server:

        def ask(*urls, text=question, **options):
            messages = [user(text, *({"type": "image_url", "image_url": {"url": x}} for x in urls), question)]
            return server.client.chat.completions.create(
                model="model", messages=messages, temperature=0, max_tokens=5, logprobs=True, **options
            )

        wait_for_warm_up(server)
        shared = []
        for image in (*images, images[1]):
            reply, (_, expected) = (
                ask(inline(image), n=2),
                their_answer(model, processor, [user(question, image, question)], 5),
            )
            for choice in reply.choices:
                np.testing.assert_allclose([x.logprob for x in choice.logprobs.content], expected, atol=2e-4)
            shared.append(reply.usage.prompt_tokens_details.cached_tokens)
        assert shared[0] < shared[1] < shared[2] or name == "gemma3"  # Its short window cannot be wound back.
        bad = {str(Path("0.png").resolve()): "inline", f"http://127.0.0.1:{server.port}/health": "inline"}
        for url, cause in (bad | {"data:image/png;base64,!": "base64", "data:;base64,AAAA": "damaged"}).items():
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(url)
        with pytest.raises(openai.BadRequestError, match="does not fit"):
            ask(*[inline(images[0])] * 50)
        with pytest.raises(openai.BadRequestError, match="placeholder"):
            ask(inline(images[0]), text="<|image_pad|>")
    assert "Traceback" not in Path("log").read_text()


def their_loss(model, processor, chats):
    """Of the replies, whose every byte is a token."""
    losses = []
    for messages in chats:
        inputs, count = their_inputs(processor, messages), len(messages[-1]["content"]) + 1
        logits = model(**inputs, use_cache=False).logits[0, -count - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -count:], reduction="none"))
    return torch.cat(losses).mean()


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3_vl", ""),
        pytest.param("gemma3", "max_media_tokens_per_seq=18 gradient_accumulation_steps=2", marks=slow),
        pytest.param("qwen3_vl", "freeze_vision_encoder_params=false simulate_devices=8 remat_policy=full", marks=slow),
        pytest.param(
            "gemma3", "freeze_vision_encoder_params=false simulate_devices=8 ici_tensor_parallelism=2", marks=slow
        ),
    ],
)
def test_a_step_of_sft_on_every_layout_of_rows(name, keys):
    model, processor = save_media_model(name)
    Path("data").mkdir()
    a, b = save_image("data/a.png", 33, 21), save_image("data/b.png", 12, 40, 1)
    chats = [answered("See", a), answered(b, a, "Two"), answered("x", b, "y"), answered(a, "\nz"), answered("None")]
    rows = [
        {"messages": answered("See", a | {"path": "a.png"})},
        {"prompt": "Two", "completion": "It is noise.", "images": ["b.png", inline(a)]},
        {"messages": json.dumps(answered("x", {"type": "image"}, "y")), "picture": "b.png"},
        {
            "conversations": [{"from": "human", "value": "<image>\nz"}, {"from": "gpt", "value": "It is noise."}],
            "image": "a.png",
        },
        {"messages": answered("None")},
    ]
    data = [f"dataset_path={write_jsonl('data/rows.jsonl', rows)}", "train_image_column=picture", "global_batch_size=4"]
    maxdeck(*SFT, *data, *ONE_PLAIN_STEP, "num_epoch=1", "run_name=r", *keys.split())
    (loss := their_loss(model, processor, chats)).backward()
    np.testing.assert_allclose(metrics("r"), [loss.item()], atol=1e-4)
    maxdeck("convert", "runs/r", "after", "--to", "hf")
    after = dict(type(model).from_pretrained("after").named_parameters())
    for key, weight in model.named_parameters():
        if ("visual" in key or "vision" in key) and "merger" not in key and "freeze" not in keys:
            assert torch.equal(weight, after[key]), key
        elif not key.endswith("k_proj.bias"):  # Its gradient is only rounding.
            assert_close((weight - after[key]).detach(), weight.grad, 1e-3, key)


@slow
def test_parquet_with_workers_resumes_exactly():
    parquet, pyarrow = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("pyarrow")
    save_media_model("qwen3_vl")
    parts = [save_image(f"{n}.png", 10 + 2 * n, 40 - n, n) for n in range(24)]
    rows = [{"question": "Which?", "answer": str(n), "image": x["path"]} for n, x in enumerate(parts)]
    stored = [row | {"image": {"bytes": Path(row["image"]).read_bytes(), "path": "absent.png"}} for row in rows]
    parquet.write_table(pyarrow.Table.from_pylist(stored), "rows.parquet")
    job = [*SFT, "global_batch_size=2", "data_streams=2", "max_media_tokens_per_seq=30", "learning_rate=1e-2"]
    job += ["learning_rate_schedule_steps=8", "eval_interval=4"]
    maxdeck(*job, f"dataset_path={write_jsonl('rows.jsonl', rows)}", "steps=8", "run_name=whole")
    for steps, workers in ((3, 2), (8, 0)):
        maxdeck(*job, "dataset_path=rows.parquet", f"steps={steps}", f"grain_worker_count={workers}", "run_name=parts")
    assert metrics("parts") == metrics("whole") and len(set(metrics("whole"))) == 8
    assert "max_image_tokens" in refused(
        *job, "dataset_path=rows.parquet", "steps=9", "run_name=parts", "max_image_tokens=9"
    )
    assert "<|image_pad|>" in maxdeck("data", "preview", "runs/whole/config.yml").out
    assert maxdeck("data", "stats", "runs/whole/config.yml", "--json").rows()[0]["data_sets"][0]["documents"] == 23


@slow
@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_lora_goes_to_peft_and_merges(name, is_frozen):
    peft = pytest.importorskip("peft")
    model, processor = save_media_model(name)
    chats = [answered(save_image("a.png", 33, 21), "What?")]
    keys = ["enable_lora=true", "lora_rank=2", "learning_rate=3e-2", f"freeze_vision_encoder_params={is_frozen}"]
    keys += ["steps=4", "global_batch_size=1", "scan_layers=true", "run_name=r"]
    maxdeck(*SFT, f"dataset_path={write_jsonl('rows.jsonl', [{'messages': chats[0]}])}", *keys)
    maxdeck("convert", "runs/r", "adapter", "--to", "peft", "--verify")
    maxdeck("convert", "runs/r", "merged", "--to", "hf", "--merge-lora")
    before, merged = their_loss(model, processor, chats).item(), type(model).from_pretrained("merged")
    changed = [key for key, x in merged.state_dict().items() if not torch.equal(x, model.state_dict()[key])]
    assert any("visual" in key or "vision" in key for key in changed) != is_frozen
    adapted, whole = (
        their_loss(x, processor, chats).item() for x in (peft.PeftModel.from_pretrained(model, "adapter"), merged)
    )
    assert adapted == pytest.approx(whole, abs=1e-4) and whole < before - 0.3


def test_bad_media_names_its_row(monkeypatch):
    save_media_model("qwen3_vl")
    good = save_image("a.png", 20, 20)
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:200])
    Image.new("1", (8193, 8192)).save("huge.png")
    for row, cause in (
        ({"messages": answered(good | {"path": "absent.png"})}, "absent.png: there is no such file"),
        ({"messages": answered(good | {"path": "cut.png"})}, "cut.png: it is damaged"),
        ({"messages": answered(good | {"path": "huge.png"})}, "limit of 67,108,864 pixels"),
        ({"messages": answered({"type": "video", "path": "a.png"})}, "no MP4"),
        ({"messages": answered({"type": "audio", "path": "a.png"})}, "takes no audio"),
        ({"messages": answered({"type": "image", "url": "https://example.invalid/a.png"})}, "not fetched"),
        ({"messages": answered("<|image|><|image|>"), "images": ["a.png"]}, "2 image placeholder(s), for 1"),
        ({"messages": answered(good, "<|image_pad|>")}, "needs 4 placeholder tokens, and the text has 5"),
        ({"messages": answered(good, good, good)}, "Raise max_media_tokens_per_seq"),
    ):
        write_jsonl("rows.jsonl", [{"messages": answered(good)}, row])
        error = refused(*SFT, "dataset_path=rows.jsonl", "max_media_tokens_per_seq=8")
        assert "rows.jsonl, line 2" in error and cause in error
    assert "use_multimodal=true" in refused(*SFT[:2], "dataset_path=rows.jsonl")
    assert "KTO is not supported" in refused("kto", *SFT[1:], "dataset_path=rows.jsonl")
    assert "is for `maxdeck sft`" in refused(
        "train", *SFT[1:], "dataset_path=rows.jsonl", "freeze_vision_encoder_params=false"
    )
    assert "pipeline is not supported" in refused(
        *SFT, "dataset_type=synthetic", "simulate_devices=8", "ici_pipeline_parallelism=2"
    )
    assert "no gguf format" in refused("convert", "model", "out.gguf", "use_multimodal=true", "--to", "gguf")
    assert "absent.png" in refused("generate", "model", "--prompt", "a", "--image", "absent.png")
    monkeypatch.setattr("maxdeck.engine.errors.find_spec", lambda name: name != "PIL")
    assert "maxdeck[media]" in refused("generate", "model", "--prompt", "a", "--image", "a.png")


@slow
def test_sizes_and_frames_are_those_of_transformers():
    """Its video is resized by torchvision alone, which rounds otherwise than Pillow."""
    _, processor = save_media_model("qwen3_vl")
    config = merge_settings({}, {"load_parameters_path": "model", "use_multimodal": True})
    reader, random = MediaReader.of(config, required_tokenizer(config)), np.random.default_rng(0)
    errors = {"image": [], "video": []}
    for frames, height, width in random.integers(1, [45, 40, 40], (30, 3)) * 2:
        for part, key in (
            (save_image("a.png", height, width), ""),
            (save_video("a.mp4", frames, height, width), "_videos"),
        ):
            theirs = their_inputs(processor, [user(part)])
            (media,) = reader.prepared([Attachment(part["type"], Path(part["path"]))])
            assert reader.filled("zqMEDIA0qz", [media]) in processor.decode(theirs["input_ids"][0])
            gains, shifts = media.item.arrays["levels"][0]
            expected = theirs[f"pixel_values{key}"].numpy().reshape(-1, 4, 3, 2, 4, 4).transpose(0, 1, 3, 4, 5, 2)
            errors[part["type"]] += [np.abs((expected - shifts) / gains - media.item.arrays["pixels"]).ravel()]
    images, videos = map(np.concatenate, errors.values())
    print(f"video: {np.mean(videos > 0.5):.1%} of the values differ, by up to {videos.max():.0f}")
    assert images.max() < 0.01 and videos.mean() < 0.05
    save_image("a.png", 300, 200)
    for kind, path in (("image", "a.png"), ("video", save_video("a.mp4", 90, 64, 64)["path"])):
        limited = MediaReader.of(config.updated(**{f"max_{kind}_tokens": 8}), reader.tokenizer)
        assert 4 < limited.prepared([Attachment(kind, Path(path))])[0].item.units <= 8


@pytest.mark.parametrize("name", cases(of=["qwen3_vl", "gemma3", "qwen3_5"]))
def test_verify_and_inspect_reach_the_towers(name, monkeypatch):
    model, _ = save_media_model(name)
    assert maxdeck("verify", "model", "use_multimodal=true", "--json").rows()[0]["logits_error_with_media"] < 1e-4
    maxdeck("convert", "model", "ours", "use_multimodal=true", "--to", "maxdeck", "--verify")
    assert str(model.num_parameters()) in maxdeck("inspect", "ours").out
    assert "with media" in maxdeck("verify", "ours", "--layers", 2).out
    monkeypatch.setattr(
        "maxdeck.engine.layers.multimodal.image_processing.PixelProcessor.resized",
        lambda _, x, rows, columns: x[:rows, :columns],
    )
    assert "but not with media" in maxdeck("verify", "model", "use_multimodal=true", code=1).out


@slow
def test_the_planner_counts_the_towers():
    def planned(*keys):
        job = ["model_name=gemma3-4b", "use_sft=true", "per_device_batch_size=1", "remat_policy=full", *keys]
        return maxdeck("mesh", *job, "ici_fsdp_parallelism=8", "--hardware", "v6e-8", "--json").rows()[0]["candidates"][
            0
        ]

    towers = ["use_multimodal=true"]
    ladder = [planned(), planned(*towers, "max_media_tokens_per_seq=256"), planned(*towers)]
    ladder.append(planned(*towers, "freeze_vision_encoder_params=false"))
    assert (np.diff([x["step_seconds"] for x in ladder]) > 0).all()
    assert ladder[0]["bytes_per_device"] < ladder[2]["bytes_per_device"] < ladder[3]["bytes_per_device"]


@slow
@pytest.mark.parametrize(
    ("preset", "of_the_tower"),
    [
        ("qwen3-vl-8b", "16x8192x128xbf16"),
        ("gemma3-4b", "16x32768x128xbf16"),  # Splash joins a device's 8 images into one sequence.
        ("gemma4-e2b", "12x18432x128xbf16"),
        ("llama4-17b-16e", "16x10752x128xbf16"),  # 14 tiles, each padded to 768.
        ("qwen3-omni-30b-a3b", "20x2048x128xbf16"),
    ],
)
def test_a_full_sized_step_lowers_for_a_tpu(preset, of_the_tower, monkeypatch):
    """All that can be checked without libtpu. test_tpu.py compiles it."""
    keys = ["use_multimodal=true", "use_sft=true", "freeze_vision_encoder_params=false", "max_target_length=2048"]
    config = load_job([f"model_name={preset}", *keys, "dataset_type=synthetic", "steps=10"])
    layout = build(fsdp=8).layout
    monkeypatch.setattr(type(layout), "platform", "tpu")
    model = read_model_spec(config.model.architecture).build(
        Build(layout, "bfloat16", attention="splash", scan_layers=True, remat_policy="full")
    )
    trainer, ids = make_trainer(config, model, layout), np.zeros((8, 2048), np.int32)
    batch = config.kind.dummy_batch(trainer, Batch(ids, ids, ids, ids, np.float32(ids)))
    structs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.by_example(x.shape)), batch)
    traced = jax.jit(trainer.train_step).trace(trainer.abstract_state(), None, structs)
    lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    assert any("tpu_custom_call" in line and of_the_tower in line for line in lines)


@slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_a_tiny_model_learns_to_name_shapes_from_their_images_alone(name, monkeypatch):
    save_media_model(name, vision_config={"hidden_size": 32})
    seen, unseen = draw_shapes("seen", 1500, 0), draw_shapes("unseen", 60, 1)
    keys = [
        "model_name=model",
        "load_parameters_path=none",
        "max_target_length=48",
        "global_batch_size=16",
        "steps=400",
        "learning_rate=3e-3",
    ]
    keys += ["use_multimodal=true", "freeze_vision_encoder_params=false", "dtype=float32", "eval_interval=-1"]
    keys += ["max_media_tokens_per_seq=9", "max_image_tokens=9"]
    maxdeck("sft", *keys, f"dataset_path={write_jsonl('seen.jsonl', seen)}", "run_name=r")
    images = [row["image"] for row in unseen]
    turns = "".join(f"/new\n/image {x}\nWhat?\n" for x in (*images, *np.random.default_rng(0).permutation(images)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(turns.encode())))
    answers = maxdeck("chat", "runs/r", "--temperature", 0, "--max-new-tokens", 12).out.splitlines()
    right, shuffled = (np.reshape(answers, (2, -1)) == [row["answer"] for row in unseen]).mean(1)
    print(f"{name}: {right:.0%} right, and {shuffled:.0%} with the images shuffled")
    assert right >= 0.8 and shuffled < 0.5
