"""Keeps Orbax's own account of a failed save off the terminal: dozens of tracebacks, for what is one alert."""

import logging
import sys
from functools import cache

_ORBAX_NOISE = ("size logging disabled", "Handler Commit operations", "Failed to write metadata", "_SignalingThread")


def _is_worth_logging(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    # Orbax stops at the first failed write. Asyncio reports each of the others, task or future, when it is collected.
    is_a_lost_write = "exception was never retrieved" in text and ("orbax" in text or "OCDBT" in text)
    return not is_a_lost_write and not any(noise in text for noise in _ORBAX_NOISE)


@cache
def quieten_orbax() -> None:
    earlier_hook = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        """TensorStore reports here each write that ends after Orbax has given up, and closed its event loop."""
        trace = unraisable.exc_traceback
        if not (trace and trace.tb_frame.f_code.co_name == "call_soon_threadsafe"):
            earlier_hook(unraisable)

    sys.unraisablehook = hook
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(_is_worth_logging)
