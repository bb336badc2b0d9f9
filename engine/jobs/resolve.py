"""Chooses the value of every automatic key, for a model on a set of devices."""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

from jax.sharding import Mesh

from maxdeck.engine.config.architecture import preset_file_of
from maxdeck.engine.config.resolved import BatchedConfig, ResolvedConfig
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.native import MaxdeckModel
from maxdeck.engine.jobs import resume, tuned
from maxdeck.engine.jobs.job import FullState, describe_hardware
from maxdeck.engine.jobs.memory_check import last_remat_policy, with_best_mesh
from maxdeck.engine.jobs.new_tokens import with_grown_vocabulary
from maxdeck.engine.jobs.planning import outline_of
from maxdeck.engine.jobs.unused_keys import unused_kernel_keys, unused_loss_keys
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.kernel_registry import OPERATIONS
from maxdeck.engine.models.common.compute_options import (
    cpu_prefers_bfloat16,
    device_memory_bytes,
    make_build,
    with_tested_kernels,
)
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout, make_mesh, shape_on
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.hardware import Chip, chip_of_kind
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.memory import estimate_memory, gathered_ahead, scans_layers
from maxdeck.engine.plan.mesh_checks import mesh_warnings, require_even, uses_diloco
from maxdeck.engine.plan.per_device import DeviceShare
from maxdeck.engine.plan.sharding import read_rules
from maxdeck.engine.plan.trainable import stored_dtype, trained_in_layers

ConfigT = TypeVar("ConfigT", bound=BatchedConfig)

# A CPU shares its memory, and its attention keeps scores that the estimate leaves out.
USABLE_MEMORY = {"tpu": 0.8, "gpu": 0.8, "cpu": 0.5}
REMAT_LADDER = ("none", "minimal_with_context", "save_dot_with_context_except_mlp", "full")  # The fastest is first.
KEYS_THAT_NEED_EVALUATION = ("target_eval_loss", "early_stopping_patience", "load_best_checkpoint", "eval_prompts")


class Resolution(NamedTuple):
    """Holds a resolved config, and what had to be opened or built to resolve it."""

    config: ResolvedConfig
    layout: Layout
    model_spec: ModelSpec
    build: Build
    manifest: Manifest
    tokenizer: Tokenizer | None
    dataset: Dataset
    tuning_key: str  # `maxdeck bench --tune` stores its result for this job under this key.


def resolve_config(
    requested: Config, mesh: Mesh, checkpoints: MaxdeckModel | None, full_state: FullState | None
) -> Resolution:
    """Resolves a config. `checkpoints` are the run's own, and `full_state` is another run's that it continues."""
    layout = Layout(mesh, read_rules(requested.parallel))
    requested = requested.kind.with_stored_models(checkpoints)
    model_spec = read_model_spec(requested.model.architecture, requested.model.model_file)

    # A run that continues keeps the choices that were made at its start.
    if checkpoints:
        requested = resume.with_stored_choices(requested, checkpoints.record(), describe_hardware(layout))
    elif isinstance(full_state, MaxdeckModel):
        requested = resume.with_inherited_choices(requested, full_state.record())

    # The sequence length and the batch size follow from the model and the number of devices.
    config = with_batch(requested, layout.platform, layout.mesh.size)

    # The planner chooses the mesh if mesh=auto, and `maxdeck bench --tune` may have chosen the kernels' block sizes.
    if config.hardware.mesh == "auto":
        config = with_best_mesh(config, model_spec.manifest(Build(layout, parallel=config.parallel)), layout)
        devices = sorted(layout.mesh.devices.flat, key=lambda device: device.id)
        layout = replace(layout, mesh=make_mesh(config.hardware, devices))
    tuning_key = tuned.cache_key(config, layout)
    if not checkpoints and hosts.count() == 1:
        config = tuned.with_remembered(config, tuning_key)

    # The tokenizer decides whether the vocabulary grows.
    tokenizer = config.kind.load_tokenizer(checkpoints)
    config, model_spec = with_grown_vocabulary(config, model_spec, tokenizer)

    # The data decides the steps, the epochs, the evaluation interval and the packing.
    dataset = config.kind.open_dataset(config, tokenizer, checkpoints)
    config = dataset.config
    if config.checkpoint.ranks_by_evaluation and (config.run.eval_interval or 0) < 1:
        raise InputError(
            "keep_best_checkpoints ranks by eval_loss. Set eval_interval or eval_dataset_path, or else "
            "best_checkpoint_metric=loss."
        )
    settings = config.flat()
    needing_evaluation = [name for name in KEYS_THAT_NEED_EVALUATION if settings[name]]
    if needing_evaluation and (config.run.eval_interval or 0) < 1:
        raise InputError(f"{needing_evaluation[0]} needs evaluations. Set eval_interval or eval_dataset_path.")

    # The devices decide the dtypes, the kernels, remat and scan.
    config, build, manifest = choose_compute(config, model_spec, layout)
    return Resolution(ResolvedConfig.of(config), layout, model_spec, build, manifest, tokenizer, dataset, tuning_key)


def choose_compute(config: ConfigT, model_spec: ModelSpec, layout: Layout) -> tuple[ConfigT, Build, Manifest]:
    """Chooses the dtypes, kernels, remat policy and scan. Returns the config, the layers' options and the manifest."""
    dtype = config.compute.dtype or ("bfloat16" if layout.platform != "cpu" or cpu_prefers_bfloat16() else "float32")
    config = config.updated(dtype=dtype, weight_dtype=stored_dtype(config, dtype))
    config = _with_maxtext_choices(config)

    require_even(layout.plan, layout.plan.in_use["residual"], config.data.max_target_length, "tokens of a row")
    replica_layout = layout.without("diloco") if uses_diloco(config, layout.plan) else layout
    build = with_tested_kernels(make_build(config, replica_layout, config.kind.max_segments()), model_spec)
    model = model_spec.build(replace(build, scan_layers=True))
    for text in (*unused_loss_keys(config.losses, model), *unused_kernel_keys(model)):
        notice(text)
    manifest = model_spec.manifest(build)
    for text in mesh_warnings(config, manifest, layout.plan):
        notice(text)

    division = DeviceShare(outline_of(config, manifest, Build(layout)), config, layout.plan)
    memory = device_memory_bytes(layout)
    chip = replace(chip_of_kind(layout.device.device_kind) or Chip("", [], None), memory=memory / 2**30)
    usable = USABLE_MEMORY[layout.platform] * memory
    fitting = (
        x for x in REMAT_LADDER if estimate_memory(division, config.updated(remat_policy=x), chip).total < usable
    )
    remat_policy: str = config.compute.remat_policy or next(fitting, "full")
    if remat_policy == "full" and not config.compute.remat_policy:
        remat_policy = last_remat_policy(division, config, layout, usable)
    scan_layers = scans_layers(config.updated(remat_policy=remat_policy), layout.platform, division)
    parallel = config.updated(gather_weights_ahead=gathered_ahead(division, config, chip) > 0).parallel

    rows = config.kind.batch_shape(manifest.can_share_prefixes).rows
    padded_rows = layout.plan.padded_rows(rows, config.batch.gradient_accumulation_steps)
    if padded_rows > rows:
        unpadded = math.ceil(config.batch.global_batch_size * padded_rows / rows)
        notice(
            f"Each batch is padded with {padded_rows - rows} empty row(s). A global batch of {unpadded} wastes none."
        )
    config = config.updated(
        remat_policy=remat_policy,
        scan_layers=scan_layers,
        attention=build.attention,
        **build.kernels.model_dump(include=set(OPERATIONS), exclude_none=True),
        hardware=layout.platform,
        **shape_on(config.hardware, [*layout.mesh.devices.flat]).settings(),
    )
    unlike = trained_in_layers(manifest, config.optimizer.trainable_parameters_mask)
    build = replace(build, remat_policy=remat_policy, scan_layers=scan_layers, parallel=parallel, unlike=unlike)
    return config, build, manifest


def _with_maxtext_choices(config: ConfigT) -> ConfigT:
    """Resolves the automatic keys whose value in MaxText depends on the family or on another key."""
    family = preset_file_of(config.model.architecture)
    compute = config.compute
    optimizer = config.optimizer
    implied = family.implies if family else {}
    choices = {}
    if compute.dropout_rate and compute.enable_dropout and not compute.dropout_type and config.is_language_model:
        choices["dropout_type"] = implied.get("dropout_type", "layer")
        if config.model.load_parameters_path:
            raise InputError(
                f"dropout_rate={compute.dropout_rate} means MaxText's dropout, which zeroes a channel for a whole "
                "sequence and can ruin a pretrained model. Add dropout_type=branch for ordinary dropout, or "
                f"dropout_type={choices['dropout_type']} for MaxText's."
            )
    if optimizer.opt_type == "muon":
        choices["muon_include_routers"] = optimizer.muon_include_routers is not False
        choices["muon_newton_schulz"] = optimizer.muon_newton_schulz or implied.get("muon_newton_schulz", "standard")
    trains_in_bfloat16 = compute.weight_dtype == "bfloat16" and not config.lora.enable_lora
    if trains_in_bfloat16 and optimizer.opt_type in ("adamw", "muon"):
        choices["mu_dtype"] = optimizer.mu_dtype or "bfloat16"
    return config.updated(**choices)
