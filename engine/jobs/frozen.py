"""Finds and loads the models that a run needs at every start and does not save: a LoRA base, a reference, a teacher."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from maxdeck.engine.checkpoints.adapters import shared_fingerprint
from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.checkpoints.loading import load_weights
from maxdeck.engine.checkpoints.opening import open_weights
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config, LayerLossConfig
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.data.precomputed import BatchOutputs
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.digests import weights_digest
from maxdeck.engine.formats.models import StoredModel, find_model, pinned_name
from maxdeck.engine.formats.native import MaxdeckModel, from_newest_intact
from maxdeck.engine.jobs.job import Job
from maxdeck.engine.jobs.lora import without_adapters
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import (
    Arrays,
    ArraySpec,
    array_specs,
    initial_arrays,
    quantized_array,
    quantized_struct,
)
from maxdeck.engine.models.common.compute_options import with_tested_kernels
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.plan.layer_runs import longest_run, split_into_runs
from maxdeck.engine.storage.digests import are_known_to_differ
from maxdeck.engine.train.step import Trainer

_PROGRESS_SECONDS = 30


@dataclass(frozen=True)
class Origin:
    """Identifies the stored weights of a model that a run does not save."""

    model: StoredModel | None = None  # None for random weights, which the seed gives again.
    fingerprint: int | None = None  # It covers a few rows, and is the same for a converted copy.
    digest: str | None = None  # It covers all the weights, as they are stored.

    def record(self) -> dict[str, Any]:
        """Returns what a checkpoint stores, so that a resume can find and verify the weights."""
        return {"base": self.model and pinned_name(self.model), "fingerprint": self.fingerprint, "digest": self.digest}


class Frozen(Protocol):
    """Supplies the arrays that a job's objective gets as `frozen`."""

    @property
    def origin(self) -> Origin | None:
        """Returns the stored weights, if they are a MODEL that another run could delete."""

    def load(self, specs: Mapping[str, ArraySpec], quantization: str) -> Arrays:
        """Loads these arrays onto the devices, with their matrices quantized if `quantization` is set."""

    def record(self) -> dict[str, Any]:
        """Returns the entries that a checkpoint's record needs to find the weights again."""


@dataclass(frozen=True)
class FrozenModel:
    """Holds a language model that is not trained, as a `Frozen`."""

    role: str  # Its entry in a checkpoint's record, such as "reference".
    origin: Origin
    model_spec: ModelSpec
    model: Decoder  # Without values.
    seed: int  # For the weights that the origin does not have.

    def load(self, specs: Mapping[str, ArraySpec], quantization: str) -> Arrays:
        """Loads these arrays. Those that are not stored, such as a new adapter's, get their initial values."""
        arrays = {}
        if self.origin.model and without_adapters(specs):
            all_specs = without_adapters({**array_specs(self.model), **specs})
            quantize = partial(quantized_array, quantization=quantization)
            arrays = load_weights(self.origin.model, self.model_spec, all_specs, self.seed, quantize, only=specs)
        return arrays | initial_arrays({name: spec for name, spec in specs.items() if name not in arrays}, self.seed)

    def record(self) -> dict[str, Any]:
        """Returns the origin, under this model's role."""
        return {self.role: self.origin.record()}


def find_base(job: Job) -> Origin:
    """Finds the base model of a LoRA run."""
    specs = without_adapters(array_specs(job.trainer.model))
    return find_origin(job.config, job.model_spec, specs, job.saved_record.get("adapter"))


def find_reference(job: Job) -> FrozenModel:
    """Finds the reference model, which is the model as the run began. Under LoRA that is the base."""
    model = job.trainer.model
    specs = without_adapters(array_specs(model))
    origin = job.base or find_origin(job.config, job.model_spec, specs, job.saved_record.get("reference"))
    return FrozenModel("reference", origin, job.model_spec, model, job.config.run.init_weights_seed)


def find_origin(
    config: Config, model_spec: ModelSpec, specs: Mapping[str, ArraySpec], recorded: Mapping[str, Any] | None
) -> Origin:
    """Finds the weights that a checkpoint `recorded`. If there are none, or they have moved, it takes the config's."""
    name = config.model.load_parameters_path or config.checkpoint.load_full_state_path
    if recorded and (not recorded["base"] or not name or _is_in_place(config, recorded)):
        name = recorded["base"]
    if not name:
        return Origin()
    model = stored_model(config, name, "load_parameters_path")
    if isinstance(model, MaxdeckModel):  # Its run may continue, so one checkpoint is picked now.
        model = replace(model, checkpoints=(from_newest_intact(model.checkpoints, lambda each: each.folder),))
    found = shared_fingerprint(open_weights(model, model_spec, specs, grows=bool(config.data.new_tokens)), model)
    digest = _digest(model)
    if recorded and (found != recorded["fingerprint"] or are_known_to_differ(digest, recorded.get("digest"))):
        raise InputError(
            f"{name} does not have the weights that this run began with, which were at {recorded['base']}. "
            "Put those back, or choose another run_name."
        )
    return Origin(model, found, digest)


def _is_in_place(config: Config, recorded: Mapping[str, Any]) -> bool:
    """Returns whether the recorded path is still the one to read."""
    if not find_model(recorded["base"]):
        return False
    if not config.model.load_parameters_path:  # No other place is named.
        return True
    return not are_known_to_differ(_digest(stored_model(config, recorded["base"])), recorded.get("digest"))


def _digest(model: StoredModel) -> str | None:
    with suppress(InputError):  # Opening the weights says what is wrong with them.
        return weights_digest(model)
    return None


def reference_specs(trainer: Trainer) -> dict[str, ArraySpec]:
    """Returns the reference model's own arrays, which are those that training changes. It shares all others."""

    def in_reference(spec: ArraySpec) -> ArraySpec:
        if spec.role in ("matrix", "embedding"):  # They are cast to the compute dtype before any use.
            return replace(spec, struct=spec.struct.update(dtype=trainer.model.build.dtype))
        if spec.role == "adapter":  # A zero adapter leaves the base model.
            return replace(spec, std=0.0)
        return spec

    specs = array_specs(trainer.model)
    trained = trainer.optimizer.specs
    return {name: in_reference(spec) for name, spec in specs.items() if name in trained or spec.role == "buffer"}


def frozen_structs(config: Config, trainer: Trainer) -> dict[str, Any]:
    """Returns the shapes, dtypes and shardings of the objective's `frozen` arrays, to trace a step with."""
    specs, quantization = config.kind.frozen_specs(trainer)
    return {name: quantized_struct(spec, quantization) for name, spec in specs.items()}


def build_second_model(config: Config, trained: Build, *, merges_adapter: bool) -> tuple[ModelSpec, Decoder]:
    """Builds another config's model, without values, on the trained model's mesh and with its dtype and kernels."""
    model_spec = read_model_spec(config.model.architecture, config.model.model_file)
    build = replace(
        trained,
        remat_policy="none",
        quantization="",
        unlike=(),
        losses=LayerLossConfig(),
        weight_dtype=trained.dtype,
    )
    model = model_spec.build(with_tested_kernels(_with_own_pipeline(build, model_spec), model_spec))
    if config.model.load_parameters_path and not merges_adapter:
        stored = stored_model(config, config.model.load_parameters_path)
        keep_adapter_unmerged(model, stored, model_spec, config.compute.weight_quantization)
    return model_spec, model


def _with_own_pipeline(build: Build, model_spec: ModelSpec) -> Build:
    """Pipelines as many layers as divide among the stages, since the pipeline keys count the trained model's."""
    run = longest_run(split_into_runs(model_spec.shape.layers))
    stages = build.layout.mesh.shape["pipeline"]
    layers = len(run[0]) // stages * stages * len(run) or -1
    own = {"pipeline_parallel_layers": layers, "num_pipeline_repeats": 1}
    return replace(build, parallel=build.parallel.model_copy(update=own))


def map_over_data(
    job: Job, function: Callable[[Arrays, Batch], Any], arrays: Arrays, *, with_evaluation_data: bool
) -> Iterator[BatchOutputs]:
    """Yields each microbatch of the data with `function`'s result for it. It needs no more memory than a step."""
    compiled = jax.jit(function)
    microbatches = job.trainer.microbatches
    last_report = time.monotonic()
    for done, batch in enumerate(job.dataset.every_document(with_held_out=with_evaluation_data), 1):
        for index in range(microbatches):
            microbatch = Batch(*(array[index::microbatches] for array in batch))
            result = jax.tree.map(hosts.to_host, compiled(arrays, to_devices(microbatch, job.layout, 1)))
            yield microbatch, jax.tree.map(np.asarray, result)
        if time.monotonic() - last_report > _PROGRESS_SECONDS:
            last_report = time.monotonic()
            notice(f"{done:,} batches are done.")
