"""What each of several hosts does and prints: real processes on loopback, whose calls are counted."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from maxdeck.engine.parallel.gloo import without_reports
from processes import JOB, RUN, assert_as_on_one_host, by_hand, free_port, place, started
from support import in_a_process, maxdeck, metrics, sentences, write_jsonl, write_sentences


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    write_sentences(count=400)


@pytest.fixture
def in_each_host(monkeypatch):
    """Runs some code in each training process as it starts, with `HOST` set to the process's index."""

    def install(code):
        Path("site").mkdir()
        Path("site/planted.py").write_text(code)
        Path("site/sitecustomize.py").write_text(
            "import builtins, sys\n"
            "for word in sys.orig_argv:\n"
            "    if word.startswith('process_id='):\n"
            "        builtins.HOST = int(word.partition('=')[2])\n"
            "        import planted\n"
        )
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")])))

    return install


def lines_of(path):
    return Path(path).read_text().splitlines()


# It writes each step's number, and between those each call of the coordinator's client.
COUNTING_CALLS = """
import jax
from jax._src.distributed import global_state
from maxdeck.engine.train.metrics import MetricsLogger

calls = open(f"calls{HOST}.txt", "w", buffering=1)

class Counting:
    def __init__(self, client):
        self.client = client

    def __getattr__(self, name):
        print(name, file=calls)
        return getattr(self.client, name)

def step(self, number, *arguments, original=MetricsLogger.step, **extras):
    if number == 0:
        global_state.client = Counting(global_state.client)
    print(number, file=calls)
    return original(self, number, *arguments, **extras)

MetricsLogger.step = step
"""


def steps_with_calls(host):
    found = set()
    for line in lines_of(f"calls{host}.txt"):
        if line.isdecimal():
            step = int(line)
        else:
            found.add(step)
    return found


@pytest.mark.short
def test_an_ordinary_step_does_not_call_the_coordinator(in_each_host):
    in_each_host(COUNTING_CALLS)
    keys = ["steps=30", "eval_interval=-1", "enable_checkpointing=false"]
    codes, errors = by_hand(keys, keys)
    assert codes == [0, 0] and len(metrics("r")) == 30, errors
    assert steps_with_calls(0) == steps_with_calls(1) == {0, 29}


# Host 1 gets SIGTERM in step 12, and host 0's timed save falls due in step 5.
ASKING = """
import os, signal
from maxdeck.engine.train.checkpointing import SaveTimer
from maxdeck.engine.train.metrics import MetricsLogger

def step(self, number, *arguments, original=MetricsLogger.step, **extras):
    global latest
    latest = number
    if (HOST, number) == (1, 12):
        os.kill(os.getpid(), signal.SIGTERM)
    return original(self, number, *arguments, **extras)

MetricsLogger.step = step
SaveTimer.is_due = property(lambda self: latest >= 5 and not self._has_saved)
"""


def test_one_host_s_signal_or_timer_takes_effect_on_all_a_step_later(in_each_host):
    in_each_host(ASKING)
    keys = ["steps=30", "eval_interval=-1"]
    codes, errors = by_hand(keys, keys)
    assert codes == [143, 143] and len(metrics("r")) == 14, errors
    assert {path.name for path in RUN.glob("checkpoints/[0-9]*")} - {"0"} == {"6", "13"}


FAILING = """
from maxdeck.engine.train.metrics import MetricsLogger

def step(self, number, *arguments, original=MetricsLogger.step, **extras):
    if (HOST, number) == (FAILING_HOST, 5):
        raise ZeroDivisionError("planted")
    return original(self, number, *arguments, **extras)

MetricsLogger.step = step
"""


@pytest.mark.parametrize("host", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_host_that_waits_in_a_collective_names_the_one_that_failed(in_each_host, host):
    in_each_host(FAILING.replace("FAILING_HOST", str(host)))
    keys = ["steps=30", "eval_interval=-1", "jax_distributed_heartbeat_timeout=1000"]
    codes, errors = by_hand(keys, keys)
    assert codes == [1, 1] and f"host{host} failed: planted" in errors[1 - host], errors


# Host 1 is always short of data, so it reads a step's loss before host 0 has dispatched the next step.
STARVED = """
from maxdeck.engine.data.loader.prefetch import Prefetcher

Prefetcher.is_ready = lambda self: HOST == 0
"""


@pytest.mark.slow
def test_hosts_that_meet_a_nan_at_different_points_of_a_step_both_exit(in_each_host):
    in_each_host(STARVED)
    keys = ["steps=30", "eval_interval=-1", "learning_rate=1e30", "jax_distributed_heartbeat_timeout=1000"]
    codes, errors = by_hand(keys, keys)
    assert codes == [1, 1] and all("so the run stopped without saving" in error for error in errors), errors


# It writes each evaluation document that is tokenized in the last evaluation, and the thread that did it.
COUNTING_DOCUMENTS = """
import threading
from maxdeck.engine.data.corpus import TextCorpus
from maxdeck.engine.train.evaluator import Evaluator

read = None

def run(self, state, done, original=Evaluator.run):
    global read
    read = open(f"read{HOST}.txt", "w", buffering=1)
    original(self, state, done)

def document(self, index, original=TextCorpus.__getitem__):
    if read and "eval.jsonl" in self.where(index):
        print(index, threading.current_thread().name, file=read)
    return original(self, index)

Evaluator.run = run
TextCorpus.__getitem__ = document
"""


def test_each_host_prefetches_only_its_share_of_the_evaluation_data(in_each_host):
    write_jsonl("eval.jsonl", ({"text": text[: 5 + n % 40]} for n, text in enumerate(sentences(261))))
    in_each_host(COUNTING_DOCUMENTS)
    keys = ["steps=2", "eval_interval=2", "eval_dataset_path=eval.jsonl"]
    codes, errors = by_hand(keys, keys)
    assert codes == [0, 0], errors
    for host in (0, 1):
        own = [f"{n} prefetch" for n in range(261) if n % 4 // 2 == host]
        assert Counter(lines_of(f"read{host}.txt")) == Counter(own)
    assert_as_on_one_host("r", *keys)
    maxdeck("train", *JOB, *keys, "run_name=one stream", "global_batch_size=1", "data_streams=1")
    first = [maxdeck("runs", "metrics", name, "--json", "--evals").rows()[0]["loss"] for name in ("r", "one stream")]
    assert first[0] == pytest.approx(first[1], abs=1e-5)


PRINTING = """
import logging, os, subprocess, sys
from maxdeck.engine.train.loop import Loop

logger = logging.getLogger("mine")
logger.addHandler(logging.StreamHandler(sys.stdout))

def run(self, *arguments, original=Loop.run):
    print(f"print {HOST}")
    logger.warning(f"logging {HOST}")
    os.write(1, f"descriptor {HOST}\\n".encode())
    subprocess.run(["echo", f"child {HOST}"])
    return original(self, *arguments)

Loop.run = run
"""


def printed_by(host):
    return [f"{way} {host}" for way in ("print", "logging", "descriptor", "child")]


def test_gloo_s_interleaved_reports_are_removed_and_nothing_else():
    start, end = b"[Gloo] Rank ", b" is connected to 3 peer ranks. Expected number of connected peer ranks is : 3"
    lines = [b"7\n", b"half a line" + start + start + b"01" + end + b"\n", b"mine\n", end + b"\n", b"\n"]
    assert b"".join(without_reports(lines)) == b"7\nhalf a linemine\n\n"


@pytest.mark.parametrize(
    "keys", [pytest.param([], marks=pytest.mark.short), pytest.param(["elastic_enabled=true"], marks=pytest.mark.slow)]
)
def test_hosts_keep_their_standard_output_and_gloo_stays_out_of_it(in_each_host, keys):
    in_each_host(PRINTING)
    job = ["train", *JOB, *keys, "steps=2", "eval_interval=-1", "--json"]
    port = free_port()
    with started(*job, *place(0, port)) as zero, started(*job, *place(1, port)) as one:
        first, second = (host.communicate(timeout=300)[0].splitlines() for host in (zero, one))
    assert first[:-1] == printed_by(0) and second == printed_by(1)
    assert json.loads(first[-1])["steps_done"] == 2


@pytest.mark.slow
def test_the_local_launcher_shows_every_host_s_standard_output(in_each_host):
    in_each_host(PRINTING)
    shown = in_a_process("launch", "local", *JOB, "steps=2", "eval_interval=-1", timeout=300).out
    assert all(line in shown for host in (0, 1) for line in printed_by(host))
