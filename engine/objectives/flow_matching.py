"""Flow matching (arXiv:2403.03206): from a point on the line between a clip's latents and noise, predict the line."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from maxdeck.engine.config.video import VideoConfig
from maxdeck.engine.data.media.clips import Clips
from maxdeck.engine.formats.pipelines import SCHEDULER
from maxdeck.engine.infer.flow_solvers import Flow
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.state import Arrays, bind
from maxdeck.engine.models.video.pipeline import Encoders, read_pipeline
from maxdeck.engine.objectives.objective import Stats, Terms


@dataclass(frozen=True)
class FlowMatching:
    encoders: Encoders  # Without values: those are `frozen`.
    flow: Flow
    video: VideoConfig
    tokens: int  # In a clip.
    seed: int

    @staticmethod
    def of(architecture: Mapping[str, Any], video: VideoConfig, build: Build, seed: int) -> "FlowMatching":
        encoders = read_pipeline(architecture).encoders(build)
        flow = Flow.read(architecture.get(SCHEDULER, {}), video)
        return FlowMatching(encoders, flow, video, video.tokens(architecture), seed)

    def stand_in(self, rows: int) -> Clips:
        """A batch to trace a step with."""
        return Clips.empty(rows, self.video)

    def weights(self, batch: Clips) -> Terms:
        return {"flow": batch.weights.sum()}

    def drawn(self, number: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """A clip's noise level and noise. The step's key would make them depend on the microbatches."""
        of_level, of_noise = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), number))
        is_uniform = self.video.timestep_sampling == "uniform"
        level = jax.random.uniform(of_level) if is_uniform else jax.nn.sigmoid(jax.random.normal(of_level))
        return self.flow.shifted(level), jax.random.normal(of_noise, shape)

    def loss(self, model: Any, frozen: Arrays, batch: Clips, key: Array | None, step: Array) -> tuple[Terms, Stats]:
        encoders = bind(self.encoders, frozen)
        clean = encoders.vae.encode(batch.frames / 127.5 - 1)
        captions = encoders.text_encoder(batch.tokens, batch.lengths)
        levels, noise = jax.vmap(lambda number: self.drawn(number, clean.shape[1:]))(batch.numbers)
        line = noise - clean
        predicted = model(clean + levels[:, None, None, None, None] * line, levels * self.flow.timesteps, captions)
        errors = jnp.square(predicted - line).mean((1, 2, 3, 4))
        return {"flow": (errors * batch.weights).sum()}, Stats(batch.weights.sum() * self.tokens, {}, {})
