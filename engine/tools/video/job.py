"""A job that trains a video model. From here on it is like any other."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.clips import open_clips
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.kernel_choice import with_working_attention
from maxdeck.engine.layers.state import Arrays, array_specs, initial_arrays
from maxdeck.engine.models.video.pipeline import read_pipeline
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.flow_matching import FlowMatching
from maxdeck.engine.parallel.layout import Layout
from maxdeck.engine.storage.native import MaxdeckModel
from maxdeck.engine.tools import resume
from maxdeck.engine.tools.adapters import adapted_model
from maxdeck.engine.tools.bench import tuned
from maxdeck.engine.tools.choices import choose_compute
from maxdeck.engine.tools.job import Job, describe_hardware, require_same_state, starting_model, with_batch_and_mesh
from maxdeck.engine.tools.origin import find_origins
from maxdeck.engine.tools.room import require_room
from maxdeck.engine.tools.trainer import make_trainer
from maxdeck.engine.tools.video.encoders import RECORD_KEY, StoredEncoders, find_encoders

_NOT_BUILT = (
    *("use_sft", "use_dpo", "use_rl", "teacher_overrides", "offline_data_dir", "new_tokens", "tokenizer_path"),
    *("max_bad_rows", "enable_rampup_batch_size", "load_full_state_path", "model_file"),
)
_IDLE = ("dropout_rate", "z_loss_multiplier", "grain_worker_count", "final_sample_tokens")


@dataclass(frozen=True, kw_only=True)
class VideoJob(Job):
    objective: FlowMatching
    encoders: StoredEncoders | None  # With synthetic data they may be random.

    def frozen_arrays(self) -> Arrays:
        model = self.objective.encoders
        return self.encoders.load(model) if self.encoders else initial_arrays(array_specs(model), 0)

    def checkpoint_record(self) -> dict[str, Any]:
        stored = self.encoders.record(self.objective.encoders) if self.encoders else {}
        return super().checkpoint_record() | {RECORD_KEY: stored}


def encoder_bytes(config: Config, layout: Layout) -> float:
    """On a device."""
    dtype = config.compute.dtype or ("float32" if layout.platform == "cpu" else "bfloat16")
    encoders = read_pipeline(config.model.architecture).encoders(Build(layout, dtype))
    structs = (spec.struct for spec in array_specs(encoders).values())
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in structs)


def plan_video_job(config: Config, layout: Layout, own: MaxdeckModel | None) -> VideoJob:
    """`config` has its run's name, and `own` is that run's checkpoints."""
    video, flat, record = config.video, config.flat(), own.record() if own else {}
    if refused := [name for name in _NOT_BUILT if flat[name]] + ["A mixture"] * config.data.is_mixture:
        raise InputError(f"{refused[0]} is not built for video models. Remove it.")
    is_other_length = config.data.max_target_length not in (None, video.tokens(config.model.architecture))
    if idle := [name for name in _IDLE if flat[name]] + ["max_target_length"] * is_other_length:
        notice(f"These keys have no effect on a video model: {some(idle)}.")
    if record:
        config = resume.with_stored_choices(config, record, describe_hardware(layout))
    encoders, owner = None, own or starting_model(config)
    if config.data.dataset_type != "synthetic" or video.encoders_path or record.get(RECORD_KEY):
        encoders = find_encoders(config, video.encoders_path, owner)
        config = config.updated(architecture=config.model.architecture | encoders.configs)
    pipeline = read_pipeline(config.model.architecture)
    config, layout = with_batch_and_mesh(config, pipeline, layout)
    dataset = open_clips(config, video, encoders.tokenizer if encoders else None)
    if config.checkpoint.ranks_by_evaluation and not dataset.evaluated_examples:
        raise InputError(
            "keep_best_checkpoints ranks by eval_loss. Set eval_dataset_path, or best_checkpoint_metric=loss."
        )
    config, build, manifest = choose_compute(dataset.config, pipeline, layout, encoder_bytes(config, layout))
    build = with_working_attention(build, pipeline.config["attention_head_dim"])
    config = config.updated(attention=build.attention)
    require_room(config, manifest, layout)
    trainer = make_trainer(config, adapted_model(config.lora, pipeline, build), layout)
    objective = cast(FlowMatching, trainer.objective)
    if encoders:
        encoders.open(objective.encoders)  # To refuse them before the run's folder is written to.
    if own:
        resume.check_changes(config, record, 0)
        require_same_state(own, trainer, config)
    base, _ = find_origins(config, pipeline, trainer, record)
    trainer = replace(trainer, saves_frozen=not (base and base.model))
    parts = config, pipeline, manifest, trainer, dataset, None, list[int](), own, None, tuned.likeness(config, layout)
    return VideoJob(*parts, base, objective=objective, encoders=encoders)
