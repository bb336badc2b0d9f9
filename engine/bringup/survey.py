"""Compares a model's config and tensor headers with the built-in families."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple

from maxdeck.engine.checkpoints.reader import TensorInfo, pattern
from maxdeck.engine.checkpoints.source_model import host_build
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.state import array_specs, canonical_shapes
from maxdeck.engine.models.common.family import built_in_families
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.weight_maps.hf_config import HfConfig


class TensorMismatch(NamedTuple):
    """Lists the tensors that a weight table does not map, lacks, or expects in another shape. `*` is any index."""

    unplaced: list[str]
    missing: list[str]
    misshapen: list[str]

    @property
    def total(self) -> int:
        """Returns the number of mismatched tensor patterns."""
        return sum(map(len, self))


class NearestFamily(NamedTuple):
    """Holds a built-in family as it reads the model's config, and the tensors and keys that it does not cover."""

    model_spec: ModelSpec
    tensors: TensorMismatch
    unread_keys: list[str]


def tensor_mismatch(model_spec: ModelSpec, tensors: Mapping[str, TensorInfo]) -> TensorMismatch:
    """Compares a model's Hugging Face weight table with the stored tensors."""
    table = model_spec.table("hf")
    shapes = canonical_shapes(array_specs(model_spec.build(host_build())))
    unplaced = set(tensors) - table.constants.keys()
    missing = set()
    misshapen = set()
    for link in table.links(shapes, tensors):
        found = {link.theirs, link.theirs.removeprefix(table.optional_prefix), *link.also} & tensors.keys()
        unplaced -= found
        if not found:
            missing.add(link.theirs)
        misshapen |= {name for name in found if tensors[name].shape != link.their_shape}
    groups = ({name for name in unplaced if not table.ignores(name)}, missing, misshapen)
    return TensorMismatch(*(sorted(set(map(pattern, names))) for names in groups))


def nearest_family(config: Architecture, tensors: Mapping[str, TensorInfo]) -> NearestFamily | None:
    """Returns the family with the model's own type, else the fewest mismatched tensors, then unread keys.

    Families that refuse the config are left out. Returns None if all do.
    """
    relatives = []
    for family in built_in_families().values():
        with suppress(InputError):
            hf = HfConfig(config)
            model_spec = ModelSpec(family, family.read(hf))
            relatives.append(NearestFamily(model_spec, tensor_mismatch(model_spec, tensors), hf.unread()))

    def distance(relative: NearestFamily) -> tuple[Any, ...]:
        is_other = relative.model_spec.family.name != config.get("model_type")
        return is_other, relative.tensors.total, len(relative.unread_keys), len(features(relative.model_spec.shape))

    return min(relatives, key=distance, default=None)


def features(shape: Any) -> set[tuple[type, str, Any]]:
    """Returns (class, name, default) for each field of a shape, at any depth, that is not at its default."""
    if isinstance(shape, tuple):
        return set().union(*map(features, shape))
    if not is_dataclass(shape):
        return set()
    values = [(field, getattr(shape, field.name)) for field in fields(shape) if field.compare]
    own = {(type(shape), field.name, field.default) for field, x in values if field.default not in (MISSING, x)}
    return own.union(*(features(value) for _, value in values))


def differences(theirs: Any, ours: Any, path: str = "") -> Iterator[str]:
    """Describes each field in which two shapes differ. A difference that several layers share is repeated."""
    if path == "layers.":
        for pair in zip(theirs, ours, strict=False):
            yield from differences(*pair)
    elif is_dataclass(theirs) and type(theirs) is type(ours):
        for field in (field for field in fields(theirs) if field.compare):
            yield from differences(getattr(theirs, field.name), getattr(ours, field.name), f"{path}{field.name}.")
    elif theirs != ours:
        yield f"{path[:-1]} is {_briefly(ours)}, not {_briefly(theirs)}"


def _briefly(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{len(value)} values down to {value[-1]:.3g}"
    if is_dataclass(value):
        return f"a {type(value).__name__}"
    return f"{value:g}" if isinstance(value, float) else str(value)
