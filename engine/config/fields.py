"""What the sections of the config are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from maxdeck.engine.config import values

Int = Annotated[int, BeforeValidator(values.whole_number), Field(lt=2**31)]
Count = Annotated[Int, Field(gt=0)]
CountOrAll = Annotated[Int, Field(ge=-1), BeforeValidator(values.not_zero)]
Seed = Annotated[Int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(values.listed)]
Positive = Annotated[float, Field(gt=0)]


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    # Building validators on first use keeps `config explain` and unknown-key errors quick.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)
