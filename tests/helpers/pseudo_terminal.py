"""A program in a real pseudo-terminal, with an emulator that turns its output back into a screen."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pyte

INSTALLED = str(Path(sys.executable).with_name("maxdeck"))
UNSET = ("NO_COLOR", "COLORTERM", "COLUMNS", "LINES", "COLORFGBG", "LC_ALL")


class Terminal:
    """`is_controlling=False` gives a terminal whose loss sends no signal, as some SSH drops do."""

    def __init__(self, *command, size=(80, 24), is_controlling=True, **variables):
        self.master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        self.screen, self.received = pyte.Screen(*size), b""
        self._stream, self.is_emulating = pyte.ByteStream(self.screen), True
        environment = {name: value for name, value in os.environ.items() if name not in UNSET}
        environment |= {"TERM": "xterm-256color", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1", **variables}
        session = ["setsid", *["--ctty"] * is_controlling]
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        self.process = subprocess.Popen([*session, *map(str, command)], env=environment, **streams)
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def read(self, seconds=0.05):
        """Takes in what has arrived, and what arrives in that time."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(OSError):  # The program has closed its end.
            while select.select([self.master], [], [], max(0, deadline - time.monotonic()))[0]:
                data = os.read(self.master, 2**16)
                self.received += data
                self.feed(data if self.is_emulating else b"")

    def feed(self, data):
        self._stream.feed(data)

    def expect(self, wanted, seconds=120):
        deadline = time.monotonic() + seconds
        while wanted not in self.text:
            has_ended = self.process.poll() is not None
            self.read(0.01)
            is_hopeless = has_ended or time.monotonic() > deadline
            assert wanted in self.text or not is_hopeless, f"no {wanted!r} in:\n{self.text}"

    def type(self, keys):
        os.write(self.master, keys.encode())

    def answer(self, keys, seconds=60):
        """Once a prompt reads single keys. Between two prompts the terminal itself would take a Ctrl-U."""
        deadline = time.monotonic() + seconds
        while termios.tcgetattr(self.master)[3] & termios.ICANON:
            self.read(0.01)
            assert time.monotonic() < deadline, self.text
        self.type(keys)

    def exit_code(self, seconds=60):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            self.read()
            assert time.monotonic() < deadline, self.text
        self.read()
        return self.process.returncode

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None
