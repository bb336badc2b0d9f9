"""Defines knowledge distillation from a teacher model, on text or on conversations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from pydantic import Field

from maxdeck.engine.config.fields import Amount, Count, Fraction, Positive, Section, Settings, Tag, key
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.jobs.kinds.sft import Sft
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.resolved import BatchedConfig
    from maxdeck.engine.config.schema import Config
    from maxdeck.engine.data.dataset import Dataset
    from maxdeck.engine.data.loader.batches import Batch
    from maxdeck.engine.data.tokenizers.tokenizer import Tokenizer
    from maxdeck.engine.formats.native import MaxdeckModel
    from maxdeck.engine.jobs.frozen import Frozen
    from maxdeck.engine.jobs.inputs import InputSpec
    from maxdeck.engine.jobs.job import Job
    from maxdeck.engine.layers.base import Build
    from maxdeck.engine.layers.decoder import Decoder
    from maxdeck.engine.layers.state import Arrays, ArraySpec
    from maxdeck.engine.models.common.model_spec import ModelSpec
    from maxdeck.engine.objectives.distillation import Distillation
    from maxdeck.engine.objectives.objective import Objective
    from maxdeck.engine.train.learn_to_init import LearnToInitTrainer
    from maxdeck.engine.train.step import Trainer


Schedule = Literal["constant", "linear", "cosine"]
TEACHER = "teacher"  # Its name among the run's inputs, and in a checkpoint's record.


class DistillConfig(Section):
    """Holds the keys of distillation."""

    defines_result = True

    teacher_overrides: Settings = key(
        {}, "The teacher's own keys, set with dots: teacher_overrides.load_parameters_path=MODEL.", Tag.INPUT
    )
    distill_alpha: Fraction = key(0.5, "The weight of the KL loss. Next-token cross-entropy has 1 - distill_alpha.")
    distill_alpha_end: Fraction | None = key(None, "The value of distill_alpha at the last step. Auto: unchanged.")
    distill_alpha_schedule: Schedule = key("constant", "The schedule from distill_alpha to distill_alpha_end.")
    distill_temperature: Positive = key(1.0, "The softmax temperature of both models in the KL loss.")
    distill_temperature_end: Positive | None = key(None, "The temperature at the last step. Auto: unchanged.")
    distill_temperature_schedule: Schedule = key(
        "constant", "The schedule from distill_temperature to distill_temperature_end."
    )
    distill_beta: Amount = key(0.0, "The weight of the feature loss between the two models' last hidden states.")
    distill_beta_end: Amount | None = key(None, "The value of distill_beta at the last step. Auto: unchanged.")
    distill_beta_schedule: Schedule = key("constant", "The schedule from distill_beta to distill_beta_end.")
    distill_feature_loss_type: Literal["cosine", "l2"] = key("cosine", "The distance that the feature loss measures.")
    distill_divergence: Literal["forward", "reverse", "jsd"] = key(
        "forward",
        "forward is KL(teacher || student), reverse is KL(student || teacher), and jsd is Jensen-Shannon.",
    )
    distill_jsd_beta: Annotated[float, Field(gt=0, lt=1)] = key(
        0.5, "The teacher's share of the mixture in jsd. Near 0 it acts like forward, and near 1 like reverse."
    )
    learn_to_init_mode: bool = key(
        False, "Derive the student's weights from the teacher's, through trained linear maps.", Tag.OPTIMIZER_STATE
    )
    offline_data_dir: str = key(
        "", "A local folder that caches the teacher's top-k logits. It is written once, and then read.", Tag.INPUT
    )
    distill_top_k: Annotated[Count, Field(ge=2, le=4096)] = key(
        64, "The number of logits for each token that offline_data_dir stores."
    )

    @property
    def compares_hidden(self) -> bool:
        """Returns whether the feature loss has a weight at any step."""
        return bool(self.distill_beta or self.distill_beta_end)


class Distill(Sft):
    """Trains a student on a teacher's next-token distribution, which is computed in each step or read from a cache."""

    name = "distill"
    title = "Distillation"
    switch = "a teacher"
    section = DistillConfig
    headline_metrics = ("loss", "soft_loss", "hard_loss")
    is_next_token = False
    takes_custom_objective = False

    @property
    def distill_settings(self) -> DistillConfig:
        """Returns this kind's keys."""
        return self.config.section(DistillConfig)

    @property
    def is_selected(self) -> bool:
        """Returns whether the keys name a teacher or its cached logits."""
        return bool(self.distill_settings.teacher_overrides or self.distill_settings.offline_data_dir)

    @property
    def teacher_path(self) -> str:
        """Returns the teacher's MODEL argument, which is empty if only its cached logits are named."""
        return str(self.distill_settings.teacher_overrides.get("load_parameters_path") or "")

    def teacher_config(self) -> Config:
        """Returns the config that teacher_overrides describes."""
        from maxdeck.engine.config.load import merge_settings

        shared = {
            "base_output_directory": self.config.run.base_output_directory,
            "hf_access_token": self.config.model.hf_access_token.get_secret_value(),
        }
        try:
            return merge_settings({}, shared | self.distill_settings.teacher_overrides).require_language_model(
                self.title
            )
        except InputError as error:
            raise InputError(*(f"In teacher_overrides: {problem}" for problem in error.problems)) from error

    def problems(self) -> Iterator[str]:
        """Yields the conflicts among the teacher, its cache, learn_to_init_mode and the schedules."""
        settings = self.distill_settings
        if settings.teacher_overrides and not self.teacher_path:
            yield "The teacher has no weights. Set teacher_overrides.load_parameters_path."
        if settings.offline_data_dir and settings.compares_hidden:
            yield "distill_beta needs the teacher's hidden states, which offline_data_dir does not hold. Remove one."
        if settings.offline_data_dir and self.config.data.grain_packing_type == "concat_then_split":
            yield "concat_then_split cuts at any token, so cached logits would not match the rows. Use best_fit."
        if "://" in settings.offline_data_dir:
            yield "offline_data_dir is read in place. Name a local folder."
        conflicts = ("offline_data_dir", "load_parameters_path", "enable_lora", "use_qk_clip")
        given = [name for name in conflicts if self.config.flat()[name]] if settings.learn_to_init_mode else []
        if given:
            yield f"learn_to_init_mode makes the student's weights from the teacher's, at each step. Remove {given[0]}."
        for name in ("distill_alpha", "distill_temperature", "distill_beta"):
            if (getattr(settings, f"{name}_end") is None) != (getattr(settings, f"{name}_schedule") == "constant"):
                yield f"{name}_end and a {name}_schedule of linear or cosine go together. Set both, or neither."

    def problems_if_unselected(self) -> Iterator[str]:
        """Refuses distillation keys without a teacher."""
        if given := self.distill_settings.changed_keys():
            yield f"{given[0]} needs a teacher. Set teacher_overrides.load_parameters_path, or remove it."

    def unused_keys(self) -> list[str]:
        """Returns the keys of features that are off, and the teacher's keys that the student's settings replace."""
        from maxdeck.engine.config.schema import SECTION_OF

        settings = self.distill_settings
        is_used = {"distill_top_k": settings.offline_data_dir, "distill_feature_loss_type": settings.compares_hidden}
        is_used["distill_jsd_beta"] = settings.distill_divergence == "jsd"
        unused = [name for name in settings.changed_keys() if not is_used.get(name, True)]
        teachers_own = ("weight_quantization", "tokenizer_path", "base_output_directory")
        for name in settings.teacher_overrides:
            if SECTION_OF.get(name, "model") != "model" and name not in teachers_own:
                unused.append(f"teacher_overrides.{name}")
        return unused

    def inputs(self) -> Mapping[str, InputSpec]:
        """Returns the teacher's weights, its model file and its cached logits."""
        from maxdeck.engine.jobs.inputs import InputSpec, read_file, read_folder, read_weights

        settings = self.distill_settings
        model_file = str(settings.teacher_overrides.get("model_file") or "")
        # With a teacher, the job writes this folder itself.
        cache = "" if settings.teacher_overrides else settings.offline_data_dir
        return {
            TEACHER: InputSpec(
                self.teacher_path, lambda _, path: read_weights(self.teacher_config(), path), "frozen weights"
            ),
            "teacher_overrides.model_file": InputSpec(model_file, read_file, "frozen model code"),
            "offline_data_dir": InputSpec(cache, read_folder, "other"),
        }

    def check_inputs(self) -> None:
        """Refuses a teacher that cannot be found."""
        from maxdeck.engine.config.load import stored_model

        if self.teacher_path:
            stored_model(self.teacher_config(), self.teacher_path, "teacher_overrides.load_parameters_path")

    def tokenizer_fallback(self) -> str:
        """Returns the teacher, whose tokenizer serves a student that starts from random weights."""
        return self.teacher_path

    def starts_from_named_model(self, *, is_resized: bool) -> bool:
        """Returns False for a student of another size, and for one that is derived from the teacher."""
        return not is_resized and not self.distill_settings.learn_to_init_mode

    def second_model(self) -> Config | None:
        """Returns the teacher's config, unless its logits are cached."""
        return None if self.distill_settings.offline_data_dir else self.teacher_config()

    def other_models(self, trainer: Trainer) -> Sequence[Decoder]:
        """Returns the teacher, unless its logits are cached."""
        teacher = cast("Distillation", trainer.objective).teacher
        return [teacher] if teacher else []

    def with_assumed_inputs(self, placeholder: str) -> Config:
        """Lets a plan name the teacher by its shape alone."""
        teacher = self.distill_settings.teacher_overrides
        if not teacher.keys() & {"model_name", "architecture"}:
            return self.config
        return self.config.updated(teacher_overrides=teacher | {"load_parameters_path": placeholder})

    def offline_settings(self) -> dict[str, Any]:
        """Returns the teacher by its shape."""
        if not self.distill_settings.teacher_overrides:
            return {}
        teacher = self.teacher_config().flat()
        kept = ("architecture", "model_file", "weight_quantization")
        return {"teacher_overrides": {name: teacher[name] for name in kept}}

    def open_dataset(
        self, config: BatchedConfig, tokenizer: Tokenizer | None, checkpoints: MaxdeckModel | None
    ) -> Dataset:
        """Opens the data, once a new run has checked that the two models share their tokens."""
        if self.distill_settings.teacher_overrides and tokenizer and not checkpoints:
            _require_shared_tokens(self.teacher_config(), tokenizer)
        return super().open_dataset(config, tokenizer, checkpoints)

    def make_objective(self, model: Decoder, tokenizer_size: int | None) -> Objective:
        """Returns the distillation loss, over the token ids that both models and the tokenizer have."""
        from maxdeck.engine.objectives.distillation import Distillation

        settings = self.distill_settings
        teacher = None if settings.offline_data_dir else self._build_teacher(model.build)[1]
        if teacher and settings.compares_hidden and teacher.shape.norm.size != model.shape.norm.size:
            raise InputError("distill_beta compares hidden states, and the two models differ in width. Remove it.")
        sizes = (tokenizer_size, model.shape.vocabulary, teacher.shape.vocabulary if teacher else None)
        # Its schedules have length 1, because the trainer passes the share of the run that is done as the step.
        return Distillation(settings, 1, teacher, min(filter(None, sizes)))

    def adapt_trainer(self, trainer: Trainer) -> Trainer:
        """Returns a trainer that drives the loss's schedules, and under learn_to_init_mode learns maps of weights."""
        from maxdeck.engine.layers.state import array_specs
        from maxdeck.engine.text import count
        from maxdeck.engine.train.diloco import DilocoTrainer
        from maxdeck.engine.train.learn_to_init import LearnToInitTrainer, teacher_tensors

        trainer = replace(trainer, passes_progress=True)
        if not self.distill_settings.learn_to_init_mode:
            return trainer
        if isinstance(trainer, DilocoTrainer):
            raise InputError(
                "learn_to_init_mode is not supported for DiLoCo, whose replicas have weights of their own. Remove one."
            )
        family = self.teacher_config().model.architecture["model_type"]
        if family != self.config.model.architecture["model_type"]:
            raise InputError(
                f"learn_to_init_mode needs a student of the teacher's family, {family}. "
                "Give the teacher as model_name, and the sizes that differ."
            )
        teacher = cast("Distillation", trainer.objective).teacher
        assert teacher
        specs = array_specs(trainer.model)
        depths = (len(trainer.model.shape.layers), len(teacher.shape.layers))
        sources = teacher_tensors(specs, array_specs(teacher), depths)
        if unmatched := [name for name in specs if name not in sources]:
            notice(f"The teacher has nothing for {short_list(unmatched)}, which start from random values.")
        projecting = LearnToInitTrainer(**vars(trainer), sources=sources)
        parameters = sum(spec.struct.size for spec in projecting.maps.values())
        notice(f"The maps from the teacher have {count(parameters)} parameters.")
        return projecting

    def frozen_specs(self, trainer: Trainer) -> tuple[dict[str, ArraySpec], str]:
        """Returns the teacher's arrays, unless its logits are cached."""
        from maxdeck.engine.layers.state import array_specs

        if teacher := cast("Distillation", trainer.objective).teacher:
            return array_specs(teacher), self.teacher_config().compute.weight_quantization
        return {}, ""

    def find_frozen(self, job: Job) -> Frozen | None:
        """Finds the teacher. If its keys are unchanged, it must have the weights that the checkpoint recorded."""
        from maxdeck.engine.jobs.frozen import FrozenModel, find_origin
        from maxdeck.engine.layers.state import array_specs

        if not self.distill_settings.teacher_overrides:
            return None
        model_spec, teacher = self._build_teacher(job.trainer.model.build)
        record = job.saved_record
        is_same = record.get("config", {}).get("teacher_overrides") == self.distill_settings.teacher_overrides
        recorded = record.get(TEACHER) if is_same else None
        origin = find_origin(self.teacher_config(), model_spec, array_specs(teacher), recorded)
        return FrozenModel(TEACHER, origin, model_spec, teacher, self.config.run.init_weights_seed)

    def dummy_batch(self, trainer: Trainer, rows: Batch) -> Any:
        """Returns the rows, with zeros for any cached logits."""
        import numpy as np

        from maxdeck.engine.data.loader.batches import BatchWithExtras

        if not self.distill_settings.offline_data_dir:
            return rows
        shape = (*rows.tokens.shape, self.distill_settings.distill_top_k)
        return BatchWithExtras(rows, (np.zeros(shape, np.int32), np.zeros(shape, np.float16)))

    def precompute(self, job: Job) -> Job:
        """Returns the job with the teacher's cached logits attached to its batches. A missing cache is written."""
        from maxdeck.engine.data.precomputed import CachedTopK
        from maxdeck.engine.storage.digests import are_known_to_differ
        from maxdeck.engine.storage.files import local_path

        if not self.distill_settings.offline_data_dir:
            return job
        folder = local_path(self.distill_settings.offline_data_dir)
        if not CachedTopK.is_in(folder):
            self._write_top_k(job, folder)
        cache = CachedTopK(folder)
        if cache.top_k != self.distill_settings.distill_top_k:
            notice(f"{folder} has {cache.top_k} logits for each token, so distill_top_k has no effect.")
        origin = job.frozen.origin if job.frozen else None
        if origin and (origin.fingerprint != cache.teacher or are_known_to_differ(origin.digest, cache.teacher_digest)):
            raise InputError(f"{folder} has another teacher's logits. Set another offline_data_dir.")
        return replace(job, dataset=replace(job.dataset, extras=cache))

    def initial_arrays(self, job: Job, frozen: Callable[[], Arrays]) -> Arrays:
        """Returns, under learn_to_init_mode, the student's weights as sampled from the teacher's."""
        if not self.distill_settings.learn_to_init_mode:
            return {}
        return cast("LearnToInitTrainer", job.trainer).first_arrays(frozen())

    def _build_teacher(self, student: Build) -> tuple[ModelSpec, Decoder]:
        """Builds the teacher without values, on the student's mesh, in its dtype and with its kernels."""
        from maxdeck.engine.jobs.frozen import build_second_model

        # learn_to_init_mode projects the teacher's kernels, so any adapter must be merged into them.
        model_spec, teacher = build_second_model(
            self.teacher_config(), student, merges_adapter=self.distill_settings.learn_to_init_mode
        )
        if model_spec.shape.blocks:
            raise InputError("A block-diffusion model has no next token to teach. Take another teacher.")
        return model_spec, teacher

    def _write_top_k(self, job: Job, folder: Path) -> None:
        """Runs the teacher over the training data, and caches its top-k logits in the folder."""
        import jax
        import jax.numpy as jnp

        from maxdeck.engine.data.precomputed import CachedTopK
        from maxdeck.engine.jobs.frozen import FrozenModel, map_over_data
        from maxdeck.engine.layers.base import Context
        from maxdeck.engine.layers.state import array_specs, bind
        from maxdeck.engine.parallel import hosts

        teacher = job.frozen
        if hosts.count() > 1 or not isinstance(teacher, FrozenModel):
            raise InputError(
                f"{folder} has no teacher's logits. Run once on one host, with teacher_overrides, to write them."
            )
        tokenizer_size = job.tokenizer.size if job.tokenizer else 2**31
        vocabulary = min(teacher.model.shape.vocabulary, job.model_spec.shape.vocabulary, tokenizer_size)
        top_k = min(self.distill_settings.distill_top_k, vocabulary)

        def top_logits(arrays: Arrays, rows: Batch) -> Any:
            model = bind(teacher.model, arrays)

            def of_chunk(hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
                logits, tokens = jax.lax.top_k(model.head.logits(hidden)[..., :vocabulary], top_k)
                # Relative to the largest logit, float16 is most precise for the likeliest tokens.
                return tokens, (logits - logits[..., :1]).astype(jnp.float16)

            hidden = model(Context(rows.tokens, rows.positions, rows.segments)).hidden
            return model.head.by_chunks(of_chunk, None, hidden)

        arrays = teacher.load(array_specs(teacher.model), self.teacher_config().compute.weight_quantization)
        notice("Computing the teacher's top-k logits for all of the training data.")
        batches = map_over_data(job, top_logits, arrays, with_evaluation_data=False)
        CachedTopK.write(folder, batches, teacher.origin.fingerprint, teacher.origin.digest)


def _require_shared_tokens(teacher: Config, tokenizer: Tokenizer) -> None:
    """Refuses a teacher with other token ids. Either tokenizer may have added tokens of its own at the end."""
    from maxdeck.engine.data.tokenizers.tokenizer import have_same_tokens
    from maxdeck.engine.infer.loading import model_tokenizer

    if tokenizer.size > (teacher.model.vocab_size or 0):
        raise InputError(
            f"The tokenizer has {tokenizer.size:,} tokens, and the teacher {teacher.model.vocab_size:,}. "
            "Take a teacher and a student with the same tokenizer."
        )
    teachers_tokenizer = model_tokenizer(teacher)
    if teachers_tokenizer and not have_same_tokens(tokenizer, teachers_tokenizer):
        raise InputError(
            f"The teacher, {teacher.model.load_parameters_path}, has another tokenizer than the student, so their "
            "logits cannot be compared. Take two models of one family."
        )


KIND = Distill
