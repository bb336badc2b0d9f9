"""A training job before any weights exist, and what its log and its checkpoints say of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maxdeck import __version__
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.show import to_yaml
from maxdeck.engine.data.dataset import Dataset
from maxdeck.engine.data.precomputed import LOGPROBS_FILE, KnownLogprobs
from maxdeck.engine.data.tokenizers.chat_templates import load_chat_tokenizer
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.native import TOKENIZER, MaxdeckModel
from maxdeck.engine.infer.companion_files import generation_files
from maxdeck.engine.jobs.changed_inputs import RunInputs
from maxdeck.engine.jobs.inputs import digests_of, starting_model_name
from maxdeck.engine.jobs.new_tokens import adapted_token_ids
from maxdeck.engine.jobs.objectives import encoders_of
from maxdeck.engine.jobs.origin import Origin
from maxdeck.engine.layers.costs import kernels_of
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.parallel import hosts
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.manifest import Manifest
from maxdeck.engine.train.step import Trainer

if TYPE_CHECKING:  # A text job imports nothing for video.
    from maxdeck.engine.infer.video_encoders import StoredEncoders


@dataclass(frozen=True)
class Job:
    config: Config  # With every automatic key settled.
    model_spec: ModelSpec
    manifest: Manifest
    trainer: Trainer
    dataset: Dataset
    tokenizer: Tokenizer | None
    stop_ids: list[int]
    own_checkpoints: MaxdeckModel | None
    full_state: MaxdeckModel | MaxTextModel | None  # Another run's, to continue if this one has none.
    likeness: str  # Under which its tuning is remembered.
    base: Origin | None = None  # Under LoRA.
    frozen_origin: Origin | None = None  # Of the reference or the teacher.
    local_checkpoints: tuple[Path, ...] = ()  # Those of its own that are on this host's disk.
    encoders: "StoredEncoders | None" = None  # A video model's, unless they are random.
    inputs: RunInputs = field(default_factory=lambda: RunInputs({}))
    custom_objective: dict[str, str] = field(default_factory=dict)  # Its class and its digest, for a checkpoint.

    @property
    def layout(self) -> Layout:
        return self.trainer.layout

    @property
    def flops_per_token(self) -> float:
        """Under LoRA the weights have no gradients, and the adapter's own work is left out."""
        spared = sum(cost.count * cost.flops for cost in self.manifest.costs) if self.base else 0
        return self.manifest.training_flops_per_token(self.config.data.max_target_length or 0) - spared

    def facts(self) -> dict[str, Any]:
        """What the start of the event log says."""
        config = self.config
        model = self.config.model
        return {
            "model": model.model_name or model.load_parameters_path or self.model_spec.family.name,
            "parameters": self.manifest.parameters,
            "steps": config.run.steps,
            "global_batch_size": config.batch.global_batch_size,
            "max_target_length": config.data.max_target_length,
            "num_epoch": config.data.num_epoch,
            "checkpointing": config.checkpoint.enable_checkpointing,
            **describe_hardware(self.layout),
            **({"hosts": hosts.count()} if hosts.count() > 1 else {}),
            "mesh": dict(self.layout.mesh.shape),
            **config.compute.model_dump(include={"dtype", "attention", "scan_layers", "remat_policy"}),
            "kernels": kernels_of(self.trainer.model),
            "maxdeck": __version__,
        }

    def input_digests(self) -> dict[str, str]:
        digests = digests_of(self.inputs.inputs)
        return digests | ({"objective": self.custom_objective["objective_digest"]} if self.custom_objective else {})

    def checkpoint_record(self) -> dict[str, Any]:
        record = {
            "maxdeck": __version__,
            "config": self.config.flat(),
            "manifest": self.manifest.to_json(),
            "hardware": describe_hardware(self.layout),
            "held_out_documents": self.dataset.held_out_documents,
            "stop_ids": self.stop_ids,
            "inputs": self.inputs.to_json(),
            **self.custom_objective,
        }
        if self.base:
            adapter = {"scale": self.config.lora.scale, "token_ids": adapted_token_ids(self.trainer.model)}
            record["adapter"] = self.base.record() | adapter
        if self.frozen_origin:
            record["teacher" if self.config.distill.is_on else "reference"] = self.frozen_origin.record()
        if self.config.knows_reference:
            record["known_data"] = self.dataset.identity()
        if self.encoders:
            record["encoders"] = self.encoders.record(encoders_of(self.trainer))
        return record

    def checkpoint_files(self) -> dict[str, bytes]:
        files = self.tokenizer.files() if self.tokenizer else {}
        files |= generation_files(self.own_checkpoints or starting_model(self.config))
        known = {LOGPROBS_FILE: self.dataset.known.stored} if isinstance(self.dataset.known, KnownLogprobs) else {}
        return {"config.yml": to_yaml(self.config.flat()).encode(), **known} | {
            f"{TOKENIZER}/{n}": x for n, x in files.items()
        }


def describe_hardware(layout: Layout) -> dict[str, Any]:
    return {"device_kind": layout.device.device_kind, "devices": layout.mesh.size}


def starting_model(config: Config) -> StoredModel | None:
    name = starting_model_name(config)
    return stored_model(config, name) if name else None


def job_tokenizer(config: Config, own: MaxdeckModel | None) -> Tokenizer | None:
    """A resumed run reads its own copy, whatever has become of the original."""
    config = config.reset(["tokenizer_path", "chat_template", "chat_template_path"]) if own else config
    return load_chat_tokenizer(config, own or starting_model(config) or stored_teacher(config))


def stored_teacher(config: Config) -> StoredModel | None:
    return starting_model(teacher_config(config)) if config.distill.teacher_overrides else None
