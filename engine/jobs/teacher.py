"""A student's teacher, as a model on the student's devices."""

from dataclasses import replace

from maxdeck.engine.checkpoints.base_adapter import keep_adapter_unmerged
from maxdeck.engine.config.load import stored_model, teacher_config
from maxdeck.engine.config.schema import Config, LayerLossConfig
from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer, have_same_tokens
from maxdeck.engine.errors import InputError
from maxdeck.engine.infer.loading import model_tokenizer
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.decoder import Decoder
from maxdeck.engine.models.common.compute_options import with_tried_kernels
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.layer_runs import longest_run, split_into_runs


def teacher_model(config: Config, student: Build) -> tuple[ModelSpec, Decoder]:
    """On the student's mesh, in its dtype, and with its kernels."""
    theirs = teacher_config(config)
    own = theirs.model
    model_spec = read_model_spec(own.architecture, own.model_file)
    if model_spec.shape.blocks:
        raise InputError("A block-diffusion model has no next token to teach. Take another teacher.")
    plain = replace(student, remat_policy="none", quantization="", unlike=(), losses=LayerLossConfig())
    plain = _with_own_pipeline(replace(plain, weight_dtype=student.dtype), model_spec)
    model = model_spec.build(with_tried_kernels(plain, model_spec))
    if own.load_parameters_path and not config.distill.learn_to_init_mode:  # That mode projects the merged kernels.
        stored = stored_model(theirs, own.load_parameters_path)
        keep_adapter_unmerged(model, stored, model_spec, theirs.compute.weight_quantization)
    return model_spec, model


def _with_own_pipeline(build: Build, model_spec: ModelSpec) -> Build:
    """The keys count the student's layers. Of another model's, as many as the stages can share make one lap."""
    run = longest_run(split_into_runs(model_spec.shape.layers))
    stages = build.layout.mesh.shape["pipeline"]
    layers = len(run[0]) // stages * stages * len(run) or -1
    own = {"pipeline_parallel_layers": layers, "num_pipeline_repeats": 1}
    return replace(build, parallel=build.parallel.model_copy(update=own))


def require_shared_tokens(teacher: Config, tokenizer: Tokenizer | None) -> None:
    """Either may have added tokens of its own at the end."""
    if tokenizer and tokenizer.size > (teacher.model.vocab_size or 0):
        raise InputError(
            f"The tokenizer has {tokenizer.size:,} tokens, and the teacher {teacher.model.vocab_size:,}. "
            "Take a teacher and a student with the same tokenizer."
        )
    if tokenizer and (theirs := model_tokenizer(teacher)) and not have_same_tokens(tokenizer, theirs):
        raise InputError(
            f"The teacher, {teacher.model.load_parameters_path}, has another tokenizer than the student, so their "
            "logits cannot be compared. Take two models of one family."
        )
