"""Replaces, while a step is lowered for absent chips, the parts of JAX that would ask a chip."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from unittest.mock import patch

from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.sharding import AbstractMesh, use_abstract_mesh
from jax.stages import Traced

from maxdeck.engine.aot.targets import AbsentLayout
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.kernel_names import STAND_IN

_CUDNN_VERSION = 91200  # The oldest that JAX's CUDA 13 wheels accept.


@contextmanager
def as_if_attached(layout: Layout) -> Iterator[None]:
    """Makes tracing and lowering behave as they would on the chip that the layout stands in for, if there is one."""
    with ExitStack() as stack:
        if isinstance(layout, AbsentLayout):
            chip = layout.absent
            lower = partialmethod(Traced.lower, lowering_platforms=("cuda" if chip.platform == "gpu" else "tpu",))
            stack.enter_context(patch.object(Traced, "lower", lower))
            # Outside `shard_map`, as on one device, Pallas finds the chip's kind here.
            stack.enter_context(use_abstract_mesh(AbstractMesh((), (), abstract_device=chip.abstract)))
            if chip.platform == "gpu":
                stack.enter_context(_without_a_card(chip.compute_capability))
        yield


@contextmanager
def _without_a_card(compute_capability: str) -> Iterator[None]:
    """Lets JAX's cuDNN binding accept and refuse the shapes that it would on a card of this compute capability."""
    answers = {
        "check_cudnn_version": lambda: _CUDNN_VERSION,
        "check_compute_capability": lambda least: float(least) <= float(compute_capability),
        "is_cuda_compute_capability_equal": lambda other: other == compute_capability,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(cudnn, name, answer))
        yield


@contextmanager
def opaque_cudnn_calls() -> Iterator[None]:
    """Lowers cuDNN's attention to custom calls that XLA does not know, since cuDNN compiles only on a card.

    The calls keep their operands, results and layouts, so XLA assigns the same buffers, except cuDNN's workspace.
    """
    real_name = cudnn.get_custom_call_name
    with patch.object(cudnn, "get_custom_call_name", lambda *args, **kwargs: STAND_IN + real_name(*args, **kwargs)):
        yield
