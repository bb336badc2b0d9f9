"""Trains a tiny Wan on moving squares, and samples it. A program, since the tests' XLA_FLAGS slow convolutions."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from video_support import WAYS, maker, moving_square, train_video, trained, write_clips, write_tiny

from maxdeck.engine.config.video import tiny_pipeline
from maxdeck.engine.layers.state import array_specs, bind, initial_arrays
from maxdeck.engine.models.video.pipeline import read_pipeline
from support import build

SQUARES = {"video_frames": 5, "video_height": 16, "video_width": 16, "max_caption_length": 6}


def trained_vae(architecture, steps=400):
    """A random VAE decodes nothing, so it first learns to. Also gives the config that standardizes its latents."""
    encoders, random = read_pipeline(architecture).encoders(build()), np.random.default_rng(1)
    arrays = jax.tree.map(np.asarray, initial_arrays(array_specs(encoders), 0))  # Placed ones would compile twice.
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    def clips(count):
        return np.stack([moving_square(random, way, 5, 16, 16, speed=2) for way in [*WAYS] * count]) / 127.5 - 1

    @jax.jit
    def step(arrays, moments, pixels, key):
        def loss(arrays):
            latents = (vae := bind(encoders, arrays).vae).encode(pixels)
            noise = 0.2 * latents.std() * jax.random.normal(key, latents.shape)
            return jnp.square(vae.decode(latents + noise) - pixels).mean()

        changes, moments = optimizer.update(jax.grad(loss)(arrays), moments)
        return optax.apply_updates(arrays, changes), moments

    moments = optimizer.init(arrays)
    for number in range(steps):
        arrays, moments = step(arrays, moments, clips(1), jax.random.key(number))
    latents = jax.jit(lambda arrays, x: bind(encoders, arrays).vae.encode(x))(arrays, clips(8)).reshape(-1, 4)
    statistics = {"latents_mean": latents.mean(0).tolist(), "latents_std": latents.std(0).tolist()}
    return {name: x for name, x in arrays.items() if name.startswith("vae")}, architecture["vae"] | statistics


def share_that_obey(model, clips=16):
    """Of sampled clips, those whose bright part moves half as far as a real square, and the way that was asked."""
    made, obeyed = maker(model, **SQUARES, num_inference_steps=10, guidance_scale=3), []
    noise = jax.random.normal(jax.random.key(0), (clips, *made.latent_shape))
    for way, heading in WAYS.items():
        for clip in made.frames(f"a square moves {way}", noise).mean(-1) > 128:
            start, end = (np.argwhere(frame).mean(0) if frame.any() else np.nan for frame in clip[[0, -1]])
            obeyed.append(np.linalg.norm(end - start - 8 * np.array(heading)) < 4)
    return np.mean(obeyed)


def main():
    vae = {"base_dim": 8, "dim_mult": [1, 1, 2], "temperal_downsample": [True, True], "z_dim": 4, "num_res_blocks": 1}
    vae |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    architecture = tiny_pipeline() | {"vae": vae, "num_attention_heads": 4, "ffn_dim": 128}
    arrays, vae = trained_vae(architecture)
    untrained = write_tiny("wan", architecture | {"vae": vae}, arrays)
    job = {"architecture": architecture, "encoders_path": untrained, "simulate_devices": 1, "dtype": "float32"}
    job |= {"dataset_path": write_clips(Path(), 128, 5, 16, 16, speed=2), "global_batch_size": 16}
    train_video(job | SQUARES, run_name="squares", steps=600, learning_rate=5e-3)
    losses, before, after = trained("runs/squares", "loss"), share_that_obey(untrained), share_that_obey("squares")
    print(f"The loss went from {losses[0]:.2f} to {np.mean(losses[-50:]):.2f}, and {before:.0%} to {after:.0%} obey.")
    return before <= 0.25 and after > 0.75  # A model that ignores the caption obeys at most one of the four.


if __name__ == "__main__":
    sys.exit(not main())
