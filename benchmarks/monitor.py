"""What `maxdeck monitor` costs, in a real pseudo-terminal, on a made-up log of a million steps.

    python benchmarks/monitor.py

It needs the test extra, 600 MB of disk, and for the bucket SeaweedFS's `weed` on PATH.
"""

import argparse
import contextlib
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog
from maxdeck.engine.runs.watch import read_summary
from pod_log import device_fields, step_fields, write_run

sys.path.append(str(Path(__file__).parent.parent / "tests/helpers"))
from pseudo_terminal import INSTALLED, Terminal
from s3_server import s3_server

IDLE_SECONDS = 20


def seconds_until(terminal, text, since):
    """By the bytes as they arrive, so that the emulator's own time is left out."""
    terminal.is_emulating, terminal.received = False, b""
    while text.encode() not in terminal.received:
        assert terminal.process.poll() is None and time.monotonic() - since < 60, terminal.received
        terminal.read(0.005)
    return time.monotonic() - since


def peak_megabytes(pid):
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def measure(label, place, log, step, size, publish):
    """`log` is the live end of the run, and `publish` makes what it has written visible at `place`."""
    chance, first_frames, delays = random.Random(1), [], []
    for _ in range(15):
        started = time.monotonic()
        with Terminal(INSTALLED, "monitor", place, size=size, COLORTERM="truecolor") as terminal:
            first_frames.append(seconds_until(terminal, "┬", started))  # A tick on a chart's axis.
    with Terminal(INSTALLED, "monitor", place, size=size, COLORTERM="truecolor") as terminal:
        seconds_until(terminal, "┬", time.monotonic())
        for _ in range(10):
            terminal.read(1 + chance.random())
            log.emit("step", **step_fields(step, chance))
            step, since = step + 1, time.monotonic()
            publish()
            delays.append(seconds_until(terminal, f" {step:,}/", since))
        terminal.read(2)
        process, terminal.received = psutil.Process(terminal.process.pid), b""
        busy = sum(process.cpu_times()[:2])
        for _ in range(IDLE_SECONDS // 5):  # A job between two steps still samples its devices.
            log.emit("devices", **device_fields(0, chance))
            publish()
            terminal.read(5)
        busy, sent = sum(process.cpu_times()[:2]) - busy, len(terminal.received)
        terminal.type("+" * 4 + "[")  # Zooming reads the most that it ever does.
        terminal.read(8)
        print(
            f"{label}, {size[0]}x{size[1]}: first frame {statistics.median(first_frames):.2f} s, "
            f"new step at worst {max(delays):.2f} s, idle {busy / IDLE_SECONDS:.1%} of a core and "
            f"{sent / IDLE_SECONDS:.0f} B/s, peak {peak_megabytes(process.pid):.0f} MB",
            flush=True,
        )
    return step


def resume(run, step, hosts):
    log = EventLog(run)
    log.emit("start", format=1, step=step, model="made-up", steps=2 * step, hosts=hosts, devices=4 * hosts)
    log.emit("state", state="training")
    log.emit("devices", **device_fields(0, random.Random(0)))
    return contextlib.closing(log)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the log, which takes minutes to write")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = (args.keep or Path(folder)) / "run"
        run = RunFolder(path) if path.exists() else write_run(path, args.steps, hosts=64)
        step = read_summary(run).steps_done
        for hosts, size in ((1, (80, 24)), (64, (80, 24)), (64, (250, 70))):
            with resume(run, step, hosts) as log:
                step = measure(f"disk, {hosts} host(s)", run.path, log, step, size, lambda: None)
        if not shutil.which("weed"):
            print("The bucket is not measured: weed is not on PATH.")
            return
        with s3_server(folder) as files:
            files.put(str(run.path), "bucket/run", recursive=True)
            with resume(run, step, 64) as log:
                newest = max((run.events / "host0").iterdir())

                def publish():
                    files.pipe(f"bucket/run/events/host0/{newest.name}", newest.read_bytes())

                publish()
                measure("S3 on loopback, 64 hosts", "s3://bucket/run", log, step, (80, 24), publish)


if __name__ == "__main__":
    main()
