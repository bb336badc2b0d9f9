"""Builds a job's trainer: which weights it trains, with which optimizer and objective."""

from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.lora import Specs
from maxdeck.engine.jobs.unused_keys import unused_job_keys
from maxdeck.engine.layers.decoder import SCORE, Decoder
from maxdeck.engine.layers.state import ArraySpec, array_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.plan.mesh_checks import uses_diloco
from maxdeck.engine.plan.trainable import frozen_towers, is_frozen, is_trained
from maxdeck.engine.text import count
from maxdeck.engine.train.diloco import Diloco, DilocoTrainer
from maxdeck.engine.train.optimizers.adafactor import Adafactor
from maxdeck.engine.train.optimizers.base import AdamW, Optimizer
from maxdeck.engine.train.optimizers.muon import Muon
from maxdeck.engine.train.step import Trainer

OPTIMIZERS = {"adamw": AdamW, "muon": Muon, "adafactor": Adafactor, "sgd": Optimizer}


def make_trainer(config: Config, model: Decoder, layout: Layout, tokenizer_size: int | None = None) -> Trainer:
    """Returns the trainer for a model that has its structure and no values. The config must have its `steps`."""
    kind = config.kind
    steps = config.run.steps or 0
    trained = _trained_weights(config, model)
    for text in unused_job_keys(config):
        notice(text)
    optimizer_type = OPTIMIZERS[config.optimizer.opt_type]
    optimizer = optimizer_type(config.optimizer, steps, trained, config.parallel, model.build.dtype)
    if model.shape.predictors and not kind.is_next_token:
        raise InputError("Only next-token training and SFT train multi-token prediction layers. Set mtp_num_layers=0.")
    objective = kind.make_objective(model, tokenizer_size)
    microbatches = config.batch.gradient_accumulation_steps
    parts = (model, objective, optimizer, microbatches, config.compute.weight_quantization)
    if not uses_diloco(config, layout.plan):
        skips_empty = kind.fills_microbatches and microbatches > 1
        return kind.adapt_trainer(Trainer(*parts, skips_empty=skips_empty, recovery=config.recovery))
    if config.losses.use_qk_clip:
        raise InputError(
            "use_qk_clip is not supported for DiLoCo, whose replicas have weights of their own. Remove one."
        )
    outer = Diloco(config.diloco, trained)
    return kind.adapt_trainer(DilocoTrainer(*parts, recovery=config.recovery, outer=outer, whole=layout))


def _trained_weights(config: Config, model: Decoder) -> dict[str, ArraySpec]:
    """Returns the weights that the mask, LoRA and the frozen towers leave to train."""
    mask = config.optimizer.trainable_parameters_mask
    weights = {name: spec for name, spec in array_specs(model).items() if spec.role != "buffer"}
    trained = {name: spec for name, spec in weights.items() if is_trained(mask, spec.canonical_names[0])}
    if config.lora.enable_lora:
        trained = {
            name: spec
            for name, spec in weights.items()
            if spec.role in ("adapter", SCORE) or (mask and name in trained)
        }
    if model.shape.towers:
        trained = _without_frozen_towers(config, weights, trained)
    if mask or config.lora.enable_lora:
        cause = "LoRA" if config.lora.enable_lora else "trainable_parameters_mask"
        notice(f"{cause} trains {_parameter_count(trained)} of {_parameter_count(weights)} parameters.")
    return trained


def _without_frozen_towers(config: Config, weights: Specs, chosen: Specs) -> dict[str, ArraySpec]:
    mask = config.optimizer.trainable_parameters_mask
    frozen = frozen_towers(config)
    if any(len({is_trained(mask, name) for name in spec.canonical_names}) > 1 for spec in weights.values()):
        raise InputError("trainable_parameters_mask picks only some of a tower's layers. Set scan_layers=false.")
    trained = {name: spec for name, spec in chosen.items() if not is_frozen(frozen, name)}
    if not trained:
        raise InputError("Only frozen towers are left to train. Run sft with freeze_vision_encoder_params=false.")
    notice(
        f"In the towers, {_parameter_count(trained, TOWERS)} of {_parameter_count(weights, TOWERS)} parameters are "
        "trained."
    )
    return trained


def _parameter_count(specs: Specs, prefix: str = "") -> str:
    return count(sum(spec.struct.size for name, spec in specs.items() if name.startswith(prefix)))
