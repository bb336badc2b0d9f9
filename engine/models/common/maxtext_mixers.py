"""Maps DeepSeek-style MLA models and hybrid Gated DeltaNet models to MaxText's parameter names and config keys."""

from typing import Any

from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.mla import LatentShape
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    ROUTER_STATE,
    common_value,
    expert_rows,
    head_sizes,
    layers_table,
    mlp_rows,
    parts,
    require,
    require_pattern,
    rotary_base,
    sizes,
    yarn,
)
from maxdeck.engine.weight_maps.table import Row, Table, Under, beside

_LATENT = Under(
    "attention",
    "self_attention",
    Row("{q_down,kv_down,kv,out}.kernel", "{wq_a,wkv_a,wkv_b,out}.kernel"),
    Row("q.kernel", "wq_b.kernel", beside="q_down.kernel"),
    Row("q.kernel", "query.kernel"),
    Row("{q,kv}_norm.scale", "{q,kv}_norm.scale"),
    Row("indexer.{q,keys.value,head_weights}.kernel", "indexer.{wq_b,wk,weights_proj}.kernel"),
    Row("indexer.keys.norm.{scale,bias}", "indexer.k_norm.{scale,bias}"),
)


def _latent_settings(attention: LatentShape, epsilon: float) -> dict[str, Any]:
    require(attention.rotary and attention.rotary.magnitude == 1, "a YaRN mscale other than its mscale_all_dim")
    require(not attention.bias and attention.epsilon == epsilon, "biases, or latent norms with an epsilon of their own")
    assert attention.rotary
    heads = {"base_num_query_heads": attention.heads, "base_num_kv_heads": attention.heads}
    indexer = attention.indexer
    settings = {"attention_type": "mla", "q_lora_rank": attention.query_rank or 0, "kv_lora_rank": attention.rank}
    settings |= {"qk_nope_head_dim": attention.plain_dim, "qk_rope_head_dim": attention.rotary_dim}
    settings |= {
        "v_head_dim": attention.value_dim,
        "mscale": dict(attention.rotary.parameters).get("mscale_all_dim", 0),
    }
    if indexer:
        settings |= {"use_indexer": True, "indexer_n_heads": indexer.heads, "indexer_topk": indexer.count}
        settings |= {"indexer_head_dim": indexer.keys.norm.size, "indexer_sparse_training": True}
    return heads | settings | yarn(attention.rotary)


def latent_table(shape: DecoderShape, decoder_block: str, model_name: str) -> Table:
    """Returns the MaxText table of a model with MLA, whose dense layers are followed by MoE layers."""
    layers: Any = shape.layers
    dense = len(parts(shape, MlpShape))
    experts = common_value(parts(shape, ExpertsShape), "their experts")
    require(
        0 < dense < len(layers) and isinstance(layers[dense - 1].mlp, MlpShape),
        "a layer order other than dense layers followed by experts",
    )
    router = experts.router
    is_grouped = experts.router.groups_chosen < experts.router.groups
    require(experts.shared and router.normalized == (router.score == "sigmoid"), "another router, or no shared expert")
    require(not is_grouped or router.balancing_bias, "softmax routing by groups")
    settings = sizes(shape, decoder_block, model_name) | _latent_settings(layers[0].attention, shape.norm.epsilon)
    settings |= {"first_num_dense_layers": dense, "shared_experts": experts.shared.hidden // experts.expert.hidden}
    settings |= {
        "routed_scaling_factor": router.scale,
        "routed_score_func": router.score,
        "routed_bias": router.balancing_bias,
    }
    settings |= {"n_routing_groups": router.groups, "topk_routing_group": router.groups_chosen} if is_grouped else {}
    block = "DeepSeekMoeBlock_0"
    mlps = mlp_rows(), expert_rows(f"{block}.MoeBlock_0"), mlp_rows(f"{block}.shared_experts", "mlp.shared")
    scanning = Scanning(dense_layers=dense)
    return layers_table(settings, MAXTEXT_NORMS, _LATENT, *mlps, scanning=scanning, collections=ROUTER_STATE)


def hybrid_table(shape: DecoderShape, decoder_block: str, model_name: str, member: str | None) -> Table:
    """Returns the MaxText table of a hybrid Gated DeltaNet model with experts.

    `member` is the prefix of the layers' names in MaxText's scanned blocks, or None to write them unscanned.
    """
    layers: Any = shape.layers
    linear, full = (common_value(parts(shape, kind), "their attention") for kind in (DeltaShape, AttentionShape))
    require(
        linear and full and not full.bias and linear.activation == "silu", "other attention than MaxText's two kinds"
    )
    require(not shape.readout, "hyper-connections in this family")
    period = 1 + [layer.attention for layer in layers].index(full)
    require_pattern((layer.attention == full for layer in layers), period, "full attention")
    experts = common_value((layer.mlp for layer in layers), "their MLPs")
    require(
        isinstance(experts, ExpertsShape) and experts.router.normalized,
        "dense MLPs, or weights that do not add up to 1",
    )
    require(experts.shared.hidden == experts.expert.hidden, "a shared expert of another size than the others")
    settings = sizes(shape, decoder_block, model_name) | head_sizes(full) | {"use_qk_norm": False, "use_mrope": False}
    settings |= {"rope_max_timescale": rotary_base(full.rotary), "inhomogeneous_layer_cycle_interval": period}
    settings |= {
        "partial_rotary_factor": 2 * len(full.rotary.frequencies) / full.head_dim,
        "gdn_conv_kernel_dim": linear.taps,
    }
    settings |= {"gdn_num_key_heads": linear.key_heads, "gdn_num_value_heads": linear.value_heads}
    settings |= {"gdn_key_head_dim": linear.key_dim, "gdn_value_head_dim": linear.value_dim}
    by_key_head: dict[str, Any] = {"groups": linear.key_heads, "along": 1}
    delta = beside(
        "log_rate",
        Row("{q,k,v,gate}.kernel", "in_proj_qkvz.kernel", "embed (heads dim) -> embed heads dim", **by_key_head),
        Row("{strength,decay}.kernel", "in_proj_ba.kernel", **by_key_head),
        Row("{q,k,v}_conv.taps", "conv1d.kernel", "taps 1 (heads dim) -> heads dim taps", groups=1, along=2),
        Row("{log_rate,decay_bias,norm.scale}", "{A_log,dt_bias,norm.rms_norm.scale}"),
        Row("out.kernel", "out_proj.kernel", "(heads dim) embed -> heads dim embed"),
    )
    gated = (
        Row("{q,gate}.kernel", "query.kernel", "embed heads (part dim) -> part embed heads dim"),
        Row("{k,v}.kernel", "{key,value}.kernel"),
        Row("{q,k}_norm.scale", "{query,key}_norm.scale"),
        Row("out.kernel", "out.kernel", "(heads dim) embed -> heads dim embed"),
    )
    return layers_table(
        settings,
        Under("attention", "attention", delta),
        Under("attention", "attention.attention", *gated),
        expert_rows("mlp.routed_experts"),
        mlp_rows("mlp.shared_expert", "mlp.shared"),
        Row("mlp.shared_gate.kernel", "mlp.shared_expert_gate.kernel"),
        Row("{attention,mlp}_norm.scale", "{input,post_attention}_layernorm.scale"),
        scanning=Scanning(period, member),
    )
