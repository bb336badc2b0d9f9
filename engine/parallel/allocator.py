"""Lets a CPU's steps reuse their temporaries' pages. glibc would unmap them, and fault them in again, at every step."""

import ctypes
import os
import platform
from pathlib import Path

from maxdeck.engine.runs.resource_usage import host_usage

# From malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_libc: ctypes.CDLL | None = None


def use_one_heap() -> None:
    """Before JAX starts its threads: a thread's own heap cannot hold a large block. A user's own settings win."""
    global _libc
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        _libc = ctypes.CDLL(None)
        _libc.mallopt(_ARENA_MAX, 1)


def keep_freed_memory(step_bytes: int) -> None:
    """Only with room to spare, since a heap that is never returned may come to hold several steps' worth."""
    usage = host_usage(Path())
    if _libc and 4 * step_bytes < usage["memory_total"] - usage["memory_used"]:
        _libc.mallopt(_MMAP_MAX, 0)
        _libc.mallopt(_TRIM_THRESHOLD, -1)
