"""What the deck costs with 2,000 runs, in a real pseudo-terminal.

    python benchmarks/deck.py

Each run is made up, with 2,000 steps, a whole config and three checkpoints. One more is live. The last part adds a
bucket whose server, on loopback, accepts requests and never answers. It needs the test extra.
"""

import argparse
import os
import random
import re
import shutil
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
from monitor import IDLE_SECONDS, peak_megabytes, seconds_until

from maxdeck.engine.config.show import defaults, to_yaml
from maxdeck.engine.runs.liveness import this_process
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.recent import remember_folder
from pod_log import device_fields, write_run

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
from pseudo_terminal import INSTALLED, Terminal


def write_runs(count):
    """The logs are hard links to one, to spare the disk. Every run is still read and parsed on its own."""
    first = write_run(Path("template"), 2000, hosts=1)
    log = EventLog(first)
    log.emit("state", state="done", reason="steps")
    log.close()
    for step in (499, 999, 1999):
        (first.checkpoints / str(step)).mkdir(parents=True)
    config = to_yaml(defaults() | {"run_name": "NAME", "learning_rate": 12345.0})
    for number in range(count):
        folder = Path(shutil.copytree(first.path, f"runs/sweep-{number:04}", copy_function=os.link))
        own = config.replace("NAME", folder.name).replace("12345.0", f"{(number * 37 % count + 1) * 1e-7:.7f}")
        (folder / "config.yml").write_text(own)


def delay(terminal, keys, is_shown):
    """Returns the seconds from typing until the screen shows the result, without the emulator's own time."""
    terminal.read(0.15)
    assert not is_shown(terminal.text), terminal.text
    emulating = 0.0
    typed = time.monotonic()
    terminal.type(keys)
    while True:
        terminal.is_emulating, terminal.received = False, b""
        terminal.read(0.002)
        arrived = time.monotonic()
        terminal.is_emulating = True
        if terminal.received:
            terminal.feed(terminal.received)
            if is_shown(terminal.text):
                return arrived - typed - emulating
            emulating += time.monotonic() - arrived
        assert arrived - typed < 30, terminal.text


def cursor_line(screen):
    return next((number, line[:16]) for number, line in enumerate(screen.splitlines()) if line.startswith("│>"))


def moves(terminal, keys, times):
    found = []
    for _ in range(times):
        terminal.read(0.15)
        before = cursor_line(terminal.text)
        found.append(
            delay(terminal, keys, lambda screen, before=before: "│>" in screen and cursor_line(screen) != before)
        )
    return found


def key_delays(terminal):
    def showing(keys, pattern):
        return delay(terminal, keys, lambda screen: re.search(pattern, screen))

    found = {
        "move": moves(terminal, "j", 15),
        "page": moves(terminal, "\x1b[6~", 5),
        "filter": [],
        "view": [],
        "sort": [],
        "Esc": [],
    }
    for _ in range(3):
        found["filter"] += [showing("/", "keep the filter"), showing("7", r"Runs.* \([\d,]+ of")]
        found["Esc"] += [showing("\x1b", "/ filter")]
        showing("/lr<1e-", "keep the filter")
        found["filter"] += [showing("4", "learning_rate"), showing("\r", "/ filter")]
        showing("\x1b", r"Runs.* \([\d,]+\)")
        found["view"] += [showing("2", r"Checkpoints \("), showing("1", r"─ Runs")]
        found["sort"] += [showing("O", "name ↓"), showing("O", "name ↑")]
    return found


def describe(delays):
    return ", ".join(
        f"{name} {statistics.median(x) * 1e3:.0f} (worst {max(x) * 1e3:.0f})" for name, x in delays.items()
    )


def first_frame(size, text, before=lambda: None):
    times = []
    for _ in range(9):
        before()
        started = time.monotonic()
        with Terminal(INSTALLED, size=size, COLORTERM="truecolor") as terminal:
            times.append(seconds_until(terminal, text, started))
    return statistics.median(times)


def measure_first_visit(count, size):
    def forget():
        shutil.rmtree("cache/maxdeck/run-index", ignore_errors=True)

    frame, row = first_frame(size, "Checkpoints", forget), first_frame(size, "sweep-", forget)
    forget()
    started = time.monotonic()
    with Terminal(INSTALLED, size=size, COLORTERM="truecolor") as terminal:
        terminal.expect("sweep-")
        terminal.read(2)
        delays = {"move": moves(terminal, "j", 15)}
        terminal.expect(f"({count:,})", seconds=600)
        seconds = time.monotonic() - started
        terminal.read(3)
    print(f"First visit: first frame {frame:.2f} s, first runs {row:.2f} s, all {seconds:.0f} s", flush=True)
    print(f"  ms for a key, while it reads: {describe(delays)}", flush=True)


def measure(label, count, size, live):
    frame = first_frame(size, "sweep-")
    with Terminal(INSTALLED, size=size, COLORTERM="truecolor") as terminal:
        terminal.expect(f"({count:,})")
        terminal.read(3)
        delays = key_delays(terminal)
        terminal.type("o")
        terminal.expect("Sort by")
        terminal.type("\r")  # The usual order, which selects the live run.
        terminal.expect("X stop")
        terminal.read(3)
        process = psutil.Process(terminal.process.pid)
        busy = sum(process.cpu_times()[:2])
        for _ in range(IDLE_SECONDS // 5):  # A job between two steps still samples its devices.
            live.emit("devices", **device_fields(0, random.Random(0)))
            terminal.read(5)
        busy = (sum(process.cpu_times()[:2]) - busy) / IDLE_SECONDS
        opening = delay(terminal, "\r", lambda screen: "Overview" in screen)
        print(
            f"{label}, {size[0]}x{size[1]}: first frame {frame:.2f} s, idle {busy:.1%} of a core, "
            f"peak {peak_megabytes(process.pid):.0f} MB, the dashboard opens in {opening:.2f} s\n"
            f"  ms for a key: {describe(delays)}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=2000)
    count = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as silent:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        write_runs(count)
        measure_first_visit(count, (80, 24))
        count += 1
        live = EventLog(write_run(Path("runs/live"), 2000, hosts=1))
        live.emit("start", format=1, step=2000, model="made-up", steps=4000, process=this_process())
        live.emit("state", state="training")
        for size in ((80, 24), (160, 45)):
            measure("Later visits", count, size, live)
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        os.environ |= {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        remember_folder("s3://silent/runs")
        measure("With a bucket that never answers", count, (80, 24), live)
        live.close()


if __name__ == "__main__":
    main()
