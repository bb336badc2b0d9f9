"""Defines Gated DeltaNet linear attention. With a decay per channel it is Kimi Delta Attention (KDA).

`kernels.delta_rule` gives the recurrence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.kernel_registry import delta_rule_kernel, logged
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS, TRANSPOSED, known_activation
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.layers.token_history import CausalConvolution
from maxdeck.engine.parallel.context_parallel import context_parallel_recurrence
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Under
from maxdeck.kernels.delta_rule import recurrent_delta_rule


@dataclass(frozen=True)
class DeltaShape:
    """Describes a Gated DeltaNet or KDA layer."""

    width: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # The kernel size of the short convolutions.
    epsilon: float
    activation: str = "silu"  # It follows the convolutions.
    gate_activation: str = "silu"
    decays_by_channel: bool = False  # KDA has one decay per key channel, and Gated DeltaNet one per head.
    least_log_decay: float | None = None  # A lower bound on the log-decay, which a sigmoid then scales.
    gate_rank: int | None = None  # The rank of low-rank projections for the output gate and the decay.

    def __post_init__(self) -> None:
        known_activation(self.activation)
        known_activation(self.gate_activation)
        if self.value_heads % self.key_heads:
            raise InputError(
                f"Linear attention's {self.key_heads} key heads must divide its {self.value_heads} value heads."
            )

    @staticmethod
    def read(hf: HfConfig, **changes: Any) -> "DeltaShape":
        """Reads a Gated DeltaNet layer from the `linear_*` keys, then applies `changes`."""
        sizes = (
            hf.get(f"linear_{name}") for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        )
        rest = hf.get("linear_conv_kernel_dim"), hf.get("rms_norm_eps", 1e-6), hf.get("hidden_act", "silu")
        return replace(DeltaShape(hf.get("hidden_size"), *sizes, *rest), **changes)  # type: ignore[call-arg]

    @staticmethod
    def by_channel(hf: HfConfig, heads: int, dim: int, taps: int, **changes: Any) -> "DeltaShape":
        """Returns the shape of a KDA layer, with `changes` applied."""
        sizes = hf.get("hidden_size"), heads, heads, dim, dim, taps
        shape = DeltaShape(*sizes, hf.get("rms_norm_eps", 1e-6), hf.get("hidden_act", "silu"), "sigmoid", True)
        return replace(shape, **changes)

    def make(self, build: Build) -> "GatedDeltaNet":
        """Creates the layer, without values."""
        return GatedDeltaNet(self, build)


class DeltaCache(NamedTuple):
    """Holds a linear-attention layer's recurrent state for decoding."""

    histories: tuple[Any, ...]  # The last inputs of the q, k and v convolutions.
    state: Array  # [slots, heads, key_dim, value_dim], float32


def _log_rates(key: Array, shape: tuple[int, ...]) -> Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def _time_steps(key: Array, shape: tuple[int, ...]) -> Array:
    """Initializes `dt_bias` so that its softplus is between 0.001 and 0.1, which gives some heads a long memory."""
    return jnp.log(jnp.expm1(jnp.exp(jax.random.uniform(key, shape, minval=math.log(1e-3), maxval=math.log(0.1)))))


class GatedDeltaNet(nnx.Module):
    """Mixes tokens by the gated delta rule, between short convolutions and a gated output norm."""

    def __init__(self, shape: DeltaShape, build: Build) -> None:
        self.shape = shape
        self.build = build
        embed = {"embed": shape.width}
        heads = {"heads": shape.value_heads}
        keys = {"heads": shape.key_heads, "dim": shape.key_dim}
        values = {**heads, "dim": shape.value_dim}
        decays = {**heads, "dim": shape.key_dim} if shape.decays_by_channel else heads
        self.q = Linear(embed, keys, build, name="query_proj")
        self.k = Linear(embed, keys, build, name="key_proj")
        self.v = Linear(embed, values, build, name="value_proj")
        self.out = Linear(values, embed, build, name="out_proj")
        self.q_conv, self.k_conv, self.v_conv = (CausalConvolution(x, shape.taps, build) for x in (keys, keys, values))
        source = {"rank": shape.gate_rank} if shape.gate_rank else embed
        self.gate_down = Linear(embed, source, build) if shape.gate_rank else None
        self.decay_down = Linear(embed, source, build) if shape.gate_rank else None
        self.gate = Linear(source, values, build)
        self.decay = Linear(source, decays, build)
        self.strength = Linear(embed, heads, build)  # The papers' beta.
        self.log_rate = build.weight("bias", _log_rates, **heads)  # A_log in transformers.
        self.decay_bias = build.weight("bias", _time_steps, **decays)  # dt_bias in transformers.
        self.norm = Norm(NormShape(shape.value_dim, shape.epsilon), build)

    @jax.named_scope("linear_attention")
    def __call__(self, x: Array, ctx: Context, cache: DeltaCache | None) -> tuple[Array, DeltaCache | None]:
        projected = self.q(x), self.k(x), self.v(x), self.strength(x), self._log_decay(x)
        output, cache = self._recurrence(*ctx.expanded(projected), cache)
        output = checkpoint_name(ctx.collapsed(output), "context")
        gate = self.gate(x if self.gate_down is None else self.gate_down(x)).astype(jnp.float32)
        gated = self.norm(output) * ACTIVATIONS[self.shape.gate_activation](gate)
        return self.out(gated.astype(x.dtype)), cache

    def _recurrence(
        self, projected: tuple[Array, ...], ctx: Context, cache: DeltaCache | None
    ) -> tuple[Array, DeltaCache | None]:
        """Runs the convolutions and the delta rule, which are the parts that mix tokens."""
        shape = self.shape
        *inputs, strength, log_decay = projected
        is_real = ctx.segments[..., None] > 0
        histories, state = cache or ((None,) * 3, self.empty_state(len(strength)))
        paths = zip(inputs, (self.q_conv, self.k_conv, self.v_conv), histories, strict=True)
        convolved, histories = zip(*(conv(y, ctx, history) for y, conv, history in paths), strict=True)
        q, k, v = (ACTIVATIONS[shape.activation](y.astype(jnp.float32)) for y in convolved)
        q, k = (y * jax.lax.rsqrt(jnp.square(y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))  # L2 normalization.
        q, k = (jnp.repeat(y, shape.value_heads // shape.key_heads, 2) for y in (q * shape.key_dim**-0.5, k))
        # Padding has a beta and a log-decay of 0, so it leaves the state unchanged.
        beta = jax.nn.sigmoid(strength.astype(jnp.float32)) * is_real
        output, state = self.mix(q, k, v, log_decay * is_real[..., None], beta, ctx.real_positions == 0, state)
        return output, cache and DeltaCache(histories, state)

    def _log_decay(self, x: Array) -> Array:
        """Returns g = -exp(A_log) * softplus(a + dt_bias), as [batch, length, heads, 1 or key_dim]."""
        raw = (
            self.decay(x if self.decay_down is None else self.decay_down(x)).astype(jnp.float32) + self.decay_bias[...]
        )
        raw = raw if self.shape.decays_by_channel else raw[..., None]
        rate = jnp.exp(self.log_rate[...].astype(jnp.float32))[:, None]
        least = self.shape.least_log_decay
        return -rate * jax.nn.softplus(raw) if least is None else least * jax.nn.sigmoid(rate * raw)

    @jax.named_scope("kernel")
    def mix(self, q: Array, *rest: Array) -> tuple[Array, Array]:
        """Runs the delta rule on each shard. The arguments are those of `recurrent_delta_rule`."""
        layout = self.build.layout
        batch, length, count = q.shape[:3]
        rule = recurrent_delta_rule if length == 1 else delta_rule_kernel(self.build, self.shape.decays_by_channel)
        heads = layout.spec(q.shape[:3], ("batch", "length", "heads"))
        rows = layout.spec((batch, length), ("batch", "length"))
        state = layout.spec((batch, count), ("batch", "heads"))
        rule = context_parallel_recurrence(rule, layout.mesh_axes("length", length))
        return layout.per_shard(rule, (*[heads] * 5, rows, state), (heads, state))(q, *rest)

    @property
    def kernel_names(self) -> tuple[tuple[str, str], ...]:
        """Returns the operation and the kernel that computes it, for the run's log."""
        title, name = logged(self.build, "delta_rule_kernel")
        return ((title, "chunked" if name == "pallas" and self.shape.decays_by_channel else name),)

    def kernel_cases(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yields the key of the layer's kernel, with the sizes at which to check it."""
        if not self.shape.decays_by_channel:
            yield "delta_rule_kernel", (self.shape.key_dim, self.shape.value_dim)

    def empty_state(self, slots: int) -> Array:
        """Returns a zero state, [slots, heads, key_dim, value_dim]."""
        state = jnp.zeros((slots, self.shape.value_heads, self.shape.key_dim, self.shape.value_dim))
        return self.build.layout.constrain(state, "batch", "heads", None, None)

    def cache_spec(self) -> DeltaCache:
        """Describes the cache for decoding, whose size does not depend on the length."""
        shape = self.shape
        histories = tuple(conv.cache_spec() for conv in (self.q_conv, self.k_conv, self.v_conv))
        state = jax.ShapeDtypeStruct((shape.value_heads, shape.key_dim, shape.value_dim), jnp.float32)
        return DeltaCache._make([histories, state])

    def cost(self) -> Cost:
        """Returns the per-token cost of three products with the state: a read by k, a write, and a read by q."""
        heads = self.shape.value_heads
        keys = self.shape.key_dim
        values = self.shape.value_dim
        saved = 2 * heads * (4 * keys + 3 * values + keys * values // 32)  # In float32, so each counts twice.
        return Cost(
            6 * heads * keys * values, saved_activations=saved, name="context", named=2 * heads * values, is_wide=True
        )


TAPS = "(heads dim) 1 taps -> heads dim taps"


def hf_delta_by_channel(theirs: str, out: str) -> Under:
    """Returns the Hugging Face rows of a KDA layer named `theirs`, whose output projection is named `out`."""
    return Under(
        "attention",
        theirs,
        Row("{q,k,v,gate,decay}.kernel", "{q,k,v,g,f}_proj.weight", TO_HEADS),
        Row("{q,k,v}_conv.taps", "{q,k,v}_conv1d.weight", TAPS),
        Row("strength.kernel", "b_proj.weight", TRANSPOSED),
        Row("log_rate", "A_log"),
        Row("decay_bias", "dt_bias", "(heads dim) -> heads dim"),
        Row("norm.scale", "o_norm.weight"),
        Row("out.kernel", f"{out}.weight", FROM_HEADS),
    )


DELTA_BY_CHANNEL_MODULES = (  # For `Family.module_names`. transformers joins the three convolutions into one.
    (r"\.self_attn\.(f_(?:[ab]_)?proj|dt_bias|A_log)", r".self_attn.forget_gate.\1"),
    (r".*\.[qkv]_conv1d\..*", ""),
)
