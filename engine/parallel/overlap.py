"""What the step asks of XLA's scheduler."""

from maxdeck.engine.config.schema import ParallelConfig
from maxdeck.engine.parallel.layout import Layout

# These shift a scanned layer's all-gathers one trip earlier, in the forward and the backward loop.
_GATHERING_AHEAD = {"tpu": ("xla_tpu_enable_ici_ag_pipelining", "xla_tpu_enable_ag_backward_pipelining")}


def compiler_options(layout: Layout, config: ParallelConfig) -> dict[str, bool]:
    is_wanted = config.gather_weights_ahead and layout.plan.at_rest["embed"]
    return dict.fromkeys(_GATHERING_AHEAD.get(layout.platform, ()) if is_wanted else (), True)
