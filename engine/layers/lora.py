"""Defines LoRA (arXiv:2106.09685): y = x @ kernel + scale * x @ a @ b, where only `a` and `b` are trained.

DoRA (arXiv:2402.09353) multiplies each output by a gain, which gives its column of weights a trained magnitude:

gain = (|kernel| + magnitude_changes) / |kernel + scale * a @ b|

Training the change, and not the magnitude itself, has the same gradient, and lets an adapter of zeros be the base.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Weight, apply_dropout

# These suffixes follow the projection's name.
A = ".lora.a"
B = ".lora.b"
MAGNITUDE_CHANGES = ".lora.magnitude_changes"
GAINS = ".lora.gains"  # For decoding, these are computed once and replace the above.
# A stored model's own adapter. It is frozen, and is kept unmerged because 16-bit weights would round its update away.
BASE_A = ".base_lora.a"
BASE_B = ".base_lora.b"
BASE_GAINS = ".base_lora.gains"
BASE_ADAPTER = "base_adapter"
_DROPOUT_SEED = 1000  # It is beyond those of a block's other uses of its random key.


class Adapter(nnx.Module):
    """Holds the two LoRA factors. `b` starts at zero, so a new adapter changes nothing.

    `stacked` is the axis of experts, if there is one.
    """

    def __init__(
        self,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        build: Build,
        rank: int,
        scale: float,
        role: str,
        **stacked: int,
    ) -> None:
        self.scale = scale
        self.dtype = build.dtype
        std = (3 * math.prod(inputs.values())) ** -0.5  # The standard deviation of PEFT's uniform initializer.
        exact = replace(build, weight_dtype="float32", init_std=std)
        self.a = exact.weight(role, None, **stacked, **inputs, adapter=rank)
        self.b = exact.weight(role, 0.0, **stacked, adapter=rank, **outputs)
        self.a.set_metadata("input_axes", len(inputs))
        self.magnitude_changes: Weight | None = nnx.data(None)
        self.gains: Weight | None = nnx.data(None)
        self.dropout_rate = 0.0
        self.key: Array | None = nnx.data(None)  # It is set only in training.

    def dropped(self, x: Array) -> Array:
        """Returns the adapter's input after any dropout."""
        if self.key is None:
            return x
        return apply_dropout(x, self.key, self.dropout_rate, x.shape)

    def factors(self) -> tuple[Array, Array]:
        """Returns `a` and `scale * b` in the compute dtype."""
        return self.a[...].astype(self.dtype), (self.scale * self.b[...]).astype(self.dtype)


class Adaptable(nnx.Module):
    """Lets a projection have a trained adapter, and the frozen adapter of the model that it was loaded from.

    In a server it may also have a bank: several adapters of one rank, side by side, of which a token uses one or none.
    """

    def __init__(self) -> None:
        self.lora: Adapter | None = nnx.data(None)
        self.base_lora: Adapter | None = nnx.data(None)
        self.bank: Adapter | None = nnx.data(None)
        self.chosen: Array | None = nnx.data(None)  # [batch, length, adapters]: each token's adapter, one-hot.

    @abstractmethod
    def make_adapter(self, rank: int, scale: float, role: str) -> Adapter:
        """Returns an adapter that fits this projection's kernel, and whose weights have that role."""

    def adapt(self, rank: int, scale: float, dropout_rate: float = 0.0) -> None:
        """Adds a trained adapter."""
        self.lora = self.make_adapter(rank, scale, "adapter")
        self.lora.dropout_rate = dropout_rate

    def add_base_adapter(self, rank: int) -> None:
        """Adds a frozen adapter, for a stored model's own to be loaded into."""
        self.base_lora = self.make_adapter(rank, 1.0, BASE_ADAPTER)

    def add_bank(self, rank: int) -> None:
        """Adds a bank whose adapters have this rank in all."""
        self.bank = self.make_adapter(rank, 1.0, BASE_ADAPTER)

    @property
    def adapters(self) -> list[Adapter]:
        """Returns the adapters that it has."""
        return [adapter for adapter in (self.base_lora, self.lora, self.bank) if adapter is not None]

    def rank_mask(self, chosen: Array | None) -> Array | None:
        """Returns which columns of `a` apply to tokens with these one-hot choices, or None if all of them do."""
        if self.bank is None:
            return None
        assert chosen is not None
        ranks = [adapter.a.shape[-1] for adapter in self.adapters]
        always = jnp.ones((*chosen.shape[:-1], sum(ranks[:-1])), bool)
        return jnp.concatenate([always, jnp.repeat(chosen > 0, ranks[-1] // chosen.shape[-1], -1)], -1)

    def factors(self, expert_axes: int = 0) -> tuple[Array, Array] | None:
        """Returns `a` and `b` of all its adapters, joined along the rank, or None if there is no adapter."""
        found = [adapter.factors() for adapter in self.adapters]
        if self.base_lora is not None and (gains := self.base_lora.gains) is not None:
            # The gains will multiply the whole sum, and belong only to the kernel and the base's own factors.
            found[1:] = [(a, (b / gains[...]).astype(b.dtype)) for a, b in found[1:]]
        if len(found) < 2:
            return found[0] if found else None
        lefts, rights = zip(*found, strict=True)
        return jnp.concatenate(lefts, -1), jnp.concatenate(rights, expert_axes)


def projections(model: nnx.Module) -> dict[str, Adaptable]:
    """Returns the modules that can take an adapter, by name."""
    modules = nnx.iter_modules(model)
    return {".".join(map(str, path)): module for path, module in modules if isinstance(module, Adaptable)}


def choose_adapters(module: nnx.Module, chosen: Array | None) -> None:
    """Tells the projections that have a bank which adapter each token uses, if there is such a choice."""
    for projection in projections(module).values() if chosen is not None else ():
        if projection.bank is not None:
            projection.chosen = chosen


def seed_adapters(block: nnx.Module, key: Array | None) -> None:
    """Gives each of a layer's adapters that has dropout its own random key, unless the layer has none."""
    if key is None:
        return
    for number, projection in enumerate(projections(block).values(), _DROPOUT_SEED):
        if projection.lora is not None and projection.lora.dropout_rate:
            projection.lora.key = jax.random.fold_in(key, number)
