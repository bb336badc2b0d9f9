"""What the sections of the config are made of."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    # Building validators on first use keeps `config explain` and unknown-key errors quick.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)
