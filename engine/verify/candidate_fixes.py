"""Lists the usual mistakes in a layer, each as a candidate fix to its shape or weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from maxdeck.engine.layers.linear import GroupedLinear, Linear
from maxdeck.engine.layers.mlp import ACTIVATIONS
from maxdeck.engine.layers.moe.router import SCORES, Router
from maxdeck.engine.layers.norm import Norm

Weights = dict[str, np.ndarray]
_MODULES = {  # For each stage, the modules that run between the previous stage and it.
    "attention input": ("attention_norm.", "attention_streams."),
    "attention": ("attention.",),
    "mlp input": ("attention_out_norm.", "mlp_norm.", "mlp_streams."),
    "mlp": ("mlp.",),
    "output": ("",),
}


class CandidateFix(NamedTuple):
    """Holds a layer's shape and weights with one change applied, and the mistake that the change would undo."""

    cause: str
    shape: Any
    weights: Weights


def field_of(shape: Any, path: str) -> Any:
    """Returns a shape's field by its dotted path, or None if the shape has no such field."""
    for name in path.split("."):
        shape = getattr(shape, name, None)
    return shape


def edited(shape: Any, path: str, value: Any) -> Any:
    """Returns a copy of a shape with the field at a dotted path replaced."""
    name, _, rest = path.partition(".")
    return replace(shape, **{name: edited(getattr(shape, name), rest, value) if rest else value})


def weight_fixes(stage: str, block: nnx.Module, shape: Any, weights: Weights) -> Iterator[CandidateFix]:
    """Yields fixes to a stage's weights: norm offsets, swapped matrices and transposes."""
    modules = {".".join(map(str, path)): module for path, module in nnx.iter_modules(block)}
    modules = {name: module for name, module in modules.items() if f"{name}.".startswith(_MODULES[stage])}
    scales = [
        f"{name}.scale" for name, module in modules.items() if isinstance(module, Norm) and module.scale is not None
    ]
    groups = [[name] for name in scales]
    if len(scales) > 1:
        groups.append(scales)
    for group in groups:
        for offset, how in ((1, "one plus"), (-1, "one less than")):
            cause = f"a norm's offset: the reference multiplies by {how} maxdeck's scale, in {', '.join(group)}"
            yield CandidateFix(cause, shape, weights | {name: weights[name] + offset for name in group})
    for name, module in modules.items():
        for one, other in (("gate", "up"), ("k", "v")):
            pairs = [
                (key, key.replace(f"{name}.{one}.", f"{name}.{other}."))
                for key in weights
                if key.startswith(f"{name}.{one}.")
            ]
            if pairs and all(b in weights and weights[a].shape == weights[b].shape for a, b in pairs):
                swapped = {a: weights[b] for a, b in pairs} | {b: weights[a] for a, b in pairs}
                yield CandidateFix(f"{one} and {other} are swapped, in {name}", shape, weights | swapped)
        if isinstance(module, Linear | GroupedLinear | Router):
            kernel = weights[f"{name}.kernel"]
            rows, columns = (
                map(math.prod, (module.input_shape, module.output_shape))
                if isinstance(module, Linear)
                else kernel.shape[-2:]
            )
            # A matrix that is not square was reshaped where it should have been transposed, or the reverse.
            for split in {(rows, columns), (columns, rows)}:
                transposed = kernel.reshape(-1, *split).swapaxes(1, 2).reshape(kernel.shape)
                yield CandidateFix(f"a transpose, of {name}.kernel", shape, weights | {f"{name}.kernel": transposed})


def shape_fixes(stage: str, shape: Any, weights: Weights, windows: set[int]) -> Iterator[CandidateFix]:
    """Yields fixes to a stage's options, such as the rotary layout. `windows` are the window sizes to try."""

    def alternatives(path: str, values: Any, cause: Callable[[Any], str]) -> Iterator[CandidateFix]:
        holder, _, name = path.rpartition(".")
        if name in getattr(field_of(shape, holder) if holder else shape, "__dataclass_fields__", ()):
            for value in (value for value in values if value != field_of(shape, path)):
                yield CandidateFix(cause(value), edited(shape, path, value), weights)

    if stage == "attention":
        window = field_of(shape, "attention.window")
        pairings = {True: "neighbouring elements (interleaved)", False: "the two halves of a head"}
        yield from alternatives(
            "attention.rotary.interleaved", pairings, lambda x: f"the rotary layout: the reference pairs {pairings[x]}"
        )
        yield from alternatives(
            "attention.rotary.at_end",
            (True, False),
            lambda x: "the rotary layout: the reference rotates the other end of a head",
        )
        for near in (window - 1, window + 1) if window else ():
            if near > 0:
                yield from alternatives(
                    "attention.window",
                    [near],
                    lambda x: f"a window off by one: the reference's is {x}, and maxdeck's {window}",
                )
        yield from alternatives(
            "attention.window",
            (None, *windows),
            lambda x: f"the window: the reference's is {x}, and maxdeck's {window}",
        )
        if hasattr(field_of(shape, "attention"), "kv_heads"):
            yield from alternatives(
                "attention.rotary", [None], lambda x: "rotary positions, which the reference lacks in this layer"
            )
        yield from alternatives(
            "attention.cap", [None], lambda x: "an attention logit softcap, which the reference lacks"
        )
        yield from alternatives(
            "attention.norms_after_rotary", (True, False), lambda x: "the order of QK norm and rotary"
        )
    if stage == "mlp":
        for path in ("mlp.activation", "mlp.expert.activation"):
            yield from alternatives(path, ACTIVATIONS, lambda x: f"the activation: the reference's is {x}")
        yield from alternatives("mlp.router.score", SCORES, lambda x: f"the router's score: the reference's is {x}")
        yield from alternatives(
            "mlp.router.normalized", (True, False), lambda x: "whether the chosen experts' weights are normalized"
        )
    if stage != "attention":
        yield from alternatives(
            "norm.epsilon", (1e-5, 1e-6, 1e-8, 1e-12), lambda x: f"the norms' epsilon: the reference's is {x}"
        )


CONSTANTS = {  # For each stage, the path and name of the constant to search for.
    "attention": ("attention.scale", "the attention scale"),
    "mlp input": ("branch_scale", "the scale of the branches"),
    "mlp": ("mlp.router.scale", "the scale of the routing weights"),
}


def best_constant(residual: Callable[[float], np.ndarray], start: float) -> float:
    """Returns the constant that minimizes |residual|, by a coarse search of its logarithm and Gauss-Newton steps."""
    best = min((start * 2.0**power for power in range(-6, 7)), key=lambda value: float(np.linalg.norm(residual(value))))
    for _ in range(6):
        here = residual(best)
        derivative = (residual(best * math.exp(0.01)) - here) / 0.01
        best *= math.exp(np.clip(-np.vdot(derivative, here) / max(np.vdot(derivative, derivative), 1e-30), -0.5, 0.5))
    return best
