"""What a job says about keys that do nothing in it, and about those that it may need."""

from collections.abc import Iterator

from flax import nnx

from maxdeck.engine.config.schema import SECTION_OF, Config, LayerLossConfig
from maxdeck.engine.errors import some
from maxdeck.engine.layers.attention.indexer import Indexer
from maxdeck.engine.layers.attention.qk_clip import ClipsScores
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.moe.router import Router
from maxdeck.engine.plan.hardware import chip_of_kind


def remarks_on_keys(config: Config) -> Iterator[str]:
    """Of the sections that belong to one optimizer, loss or command."""
    decoding = config.decode.model_dump(exclude_defaults=True, exclude={"enable_prefix_caching"})
    idle = {
        f"have no effect with opt_type={config.optimizer.opt_type}": config.optimizer.idle_keys(),
        "are for decoding, and have no effect on training": sorted(
            name for name in decoding if not config.rl.use_rl or name == "decode_sampling_strategy"
        ),
        "have no effect on this job's loss": _idle_for_the_loss(config),
        "have no effect without skip_step_on_spikes=true": config.recovery.idle_keys(),
    }
    yield from (f"These keys {why}: {some(names)}." for why, names in idle.items() if names)
    if config.data.grain_worker_count and (config.rl.use_rl or config.data.dataset_type == "synthetic"):
        yield "grain_worker_count has no effect on this job, which reads no batches from files."


def _idle_for_the_loss(config: Config) -> list[str]:
    idle = config.dpo.idle_keys() if config.data.use_dpo else [*config.dpo.model_dump(exclude_defaults=True)]
    idle += [*config.distill.idle_keys(), *_idle_for_the_teacher(config)]
    idle += [] if config.is_video else config.video.model_dump(exclude_defaults=True)
    return idle + ["z_loss_multiplier"] * bool(config.optimizer.z_loss_multiplier and not config.is_next_token)


def _idle_for_the_teacher(config: Config) -> list[str]:
    """It runs as the student does."""
    heeded = ("weight_quantization", "tokenizer_path", "base_output_directory")
    ours = (name for name in config.distill.teacher_overrides if SECTION_OF.get(name, "model") != "model")
    return [f"teacher_overrides.{name}" for name in ours if name not in heeded]


def remarks_on_losses(losses: LayerLossConfig, model: Decoder) -> Iterator[str]:
    modules = [module for _, module in nnx.iter_modules(model)]
    given = losses.model_dump(exclude_defaults=True)
    routers = [x for x in modules if isinstance(x, Router)]
    has_indexer = any(isinstance(x, Indexer) for x in modules)
    acts = dict.fromkeys(("load_balance_loss_weight", "capacity_factor"), bool(routers)) | {
        "load_balance_scope": bool(routers and losses.load_balance_loss_weight),
        "routed_bias_update_rate": any(router.balancing_bias is not None for router in routers),
        "mtp_loss_scaling_factor": bool(model.shape.predictors),
        "indexer_loss_scaling_factor": has_indexer,
        "indexer_sparse_training": has_indexer and bool(losses.indexer_loss_scaling_factor),
        "use_qk_clip": (clips := any(isinstance(x, ClipsScores) and x.clips for x in modules)),
        "qk_clip_threshold": clips,
    }
    if idle := [name for name in given if not acts[name]]:
        yield f"These keys have no effect on this model, as it is set: {some(idle)}."
    if routers and not any(
        acts[name] for name in given.keys() & {"load_balance_loss_weight", "routed_bias_update_rate"}
    ):
        yield "Nothing keeps the experts' loads even. Watch expert_load, or set load_balance_loss_weight."
    if has_indexer and not losses.indexer_loss_scaling_factor:
        yield "Sparse attention's indexer is not trained. indexer_loss_scaling_factor turns its loss on."


def remarks_on_kernels(model: Decoder) -> Iterator[str]:
    build = model.build
    kind = model.build.layout.device.device_kind
    chip = chip_of_kind(kind)
    if build.quantization and (build.layout.platform == "cpu" or (chip and build.quantization not in chip.formats)):
        yield f"{kind} is no faster with quantization={build.quantization}, which there only rounds."
    if build.attention_block and build.attention not in ("splash", "xla"):
        but = ", except in layers that it leaves to XLA" * (build.attention == "cudnn")
        yield f"attention_block has no effect with attention={build.attention}{but}."
    if build.expert_tile and "experts" not in kernels_of(model):
        yield "expert_tile has no effect, since this model has no experts."
