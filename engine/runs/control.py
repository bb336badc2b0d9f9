"""Passes requests to a live job as files in control/, which the job removes and acts on between two steps."""

import json
import queue
import time
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from maxdeck.engine.errors import InputError, JobError, first_line
from maxdeck.engine.runs import event_text
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.liveness import ENDED_STATES
from maxdeck.engine.runs.watch import Watch
from maxdeck.engine.storage.buckets import in_bucket, write_whole

Action = Literal["save", "profile", "stop"]


class ControlRequest(NamedTuple):
    """Asks a live job to save, profile or stop."""

    action: Action
    steps: int | None = None  # How many steps to profile.
    is_automatic: bool = False  # The job made the request itself.
    is_timed: bool = False  # For a save: the checkpoint is deleted once newer timed ones exist.


def refusal(watch: Watch, action: Action) -> str | None:
    """Returns why the run cannot take this action now, or None if it can."""
    if not watch.is_live:
        return f"{watch.run.path.name} is not running (its state is {watch.state}), so it cannot {action}."
    if action == "save" and not watch.summary.facts.checkpointing:
        return f"{watch.run.path.name} runs with enable_checkpointing=false, so it cannot save."
    return None


def send_request(run: RunFolder, request: ControlRequest) -> None:
    """Writes a request into the run's control folder."""
    path = run.control / request.action
    content = json.dumps({"steps": request.steps}).encode()
    try:
        write_whole(path, content)
    except OSError as error:
        raise InputError(
            f"Cannot write the request to {run.control}: {error.strerror or first_line(error)}."
        ) from error


def wait_for_outcome(watch: Watch, action: Action) -> str:
    """Waits for the event that answers a request, and returns its text."""
    first_step = None  # A save or a trace that was already under way is no answer.
    while True:
        news = watch.fetch()
        watch.take(news)
        for event in news.events:
            kind = event["type"]
            if kind == "request" and event.get("action") == action:
                first_step = event.get("step", 0)
            is_fresh = first_step is not None and event.get("step", -1) >= first_step
            has_ended = action == "stop" and event.get("state") in ("stopped", "done")
            is_answer = has_ended or (is_fresh and (action, kind) in (("save", "checkpoint"), ("profile", "profile")))
            described = event_text.describe_event(event) if is_answer else None
            if described:
                return described[1]
        if watch.state in (*ENDED_STATES, "gone"):
            raise JobError(f"{watch.run.path} ended ({watch.state}) before it could {action}.")
        if not watch.is_behind:
            time.sleep(2 if in_bucket(watch.run.path) else 0.1)


class RequestInbox:
    """Receives a job's requests. A thread calls `collect`, so that the loop never waits for a file system."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run.local  # A bucket's requests are downloaded here by `BucketSync`.
        self._requests: queue.SimpleQueue[ControlRequest] = queue.SimpleQueue()
        self.collect()
        self.take()  # Those were meant for an earlier attempt.

    def move_to(self, run: RunFolder) -> None:
        """Reads requests from another folder from now on."""
        self._run = run.local

    def collect(self) -> None:
        """Moves the request files into the queue. Only the first host reads them."""
        for action in () if self._run.host else get_args(Action):  # The first host passes them on.
            path = self._run.control / action
            steps = None
            with suppress(OSError):
                content = path.read_bytes()
                path.unlink()
                with suppress(ValueError, TypeError, KeyError, OverflowError):  # `touch control/save` is a request too.
                    steps = max(1, int(json.loads(content)["steps"]))
                self._requests.put(ControlRequest(action, steps))

    def take(self) -> list[ControlRequest]:
        """Removes and returns the queued requests."""
        return [self._requests.get() for _ in range(self._requests.qsize())]
