"""Removes from standard output the reports of Gloo, which runs CPU hosts' collectives and has no setting to be quiet.

The filter is a process of its own, so that it still passes on the last lines of a job that JAX aborts.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

_START = b"[Gloo] Rank "
_REST = re.compile(rb"(\d| is connected to | peer ranks\. |Expected number of connected peer ranks is : )*\n")
_CLOSING_SECONDS = 2  # A child process that is still running keeps the filter's input open.


def without_reports(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the text that is not Gloo's. Its threads print a report in pieces, so several may be interleaved."""
    unfinished = 0
    for line in lines:
        if _START in line:
            unfinished += line.count(_START) - 1
            yield line.partition(_START)[0]
        elif unfinished and _REST.fullmatch(line):
            unfinished -= 1
        else:
            yield line


@contextmanager
def gloo_filtered() -> Iterator[None]:
    """Passes descriptor 1 through the filter within the block."""
    sys.stdout.flush()
    original = os.dup(1)
    # In a session of its own, it survives Ctrl-C.
    process = subprocess.Popen([sys.executable, "-I", "-S", __file__], stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    with process.stdin:
        os.dup2(process.stdin.fileno(), 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSING_SECONDS)


if __name__ == "__main__":
    with open(1, "wb", buffering=0) as output:
        for text in without_reports(sys.stdin.buffer):
            with suppress(OSError):  # A reader that has gone must not stop the job.
                output.write(text)
