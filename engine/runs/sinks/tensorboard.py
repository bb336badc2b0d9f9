"""Mirrors the event log into TensorBoard's format, under MaxText's tags where it has them."""

import socket
import sys
import time
from pathlib import Path
from typing import Any

from maxdeck.engine.runs.backlog import BackloggedFile
from maxdeck.engine.runs.events import Event, scalars
from maxdeck.engine.storage.tfrecord import framed

# tensorboardX imports PyTorch wherever that is installed, for a type's name. That would cost a job seconds.
sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX.proto import event_pb2, summary_pb2
finally:
    if sys.modules["torch"] is None:
        del sys.modules["torch"]

TAGS = {
    "learning_rate": "learning/current_learning_rate",
    "grad_norm": "learning/raw_grad_norm",
    "step_seconds": "perf/step_time_seconds",
    "tokens_per_second": "perf/tokens_per_second",
    "tflops_per_device": "perf/per_device_tflops_per_sec",
    "mfu": "perf/mfu",
    "data_seconds": "perf/data_seconds",
    "host_seconds": "perf/host_seconds",
    "dispatch_seconds": "perf/dispatch_seconds",
}
_Event: Any = vars(event_pb2)["Event"]
_Summary: Any = vars(summary_pb2)["Summary"]


class TensorBoardSink:
    """Writes the metrics of steps and evaluations to a new TensorBoard event file."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.3f}.{socket.gethostname()}"
        self._file = BackloggedFile(path)
        self._write(wall_time=time.time(), file_version="brain.Event:2")

    def __call__(self, event: Event) -> None:
        if event["type"] == "start":  # Tells TensorBoard to forget the steps that this attempt repeats.
            self._write(wall_time=event["time"], step=event["step"], session_log={"status": "START"})
        elif event["type"] in ("step", "eval"):
            values = [
                {
                    "tag": TAGS.get(name, f"learning/{name}") if event["type"] == "step" else f"eval/{name}",
                    "simple_value": v,
                }
                for name, v in scalars(event).items()
            ]
            self._write(wall_time=event["time"], step=event["step"], summary=_Summary(value=values))

    def close(self) -> None:
        """Writes any backlog and closes the file."""
        self._file.close()

    def _write(self, **fields: Any) -> None:
        self._file.write(framed(_Event(**fields).SerializeToString()))
