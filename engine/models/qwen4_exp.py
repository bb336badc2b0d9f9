"""Defines Qwen3.8-Flash-Next's text model: Gated DeltaNet and sparse attention, on four gated residual streams.

Some layers first add hashed n-gram embeddings (Engram). The streams' own norms replace those of the branches.
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import jax
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.compressor import CompressorShape
from maxdeck.engine.layers.attention.indexer import IndexerShape
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.base import Build, Context
from maxdeck.engine.layers.block import Block, LayerShape, hf_layers
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.engram import Engram, EngramShape, primes_from
from maxdeck.engine.layers.gated_deltanet import DeltaShape
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.mlp import TRANSPOSED
from maxdeck.engine.layers.moe.experts import HF_EXPERTS, ExpertsShape
from maxdeck.engine.layers.norm import Norm, NormShape
from maxdeck.engine.models.common.family import Family
from maxdeck.engine.models.common.hybrid import hf_hybrid_attention, interleaved_mixers, read_gated_attention
from maxdeck.engine.weight_maps.hf_config import HfConfig
from maxdeck.engine.weight_maps.table import TO_HEADS, Constant, Row, Table, Under


@dataclass(frozen=True)
class GatedStreamsShape:
    """Describes a gated hyper-connection over `count` residual streams, whose gate has a low `rank`."""

    count: int
    rank: int
    norm: NormShape  # A group norm with one group per residual stream.
    writes: bool = True

    def make(self, build: Build) -> "GatedStreams":
        """Creates the module, without values."""
        return GatedStreams(self, build)


class GatedStreams(nnx.Module):
    """Reads each channel of each residual stream through its own gate. At the model's end it does not write back."""

    def __init__(self, shape: GatedStreamsShape, build: Build) -> None:
        streams = {"streams": shape.count, "embed": shape.norm.size // shape.count}
        rank = {"rank": shape.rank}
        self.count = shape.count
        self.norm = Norm(shape.norm, build)
        self.down = Linear(streams, rank, build)
        self.up = Linear(rank, streams, build)
        self.write = Linear(streams, {"targets": shape.count}, build) if shape.writes else None

    def __call__(self, x: Array) -> Any:
        normed = self.norm(x.reshape(*x.shape[:2], -1)).reshape(x.shape)
        read = (jax.nn.sigmoid(self.up(jax.nn.silu(self.down(normed) / self.count))) * normed).mean(2)
        if self.write is None:
            return read
        weights = 2 * jax.nn.sigmoid(self.write(normed) / self.count)
        return read, lambda y: x + weights[..., None] * y[:, :, None]


@dataclass(frozen=True)
class EngramLayer(LayerShape):
    """Describes a layer that may begin with an Engram."""

    engram: EngramShape | None
    table_files: int  # The number of tensors that the n-gram table is stored in.


class EngramBlock(Block):
    """Adds the layer's Engram, if it has one, to the residual streams before the standard block."""

    def __init__(self, shape: EngramLayer, build: Build) -> None:
        super().__init__(shape, build)
        self.engram = Engram(shape.engram, build) if shape.engram else None

    def __call__(self, x: Array, ctx: Context, cache: Any) -> tuple[Array, Any]:
        engram_cache, attention_cache = cache or (None, None)
        if self.engram is not None:
            update, engram_cache = self.engram(x, ctx, engram_cache)
            x += update
        x, attention_cache = super().__call__(x, ctx, attention_cache)
        return x, cache and (engram_cache, attention_cache)

    def cache_spec(self) -> Any:
        """Describes the caches of the Engram and of the attention."""
        return None if self.engram is None else self.engram.cache_spec(), super().cache_spec()


def odd_multipliers(seed: int, count: int, vocabulary: int) -> tuple[int, ...]:
    """Returns odd hash multipliers from SplitMix64, small enough that a product with a token id fits in 63 bits."""

    def drawn(n: int) -> int:  # It skips one draw.
        z = (seed + (n + 2) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    return tuple(drawn(n) % ((2**63 - 1) // vocabulary // 2) * 2 + 1 for n in range(count))


def read_engrams(hf: HfConfig, streams: GatedStreamsShape) -> dict[int, EngramShape]:
    """Returns the Engram shapes by layer index. The config counts layers from 1."""
    hf.assume(ngram_size=3, heads_per_ngram=8, ngram_vocab_size_base=20_000_000, ple_conv_kernel_size=4)
    hf.assume(make_ngram_vocab_size_divisible_by=128)
    longest = hf.get("ngram_size")
    width = hf.get("hidden_size")
    stop = hf.get("eos_token_id", None)
    heads = (longest - 1) * hf.get("heads_per_ngram")
    size = hf.size("ple_embed_dim", width)
    seed = hf.get("seed", 1234)
    primes = primes_from(hf.get("ngram_vocab_size_base"))
    multiple = hf.get("make_ngram_vocab_size_divisible_by")
    taps = hf.get("ple_conv_kernel_size")
    filler = stop[0] if isinstance(stop, list) and stop else stop
    engrams = {}
    if not all(type(layer) is int for layer in hf.get("ple_layer_ids", [])):
        raise InputError("The model's config should have only layer numbers in ple_layer_ids.")
    for order, layer in enumerate(sorted(set(hf.get("ple_layer_ids", [])))):
        if not isinstance(filler, int) or not heads or size % heads:
            raise InputError("N-gram embeddings need an eos_token_id, and a ple_embed_dim that their heads divide.")
        sizes = tuple(islice(primes, heads))
        multipliers = odd_multipliers(seed + 10007 * order, longest, hf.get("vocab_size"))
        rows = -(-sum(sizes) // multiple) * multiple
        engrams[layer - 1] = EngramShape(
            width, streams.count, multipliers, sizes, rows, size // heads, filler, taps, streams.norm
        )
    return engrams


def read_attention(hf: HfConfig, norm: NormShape) -> AttentionShape:
    """Reads the gated attention, with its indexer."""
    hf.require("indexer_kv_heads", 1)
    attention = read_gated_attention(hf, norm)
    size = hf.get("indexer_compress_ratio")
    keys = CompressorShape(norm.size, replace(norm, size=hf.get("indexer_head_dim")), attention.rotary, size)
    heads = hf.get("indexer_n_heads")
    count = hf.get("indexer_budget") // size
    return replace(
        attention, indexer=IndexerShape(norm.size, heads, count, keys, query_norm=keys.norm, weighs_heads=False)
    )


def read(hf: HfConfig) -> DecoderShape:
    """Reads the architecture of Qwen3.8-Flash-Next's text model from its config."""
    hf.assume(num_key_value_heads=2, full_attention_interval=4, split_ngram_parts=512)
    hf.ignore("number_of_conv_states")  # transformers derives it.
    norm = NormShape.read(hf, offset=1.0)
    count = hf.get("hc_count")
    experts = ExpertsShape.read_with_gated_shared(hf)
    streams = GatedStreamsShape(count, hf.get("hc_lowrank"), replace(norm, size=count * norm.size, groups=count))
    linear = DeltaShape.read(hf, gate_activation=hf.get("output_gate_type", hf.get("hidden_act", "silu")))
    mixers = interleaved_mixers(hf, linear, read_attention(hf, norm), hf.get("full_attention_interval"))
    engrams = read_engrams(hf, streams)
    files = hf.get("split_ngram_parts")
    layers = tuple(
        EngramLayer(mixer, experts, norm, engrams.get(n), files, norms_before=False, streams=streams)
        for n, mixer in enumerate(mixers)
    )
    return DecoderShape.read(hf, layers, norm, has_final_norm=False, readout=replace(streams, writes=False))


def _streams(ours: str, theirs: str) -> Under:
    return Under(
        ours,
        theirs,
        Row("norm.scale", "hc_norm.weight"),
        Row(
            "{down,write}.kernel",
            "{input_mix_weight_down,block_inject_weight}.weight",
            "out (streams embed) -> streams embed out",
        ),
        Row("up.kernel", "input_mix_weight_up.weight", "(streams embed) rank -> rank streams embed"),
    )


def _engram(index: int, shape: EngramShape, files: int) -> Under:
    return Under(
        f"layers.{index}.engram",
        f"model.layers.{index}.ple",
        Row("embed.table", "ple_embedding.ngram_embedding.shard_{e}.weight", pieces=files),
        Row("embed.table", "ple_embedding.ngram_embedding.weight"),
        Constant("ple_embedding.layer_multipliers", shape.multipliers),
        Constant("ple_embedding.ngram_heads_vocab_sizes", shape.table_sizes),
        Constant("ple_embedding.ngram_heads_offsets", shape.offsets),
        Row("{key,value}.kernel", "{key,value}_proj.weight", TRANSPOSED),
        Row("{key,query,conv}_norm.scale", "norm_{key,query,conv}.weight"),
        Row("conv.taps", "conv1d.weight", "channels 1 taps -> channels taps"),
    )


def hf_weights(shape: DecoderShape) -> Table:
    """Returns the Hugging Face weight table."""
    indexer = Under(
        "attention.indexer",
        "self_attn.indexer",
        Row("{q,keys.value}.kernel", "index_qk_proj.weight", f"{TO_HEADS}; {TRANSPOSED}", groups=1),
        Row("{q_norm,keys.norm}.scale", "{q,k}_layernorm.weight"),
    )
    streams = _streams("attention_streams", "attn_hyper_connection"), _streams("mlp_streams", "mlp_hyper_connection")
    layers = ((n, layer) for n, layer in enumerate(shape.layers) if isinstance(layer, EngramLayer))
    return Table(
        HF_ENDS,
        _streams("readout", "model.hyper_connection_mixer"),
        hf_layers(hf_hybrid_attention(), indexer, HF_EXPERTS, *streams),
        *(_engram(n, layer.engram, layer.table_files) for n, layer in layers if layer.engram),
        optional_prefix="model.",
    )


FAMILY = Family(
    "qwen4_exp_text", read, EngramBlock, weights={"hf": hf_weights}, module_names=((r".*\.shard_\d+\..*", ""),)
)
