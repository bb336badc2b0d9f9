"""Defines the projections. Every weight matmul in a block goes through `Linear`, or `GroupedLinear` for experts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from maxdeck.engine.layers.base import Build, Weight
from maxdeck.engine.layers.kernel_registry import grouped_kernel
from maxdeck.engine.layers.lora import BASE_ADAPTER, GAINS, MAGNITUDE_CHANGES, Adaptable, Adapter, projections
from maxdeck.engine.parallel.mesh import as_spec
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.plan.sharding import WIDE, MeshAxes
from maxdeck.kernels.grouped_matmul import SortPlan
from maxdeck.kernels.low_precision import dequantize_weight, low_precision_matmul
from maxdeck.kernels.matmul import cpu_matmul, cpu_matmul_transposed, float32_tensordot


class Transposed(NamedTuple):
    """Holds a `Linear`'s kernel in the layout in which a CPU decodes fastest."""

    matrix: Array  # [outputs, inputs], after the axis of layers if they are stacked.


def _with_dequantization_remat(product: Callable[[Array, Any], Array], x: Array, stored: Any) -> Array:
    """Calls `product`, under remat if the kernel is quantized, so that the dequantized kernel is not saved."""
    return (jax.checkpoint(product) if hasattr(stored, "qvalue") else product)(x, stored)


class Linear(Adaptable):
    """Projects [batch, length, *inputs] to [batch, length, *outputs].

    `inputs` and `outputs` map logical axis names to sizes. Remat policies refer to the result by `name`.
    """

    def __init__(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int], build: Build, *, bias: bool = False, name: str = ""
    ) -> None:
        super().__init__()
        self.build = build
        self.name = name
        self.output_axes = tuple(outputs)
        self.input_shape = tuple(inputs.values())
        self.output_shape = tuple(outputs.values())
        self.kernel = build.weight("matrix", None, **inputs, **outputs)
        self.kernel.set_metadata("input_axes", len(inputs))
        self.bias = build.weight("bias", 0.0, **outputs) if bias else None

    @property
    def sides(self) -> tuple[dict[str, int], dict[str, int]]:
        """Returns the `inputs` and `outputs` that it was created with."""
        inputs = dict(zip(self.kernel.axes, self.input_shape, strict=False))
        return inputs, dict(zip(self.output_axes, self.output_shape, strict=True))

    def make_adapter(self, rank: int, scale: float, role: str) -> Adapter:
        """Returns a LoRA adapter that fits the kernel."""
        return Adapter(*self.sides, self.build, rank, scale, role)

    def add_magnitudes(self) -> None:
        """Makes the trained adapter DoRA's."""
        assert self.lora is not None
        self.lora.magnitude_changes = self._by_output("adapter", 0.0)

    def add_gains(self, adapter: Adapter) -> None:
        """Gives one of its adapters fixed gains, for those of a DoRA adapter to be loaded into."""
        adapter.magnitude_changes = None
        adapter.gains = self._by_output(BASE_ADAPTER, 1.0)

    def _by_output(self, role: str, start: float) -> Weight:
        return replace(self.build, weight_dtype="float32").weight(role, start, **self.sides[1])

    def dora_gains(self) -> Array:
        """Returns the trained adapter's gains, also for stacked layers. As in DoRA, the divisor has no gradient."""
        assert self.lora is not None and self.lora.magnitude_changes is not None
        inputs = "abc"[: len(self.input_shape)]
        outputs = "xyz"[: len(self.output_shape)]
        input_axes = tuple(range(-len(inputs + outputs), -len(outputs)))

        def update(adapter: Adapter) -> Array:
            product = f"...{inputs}r,...r{outputs}->...{inputs}{outputs}"
            return jnp.einsum(product, adapter.a[...], adapter.scale * adapter.b[...])

        frozen = self._dense_kernel(self.kernel.get_value()).astype(jnp.float32)
        if self.base_lora is not None:
            frozen += update(self.base_lora)
            frozen *= 1 if self.base_lora.gains is None else jnp.expand_dims(self.base_lora.gains[...], input_axes)
        kernels = jax.lax.stop_gradient((frozen, frozen + update(self.lora)))
        before, after = (jnp.sqrt(jnp.square(kernel).sum(input_axes)) for kernel in kernels)
        return jnp.where(after > 0, (before + self.lora.magnitude_changes[...]) / jnp.where(after > 0, after, 1), 1)

    def _gains(self, *, with_trained: bool = True) -> Array | None:
        """Returns the product of the adapters' gains, or None if none has any."""
        found = [adapter.gains[...] for adapter in self.adapters if adapter.gains is not None]
        if with_trained and self.lora is not None and self.lora.magnitude_changes is not None:
            found.append(self.dora_gains())
        return reduce(jnp.multiply, found) if found else None

    def matrix(self) -> Array:
        """Returns the kernel with any adapter merged in, for a convolution."""
        kernel = self._dense_kernel(self.kernel.get_value())
        factors = self.factors()
        merged = kernel + jnp.tensordot(*factors, 1) if factors else kernel
        gains = self._gains()
        return merged if gains is None else (merged * gains).astype(merged.dtype)

    @jax.named_scope("projections")
    def einsum(self, subscripts: str, x: Array, outputs: slice = slice(None)) -> Array:
        """Contracts `x` [batch, length, ...] with a slice of the kernel's last axis, and includes any adapter."""
        kernel = self._dense_kernel(self.kernel.get_value())[..., outputs]
        if not (factors := self.factors()):
            return jnp.einsum(subscripts, x, kernel)
        a, b = factors
        x_axes, kernel_axes, result_axes = subscripts.replace("->", ",").split(",")
        inputs = len(self.input_shape)
        gains = self._gains()
        gains_first = gains is not None and kernel_axes[-1] not in result_axes  # The outputs are what is contracted.
        if gains is not None and gains_first:
            x = (x * gains[..., outputs]).astype(x.dtype)
        plain = jnp.einsum(subscripts, x, kernel, preferred_element_type=jnp.float32)
        operands = {x_axes: x, f"{kernel_axes[:inputs]}R": a, f"R{kernel_axes[inputs:]}": b[..., outputs]}
        if (mask := self.rank_mask(self.chosen)) is not None:
            operands[f"{x_axes[:2]}R"] = mask.astype(x.dtype)
        update = jnp.einsum(
            f"{','.join(operands)}->{result_axes}", *operands.values(), preferred_element_type=jnp.float32
        )
        y = plain + update
        return (y if gains is None or gains_first else y * gains[..., outputs]).astype(x.dtype)

    def _dense_kernel(self, kernel: Any) -> Array:
        if isinstance(kernel, Transposed):
            kernel = kernel.matrix.T.reshape(*self.input_shape, *self.output_shape)
        return dequantize_weight(kernel).astype(self.build.dtype)

    def scale_outputs(self, factors: Array) -> None:
        """Multiplies the kernel and bias by `factors` in place. It is meant for `after_step`."""
        weights = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        for weight in weights:
            weight[...] = (weight[...] * factors).astype(weight.dtype)

    def _product(self, x: Array, stored: Any) -> Array:
        kernel = self._dense_kernel(stored)
        contracted = len(self.input_shape)
        inputs = math.prod(self.input_shape)
        # A small update would vanish if it were added to a product that is already rounded to 16 bits.
        wide = jnp.float32 if self.adapters and kernel.dtype != jnp.float32 else None
        if quantization := self.build.quantization:
            flat = x.reshape(*x.shape[:-contracted], inputs)
            y = low_precision_matmul(flat, kernel.reshape(inputs, -1), quantization)
        elif isinstance(stored, Transposed):
            y = cpu_matmul_transposed(x.reshape(-1, inputs), stored.matrix.astype(self.build.dtype), wide)
        elif wide:
            y = float32_tensordot(x, kernel, contracted)
        else:
            y = self._tensordot(x, kernel, contracted)
        return y.reshape(*x.shape[:-contracted], *self.output_shape)

    def _tensordot(self, x: Array, matrix: Array, axes: int) -> Array:
        if self.build.layout.platform != "cpu":
            return jnp.tensordot(x, matrix, axes)
        inputs = math.prod(matrix.shape[:axes])
        y = cpu_matmul(x.reshape(-1, inputs), matrix.reshape(inputs, -1))
        return y.reshape(*x.shape[:-axes], *matrix.shape[axes:])

    def _adapted(self, x: Array, for_trained: Array, gains: Array | None) -> Array:
        """Returns the product with any adapters included. The trained one takes `for_trained` in place of `x`."""
        y = _with_dequantization_remat(self._product, x, self.kernel.get_value())
        if not (factors := self.factors()):
            return y
        inputs = (for_trained if adapter is self.lora else x for adapter in self.adapters)
        lefts = (adapter.factors()[0] for adapter in self.adapters)
        low_rank = jnp.concatenate([*map(partial(self._tensordot, axes=len(self.input_shape)), inputs, lefts)], -1)
        if (mask := self.rank_mask(self.chosen)) is not None:
            low_rank *= jnp.expand_dims(mask, range(2, low_rank.ndim - 1))
        update = self._tensordot(low_rank, factors[1], 1)
        return (y + update if gains is None else (y + update) * gains).astype(update.dtype)

    @jax.named_scope("projections")
    def __call__(self, x: Array) -> Array:
        dropped = x if self.lora is None else self.lora.dropped(x)
        if dropped is not x and self.lora is not None and self.lora.magnitude_changes is not None:
            # As in PEFT, what dropout removes passes through the frozen weights alone, without the trained gains.
            y = self._adapted(dropped, dropped, self._gains())
            y += self._adapted(x - dropped, jnp.zeros_like(x), self._gains(with_trained=False))
        else:
            y = self._adapted(x, dropped, self._gains())
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        length = "residual" if self.output_axes == ("embed",) else "length"
        return checkpoint_name(self.build.layout.constrain(y, "batch", length, *self.output_axes), self.name)

    def cost(self) -> Cost:
        """Returns the FLOPs and saved activations per token."""
        outputs = math.prod(self.output_shape)
        cost = Cost(2 * math.prod(self.input_shape) * outputs, saved_activations=outputs, name=self.name, named=outputs)
        return replace(cost, is_wide=self.output_axes[0] in WIDE)


def transpose_kernels(model: nnx.Module, arrays: dict[str, Any]) -> None:
    """Replaces each `Linear`'s kernel in `arrays` by its `Transposed`, in place, so that memory does not double."""
    for path, module in nnx.iter_modules(model):
        if isinstance(module, Linear):
            name = ".".join(map(str, (*path, "kernel")))
            axes = len(module.input_shape + module.output_shape)
            layers = arrays[name].shape[:-axes]
            arrays[name] = Transposed(arrays[name].reshape(*layers, math.prod(module.input_shape), -1).mT)


def dora_projections(model: nnx.Module) -> dict[str, Linear]:
    """Returns the projections that have a trained DoRA adapter, by name."""
    linears = {name: module for name, module in projections(model).items() if isinstance(module, Linear)}
    return {name: x for name, x in linears.items() if x.lora is not None and x.lora.magnitude_changes is not None}


def with_fixed_gains(model: nnx.Module, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a bound model's `arrays` with gains in place of DoRA's magnitudes, so that decoding computes no norms."""
    kept = {name: array for name, array in arrays.items() if not name.endswith(MAGNITUDE_CHANGES)}
    return kept | {name + GAINS: module.dora_gains() for name, module in dora_projections(model).items()}


class GroupedLinear(Adaptable):
    """Holds one matrix per expert, of which each token uses `active`.

    Each shard of the tokens sorts its own rows by expert, so the input is [shards, rows, inputs], with one plan per
    shard.
    """

    def __init__(
        self,
        experts: int,
        active: int,
        inputs: Mapping[str, int],
        outputs: Mapping[str, int],
        build: Build,
        *,
        bias: bool = False,
        name: str = "",
    ) -> None:
        super().__init__()
        self.build = build
        self.name = name
        self.active = active
        self.axes = (*inputs, *outputs)
        self.experts = experts
        self.sizes = (*inputs.values(), *outputs.values())
        self.kernel = build.weight("matrix", None, expert=experts, **inputs, **outputs)
        self.bias = build.weight("bias", 0.0, expert=experts, **outputs) if bias else None

    def make_adapter(self, rank: int, scale: float, role: str) -> Adapter:
        """Returns a LoRA adapter with one pair of factors per expert."""
        inputs, outputs = ({axis: size} for axis, size in zip(self.axes, self.sizes, strict=True))
        return Adapter(inputs, outputs, self.build, rank, scale, role, expert=self.experts)

    @jax.named_scope("experts")
    def __call__(
        self, rows: Array, plan: SortPlan, shards: MeshAxes, weights: Array | None = None, chosen: Array | None = None
    ) -> Array:
        """Projects each row by its own expert. `weights` [shards, rows] scale the results.

        With a bank of adapters, `chosen` [shards, rows, adapters] has each row's.
        """
        layout = self.build.layout
        dtype = self.build.dtype
        multiply = grouped_kernel(self.build, "wo" if self.name == "mlpwo" else "wi").multiply
        bias = None if self.bias is None else self.bias[...]
        factors = self.factors(expert_axes=1)
        experts, inputs, outputs = layout.plan.used((self.experts, *self.sizes), ("expert", *self.axes))

        def on_shard(rows: Array, kernel: Array, a: Any, b: Any, bias: Any, by_row: Any) -> Array:
            plan, weights, mask = by_row
            plan = SortPlan(*(x[0] for x in plan))
            y = multiply(rows[0], kernel, plan)
            if a is not None:
                low_rank = multiply(rows[0], a, plan)
                y += multiply(low_rank if mask is None else low_rank * mask[0], b, plan)
            y = jax.lax.psum(y, inputs)
            if bias is not None:
                biases = jnp.repeat(bias[plan.tile_groups], len(y) // len(plan.tile_groups), 0)
                y += (biases if weights is None else biases * weights[0, :, None]).astype(dtype)
            return y[None]

        def product(rows: Array, stored: Any) -> Array:
            by_row = plan, weights, self.rank_mask(chosen)
            return sharded(rows, dequantize_weight(stored).astype(dtype), *factors or (None, None), bias, by_row)

        if weights is not None:
            rows = (rows * weights[..., None]).astype(dtype)
        matrices = [experts, inputs, outputs], [experts, inputs], [experts, (), outputs]
        specs = [shards, (), inputs], *matrices, [experts, outputs], [shards]
        sharded = layout.per_shard(on_shard, tuple(map(as_spec, specs)), as_spec([shards, (), outputs]))
        return checkpoint_name(_with_dequantization_remat(product, rows, self.kernel.get_value()), self.name)

    def cost(self) -> Cost:
        """Returns the FLOPs and saved activations per token, over its active experts."""
        outputs = self.active * self.sizes[1]
        cost = Cost(2 * outputs * self.sizes[0], saved_activations=outputs, name=self.name, named=outputs)
        return replace(cost, is_wide=self.axes[1] in WIDE, routed=self.active)
