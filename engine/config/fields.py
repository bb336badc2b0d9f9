"""Defines the value types, tags and base class from which the config's sections are declared."""

from enum import StrEnum, auto
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

from maxdeck.engine.config import values

Int = Annotated[int, BeforeValidator(values.whole_number), Field(lt=2**31)]
Count = Annotated[Int, Field(gt=0)]
CountOrAll = Annotated[Int, Field(ge=-1), BeforeValidator(values.not_zero)]
Whole = Annotated[Int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(values.listed)]
Dtype = Literal["float32", "bfloat16"]
Settings = Annotated[dict[str, Any], BeforeValidator(values.parse_value)]
Positive = Annotated[float, Field(gt=0)]


class Tag(StrEnum):
    """States one fact about a key. Code that needs a list of keys asks `schema.keys_with` for a tag."""

    # What a change of the key means for a run that has a checkpoint.
    DATA_ORDER = auto()  # The stored position in the data is void, so a resume refuses the change.
    OPTIMIZER_STATE = auto()  # The stored optimizer state no longer fits, so a resume refuses the change.
    RESULT = auto()  # Training gives another model, so a finished run does not answer the new command.
    SAME_RESULT = auto()  # An exception within a section whose `defines_result` is set.
    INCIDENTAL = auto()  # The change is not worth a notice.

    # How an automatic value is chosen and kept.
    KEPT = auto()  # A resume keeps the stored value, on any hardware. So it does for every DATA_ORDER key.
    TUNED = auto()  # `maxdeck bench --tune` searches it, and a resume on the same hardware keeps it.
    MEASURED = auto()  # It depends on a host's speed or memory, so every host takes the first host's value.

    # What the key is about.
    INPUT = auto()  # It names a file or a model, which a run knows by its content.
    NOT_IN_RUN_NAME = auto()  # The derived run name ignores it, though it covers the key's section.
    IN_STEP = auto()  # The compiled step depends on it, though not on the rest of its section.
    TRAINING_ONLY = auto()  # Commands that only run a model ignore it, though they use the rest of its section.
    DECODER = auto()  # Every command that generates text uses it.
    ROLLOUT = auto()  # RL samples its completions with it.
    MEDIA = auto()  # It is used only when a job trains on images, video or audio.
    EVALUATION_DATA = auto()  # It names the data to evaluate on.
    RAMP = auto()  # It is used only with enable_rampup_batch_size.


def key(default: Any, description: str, *tags: Tag) -> Any:
    """Declares a config key. A default of None means that the value is chosen automatically."""
    return Field(default, description=description, json_schema_extra={"tags": [*tags]})


def has_tag(field: FieldInfo, tag: Tag) -> bool:
    """Returns whether a key was declared with the tag."""
    return tag in cast(dict[str, list[Tag]], field.json_schema_extra)["tags"]


class Section(BaseModel):
    """Holds a group of keys. A field's name is its key, which is unique across all sections."""

    # Building validators on first use keeps `config explain` and unknown-key errors fast.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)

    defines_result: ClassVar[bool] = False  # Whether all of its keys count as tagged RESULT.

    @classmethod
    def keys_with(cls, tag: Tag) -> tuple[str, ...]:
        """Returns this section's keys that have the tag, in the order of their declaration."""
        # A resolved section narrows the types of some keys, and leaves their tags on its base class.
        declared = next(base for base in cls.__mro__ if Section in base.__bases__ and issubclass(base, Section))
        return tuple(name for name, field in declared.model_fields.items() if has_tag(field, tag))

    def changed_keys(self, tag: Tag | None = None) -> list[str]:
        """Returns the keys that differ from their defaults. With a tag, it returns only those that have it."""
        return [*self.model_dump(include=set(self.keys_with(tag)) if tag else None, exclude_defaults=True)]
