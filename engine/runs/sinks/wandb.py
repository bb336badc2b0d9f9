"""Mirrors the event log into Weights & Biases. Every attempt of a run goes to one run there."""

import importlib
import uuid

from maxdeck.engine.config.schema import Config
from maxdeck.engine.runs.events import Event
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.summary import points_of
from maxdeck.engine.storage.files import write_atomically


class WandbSink:
    """Logs the metrics of steps and evaluations to the W&B run whose id is in logs/wandb-id."""

    def __init__(self, run: RunFolder, config: Config) -> None:
        wandb = importlib.import_module("wandb")
        logs = run.local.logs
        identity = logs / "wandb-id"
        if not identity.exists():
            logs.mkdir(exist_ok=True)
            write_atomically(identity, uuid.uuid4().hex.encode())
        self._exit_code = 0
        self._run = wandb.init(
            project=config.reporting.wandb_project_name,
            name=config.reporting.wandb_run_name or run.path.name,
            id=identity.read_text(),
            resume="allow",
            dir=logs,
            config=config.flat(),
            # Its defaults would upload the command line, which may hold a token, and take over the terminal.
            settings=wandb.Settings(x_disable_meta=True, console="off", disable_git=True, silent=True),
        )
        self._run.define_metric("*", step_metric="step")  # Its own counter cannot go back after a resume.

    def __call__(self, event: Event) -> None:
        if event["type"] in ("step", "eval"):
            step, values = points_of(event)
            self._run.log({"step": step, **values})
        elif event["type"] == "state" and event["state"] == "failed":
            self._exit_code = 1

    def close(self) -> None:
        """Finishes the W&B run, as failed if the job failed."""
        self._run.finish(exit_code=self._exit_code)
