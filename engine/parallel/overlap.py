"""What the step asks of XLA's scheduler, so that weights travel while the chip computes."""

from typing import Any

from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.parallel.layout import Layout


def compiler_options(layout: Layout, config: ParallelConfig) -> dict[str, Any]:
    return {}
