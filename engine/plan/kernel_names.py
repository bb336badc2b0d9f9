"""Names the kernel behind a custom call, in the same way for a lowered program and for a compiled one."""

import re

STAND_IN = "stand_in"  # The prefix of a cuDNN call's target, in a program that is compiled without a card.
_PALLAS_ON_GPU = {"mosaic_gpu": "pallas_mosaic_gpu", "triton": "pallas_triton"}


def kernel_name(target: str, label: str, attributes: str) -> str | None:
    """Returns the name of the kernel that a custom call runs, or None if the call is XLA's own.

    `label` is the name that a TPU kernel was given, and `attributes` is the text of the call's backend config.
    """
    if target == "tpu_custom_call":
        return re.sub(r"[._\d]+$", "", label)
    if "__cudnn$fmha" not in target:
        return next((name for word, name in _PALLAS_ON_GPU.items() if word in target), None)
    return f"cudnn_{_cudnn_form(target, attributes)}_{'bwd' if 'Backward' in target else 'fwd'}"


def _cudnn_form(target: str, attributes: str) -> str:
    segments = re.search(r"max_seg_per_batch\W+(\d+)", attributes)
    if segments and int(segments[1]) > 1:
        return "packed"
    return "masked" if "Bias" in target else "causal"
