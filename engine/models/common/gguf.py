"""Maps the shared layers to GGUF's tensor names and metadata, and checks what each llama.cpp architecture supports."""

from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention.self_attention import AttentionShape
from maxdeck.engine.layers.decoder import DecoderShape
from maxdeck.engine.layers.mlp import ACTIVATIONS, TRANSPOSED
from maxdeck.engine.layers.moe.experts import ExpertsShape
from maxdeck.engine.layers.rotary import Rotary
from maxdeck.engine.weight_maps.link import Change
from maxdeck.engine.weight_maps.table import FROM_HEADS, TO_HEADS, Row, Table, Under

ROPE_FREQS = "rope_freqs.weight"  # The only setting that is stored as a tensor: the divisor of each RoPE frequency.
_ALWAYS_SUPPORTED = ("decoder.tied", "decoder.init_std", "decoder.stored_predictor", "attention.rotary")


def _features(shape: Any) -> Iterator[tuple[str, Any]]:
    """Yields each option that is not at its default, so that a new one is refused until an architecture lists it."""
    for field in fields(shape):
        value = getattr(shape, field.name)
        if field.default is not MISSING and value != field.default:
            yield f"{type(shape).__name__.removesuffix('Shape').lower()}.{field.name}", value
        for part in dict.fromkeys(value) if isinstance(value, tuple) else [value]:
            yield from _features(part) if is_dataclass(part) and not isinstance(part, Rotary) else ()


@dataclass(frozen=True)
class Gguf:
    """Describes a llama.cpp architecture. A call returns a shape's weight table, whose settings are the metadata."""

    architecture: str
    may: tuple[str, ...] = ()  # The features that it supports.
    must: tuple[str, ...] = ()  # The features that it requires.
    activation: str = "silu"
    scalings: tuple[str, ...] = ("linear", "yarn")  # The RoPE scalings. `any` allows a divisor per frequency.
    interleaved: bool = False  # Its RoPE pairs adjacent elements.
    has_experts: bool = False  # It requires experts.
    heads_fill_width: bool = False  # It requires heads * head_dim = width.
    scales_by_width_at: int = 0  # With this many layers, it scales scores by (width / heads)^-0.5.
    fused: tuple[Row, ...] = ()  # These rows replace those of the queries, keys and values.

    def __call__(self, shape: DecoderShape) -> Table:
        features = dict(_features(shape))
        layers = list[Any](shape.layers)
        for name, value in features.items():
            shown = name if is_dataclass(value) else f"{name}={value}"
            self._require(name in (*_ALWAYS_SUPPORTED, *self.may, *self.must), shown)
        for name in self.must:
            self._require(name in features, f"no {name}")
        alike = {replace(x, attention=replace(x.attention, window=None, rotary=None)) for x in layers}
        self._require(len(alike) == 1, "layers that differ")
        attention = layers[0].attention
        mlp = layers[0].mlp
        router, mlp = (mlp.router, mlp.expert) if isinstance(mlp, ExpertsShape) else (None, mlp)
        self._require(router or not self.has_experts, "no experts")
        fills_width = attention.heads * attention.head_dim == attention.width
        self._require(fills_width or not self.heads_fill_width, "a head_dim other than the width over the heads")
        self._require(ACTIVATIONS[mlp.activation] is ACTIVATIONS[self.activation], f"the activation {mlp.activation}")
        settings = {
            "block_count": len(layers),
            "embedding_length": attention.width,
            "feed_forward_length": mlp.hidden,
            "expert_feed_forward_length": router and mlp.hidden,
            "expert_count": router and router.experts,
            "expert_used_count": router and router.chosen,
            "attention.head_count": attention.heads,
            "attention.head_count_kv": attention.kv_heads,
            "attention.key_length": attention.head_dim,
            "attention.value_length": attention.head_dim,
            f"attention.layer_norm{'' if shape.norm.centered else '_rms'}_epsilon": float(shape.norm.epsilon),
            "attn_logit_softcapping": attention.cap and float(attention.cap),
            "final_logit_softcapping": shape.logit_cap and float(shape.logit_cap),
        } | self._positions([layer.attention for layer in layers])
        settings = {name: value for name, value in settings.items() if value is not None}
        return Table(self._rows(shape, attention), settings={"general.architecture": self.architecture} | settings)

    def _require(self, holds: Any, what: str) -> None:
        if not holds:
            raise InputError(
                f"llama.cpp's {self.architecture} architecture cannot run this model, which has {what}. "
                "Use --to hf, and an engine that reads that."
            )

    def _positions(self, attentions: list[AttentionShape]) -> dict[str, Any]:
        """Returns the window and RoPE metadata. llama.cpp takes one window, and a global layer to end each period."""
        windows = [attention.window for attention in attentions]
        self._require(None in windows, "a window in every layer")  # It aborts on a cache that no layer uses.
        period = windows.index(None) + 1
        local = attentions[0]
        global_ = attentions[period - 1]
        expected = [local if (n + 1) % period else global_ for n in range(len(attentions))]
        self._require(attentions == expected, "windows in no regular pattern")
        settings = self._rotary(global_.rotary, global_.head_dim) if global_.rotary else {}
        if local.window and local.rotary:
            self._require(local.rotary.kind == "default", "a rotary scaling in layers with a window")
            settings["rope.freq_base_swa"] = local.rotary.base
        if local.window:
            settings |= {"attention.sliding_window": local.window, "attention.sliding_window_pattern": period}
        return settings

    def _rotary(self, rotary: Rotary, dim: int) -> dict[str, Any]:
        settings: dict[str, Any] = {"rope.dimension_count": dim, "rope.freq_base": rotary.base}
        theirs = Rotary.of(dim, rotary.base, {})
        given = dict(rotary.parameters)
        if rotary.kind in self.scalings:
            factor = float(given.get("factor", 1))
            length = given.get("original_max_position_embeddings", 0)
            scaling = {"type": rotary.kind, "factor": factor}
            settings |= {f"rope.scaling.{name}": value for name, value in scaling.items()}
            settings["rope.scaling.original_context_length"] = int(length) if rotary.kind == "yarn" else None
            theirs = Rotary.of(dim, rotary.base, {**scaling, "original_max_position_embeddings": length})
        elif theirs != rotary and "any" in self.scalings and np.count_nonzero(rotary.frequencies) == dim // 2:
            settings[ROPE_FREQS] = np.divide(theirs.frequencies, rotary.frequencies).astype(np.float32)
            theirs = replace(theirs, frequencies=rotary.frequencies)
        self._require(theirs == rotary, f"these rotary settings: {given}")
        return settings

    def _rows(self, shape: DecoderShape, attention: AttentionShape) -> Under:
        """Returns the rows. llama.cpp's attention scale is fixed, so any difference is folded into the queries."""
        by_width = len(shape.layers) == self.scales_by_width_at
        ratio = attention.scale / (attention.width // attention.heads if by_width else attention.head_dim) ** -0.5
        self._require(ratio == 1 or not self.fused, "another scale on the attention scores")
        norm = Change(offset=shape.norm.offset)
        keys = Change(interleaved=self.interleaved)
        queries = keys if attention.head_norm else replace(keys, scale=ratio)
        projections = (
            Row(f"attention.{part}.{ours}", f"attn_{part}.{theirs}", axes, change=change)
            for part, change in (("q", queries), ("k", keys), ("v", Change()))
            for ours, theirs, axes in (("kernel", "weight", TO_HEADS), ("bias", "bias", "(heads dim) -> heads dim"))
        )
        layer = (
            *(self.fused or projections),
            Row("attention.out.kernel", "attn_output.weight", FROM_HEADS),
            Row("attention.out.bias", "attn_output.bias"),
            Row("attention.q_norm.scale", "attn_q_norm.weight", change=Change(ratio, ratio * norm.offset)),
            Row("attention.k_norm.scale", "attn_k_norm.weight", change=norm),
            Row("{attention,mlp}_norm.scale", "{attn,ffn}_norm.weight", change=norm),
            Row("{attention,mlp}_norm.bias", "{attn,ffn}_norm.bias"),
            Row("{attention,mlp}_out_norm.scale", "post_{attention,ffw}_norm.weight", change=norm),
            Row("mlp.{gate,up,down}.kernel", "ffn_{gate,up,down}.weight", TRANSPOSED),
            Row("mlp.{gate,up,down}.bias", "ffn_{gate,up,down}.bias"),
            Row("mlp.{gate,up,down}.kernel", "ffn_{gate,up,down}_exps.weight", "expert out in -> expert in out"),
            Row("mlp.router.kernel", "ffn_gate_inp.weight", TRANSPOSED),
        )
        return Under(
            "",
            "",
            Row("{embed,positions,unembed}.table", "{token_embd,position_embd,output}.weight"),
            Row("final_norm.scale", "output_norm.weight", change=norm),
            Row("final_norm.bias", "output_norm.bias"),
            Under("layers.{n}", "blk.{n}", *layer),
        )
