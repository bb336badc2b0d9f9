"""Finds what is wrong with a run now, and what to do about it. A rule is a function that yields alerts."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from maxdeck.engine.errors import short_list
from maxdeck.engine.runs import liveness
from maxdeck.engine.runs.records import Alert, HostSample
from maxdeck.engine.runs.summary import UNSAVED, Summary
from maxdeck.engine.text import duration, size

RECENT_STEPS = 200  # How long an incident stays among the present alerts.
RULES = {  # Each text fits on one line of the dashboard. docs/monitor.md has the exact conditions.
    "nan": "the loss or the gradient norm is NaN or infinite",
    "skipped step": "an update was skipped for a NaN or a spike",
    "loss spike": "the loss is 8 deviations above its recent median",
    "gradient blow-up": "the gradient norm is 10 times its recent median",
    "starved of data": "the devices wait for data 10% of the time",
    "recompiling": "one function was compiled at three steps",
    "slow host": "a host is 20% slower than the median host",
    "stale heartbeat": "a host is silent for 30 seconds, or the job died",
    "stalled": "no step ends for a minute and 10 usual steps",
    "memory": "a chip's memory is 98% full, or a host's 95%",
    "disk": "less than 1 GiB is free, or than two checkpoints",
    UNSAVED: "a save failed or was put off, with none since",
}
ROLLOUT_RULES = {
    "entropy collapse": "the entropy is under a tenth of its first value",
    "growing length": "completions doubled in length, with no more reward",
    "equal rewards": "in 90% of the groups, all rewards are equal",
}


@dataclass(frozen=True)
class RunSnapshot:
    """Holds everything that the health rules look at: a run's summary, hosts and state at one moment."""

    summary: Summary
    hosts: Mapping[int, HostSample]
    state: str
    now: float
    is_in_bucket: bool


def alerts(situation: RunSnapshot) -> list[Alert]:
    """Returns the run's current alerts, errors first."""
    summary = situation.summary
    seen = summary.detector.last_seen
    latest = {incident.rule: incident for incident in summary.detector.incidents if incident.rule in seen}
    found = [alert for rule, alert in latest.items() if summary.steps_done - seen[rule] <= RECENT_STEPS]
    found += _ending(situation)
    if situation.state not in liveness.ENDED_STATES:
        found += [*_silence(situation), *filter(None, [summary.unsaved])]
    if situation.state not in ("done", "stopped"):  # After a crash, these may be its cause.
        found += (alert for rule in (_starved, _slow, _memory, _disk) for alert in rule(situation))
    return sorted(found, key=lambda alert: alert.level != "error")


def slow_hosts(hosts: Mapping[int, HostSample]) -> list[int]:
    """Returns the hosts whose step time or wait for data is well above the median.

    Collectives even out step times, so a straggler may show only in its wait for data.
    """
    timed = {n: (host.step_seconds, host.data_seconds or 0) for n, host in hosts.items() if host.step_seconds}
    if len(timed) < 2:
        return []
    usual_step, usual_wait = map(statistics.median_low, zip(*timed.values(), strict=True))
    return [n for n, (step, wait) in timed.items() if step > 1.2 * usual_step or wait > usual_wait + 0.1 * usual_step]


def silent_hosts(situation: RunSnapshot) -> list[int]:
    """Returns the hosts whose latest sample is stale compared with the run's latest event."""
    newest = situation.summary.updated or 0
    return [number for number, host in situation.hosts.items() if newest - host.time > liveness.STALE_SECONDS]


def _named(numbers: list[int]) -> str:
    return short_list(f"host{number}" for number in numbers)


def _ending(situation: RunSnapshot) -> Iterator[Alert]:
    summary = situation.summary
    again = "from the start" if summary.checkpoint is None else f"from checkpoint {summary.checkpoint}"
    if situation.state == "failed":
        text = f"The job failed: {summary.reason}"
        yield Alert(rule="failed", level="error", text=text, advice=f"Fix that, and it can continue {again}.")
    if situation.state == "crashed":
        is_certain = liveness.is_alive(summary.facts.process) is False
        text = "The job's process has gone" if is_certain else "The job has been silent for over a minute"
        advice = f"It was killed, or lost its host. Look in dmesg and the job's output. It can continue {again}."
        yield Alert(rule="stale heartbeat", level="error", text=f"{text}, and logged no end.", advice=advice)


def _silence(situation: RunSnapshot) -> Iterator[Alert]:
    summary = situation.summary
    now = situation.now
    advice = "Check that the host is up and can write to the run's folder, and that its process is not suspended."
    if (seconds := liveness.silent_seconds(summary, now)) > liveness.STALE_SECONDS:
        text = f"The job has logged nothing for {duration(seconds)}."
        yield Alert(rule="stale heartbeat", level="error", text=text, advice=advice)
    elif silent := [number for number in silent_hosts(situation) if number]:
        yield Alert(rule="stale heartbeat", level="error", text=f"No heartbeat from {_named(silent)}.", advice=advice)
    elif liveness.is_stuck(summary, now):
        text = f"The job is alive, but no step has ended for {duration(now - (summary.progressed or now))}."
        advice = "It is waiting for data or for a device."
        yield Alert(rule="stalled", level="error", text=text, advice=advice)


def _starved(situation: RunSnapshot) -> Iterator[Alert]:
    pace = situation.summary.detector.pace[1:]
    total = sum(step.step_seconds for step in pace)
    waited = sum(step.data_seconds for step in pace)
    if len(pace) >= 10 and waited > max(0.1 * total, 1):
        text = f"The devices wait for data {waited / total:.0%} of the time."
        advice = "Raise grain_worker_count, or train on tokenized data."
        yield Alert(rule="starved of data", level="warning", text=text, advice=advice)


def _slow(situation: RunSnapshot) -> Iterator[Alert]:
    if slow := slow_hosts(situation.hosts):
        advice = "Every step waits for it. Look for other work, a slow disk or a hot chip there, or replace it."
        yield Alert(rule="slow host", level="warning", text=f"Slower than the rest: {_named(slow)}.", advice=advice)


def _memory(situation: RunSnapshot) -> Iterator[Alert]:
    hosts = situation.hosts.items()
    if full := [number for number, host in hosts if (host.chip_memory_share or 0) > 0.98]:
        advice = "Use remat_policy=full, or a smaller batch with more gradient_accumulation_steps."
        yield Alert(
            rule="memory", level="warning", text=f"Chip memory is nearly full on {_named(full)}.", advice=advice
        )
    if full := [number for number, host in hosts if (host.memory_share or 0) > 0.95]:
        advice = "A save copies the state to the host, and the system may then kill the job. Stop other programs."
        yield Alert(
            rule="memory", level="warning", text=f"Host memory is nearly full on {_named(full)}.", advice=advice
        )


def _disk(situation: RunSnapshot) -> Iterator[Alert]:
    on_disk = [] if situation.is_in_bucket else situation.summary.saves[-1:]
    needed = max([2**30, *(2 * (saved.bytes or 0) for saved in on_disk)])
    free = {n: host.disk_free for n, host in situation.hosts.items() if host.disk_free is not None}
    if free and min(free.values()) < needed:
        text = f"Only {size(min(free.values()))} of disk is free on {_named([n for n in free if free[n] < needed])}."
        advice = "Free some space before the next save, and set max_num_checkpoints_to_keep."
        if situation.is_in_bucket:
            advice = "Checkpoints do not need it, but the log and the data's scratch files do. Free some space."
        yield Alert(rule="disk", level="warning", text=text, advice=advice)
