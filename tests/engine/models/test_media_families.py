"""Each multimodal family against transformers, from the files of its media to logits and gradients."""

import copy
import json
from functools import cache
from pathlib import Path

import jax
import numpy as np
import pytest
from media_models import (
    MODELS,
    OMNI,
    cases,
    reference,
    save_image,
    save_media_model,
    save_sound,
    save_video,
    their_inputs,
    torch,
    user,
)
from safetensors.numpy import load_file, save_file

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.source_model import find_source
from maxdeck.engine.config.architecture import media_presets, with_towers
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.data.chat.attachments import Attachment, mark
from maxdeck.engine.data.loader.batches import BatchWithExtras
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.media.placeholders import MediaReader, blank_media, placed, put
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.infer.loading import required_tokenizer
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays
from maxdeck.engine.models.common.family import MediaFamily, built_in_families
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.verify.findings import finding_with_rounding, relative_error
from support import assert_agree, assert_close, build, logprobs, maxdeck, normal, packed

MESHES = {"plain": {}, "sharded": {"fsdp": 2, "tensor": 2, "context": 2, "scan_layers": True, "remat_policy": "full"}}


def conversations(name):
    """Images that grow, shrink and stay, and a video of an odd number of frames that needs no resizing."""
    small, large, even = (save_image(f"{n}.png", *x, n) for n, x in enumerate([(9, 13), (70, 45), (16, 24)]))
    long, short = save_sound("long.wav", 2.313), save_sound("short.wav", 0.43)
    if name == "qwen2_audio":
        return [[user("A\n", short, "and", short)], [user(save_sound("long.wav", 1.65), "?")], [user("No media.")]]
    if name == OMNI:
        return [[user(small, short, large)], [user(save_video("clip.mp4"), "or", long, even)], [user("No media.")]]
    moving = even if name in ("gemma3", "llama4") else save_video("clip.mp4", 25, *(28, 40) if "gemma4" in name else ())
    return [[user("A\n", small, "and", large, "?")], [user(moving, "or", even)], [user("No media.")]]


def our_document(reader, messages):
    parts = messages[0]["content"]
    files = [x for x in parts if x["type"] != "text"]
    media = reader.prepared([Attachment(x["type"], Path(x["path"])) for x in files])
    content = "".join(x["text"] if x["type"] == "text" else mark(files.index(x)) for x in parts)
    ids = reader.tokenizer.encode(reader.filled(reader.tokenizer.render([{"role": "user", "content": content}]), media))
    return ids, placed(ids, media)


def test_every_family_has_a_tiny_model():
    assert {name.partition("-")[0] for name in MODELS} == built_in_families(MediaFamily).keys()


@pytest.mark.parametrize("mesh", cases("plain", of=MESHES))
@pytest.mark.parametrize("name", cases("gemma3"))
def test_logits_and_gradients_of_packed_rows(name, mesh):
    theirs, processor = save_media_model(name)
    source = find_source(config := merge_settings({}, {"load_parameters_path": "model", "use_multimodal": True}))
    towers, chats = source.model_spec.shape.towers, conversations(name)
    documents = [our_document(MediaReader(towers, required_tokenizer(config), config.data), x) for x in chats]

    @cache
    def expected(is_exact):
        model, found = reference.in_float64(theirs) if is_exact else copy.deepcopy(theirs), []
        for messages, (ids, _) in zip(chats, documents, strict=True):
            inputs = their_inputs(processor, messages)
            assert inputs.pop("input_ids")[0].tolist() == ids
            logits = reference._forward(model, np.array([ids]), inputs)[0, :-1]
            torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum").backward()
            found.append(logits.detach().numpy())
        for parameter in model.parameters():
            parameter.data = parameter.grad if parameter.requires_grad else torch.zeros_like(parameter)
        reference.save(model, folder := f"gradients-{is_exact}")
        gradients = canonical_arrays(specs, load_weights(find_model(folder), source.model_spec, specs))
        buffers = {name for spec in specs.values() if spec.role == "buffer" for name in spec.canonical_names}
        return {name: x for name, x in gradients.items() if name not in buffers} | {"logits": np.concatenate(found)}

    rows = packed([[documents[0][0], documents[1][0]], [documents[2][0]]], length := 448 if "gemma4" in name else 192)
    media = blank_media(towers, {title: length * 5 // 6 // x.unit_tokens for title, x in towers}, 2, length)
    for row, segment, (_, own) in zip((0, 0, 1), (1, 2, 1), documents, strict=True):
        span = np.flatnonzero(rows.segments[row] == segment)
        put(media, towers, row, slice(span[0], span[-1] + 1), own)
    model = source.model_spec.build(build(**MESHES[mesh]))
    specs = array_specs(model)

    def loss(arrays, batch):
        (rows, media), bound = batch, bind(model, arrays)
        hidden = bound(bound.with_media(Context(rows.tokens, rows.positions, rows.segments), media)).hidden
        return bound.head.weighted_loss(hidden, rows.targets, rows.weights)[0], bound.head.logits(hidden)

    batch = to_devices(BatchWithExtras(rows, media), model.build.layout, 1)
    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(
        load_weights(source.stored, source.model_spec, specs), batch
    )
    ours, wanted = (
        canonical_arrays(specs, gradients) | {"logits": np.asarray(logits)[rows.segments > 0]},
        expected(False),
    )
    least = 0.01 * np.median([np.linalg.norm(x) for x in wanted.values()])  # A bias on keys has only rounding.
    findings = [
        finding_with_rounding(
            n, relative_error(ours[n], x, least), lambda n=n, x=x: relative_error(x, expected(True)[n], least)
        )
        for n, x in wanted.items()
    ]
    print(name, mesh, findings[-1], max(findings[:-1], key=lambda finding: finding.error), sep="; ")
    assert [str(finding) for finding in findings if not finding.holds] == []


@pytest.mark.parametrize("name", cases())
def test_conversions_keep_the_towers_and_the_processor(name):
    theirs, processor = save_media_model(name)
    maxdeck("convert", "model", "ours", "use_multimodal=true", "--to", "maxdeck")
    maxdeck("convert", "ours", "back", "--to", "hf")
    again, report = type(theirs).from_pretrained("back", attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    messages = conversations(name)[1]
    before, after = (their_inputs(type(processor).from_pretrained(x), messages) for x in ("model", "back"))
    assert_close(again(**after).logits.detach(), theirs(**before).logits.detach(), 1e-6)
    text = their_inputs(processor, [user("Its text half.")])
    expected = theirs(**text).logits[0, :-1].log_softmax(-1).gather(1, text["input_ids"].T[1:])[:, 0].detach()
    for folder in ("model", "ours"):
        found = logprobs(folder, "use_multimodal=false", ids=text["input_ids"][0].tolist())
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", media_presets())
def test_presets_are_what_transformers_makes_of_them(name):
    model_spec = read_model_spec(with_towers(media_presets()[name]))
    types = {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": model_spec.shape.tied}
    config = model_spec.family.exported_config(model_spec.config | types)
    assert model_spec.manifest(build()).parameters == reference.parameter_count(config, with_towers=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "is_causal", "window"), [("xla", False, None), ("splash", False, None), ("xla", True, 90)]
)
def test_attention_both_ways_over_long_rows(kernel, is_causal, window):
    """Of several blocks, some of which the kernels skip."""
    places, segments = np.arange(1100), np.repeat([1, 2, 3, 0], [600, 37, 400, 63])[None]
    ahead = np.where((places >= 450) & (places < 590), 589 - places, 0)[None]
    distance, is_real = places[:, None] - places, (segments > 0)[..., None, None]
    mask = (segments == segments.T) & ((distance >= -ahead.T) & (distance < window) if is_causal else True)
    made = build(attention=kernel, attention_block=128)
    attending = AttentionDispatcher(made, 0.2, window, is_causal=is_causal, is_two_way=True)

    def ours(q, k, v):
        return attending(q, (k, v), Context(segments, places[None], segments, ahead=ahead)) * is_real

    def plain(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=mask[None, None], scale=0.2) * is_real

    assert_agree(ours, plain, normal(0, *[(1, 1100, 2, 24)] * 3))


@pytest.mark.slow
def test_a_unified_checkpoint_with_the_older_processor_files():
    save_media_model("cosmos3_omni")
    ask = ["generate", "model", "--prompt", "?", "--image", save_image("a.png", 50, 30)["path"], "--json", "--logprobs"]
    before = maxdeck(*ask, "--max-new-tokens", 2).rows()
    tensors, settings = load_file(file := "model/model.safetensors"), Path("model/processor_config.json")
    assert "layers.0.self_attn.to_q.weight" in tensors
    generator = ["layers.0.self_attn.add_q_proj.weight", "layers.0.mlp_moe_gen.up_proj.weight", "proj_in.weight"]
    save_file(tensors | {name: np.zeros(2, np.float32) for name in generator}, file)
    Path("model/preprocessor_config.json").write_text(json.dumps(json.loads(settings.read_text())["image_processor"]))
    settings.unlink()
    assert maxdeck(*ask, "--max-new-tokens", 2).rows() == before
