"""Implements `rl --rehearse`, which samples and scores a job's first batches without training or writing anything."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax

from maxdeck.engine.config.schema import Config
from maxdeck.engine.jobs.build import build_job, training_mesh
from maxdeck.engine.jobs.initial_state import starting_state
from maxdeck.engine.rl.groups import Group
from maxdeck.engine.rl.rehearsal import judge
from maxdeck.engine.rl.rollouts import Rollouts
from maxdeck.engine.runs.folder import RunFolder


def rehearse(
    config: Config, run: RunFolder, devices: Sequence[jax.Device], count: int, progress: Callable[[str, int, int], None]
) -> dict[str, Any]:
    """Returns the report on the `count` prompts that the job would take next, with the weights that it would have."""
    with jax.default_matmul_precision(config.compute.matmul_precision):
        job = build_job(config, run, training_mesh(config, devices))
        source = job.kind.open_source(job)
        assert isinstance(source, Rollouts) and job.tokenizer
        state = starting_state(job, source, cache(job.load_frozen))
        groups = list[Group]()
        progress("sampling", 0, count)
        for batch in source.rehearse(state, count):
            groups += batch
            progress("sampling", len(groups), count)
    most_tokens = job.config.data.max_target_length - job.config.decode.max_prefill_predict_length
    return judge(groups, source.rewards, job.tokenizer, most_tokens)
