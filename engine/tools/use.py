"""A stored model, ready for `generate` and `score`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from maxdeck.engine.checkpoints.restore import load_weights
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.tokenizers import Tokenizer, load_tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import Arrays, ArraySpec, array_specs
from maxdeck.engine.parallel.layout import Layout
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.sharding import read_rules
from maxdeck.engine.tools.choices import make_build, with_tried_attention
from maxdeck.engine.tools.source import find_source
from maxdeck.kernels.low_precision import packed_weight


@dataclass(frozen=True)
class Loaded:
    model: Decoder
    arrays: Arrays
    stop_ids: list[int]


def load_model(config: Config, devices: Sequence[jax.Device]) -> Loaded:
    layout = Layout(make_mesh(config.hardware, devices), read_rules(config.parallel))
    dtype = config.compute.dtype or ("float32" if layout.platform == "cpu" else "bfloat16")
    source, typed = find_source(config), config.updated(dtype=dtype, weight_dtype=config.compute.weight_dtype or dtype)
    stored, blueprint = source.stored, source.blueprint
    model = blueprint.build(with_tried_attention(make_build(typed, layout, max_segments=1), blueprint))

    def packed(array: jax.Array, spec: ArraySpec) -> jax.Array:
        form = config.compute.weight_quantization
        return packed_weight(array, spec.matrix_axes[0], form) if form and spec.role == "matrix" else array

    return Loaded(model, load_weights(stored, blueprint, array_specs(model), finish=packed), stored.stop_ids())


def matmul_precision(config: Config) -> AbstractContextManager[None]:
    return jax.default_matmul_precision(config.compute.matmul_precision)


def tokenize_rows(config: Config, rows: Sequence[tuple[str, Any]]) -> tuple[list[list[int]], Tokenizer | None]:
    """Each row is where it came from, and its text or ids."""
    tokenizer = load_tokenizer(config, stored_model(config, config.model.load_parameters_path))
    tokenized = []
    for where, content in rows:
        try:
            tokenized.append(token_ids(content, tokenizer, config.model.vocab_size or 2**31, as_prompt=True))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
    return tokenized, tokenizer
