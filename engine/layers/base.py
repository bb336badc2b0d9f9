"""Defines what every layer receives: a `Build` when it is created, and a `Context` when it is called."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.config.schema import CustomRematConfig, KernelConfig, LayerLossConfig, ParallelConfig
from maxdeck.engine.layers.cache import CacheIndex
from maxdeck.engine.layers.prefixes import Prefixes
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.parallel.statistics import PEAK
from maxdeck.kernels.attention import SharedSegments

Reports = dict[str, Array]
Initializer = Callable[[Array, tuple[int, ...]], Array]  # An initializer: it maps a random key and a shape to values.
LOSS_PREFIX = "loss/"
MEAN_LOSS_PREFIX = "mean_loss/"
ACTIVATION_PREFIX = "activation/"
ROUTES = "routes"
DROPOUT_SITES = {  # Where each dropout_type applies dropout.
    "branch": ("embeddings", "attention_output", "mlp_output"),
    "mlp": ("embeddings", "mlp_hidden", "final"),
    "layer": ("embeddings", "mlp_hidden", "layer_output", "final"),
}
# Sites that get the same random key need different numbers.
_SITE_SEEDS = {"embeddings": 0, "final": 1, "attention_output": 0, "mlp_output": 1, "mlp_hidden": 2, "layer_output": 3}


def apply_dropout(x: Array, key: Array, rate: float, mask_shape: tuple[int, ...]) -> Array:
    """Zeroes each value with probability `rate`, and scales the others so that the mean stays the same."""
    kept = jax.random.bernoulli(key, 1 - rate, mask_shape)
    return jnp.where(kept, x / (1 - rate), 0)


class Weight(nnx.Param):
    """Holds a trained array. Its metadata has its `role`, its logical `axes`, its `layers` and its initializer."""


class Buffer(nnx.Variable):
    """Holds an array that only `after_step` changes. It is saved, but never cast, decayed or differentiated."""


@dataclass(frozen=True)
class Build:
    """Holds the options that say how to compute a model (mesh, dtypes, kernels), as opposed to what to compute.

    Modules are created with abstract arrays and no values: see `layers.state`.
    """

    layout: Layout
    dtype: str = "float32"
    weight_dtype: str = "float32"
    attention: str = "xla"
    max_segments: int | None = None  # The maximum number of documents in a row, if known.
    scan_layers: bool = False
    remat_policy: str = "none"
    dropout_rate: float = 0.0
    init_std: float = 0.02
    causal_block: int = 0  # The block size of block diffusion. The tokens of a block all attend to each other.
    layers: range | None = None  # Set by `Stack`: the layers that are stacked along each array's leading axis.
    quantization: str = ""
    attention_block: int | None = None  # This and the next two are for `maxdeck bench` to tune.
    expert_tile: int | None = None
    loss_chunk_tokens: int | None = None
    kernels: KernelConfig = field(default_factory=KernelConfig)
    row_length: int | None = None  # The tokens of a training row, if known.
    unlike: tuple[tuple[int, Hashable], ...] = ()  # Pairs of a layer and a tag. Only equal tags are stacked together.
    stages: int | None = None  # Stacks the layers as for this many pipeline stages, instead of the mesh's number.
    losses: LayerLossConfig = field(default_factory=LayerLossConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    custom_remat: CustomRematConfig = field(default_factory=CustomRematConfig)
    dropout_type: str = "branch"

    def dropout(self, x: Array, ctx: "Context", site: str) -> Array:
        """Applies dropout if `dropout_type` has it at this site. MaxText's types use one mask along the sequence."""
        if site not in DROPOUT_SITES[self.dropout_type]:
            return x
        return ctx.dropout(x, self.dropout_rate, _SITE_SEEDS[site], shares_mask=self.dropout_type != "branch")

    def weight(self, role: str, constant: float | Initializer | None = None, **axes: int) -> Weight:
        """Declares a parameter by its role and its logical axes, as in `weight("matrix", embed=64, mlp=256)`.

        `constant` is its initial value or its initializer. By default it is Gaussian, with `init_std`.
        """
        return self._declare(Weight, axes, self.weight_dtype, role, constant)

    def buffer(self, constant: float | Initializer = 0.0, dtype: str = "float32", **axes: int) -> Buffer:
        """Declares a `Buffer` with these logical axes. `constant` is its initial value or its initializer."""
        return self._declare(Buffer, axes, dtype, "buffer", constant)

    def _declare(
        self, kind: Any, sizes: dict[str, int], dtype: str, role: str, start: float | Initializer | None
    ) -> Any:
        mean = 0.0 if start is None or callable(start) else start
        draw = start if callable(start) else None
        metadata = {"role": role, "mean": mean, "std": self.init_std if start is None else 0.0, "draw": draw}
        stacked = sizes if self.layers is None else {"layers": len(self.layers), **sizes}
        shape = tuple(stacked.values())
        array = jax.ShapeDtypeStruct(shape, dtype, sharding=self.layout.stored(shape, tuple(stacked)))
        return kind(array, axes=tuple(sizes), layers=self.layers, input_axes=1, **metadata)


class MediaEmbeddings(NamedTuple):
    """Holds the towers' embeddings of a batch's images, video and audio. See `layers.multimodal.towers`."""

    where: Array  # [batch, length]: true at the placeholder tokens.
    vectors: Array  # [depth, batch, length, embed], and 0 at other tokens.

    def after_layer(self, index: Array) -> Array:
        """Returns the features to add to layer `index`'s output (DeepStack), or zeros past the last depth."""
        return jnp.where(index + 1 < len(self.vectors), self.vectors.at[index + 1].get(mode="clip"), 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Holds the inputs that every layer may read, and collects the statistics and losses that layers report.

    Arrays are [batch, length] unless a comment says otherwise.
    """

    tokens: Array
    positions: Array  # These start from 0 in each document.
    segments: Array  # 1, 2, ... for the documents of a row; 0 for padding.
    key: Array | None = None  # The random key. It is None outside training.
    reports: Reports = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)  # Values that earlier layers pass on, as for KV sharing.
    own: Array | None = None  # This layer's slice of the per-layer inputs.
    shown: dict[str, Array] | None = None  # If set, it collects the activations that layers `show`.
    routes: Array | None = None  # Expert choices to replay: [batch, length, layers, chosen], or one layer's slice.
    # If true, routers record their choices in `reports`, under ROUTES.
    reports_routes: bool = field(default=False, metadata={"static": True})
    # For block diffusion: each row is followed by a copy in which tokens are masked.
    has_noisy_half: bool = field(default=False, metadata={"static": True})
    coordinates: Array | None = None  # [batch, length, axes]: the positions for multi-axis RoPE.
    ahead: Array | None = None  # How many later tokens each token attends to, in the bidirectional layers.
    inserted: MediaEmbeddings | None = None
    cache_index: CacheIndex | None = None  # In decoding, it says where the tokens are in the caches.
    adapters: Array | None = None  # [batch, length, adapters]: each token's choice from a bank of adapters, one-hot.
    prefixes: Prefixes | None = None  # It is set if sequences of a row share their first tokens.

    @property
    def real_positions(self) -> Array:
        """Returns the positions, with -1 for padding."""
        return jnp.where(self.segments > 0, self.positions, -1)

    @property
    def sequence_counts(self) -> Array:
        """Returns the number of sequences that each token belongs to: 0 for padding, and above 1 in a shared prefix."""
        return self.segments > 0 if self.prefixes is None else self.prefixes.members.sum(1)

    @property
    def attention_segments(self) -> Array | SharedSegments:
        """Returns the segments as an attention kernel takes them."""
        if self.prefixes is None:
            return self.segments
        return SharedSegments(self.segments, self.positions, self.prefixes.members)

    def expanded(self, arrays: Any) -> tuple[Any, "Context"]:
        """Returns a pytree of [batch, length, ...] with whole sequences in its rows, and the context for those rows."""
        if self.prefixes is None:
            return arrays, self
        by_token = self.tokens, self.positions, self.ahead
        arrays, (tokens, positions, ahead) = jax.tree.map(self.prefixes.expanded, (arrays, by_token))
        is_real = jax.lax.collapse(self.prefixes.sources, 0, 2) > 0
        segments = jnp.cumsum(positions == 0, 1) * is_real
        return arrays, replace(self, tokens=tokens, positions=positions, segments=segments, ahead=ahead, prefixes=None)

    def collapsed(self, x: Array) -> Array:
        """Returns a result for the rows of `expanded` in this context's own layout."""
        return x if self.prefixes is None else self.prefixes.collapsed(x)

    def show(self, name: str, x: Array) -> Array:
        """Records an activation under `name` if they are being collected, and returns it unchanged."""
        if self.shown is not None:
            self.shown[name] = x
        return x

    def report(self, name: str, total: Array) -> None:
        """Adds a statistic for this block's `after_step`. Pass a sum over tokens; it is summed over the batch."""
        self.reports[name] = self.reports.get(name, 0.0) + total.astype(jnp.float32)

    def report_peak(self, name: str, peak: Array) -> None:
        """Reports a non-negative statistic that is reduced by its maximum. It arrives under PEAK + name."""
        self.reports[PEAK + name] = jnp.maximum(self.reports.get(PEAK + name, 0.0), peak.astype(jnp.float32))

    def report_activation(self, name: str, x: Array) -> None:
        """Reports the mean square and the largest magnitude of x [batch, length, ...] over the real tokens."""
        by_token = jax.lax.stop_gradient(x).astype(jnp.float32).reshape(*self.segments.shape, -1)
        real = jnp.where(self.segments[..., None] > 0, by_token, 0)
        self.report(ACTIVATION_PREFIX + name, jnp.square(real).mean(-1).sum())
        self.report_peak(ACTIVATION_PREFIX + name, jnp.abs(real).max())

    def report_loss(self, name: str, total: Array, *, averaged: bool = False) -> None:
        """Adds an auxiliary loss, as a sum over real tokens. The objective divides it by their number.

        The layers' losses are summed, or with `averaged` are averaged over the layers that report this name.
        """
        self.report((MEAN_LOSS_PREFIX if averaged else LOSS_PREFIX) + name, total)

    @jax.named_scope("dropout")
    def dropout(self, x: Array, rate: float, site: int = 0, *, shares_mask: bool = False) -> Array:
        """Applies dropout in training. Each use within one block needs its own `site` number.

        With `shares_mask`, all the tokens of a row get the same mask.
        """
        if self.key is None or rate == 0:
            return x
        shape = (len(x), 1, *x.shape[2:]) if shares_mask else x.shape
        return apply_dropout(x, jax.random.fold_in(self.key, site), rate, shape)
