"""Splits a model's layers into runs that can be scanned, and partitions one run among a pipeline's stages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from maxdeck.engine.config.axes import divisors, one_of
from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.errors import InputError

LayerRun = tuple[range, ...]  # For each position in a repeating pattern, the layers there.


def split_into_runs(shapes: Sequence[Hashable]) -> list[LayerRun]:
    """Splits layers into consecutive runs. A B C B C B gives [(0,)], [(1, 3), (2, 4)], [(5,)]."""

    def repeats(start: int, period: int) -> int:
        pattern = shapes[start : start + period]
        count = 1
        while shapes[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        return count

    runs = []
    start = 0
    while start < len(shapes):
        periods = [period for period in range(1, (len(shapes) - start) // 2 + 1) if repeats(start, period) > 1]
        period = max(periods, key=lambda p: (repeats(start, p) - 1) * p, default=1)  # Saves the most compile time.
        stop = start + period * repeats(start, period)
        runs.append(tuple(range(start + position, stop, period) for position in range(period)))
        start = stop
    return runs


class PipelineSchedule(NamedTuple):
    """Describes a circular pipeline: its stages, its microbatches, and the layers of each repeat."""

    stages: int
    microbatches: int
    repeats: tuple[LayerRun, ...]  # Each is partitioned among the stages, which a microbatch passes once per repeat.

    @property
    def ticks(self) -> int:
        """Returns the pipeline's iterations in one forward pass, including the bubble."""
        return self.microbatches * len(self.repeats) + self.stages - 1

    def holds(self, layer: int) -> bool:
        """Returns whether a layer runs inside the pipeline."""
        return self.repeats[0][0][0] <= layer <= self.repeats[-1][-1][-1]


def longest_run(runs: Sequence[LayerRun]) -> LayerRun:
    """Returns the run with the most layers."""
    return max(runs, key=lambda run: len(run) * len(run[0]))


def with_pipeline(
    runs: Sequence[LayerRun], stages: int, config: ParallelConfig
) -> tuple[list[LayerRun], PipelineSchedule]:
    """Cuts the longest run into pipeline repeats and a remainder. Returns the new runs and the schedule."""
    run = longest_run(runs)
    period = len(run)
    available = len(run) * len(run[0])
    if available == 1:
        raise InputError("A pipeline needs layers that repeat, and no two of these are alike. Use FSDP instead.")
    layers = available if config.pipeline_parallel_layers < 0 else config.pipeline_parallel_layers
    unit = f" in whole patterns of {period}" if period > 1 else ""
    if layers > available or layers % period:
        raise InputError(f"pipeline_parallel_layers can be up to the {available} layers that repeat{unit}.")
    if layers // period % stages:
        fewer = available // period // stages * stages * period
        raise InputError(
            f"A pipeline of {stages} stages cannot share {layers} layers{unit}. Its size can be "
            f"{one_of(divisors(layers // period))}" + (f"; or set pipeline_parallel_layers={fewer}." if fewer else ".")
        )
    each = layers // period // stages
    count = _count_repeats(layers // stages, period, config)
    microbatches = stages if config.num_pipeline_microbatches < 0 else config.num_pipeline_microbatches
    if microbatches % stages:
        raise InputError(f"num_pipeline_microbatches must be a multiple of the stages: {stages}, {2 * stages}, ...")
    size = stages * each // count
    repeats = tuple(tuple(position[n * size : (n + 1) * size] for position in run) for n in range(count))
    rest = [tuple(position[count * size :] for position in run)] if layers < available else []
    index = runs.index(run)
    return [*runs[:index], *repeats, *rest, *runs[index + 1 :]], PipelineSchedule(stages, microbatches, repeats)


def _count_repeats(layers_a_stage: int, period: int, config: ParallelConfig) -> int:
    fitting = divisors(layers_a_stage // period)
    at_once = config.num_layers_per_pipeline_stage
    if config.num_pipeline_repeats > 0:
        if config.num_pipeline_repeats not in fitting:
            raise InputError(f"With {layers_a_stage} layer(s) a stage, num_pipeline_repeats can be {one_of(fitting)}.")
        return config.num_pipeline_repeats
    sizes = [period * n for n in fitting]
    if at_once and at_once not in sizes:
        raise InputError(f"With {layers_a_stage} layers a stage, num_layers_per_pipeline_stage can be {one_of(sizes)}.")
    return layers_a_stage // (at_once or layers_a_stage)
