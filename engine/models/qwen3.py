"""Qwen3: a norm on each head of the queries and keys, and optionally a sliding window in the later layers."""

from dataclasses import replace
from functools import partial

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.attention import AttentionShape
from maxdeck.engine.layers.block import HF_LAYERS, LayerShape, PreNormBlock
from maxdeck.engine.layers.decoder import HF_ENDS, DecoderShape
from maxdeck.engine.layers.family import Family
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.maxtext import maxtext_table
from maxdeck.engine.layers.mlp import MlpShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.table import Table


def read_windows(hf: HfConfig) -> list[int | None]:
    count, first_windowed, width = (
        hf.get("num_hidden_layers"),
        hf.get("max_window_layers", 28),
        hf.get("sliding_window", None),
    )
    window = width if hf.get("use_sliding_window", False) else None
    kinds = hf.get("layer_types", [])
    if not kinds:
        return [window if index >= first_windowed else None for index in range(count)]
    windows = {"full_attention": None, "sliding_attention": window}
    if unknown := set(kinds) - set(windows):
        raise InputError(f"The model's config has the layer type {unknown.pop()!r}, which is not built.")
    return [windows[kinds[index % len(kinds)]] for index in range(count)]  # The count may have been overridden.


def read(hf: HfConfig) -> DecoderShape:
    norm = NormShape(hf.get("hidden_size"), hf.get("rms_norm_eps", 1e-6))
    attention = AttentionShape.read(hf, default_head_dim=128)
    attention = replace(attention, head_norm=replace(norm, size=attention.head_dim))
    mlp = MlpShape.read(hf)
    layers = tuple(LayerShape(replace(attention, window=window), mlp, norm) for window in read_windows(hf))
    return DecoderShape.read(hf, layers, norm)


HF_WEIGHTS = Table(HF_ENDS, HF_LAYERS, optional_prefix="model.")
MAXTEXT_WEIGHTS = partial(maxtext_table, decoder_block="qwen3", folds_query_scale=False)
FAMILY = Family("qwen3", read, PreNormBlock, weights={"hf": HF_WEIGHTS, "maxtext": MAXTEXT_WEIGHTS})
