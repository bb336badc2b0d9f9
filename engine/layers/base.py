"""What every layer is given: `Build` when it is made, and `Context` when it is called."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.config.schema import CustomRematConfig, LayerLossConfig, ParallelConfig
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.parallel.statistics import PEAK

Reports = dict[str, Array]
Draw = Callable[[Array, tuple[int, ...]], Array]  # A key and a shape to initial values.
LOSS_PREFIX = "loss/"
MEAN_LOSS_PREFIX = "mean_loss/"
ROUTES = "routes"
DROPOUT_SITES = {  # For each dropout_type.
    "branch": ("embeddings", "attention_output", "mlp_output"),
    "mlp": ("embeddings", "mlp_hidden", "final"),
    "layer": ("embeddings", "mlp_hidden", "layer_output", "final"),
}
# Sites that get the same random key need different numbers.
_SITE_SEEDS = {"embeddings": 0, "final": 1, "attention_output": 0, "mlp_output": 1, "mlp_hidden": 2, "layer_output": 3}


class Weight(nnx.Param):
    """A trained array. Its metadata holds `role`, logical `axes`, `layers`, and how it starts."""


class Buffer(nnx.Variable):
    """An array that only `after_step` changes. It is saved, and never cast, decayed or differentiated."""


@dataclass(frozen=True)
class Build:
    """How to compute, as opposed to what. Modules are made without values: see `layers.state`."""

    layout: Layout
    dtype: str = "float32"
    weight_dtype: str = "float32"
    attention: str = "xla"
    max_segments: int | None = None  # The most documents in a row, if known.
    scan_layers: bool = False
    remat_policy: str = "none"
    dropout_rate: float = 0.0
    init_std: float = 0.02
    causal_block: int = 0  # Set by a model of block diffusion: the tokens of a block all see each other.
    layers: range | None = None  # Set by the stack: the layers that share each array, along a leading axis.
    quantization: str = ""
    attention_block: int | None = None  # This and the next two are for `maxdeck bench` to tune.
    expert_tile: int | None = None
    loss_chunk_tokens: int | None = None
    hopper_cores: int = 0  # Of the GPU, once our Pallas kernels for it have passed their trial.
    unlike: tuple[tuple[int, Hashable], ...] = ()  # What else keeps a layer from sharing arrays with others.
    stages: int | None = None  # Layers share arrays as in a pipeline of this size, if not the mesh's own.
    losses: LayerLossConfig = field(default_factory=LayerLossConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    custom_remat: CustomRematConfig = field(default_factory=CustomRematConfig)
    dropout_type: str = "branch"

    def dropout(self, x: Array, ctx: "Context", site: str) -> Array:
        """Applies dropout if `dropout_type` has it at this site. MaxText's types use one mask along the sequence."""
        if site not in DROPOUT_SITES[self.dropout_type]:
            return x
        return ctx.dropout(x, self.dropout_rate, _SITE_SEEDS[site], shares_mask=self.dropout_type != "branch")

    @property
    def uses_pallas(self) -> bool:
        """Our TPU kernels go with the TPU's attention. Elsewhere they are then interpreted, as that is."""
        return self.attention == "splash"

    def weight(self, role: str, constant: float | Draw | None = None, **axes: int) -> Weight:
        """`weight("matrix", embed=64, mlp=256)`. It starts as `constant`, or as that draws, or as Gaussian noise."""
        return self._declare(Weight, axes, self.weight_dtype, role, constant)

    def buffer(self, constant: float | Draw = 0.0, dtype: str = "float32", **axes: int) -> Buffer:
        return self._declare(Buffer, axes, dtype, "buffer", constant)

    def _declare(self, kind: Any, sizes: dict[str, int], dtype: str, role: str, start: float | Draw | None) -> Any:
        mean, draw = (0.0, start) if start is None or callable(start) else (start, None)
        metadata = {"role": role, "mean": mean, "std": self.init_std if start is None else 0.0, "draw": draw}
        stacked = sizes if self.layers is None else {"layers": len(self.layers), **sizes}
        shape = tuple(stacked.values())
        array = jax.ShapeDtypeStruct(shape, dtype, sharding=self.layout.stored(shape, tuple(stacked)))
        return kind(array, axes=tuple(sizes), layers=self.layers, input_axes=1, **metadata)


class Inserted(NamedTuple):
    """What towers made of a row's media: see `layers.media`."""

    where: Array  # [batch, length]
    vectors: Array  # [depth, batch, length, embed], and 0 elsewhere.

    def after_layer(self, index: Array) -> Array:
        return jnp.where(index + 1 < len(self.vectors), self.vectors.at[index + 1].get(mode="clip"), 0)


@dataclass(frozen=True)
class Context:
    """The inputs that every layer may read, each [batch, length], and its way of sending values out."""

    tokens: Array
    positions: Array  # From 0 in each document.
    segments: Array  # 1, 2, ... for the documents of a row; 0 for padding.
    key: Array | None = None  # None outside training.
    reports: Reports = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # What earlier layers left for later ones, such as their keys.
    own: Array | None = None  # This layer's part of the inputs that differ by layer.
    shown: dict[str, Array] | None = None  # Set by `verify`, which compares what blocks `show`.
    routes: Array | None = None  # Experts for routers to take: [batch, length, layers, chosen], or one layer's.
    reports_routes: bool = False  # Routers then leave their choices in `reports`, under ROUTES.
    has_noisy_half: bool = False  # For block diffusion: each row is followed by a copy in which tokens are masked.
    coordinates: Array | None = None  # [batch, length, axes], for a rotary that has several.
    ahead: Array | None = None  # How many later tokens each one sees, in the layers that are two-way.
    inserted: Inserted | None = None

    @property
    def real_positions(self) -> Array:
        """With -1 for padding."""
        return jnp.where(self.segments > 0, self.positions, -1)

    def show(self, name: str, x: Array) -> Array:
        if self.shown is not None:
            self.shown[name] = x
        return x

    def report(self, name: str, total: Array) -> None:
        """A statistic for this block's `after_step`. Give a sum over tokens: it is added up over the whole batch."""
        self.reports[name] = self.reports.get(name, 0.0) + total.astype(jnp.float32)

    def report_peak(self, name: str, peak: Array) -> None:
        """The same for a statistic that is not negative, and of which the largest stands. It arrives as PEAK + name."""
        self.reports[PEAK + name] = jnp.maximum(self.reports.get(PEAK + name, 0.0), peak.astype(jnp.float32))

    def report_loss(self, name: str, total: Array, *, averaged: bool = False) -> None:
        """An extra loss, as a sum over real tokens. The objective divides it by their number.

        The layers' losses are added up, or else `averaged` over the layers that report this name.
        """
        self.report((MEAN_LOSS_PREFIX if averaged else LOSS_PREFIX) + name, total)

    def dropout(self, x: Array, rate: float, site: int = 0, *, shares_mask: bool = False) -> Array:
        """`site` tells apart the uses within one block. With `shares_mask`, a row's tokens all get the same mask."""
        if self.key is None or rate == 0:
            return x
        shape = (len(x), 1, *x.shape[2:]) if shares_mask else x.shape
        kept = jax.random.bernoulli(jax.random.fold_in(self.key, site), 1 - rate, shape)
        return jnp.where(kept, x / (1 - rate), 0)
