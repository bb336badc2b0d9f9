"""A user's family file with an MLP of its own, made of the public names alone."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from maxdeck.families import (
    HF_ATTENTION,
    HF_ENDS,
    AttentionShape,
    Block,
    DecoderShape,
    Family,
    LayerShape,
    MlpShape,
    NormShape,
    Row,
    Table,
    Under,
    maxtext_table,
)


@dataclass(frozen=True)
class ExpertLayerShape(LayerShape):
    experts: int
    chosen: int


def read(hf):
    hf.ignore("output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "sliding_window")
    norm = NormShape(hf.get("hidden_size"), hf.get("rms_norm_eps", 1e-5))
    counts = hf.get("num_local_experts"), hf.get("num_experts_per_tok")
    layer = ExpertLayerShape(AttentionShape.read(hf), MlpShape.read(hf), norm, *counts)
    return DecoderShape.read(hf, (layer,) * hf.get("num_hidden_layers"), norm)


class Experts(nnx.Module):
    def __init__(self, shape, build):
        self.chosen, width, hidden = shape.chosen, shape.mlp.width, shape.mlp.hidden
        self.router = build.weight("router", embed=width, expert=shape.experts)
        self.gate, self.up = (build.weight("matrix", expert=shape.experts, embed=width, mlp=hidden) for _ in range(2))
        self.down = build.weight("matrix", expert=shape.experts, mlp=hidden, embed=width)

    def __call__(self, x):
        scores = x @ self.router[...]
        shares = jax.nn.softmax(scores, where=scores >= jax.lax.top_k(scores, self.chosen)[0][..., -1:])
        gate, up = (jnp.einsum("bld,edf->blef", x, kernel[...]) for kernel in (self.gate, self.up))
        return jnp.einsum("blef,efd,ble->bld", jax.nn.silu(gate) * up, self.down[...], shares)


class ExpertBlock(Block):
    def __init__(self, shape, build):
        super().__init__(shape, build)
        self.mlp = Experts(shape, build)


HF_LAYERS = Under(
    "layers.{n}",
    "model.layers.{n}",
    HF_ATTENTION,
    Row("{attention,mlp}_norm.scale", "{input,post_attention}_layernorm.weight"),
    Row("mlp.router", "block_sparse_moe.gate.weight", "expert embed -> embed expert"),
    Row("mlp.{gate,up,down}", "block_sparse_moe.experts.{e}.{w1,w3,w2}.weight", "outputs inputs -> inputs outputs"),
)


def maxtext_weights(shape):
    dense = maxtext_table(shape, "mixtral", folds_query_scale=True)
    experts = Row("layers.{n}.mlp.{router,gate,up,down}", "decoder.layers_{n}.MoeBlock_0.{gate.kernel,wi_0,wi_1,wo}")
    return Table(*dense.rows, experts, settings=dense.settings)


FAMILY = Family("mixtral", read, ExpertBlock, weights={"hf": Table(HF_ENDS, HF_LAYERS), "maxtext": maxtext_weights})
