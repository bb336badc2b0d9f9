"""MaxText's names and settings for the usual block, from which a family makes its table."""

from typing import Any

from maxdeck.engine.config.shape import llama_3_1_scaling
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.block import LayerShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.link import Change
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.layers.table import Ignore, Row, Table, Under

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}

MAXTEXT_ENDS = Under(
    "",
    "",
    Row("embed.table", "token_embedder.embedding"),
    Row("positions.table", "decoder.position_embedder.embedding"),
    Row("unembed.table", "decoder.logits_dense.kernel", "embed vocab -> vocab embed"),
    Ignore("*_encoder.*", "the part of a multimodal model that reads images or sound"),
)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"MaxText cannot run this model, which has {what}. Check the shape, or use another format.")


def only_layer(shape: DecoderShape, *, biased: bool = False) -> LayerShape:
    """The shape that all the layers have, if MaxText's block for the family can take it."""
    layer = shape.layers[0]
    assert isinstance(layer, LayerShape)
    _require(len(set(shape.layers)) == 1 and not layer.attention.window, "sliding windows or layers that differ")
    _require(layer.attention.bias == layer.mlp.bias == biased, "other biases than MaxText's block")
    _require(layer.attention.scale == layer.attention.head_dim**-0.5, "another scale on the attention scores")
    _require(layer.mlp.activation in _ACTIVATIONS, f"the activation {layer.mlp.activation}")
    return layer


def maxtext_settings(shape: DecoderShape, layer: LayerShape) -> dict[str, Any]:
    attention, mlp = layer.attention, layer.mlp
    settings = {
        "base_emb_dim": attention.width,
        "base_mlp_dim": mlp.hidden,
        "base_num_decoder_layers": len(shape.layers),
        "base_num_query_heads": attention.heads,
        "base_num_kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": shape.vocabulary,
        "mlp_activations": [_ACTIVATIONS[mlp.activation], *["linear"] * mlp.gated],
        "normalization_layer_epsilon": shape.norm.epsilon,
        "logits_via_embedding": shape.tied,
        "normalize_embedding_logits": False,
        "use_qk_norm": attention.head_norm is not None,
        "trainable_position_size": shape.learned_positions or -1,
    }
    if rotary := attention.rotary:
        kinds = {Rotary.of(attention.head_dim, rotary.base, llama_3_1_scaling()): "llama3.1"}
        kinds[Rotary.of(attention.head_dim, rotary.base, {})] = "default"
        _require(rotary in kinds and rotary.base.is_integer(), "a rotary scaling other than Llama 3.1's")
        settings |= {"rope_max_timescale": int(rotary.base), "rope_type": kinds[rotary]}
    return settings


def maxtext_table(shape: DecoderShape, decoder_block: str, *, folds_query_scale: bool) -> Table:
    """For a gated block with RMS norms. Some of MaxText's keep the attention's scale in the query kernel."""
    layer = only_layer(shape)
    settings = {"decoder_block": decoder_block, **maxtext_settings(shape, layer)}
    keys = Change(interleaved=settings["rope_type"] == "llama3.1")
    queries = Change(layer.attention.scale if folds_query_scale else 1.0, interleaved=keys.interleaved)
    return Table(
        MAXTEXT_ENDS,
        Row("final_norm.scale", "decoder.decoder_norm.scale"),
        Under(
            "layers.{n}",
            "decoder.layers_{n}",
            Row("{attention,mlp}_norm.scale", "{pre,post}_self_attention_layer_norm.scale"),
            Row("attention.q.kernel", "self_attention.query.kernel", change=queries),
            Row("attention.k.kernel", "self_attention.key.kernel", change=keys),
            Row("attention.{v,out}.kernel", "self_attention.{value,out}.kernel"),
            Row("attention.{q,k}_norm.scale", "self_attention.{query,key}_norm.scale", change=keys),
            Row("mlp.{gate,up,down}.kernel", "mlp.{wi_0,wi_1,wo}.kernel"),
        ),
        settings=settings,
    )
