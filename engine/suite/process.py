"""One command in a process of its own, with a time limit and a log that holds no secrets."""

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
from maxdeck.engine.train.control import handled_by

GRACE_SECONDS = 60  # For a job to save, once it has been told to stop.
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS)_?KEY)(_(?!PATH|FILE)|$)")
_SHORTEST_SECRET = 8


def censor(variables: Mapping[str, str]) -> Callable[[str], str]:
    """Takes out Hugging Face's tokens, and the values of the environment's variables that are named as secrets."""
    secrets = [x for name, x in variables.items() if _SECRET_NAME.search(name.upper()) and len(x) >= _SHORTEST_SECRET]
    pattern = re.compile("|".join(map(re.escape, sorted(secrets, key=len, reverse=True))) or "(?!)")
    return lambda text: without_tokens(pattern.sub("***", text))


def run_command(
    arguments: Sequence[str], variables: Mapping[str, str], log: Path, limit: float, tick: Callable[[float], None]
) -> tuple[int, bool, int | None]:
    """Its exit code, whether it ran out of time, and the signal that this process got meanwhile."""
    signals: list[int] = []
    began = time.monotonic()
    stopped_at = None
    is_late = False
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with handled_by(lambda number, _: signals.append(number)), log.open("w", 1, "utf-8") as file:
        child = subprocess.Popen([*PROGRAM, *arguments], env=variables, start_new_session=True, **streams)  # type: ignore[call-overload]
        copier = threading.Thread(target=_copy, args=(child.stdout, file, censor(variables)), daemon=True)
        copier.start()
        try:
            while child.poll() is None:
                tick((now := time.monotonic()) - began)
                if stopped_at is None and (signals or now - began > limit):
                    stopped_at = now
                    is_late = not signals
                    child.terminate()
                if stopped_at is not None and (now - stopped_at > GRACE_SECONDS or signals.count(signal.SIGINT) > 1):
                    child.kill()
                time.sleep(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # Nothing that it started may keep the chips.
            child.wait()
            copier.join(5)
    return child.returncode, is_late, next(iter(signals), None)


def _copy(source: IO[bytes], file: IO[str], censored: Callable[[str], str]) -> None:
    with source:
        for line in source:
            with contextlib.suppress(OSError, ValueError):  # A full disk must not leave the job waiting on its pipe.
                file.write(censored(line.decode(errors="replace")))
