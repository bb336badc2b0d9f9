"""How a model's layers fall into runs that can be scanned, and how one of those is dealt out to a pipeline's stages."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from maxdeck.engine.config.axes import divisors, one_of
from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.errors import InputError

Run = tuple[range, ...]  # For each place in a repeating pattern, the layers there.


def split_into_runs(shapes: Sequence[Hashable]) -> list[Run]:
    """Consecutive runs. A B C B C B gives [(0,)], [(1, 3), (2, 4)], [(5,)]."""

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
        period = max(periods, key=lambda p: (repeats(start, p) - 1) * p, default=1)  # Spares the most compiling.
        stop = start + period * repeats(start, period)
        runs.append(tuple(range(start + place, stop, period) for place in range(period)))
        start = stop
    return runs


class Schedule(NamedTuple):
    stages: int
    microbatches: int
    laps: tuple[Run, ...]  # A microbatch passes through all the stages once for each. Each is divided among them.

    @property
    def ticks(self) -> int:
        return self.microbatches * len(self.laps) + self.stages - 1

    def holds(self, layer: int) -> bool:
        return self.laps[0][0][0] <= layer <= self.laps[-1][-1][-1]


def longest_run(runs: Sequence[Run]) -> Run:
    return max(runs, key=lambda run: len(run) * len(run[0]))


def with_pipeline(runs: Sequence[Run], stages: int, config: ParallelConfig) -> tuple[list[Run], Schedule]:
    """Cuts the longest run into laps, and whatever is left of it."""
    run = longest_run(runs)
    period = len(run)
    available = len(run) * len(run[0])
    if available == 1:
        raise InputError("A pipeline needs layers that repeat, and no two of these are alike. Use FSDP instead.")
    layers = available if config.pipeline_parallel_layers < 0 else config.pipeline_parallel_layers
    unit = f" in whole patterns of {period}" * (period > 1)
    if layers > available or layers % period:
        raise InputError(f"pipeline_parallel_layers can be up to the {available} layers that repeat{unit}.")
    if layers // period % stages:
        fewer = available // period // stages * stages * period
        raise InputError(
            f"A pipeline of {stages} stages cannot share {layers} layers{unit}. Its size can be "
            f"{one_of(divisors(layers // period))}" + (f"; or set pipeline_parallel_layers={fewer}." if fewer else ".")
        )
    each = layers // period // stages
    count = _count_laps(layers // stages, period, config)
    microbatches = stages if config.num_pipeline_microbatches < 0 else config.num_pipeline_microbatches
    if microbatches % stages:
        raise InputError(f"num_pipeline_microbatches must be a multiple of the stages: {stages}, {2 * stages}, ...")
    size = stages * each // count
    laps = tuple(tuple(place[lap * size : (lap + 1) * size] for place in run) for lap in range(count))
    rest = [tuple(place[count * size :] for place in run)] * (layers < available)
    index = runs.index(run)
    return [*runs[:index], *laps, *rest, *runs[index + 1 :]], Schedule(stages, microbatches, laps)


def _count_laps(layers_a_stage: int, period: int, config: ParallelConfig) -> int:
    fitting = divisors(layers_a_stage // period)
    at_once = config.num_layers_per_pipeline_stage
    if config.num_pipeline_repeats > 0:
        if config.num_pipeline_repeats not in fitting:
            raise InputError(f"With {layers_a_stage} layer(s) a stage, num_pipeline_repeats can be {one_of(fitting)}.")
        return config.num_pipeline_repeats
    if at_once and at_once not in (sizes := [period * n for n in fitting]):
        raise InputError(f"With {layers_a_stage} layers a stage, num_layers_per_pipeline_stage can be {one_of(sizes)}.")
    return layers_a_stage // (at_once or layers_a_stage)
