"""Gathers what a model card says of a model's origin and training. Of a local path, it keeps only the last name."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxdeck.engine.config.data import weighted_paths
from maxdeck.engine.config.load import choices
from maxdeck.engine.config.schema import FIELDS, Config, Tag, keys_with
from maxdeck.engine.convert.convert import Conversion
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import weights_digest
from maxdeck.engine.formats.huggingface import HuggingFaceModel, is_hub_id
from maxdeck.engine.formats.models import StoredModel, find_model, pinned_name
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.runs.events import Event, read_events, scalars
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.runs.scores import by_step, read_scores
from maxdeck.engine.storage.buckets import failures_as_bad_input

_START_KEYS = ("load_parameters_path", "load_full_state_path")
_MAIN_KEYS = (
    *("global_batch_size", "max_target_length", "opt_type", "learning_rate", "lr_schedule_type", "dtype"),
    "weight_dtype",
)
_HUB_DATASET = re.compile(r"hf://datasets/(\w[\w.-]*/\w[\w.-]*)")
_MAX_ANCESTORS = 8


class Name(NamedTuple):
    """Names a model or a data set, by its id on the hub or else by the last part of its path."""

    text: str
    is_on_hub: bool = False
    commit: str = ""


class Result(NamedTuple):
    """Holds a metric's value after a number of steps."""

    metric: str
    steps: int
    value: float


@dataclass(frozen=True)
class Training:
    """Describes the maxdeck run that trained a model, up to the converted checkpoint."""

    kind: str
    title: str
    reads_conversations: bool
    version: str
    steps: int
    data: list[Name]
    evaluation_data: list[Name]
    settings: dict[str, Any]
    results: list[Result]


@dataclass(frozen=True)
class Provenance:
    """Describes where a converted model comes from."""

    ancestors: list[Name]  # The model that it was trained or converted from, then that one's base, and so on.
    averaged: list[Name]  # All the sources, if there are several.
    training: Training | None


def provenance_of(conversion: Conversion) -> Provenance:
    """Reads the origin of a conversion's result from its source's checkpoint and event log."""
    stored = conversion.source.stored
    record = conversion.export.tensors.record
    averaged = [_model_name(model) for model in (stored, *conversion.averaged_with)] if conversion.averaged_with else []
    # A checkpoint that was only converted to maxdeck's format has a config too, in which nothing is resolved.
    if not isinstance(stored, MaxdeckModel) or not record["config"].get("global_batch_size"):
        base = stored.base if isinstance(stored, HuggingFaceModel) else None
        return Provenance([] if averaged else [_model_name(model) for model in (stored, base) if model], averaged, None)
    config = Config.from_flat({key: value for key, value in record["config"].items() if key in FIELDS})
    steps = record["step"] + 1
    kind = config.kind
    training = Training(
        kind=kind.name,
        title=kind.title,
        reads_conversations=kind.reads_conversations,
        version=record["maxdeck"],
        steps=steps,
        data=_training_data(config),
        evaluation_data=[_data_name(config.data.eval_dataset_path)] if config.data.eval_dataset_path else [],
        settings=_settings(config),
        results=[] if averaged else [*_results(stored, config, steps)],  # Nothing has measured an average.
    )
    return Provenance([*_ancestors(record)], averaged, training)


def _last_name(path: str) -> str:
    """Returns the name of a file or a folder, and for a checkpoint its run's name and its step."""
    return re.sub(r"/checkpoints/(\d+)(/items)?/*$", r", checkpoint \1", path).rstrip("/").rpartition("/")[2]


def _model_name(model: StoredModel) -> Name:
    if isinstance(model, HuggingFaceModel) and model.folder is None:
        return Name(model.repository, True, model.commit)
    return Name(_last_name(pinned_name(model)))


def _ancestors(record: Mapping[str, Any]) -> Iterator[Name]:
    """Yields the model that a run started from. If that is another run which still exists, its own follow."""
    for _ in range(_MAX_ANCESTORS):
        key = next((key for key in _START_KEYS if record["config"].get(key)), None)
        if key is None:
            return
        start = record.get("inputs", {}).get(key, {})
        location = start.get("location") or ""
        if is_hub_id(location):  # A local model's location is absolute.
            repository, _, commit = location.partition("@")
            yield Name(repository, True, commit)
            return
        yield Name(_last_name(location or record["config"][key]))
        earlier = None
        with suppress(InputError):
            model = find_model(location) if location else None
            if isinstance(model, MaxdeckModel) and weights_digest(model) == start["digest"]:
                earlier = model.record()
        if earlier is None:
            return
        record = earlier


def _data_name(path: str) -> Name:
    if found := _HUB_DATASET.match(path):
        return Name(found[1], True)
    return Name(_last_name(path))


def _training_data(config: Config) -> list[Name]:
    data = config.data
    if data.dataset_type == "synthetic":
        return [Name("synthetic")]
    if data.data_key == "dataset_path":
        return [_data_name(path) for path, weight in weighted_paths(data.dataset_path) if path and weight]
    if is_hub_id(data.hf_path) and not os.path.lexists(data.hf_path):
        return [Name(data.hf_path.partition("@")[0], True)]
    return [_data_name(data.hf_train_files or getattr(data, data.data_key))]


def _settings(config: Config) -> dict[str, Any]:
    """Returns the main keys, and the job kind's changed ones. Free text is left out, since it may be private."""
    keys = [*_MAIN_KEYS]
    if config.lora.enable_lora:
        keys += ["lora_rank", "lora_alpha"]
    if config.kind.section:
        keys += config.section(config.kind.section).changed_keys()
    flat = config.flat()
    incidental = keys_with(Tag.SAME_RESULT, Tag.INCIDENTAL)
    shown = (key for key in keys if key not in incidental and flat[key] is not None)
    return {key: flat[key] for key in shown if isinstance(flat[key], int | float) or choices(key)}


def _results(model: MaxdeckModel, config: Config, steps: int) -> Iterator[Result]:
    """Yields the checkpoint's training metrics, the first and the last evaluation up to it, and its scores."""
    checkpoint = model.checkpoints[0]
    if checkpoint.parent.name != "checkpoints":
        return
    run = RunFolder(checkpoint.parent.parent)
    last_step: Event = {}
    evaluations: dict[int, Event] = {}
    with failures_as_bad_input(run.path):
        for event in read_events(run.events):  # After a resume, the later event of a step stands.
            if event["type"] == "step" and event["step"] == steps - 1:
                last_step = event
            elif event["type"] == "eval" and event["step"] <= steps:
                evaluations[event["step"]] = event
        scores = by_step(read_scores(run).values()).get(steps, {})
    headlines = config.kind.headline_metrics
    trained = scalars(last_step)
    yield from (Result(f"train/{name}", steps, trained[name]) for name in headlines if name in trained)
    hidden = {"seconds"} if "loss" in headlines else {"seconds", "loss"}  # Such a loss only ranks checkpoints.
    for step in sorted(evaluations.keys() & {0, max(evaluations, default=0)}):
        measured = scalars(evaluations[step])
        yield from (Result(f"eval/{name}", step, value) for name, value in measured.items() if name not in hidden)
    yield from (Result(name, steps, value) for name, value in scores.items())
