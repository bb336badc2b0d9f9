"""Mirrors the event log as MLPerf's `:::MLLOG` lines, with the keys of its language-model benchmarks."""

import json
import math
from typing import Any

from maxdeck.engine.config.schema import Config
from maxdeck.engine.runs.backlog import BackloggedFile
from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.summary import FINAL_STATES

_START = "INTERVAL_START"
_END = "INTERVAL_END"
_POINT = "POINT_IN_TIME"


def hyperparameters(config: Config) -> dict[str, Any]:
    """Returns the job's hyperparameters under MLPerf's keys."""
    optimizer = config.optimizer
    length, warmup = optimizer.schedule_steps(config.run.steps or 0)
    return {
        "seed": config.run.init_weights_seed,
        "max_steps": config.run.steps,
        "global_batch_size": config.batch.global_batch_size,
        "gradient_accumulation_steps": config.batch.gradient_accumulation_steps,
        "max_sequence_length": config.data.max_target_length,
        "opt_name": optimizer.opt_type,
        "opt_base_learning_rate": optimizer.learning_rate,
        "opt_end_learning_rate": optimizer.learning_rate * optimizer.learning_rate_final_fraction,
        "opt_learning_rate_warmup_steps": warmup,
        "opt_learning_rate_decay_steps": length - warmup,
        "opt_learning_rate_decay_schedule": f"{optimizer.lr_schedule_type} with linear warmup",
        "opt_adamw_beta_1": optimizer.adam_b1,
        "opt_adamw_beta_2": optimizer.adam_b2,
        "opt_adamw_epsilon": optimizer.adam_eps,
        "opt_adamw_weight_decay": optimizer.adam_weight_decay,
        "opt_gradient_clip_norm": optimizer.gradient_clipping_threshold,
    }


class MlperfSink:
    """Appends MLPerf's lines for each event to logs/mlperf.log."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        run.logs.mkdir(exist_ok=True)
        self._file = BackloggedFile(run.logs / "mlperf.log")
        self._config = config
        self._done = 0
        self._is_running = False
        self._in_block = False

    def __call__(self, event: Event) -> None:
        time = event["time"]
        match event:
            case {"type": "start", "step": step, "process": {"started": started}}:
                self._done = step
                self._write(started, _START, "init_start")
                for key, value in hyperparameters(self._config).items():
                    self._write(time, _POINT, key, value)
            case {"type": "step", "step": step}:
                self._done = step + 1
            case {"type": "eval", "loss": loss}:
                self._write(time, _POINT, "eval_accuracy", loss if math.isfinite(loss) else None)
                self._write(time, _END, "eval_stop")
            case {"type": "state", "state": state}:
                self._change_state(time, state)

    def close(self) -> None:
        """Writes any backlog and closes the file."""
        self._file.close()

    def _change_state(self, time: float, state: str) -> None:
        has_ended = state in FINAL_STATES
        if state in ("training", "evaluating") and not self._is_running:
            self._is_running = True
            self._write(time, _END, "init_stop")
            self._write(time, _START, "run_start")
        if self._in_block and (has_ended or state == "evaluating"):
            self._in_block = False
            self._write(time, _END, "block_stop")
        if state == "training" and not self._in_block:
            self._in_block = True
            self._write(time, _START, "block_start")
        if state == "evaluating":
            self._write(time, _START, "eval_start")
        if has_ended and self._is_running:
            self._write(time, _END, "run_stop", status="success" if state == "done" else "aborted")

    def _write(self, time: float, kind: str, key: str, value: Any = None, **metadata: Any) -> None:
        metadata["samples_count"] = self._done * (self._config.batch.global_batch_size or 0)
        line = {"namespace": "", "time_ms": int(time * 1000), "event_type": kind, "key": key, "value": value}
        self._file.write(f":::MLLOG {json.dumps(line | {'metadata': metadata})}\n".encode())
