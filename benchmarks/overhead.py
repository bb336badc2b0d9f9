"""What maxdeck itself costs: the loop's work between steps, and the time to help or to a config error.

    python benchmarks/overhead.py
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from throughput import maxdeck_steps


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
    # host_seconds runs from the end of one wait for the devices to the next: the event, the batch, the dispatch.
    milliseconds = [1000 * step["host_seconds"] for step in maxdeck_steps("cpu", 60, real_data)]
    median, high = statistics.median(milliseconds), statistics.quantiles(milliseconds, n=10)[-1]
    print(f"the loop between steps: median {median:.2f} ms, 90th percentile {high:.2f} ms")


if __name__ == "__main__":
    main()
