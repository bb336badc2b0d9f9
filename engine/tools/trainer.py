"""A job's trainer: which weights it trains, by which optimizer and objective."""

from maxdeck.engine.config.schema import SECTION_OF, Config
from maxdeck.engine.errors import InputError, some
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.layout import Layout
from maxdeck.engine.plan.remarks import uses_diloco
from maxdeck.engine.plan.trained import is_trained
from maxdeck.engine.text import count
from maxdeck.engine.tools.objectives import make_objective
from maxdeck.engine.train.adafactor import Adafactor
from maxdeck.engine.train.diloco import Diloco, DilocoTrainer
from maxdeck.engine.train.muon import Muon
from maxdeck.engine.train.optimizer import AdamW, Optimizer
from maxdeck.engine.train.step import Trainer

OPTIMIZERS = {"adamw": AdamW, "muon": Muon, "adafactor": Adafactor, "sgd": Optimizer}


def make_trainer(config: Config, model: Decoder, layout: Layout, tokens: int | None = None) -> Trainer:
    steps, mask, losses = config.run.steps or 0, config.optimizer.trainable_parameters_mask, config.losses
    weights = {name: spec for name, spec in array_specs(model).items() if spec.role != "buffer"}
    trained = {name: x for name, x in weights.items() if is_trained(mask, x.canonical_names[0])}
    if config.lora.enable_lora:
        trained = {name: x for name, x in weights.items() if x.role == "adapter" or (mask and name in trained)}
    if mask or config.lora.enable_lora:
        sizes = (count(sum(spec.struct.size for spec in specs.values())) for specs in (trained, weights))
        cause = "LoRA" if config.lora.enable_lora else "trainable_parameters_mask"
        notice(f"{cause} trains {' of '.join(sizes)} parameters.")
    if idle := config.optimizer.idle_keys():
        notice(f"These keys have no effect with opt_type={config.optimizer.opt_type}: {some(idle)}.")
    unread = {"decode_sampling_strategy"} if config.rl.use_rl else type(config.decode).model_fields.keys()
    if idle := [*config.decode.model_dump(exclude_defaults=True).keys() & unread - {"enable_prefix_caching"}]:
        notice(f"These keys are for decoding, and have no effect on training: {some(sorted(idle))}.")
    kind = OPTIMIZERS[config.optimizer.opt_type]
    optimizer = kind(config.optimizer, steps, trained, config.parallel, model.build.dtype)
    idle = config.dpo.idle_keys() if config.data.use_dpo else [*config.dpo.model_dump(exclude_defaults=True)]
    idle += [*config.distill.idle_keys(), *_idle_for_the_teacher(config)]
    if config.optimizer.z_loss_multiplier and not config.is_next_token:
        idle.append("z_loss_multiplier")
    if idle:
        notice(f"These keys have no effect on this job's loss: {some(idle)}.")
    objective = make_objective(config, model, tokens)
    parts = model, objective, optimizer, config.batch.gradient_accumulation_steps, config.compute.weight_quantization
    if not uses_diloco(config, layout.plan):
        return Trainer(*parts)
    if losses.use_qk_clip:
        raise InputError("use_qk_clip is not built for DiLoCo, whose replicas have weights of their own. Remove one.")
    return DilocoTrainer(*parts, outer=Diloco(config.diloco, steps, trained), whole=layout)


def _idle_for_the_teacher(config: Config) -> list[str]:
    """It runs as the student does."""
    heeded = ("weight_quantization", "tokenizer_path", "base_output_directory")
    ours = (name for name in config.distill.teacher_overrides if SECTION_OF.get(name, "model") != "model")
    return [f"teacher_overrides.{name}" for name in ours if name not in heeded]
