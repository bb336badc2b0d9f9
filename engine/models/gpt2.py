"""Defines GPT-2 and GPT-3: learned position embeddings, LayerNorm, biases throughout, and an MLP without a gate."""

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.block import Block, LayerShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.gguf import Gguf
from maxdeck.engine.models.common.maxtext import MAXTEXT_ENDS, maxtext_settings, only_layer
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import Ignore, Row, Table, Under


def read(hf: HfConfig) -> DecoderShape:
    """Reads GPT-2's architecture from its config."""
    width = hf.get("n_embd")
    heads = hf.get("n_head")
    if width % heads:
        raise InputError(f"In this family the {heads} heads must divide base_emb_dim={width}. Change one of them.")
    dim = width // heads
    hf.require("head_dim", dim)
    hf.require("num_key_value_heads", heads)
    hf.require("add_cross_attention", False)
    hf.ignore("attn_pdrop", "embd_pdrop", "resid_pdrop")  # dropout_rate decides.
    hf.ignore("n_ctx", "reorder_and_upcast_attn")  # An old name for n_positions; scores are always float32 here.
    hf.ignore(*(f"summary_{name}" for name in ("activation", "first_dropout", "proj_to_labels", "type", "use_proj")))

    scale = dim**-0.5 if hf.get("scale_attn_weights", True) else 1.0
    scales_by_layer = hf.get("scale_attn_by_inverse_layer_idx", False)
    scales = [scale / (index + 1) if scales_by_layer else scale for index in range(hf.get("n_layer"))]
    norm = NormShape(width, hf.get("layer_norm_epsilon", 1e-5), centered=True)
    mlp = MlpShape(
        width, hf.size("n_inner", 4 * width), hf.get("activation_function", "gelu_new"), gated=False, bias=True
    )
    layers = tuple(LayerShape(AttentionShape(width, heads, heads, dim, s, bias=True), mlp, norm) for s in scales)
    return DecoderShape.read(hf, layers, norm, tied=True, learned_positions=hf.get("n_positions"))


HF_WEIGHTS = Table(  # These matrices are stored with their inputs first, as in maxdeck.
    Row("embed.table", "transformer.wte.weight", also=("lm_head.weight",)),
    Row("positions.table", "transformer.wpe.weight"),
    Row("final_norm.{scale,bias}", "transformer.ln_f.{weight,bias}"),
    Row("unembed.table", "lm_head.weight"),
    Under(
        "layers.{n}",
        "transformer.h.{n}",
        Row("attention_norm.{scale,bias}", "ln_1.{weight,bias}"),
        Row("attention.{q,k,v}.kernel", "attn.c_attn.weight", "embed (part heads dim) -> part embed heads dim"),
        Row("attention.{q,k,v}.bias", "attn.c_attn.bias", "(part heads dim) -> part heads dim"),
        Row("attention.out.kernel", "attn.c_proj.weight", "(heads dim) embed -> heads dim embed"),
        Row("attention.out.bias", "attn.c_proj.bias"),
        Row("mlp_norm.{scale,bias}", "ln_2.{weight,bias}"),
        Row("mlp.up.{kernel,bias}", "mlp.c_fc.{weight,bias}"),
        Row("mlp.down.{kernel,bias}", "mlp.c_proj.{weight,bias}"),
    ),
    Ignore("*.attn.bias", "the causal mask"),
    Ignore("*.attn.masked_bias", "the value of a masked score"),
    optional_prefix="transformer.",
)


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the weight table and settings of MaxText's GPT-3 block."""
    less_one = Change(offset=-1.0)  # MaxText's norms multiply by 1 + scale.
    settings = maxtext_settings(shape, only_layer(shape, biased=True), "gpt3") | {"fused_qkv": True}
    return Table(
        MAXTEXT_ENDS,
        Row("final_norm.scale", "decoder.decoder_norm.scale", change=less_one),
        Row("final_norm.bias", "decoder.decoder_norm.bias"),
        Under(
            "layers.{n}",
            "decoder.layers_{n}",
            Row("{attention,mlp}_norm.scale", "{pre_self_attention,mlp.mlp_layer}_norm.scale", change=less_one),
            Row("{attention,mlp}_norm.bias", "{pre_self_attention,mlp.mlp_layer}_norm.bias"),
            Row("attention.{q,k,v}.kernel", "self_attention.qkv_proj.kernel", "embed part h d -> part embed h d"),
            Row("attention.{q,k,v}.bias", "self_attention.qkv_proj.bias"),
            Row("attention.out.{kernel,bias}", "self_attention.out.{kernel,bias}"),
            Row("mlp.up.{kernel,bias}", "mlp.wi.{kernel,bias}"),
            Row("mlp.down.{kernel,bias}", "mlp.wo.{kernel,bias}"),
        ),
        settings=settings,
    )


GGUF_WEIGHTS = Gguf(
    "gpt2",
    must=("norm.centered", "attention.bias", "mlp.bias", "mlp.gated", "decoder.learned_positions"),
    activation="gelu_new",
    fused=(
        Row("attention.{q,k,v}.kernel", "attn_qkv.weight", "(part heads dim) embed -> part embed heads dim"),
        Row("attention.{q,k,v}.bias", "attn_qkv.bias", "(part heads dim) -> part heads dim"),
    ),
)
FAMILY = Family("gpt2", read, Block, weights={"hf": HF_WEIGHTS, "maxtext": maxtext_weights, "gguf": GGUF_WEIGHTS})
