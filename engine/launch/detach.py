"""Starts a job in its own session, so that it survives the terminal."""

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.sources import without_secrets
from maxdeck.engine.program import PROGRAM, token_variables
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.lock import exclusive


@dataclass(frozen=True)
class DetachedJob:
    """Holds a detached job's run, its process, and the file that it prints to."""

    run: RunFolder
    process: subprocess.Popen[bytes]
    output: Path

    def wait_until_started(self) -> bool:
        """Waits for the job to start. Returns False if it exits first, from bad input or with nothing to do."""
        watch = Watch(self.run)
        while True:
            has_ended = self.process.poll() is not None
            owner = watch.catch_up().summary.facts.process
            if owner and owner.pid == self.process.pid:
                return True
            if has_ended:
                return False
            time.sleep(0.1 if self.run == self.run.local else 1)

    def take_output(self) -> str:
        """Returns the output of a job that never started, and removes its files."""
        text = self.output.read_text(errors="replace")
        self.output.unlink()
        with contextlib.suppress(OSError):
            self.run.local.logs.rmdir()
            with exclusive(self.run.local.path):  # Releasing the lock removes a folder that is otherwise empty.
                pass
        return text


def detach(command: str, arguments: Sequence[str], config: Config, run: RunFolder) -> DetachedJob:
    """Starts `maxdeck COMMAND` in the background. The access token travels in the environment, not the arguments."""
    with exclusive(run.local.path, run.path):  # Refuses a folder that is in use, before anything is written to it.
        run.local.logs.mkdir(exist_ok=True)
    public = without_secrets(arguments)[0]
    token = config.model.hf_access_token.get_secret_value()
    output = run.local.logs / f"output-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}.txt"
    with output.open("ab") as file:
        process = subprocess.Popen(
            [*PROGRAM, command, "--", *public],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
            env=os.environ | token_variables(token),
            start_new_session=True,
        )
    return DetachedJob(run, process, output)
