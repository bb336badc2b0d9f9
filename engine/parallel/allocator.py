"""Tunes glibc's malloc so that steps on a CPU reuse the pages of their temporaries.

By default glibc would unmap those pages, and fault them in again, at every step.
"""

import ctypes
import os
import platform

from maxdeck.engine.runs.resource_usage import host_memory

# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_libc: ctypes.CDLL | None = None


def use_one_heap() -> None:
    """Makes all threads share one heap, because a thread's own arena cannot hold a large block.

    Call it before JAX starts its threads. It does nothing if the user has tuned malloc.
    """
    global _libc
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_ARENA_MAX, 1)


def keep_freed_memory(step_bytes: int) -> None:
    """Stops malloc from returning freed memory to the system, if the host has memory to spare.

    A heap that never shrinks may grow to several times `step_bytes`.
    """
    usage = host_memory()
    if _libc and 4 * step_bytes < usage["memory_total"] - usage["memory_used"]:
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, -1)
