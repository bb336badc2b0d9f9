"""Generates a video from a prompt. The text encoder, the transformer and the VAE are loaded one at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.config.axes import MESH_KEYS
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.video import TRAINED_KEYS, VideoConfig
from maxdeck.engine.data.media.clips import caption_tokens
from maxdeck.engine.errors import JobError
from maxdeck.engine.formats.huggingface import HuggingFaceModel, pipeline_component
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.formats.pipelines import SCHEDULER, TEXT_ENCODER, VAE
from maxdeck.engine.infer.flow_solvers import Flow
from maxdeck.engine.infer.loading import inference_model
from maxdeck.engine.infer.video_encoders import find_encoders
from maxdeck.engine.layers.state import Arrays, array_specs, bind, quantized_array
from maxdeck.engine.models.video.pipeline import read_pipeline

Show = Callable[[str, int, int], None]  # A progress callback: the stage, its completed steps and its total.


class VideoGenerator:
    """Generates videos with a diffusion pipeline."""

    def __init__(self, config: Config, devices: Sequence[jax.Device]) -> None:
        """Checks everything that can be checked without reading weights."""
        video = config.section(VideoConfig)
        stored = stored_model(config, config.model.load_parameters_path)
        trained = stored.record()["config"] if isinstance(stored, MaxdeckModel) else {}
        kept = TRAINED_KEYS.intersection(trained) - video.model_fields_set
        self.config = config
        self.video = video.model_copy(update={name: trained[name] for name in kept})
        self.frozen = find_encoders(config, video.encoders_path, stored)
        self.stored = pipeline_component(stored) if isinstance(stored, HuggingFaceModel) else stored
        self.pipeline = read_pipeline(config.model.architecture | self.frozen.configs)
        self.latent_shape = (*self.video.latent_sides(self.pipeline.config), self.pipeline.shape.channels)
        self.flow = Flow.read(self.pipeline.config.get(SCHEDULER, {}), self.video)
        if not config.hardware.model_dump(include=set(MESH_KEYS), exclude_defaults=True):
            # A batch of one clip cannot be sharded, so shard its tokens instead.
            config = config.updated(
                ici_context_parallelism=math.gcd(len(devices), self.video.tokens(self.pipeline.config))
            )
        self.model: Any = inference_model(config, self.pipeline, devices)
        keep_adapter_unmerged(self.model, self.stored, self.pipeline, config.compute.weight_quantization)
        self.encoders = self.pipeline.encoders(self.model.build)

    def noise(self, seed: int) -> Array:
        """Returns the initial latents of one clip for a seed."""
        return jax.random.normal(jax.random.key(seed), (1, *self.latent_shape))

    def frames(self, prompt: str, noise: Array, show: Show = lambda *_: None) -> np.ndarray:
        """Returns uint8 frames [clips, frames, height, width, 3], with one clip for each row of `noise`."""
        show("reading the prompt", 0, 1)
        texts = [prompt, self.video.negative_prompt] if self.video.guidance_scale > 1 else [prompt]
        captions = self._captions(texts)
        latents = self._denoised(noise, captions, show)
        show("decoding", 0, 1)
        decode = jax.jit(lambda arrays, latents: bind(self.encoders.vae, arrays).decode(latents))
        pixels = np.asarray(decode(self._arrays_of(VAE), latents))
        if not np.isfinite(pixels).all():
            raise JobError("The video has values that are not finite. Check the weights, or lower guidance_scale.")
        return ((pixels.clip(-1, 1) + 1) * 127.5).round().astype(np.uint8)

    def _arrays_of(self, part: str) -> Arrays:
        return {name.removeprefix(f"{part}."): x for name, x in self.frozen.load(self.encoders, part).items()}

    def _captions(self, texts: list[str]) -> Array:
        rows = (caption_tokens(self.frozen.tokenizer, text, self.video.max_caption_length) for text in texts)
        tokens, lengths = map(np.array, zip(*rows, strict=True))
        encode = jax.jit(lambda arrays, tokens, lengths: bind(self.encoders.text_encoder, arrays)(tokens, lengths))
        return encode(self._arrays_of(TEXT_ENCODER), tokens, lengths).block_until_ready()

    def _denoised(self, x: Array, captions: Array, show: Show) -> Array:
        @jax.jit
        def denoising_step(arrays: Arrays, captions: Array, x: Array, timestep: Array) -> Array:
            copies = jnp.concatenate([x] * len(captions))
            found = bind(self.model, arrays)(copies, jnp.full(len(copies), timestep), captions.repeat(len(x), 0))
            conditional, *unconditional = jnp.split(found.astype(jnp.float32), len(captions))
            if not unconditional:
                return conditional
            # Classifier-free guidance.
            return unconditional[0] + self.video.guidance_scale * (conditional - unconditional[0])

        show("loading", 0, 1)
        quantize = partial(quantized_array, quantization=self.config.compute.weight_quantization)
        arrays = load_weights(self.stored, self.pipeline, array_specs(self.model), 0, quantize)
        steps = self.video.num_inference_steps
        show("sampling", 0, steps)
        noise = jax.device_put(x, self.model.build.layout.replicated)
        samples = self.flow.samples(
            lambda x, timestep: denoising_step(arrays, captions, x, np.float32(timestep)), noise, steps
        )
        for done, x in enumerate(samples, 1):
            x.block_until_ready()
            show("sampling", done, steps)
        return x
