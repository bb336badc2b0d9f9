"""Works a job out from its config: the mesh, the data, the model and the optimizer, and what it starts from."""

from dataclasses import replace
from pathlib import Path

from jax.sharding import Mesh

from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import changes_since
from maxdeck.engine.data.dataset import Dataset, open_dataset
from maxdeck.engine.data.readers.paths import PYTHON_STDLIB
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.native import MaxdeckModel, slot_group
from maxdeck.engine.jobs import resume, tuned
from maxdeck.engine.jobs.changed_inputs import run_inputs
from maxdeck.engine.jobs.choices import choose_compute
from maxdeck.engine.jobs.job import Job, describe_hardware, job_tokenizer, starting_model, stored_teacher
from maxdeck.engine.jobs.lora import adapted_model
from maxdeck.engine.jobs.new_tokens import rows_to_adapt, with_room_for
from maxdeck.engine.jobs.origin import find_origins
from maxdeck.engine.jobs.room import require_room, with_best_mesh
from maxdeck.engine.jobs.teacher import require_shared_tokens
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.jobs.untrained_tokens import untrained_token_ids
from maxdeck.engine.layers.base import Build
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.sharding import read_rules
from maxdeck.engine.plan.trainable import frozen_towers
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.train.diloco import DilocoTrainer
from maxdeck.engine.train.step import Trainer

FullState = MaxdeckModel | MaxTextModel


def plan_job(config: Config, run: RunFolder, mesh: Mesh, local: tuple[Path, ...] = ()) -> Job:
    """`local` are the run's checkpoints on this host's own disk."""
    layout = Layout(mesh, read_rules(config.parallel))
    own = run.saved_model()
    lasting = own.checkpoints if own else ()
    if local := tuple(folder for folder in local if not lasting or int(folder.name) > int(lasting[0].name)):
        own = MaxdeckModel(str(run.path), local + lasting)
    if own and "data_position" not in own.record():
        raise InputError(
            f"The newest checkpoint of {run.path} is a converted one. Move it out, and load it by its path."
        )
    inputs = run_inputs(config, run, own)
    config = config.updated(run_name=run.path.name, **inputs.pinned_paths)
    if own:
        resume.refuse_changed_keys(config, own.record(), inputs.moved_keys)
    if config.is_video:
        from maxdeck.engine.jobs.video_job import plan_video_job

        job = plan_video_job(config, layout, own)
    else:
        job = _plan_language_job(config, layout, own)
    return replace(job, local_checkpoints=local, inputs=inputs)


def _plan_language_job(config: Config, layout: Layout, own: MaxdeckModel | None) -> Job:
    model_spec = read_model_spec(config.model.architecture, config.model.model_file)
    full_state = None if own else _full_state(config)
    if isinstance(full_state, MaxdeckModel):
        config = resume.with_stored_streaming(config, full_state.record())
    config, layout, likeness = with_settled_sizes(config, model_spec, layout, own)
    tokenizer = job_tokenizer(config, own)
    config, model_spec = with_room_for(config, model_spec, tokenizer)
    if config.distill.teacher_overrides and not own:
        require_shared_tokens(teacher_config(config), tokenizer)
    data = config.data
    if data.dataset_type == "synthetic" and getattr(data, data.data_key) not in ("", PYTHON_STDLIB):
        notice(f"{data.data_key} has no effect, since dataset_type=synthetic.")
    job = assembled(open_dataset(config, tokenizer), model_spec, layout, likeness, own, full_state, tokenizer)
    return replace(job, stop_ids=_stop_ids(job))


def with_settled_sizes(
    config: Config, model_spec: ModelSpec, layout: Layout, own: MaxdeckModel | None
) -> tuple[Config, Layout, str]:
    """With the batch and the mesh, and what its checkpoints or `bench --tune` chose. Also the job's likeness."""
    if own:
        config = resume.with_stored_choices(config, own.record(), describe_hardware(layout))
    config = with_batch(config, layout.platform, layout.mesh.size)
    if config.hardware.mesh == "auto":
        config = with_best_mesh(config, model_spec.manifest(Build(layout, parallel=config.parallel)), layout)
        layout = replace(layout, mesh=make_mesh(config.hardware, sorted(layout.mesh.devices.flat, key=lambda x: x.id)))
    likeness = tuned.likeness(config, layout)
    return tuned.with_remembered(config, likeness) if not own and hosts.count() == 1 else config, layout, likeness


def assembled(
    dataset: Dataset,
    model_spec: ModelSpec,
    layout: Layout,
    likeness: str,
    own: MaxdeckModel | None,
    full_state: FullState | None = None,
    tokenizer: Tokenizer | None = None,
) -> Job:
    """All that follows once the data is open, which is the same for every kind of model."""
    config = dataset.config
    if config.checkpoint.ranks_by_evaluation and (config.run.eval_interval or 0) < 1:
        raise InputError(
            "keep_best_checkpoints ranks by eval_loss. Set eval_interval or eval_dataset_path, or else "
            "best_checkpoint_metric=loss."
        )
    config, build, manifest = choose_compute(config, model_spec, layout)
    require_room(config, manifest, layout)
    if own:
        resume.check_changes(config, own.record(), dataset.held_out_documents)
    rows = rows_to_adapt(
        config, tokenizer, untrained_token_ids(dataset, model_spec, build, tokenizer, own or full_state)
    )
    model = adapted_model(config.lora, model_spec, build, rows, frozen_towers(config))
    trainer = make_trainer(config, model, layout, tokenizer.size if tokenizer else None)
    if saved := own or full_state:
        _require_same_state(saved, trainer, config)
    base, frozen = find_origins(config, model_spec, trainer, saved.record() if isinstance(saved, MaxdeckModel) else {})
    if base:
        keep_adapter_unmerged(
            model, base.model, model_spec, trainer.packing, config.optimizer.trainable_parameters_mask
        )
    trainer = replace(trainer, saves_frozen=not (base and base.model))
    return Job(config, model_spec, manifest, trainer, dataset, tokenizer, [], own, full_state, likeness, base, frozen)


def _stop_ids(job: Job) -> list[int]:
    """Those of the model that it starts from, and those that its data ends with."""
    config = job.config
    tokenizer = job.tokenizer
    corpus = job.dataset.train
    eos = [tokenizer.eos_id] if tokenizer and tokenizer.eos_id is not None and config.data.add_eos else []
    origin = job.own_checkpoints or starting_model(config) or stored_teacher(config)
    return sorted({*(origin.stop_ids() if origin else ()), *(corpus.end_ids if corpus else ()), *eos})


def _require_same_state(saved: FullState, trainer: Trainer, config: Config) -> None:
    """A MaxText checkpoint has Adam's moments for every weight."""
    groups = saved.record()["arrays"] if isinstance(saved, MaxdeckModel) else {}
    instead = "or start another run from its weights with load_parameters_path."
    replicas = trainer.layout.mesh.shape["diloco"] * isinstance(trainer, DilocoTrainer)
    if (stored := next((x["layer_shape"][0] for x in groups.get(slot_group("drift"), {}).values()), 0)) != replicas:
        raise InputError(
            f"{saved.name} has the state of {stored} DiLoCo replicas, and this job has {replicas}. Keep the diloco "
            f"axis as it was, {instead}"
        )
    before = saved.record()["config"] if isinstance(saved, MaxdeckModel) else {}
    changes = {n: x for n, x in changes_since(before, config).items() if n in resume.OPTIMIZER_STATE_KEYS}
    if changes:
        raise InputError(f"{saved.name} has another optimizer's state ({resume.listed(changes)}). Undo that, {instead}")


def _full_state(config: Config) -> FullState | None:
    if not (path := config.checkpoint.load_full_state_path):
        return None
    model = stored_model(config, path)
    if isinstance(model, MaxdeckModel) and (len(model.record()["arrays"]) > 1 or "data_position" in model.record()):
        return model  # SGD has no arrays.
    if isinstance(model, MaxTextModel) and {"mu", "nu"} <= model.groups.keys():
        return model
    raise InputError(
        f"load_full_state_path={path} has no optimizer state to continue. Use load_parameters_path for its weights."
    )
