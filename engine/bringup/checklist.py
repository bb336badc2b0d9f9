"""Runs the steps of a bring-up, and records them so that it can resume. A passed check holds until the file changes."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from maxdeck.engine.bringup import survey, writing
from maxdeck.engine.bringup.answers import CHECKLIST_FILE, MODEL_FILE, PRESET_FILE, TEST_FILE
from maxdeck.engine.bringup.drafting import draft
from maxdeck.engine.checkpoints.huggingface import tensor_headers
from maxdeck.engine.checkpoints.reader import TensorInfo
from maxdeck.engine.checkpoints.source_model import SourceModel, find_source
from maxdeck.engine.config.architecture import Architecture, text_shape
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.errors import InputError, first_line, short_list
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import suppressed
from maxdeck.engine.storage.files import read_json, scratch_folder, write_atomically
from maxdeck.engine.verify import conformance, job
from maxdeck.engine.verify.layerwise import OnLayer

FAST_CHECKS = ("packed", "decoding", "export")  # The generated test file runs the others too.


class ChecklistStep(NamedTuple):
    """Holds the result of one step of the checklist."""

    name: str
    passed: bool
    notes: list[str]
    digest: str = ""  # A hash of the model file and the settings that were checked.


@dataclass
class BringUp:
    """Holds the state of one bring-up. `tiny` is the config of the tiny model that the tests use."""

    model: HuggingFaceModel
    folder: Path
    keys: Mapping[str, Any]
    steps: dict[str, ChecklistStep] = field(default_factory=dict)
    tiny: Architecture = field(default_factory=dict)

    @cached_property
    def config(self) -> Architecture:
        """Returns the text model's part of the published config."""
        return text_shape(self.model.architecture())

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """Returns the shape and dtype of each published tensor, read from the files' headers."""
        return tensor_headers(self.model)

    @cached_property
    def relative(self) -> survey.NearestFamily | None:
        """Returns the built-in family that is nearest to the model, or None if none reads its config."""
        return survey.nearest_family(self.config, self.tensors)

    @property
    def model_file(self) -> Path:
        """Returns the path of the family's file."""
        return self.folder / MODEL_FILE

    def resume(self) -> None:
        """Loads the recorded checklist, and refuses one that is for another model type."""
        record = read_json(self.folder / CHECKLIST_FILE)
        try:
            self.steps = {step["name"]: ChecklistStep(**step) for step in record["steps"]}
            self.tiny = dict(record["tiny"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.folder / CHECKLIST_FILE} is not a checklist. Start again with --force.") from error
        if self.tiny.get("model_type") != self.config.get("model_type"):
            raise InputError(
                f"{self.folder} holds the bring-up of a {self.tiny.get('model_type')} model. Name another --out."
            )

    def _record(self, step: ChecklistStep) -> ChecklistStep:
        self.steps[step.name] = step
        record = {
            "format": 1,
            "model": self.model.name,
            "steps": [x._asdict() for x in self.steps.values()],
            "tiny": self.tiny,
        }
        write_atomically(self.folder / CHECKLIST_FILE, json.dumps(record, indent=2).encode())
        return step

    def record_skipped(self, name: str, reason: str) -> ChecklistStep:
        """Records a step as not passed, with the reason why it was skipped."""
        return self._record(ChecklistStep(name, False, [reason]))

    def describe(self) -> list[str]:
        """Returns lines that name the nearest family, and say how the model differs from it."""
        if self.relative is None:
            return ["No built-in family reads this config."]
        (unplaced, missing, misshapen) = self.relative.tensors
        name = self.relative.model_spec.family.name
        listed = {
            "tensors that it does not map": unplaced,
            "tensors that it needs and the model lacks": missing,
            "tensors with another shape": misshapen,
            "config keys that it does not read": self.relative.unread_keys,
        }
        notes = [f"{what}: {short_list(names, 50)}" for what, names in listed.items() if names]
        is_built = name == self.config.get("model_type")
        return [
            f"{name} is already built in." if is_built else f"The nearest family is {name}.",
            *(notes or ["Names and shapes show no difference."]),
        ]

    def write(self) -> ChecklistStep:
        """Fits the model and writes its family's file, preset and test. It resets the checklist."""
        with scratch_folder() as scratch:
            found = draft(self.config, self.tensors, Path(scratch))
        self.tiny = found.tiny
        self.steps = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        notes = [f"needs new code: {obstacle}" for obstacle in found.obstacles]
        if found.pinned:
            pinned = short_list((f"{key}={value}" for key, value in found.pinned.items()), 50)
            notes.append(f"These config keys are not implemented, so the model only loads with these values: {pinned}")
        step = self._record(ChecklistStep("fit", not found.obstacles, notes))
        texts = {
            TEST_FILE: writing.test_text(found.tiny),
            PRESET_FILE: writing.preset_text(self.config, str(self.model_file.resolve())),
        }
        for name, text in (texts | {MODEL_FILE: found.family}).items():
            write_atomically(self.folder / name, text.encode())
        return step

    def _run_check(self, name: str, check: Callable[[], tuple[bool, list[str]]], *settings: object) -> ChecklistStep:
        inputs = json.dumps([self.model.name, self.config, settings], sort_keys=True).encode()
        digest = hashlib.sha256(self.model_file.read_bytes() + inputs).hexdigest()[:16]
        earlier = self.steps.get(name)
        if earlier and earlier.passed and earlier.digest == digest:
            return earlier
        try:
            passed, notes = check()
        except InputError as error:
            passed = False
            notes = [*error.problems]
        except Exception as error:  # The file may be half edited.
            passed = False
            notes = [f"{type(error).__name__}: {first_line(error)}"]
        # The results of later steps no longer hold.
        self.steps = dict(itertools.takewhile(lambda entry: entry[0] != name, self.steps.items()))
        return self._record(ChecklistStep(name, passed, notes, digest))

    def _model_spec(self) -> ModelSpec:
        return read_model_spec(self.config, str(self.model_file))

    def source(self) -> SourceModel:
        """Opens the published weights with the family's file as it is now."""
        return find_source(
            merge_settings(
                {}, {**self.keys, "load_parameters_path": self.model.name, "model_file": str(self.model_file)}
            )
        )

    def check_table(self) -> ChecklistStep:
        """Checks that the file's weight table maps every published tensor, with the right shape."""

        def check() -> tuple[bool, list[str]]:
            model_spec = self._model_spec()
            found = survey.tensor_mismatch(model_spec, self.tensors)
            kinds = ("no row in the weight table for", "not in the checkpoint", "another shape")
            notes = [f"{kind}: {short_list(names, 50)}" for kind, names in zip(kinds, found, strict=True) if names]
            if self.relative and not notes:
                differing = dict.fromkeys(survey.differences(self.relative.model_spec.shape, model_spec.shape))
                if differing:
                    notes.append(f"unlike {self.relative.model_spec.family.name}: {short_list(differing, 50)}")
            return not found.total, notes

        return self._run_check("table", check)

    def check_suite(self) -> ChecklistStep:
        """Runs the fast conformance checks on the tiny model."""

        def check() -> tuple[bool, list[str]]:
            with scratch_folder() as scratch, suppressed():
                subject = conformance.ConformanceCase(self.tiny, Path(scratch), str(self.model_file))
                failed = [
                    f"{name}: {x}" for name in FAST_CHECKS for x in conformance.CHECKS[name](subject) if not x.holds
                ]
            return not failed, failed[:5] or ["on a tiny model: logits, gradients, packing, cached decoding and export"]

        return self._run_check("suite", check)

    def check_weights(self, layers: int | None, on_layer: OnLayer) -> ChecklistStep:
        """Compares the real weights with transformers: the first `layers` layers, or all for None."""

        def check() -> tuple[bool, list[str]]:
            source = self.source()
            verdict = job.verify(source, layers=layers, on_layer=on_layer)
            return verdict.matches, [verdict.conclusion(len(source.model_spec.shape.layers))]

        return self._run_check("verify", check, layers)
