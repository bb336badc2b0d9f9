"""Loads a stored model onto the devices for inference."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from flax import nnx

from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.source_model import SourceModel, find_source
from maxdeck.engine.config.axes import MESH_KEYS
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config, HardwareConfig
from maxdeck.engine.data.chat.attachments import Attachment
from maxdeck.engine.data.corpus import token_ids
from maxdeck.engine.data.media.placeholders import MediaReader
from maxdeck.engine.data.tokenizers.chat_templates import load_chat_tokenizer
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.infer.adapter_bank import load_adapter_bank
from maxdeck.engine.infer.prompts import Prompt, media_prompt
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.state import Arrays, array_specs, quantized_array
from maxdeck.engine.models.common.compute_options import make_build, with_tested_kernels
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.parallel.mesh import Layout, make_mesh, shape_on
from maxdeck.engine.plan.sharding import read_rules


@dataclass(frozen=True)
class LoadedModel:
    """Holds a model's structure, its weights and its stop tokens."""

    model: Decoder
    arrays: Arrays
    stop_ids: list[int]
    bank_size: int = 0  # The number of adapters that requests can choose from.


def load_model(
    config: Config, devices: Sequence[jax.Device], layout: Layout | None = None, adapters: Sequence[StoredModel] = ()
) -> LoadedModel:
    """Loads the model that load_parameters_path names, with a bank of any `adapters`.

    A draft model is given the main model's `layout`.
    """
    source = find_source(config)
    model = inference_model(config, source.model_spec, devices, layout)
    keep_adapter_unmerged(model, source.stored, source.model_spec, config.compute.weight_quantization)
    banked = jax.tree.map(lambda leaf: leaf, model) if adapters else model
    bank = load_adapter_bank(banked, source, adapters) if adapters else {}  # First, since it may refuse one.
    return LoadedModel(banked, load_arrays(source, model) | bank, source.stored.stop_ids(), len(adapters))


def inference_model(
    config: Config, model_spec: ModelSpec, devices: Sequence[jax.Device], layout: Layout | None = None
) -> Decoder:
    """Builds a model without values, with the dtypes, mesh and kernels that inference defaults to."""
    layout = layout or Layout(make_mesh(_with_weights_in_place(config, devices), devices), read_rules(config.parallel))
    dtype = config.compute.dtype or ("float32" if layout.platform == "cpu" else "bfloat16")
    typed = config.updated(dtype=dtype, weight_dtype=config.compute.weight_dtype or dtype)
    return model_spec.build(with_tested_kernels(make_build(typed, layout, max_segments=1), model_spec))


def _with_weights_in_place(config: Config, devices: Sequence[jax.Device]) -> HardwareConfig:
    """Chooses tensor parallelism unless a mesh was given. FSDP would gather all weights for every token."""
    if config.hardware.model_dump(include=set(MESH_KEYS), exclude_defaults=True):
        return config.hardware
    model = config.model
    in_slice = math.prod(shape_on(config.hardware, devices).ici.values())
    ways = math.gcd(in_slice, model.base_num_query_heads or 1, model.base_num_kv_heads or 1)
    return config.updated(ici_tensor_parallelism=ways).hardware


def load_arrays(source: SourceModel, model: Decoder) -> Arrays:
    """Loads the weights for a built model. It also serves another checkpoint of a model that is already loaded."""
    load = partial(load_weights, source.stored, source.model_spec, array_specs(model))
    quantization = source.config.compute.weight_quantization
    layout = model.build.layout
    if quantization or (layout.platform, layout.mesh.size) != ("cpu", 1):
        return load(finish=partial(quantized_array, quantization=quantization))
    paths = (path for path, module in nnx.iter_modules(model) if isinstance(module, Linear))
    return load(transposed={".".join(map(str, (*path, "kernel"))) for path in paths})


def model_tokenizer(config: Config) -> Tokenizer | None:
    """Returns the stored model's tokenizer, or the one that the keys name, with any chat template of theirs."""
    return load_chat_tokenizer(config, stored_model(config, config.model.load_parameters_path))


def required_tokenizer(config: Config) -> Tokenizer:
    """Returns the model's tokenizer, or refuses a model that has none."""
    if (tokenizer := model_tokenizer(config)) is None:
        raise InputError(f"{config.model.load_parameters_path} has no tokenizer. Name one with tokenizer_path=.")
    return tokenizer


def with_media(
    config: Config,
    tokenizer: Tokenizer | None,
    text: str,
    attachments: Sequence[Attachment],
    context: int | None = None,
) -> Prompt:
    """Returns the prompt for a text with images, video or audio. `context` bounds the tokens that they take."""
    return media_prompt(MediaReader.of(config, tokenizer or required_tokenizer(config), context), text, attachments)


def matmul_precision(config: Config) -> AbstractContextManager[None]:
    """Returns a context in which JAX uses the config's matmul_precision."""
    return jax.default_matmul_precision(config.compute.matmul_precision)


def tokenize_rows(config: Config, rows: Sequence[tuple[str, Any]]) -> tuple[list[list[int]], Tokenizer | None]:
    """Returns the token ids of rows, and the tokenizer. A row is its location, and its text or ids."""
    tokenizer = model_tokenizer(config)
    tokenized = []
    for where, content in rows:
        try:
            tokenized.append(token_ids(content, tokenizer, config.model.vocab_size or 2**31, as_prompt=True))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
    return tokenized, tokenizer
