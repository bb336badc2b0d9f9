"""A training job, worked out from its config: data, mesh, model and optimizer. No weights exist yet."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from maxdeck import __version__
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.shape import find_preset
from maxdeck.engine.config.show import changes_since, to_yaml
from maxdeck.engine.data.chat_templates import load_chat_tokenizer
from maxdeck.engine.data.dataset import Dataset, open_dataset
from maxdeck.engine.data.known import LOGPROBS_FILE, KnownLogprobs
from maxdeck.engine.data.paths import PYTHON_STDLIB
from maxdeck.engine.data.tokenizers import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Build
from maxdeck.engine.models.registry import Blueprint, read_blueprint
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.layout import Layout
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.sharding import read_rules
from maxdeck.engine.plan.trained import frozen_towers
from maxdeck.engine.runs.folder import RunFolder
from maxdeck.engine.storage.maxtext import MaxTextModel
from maxdeck.engine.storage.models import StoredModel
from maxdeck.engine.storage.native import TOKENIZER, MaxdeckModel, slot_group
from maxdeck.engine.tools import resume
from maxdeck.engine.tools.adapters import adapted_model
from maxdeck.engine.tools.bench import tuned
from maxdeck.engine.tools.choices import choose_compute, kernels_of
from maxdeck.engine.tools.companions import generation_files
from maxdeck.engine.tools.new_tokens import rows_to_adapt, token_ids, with_room_for
from maxdeck.engine.tools.objectives import bytes_beside, require_shared_tokens
from maxdeck.engine.tools.origin import Origin, find_origins
from maxdeck.engine.tools.room import require_room, with_best_mesh
from maxdeck.engine.tools.trainer import make_trainer
from maxdeck.engine.train.diloco import DilocoTrainer
from maxdeck.engine.train.step import Trainer


@dataclass(frozen=True)
class Job:
    config: Config  # With every automatic key settled.
    blueprint: Blueprint
    manifest: Manifest
    trainer: Trainer
    dataset: Dataset
    tokenizer: Tokenizer | None
    stop_ids: list[int]
    own_checkpoints: MaxdeckModel | None
    full_state: MaxdeckModel | MaxTextModel | None  # Another run's, to continue if this one has none.
    likeness: str  # Under which its tuning is remembered.
    base: Origin | None = None  # Under LoRA.
    frozen_origin: Origin | None = None  # Of the reference or the teacher.
    local_checkpoints: tuple[Path, ...] = ()  # Those of its own that are on this host's disk.

    @property
    def layout(self) -> Layout:
        return self.trainer.layout

    @property
    def flops_per_token(self) -> float:
        """Under LoRA the weights have no gradients, and the adapter's own work is left out."""
        spared = sum(cost.count * cost.flops for cost in self.manifest.costs) if self.base else 0
        return self.manifest.training_flops_per_token(self.config.data.max_target_length or 0) - spared

    def facts(self) -> dict[str, Any]:
        """What the start of the event log says."""
        config, model = self.config, self.config.model
        return {
            "model": model.model_name or model.load_parameters_path or self.blueprint.family.name,
            "parameters": self.manifest.parameters,
            "steps": config.run.steps,
            "global_batch_size": config.batch.global_batch_size,
            "max_target_length": config.data.max_target_length,
            "num_epoch": config.data.num_epoch,
            "checkpointing": config.checkpoint.enable_checkpointing,
            **describe_hardware(self.layout),
            **({"hosts": hosts.count()} if hosts.count() > 1 else {}),
            "mesh": dict(self.layout.mesh.shape),
            **config.compute.model_dump(include={"dtype", "attention", "scan_layers", "remat_policy"}),
            "kernels": kernels_of(self.trainer.model),
            "maxdeck": __version__,
        }

    def checkpoint_record(self) -> dict[str, Any]:
        adapter = {"scale": self.config.lora.scale, "token_ids": token_ids(self.config, self.tokenizer)}
        return {
            "maxdeck": __version__,
            "config": self.config.flat(),
            "manifest": self.manifest.to_json(),
            "hardware": describe_hardware(self.layout),
            "held_out_documents": self.dataset.held_out_documents,
            "stop_ids": self.stop_ids,
            **({"adapter": self.base.record() | adapter} if self.base else {}),
            **(
                {"teacher" if self.config.distill.is_on else "reference": self.frozen_origin.record()}
                if self.frozen_origin
                else {}
            ),
            **({"known_data": self.dataset.identity()} if self.config.knows_reference else {}),
        }

    def checkpoint_files(self) -> dict[str, bytes]:
        files = self.tokenizer.files() if self.tokenizer else {}
        files |= generation_files(self.own_checkpoints or starting_model(self.config))
        known = {LOGPROBS_FILE: self.dataset.known.stored} if isinstance(self.dataset.known, KnownLogprobs) else {}
        return {"config.yml": to_yaml(self.config.flat()).encode(), **known} | {
            f"{TOKENIZER}/{n}": x for n, x in files.items()
        }


def describe_hardware(layout: Layout) -> dict[str, Any]:
    return {"device_kind": layout.device.device_kind, "devices": layout.mesh.size}


def starting_model(config: Config) -> StoredModel | None:
    """Where a new run takes its tokenizer and stop ids from."""
    model = config.model
    named = "" if find_preset(model.model_name) else model.model_name
    name = model.load_parameters_path or config.checkpoint.load_full_state_path or named
    return stored_model(config, name) if name else None


def job_tokenizer(config: Config, own: MaxdeckModel | None) -> Tokenizer | None:
    """A resumed run reads its own copy, whatever has become of the original."""
    config = config.reset(["tokenizer_path", "chat_template", "chat_template_path"]) if own else config
    return load_chat_tokenizer(config, own or starting_model(config) or _stored_teacher(config))


def _stored_teacher(config: Config) -> StoredModel | None:
    return starting_model(teacher_config(config)) if config.distill.teacher_overrides else None


def with_batch_and_mesh(config: Config, blueprint: Blueprint, layout: Layout) -> tuple[Config, Layout]:
    config = with_batch(config, layout.platform, layout.mesh.size)
    if config.hardware.mesh != "auto":
        return config, layout
    config = with_best_mesh(config, blueprint.manifest(Build(layout, parallel=config.parallel)), layout)
    devices = sorted(layout.mesh.devices.flat, key=lambda x: x.id)
    return config, replace(layout, mesh=make_mesh(config.hardware, devices))


def plan_job(config: Config, run: RunFolder, mesh: Mesh, local: tuple[Path, ...] = ()) -> Job:
    layout, own = Layout(mesh, read_rules(config.parallel)), run.saved_model()
    lasting = own.checkpoints if own else ()
    if local := tuple(folder for folder in local if not lasting or int(folder.name) > int(lasting[0].name)):
        own = MaxdeckModel(str(run.path), local + lasting)
    blueprint = read_blueprint(config.model.architecture, config.model.model_file)
    full_state = None if own else _full_state(config)
    record = own.record() if own else None
    if record and "data_position" not in record:
        raise InputError(
            f"The newest checkpoint of {run.path} is a converted one. Move it out, and load it by its path."
        )
    if config.is_video:
        from maxdeck.engine.tools.video.job import plan_video_job

        job: Job = plan_video_job(config.updated(run_name=run.path.name), layout, own)
        return replace(job, local_checkpoints=local)
    if record:
        config = resume.with_stored_choices(config, record, describe_hardware(layout))
    elif isinstance(full_state, MaxdeckModel):
        config = resume.with_stored_streaming(config, full_state.record())
    config, layout = with_batch_and_mesh(config.updated(run_name=run.path.name), blueprint, layout)
    likeness = tuned.likeness(config, layout)
    if not record and hosts.count() == 1:
        config = tuned.with_remembered(config, likeness)
    tokenizer = job_tokenizer(config, own)
    config, blueprint = with_room_for(config, blueprint, tokenizer)
    if config.distill.teacher_overrides and not own:
        require_shared_tokens(teacher_config(config), tokenizer)
    if config.data.dataset_type == "synthetic" and getattr(config.data, config.data.data_key) not in (
        "",
        PYTHON_STDLIB,
    ):
        notice(f"{config.data.data_key} has no effect, since dataset_type=synthetic.")
    dataset = open_dataset(config, tokenizer)
    if config.checkpoint.ranks_by_evaluation and dataset.held_out is None:
        raise InputError("keep_best_checkpoints ranks by eval_loss. Set eval_interval, or best_checkpoint_metric=loss.")
    config, build, manifest = choose_compute(dataset.config, blueprint, layout, bytes_beside(config, layout))
    require_room(config, manifest, layout)
    if record:
        resume.check_changes(config, record, dataset.held_out_documents)

    model = adapted_model(config.lora, blueprint, build, rows_to_adapt(config, tokenizer), frozen_towers(config))
    trainer = make_trainer(config, model, layout, tokenizer.size if tokenizer else None)
    if saved := own or full_state:
        require_same_state(saved, trainer, config)
    base, frozen = find_origins(config, blueprint, trainer, saved.record() if isinstance(saved, MaxdeckModel) else {})
    trainer = replace(trainer, saves_frozen=not (base and base.model))
    eos = [tokenizer.eos_id] if tokenizer and tokenizer.eos_id is not None and config.data.add_eos else []
    origin = own or starting_model(config) or _stored_teacher(config)
    stop_ids = sorted({*(origin.stop_ids() if origin else ()), *(dataset.train.end_ids if dataset.train else ()), *eos})
    job = Job(config, blueprint, manifest, trainer, dataset, tokenizer, stop_ids, own, full_state, likeness)
    return replace(job, base=base, frozen_origin=frozen, local_checkpoints=local)


def require_same_state(saved: MaxdeckModel | MaxTextModel, trainer: Trainer, config: Config) -> None:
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


def _full_state(config: Config) -> MaxdeckModel | MaxTextModel | None:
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
