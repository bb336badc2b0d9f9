"""Wan's three models, its solvers, its loss and its format, against diffusers and transformers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from video_support import SIZES, tokenizer

from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.opening import open_stored
from maxdeck.engine.checkpoints.source_model import SourceModel
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.config.video import VideoConfig, tiny_pipeline, video_presets
from maxdeck.engine.convert.video import video_export
from maxdeck.engine.data.media.clips import Clips, caption_tokens, read_clip
from maxdeck.engine.data.media.video_files import read_frames, write_video
from maxdeck.engine.formats.huggingface import pipeline_architecture, pipeline_component
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.infer.flow_solvers import Flow
from maxdeck.engine.infer.video import VideoGenerator
from maxdeck.engine.infer.video_encoders import find_encoders
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays
from maxdeck.engine.models.video.pipeline import read_pipeline
from maxdeck.engine.objectives.flow_matching import FlowMatching
from support import assert_close, build, exported

torch, diffusers = pytest.importorskip("torch"), pytest.importorskip("diffusers")
pytest.importorskip("av")
Image = pytest.importorskip("PIL.Image")

TOLERANCE = 1e-4
VIDEO = VideoConfig(**SIZES)
CAPTIONS = ["a  square\n moves &amp;amp; left ", "a square moves up with a caption too long"]


def channels_first(x):
    return torch.tensor(np.moveaxis(np.asarray(x), -1, 1))


def channels_last(x):
    return x.detach().movedim(1, -1).numpy()


def their_parts(architecture):
    from transformers import UMT5Config, UMT5EncoderModel

    text = {name: x for name, x in architecture["text_encoder"].items() if name != "model_type"}
    return {
        "transformer": diffusers.WanTransformer3DModel.from_config(architecture),
        "vae": diffusers.AutoencoderKLWan(**architecture["vae"]),
        "text_encoder": UMT5EncoderModel(UMT5Config(**text)),
    }


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    parts = {name: part.eval() for name, part in their_parts(tiny_pipeline()).items()}
    for weight in (weight for part in parts.values() for weight in part.parameters()):
        weight.data += 0.05 * torch.randn_like(weight)  # So that no scale is 1, and no bias 0.
    scheduler = diffusers.UniPCMultistepScheduler.from_config(tiny_pipeline()["scheduler"])
    pipeline = diffusers.WanPipeline(tokenizer(), scheduler=scheduler, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def config(theirs, tmp_path_factory):
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    architecture = pipeline_architecture(find_model(str(folder)))
    return merge_settings({"architecture": architecture, "load_parameters_path": str(folder)}, {})


@pytest.fixture(scope="module")
def ours(config):
    class Ours:
        stored, pipeline = find_model(config.model.load_parameters_path), read_pipeline(config.model.architecture)
        model, encoders = pipeline.build(build(scan_layers=True)), pipeline.encoders(build())
        found = find_encoders(config, "", stored)
        weights, frozen = load_weights(pipeline_component(stored), pipeline, array_specs(model)), found.load(encoders)

    return Ours


def assert_same_gradients(model, table, gradients, their_model):
    ours = exported(table, canonical_arrays(array_specs(model), gradients))
    wanted = {name: weight.grad for name, weight in their_model.named_parameters()}
    assert ours.keys() == wanted.keys()
    for name, gradient in wanted.items():
        assert_close(ours[name], gradient, TOLERANCE, name)
    their_model.zero_grad()


def our_tokens(ours, length=VIDEO.max_caption_length, captions=CAPTIONS):
    return [*map(np.array, zip(*(caption_tokens(ours.found.tokenizer, x, length) for x in captions), strict=True))]


def their_latents(theirs, pixels):
    mean, std = (torch.tensor(theirs.vae.config[f"latents_{x}"])[:, None, None, None] for x in ("mean", "std"))
    return (theirs.vae.encode(pixels).latent_dist.mode() - mean) / std, mean, std


@pytest.fixture
def clips(theirs):
    """A file's frames after our preprocessing, and after theirs."""
    random = np.random.default_rng(0)
    write_video("clip.mp4", random.integers(256, size=(9, 8, 12, 3), dtype=np.uint8).repeat(6, 1).repeat(6, 2), 16)
    frames = [*map(Image.fromarray, read_frames("clip.mp4", range(9)))]
    return read_clip("clip.mp4", VIDEO)[None], theirs.video_processor.preprocess_video(frames, 32, 48)


def test_the_text_encoder_matches_from_text_with_gradients(ours, theirs):
    captions = [*CAPTIONS, "", "far apart " * 40]  # Farther than the last bucket.
    wanted = theirs._get_t5_prompt_embeds(captions, max_sequence_length=150)
    (wanted * (pull := torch.randn_like(wanted))).sum().backward()

    def loss(frozen):
        found = bind(ours.encoders, frozen).text_encoder(*our_tokens(ours, 150, captions))
        return (found * pull.numpy()).sum(), found

    gradients, found = jax.jit(jax.grad(loss, has_aux=True))(ours.frozen)
    assert_close(found, wanted.detach(), TOLERANCE)
    assert_same_gradients(ours.encoders, ours.encoders.tables()["text_encoder"], gradients, theirs.text_encoder)


@pytest.mark.slow
def test_the_vae_matches_from_a_file_with_gradients(ours, theirs, clips):
    latents, mean, std = their_latents(theirs, clips[1])
    wanted = theirs.vae.decode(latents * std + mean).sample
    (wanted * (pull := torch.randn_like(wanted))).sum().backward()

    def loss(frozen):
        vae = bind(ours.encoders, frozen).vae
        pixels = vae.decode(found := vae.encode(clips[0] / 127.5 - 1)).clip(-1, 1)
        return (pixels * channels_last(pull)).sum(), (found, pixels)

    gradients, (found, pixels) = jax.jit(jax.grad(loss, has_aux=True))(ours.frozen)
    assert_close(found, channels_last(latents), TOLERANCE)
    assert_close(pixels, channels_last(wanted), TOLERANCE)
    assert_same_gradients(ours.encoders, ours.encoders.tables()["vae"], gradients, theirs.vae)


def test_the_loss_and_its_gradients_match_from_a_file_and_text(ours, theirs, clips):
    objective = FlowMatching.of(ours.pipeline.config, VIDEO, build(), 0)
    batch = Clips(clips[0].repeat(2, 0), *our_tokens(ours), np.uint32([3, 4]), np.float32([1, 1]))
    levels, noise = jax.vmap(partial(objective.drawn, shape=(3, 4, 6, 4)))(batch.numbers)
    levels, noise = torch.tensor(np.asarray(levels)), channels_first(noise)
    with torch.no_grad():
        clean = their_latents(theirs, clips[1])[0]
        captions = theirs._get_t5_prompt_embeds(CAPTIONS, max_sequence_length=VIDEO.max_caption_length)
    noisy = torch.lerp(clean, noise, levels[:, None, None, None, None])
    wanted = 2 * torch.nn.functional.mse_loss(theirs.transformer(noisy, 1000 * levels, captions).sample, noise - clean)
    wanted.backward()

    def loss(weights, frozen):
        return objective.loss(bind(ours.model, weights), frozen, batch, None, 0)[0]["flow"]

    found, gradients = jax.jit(jax.value_and_grad(loss))(ours.weights, ours.frozen)
    assert_close(found, wanted.detach(), TOLERANCE)
    assert_same_gradients(ours.model, ours.pipeline.table("hf"), gradients, theirs.transformer)


@pytest.mark.parametrize("steps", [1, 2, 7, 50])
@pytest.mark.parametrize("order", [None, 1, 2, 3], ids=lambda order: f"unipc{order}" if order else "euler")
def test_the_solvers_match_step_by_step(order, steps):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    if order:
        scheduler = diffusers.UniPCMultistepScheduler.from_config(tiny_pipeline()["scheduler"], solver_order=order)
    flow = Flow.read({**scheduler.config, "_class_name": type(scheduler).__name__}, VideoConfig())
    scheduler.set_timesteps(steps)
    x = torch.randn(2, 5, 3, generator=torch.Generator().manual_seed(0))
    ours = flow.samples(lambda x, timestep: jnp.sin(2 * x + timestep / 100), jnp.asarray(x.numpy()), steps)
    for timestep, found in zip(scheduler.timesteps, ours, strict=True):
        x = scheduler.step(torch.sin(2 * x + timestep / 100), timestep, x).prev_sample
        assert_close(found, x, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("guidance", "devices"), [(5.0, 1), (1.0, 1), (3.0, 6)])
def test_the_whole_pipeline_matches_from_the_same_noise(config, theirs, guidance, devices):
    keys = {"num_inference_steps": 6, "guidance_scale": guidance, "negative_prompt": "down"}
    maker, shown = VideoGenerator(config.updated(**SIZES, **keys), jax.devices()[:devices]), []
    noise = maker.noise(1)
    (found,) = maker.frames(CAPTIONS[0], noise, lambda *progress: shown.append(progress))
    sizes = {"num_frames": 9, "height": 32, "width": 48, "max_sequence_length": 12}
    (wanted,) = 255 * theirs(CAPTIONS[0], latents=channels_first(noise), **sizes, **keys).frames
    assert wanted.std() > 20 and np.abs(found - wanted).max() < 0.5 + 255 * TOLERANCE  # Ours are whole numbers.
    assert ("sampling", 6, 6) in shown and maker.model.build.layout.ways("length") == devices


@pytest.mark.parametrize("shard_bytes", [2**30, 20_000])
def test_diffusers_loads_an_export_with_every_tensor_as_it_was(config, ours, theirs, tmp_path, shard_bytes):
    tensors = open_stored(pipeline_component(ours.stored), ours.pipeline, array_specs(ours.model))
    export = video_export(SourceModel(config, ours.stored, ours.pipeline), VIDEO, "hf", tensors, shard_bytes)
    written = []
    export.writer(tmp_path, export, written.append)
    assert sum(written) == export.tensor_bytes
    again = diffusers.WanPipeline.from_pretrained(tmp_path)
    for part in ("transformer", "vae", "text_encoder"):
        before, after = (getattr(side, part).state_dict() for side in (theirs, again))
        assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert again.tokenizer(CAPTIONS) == theirs.tokenizer(CAPTIONS) and again.scheduler.config.flow_shift == 3
    assert pipeline_architecture(find_model(str(tmp_path))) == config.model.architecture


@pytest.mark.slow
@pytest.mark.parametrize("name", video_presets())
def test_a_preset_has_the_tensors_that_diffusers_makes_of_it(name):
    pipeline = read_pipeline(video_presets()[name])
    with torch.device("meta"):
        parts = their_parts(pipeline.config)
    encoders = pipeline.encoders(build())
    models = {"transformer": pipeline.build(build(scan_layers=True)), "vae": encoders, "text_encoder": encoders}
    for part, table in {"transformer": pipeline.table("hf"), **encoders.tables()}.items():
        specs = array_specs(models[part]).values()
        links = table.links({name: spec.layer_shape for spec in specs for name in spec.canonical_names})
        assert {x.theirs: x.their_shape for x in links} == {n: x.shape for n, x in parts[part].named_parameters()}
    assert pipeline.vae.mean == tuple(diffusers.AutoencoderKLWan(base_dim=2).config.latents_mean)
    assert pipeline.vae.std == tuple(diffusers.AutoencoderKLWan(base_dim=2).config.latents_std)
