"""Runs math-verify in a process of its own, which ends if one comparison takes too long.

The library's own time limit cannot interrupt arithmetic such as 9^{9^{9^9}}, and works only on the main thread.
"""

import atexit
import json
import logging
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache

from maxdeck.engine.errors import JobError

SECONDS_PER_COMPARISON = 5
MAX_ANSWER_CHARACTERS = 2000
_lock = threading.Lock()


@lru_cache(2**14)
def are_equivalent(expected: str, given: str) -> bool:
    """Returns whether two LaTeX formulas are equivalent. A comparison that times out returns False."""
    if len(given) > MAX_ANSWER_CHARACTERS:
        return False
    with _lock:
        if _process().poll() is not None:
            _process.cache_clear()
        process = _process()
        assert process.stdin and process.stdout
        print(json.dumps([expected, given, SECONDS_PER_COMPARISON]), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            process.communicate()
        return reply.strip() == "True"


@cache
def _process() -> "subprocess.Popen[str]":
    """Starts the process in its own session, so that Ctrl-C cannot fail a right answer. It ends with its input."""
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
    assert process.stdout
    if not process.stdout.readline():
        raise JobError("math-verify does not start. Install it again: pip install --force-reinstall math-verify.")
    atexit.register(process.kill)
    return process


def _serve() -> None:
    from math_verify import parse, verify

    def compared(expected: str, given: str) -> bool:
        formulas = [parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in (expected, given)]
        return verify(*formulas, timeout_seconds=None)

    logging.disable()  # It warns that it has no time limit.
    replies = sys.stdout
    sys.stdout = sys.stderr
    compared("\\frac{1}{2}", "x + 1")  # The first call builds the parser, which must not count against the limit.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        expected, given, seconds = json.loads(line)
        signal.alarm(seconds)  # Without a handler, the kernel ends the process.
        is_equivalent = compared(expected, given)
        signal.alarm(0)
        print(is_equivalent, file=replies, flush=True)


if __name__ == "__main__":
    _serve()
