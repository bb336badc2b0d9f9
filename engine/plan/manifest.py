"""What a model is made of and what it costs, as plain data. The model's blocks supply every number."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from maxdeck import templates

PRESET_MANIFESTS = templates.FOLDER / "models" / "manifests.json"


@dataclass(frozen=True)
class Tensor:
    name: str  # With `{n}` in place of the layer index, if it has `layers`.
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    role: str
    layers: tuple[int, int, int] | None = None  # start, stop, step

    @property
    def elements(self) -> int:
        return math.prod(self.shape) * (len(range(*self.layers)) if self.layers else 1)


@dataclass(frozen=True)
class Cost:
    """One part's forward cost for one token, in `count` layers."""

    flops: int = 0
    flops_per_key: int = 0
    window: int | None = None
    saved_activations: int = 0  # Elements that the backward pass keeps without remat.
    cached: int = 0  # Elements that decoding keeps.
    count: int = 1
    is_chunked: bool = False  # The window does not slide.

    def forward_flops(self, length: int) -> float:
        reach = min(self.window or length, length)
        if self.is_chunked:
            squares = length // reach * reach**2 + (length % reach) ** 2
            return self.count * (self.flops + self.flops_per_key * squares / (2 * length))
        mean_keys = reach - reach**2 / (2 * length)  # Half the length under a plain causal mask.
        return self.count * (self.flops + self.flops_per_key * mean_keys)


@dataclass(frozen=True)
class Manifest:
    family: str
    tensors: list[Tensor]
    costs: list[Cost]

    @property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors if tensor.role != "buffer")

    def training_flops_per_token(self, length: int) -> float:
        """Forward and backward once, with no recomputation."""
        return 3 * sum(cost.forward_flops(length) for cost in self.costs)

    def saved_activations_per_token(self) -> int:
        return sum(cost.count * cost.saved_activations for cost in self.costs)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Manifest":
        tensors = [{name: tuple(v) if isinstance(v, list) else v for name, v in t.items()} for t in data["tensors"]]
        return Manifest(data["family"], [Tensor(**t) for t in tensors], [Cost(**c) for c in data["costs"]])  # type: ignore[arg-type]


def preset_manifests() -> dict[str, Manifest]:
    return {name: Manifest.from_json(data) for name, data in json.loads(PRESET_MANIFESTS.read_text()).items()}
