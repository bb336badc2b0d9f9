"""Which objective a job has, and which arrays that needs beside the model's."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from maxdeck.engine.config.load import teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.batches import Batch, WithKnown
from maxdeck.engine.data.media.placeholders import blank_rows
from maxdeck.engine.errors import InputError
from maxdeck.engine.jobs.teacher import teacher_model
from maxdeck.engine.layers.attention.dispatch import require_whole_rows
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.layers.state import ArraySpec, array_specs, packed_struct
from maxdeck.engine.notices import notice
from maxdeck.engine.objectives.block_diffusion import BlockDiffusion
from maxdeck.engine.objectives.distillation import Distillation
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.objectives.objective import Objective
from maxdeck.engine.objectives.policy import Policy, Sampled
from maxdeck.engine.objectives.preference import Preference
from maxdeck.engine.parallel import hosts
from maxdeck.engine.plan.mesh_checks import uses_diloco
from maxdeck.engine.train.step import Trainer

if TYPE_CHECKING:  # A text job imports nothing for video.
    from maxdeck.engine.models.video.pipeline import Encoders
    from maxdeck.engine.objectives.flow_matching import FlowMatching


def make_objective(config: Config, model: Decoder, tokens: int | None = None) -> Objective:
    """`tokens` is the tokenizer's size."""
    if config.is_video:
        from maxdeck.engine.objectives.flow_matching import FlowMatching

        return FlowMatching.of(config.model.architecture, config.video, model.build, config.run.init_weights_seed)
    if not config.is_next_token and model.shape.predictors:
        raise InputError("Only next-token training and SFT train the layers for further tokens. Set mtp_num_layers=0.")
    if blocks := model.shape.blocks:
        if not config.is_next_token or config.optimizer.z_loss_multiplier:
            raise InputError("Block diffusion is built for train and sft, without z_loss_multiplier.")
        if (length := config.data.max_target_length or 0) % blocks.size:
            raise InputError(f"max_target_length={length} must be a multiple of causal_block_size={blocks.size}.")
        require_whole_rows(model.build)
        return BlockDiffusion(blocks, config.data.data_shuffle_seed)
    if config.rl.use_rl:
        if hosts.count() > 1:
            raise InputError("Rollouts are built for the devices of one host. Run the job on one.")
        if config.rl.router_replay and not model.layers.routes_shape()[1]:
            raise InputError("router_replay is for models with experts, and this one has none. Remove it.")
        if model.build.layout.mesh.shape["diloco"] > 1 and uses_diloco(config, model.build.layout.plan):
            notice("The shared weights sample, and between meetings the replicas leave them. Watch sampler_gap.")
        return Policy(config.rl, config.decode.decode_sampling_temperature)
    if config.data.use_dpo:
        return Preference(config.dpo)
    if config.distill.is_on:
        teacher = None if config.distill.offline_data_dir else teacher_model(config, model.build)[1]
        if teacher and config.distill.compares_hidden and teacher.shape.norm.size != model.shape.norm.size:
            raise InputError("distill_beta compares hidden states, and the two models differ in width. Remove it.")
        sizes = tokens, model.shape.vocabulary, teacher.shape.vocabulary if teacher else None
        return Distillation(config.distill, config.run.steps or 0, teacher, min(filter(None, sizes)))
    is_masked = config.data.use_sft and config.data.sft_train_on_completion_only
    further = model.shape.predictors, config.losses.mtp_loss_scaling_factor
    return NextToken(config.optimizer.z_loss_multiplier, *further, is_masked)


def reference_specs(trainer: Trainer) -> dict[str, ArraySpec]:
    """Of what training changes; the rest is shared with the model. An adapter is zero, which leaves the base."""

    def kept(spec: ArraySpec) -> ArraySpec:
        if spec.role in ("matrix", "embedding"):  # They are cast before any use.
            return replace(spec, struct=spec.struct.update(dtype=trainer.model.build.dtype))
        return replace(spec, std=0.0) if spec.role == "adapter" else spec

    specs = array_specs(trainer.model)
    return {name: kept(x) for name, x in specs.items() if name in trainer.optimizer.specs or x.role == "buffer"}


def encoders_of(trainer: Trainer) -> "Encoders":
    """A video job's, without values."""
    return cast("FlowMatching", trainer.objective).encoders


def frozen_specs(config: Config, trainer: Trainer) -> tuple[dict[str, ArraySpec], str]:
    """Of the objective's `frozen`, and the form in which its matrices are packed."""
    if config.is_video:
        return array_specs(encoders_of(trainer)), ""
    if isinstance(trainer.objective, Distillation) and trainer.objective.teacher:
        return array_specs(trainer.objective.teacher), teacher_config(config).compute.weight_quantization
    return reference_specs(trainer) if config.holds_reference else {}, ""


def frozen_structs(config: Config, trainer: Trainer) -> dict[str, Any]:
    specs, form = frozen_specs(config, trainer)
    return {name: packed_struct(spec, form) for name, spec in specs.items()}


def stand_in_batch(config: Config, trainer: Trainer, rows: Batch) -> Any:
    """With zeros for what would be worked out ahead, to trace or time a step."""
    if config.is_video:
        return cast("FlowMatching", trainer.objective).stand_in(len(rows.tokens))
    if config.rl.use_rl:
        shape = (*rows.tokens.shape, *trainer.model.layers.routes_shape())
        routes = np.zeros(shape, np.int16) if config.rl.router_replay else None
        return WithKnown(rows, Sampled(rows.weights, rows.weights, {}, routes))
    if config.trains_on_media and isinstance(rows, Batch):
        return WithKnown(rows, blank_rows(trainer.model.shape.towers, config.data, len(rows.tokens)))
    if config.knows_reference:
        return WithKnown(rows, np.zeros(rows.tokens.shape[:2], np.float32))
    if config.distill.offline_data_dir:
        shape = (*rows.tokens.shape, config.distill.distill_top_k)
        return WithKnown(rows, (np.zeros(shape, np.int32), np.zeros(shape, np.float16)))
    return rows
