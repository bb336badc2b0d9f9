"""Maps the shared layers to MaxText's parameter names and config keys. A family builds its table from these."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from maxdeck.engine.config.architecture import llama_3_1_scaling
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.block import LayerShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.rotary import Rotary, yarn_mscale
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import Entry, Ignore, Row, Table, Under

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu"}
AS_IT_IS = Change()
PLUS_ONE = Change(offset=1.0)

MAXTEXT_ENDS = Under(
    "",
    "",
    Row("embed.table", "token_embedder.embedding"),
    Row("positions.table", "decoder.position_embedder.embedding"),
    Row("unembed.table", "decoder.logits_dense.kernel", "embed vocab -> vocab embed"),
    Ignore("*_encoder.*", "the part of a multimodal model that reads images or sound"),
    Ignore("mtp_block.*", "MTP layers, whose inputs differ from those of maxdeck's"),
)
MAXTEXT_NORMS = Row("{attention,mlp}_norm.scale", "{pre,post}_self_attention_layer_norm.scale")
ROUTER_STATE = {"gate.bias": "MoEBiasVar", "tid2eid": "Tid2EidVar"}


def require(holds: Any, what: str) -> None:
    """Raises an InputError unless `holds`. `what` names the model's feature that MaxText lacks."""
    if not holds:
        raise InputError(f"MaxText cannot run this model, which has {what}. Check the shape, or use another format.")


def parts(shape: DecoderShape, kind: type) -> list[Any]:
    """Returns each layer's attention or MLP shape, where it is of this `kind`."""
    layers: Iterable[Any] = shape.layers
    return [part for layer in layers for part in (layer.attention, layer.mlp) if isinstance(part, kind)]


def common_value(values: Iterable[Any], what: str) -> Any:
    """Returns the value that all of `values` share, or None if there are none. It refuses values that differ."""
    found = set(values)
    require(len(found) < 2, f"layers that differ in {what}")
    return next(iter(found), None)


def require_pattern(found: Iterable[Any], period: int, what: str) -> None:
    """Requires that `found` is true for exactly the last layer of each period."""
    require(
        all(bool(x) == ((n + 1) % period == 0) for n, x in enumerate(found)), f"{what} other than every {period} layers"
    )


def local_and_global_of(shape: DecoderShape, period: int) -> tuple[Any, Rotary]:
    """Returns the local layers' attention and the global layers' RoPE. Each period must end with a global layer."""
    attentions = parts(shape, AttentionShape)
    require_pattern((x.window is None for x in attentions), period, "global attention")
    require(not attentions[0].bias, "biases")
    return attentions[0], attentions[:period][-1].rotary


def only_layer(shape: DecoderShape, *, biased: bool = False) -> LayerShape:
    """Returns the shape that all layers share, and refuses one that MaxText's standard block cannot run."""
    layer = shape.layers[0]
    assert isinstance(layer, LayerShape)
    require(len(set(shape.layers)) == 1 and not layer.attention.window, "sliding windows or layers that differ")
    require(layer.attention.bias == getattr(layer.mlp, "bias", False) == biased, "other biases than MaxText's block")
    require(layer.attention.scale == layer.attention.head_dim**-0.5, "another scale on the attention scores")
    return layer


def sizes(shape: DecoderShape, decoder_block: str, model_name: str = "") -> dict[str, Any]:
    """Returns MaxText's size settings, other than those of attention.

    Where MaxText branches on the model's name, `model_name` gives one, and these sizes override that model's.
    """
    experts = common_value(parts(shape, ExpertsShape), "their experts")
    mlp = min(parts(shape, MlpShape) or [experts.expert], key=lambda mlp: mlp.hidden)
    require(mlp.activation in _ACTIVATIONS, f"the activation {mlp.activation}")
    named = {"model_name": model_name, "override_model_config": True} if model_name else {}
    return named | {
        "decoder_block": decoder_block,
        "base_emb_dim": mlp.width,
        "base_mlp_dim": mlp.hidden,
        "base_num_decoder_layers": len(shape.layers),
        "vocab_size": shape.vocabulary,
        "mlp_activations": [_ACTIVATIONS[mlp.activation], "linear"] if mlp.gated else [_ACTIVATIONS[mlp.activation]],
        "normalization_layer_epsilon": shape.norm.epsilon,
        "logits_via_embedding": shape.tied,
        "normalize_embedding_logits": False,
        "trainable_position_size": shape.learned_positions or -1,
        **(expert_sizes(experts) if experts else {}),
    }


def expert_sizes(experts: ExpertsShape) -> dict[str, Any]:
    """Returns MaxText's settings for the numbers and size of the experts."""
    router = experts.router
    return {
        "num_experts": router.experts,
        "num_experts_per_tok": router.chosen,
        "base_moe_mlp_dim": experts.expert.hidden,
    }


def head_sizes(attention: AttentionShape) -> dict[str, Any]:
    """Returns MaxText's settings for the attention heads."""
    counts = {"base_num_query_heads": attention.heads, "base_num_kv_heads": attention.kv_heads}
    return counts | {"head_dim": attention.head_dim, "use_qk_norm": attention.head_norm is not None}


def rotary_base(rotary: Rotary, *kinds: str) -> int:
    """Returns `rope_theta` as an integer, and refuses a RoPE type outside `kinds`, by default the unscaled one."""
    require(
        rotary.kind in (kinds or ["default"]) and rotary.base.is_integer(),
        f"{rotary.kind} rotary of base {rotary.base:g}",
    )
    return int(rotary.base)


def usual_rotary(attention: AttentionShape) -> dict[str, Any]:
    """Returns MaxText's settings for plain RoPE or Llama 3.1's scaling, or none for a layer without RoPE."""
    rotary = attention.rotary
    if rotary is None:
        return {}
    kinds = {Rotary.of(attention.head_dim, rotary.base, llama_3_1_scaling()).frequencies: "llama3.1"}
    kinds[Rotary.of(attention.head_dim, rotary.base, {}).frequencies] = "default"
    require(rotary.frequencies in kinds and rotary.magnitude == 1, "a rotary scaling other than Llama 3.1's")
    return {"rope_max_timescale": rotary_base(rotary, rotary.kind), "rope_type": kinds[rotary.frequencies]}


def yarn(rotary: Rotary) -> dict[str, Any]:
    """Returns MaxText's settings for YaRN, which with a factor of 1 also express plain RoPE."""
    base = rotary_base(rotary, "yarn", "default")
    given = dict(rotary.parameters)
    factor = given.get("factor", 1.0)
    length = given.get("original_max_position_embeddings") or 4096
    fast = given.get("beta_fast") or 32
    slow = given.get("beta_slow") or 1
    require(all(float(x).is_integer() for x in (factor, fast, slow)), "a YaRN factor or beta that is no whole number")
    require(rotary.magnitude in (1, yarn_mscale(given)), "a YaRN magnitude of its own")
    settings = {"rope_type": "yarn", "rope_max_timescale": base, "rope_factor": int(factor), "beta_fast": int(fast)}
    settings |= {
        "beta_slow": int(slow),
        "rope_truncate": given.get("truncate", True),
        "rope_interleave": rotary.interleaved,
    }
    lengths = {"original_max_position_embeddings": length, "max_position_embeddings": int(length * factor)}
    return settings | lengths | {"rope_attention_scaling": rotary.magnitude != 1}


def maxtext_settings(shape: DecoderShape, layer: LayerShape, decoder_block: str) -> dict[str, Any]:
    """Returns MaxText's size, head and RoPE settings for a model whose layers are like `layer`."""
    return sizes(shape, decoder_block) | head_sizes(layer.attention) | usual_rotary(layer.attention)


def attention_rows(theirs: str = "self_attention", queries: Change = AS_IT_IS, keys: Change = AS_IT_IS) -> Under:
    """Returns the rows of an attention layer. Some MaxText blocks fold the attention scale into `queries`."""
    return Under(
        "attention",
        theirs,
        Row("q.{kernel,bias}", "query.{kernel,bias}", change=queries),
        Row("k.{kernel,bias}", "key.{kernel,bias}", change=keys),
        Row("{v,out}.kernel", "{value,out}.kernel"),
        Row("{v,out}.bias", "{value,out}.bias"),
        Row("{q,k}_norm.scale", "{query,key}_norm.scale", change=keys),
        Row("sinks", "sinks"),
    )


def mlp_rows(theirs: str = "mlp", ours: str = "mlp") -> Row:
    """Returns the row of a gated MLP."""
    return Row(
        f"{ours}.{{gate,up,down}}.kernel", f"{theirs}.{{wi_0,wi_1,wo}}.kernel", "inputs outputs -> inputs outputs"
    )


def expert_rows(theirs: str, ours: str = "mlp") -> Under:
    """Returns the rows of a router and its experts."""
    return Under(
        ours,
        theirs,
        Row("router.{kernel,bias,balancing_bias}", "gate.{kernel,bias,bias}"),
        Row("{gate,up,down}.kernel", "{wi_0,wi_1,wo}", "expert inputs outputs -> expert inputs outputs"),
        Row("{gate,up,down}.bias", "{wi_0,wi_1,wo}_bias"),
    )


def layers_table(
    settings: dict[str, Any], *rows: Entry | Under, outside: Iterable[Entry | Under] = (), **options: Any
) -> Table:
    """Returns a table with `rows` for each layer, the embeddings and final norm, and any rows `outside` the layers."""
    ends = MAXTEXT_ENDS, Row("final_norm.scale", "decoder.decoder_norm.scale"), *outside
    return Table(*ends, Under("layers.{n}", "decoder.layers_{n}", *rows), settings=settings, **options)


def maxtext_table(shape: DecoderShape, decoder_block: str, *, folds_query_scale: bool, experts: str = "") -> Table:
    """Returns the table of a model whose layers are all alike, with RMSNorm and no biases."""
    layer = only_layer(shape)
    settings = maxtext_settings(shape, layer, decoder_block)
    require(not experts or layer.mlp.router.normalized, "routing weights that do not add up to 1")
    keys = Change(interleaved=settings["rope_type"] == "llama3.1")
    queries = replace(keys, scale=layer.attention.scale if folds_query_scale else 1.0)
    mlp = expert_rows(experts) if experts else mlp_rows()
    return layers_table(settings, MAXTEXT_NORMS, attention_rows(queries=queries, keys=keys), mlp)


def scaled_embedding_table(
    shape: DecoderShape, settings: dict[str, Any], *rows: Entry | Under, scanning: Scanning
) -> Table:
    """Returns a Gemma-style table.

    MaxText stores the embedding times its scale and each norm plus its offset, and divides the logits to compensate.
    """
    require(shape.tied, "an untied output head")
    embedding = Row("embed.table", "token_embedder.embedding", change=Change(shape.embed_scale))
    norm = Row("final_norm.scale", "decoder.decoder_norm.scale", change=Change(offset=shape.norm.offset))
    settings = settings | {"normalize_embedding_logits": True, "final_logits_soft_cap": shape.logit_cap or 0.0}
    return Table(embedding, MAXTEXT_ENDS, norm, *rows, settings=settings, scanning=scanning)


def norms_around(suffix: str = "", change: Change = AS_IT_IS) -> Row:
    """Returns the row of the norms before and after both branches."""
    theirs = f"{{pre_self_attention,post_self_attention,pre_ffw,post_ffw}}_norm{suffix}.scale"
    return Row("{attention,attention_out,mlp,mlp_out}_norm.scale", theirs, change=change)
