"""Builds a training job from its config. `build_job` shows the whole set-up in order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax import Device
from jax.sharding import Mesh

from maxdeck import __version__
from maxdeck.engine import transformers_import
from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.checkpoints.manager.tiers import local_checkpoints
from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.load import stored_model
from maxdeck.engine.config.schema import Config, keys_with
from maxdeck.engine.config.show import differences
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs import resume
from maxdeck.engine.jobs.changed_inputs import run_inputs
from maxdeck.engine.jobs.custom_objective import with_named_objective
from maxdeck.engine.jobs.frozen import find_base
from maxdeck.engine.jobs.inputs import tokenizer_model
from maxdeck.engine.jobs.job import FullState, Job
from maxdeck.engine.jobs.lora import adapted_model
from maxdeck.engine.jobs.memory_check import require_state_fits
from maxdeck.engine.jobs.new_tokens import rows_to_adapt
from maxdeck.engine.jobs.resolve import Resolution, resolve_config
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.jobs.untrained_tokens import untrained_token_ids
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.trainable import frozen_towers
from maxdeck.engine.runs.folder import RunFolder

# These files may run one of transformers' own models, such as a reward model.
_KEYS_OF_USER_CODE = ("reward_functions_path", "environment_path", "dataset_processor_path", "objective_path")


def training_mesh(config: Config, devices: Sequence[Device]) -> Mesh:
    """Returns the mesh of a job's training step, which has all the devices unless its kind keeps some for sampling."""
    return make_mesh(config.hardware, config.kind.training_devices(devices))


def build_job(config: Config, run: RunFolder, mesh: Mesh, local: tuple[Path, ...] = ()) -> Job:
    """Builds the job without loading any weights. `local` are the run's checkpoints on this host's own disk."""
    # 1. Find the state that the job continues, and check that the run's inputs are still the same.
    checkpoints, local = _own_checkpoints(run, local)
    inputs = run_inputs(config, run, checkpoints)
    config = config.updated(run_name=run.path.name, **inputs.pinned_paths)
    if checkpoints:
        resume.refuse_changed_keys(config, checkpoints.record(), inputs.moved_keys)
    full_state = None if checkpoints else _full_state(config)
    saved = checkpoints or full_state

    # 2. Choose every automatic key. This opens the tokenizer and the data, on which some of them depend.
    if any(map(config.flat().get, _KEYS_OF_USER_CODE)):
        transformers_import.skips_torch = False
    resolution = resolve_config(config, mesh, checkpoints, full_state)
    config, layout, model_spec, build, manifest, tokenizer, dataset, tuning_key = resolution
    require_state_fits(config, manifest, layout)
    if checkpoints:
        resume.check_changes(config, checkpoints.record(), dataset.held_out_documents)

    # 3. Build the model with any LoRA adapter, and then its objective and optimizer.
    untrained_tokens = untrained_token_ids(dataset, model_spec, build, tokenizer, saved)
    token_rows = rows_to_adapt(config, tokenizer, untrained_tokens)
    model = adapted_model(config.lora, model_spec, build, token_rows, frozen_towers(config))
    trainer = make_trainer(config, model, layout, tokenizer.size if tokenizer else None)
    if saved:
        resume.require_same_optimizer_state(saved, trainer, config)
    job = Job(
        config=config,
        model_spec=model_spec,
        manifest=manifest,
        trainer=trainer,
        dataset=dataset,
        tokenizer=tokenizer,
        stop_ids=_stop_ids(resolution, checkpoints),
        own_checkpoints=checkpoints,
        local_checkpoints=local,
        full_state=full_state,
        inputs=inputs,
        tuning_key=tuning_key,
    )

    # 4. Find the weights that the run needs at every start and does not save: a LoRA base, a reference or a teacher.
    if config.lora.enable_lora:
        base = find_base(job)
        job = replace(job, base=base, trainer=replace(trainer, saves_frozen=base.model is None))
    job = replace(job, frozen=job.kind.find_frozen(job))
    if job.base:
        mask = config.optimizer.trainable_parameters_mask
        keep_adapter_unmerged(model, job.base.model, model_spec, trainer.packing, mask)
    return with_named_objective(job)


def build_job_on_all_hosts(config: Config, run: RunFolder, mesh: Mesh) -> Job:
    """Builds the job, and checks that every host has the same one. Hosts that differ would hang or mistrain."""
    local = local_checkpoints(run, config.checkpoint)
    job = build_job(config, run, mesh, local)
    if hosts.count() == 1:
        return job
    first_host = hosts.from_first(_identity(job), topic="job")
    given = config.flat()
    changes = differences(first_host, _identity(job))
    measured = {name: first_host[name] for name in keys_with(Tag.MEASURED) if name in changes and given[name] is None}
    if measured:
        job = build_job(config.updated(**measured), run, mesh, local)
    own_changes = resume.describe_changes(differences(first_host, _identity(job)))
    for host, changed in hosts.exchange(own_changes or None, topic="job differences").items():
        raise InputError(
            f"host{host} has another job than host0 ({changed}). Give every host the same command, files and version."
        )
    return job


def _own_checkpoints(run: RunFolder, local: tuple[Path, ...]) -> tuple[MaxdeckModel | None, tuple[Path, ...]]:
    """Returns all of the run's checkpoints, newest first, and the local ones that are newer than the run folder's."""
    checkpoints = run.saved_model()
    in_run = checkpoints.checkpoints if checkpoints else ()
    local = tuple(folder for folder in local if not in_run or int(folder.name) > int(in_run[0].name))
    if local:
        checkpoints = MaxdeckModel(str(run.path), local + in_run)
    if checkpoints and "data_position" not in checkpoints.record():
        raise InputError(
            f"The newest checkpoint of {run.path} is a converted one. Move it out, and load it by its path."
        )
    return checkpoints, local


def _full_state(config: Config) -> FullState | None:
    """Returns the checkpoint that load_full_state_path names, which must have optimizer state."""
    path = config.checkpoint.load_full_state_path
    if not path:
        return None
    model = stored_model(config, path)
    # A run with SGD has no optimizer arrays, but it has a position in the data.
    if isinstance(model, MaxdeckModel) and (len(model.record()["arrays"]) > 1 or "data_position" in model.record()):
        return model
    if isinstance(model, MaxTextModel) and {"mu", "nu"} <= model.groups.keys():
        return model
    raise InputError(
        f"load_full_state_path={path} has no optimizer state to continue. Use load_parameters_path for its weights."
    )


def _stop_ids(resolution: Resolution, checkpoints: MaxdeckModel | None) -> list[int]:
    """Returns the stop tokens of the model that the job starts from, and the tokens that end its documents."""
    config = resolution.config
    tokenizer = resolution.tokenizer
    ids = set[int]()
    if not config.is_language_model:
        return []
    if origin := checkpoints or tokenizer_model(config):
        ids.update(origin.stop_ids())
    if corpus := resolution.dataset.train:
        ids.update(corpus.end_ids)
    if tokenizer and tokenizer.eos_id is not None and config.data.add_eos:
        ids.add(tokenizer.eos_id)
    return sorted(ids)


def _identity(job: Job) -> dict[str, Any]:
    """Returns what must be equal on every host."""
    identity = {name: value for name, value in job.config.flat().items() if name != "jax_cache_dir"}
    corpora = {"data": [shards for shards, _ in job.dataset.mixture], "evaluation data": job.dataset.evaluated}
    for name, data_sets in corpora.items():
        identity[name] = "; ".join(f"{len(x.first)} documents, fingerprint {x.fingerprint}" for x in data_sets)
    identity |= {f"content of {name}": digest for name, digest in job.input_digests().items()}
    identity["newest checkpoint"] = job.own_checkpoints.checkpoints[0].name if job.own_checkpoints else None
    identity["maxdeck"] = __version__
    return identity
