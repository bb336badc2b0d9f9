"""A run under faults, and a long one.

    python benchmarks/faults.py kills FOLDER [--kills 50] [--seed 0]
    python benchmarks/faults.py endurance FOLDER [--steps 20000]

`kills` ends a job of two processes again and again: in a step, in a restore, and in a save, by SIGKILL or SIGTERM.
The run must end with the losses, weights and optimizer state of one that was left alone. The exit code says if it did.
"""

import argparse
import contextlib
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from maxdeck.engine.formats.native import read_record
from maxdeck.engine.runs.events import history, read_events

PROGRAM = [sys.executable, "-P", "-m", "maxdeck"]
JOB = """base_emb_dim=64 base_mlp_dim=128 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=2
head_dim=16 vocab_size=264 max_target_length=32 global_batch_size=4 tokenizer_path=bytes dtype=float32 hardware=cpu
dataset_path=texts.jsonl learning_rate=1e-3 learning_rate_schedule_steps=100000 warmup_steps_fraction=0
max_num_checkpoints_to_keep=2"""
TIERS = "dropout_rate=0.1 checkpoint_period=40 local_checkpoint_directory=near local_checkpoint_period=15"
PHASES = ("step", "restore", "save")


def write_texts(folder):
    draw, words = random.Random(0), json.__doc__.split()
    texts = (" ".join(draw.choices(words, k=draw.randint(1, 12))) for _ in range(200))
    (folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@contextlib.contextmanager
def started(folder, command):
    with (folder / "output.txt").open("w") as output:
        process = psutil.Popen([*PROGRAM, *command.split()], cwd=folder, stdout=output, stderr=output)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()


class Attempt:
    """One start of the job, as it can be seen from outside."""

    def __init__(self, folder, launcher):
        self.folder, self.launcher = folder, launcher
        self._earlier = self._logs()

    def _logs(self):
        return set(self.folder.glob("runs/hit/events/host0/*"))

    def printed(self):
        return (self.folder / "output.txt").read_text()

    def phase(self):
        """Steps and saves count once a checkpoint has been made, so that there is progress between the kills."""
        if not (logged := "".join(path.read_text() for path in self._logs() - self._earlier)):
            return "restore" if "Restoring" in self.printed() else "start"
        drafts = [*self.folder.glob("runs/hit/checkpoints/.*"), *self.folder.glob("near/*/*/.*")]
        return "start" if 'checkpoint","step"' not in logged else "save" if drafts else "step"

    def wait_for(self, phase, draw):
        """Returns at a random moment of that phase, with what the job is then doing: a restore may just have ended."""
        while True:
            is_in_it = self.phase() == phase
            time.sleep(draw.uniform(0, 0.1 if phase == "restore" else 0.5) if is_in_it else 0.01)
            if is_in_it and ((now := self.phase()) == phase or phase == "restore"):
                return now
            assert self.launcher.poll() is None, self.printed()


def kills(folder, count, seed):
    draw, hits, job = random.Random(seed), Counter(), f"launch local {JOB} {TIERS}"
    for index in range(count):
        phase, number, host = PHASES[index % 3], (signal.SIGKILL, signal.SIGTERM)[index % 2], draw.randrange(2)
        with started(folder, f"{job} run_name=hit steps=100000") as launcher:
            found = Attempt(folder, launcher).wait_for(phase, random.Random(draw.random()))
            next(x for x in launcher.children() if f"process_id={host}" in x.cmdline()).send_signal(number)
            assert launcher.wait(120), "the job ended as if nothing had happened"
        hits[found, number.name] += 1
        done = len(history(folder / "runs/hit/events")[0])
        print(f"{number.name} to host{host} in a {found}, with {done} steps logged", flush=True)
    runs, steps = [folder / "runs" / name for name in ("hit", "calm")], done + 20
    for run in runs:
        with started(folder, f"{job} run_name={run.name} steps={steps}") as launcher:
            assert launcher.wait() == 0, (folder / "output.txt").read_text()
    losses = [[(row["step"], row["loss"]) for row in history(run / "events")[0]] for run in runs]
    arrays = [read_record(run / f"checkpoints/{steps - 1}")["arrays"] for run in runs]
    compared = subprocess.run([*PROGRAM, "inspect", runs[0], "--diff", runs[1]], capture_output=True, check=False)
    is_same = len(losses[0]) == steps and losses[0] == losses[1]
    is_same &= arrays[0] == arrays[1] and b"are equal" in compared.stdout
    print(", ".join(f"{n} x {name} in a {phase}" for (phase, name), n in sorted(hits.items())))
    print(f"After {steps} steps, losses, weights and optimizer state {'are' if is_same else 'ARE NOT'} the same.")
    return is_same


def endurance(folder, steps):
    run, samples = folder / "runs/long", []
    with started(folder, f"train {JOB} run_name=long steps={steps} checkpoint_period=100") as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                if saved := [int(path.name) for path in run.glob("checkpoints/[0-9]*")]:
                    samples.append((max(saved), job.memory_info().rss / 1e6, job.num_fds(), job.num_threads()))
            time.sleep(0.2)
    for tenth in (1, 3, 5, 7, 9):
        _, memory, files, threads = zip(*(x for x in samples if x[0] * 10 // steps == tenth), strict=True)
        middle = [statistics.median(values) for values in (memory, files, threads)]
        print("From step {:,}: {:.0f} MB, {:.0f} open files, {:.0f} threads".format(tenth * steps // 10, *middle))
    events = [*read_events(run / "events")]
    states = itertools.pairwise(event for event in events if event["type"] == "state")
    held = statistics.median(after["time"] - before["time"] for before, after in states if before["state"] == "saving")
    whole = [event["seconds"] for event in events if event["type"] == "checkpoint"]
    print(f"{len(whole)} saves took {statistics.median(whole):.3f} s each, and held training for {held:.3f} s")
    return job.returncode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kills", "endurance"])
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000)
    options = parser.parse_args()
    (folder := options.folder.resolve()).mkdir(parents=True)
    write_texts(folder)
    is_kills = options.what == "kills"
    sys.exit(not (kills(folder, options.kills, options.seed) if is_kills else endurance(folder, options.steps)))
