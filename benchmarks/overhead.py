"""What maxdeck itself costs: the loop's work between steps, and the time to help or to a config error.

python benchmarks/overhead.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from throughput import SHAPES, WARM_UP_STEPS, train


def command_seconds(*arguments):
    program, seconds = Path(sys.executable).with_name("maxdeck"), []
    for _ in range(15):
        started = time.perf_counter()
        subprocess.run([program, *arguments], capture_output=True, check=False)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main():
    print(f"maxdeck --help: {command_seconds('--help'):.2f} s")
    print(f"a config error: {command_seconds('train', 'learning_rate=fast', 'stepz=3'):.2f} s")
    real_data = ["dataset_type=grain", "dataset_path=python-stdlib", "tokenizer_path=bytes"]
    with tempfile.TemporaryDirectory() as folder:
        events = train(folder, "cpu", SHAPES["cpu"]["dense"], WARM_UP_STEPS + 60, real_data)
    steps = [event for event in events if event["type"] == "step"][WARM_UP_STEPS:]
    for field, label in (("host_seconds", "the loop's own work"), ("dispatch_seconds", "JAX's dispatch of the step")):
        milliseconds = [1000 * step[field] for step in steps]
        median, high = statistics.median(milliseconds), statistics.quantiles(milliseconds, n=10)[-1]
        print(f"{label}: median {median:.2f} ms a step, 90th percentile {high:.2f} ms")


if __name__ == "__main__":
    main()
