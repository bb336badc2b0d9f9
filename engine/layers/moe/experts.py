"""Defines the dropless mixture of experts (MoE): tokens are sorted by expert for a grouped matmul, then unsorted."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.kernel_registry import exchange_kernel, grouped_kernel, logged
from maxdeck.engine.layers.linear import GroupedLinear, Linear
from maxdeck.engine.layers.mlp import TRANSPOSED, Mlp, MlpShape, hf_mlp
from maxdeck.engine.layers.moe.router import Router, RouterShape, Routes
from maxdeck.engine.parallel.expert_parallel import ExpertDispatch, Round, add_rounds
from maxdeck.engine.parallel.mesh import as_spec
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import Row, Under, beside


@dataclass(frozen=True)
class ExpertsShape:
    """Describes an MoE layer: y = sum over the chosen experts of weight * expert(x), plus shared(x)."""

    router: RouterShape
    expert: MlpShape
    shared: MlpShape | None = None  # A shared expert, which every token goes through.
    gates_shared: bool = False  # A sigmoid gate scales the shared expert's output.
    weights_inputs: bool = False  # The router's weights scale an expert's input instead of its output.

    @staticmethod
    def read(hf: HfConfig, router: RouterShape, **changes: Any) -> "ExpertsShape":
        """Reads DeepSeek-style experts, with the shared experts merged into one MLP. `changes` apply to both kinds."""
        expert = MlpShape.read(hf, size="moe_intermediate_size", **changes)
        shared = hf.get(hf.spelling("n_shared_experts", "num_shared_experts"), 0)
        return ExpertsShape(router, expert, replace(expert, hidden=shared * expert.hidden) if shared > 0 else None)

    @staticmethod
    def read_with_gated_shared(hf: HfConfig) -> "ExpertsShape":
        """Reads Qwen-style experts, whose shared expert has its own size and a sigmoid gate."""
        router = RouterShape.read(hf, normalized=hf.get("norm_topk_prob", True))
        expert, shared = (MlpShape.read(hf, size=f"{kind}_intermediate_size") for kind in ("moe", "shared_expert"))
        return ExpertsShape(router, expert, shared, gates_shared=True)

    def make(self, build: Build) -> "Experts":
        """Creates the layer, without values."""
        return Experts(self, build)


def sparse_after_first(hf: HfConfig, dense_layers: int) -> list[bool]:
    """Returns whether each layer has experts, where the first few are dense. `dense_layers` is the family's default."""
    hf.require("moe_layer_freq", 1)
    first = hf.get("first_k_dense_replace", dense_layers)
    kinds = hf.per_layer("mlp_layer_types", lambda n: "dense" if n < first else "sparse", ("dense", "sparse"))
    return [kind == "sparse" for kind in kinds]


def sparse_by_step(hf: HfConfig) -> list[bool]:
    """Returns whether each layer has experts, from `decoder_sparse_step` and `mlp_only_layers`."""
    step = hf.optional("decoder_sparse_step", int) or 1
    dense = hf.get("mlp_only_layers", [])
    return [(n + 1) % step == 0 and n not in dense for n in range(hf.get("num_hidden_layers"))]


class Experts(nnx.Module):
    """Applies an MoE layer to x [batch, length, embed]."""

    def __init__(self, shape: ExpertsShape, build: Build) -> None:
        self.shape = shape
        self.build = build
        mlp = shape.expert
        counts = (shape.router.experts, shape.router.chosen)
        embed = {"embed": mlp.width}
        hidden = {"mlp": mlp.hidden}
        self.router = Router(shape.router, build)
        kernels = grouped_kernel(build), exchange_kernel(build)
        self.dispatch = ExpertDispatch.on(build.layout, counts[0], *kernels, build.kernels.ragged_buffer_factor)
        self.kernel_names = tuple(logged(build, key) for key in dict(self.kernel_cases()))
        self.gate = GroupedLinear(*counts, embed, hidden, build, bias=mlp.bias, name="mlpwi") if mlp.gated else None
        self.up = GroupedLinear(*counts, embed, hidden, build, bias=mlp.bias, name="mlpwi")
        self.down = GroupedLinear(*counts, hidden, embed, build, bias=mlp.bias, name="mlpwo")
        self.shared = Mlp(shape.shared, build) if shape.shared else None
        self.shared_gate = Linear(embed, {"gate": 1}, build) if shape.gates_shared else None

    @jax.named_scope("moe")
    def __call__(self, x: Array, ctx: Context) -> Array:
        y = self.routed(x, self.router(x, ctx))
        if self.shared is None:
            return y
        shared = self.shared(x, ctx)
        return y + (shared if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x)) * shared)

    def routed(self, x: Array, routes: Routes) -> Array:
        """Returns the weighted sum of each token's chosen experts, without the shared expert."""
        layout = self.build.layout
        token_axes = layout.token_axes(x.shape)
        tokens = x.shape[0] * x.shape[1] // layout.plan.size(token_axes)
        first_slots, later_slots = self.dispatch.slots(tokens, self.shape.router.chosen)
        projections = self.gate, self.up, self.down
        y = self._round(Round(0, first_slots), x, routes, *projections)
        if later_slots:

            def later_round(n: Array, inputs: Any) -> Array:
                return self._round(Round(first_slots + n * later_slots, later_slots), *inputs)

            by_token = layout.spec(x.shape[:2], ("batch", "length"))
            counts = layout.per_shard(self.dispatch.largest_count, by_token, as_spec([token_axes]))(routes.experts)
            rounds = -((first_slots - counts.max()) // later_slots)
            y = add_rounds(y, rounds, later_round, (x, routes, *projections))
        return y.astype(x.dtype)

    def _round(self, this_round: Round, x: Array, routes: Routes, gate: Any, up: Any, down: Any) -> Array:
        """Returns the weighted sum over those choices that reach their experts in this round."""
        layout = self.build.layout
        with jax.named_scope("dispatch"):  # The copies are [batch, length, chosen, embed].
            copies = jnp.broadcast_to(x[:, :, None], (*routes.experts.shape, x.shape[-1]))
            if self.shape.weights_inputs:
                copies = (copies * routes.weights[..., None]).astype(x.dtype)
        chosen = next((each.chosen for each in (gate, up, down) if each and each.chosen is not None), None)
        if chosen is not None:  # Each token's choice of an adapter is sorted with it, as further columns.
            columns = jnp.broadcast_to(chosen[:, :, None], (*routes.experts.shape, chosen.shape[-1]))
            copies = jnp.concatenate([copies, columns.astype(x.dtype)], -1)
        shards = tuple(dict.fromkeys(layout.token_axes(x.shape) + self.dispatch.axes))
        by_token = layout.spec(x.shape[:2], ("batch", "length"))
        by_shard = as_spec([shards])

        def sort(copies: Array, routes: Routes, first: Array) -> Any:
            return self.dispatch.sort(copies, *routes, this_round._replace(first=first))

        sharded_sort = layout.per_shard(sort, (by_token, by_token, as_spec([])), by_shard)
        rows, weights, plan, return_route = sharded_sort(copies, routes, jnp.int32(this_round.first))
        if chosen is not None:
            rows, chosen = jnp.split(rows, [x.shape[-1]], -1)
        halves = [each and each(rows, plan, shards, chosen=chosen) for each in (gate, up)]
        hidden = self.shape.expert.activated(*halves)
        # With the weights applied before the last projection, the backward pass does not need that one's results.
        y = down(hidden, plan, shards, None if self.shape.weights_inputs else weights, chosen)
        put_back = layout.per_shard(self.dispatch.put_back, (by_shard, by_shard, by_shard, by_token), by_token)
        with jax.named_scope("combine"):
            return put_back(y, plan, return_route, routes.experts).sum(2, jnp.float32)

    def kernel_cases(self) -> Iterator[tuple[str, tuple[Any, ...]]]:
        """Yields the key of each kernel that the layer uses, with the sizes at which to check it."""
        mlp = self.shape.expert
        hidden = mlp.hidden // self.build.layout.plan.size(self.build.layout.mesh_axes("mlp", mlp.hidden))
        yield "expert_kernel", ("wi", mlp.width, hidden)
        yield "expert_kernel", ("wo", hidden, mlp.width)
        if self.dispatch.axes:
            yield "expert_exchange", (mlp.width,)

    def cost(self) -> list[Cost]:
        """Returns the activations that are saved per token, apart from those of the projections."""
        chosen = self.shape.router.chosen
        mlp = self.shape.expert
        hidden = Cost(saved_activations=chosen * mlp.hidden, is_wide=True, routed=chosen)
        return [hidden, Cost(saved_activations=chosen * mlp.width, routed=chosen)]


def hf_single_experts(names: str = "{gate_proj,up_proj,down_proj}") -> Row:
    """Returns the Hugging Face row for experts that are stored as one tensor per expert and projection."""
    return Row("{gate,up,down}.kernel", f"experts.{{e}}.{names}.weight", TRANSPOSED)


def hf_fused_experts(gate_up: str = "experts.gate_up_proj", down: str = "experts.down_proj") -> Under:
    """Returns the Hugging Face rows for experts that are stacked, with the gate and up projections fused."""
    return Under(
        "",
        "",
        Row("{gate,up}.kernel", gate_up, "expert (part mlp) embed -> part expert embed mlp"),
        Row("down.kernel", down, "expert embed mlp -> expert mlp embed"),
    )


HF_TRANSPOSED_EXPERTS = Under(  # These are fused too, but with the input axis first.
    "mlp",
    "mlp.experts",
    Row("{gate,up}.kernel", "gate_up_proj", "expert embed (part mlp) -> part expert embed mlp"),
    Row("down.kernel", "down_proj", "expert mlp embed -> expert mlp embed"),
)
HF_EXPERTS = Under(  # Files hold experts separately or fused. A gated shared expert has a different name.
    "mlp",
    "mlp",
    Row("router.kernel", "gate.weight", TRANSPOSED),
    Row("router.balancing_bias", "gate.e_score_correction_bias"),
    hf_single_experts(),
    hf_fused_experts(),
    beside("shared_gate.kernel", *hf_mlp("shared", "shared_expert").rows),
    hf_mlp("shared", "shared_experts"),
    Row("shared_gate.kernel", "shared_expert_gate.weight", TRANSPOSED),
)
