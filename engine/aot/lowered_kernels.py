"""Counts the kernel calls in a lowered program's StableHLO. A loop's body counts once per iteration."""

from collections import Counter
from functools import cache
from typing import Any

import jax
from jax.extend.mlir import ir

from maxdeck.engine.plan.kernel_names import kernel_name

_RAGGED_ALL_TO_ALL = "ragged_all_to_all"


def lowered_kernels(lowered: jax.stages.Lowered) -> dict[str, int]:
    """Returns how many times a step calls each kernel, by name, before the compiler removes any unused call.

    Both branches of a conditional are counted, and a loop whose length depends on the data is counted once.
    """
    module: Any = lowered.compiler_ir()
    functions = {x.attributes["sym_name"].value: x.operation for x in module.body if x.operation.name == "func.func"}

    @cache
    def in_function(name: str) -> Counter[str]:
        return in_operation(functions[name], name)

    def in_operation(operation: Any, function: str) -> Counter[str]:
        counts = Counter(filter(None, [_kernel_of(operation, function)]))
        for name in _called_by(operation):
            counts.update(in_function(name))
        for inner in (inner for region in operation.regions for block in region for inner in block):
            counts.update(in_operation(inner.operation, function))
        trips = _trips(operation) if operation.name == "stablehlo.while" else 1
        return Counter({name: times * trips for name, times in counts.items()})

    return dict(sorted(in_function("main").items()))


def _called_by(operation: Any) -> list[str]:
    if operation.name == "func.call":
        return [operation.attributes["callee"].value]
    if operation.name == "stablehlo.custom_call" and "called_computations" in operation.attributes:
        return [symbol.value for symbol in operation.attributes["called_computations"]]
    return []


def _kernel_of(operation: Any, function: str) -> str | None:
    if operation.name == "chlo.ragged_dot":
        return "ragged_dot"
    if operation.name != "stablehlo.custom_call":
        return None
    attributes = operation.attributes
    target = attributes["call_target_name"].value
    if target == _RAGGED_ALL_TO_ALL:
        return target
    label = attributes["kernel_name"].value if "kernel_name" in attributes else ""
    if label == "kernel":  # Megablox names only the jitted function around its kernel.
        label = function
    config = attributes["backend_config"].value if "cudnn" in target else ""
    return kernel_name(target, label, config)


def _trips(loop: Any) -> int:
    """Returns the constant that a loop's condition compares its counter with, or 1 if there is none."""
    comparison = [*loop.regions[0].blocks[0]][-1].operands[0].owner
    if isinstance(comparison, ir.Block) or comparison.operation.name != "stablehlo.compare":
        return 1
    bound = comparison.operands[1].owner
    if isinstance(bound, ir.Block) or bound.operation.name != "stablehlo.constant":
        return 1
    return bound.attributes["value"].get_splat_value().value
