"""The automatic choices for a run: what each "auto" key becomes for this model on this hardware."""

from dataclasses import replace

from maxdeck.engine.config.architecture import preset_file_of
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.planning import outline_of
from maxdeck.engine.jobs.remarks import remarks_on_kernels, remarks_on_losses
from maxdeck.engine.layers.base import Build
from maxdeck.engine.models.common.compute_options import (
    cpu_prefers_bfloat16,
    device_memory_bytes,
    make_build,
    with_tried_kernels,
)
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.mesh import Layout, shape_on
from maxdeck.engine.plan.hardware import Chip, chip_of_kind
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.plan.memory import estimate_memory, gathered_ahead, scans_layers
from maxdeck.engine.plan.mesh_checks import remarks_on_mesh, require_even, uses_diloco
from maxdeck.engine.plan.per_device import Division
from maxdeck.engine.plan.trainable import stored_dtype, trained_in_layers

# A CPU shares its memory, and its attention keeps scores that the estimate leaves out.
USABLE_MEMORY = {"tpu": 0.8, "gpu": 0.8, "cpu": 0.5}
REMAT_LADDER = ("none", "minimal_with_context", "save_dot_with_context_except_mlp", "full")  # Quickest first.


def _with_maxtext_choices(config: Config) -> Config:
    """Settles the automatic keys whose value in MaxText depends on the family or on another key."""
    family = preset_file_of(config.model.architecture)
    compute = config.compute
    optimizer = config.optimizer
    of_family = family.implies if family else {}
    choices = {}
    if compute.dropout_rate and compute.enable_dropout and not compute.dropout_type and not config.is_video:
        choices["dropout_type"] = of_family.get("dropout_type", "layer")
        if config.model.load_parameters_path:
            raise InputError(
                f"dropout_rate={compute.dropout_rate} means MaxText's dropout, which zeroes a channel for a whole "
                "sequence and can ruin a pretrained model. Add dropout_type=branch for ordinary dropout, or "
                f"dropout_type={choices['dropout_type']} for MaxText's."
            )
    if optimizer.opt_type == "muon":
        choices["muon_include_routers"] = optimizer.muon_include_routers is not False
        choices["muon_newton_schulz"] = optimizer.muon_newton_schulz or of_family.get("muon_newton_schulz", "standard")
    has_narrow_weights = compute.weight_dtype == "bfloat16" and not config.lora.enable_lora
    if has_narrow_weights and optimizer.opt_type in ("adamw", "muon"):
        choices["mu_dtype"] = optimizer.mu_dtype or "bfloat16"
    return config.updated(**choices)


def choose_compute(config: Config, model_spec: ModelSpec, layout: Layout) -> tuple[Config, Build, Manifest]:
    compute = config.compute
    segments = config.data.max_segments_per_seq or -1
    segments = config.rl.in_a_row if config.rl.use_rl else segments
    dtype = compute.dtype or ("bfloat16" if layout.platform != "cpu" or cpu_prefers_bfloat16() else "float32")
    config = config.updated(dtype=dtype, weight_dtype=stored_dtype(config, dtype))
    config = _with_maxtext_choices(config)
    require_even(layout.plan, layout.plan.in_use["residual"], config.data.max_target_length or 0, "tokens of a row")
    replica = layout.without("diloco") if uses_diloco(config, layout.plan) else layout
    build = with_tried_kernels(make_build(config, replica, segments if segments > 0 else None), model_spec)
    model = model_spec.build(replace(build, scan_layers=True))
    for remark in (*remarks_on_losses(config.losses, model), *remarks_on_kernels(model)):
        notice(remark)
    manifest = model_spec.manifest(build)
    for remark in remarks_on_mesh(config, manifest, layout.plan):
        notice(remark)
    division = Division(outline_of(config, manifest, Build(layout)), config, layout.plan)
    memory = device_memory_bytes(layout)
    chip = replace(chip_of_kind(layout.device.device_kind) or Chip("", [], None), memory=memory / 2**30)
    needs = {policy: estimate_memory(division, config.updated(remat_policy=policy), chip) for policy in REMAT_LADDER}
    fitting = (policy for policy, needed in needs.items() if needed.total < USABLE_MEMORY[layout.platform] * memory)
    ahead = config.updated(gather_weights_ahead=gathered_ahead(division, config, chip) > 0).parallel
    remat: str = compute.remat_policy or next(fitting, "full")
    scan = scans_layers(config.updated(remat_policy=remat), layout.platform, division)
    rows = config.batch.global_batch_size or 0
    if (padded := layout.plan.padded_rows(rows, config.batch.gradient_accumulation_steps)) > rows:
        notice(f"Each batch is padded with {padded - rows} empty row(s). A global batch of {padded} wastes none.")
    mesh = shape_on(config.hardware, [*layout.mesh.devices.flat]).settings()
    config = config.updated(
        remat_policy=remat, scan_layers=scan, attention=build.attention, hardware=layout.platform, **mesh
    )
    unlike = trained_in_layers(manifest, config.optimizer.trainable_parameters_mask)
    return config, replace(build, remat_policy=remat, scan_layers=scan, parallel=ahead, unlike=unlike), manifest
