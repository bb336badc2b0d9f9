"""The feed-forward branch, gated or plain."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from flax import nnx
from jax import Array

from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.hf_config import HfConfig
from maxdeck.engine.layers.linear import Linear
from maxdeck.engine.layers.table import Row, Under
from maxdeck.engine.plan.manifest import Cost

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # By Hugging Face's names.
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}


@dataclass(frozen=True)
class MlpShape:
    width: int
    hidden: int
    activation: str
    gated: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise InputError(f"The activation {self.activation!r} is not built. These are: {', '.join(ACTIVATIONS)}.")

    @staticmethod
    def read(hf: HfConfig, bias: bool = False) -> "MlpShape":
        return MlpShape(hf.get("hidden_size"), hf.get("intermediate_size"), hf.get("hidden_act", "silu"), bias=bias)


class Mlp(nnx.Module):
    def __init__(self, shape: MlpShape, build: Build) -> None:
        self.shape = shape
        embed, hidden = {"embed": shape.width}, {"mlp": shape.hidden}
        self.gate = Linear(embed, hidden, build, bias=shape.bias, name="mlpwi") if shape.gated else None
        self.up = Linear(embed, hidden, build, bias=shape.bias, name="mlpwi")
        self.down = Linear(hidden, embed, build, bias=shape.bias, name="mlpwo")

    def __call__(self, x: Array) -> Array:
        activate = ACTIVATIONS[self.shape.activation]
        return self.down(activate(self.up(x)) if self.gate is None else activate(self.gate(x)) * self.up(x))

    def cost(self) -> Cost:
        return Cost(saved_activations=self.shape.hidden)


HF_MLP = Under(
    "mlp",
    "mlp",
    Row("{gate,up,down}.kernel", "{gate,up,down}_proj.weight", "outputs inputs -> inputs outputs"),
    Row("{gate,up,down}.bias", "{gate,up,down}_proj.bias"),
)
