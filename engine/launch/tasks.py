"""Runs maxdeck commands in the background for the terminal UI, and records them so that they outlive it.

Each task has a folder in the cache, with its record, what it printed and its exit code.
"""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maxdeck.engine.errors import InputError
from maxdeck.engine.notices import without_tokens
from maxdeck.engine.program import PROGRAM, token_variables
from maxdeck.engine.runs.liveness import is_alive, process_record
from maxdeck.engine.runs.records import Process, Record
from maxdeck.engine.storage.files import cache_folder, write_atomically
from maxdeck.engine.text import one_line, printable

MAX_ENDED_TASKS = 100
MAX_OUTPUT_BYTES = 2**20
# The shell waits for the command, even when the task is cancelled, and stores its exit code in the file $0.
_RECORD_EXIT_CODE = 'trap : TERM; "$@"; echo $? > "$0"'
TaskState = Literal["running", "done", "failed", "cancelled", "lost"]


class TaskRecord(Record):
    """Holds what a task runs, where, and in which process."""

    title: str
    arguments: list[str]
    working_directory: str
    process: Process


@dataclass(frozen=True)
class TaskStatus:
    """Holds a task's state, and the end of what it has printed. A task is "lost" if it was killed from outside."""

    state: TaskState
    code: int | None
    seconds: float
    stdout: str
    stderr: str

    @property
    def progress(self) -> str:
        """Returns one line: the latest progress of a running task, the result of one that is done, or the error."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        if errors:
            return one_line(errors[0].removeprefix("error: "))
        if self.state == "done" and (lines := self.stdout.strip().splitlines()):
            if len(lines) <= 2:
                return one_line(lines[-1])
            sentence = re.match(r".*?\.(?= |$)", lines[0])
            return one_line(sentence[0]) if sentence else f"{len(lines):,} lines of output"
        return one_line((self.stderr.strip() or self.stdout.strip()).rpartition("\n")[2])


@dataclass(frozen=True)
class Task:
    """Refers to one background command."""

    folder: Path
    record: TaskRecord

    @property
    def title(self) -> str:
        """Returns what the task does, in a few words."""
        return one_line(self.record.title)

    @property
    def command(self) -> str:
        """Returns the command as it would be typed in a shell."""
        return command_text(self.record.arguments)

    def read(self) -> TaskStatus:
        """Reads the task's state and output."""
        is_running = is_alive(self.record.process)  # Asked first, so that an ended task's files are complete.
        code = None
        ended = time.time() if is_running else self.record.process.started
        with suppress(OSError, ValueError):
            code = int((self.folder / "exit-code").read_text())
            ended = (self.folder / "exit-code").stat().st_mtime
        state: TaskState
        if code == 0:
            state = "done"
        elif code is None and is_running:
            state = "running"
        elif (self.folder / "cancelled").exists():
            state = "cancelled"
        else:
            state = "lost" if code is None else "failed"
        seconds = max(0, ended - self.record.process.started)
        return TaskStatus(state, code, seconds, self._output("stdout.txt"), self._output("stderr.txt"))

    def cancel(self) -> None:
        """Sends SIGTERM to a running task and its children. A job that it has detached goes on."""
        if is_alive(self.record.process):
            (self.folder / "cancelled").touch()
            with suppress(ProcessLookupError):
                os.killpg(self.record.process.pid, signal.SIGTERM)

    def _output(self, name: str) -> str:
        with suppress(OSError), (self.folder / name).open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
            lines = file.read().decode(errors="replace").split("\n")
            return printable("\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines))
        return ""


def command_text(arguments: Sequence[str]) -> str:
    """Returns a maxdeck command as it would be typed in a shell, without any access token."""
    return printable(without_tokens(shlex.join(["maxdeck", *arguments])))


def start_task(arguments: Sequence[str], title: str, working_directory: str | None = None) -> Task:
    """Starts `maxdeck ARGUMENTS` in a session of its own. An access token travels in the environment."""
    from maxdeck.engine.config.sources import without_secrets  # It is slow to import.

    public, token = without_secrets(arguments)
    working_directory = working_directory or str(Path.cwd())
    _delete_old_tasks()
    try:
        _tasks_folder().mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"{time.time_ns()}-", dir=_tasks_folder()))  # Only this user reads it.
        with (folder / "stdout.txt").open("wb") as stdout, (folder / "stderr.txt").open("wb") as stderr:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _RECORD_EXIT_CODE, folder / "exit-code", *PROGRAM, *public],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=working_directory,
                env=os.environ | token_variables(token),
                start_new_session=True,
            )
        record = TaskRecord(
            title=title,
            arguments=public,
            working_directory=working_directory,
            process=process_record(process.pid),
        )
        write_atomically(folder / "task.json", record.model_dump_json().encode(), durable=False)
    except OSError as error:
        raise InputError(f"Cannot start the task: {error.strerror}: {error.filename}.") from error
    return Task(folder, record)


def list_tasks() -> list[Task]:
    """Returns this host's tasks, the newest first."""
    tasks = []
    for path in sorted(_tasks_folder().glob("*/task.json"), reverse=True):
        with suppress(OSError, ValueError):
            tasks.append(Task(path.parent, TaskRecord.model_validate_json(path.read_bytes())))
    return tasks


def _tasks_folder() -> Path:
    return cache_folder().absolute() / "tasks" / socket.gethostname()  # Hosts may share a home folder.


def _delete_old_tasks() -> None:
    ended = [task for task in list_tasks() if not is_alive(task.record.process)]
    for task in ended[MAX_ENDED_TASKS:]:
        shutil.rmtree(task.folder, ignore_errors=True)
