"""Lowers a job's training step without its data, its weights or its chips."""

import jax

from maxdeck.engine.aot.stand_ins import as_if_attached
from maxdeck.engine.config.schema import Config
from maxdeck.engine.jobs.early_compile import abstract_batch
from maxdeck.engine.jobs.frozen import frozen_structs
from maxdeck.engine.jobs.lora import adapted_model
from maxdeck.engine.jobs.resolve import choose_compute
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.trainable import frozen_towers


def lowered_step(config: Config, layout: Layout) -> tuple[Config, jax.stages.Lowered]:
    """Returns the config with its automatic keys resolved, and the training step lowered for the layout's platform."""
    model_spec = read_model_spec(config.model.architecture, config.model.model_file)
    config = with_batch(config, layout.platform, layout.mesh.size)
    with as_if_attached(layout):
        config, build, _ = choose_compute(config, model_spec, layout)
        model = adapted_model(config.lora, model_spec, build, frozen=frozen_towers(config))
        trainer = make_trainer(config, model, layout)
        batch = abstract_batch(config, trainer, layout)
        frozen = frozen_structs(config, trainer)
        with jax.default_matmul_precision(config.compute.matmul_precision):
            return config, trainer.lower_train_step(frozen, batch)
