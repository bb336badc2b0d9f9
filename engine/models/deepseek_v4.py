"""Defines DeepSeek V4: a sliding window plus compressed attention, hyper-connections, and early hash routing.

One vector per token is every head's key and value. In compressed sparse attention (CSA) an indexer selects among
lightly compressed entries. In heavily compressed attention (HCA) a query attends to all entries.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import Scanning
from maxdeck.engine.layers.attention.compressor import Compressor, CompressorShape, Entries
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher, KeysAndValues, require_even_split
from maxdeck.engine.layers.attention.indexer import CandidateKeys, Indexer, IndexerShape, Selection, selected_attention
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.block import Block, LayerShape, hf_layers
from maxdeck.engine.layers.cache import KeyValueCache, KeyValueSpec
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.hyper_connections import (
    MAXTEXT_BIAS,
    MAXTEXT_KERNEL,
    HyperConnectionShape,
    ReadoutShape,
    hf_hyper_connection,
    maxtext_hyper_connection,
)
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED, hf_mlp
from maxdeck.engine.layers.moe.experts import ExpertsShape, hf_fused_experts, hf_single_experts
from maxdeck.engine.layers.moe.router import RouterShape
from maxdeck.engine.layers.norm import Norm, NormShape, rms_normalized
from maxdeck.engine.layers.rotary import LOCAL, Rotary
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.maxtext import (
    MAXTEXT_NORMS,
    ROUTER_STATE,
    common_value,
    expert_rows,
    layers_table,
    mlp_rows,
    require,
    rotary_base,
    sizes,
)
from maxdeck.engine.plan.manifest import Cost
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Table, Under, beside
from maxdeck.kernels.sparse_attention import TokenPositions

CSA = "compressed_sparse_attention"
HCA = "heavily_compressed_attention"


@dataclass(frozen=True)
class CompressedShape:
    """Describes an attention layer. It is CSA with an indexer, HCA with only a compressor, or else a plain window."""

    width: int
    heads: int
    head_dim: int
    query_rank: int
    out_groups: int
    out_rank: int
    window: int
    scale: float
    rotary: Rotary
    epsilon: float
    compressor: CompressorShape | None = None
    indexer: IndexerShape | None = None

    def make(self, build: Build) -> "CompressedAttention":
        """Creates the layer, without values."""
        return CompressedAttention(self, build)


class CompressedAttention(nnx.Module):
    """Attends to a sliding window of tokens and to compressed entries, with a grouped low-rank output projection."""

    def __init__(self, shape: CompressedShape, build: Build) -> None:
        require_even_split(shape.heads, build)
        self.shape = shape
        self.build = build
        embed = {"embed": shape.width}
        rank = {"rank": shape.query_rank}
        self.q_down = Linear(embed, rank, build, name="query_proj")
        self.q = Linear(rank, {"heads": shape.heads, "dim": shape.head_dim}, build, name="query_proj")
        self.kv = Linear(embed, {"dim": shape.head_dim}, build, name="key_proj")
        self.q_norm = Norm(NormShape(shape.query_rank, shape.epsilon), build)
        self.kv_norm = Norm(NormShape(shape.head_dim, shape.epsilon), build)
        groups = {"heads": shape.out_groups}
        narrow = {"rank": shape.out_rank}
        self.out_down = Linear({**groups, "dim": shape.heads * shape.head_dim // shape.out_groups}, narrow, build)
        self.out = Linear({**groups, **narrow}, embed, build, name="out_proj")
        self.sinks = build.weight("bias", 0.0, heads=shape.heads)
        self.compressor = Compressor(shape.compressor, build) if shape.compressor else None
        self.indexer = Indexer(shape.indexer, build) if shape.indexer else None

    @jax.named_scope("attention")
    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        shape = self.shape
        window, entry_cache, index_cache = cache or (None, None, None)
        queries = self.q_norm(self.q_down(x))
        sinks = self.sinks[...].astype(jnp.float32)
        q = shape.rotary(rms_normalized(self.q(queries), shape.epsilon).astype(x.dtype), ctx.positions)
        kv = shape.rotary(self.kv_norm(self.kv(x))[:, :, None], ctx.positions)
        seen: KeysAndValues = (kv, kv)
        if window is not None:
            seen = window = window.appended(kv, None, ctx.real_positions)
        if self.compressor is None:
            output = AttentionDispatcher(self.build, shape.scale, shape.window)(q, seen, ctx, sinks)
        else:
            entries, entry_cache = self.compressor(x, ctx, entry_cache)
            selection = Selection(None, entries.places)
            if self.indexer is not None:
                selection, index_cache = self.indexer(x, queries, ctx, index_cache)
            keys_for = partial(self._keys, seen, entries, ctx)
            block = self.build.attention_block
            output = selected_attention(q, keys_for, selection, ctx, sinks, scale=shape.scale, block=block)
        # The values are the keys, and so had RoPE applied. Rotate the result back.
        grouped = shape.rotary(output, -ctx.positions).reshape(*x.shape[:2], shape.out_groups, -1)
        out = self.out(self.out_down.einsum("blgd,gdr->blgr", grouped))
        return out, cache and (window, entry_cache, index_cache)

    def _keys(
        self, seen: KeysAndValues, entries: Entries, ctx: Context, queries: TokenPositions, start: Array
    ) -> CandidateKeys:
        """Returns the keys for a block of queries: the tokens in its window, followed by all the entries."""
        window = self.shape.window
        count = queries.positions.shape[1]

        def near(x: Array, fill: int) -> Array:
            padded = jnp.pad(x, [(0, 0), (window - 1, count)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
            return jax.lax.dynamic_slice_in_dim(padded, start, count + window - 1, 1)

        if isinstance(seen, KeyValueCache):
            keys, _, positions = seen.rows()
            tokens = keys[:, 0]
            places = TokenPositions(positions, jnp.ones_like(positions))
        else:
            tokens = near(seen[0][:, :, 0], 0)
            places = TokenPositions(near(ctx.real_positions, -1), near(ctx.segments, 0))
        kv = jnp.concatenate([tokens, entries.values], 1)[:, None]
        mask = jnp.concatenate([queries.sees(places, window), queries.sees(entries.places)], -1)
        ids = jnp.maximum(jnp.arange(kv.shape[2]) - tokens.shape[1], -1)
        return CandidateKeys(kv, kv, mask, jnp.broadcast_to(ids, (len(kv), len(ids))))

    def cache_spec(self) -> Any:
        """Describes the caches of the window, the compressor and the indexer."""
        window = KeyValueSpec(1, self.shape.head_dim, self.build.dtype, has_values=False, window=self.shape.window)
        return window, *(None if part is None else part.cache_spec() for part in (self.compressor, self.indexer))

    def cost(self) -> list[Cost]:
        """Returns the costs of attending to the window and to the entries, without the projections."""
        shape = self.shape
        size = self.shape.heads * self.shape.head_dim
        costs = [Cost(flops_per_key=4 * size, window=shape.window, saved_activations=3 * size, cached=shape.head_dim)]
        if shape.compressor:
            reach = shape.indexer.reach if shape.indexer else None
            costs.append(Cost(flops_per_key=4 * size // shape.compressor.size, window=reach))
        return costs


def read_rotaries(hf: HfConfig, dim: int) -> list[Rotary]:
    """Returns the RoPE of the layers without compressed entries, and of those with them.

    In the published spelling of the config, only the second is scaled.
    """
    hf.assume(compress_rope_theta=160000.0)
    share = hf.get("partial_rotary_factor", hf.get("qk_rope_head_dim", dim // 8) / dim)
    if "main" not in hf.get("rope_parameters", {}):
        scaling = hf.get("rope_parameters", {}) | hf.get("rope_scaling", {})
        unscaled = {"rope_type": "default", "partial_rotary_factor": share}
        kind = {"rope_type": scaling.get("rope_type", scaling.get("type", "default"))}
        kept = {"attention_factor": 1.0} if kind["rope_type"] == "yarn" else {}
        compress = unscaled | kept | scaling | kind | {"rope_theta": hf.number("compress_rope_theta")}
        main = unscaled | {"rope_theta": hf.get("rope_theta", 1e4)}
        hf.settle(rope_parameters={"main": main, "compress": compress}, rope_scaling=None)
    hf.ignore("compress_rope_theta")
    return [Rotary.read(hf, dim, kind, interleaved=True, at_end=True) for kind in ("main", "compress")]


def read_attentions(hf: HfConfig, norm: NormShape) -> list[CompressedShape]:
    """Returns each layer's attention, from `layer_types` or `compress_ratios`."""
    heads = hf.get("num_attention_heads")
    dim = hf.get("head_dim")
    groups = hf.get("o_groups")
    if heads * dim % groups:
        raise InputError(f"o_groups={groups} must divide the total size of {heads} heads of size {dim}.")
    near, compressed_rotary = read_rotaries(hf, dim)
    sizes = hf.get("q_lora_rank"), groups, hf.get("o_lora_rank"), hf.get("sliding_window")
    plain = CompressedShape(norm.size, heads, dim, *sizes, dim**-0.5, near, norm.epsilon)
    rates = HfConfig({CSA: 4, HCA: 128} | hf.get("compress_rates", {}))
    hca = CompressorShape(
        norm.size, replace(norm, size=dim), compressed_rotary, hf.size("compress_rate_hca", rates.get(HCA)), gated=True
    )
    csa = replace(hca, size=hf.size("compress_rate_csa", rates.get(CSA)), overlaps=True)
    indexer = IndexerShape.read(hf, replace(csa, norm=replace(norm, size=hf.get("index_head_dim"))))
    by_kind = {LOCAL: plain, HCA: replace(plain, rotary=compressed_rotary, compressor=hca)}
    by_kind[CSA] = replace(plain, rotary=compressed_rotary, compressor=csa, indexer=indexer)
    by_ratio = {0: LOCAL, 4: CSA, 128: HCA}
    ratios = hf.per_layer("compress_ratios", lambda n: 4 if n > 2 and n % 2 else 128, by_ratio)
    return [by_kind[kind] for kind in hf.per_layer("layer_types", lambda n: by_ratio[ratios[n]], by_kind)]


_FIXED: dict[str, Any] = {"num_key_value_heads": 1, "n_shared_experts": 1, "norm_topk_prob": True}
_FIXED |= {"attention_bias": False, "mlp_bias": False, "topk_method": "noaux_tc"}


def read(hf: HfConfig) -> DecoderShape:
    """Reads DeepSeek V4's architecture from its config."""
    hf.assume(routed_scaling_factor=1.5, swiglu_limit=10.0, n_shared_experts=1, sliding_window=128)
    hf.assume(num_nextn_predict_layers=1)
    for name, built in _FIXED.items():
        hf.require(name, built)
    hf.ignore("expert_dtype")
    norm = NormShape.read(hf)
    streams = HyperConnectionShape.read(hf)
    first = hf.get("num_hash_layers", 3)
    router = RouterShape.read(
        hf, score=hf.get("scoring_func", "sqrtsoftplus"), scale=hf.number("routed_scaling_factor")
    )
    routers = {
        "moe": replace(router, balancing_bias=True),
        "hash_moe": replace(router, hashed_vocabulary=hf.get("vocab_size")),
    }
    kinds = hf.per_layer("mlp_layer_types", lambda n: "hash_moe" if n < first else "moe", routers)
    mlps = (ExpertsShape.read(hf, routers[kind], limit=hf.number("swiglu_limit")) for kind in kinds)
    layers = tuple(
        LayerShape(*parts, norm, streams=streams) for parts in zip(read_attentions(hf, norm), mlps, strict=True)
    )
    return DecoderShape.read(hf, layers, norm, readout=ReadoutShape(streams))


def _compressor(ours: str, theirs: str) -> Under:
    matrices = Row("{value,gate}.kernel", "{wkv,wgate}.weight", TRANSPOSED)
    return Under(ours, theirs, matrices, Row("{gate_bias,norm.scale}", "{ape,norm.weight}"))


_ATTENTION = Under(
    "attention",
    "attn",
    Row("{q_down,kv,indexer.head_weights}.kernel", "{wq_a,wkv,indexer.weights_proj}.weight", TRANSPOSED),
    Row("{q,indexer.q}.kernel", "{wq_b,indexer.wq_b}.weight", TO_HEADS),
    Row("{q_norm.scale,sinks}", "{q_norm.weight,attn_sink}"),
    Row("kv_norm.scale", "norm.weight", also=("kv_norm.weight",)),
    Row("out_down.kernel", "wo_a.weight", "(groups rank) dim -> groups dim rank"),
    Row("out.kernel", "wo_b.weight", FROM_HEADS),
    _compressor("compressor", "compressor"),
    _compressor("indexer.keys", "indexer.compressor"),
)
_EXPERTS = Under(
    "mlp",
    "ffn",
    Row("router.kernel", "gate.weight", TRANSPOSED),
    Row("router.{balancing_bias,table}", "gate.{bias,tid2eid}"),
    hf_single_experts("{w1,w3,w2}"),
    hf_fused_experts(),
    hf_mlp("shared", "shared_experts", "{w1,w3,w2}"),
)
HF_WEIGHTS = Table(  # The names that transformers saves come first, and then the published ones.
    Row("embed.table", "model.embed_tokens.weight", also=("embed.weight",)),
    Row("unembed.table", "head.weight"),
    HF_ENDS,
    hf_hyper_connection("readout", "model.hc_head.hc_"),
    hf_hyper_connection("readout", "hc_head_"),
    hf_layers(
        _ATTENTION,
        _EXPERTS,
        Row("{attention,mlp}_norm.scale", "{attn,ffn}_norm.weight"),
        hf_hyper_connection("attention_streams", "hc_attn_"),
        hf_hyper_connection("mlp_streams", "hc_ffn_"),
    ),
    optional_prefix="model.",
)


def exported_config(config: Architecture) -> Architecture:
    """Removes two keys that transformers would mistake for other settings."""
    return {name: value for name, value in config.items() if name not in ("rope_scaling", "intermediate_size")}


def _maxtext_compressor(ours: str, theirs: str, beside_weight: str) -> Under:
    matrices = Row(f"{ours}.{{value,gate}}.kernel", f"{theirs}.{{kv,gate}}_proj.kernel")
    return beside(
        beside_weight, matrices, Row(f"{ours}.{{gate_bias,norm.scale}}", f"{theirs}.{{position_bias,kv_norm.scale}}")
    )


_MAXTEXT_ATTENTION = Under(
    "attention",
    "self_attention",
    Row("{q_down,q,out_down}.kernel", "{wq_a,wq_b,o_a_proj}.kernel"),
    Row("kv.kernel", "wkv.kernel", "embed 1 dim -> embed dim"),
    Row("out.kernel", "o_b_proj.kernel", "(groups rank) embed -> groups rank embed"),
    Row("{q_norm.scale,kv_norm.scale,sinks}", "{q_norm.scale,kv_norm.scale,sinks}"),
    Row("indexer.q.kernel", "csa_compressor.indexer.q_proj.kernel", "rank (heads dim) -> rank heads dim"),
    Row("indexer.head_weights.kernel", "csa_compressor.indexer.weights_proj.kernel"),
    _maxtext_compressor("indexer.keys", "csa_compressor.indexer", "indexer.q.kernel"),
    _maxtext_compressor("compressor", "csa_compressor", "indexer.q.kernel"),
    _maxtext_compressor("compressor", "hca_compressor", ""),
)


def _maxtext_attention(attentions: list[CompressedShape]) -> dict[str, Any]:
    first = attentions[0]
    indexer = common_value((x.indexer for x in attentions if x.indexer), "their indexers")
    ratios = [x.compressor.size if x.compressor else 0 for x in attentions]
    is_csa = [x.indexer is not None for x in attentions]
    require(
        [n == 4 for n in ratios] == is_csa and not {1, 2, 3} & {*ratios},
        "compression ratios other than 4 with an indexer and above 4 without",
    )
    settings = {"base_num_query_heads": first.heads, "base_num_kv_heads": 1, "head_dim": first.head_dim}
    settings |= {"q_lora_rank": first.query_rank, "o_groups": first.out_groups, "o_lora_rank": first.out_rank}
    settings |= {"sliding_window_size": first.window, "qk_rope_head_dim": 2 * len(first.rotary.frequencies)}
    for attention in attentions:
        key = "compressed_rope_max_timescale" if attention.compressor else "rope_max_timescale"
        settings[key] = rotary_base(attention.rotary)
    if indexer:
        settings |= {"indexer_n_heads": indexer.heads, "indexer_head_dim": indexer.keys.norm.size}
        settings |= {"indexer_topk": indexer.count}
    return settings | {"compress_ratios": ratios}


def maxtext_weights(shape: DecoderShape) -> Table:
    """Returns the MaxText weight table and settings."""
    layers: Any = shape.layers
    streams = layers[0].streams
    experts = layers[-1].mlp
    hashed = [bool(layer.mlp.router.hashed_vocabulary) for layer in layers]
    require(hashed == sorted(hashed, reverse=True), "a layer routed by hash after one that is not")
    require(streams.epsilon == streams.norm_epsilon == 1e-6, "an hc_eps or rms_norm_eps other than 1e-6")
    alike = tuple(replace(layer, mlp=experts) for layer in layers)
    settings = sizes(replace(shape, layers=alike), "deepseek4", "deepseek4-284b")
    settings |= _maxtext_attention([layer.attention for layer in layers])
    settings |= {"first_num_hash_layers": sum(hashed), "mlp_activations_limit": experts.expert.limit}
    settings |= {"routed_scaling_factor": experts.router.scale, "routed_score_func": experts.router.score}
    settings |= {"mhc_expansion_rate": streams.count, "sinkhorn_iterations": streams.iterations}
    settings |= {"enable_mhc_lite": streams.mixing == "permutations"}
    readout = Row("kernel", "hc_fn", MAXTEXT_KERNEL), Row("bias", "hc_base", MAXTEXT_BIAS), Row("scale", "hc_scale")
    return layers_table(
        settings,
        MAXTEXT_NORMS,
        _MAXTEXT_ATTENTION,
        Row("mlp.router.table", "mlp.MoeBlock_0.tid2eid"),
        expert_rows("mlp.MoeBlock_0"),
        mlp_rows("mlp.shared_experts", "mlp.shared"),
        *(maxtext_hyper_connection(f"{branch}_streams", f"mhc_{branch}", streams) for branch in ("attention", "mlp")),
        outside=[Under("readout.reads", "decoder.hc_head", *readout)],
        scanning=Scanning(member=None),
        collections=ROUTER_STATE,
    )


MODULE_NAMES = (
    (r"^head\.", "lm_head."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.indexer\.compressor\.", ".compressor.indexer."),
    (r"\.self_attn\.indexer\.weights_proj\.", ".self_attn.compressor.indexer.scorer.weights_proj."),
    (r"\.indexer\.wq_b\.", ".compressor.indexer.q_b_proj."),
    (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
    (r"(self_attn|compressor|indexer)\.norm\.", r"\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.attn_sink", ".sinks"),
    (r"\.ape$", ".position_bias"),
    (r"\.gate\.bias", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
)
FAMILY = Family(
    "deepseek_v4",
    read,
    Block,
    {"hf": HF_WEIGHTS, "maxtext": maxtext_weights},
    exported_config,
    module_names=MODULE_NAMES,
)
