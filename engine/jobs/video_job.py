"""A job that trains a video model. From here on it is like any other."""

from dataclasses import replace

from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.media.clips import open_clips
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.infer.video_encoders import find_encoders
from maxdeck.engine.jobs.build import assembled, with_settled_sizes
from maxdeck.engine.jobs.job import Job, starting_model
from maxdeck.engine.jobs.objectives import encoders_of
from maxdeck.engine.models.video.pipeline import read_pipeline
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.mesh import Layout

_NOT_BUILT = (
    *("use_sft", "use_dpo", "use_rl", "teacher_overrides", "offline_data_dir", "new_tokens", "tokenizer_path"),
    *("max_bad_rows", "enable_rampup_batch_size", "load_full_state_path", "model_file"),
)
_IDLE = ("dropout_rate", "z_loss_multiplier", "grain_worker_count", "final_sample_tokens")


def plan_video_job(config: Config, layout: Layout, own: MaxdeckModel | None) -> Job:
    """`own` is its run's checkpoints."""
    video = config.video
    flat = config.flat()
    if refused := [name for name in _NOT_BUILT if flat[name]] + ["A mixture"] * config.data.is_mixture:
        raise InputError(f"{refused[0]} is not built for video models. Remove it.")
    is_other_length = config.data.max_target_length not in (None, video.tokens(config.model.architecture))
    if idle := [name for name in _IDLE if flat[name]] + ["max_target_length"] * is_other_length:
        notice(f"These keys have no effect on a video model: {some(idle)}.")
    encoders = None  # With synthetic data they may be random.
    if config.data.dataset_type != "synthetic" or video.encoders_path or (own and own.record().get("encoders")):
        encoders = find_encoders(config, video.encoders_path, own or starting_model(config))
        config = config.updated(architecture=config.model.architecture | encoders.configs)
    pipeline = read_pipeline(config.model.architecture)
    config, layout, likeness = with_settled_sizes(config, pipeline, layout, own)
    clips = open_clips(config, video, encoders.tokenizer if encoders else None)
    job = assembled(clips, pipeline, layout, likeness, own)
    if encoders:
        encoders.open(encoders_of(job.trainer))  # To refuse them before the run's folder is written to.
    return replace(job, encoders=encoders)
