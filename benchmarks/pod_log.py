"""Writes a made-up log of any length and any number of hosts, for what no machine here could really run."""

import math
import random
import time
from unittest import mock

from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.log import EventLog

GIB = 2**30


def step_fields(step, chance, seconds=1.0):
    loss = 2 + 8 * math.exp(-step / 300) + 1 / math.log(step + 3) + chance.gauss(0, 0.02)
    fields = {"loss": loss, "learning_rate": 3e-4 * min(1, (step + 1) / 2000), "grad_norm": chance.uniform(0.2, 0.3)}
    seconds *= chance.uniform(0.99, 1.01)
    fields |= {"tokens": 2.0**21, "step_seconds": seconds, "tokens_per_second": 2**21 / seconds}
    fields |= {"tflops_per_device": 400 / seconds, "mfu": 400 / 918 / seconds, "data_seconds": 0.0, "epoch": 0}
    return {"step": step, **fields, "host_seconds": chance.random() / 1e3, "dispatch_seconds": chance.random() / 1e3}


def device_fields(host, chance, seconds=1.0):
    chips = [
        {
            "memory_used": chance.uniform(24, 26) * GIB,
            "memory_total": 31.25 * GIB,
            "utilization": chance.uniform(0.9, 1),
        }
        for _ in range(4)
    ]
    memory = {"memory_used": 90 * GIB, "memory_total": 700 * GIB, "disk_free": 80 * GIB}
    return {
        "hostname": f"worker-{host}",
        "cpu": 0.1,
        **memory,
        "step_seconds": seconds,
        "data_seconds": 0,
        "chips": chips,
    }


def write_run(path, steps, hosts):
    """One step a second, ending now. Host 41, if there is one, is slow."""
    run, chance, clock = RunFolder(path), random.Random(0), [time.time() - steps]
    facts = {"model": "made-up", "steps": 2 * steps, "hosts": hosts, "devices": 4 * hosts, "device_kind": "TPU v6 lite"}
    with mock.patch("time.time", lambda: clock[0]):
        log = EventLog(run)
        log.emit("start", format=1, step=0, **facts)
        log.emit("state", state="training")
        for step in range(steps):
            clock[0] += 1
            log.emit("step", **step_fields(step, chance))
            if step % 5 == 4:
                log.emit("devices", **device_fields(0, chance))
            if step % 5000 == 4999:
                log.emit("checkpoint", step=step, seconds=20.0, bytes=GIB)
        log.close()
    for host in range(1, hosts):
        other = EventLog(run, host=host)
        for _ in range(1000):
            other.emit("devices", **device_fields(host, chance, 1.4 if host == 41 else 1.0))
        other.close()
    return run
