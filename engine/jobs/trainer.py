"""A job's trainer: which weights it trains, by which optimizer and objective."""

from maxdeck.engine.config.load import teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.jobs.lora import Specs
from maxdeck.engine.jobs.objectives import make_objective
from maxdeck.engine.jobs.remarks import remarks_on_keys
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import ArraySpec, array_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.distillation import Distillation
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.manifest import TOWERS
from maxdeck.engine.plan.mesh_checks import uses_diloco
from maxdeck.engine.plan.trainable import frozen_towers, is_frozen, is_trained
from maxdeck.engine.text import count
from maxdeck.engine.train.diloco import Diloco, DilocoTrainer
from maxdeck.engine.train.learn_to_init import ProjectingTrainer, teachers_layers
from maxdeck.engine.train.optimizers.adafactor import Adafactor
from maxdeck.engine.train.optimizers.base import AdamW, Optimizer
from maxdeck.engine.train.optimizers.muon import Muon
from maxdeck.engine.train.step import Trainer

OPTIMIZERS = {"adamw": AdamW, "muon": Muon, "adafactor": Adafactor, "sgd": Optimizer}


def make_trainer(config: Config, model: Decoder, layout: Layout, tokens: int | None = None) -> Trainer:
    steps = config.run.steps or 0
    mask = config.optimizer.trainable_parameters_mask
    losses = config.losses
    weights = {name: spec for name, spec in array_specs(model).items() if spec.role != "buffer"}
    trained = {name: x for name, x in weights.items() if is_trained(mask, x.canonical_names[0])}
    if config.lora.enable_lora:
        trained = {name: x for name, x in weights.items() if x.role == "adapter" or (mask and name in trained)}
    trained = _without_frozen_towers(config, weights, trained) if model.shape.towers else trained
    if mask or config.lora.enable_lora:
        sizes = (count(sum(spec.struct.size for spec in specs.values())) for specs in (trained, weights))
        cause = "LoRA" if config.lora.enable_lora else "trainable_parameters_mask"
        notice(f"{cause} trains {' of '.join(sizes)} parameters.")
    for remark in remarks_on_keys(config):
        notice(remark)
    kind = OPTIMIZERS[config.optimizer.opt_type]
    optimizer = kind(config.optimizer, steps, trained, config.parallel, model.build.dtype)
    objective = make_objective(config, model, tokens)
    parts = model, objective, optimizer, config.batch.gradient_accumulation_steps, config.compute.weight_quantization
    if not uses_diloco(config, layout.plan):
        plain = Trainer(*parts, skips_empty=config.rl.use_rl, recovery=config.recovery)
        return _projecting(config, plain) if config.distill.learn_to_init_mode else plain
    if losses.use_qk_clip or config.distill.learn_to_init_mode:
        key = "use_qk_clip" if losses.use_qk_clip else "learn_to_init_mode"
        raise InputError(f"{key} is not built for DiLoCo, whose replicas have weights of their own. Remove one.")
    return DilocoTrainer(*parts, recovery=config.recovery, outer=Diloco(config.diloco, steps, trained), whole=layout)


def _without_frozen_towers(config: Config, weights: Specs, chosen: Specs) -> dict[str, ArraySpec]:
    mask = config.optimizer.trainable_parameters_mask
    frozen = frozen_towers(config)
    if any(len({is_trained(mask, name) for name in x.canonical_names}) > 1 for x in weights.values()):
        raise InputError("trainable_parameters_mask picks only some of a tower's layers. Set scan_layers=false.")
    if not (trained := {name: x for name, x in chosen.items() if not is_frozen(frozen, name)}):
        raise InputError("Only frozen towers are left to train. Run sft with freeze_vision_encoder_params=false.")
    towers = (
        count(sum(x.struct.size for n, x in specs.items() if n.startswith(TOWERS))) for specs in (trained, weights)
    )
    notice(f"In the towers, {' of '.join(towers)} parameters are trained.")
    return trained


def _projecting(config: Config, plain: Trainer) -> ProjectingTrainer:
    assert isinstance(plain.objective, Distillation) and plain.objective.teacher
    theirs = teacher_config(config).model.architecture
    student = plain.model
    teacher = plain.objective.teacher
    if theirs["model_type"] != config.model.architecture["model_type"]:
        raise InputError(
            f"learn_to_init_mode needs a student of the teacher's family, {theirs['model_type']}. "
            "Give the teacher as model_name, and the sizes that differ."
        )
    specs = array_specs(student)
    sources = teachers_layers(specs, array_specs(teacher), (len(student.shape.layers), len(teacher.shape.layers)))
    if own := [name for name in specs if name not in sources]:
        notice(f"The teacher has nothing for {some(own)}, which start from random values.")
    trainer = ProjectingTrainer(**vars(plain), sources=sources)
    notice(f"The maps from the teacher have {count(sum(x.struct.size for x in trainer.maps.values()))} parameters.")
    return trainer
