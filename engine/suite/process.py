"""Runs one command in its own process, with a time limit and a log from which secrets are removed."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from maxdeck.engine.notices import without_tokens
from maxdeck.engine.program import PROGRAM
from maxdeck.engine.train.signals import handled_by

GRACE_SECONDS = 60  # For a job to save, once it has been told to stop.
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_?KEY)(_(?!PATH|FILE)|$)")
_SHORTEST_SECRET = 8


def censor(variables: Mapping[str, str]) -> Callable[[str], str]:
    """Returns a function that masks Hugging Face tokens, and the values of variables whose names suggest a secret."""
    secrets = [x for name, x in variables.items() if _SECRET_NAME.search(name.upper()) and len(x) >= _SHORTEST_SECRET]
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))) or "(?!)")
    return lambda text: without_tokens(pattern.sub("***", text))


def run_command(
    arguments: Sequence[str], variables: Mapping[str, str], log: Path, limit: float, tick: Callable[[float], None]
) -> tuple[int, bool, int | None]:
    """Runs a maxdeck command, and calls `tick` with the elapsed seconds while it runs.

    Returns its exit code, whether it timed out, and the first signal that this process received meanwhile.
    """
    signals: list[int] = []
    began = time.monotonic()
    stopped_at = None
    timed_out = False
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with handled_by(lambda number, _: signals.append(number)), log.open("w", 1, "utf-8") as file:
        child = subprocess.Popen([*PROGRAM, *arguments], env=variables, start_new_session=True, **streams)  # type: ignore[call-overload]
        copier = threading.Thread(target=_copy, args=(child.stdout, file, censor(variables)), daemon=True)
        copier.start()
        try:
            while child.poll() is None:
                now = time.monotonic()
                tick(now - began)
                if stopped_at is None and (signals or now - began > limit):
                    stopped_at = now
                    timed_out = not signals
                    child.terminate()
                if stopped_at is not None and (now - stopped_at > GRACE_SECONDS or signals.count(signal.SIGINT) > 1):
                    child.kill()
                time.sleep(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # Nothing that it started may keep the chips.
            child.wait()
            copier.join(5)
    return child.returncode, timed_out, next(iter(signals), None)


def _copy(source: IO[bytes], file: IO[str], censored: Callable[[str], str]) -> None:
    with source:
        for line in source:
            with contextlib.suppress(OSError, ValueError):  # A full disk must not leave the job waiting on its pipe.
                file.write(censored(line.decode(errors="replace")))
