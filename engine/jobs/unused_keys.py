"""Finds the keys that are set and have no effect on a job, and settings that the job probably lacks."""

from collections.abc import Iterator

from flax import nnx

from maxdeck.engine.config import maxtext
from maxdeck.engine.config.schema import Config, LayerLossConfig
from maxdeck.engine.errors import short_list
from maxdeck.engine.layers.attention.indexer import Indexer
from maxdeck.engine.layers.attention.qk_clip import QkClipAttention
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.moe.router import Router
from maxdeck.engine.plan.hardware import chip_of_kind


def unused_job_keys(config: Config) -> Iterator[str]:
    """Yields notices about keys that belong to another optimizer, job kind or command."""
    kind = config.kind
    # A job that samples from its model uses the decoder's keys, but always samples by temperature.
    decoding = [name for name in config.decode.changed_keys() if name != "enable_prefix_caching"]
    if kind.generates_batches:
        decoding = [name for name in decoding if name == "decode_sampling_strategy"]
    for_the_loss = [name for each in config.all_kinds for name in each.unused_keys()]
    if config.optimizer.z_loss_multiplier and not kind.is_next_token:
        for_the_loss.append("z_loss_multiplier")
    sizes = ["eval_per_device_batch_size"] if config.run.eval_per_device_batch_size else []
    unused = {
        f"have no effect in {kind.title}": sizes if kind.generates_batches or not config.is_language_model else [],
        f"have no effect with opt_type={config.optimizer.opt_type}": config.optimizer.unused_keys(),
        "are for decoding, and have no effect on training": sorted(decoding),
        "have no effect on this job's loss": for_the_loss,
        "have no effect without skip_step_on_spikes=true": config.recovery.unused_keys(),
    }
    yield from (f"These keys {reason}: {short_list(names)}." for reason, names in unused.items() if names)
    if config.data.grain_worker_count and (kind.generates_batches or config.data.dataset_type == "synthetic"):
        yield "grain_worker_count has no effect on this job, which reads no batches from files."


def unused_loss_keys(losses: LayerLossConfig, model: Decoder) -> Iterator[str]:
    """Yields notices about auxiliary losses that the model does not have, or has and does not train."""
    modules = [module for _, module in nnx.iter_modules(model)]
    given = losses.changed_keys()
    routers = [module for module in modules if isinstance(module, Router)]
    has_indexer = any(isinstance(module, Indexer) for module in modules)
    clips_scores = any(isinstance(module, QkClipAttention) and module.clips for module in modules)
    is_used = {
        "load_balance_loss_weight": bool(routers),
        "capacity_factor": bool(routers),
        "load_balance_scope": bool(routers and losses.load_balance_loss_weight),
        "routed_bias_update_rate": any(router.balancing_bias is not None for router in routers),
        "mtp_loss_scaling_factor": bool(model.shape.predictors),
        "indexer_loss_scaling_factor": has_indexer,
        "indexer_sparse_training": has_indexer and bool(losses.indexer_loss_scaling_factor),
        "use_qk_clip": clips_scores,
        "qk_clip_threshold": clips_scores,
    }
    if unused := [name for name in given if not is_used[name]]:
        yield f"These keys have no effect on this model, as it is set: {short_list(unused)}."
    balancing_keys = ("load_balance_loss_weight", "routed_bias_update_rate")
    if routers and not any(name in given and is_used[name] for name in balancing_keys):
        yield "The experts have no load balancing. Watch expert_load, or set load_balance_loss_weight."
    if has_indexer and not losses.indexer_loss_scaling_factor:
        yield "Sparse attention's indexer is not trained. indexer_loss_scaling_factor turns its loss on."


def unused_kernel_keys(model: Decoder) -> Iterator[str]:
    """Yields notices about kernel settings that do nothing on these devices or for this model."""
    build = model.build
    device_kind = build.layout.device.device_kind
    chip = chip_of_kind(device_kind)
    if build.quantization and (build.layout.platform == "cpu" or (chip and build.quantization not in chip.formats)):
        yield f"{device_kind} is no faster with quantization={build.quantization}, which there only rounds."
    if build.attention_block and build.attention not in ("splash", "xla"):
        exception = ", except in layers that it leaves to XLA" if build.attention == "cudnn" else ""
        yield f"attention_block has no effect with attention={build.attention}{exception}."
    if build.expert_tile and "experts" not in kernels_of(model):
        yield "expert_tile has no effect, since this model has no experts."
    # A copy of MaxText's base.yml has all of its block sizes, which are worth no notice.
    defaults = maxtext.table()["defaults"]
    given = [name for name in build.kernels.changed_keys() if getattr(build.kernels, name) != defaults.get(name)]
    is_unused = {"sa_": build.attention != "splash", "_tile_": kernels_of(model).get("experts") != "megablox"}
    if unused := [name for name in given if any(part in name and x for part, x in is_unused.items())]:
        yield f"These keys tune TPU kernels that this job does not use: {short_list(unused)}."
