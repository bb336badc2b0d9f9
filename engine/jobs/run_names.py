"""Finds the run that a command means when it gives no run_name.

A derived name is `MODEL-SETTINGS-INPUTS`: a label, a digest of the keys, and a digest of the inputs' content.
"""

import os
from contextlib import suppress

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import short_list
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs.inputs import Inputs, digests_of, find_inputs, input_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.runs.folder import RunFolder, folder_of, read_settings, settings_name
from maxdeck.engine.runs.summary import Summary
from maxdeck.engine.runs.watch import read_summary
from maxdeck.engine.storage.buckets import any_path, entries
from maxdeck.engine.storage.digests import digest_of

_FIXABLE_ROLES = ("data", "evaluation data", "script")  # A user may fix these after a failure, and keep the run.


def run_folder(config: Config) -> RunFolder:
    """Returns the folder of the run that the command resumes or starts."""
    return folder_of(config, config.run.run_name or _derived_name(config))


def saved_run(config: Config) -> MaxdeckModel | None:
    """Returns the checkpoints that the command would resume from. It reads no input unless there may be some."""
    return run_folder(config).saved_model() if config.run.run_name or _same_settings(config) else None


def _derived_name(config: Config) -> str:
    inputs = find_inputs(config)
    digests = digests_of(inputs)
    name = settings_name(config) + (f"-{digest_of(digests)[:6]}" if digests else "")
    runs = _same_settings(config)
    if any(run.path.name == name for run in runs):
        return name
    summaries = {run: read_summary(run) for run in runs}
    runs = [run for run in runs if summaries[run].attempts]
    for run, summary in summaries.items():
        if summary.facts.inputs is not None and not _changed(summary, inputs):
            return run.path.name  # It was resumed after a fix, or named by a launcher.
    newest_first = sorted(runs, key=lambda run: -(summaries[run].updated or 0))
    for run in newest_first:
        if _may_continue(config, run, summaries[run], inputs):
            return run.path.name
    for run in newest_first[:1]:
        changed = short_list(_changed(summaries[run], inputs)) or "inputs"
        notice(f"This is a new run: {run.path} has the same settings, but other content in: {changed}.")
    return name


def _same_settings(config: Config) -> list[RunFolder]:
    directory = any_path(config.run.base_output_directory)
    prefix = settings_name(config)
    with suppress(OSError):  # Rights may cover one folder alone.
        names = sorted(name for name in entries(directory) if name == prefix or name.startswith(f"{prefix}-"))
        return [RunFolder(directory / name) for name in names]
    return []


def _may_continue(config: Config, run: RunFolder, summary: Summary, inputs: Inputs) -> bool:
    """Returns whether a run with other recorded inputs is the one that the command means."""
    if summary.facts.inputs is None:  # The run recorded none, so its settings alone name it.
        model_files = (str(read_settings(run).get("model_file") or ""), config.model.model_file)
        return run.path.name == settings_name(config) and len({*map(os.path.normpath, model_files)}) == 1
    specs = input_specs(config)
    return summary.is_stopped_by_input and all(specs[name].role in _FIXABLE_ROLES for name in _changed(summary, inputs))


def _changed(summary: Summary, inputs: Inputs) -> list[str]:
    """Returns the inputs whose content has changed. An unreadable one does not count, so a hub outage starts no new
    run.
    """
    recorded = summary.facts.inputs or {}
    return [name for name, digest in digests_of(inputs).items() if recorded.get(name) != digest]
