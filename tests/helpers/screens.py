"""Drives the terminal UI: in this process with Textual's pilot, or as a program in a real tmux."""

import asyncio
import contextlib
import difflib
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from maxdeck.engine.program import PROGRAM
from maxdeck.tui.deck_app import DeckApp
from maxdeck.tui.terminal import DisplayOptions
from pseudo_terminal import UNSET

SMALL, LARGE = (80, 24), (160, 45)
SNAPSHOTS = Path(__file__).resolve().parent.parent / "tui" / "snapshots"
both_sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["80x24", "160x45"])
needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")


def driven(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(test(*arguments, **keywords))

    return run


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.app.screen._compositor.render_strips())

    async def sees(self, *texts, after=(), seconds=60):
        await self.pilot.press(*after)
        await self.until(lambda: all(text in self.screen for text in texts), seconds)

    async def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.screen
            await self.pilot.pause(0.02)


@contextlib.asynccontextmanager
async def showing(make_screen=None, size=SMALL, directory="runs", **options):
    app = DeckApp(make_screen, DisplayOptions(**options), Path(directory))
    async with app.run_test(size=size, notifications=True) as pilot:
        yield User(pilot)


async def assert_snapshot(user, name, volatile=()):
    """Compares the screen's text with a stored one. UPDATE_SNAPSHOTS=1 stores it instead.

    `volatile` are patterns for what differs from machine to machine. Each match is replaced by as many question marks.
    """

    def masked():
        text = user.screen
        for pattern in volatile:
            text = re.sub(pattern, lambda match: "?" * len(match[0]), text)
        return text + "\n"

    path = SNAPSHOTS / f"{name}-{user.app.size.width}x{user.app.size.height}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        await user.pilot.pause(1)
        path.parent.mkdir(exist_ok=True)
        path.write_text(masked(), encoding="utf-8")
    stored = path.read_text(encoding="utf-8")
    with contextlib.suppress(AssertionError):
        await user.until(lambda: masked() == stored, seconds=15)
    difference = "\n".join(difflib.unified_diff(stored.splitlines(), masked().splitlines(), "stored", "shown"))
    assert not difference, f"{path.name} differs. If that is intended, run with UPDATE_SNAPSHOTS=1.\n{difference}"


class Tmux:
    """Runs `maxdeck ARGUMENTS` in a tmux server of its own, and counts the keys that are pressed."""

    def __init__(self, *arguments, size=SMALL, **variables):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
        self.keystrokes = 0
        environment = {name: value for name, value in os.environ.items() if name not in (*UNSET, "TMUX")}
        self._environment = environment | {"LANG": "C.UTF-8", "SHELL": "/bin/sh", **variables}
        command = shlex.join([*PROGRAM, *map(str, arguments)]) + '; echo "exit code $?"; read line'
        window = ["new-session", "-d", "-x", size[0], "-y", size[1], command]
        self._tmux("-f", "/dev/null", "-u", "set", "-g", "status", "off", ";", *window)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._tmux("kill-server")
        self._folder.cleanup()

    @property
    def text(self):
        return self._tmux("capture-pane", "-p")

    def press(self, *keys):
        """Takes tmux's names for keys, such as Enter, Escape, Down, Tab, BTab, C-s and single characters."""
        for key in keys:
            self._tmux("send-keys", key)
            self.keystrokes += 1
            time.sleep(0.3 if key == "Escape" else 0.05)  # A key right after Escape would be read as Alt and that key.

    def type(self, name):
        """Types a name, which does not count as keystrokes."""
        self._tmux("send-keys", "-l", "--", name)

    def expect(self, *texts, after=(), seconds=180):
        self.press(*after)
        self.until(lambda screen: all(text in screen for text in texts), seconds)

    def until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition(screen := self.text):
            assert time.monotonic() < deadline and "exit code " not in screen, screen
            time.sleep(0.1)

    def _tmux(self, *arguments):
        command = ["tmux", "-S", f"{self._folder.name}/socket", *map(str, arguments)]
        return subprocess.run(command, env=self._environment, check=True, capture_output=True, encoding="utf-8").stdout
