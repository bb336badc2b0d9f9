"""Rotary positions, in Hugging Face's order: element i of a head pairs with element i + dim / 2."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import optimization_barrier

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.hf_config import HfConfig


@dataclass(frozen=True)
class Rotary:
    base: float
    frequencies: tuple[float, ...]  # Radians a position, for each pair.

    @staticmethod
    def read(hf: HfConfig, dim: int) -> "Rotary":
        """transformers 5 writes `rope_parameters`; earlier versions wrote `rope_theta` and `rope_scaling`."""
        scaling = hf.get("rope_parameters", {}) | hf.get("rope_scaling", {})
        for config in (hf, HfConfig(scaling)):
            config.require("partial_rotary_factor", 1.0)
        base = HfConfig(scaling).get("rope_theta", float(hf.get("rope_theta", 10_000.0)))
        return Rotary.of(dim, float(base), scaling)

    @staticmethod
    def of(dim: int, base: float, scaling: Mapping[str, Any]) -> "Rotary":
        if dim % 2:
            raise InputError(f"Rotary positions need an even head_dim, not {dim}.")
        rope, frequencies = HfConfig(scaling), base ** (-np.arange(0, dim, 2) / dim)
        match rope.get("rope_type", rope.get("type", "default")):
            case "default":
                pass
            case "linear":
                frequencies /= rope.get("factor", 1.0)
            case "llama3":  # Slows the long wavelengths, keeps the short ones, and blends those between.
                turns = rope.get("original_max_position_embeddings") * frequencies / (2 * np.pi)
                low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
                kept = np.clip((turns - low) / (high - low), 0, 1)
                frequencies *= kept + (1 - kept) / rope.get("factor", 8.0)
            case other:
                raise InputError(f"The model's config has rope_type={other!r}; default, linear and llama3 are built.")
        return Rotary(base, tuple(frequencies.tolist()))

    def __call__(self, x: Array, positions: Array) -> Array:
        """x [batch, length, heads, dim]"""
        angles = positions[:, :, None, None] * np.array(self.frequencies, np.float32)
        cos, sin = optimization_barrier((jnp.cos(angles), jnp.sin(angles)))  # Or XLA computes them for each head.
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
