"""Checks that two copies of a model give the same logits. Each weight is read when it is used, so any size fits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from maxdeck.engine.checkpoints.adapters import AdaptedReader, UnmergedReader
from maxdeck.engine.checkpoints.base_adapter import add_base_adapters
from maxdeck.engine.checkpoints.reader import Reader, as_contiguous, blocks
from maxdeck.engine.checkpoints.source_model import SourceModel, host_build
from maxdeck.engine.config.architecture import text_shape, whole_shape
from maxdeck.engine.data.media.files import require_reader
from maxdeck.engine.data.media.placeholders import PlacedMedia, one_row
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.lora import BASE_A, BASE_ADAPTER, BASE_GAINS
from maxdeck.engine.layers.multimodal.towers import Picture, Sound
from maxdeck.engine.layers.state import array_specs, bind, canonical_shapes
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec

_TOKENS = 64
# Limits on the relative error. Rounding every weight to 16 bits moves a real model's logits by a few hundredths.
_EXACT_TOLERANCE = 1e-4
ROUNDED_TOLERANCE = 0.1


@dataclass(frozen=True)
class Agreement:
    """Measures how closely a converted model's logits match its source's."""

    max_abs: float
    relative: float  # |difference| / |source's logits|, after subtracting each token's mean logit.
    same_top_token: float
    tolerance: float
    relative_to_adapter: float | None = None  # |difference| / |the adapter's change to the logits|.

    @property
    def holds(self) -> bool:
        """Returns whether both relative errors are within their limits."""
        return self.relative <= self.tolerance and (self.relative_to_adapter or 0) <= ROUNDED_TOLERANCE

    def __str__(self) -> str:
        text = (
            f"over {_TOKENS} random tokens the relative error is {self.relative:.2g} (limit {self.tolerance:g}), "
            f"the largest difference is {self.max_abs:.2g}, and {self.same_top_token:.0%} of the likeliest tokens "
            "are the same"
        )
        if self.relative_to_adapter is not None:
            text += f"; the error is {self.relative_to_adapter:.2%} of the adapter's change"
            text += f" (limit {ROUNDED_TOLERANCE:.0%})"
        return text


class LazyWeight:
    """Acts as an array in a model that runs eagerly, and reads the weight when a layer takes `weight[...]`."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader = reader
        self._name = name
        self.shape = reader.list()[name].shape
        self.dtypes = {reader.list()[name].dtype}  # The listed dtype, and each dtype that was read.

    def __getitem__(self, index: object) -> Array:
        shape, listed = self._reader.list()[self._name]
        dtype = "int32" if listed.startswith("int") else "float32"
        values = np.empty(shape, dtype)
        for region in blocks(shape):
            block = self._reader.read(self._name, region)
            values[region] = as_contiguous(block, dtype)
            self.dtypes.add(block.dtype.name)
        return jnp.asarray(values)[index]


def _eager_model(model_spec: ModelSpec, weights: Mapping[str, Any]) -> Decoder:
    """Builds an unscanned model, with an unmerged adapter wherever `weights` has its factors."""

    def rank_of(kernel: str) -> int:
        factor = weights.get(kernel.removesuffix(".kernel") + BASE_A)
        return 0 if factor is None else factor.shape[-1]

    model = model_spec.build(replace(host_build(), scan_layers=False))
    add_base_adapters(model, rank_of, lambda kernel: kernel.removesuffix(".kernel") + BASE_GAINS in weights)
    return model


def eager_logits(
    model_spec: ModelSpec, weights: Mapping[str, Any], ids: Any, media: Sequence[PlacedMedia]
) -> np.ndarray:
    """Returns one row's logits as [tokens, vocabulary], without jit. Each of `weights` may be a `LazyWeight`."""
    model_spec = replace(
        model_spec, shape=replace(model_spec.shape, predictors=0)
    )  # MTP layers do not affect the logits.
    model = bind(_eager_model(model_spec, weights), weights)
    tokens = jnp.asarray(ids)[None]
    row = one_row(model_spec.shape.towers, media, len(ids)) if media else None
    hidden = model(model.with_media(Context(tokens, jnp.arange(len(ids))[None], jnp.ones_like(tokens)), row)).hidden
    return np.asarray(model.head.logits(hidden))[0]


def random_media(kind: str) -> Any:
    """Returns fixed random media: a second of audio for "audio", or else an image."""
    random = np.random.default_rng(0)
    if kind == "audio":
        return Sound(lambda rate: random.uniform(-1, 1, rate).astype(np.float32))
    return Picture(random.integers(256, size=(96, 160, 3), dtype=np.uint8))


def _logits(model_spec: ModelSpec, weights: dict[str, LazyWeight]) -> np.ndarray:
    """Returns the mean-centred logits of random tokens, which follow random media for each encoder."""
    shape = model_spec.shape
    ids = list[int]()
    media = []
    for name, tower in shape.towers:
        require_reader(tower.kinds[0])
        item = tower.prepare(random_media(tower.kinds[0]), None)
        count = item.pieces.count(item.token)
        media.append(PlacedMedia(name, item, b"", len(ids) + np.arange(count)))
        ids += [0] * count
    length = min(_TOKENS, shape.learned_positions or _TOKENS)
    found = eager_logits(
        model_spec, weights, [*ids, *np.random.default_rng(0).integers(shape.vocabulary, size=length)], media
    )[len(ids) :]
    return found - found.mean(-1, keepdims=True)


def _on_use(reader: Reader) -> dict[str, LazyWeight]:
    return {name: LazyWeight(reader, name) for name in reader.list()}


def _unmerged(model_spec: ModelSpec, merged: Reader, adapted: AdaptedReader) -> Reader:
    model = model_spec.build(replace(host_build(), scan_layers=False))
    add_base_adapters(model, adapted.rank, adapted.has_gains)
    factors = {name: spec for name, spec in array_specs(model).items() if spec.role == BASE_ADAPTER}
    return UnmergedReader(merged, adapted, canonical_shapes(factors))


def agreement(
    source: SourceModel, source_weights: Reader, result: StoredModel, adapted: AdaptedReader | None = None
) -> Agreement:
    """Compares the logits of a source and its conversion, which is opened from its own files and config.

    A source with an adapter runs unmerged, and the error is also measured against what the adapter changes.
    """
    architecture = whole_shape(result) if source.model_spec.media else text_shape(result.architecture())
    model_spec = read_model_spec(architecture, source.config.model.model_file)
    copy = SourceModel(source.config, result, model_spec).open().weights
    original = _on_use(source_weights)
    converted = _on_use(copy)
    if adapted:
        original = _on_use(_unmerged(source.model_spec, source_weights, adapted))
    before = _logits(source.model_spec, original)
    after = _logits(model_spec, converted)
    if not np.isfinite(before).all():
        raise InputError(f"The logits of {source.stored.name} itself are not finite, so no copy of it can be verified.")
    narrow = (name for name, info in copy.list().items() if info.dtype != "float32")
    is_rounded = any(adapted or len(original[name].dtypes | converted[name].dtypes) > 1 for name in narrow)
    error = np.linalg.norm(after - before)
    size = np.linalg.norm(before) or 1
    relative_to_adapter = None
    if adapted:
        change = np.linalg.norm(before - _logits(source.model_spec, _on_use(adapted.base)))
        if error > ROUNDED_TOLERANCE * change:  # Even an exact merge differs by float32's noise, which is allowed.
            floor = np.linalg.norm(before - _logits(source.model_spec, _on_use(source_weights)))
            change = max(change, 2 * floor / ROUNDED_TOLERANCE)
        relative_to_adapter = float(error / max(change, np.finfo(np.float32).eps * size))
    return Agreement(
        max_abs=float(np.abs(after - before).max()),
        relative=float(error / size),
        same_top_token=float(np.mean(after.argmax(-1) == before.argmax(-1))),
        tolerance=ROUNDED_TOLERANCE if is_rounded else _EXACT_TOLERANCE,
        relative_to_adapter=relative_to_adapter,
    )
