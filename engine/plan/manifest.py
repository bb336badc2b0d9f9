"""Describes a model's tensors and costs as plain data. The model's blocks supply every number."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from maxdeck import templates

PRESET_MANIFESTS = templates.FOLDER / "models" / "manifests.json"
TOWERS = "towers."  # The prefix of the names of the vision and audio encoders' tensors.


@dataclass(frozen=True)
class Tensor:
    """Describes one weight, or the same weight in each of a range of layers."""

    name: str  # With `{n}` in place of the layer index, if it has `layers`.
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: str
    layers: tuple[int, int, int] | None = None  # start, stop, step

    @property
    def elements(self) -> int:
        """Returns the number of elements over all the tensor's layers."""
        return math.prod(self.shape) * (len(range(*self.layers)) if self.layers else 1)


@dataclass(frozen=True)
class Cost:
    """Holds one module's forward cost for one token, in each of `count` layers."""

    flops: int = 0
    flops_per_key: int = 0
    window: int | None = None
    saved_activations: int = 0  # Elements that the backward pass keeps without remat.
    cached: int = 0  # Elements that decoding keeps.
    count: int = 1
    is_chunked: bool = False  # The window does not slide.
    name: str = ""  # Of its result, for remat policies.
    named: int = 0  # Elements of that result.
    is_wide: bool = False  # Tensor parallelism divides its activations.
    routed: int = 0  # For activations in the experts' buffers: how many experts a token goes to.
    layers: tuple[int, int, int] | None = None  # The decoder layers that `count` covers: start, stop, step.
    tower: str = ""  # If set, the cost is for one media token in this encoder.

    def for_one_layer(self) -> "Cost":
        """Returns the part of this cost that falls in one of its layers."""
        return replace(self, count=self.count // len(range(*self.layers)), layers=None) if self.layers else self

    def twice(self) -> "Cost":
        """Returns the cost of a token that is trained beside a noisy copy of itself, as in block diffusion."""
        doubled = ("flops", "flops_per_key", "saved_activations", "named")
        return replace(self, **{name: 2 * getattr(self, name) for name in doubled})

    def forward_flops(self, length: int) -> float:
        """Returns the mean forward FLOPs per token in a causal sequence of this length."""
        reach = min(self.window or length, length)
        if self.is_chunked:
            squares = length // reach * reach**2 + (length % reach) ** 2
            return self.count * (self.flops + self.flops_per_key * squares / (2 * length))
        mean_keys = reach - reach**2 / (2 * length)  # Half the length under a plain causal mask.
        return self.count * (self.flops + self.flops_per_key * mean_keys)


@dataclass(frozen=True)
class Manifest:
    """Lists a model's tensors and costs, which is all that the planner needs of it."""

    family: str
    tensors: list[Tensor]
    costs: list[Cost]
    tower_costs: list[Cost] = field(default_factory=list)  # Of their layers.
    encoder_parameters: int = 0  # A video model's. They are frozen, and not among its tensors.
    can_share_prefixes: bool = True

    @property
    def parameters(self) -> int:
        """Returns the number of parameters, without buffers."""
        return sum(tensor.elements for tensor in self.tensors if tensor.role != "buffer")

    def training_flops_per_token(self, length: int, *, is_lora: bool = False) -> float:
        """Returns the FLOPs of one forward and backward pass, without recomputation.

        Under LoRA it leaves out the gradients of the frozen weights, and the adapter.
        """
        skipped = sum(cost.count * cost.flops for cost in self.costs) if is_lora else 0
        return 3 * sum(cost.forward_flops(length) for cost in self.costs) - skipped

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest as JSON data. Costs omit the fields that have their defaults."""
        data = json.loads(json.dumps(asdict(self)))
        blank = asdict(Cost())
        costs = [*data["costs"], *data.pop("tower_costs")]
        if not self.encoder_parameters:
            del data["encoder_parameters"]
        if self.can_share_prefixes:
            del data["can_share_prefixes"]
        return data | {"costs": [{name: x for name, x in cost.items() if x != blank[name]} for cost in costs]}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Manifest":
        """Rebuilds a manifest from the result of `to_json`."""

        def made(kind: Any, entries: list[dict[str, Any]]) -> list[Any]:
            return [
                kind(**{name: tuple(x) if isinstance(x, list) else x for name, x in each.items()}) for each in entries
            ]

        text, towers = ([x for x in made(Cost, data["costs"]) if bool(x.tower) == is_in] for is_in in (False, True))
        optional = {name: data[name] for name in ("encoder_parameters", "can_share_prefixes") if name in data}
        return Manifest(data["family"], made(Tensor, data["tensors"]), text, towers, **optional)


def preset_manifests(*names: str) -> dict[str, Manifest]:
    """Returns the stored manifests of the named presets, or of all if none is named."""
    lines = (line.rstrip(",").partition(":") for line in PRESET_MANIFESTS.read_text().splitlines()[1:-1])
    known = {json.loads(name): text for name, _, text in lines}  # Each has a line, and is parsed only if it is wanted.
    return {name: Manifest.from_json(json.loads(known[name])) for name in names or known}
