"""Declares the keys of the optimizer and its learning-rate schedule."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator

from maxdeck.engine.config import values
from maxdeck.engine.config.fields import (
    Amount,
    BelowOne,
    CountOrAll,
    Dtype,
    Fraction,
    Names,
    Positive,
    Section,
    Tag,
    Whole,
    key,
)
from maxdeck.engine.notices import notice

Role = Literal["matrix", "embedding", "router", "convolution", "norm", "bias", "adapter", "score"]


class OptimizerConfig(Section):
    """Holds the optimizer's hyperparameters, and says which weights it trains."""

    defines_result = True

    opt_type: Literal["adamw", "muon", "adafactor", "sgd"] = key("adamw", "The optimizer.", Tag.OPTIMIZER_STATE)
    trainable_parameters_mask: Names = key(
        (), "Train only the weights whose name matches one of these regular expressions.", Tag.OPTIMIZER_STATE
    )
    freeze_vision_encoder_params: bool = key(
        True, "With media, freeze the vision tower, except for its projector.", Tag.OPTIMIZER_STATE, Tag.MEDIA
    )
    freeze_audio_encoder_params: bool = key(
        True, "With media, freeze the audio tower, except for its projector.", Tag.OPTIMIZER_STATE, Tag.MEDIA
    )
    learning_rate: Amount = key(3e-5, "The peak learning rate. If it is not given, LoRA takes ten times the default.")
    lr_schedule_type: Literal["cosine", "wsd", "linear", "constant", "inverse_sqrt"] = key(
        "cosine", "The schedule after warm-up. wsd is warmup-stable-decay."
    )
    lr_schedule_convention: Literal["maxtext", "transformers"] | None = key(
        None,
        "MaxText's decay ends at the last step, and transformers' one step later. MaxText rounds a share of steps "
        "down, and transformers up. Auto: maxtext for cosine and wsd, else transformers.",
    )
    learning_rate_schedule_steps: CountOrAll = key(
        -1, "The length of the schedule; -1 means steps. After it, the learning rate is 0."
    )
    warmup_steps_fraction: Fraction = key(0.1, "The share of the schedule that is a linear warm-up from 0.")
    warmup_steps: Whole | None = key(None, "The length of the warm-up in steps. Auto: by warmup_steps_fraction.")
    learning_rate_final_fraction: Fraction = key(
        0.1, "Where a cosine, linear or wsd schedule ends, as a share of the peak."
    )
    wsd_decay_steps_fraction: Fraction = key(0.1, "The share of a wsd schedule that decays.")
    wsd_decay_style: Literal["linear", "cosine"] = key("linear", "The shape of a wsd schedule's decay.")
    cooldown_steps: Whole = key(
        0, "The run's last steps, in which the rate leaves the schedule and falls linearly from its value there."
    )
    cooldown_final_fraction: Fraction = key(0.0, "Where a cooldown ends, as a share of the rate at its start.")
    adam_b1: BelowOne = key(0.9, "Decay of Adam's first moment.")
    adam_b2: BelowOne = key(0.95, "Decay of Adam's second moment.")
    adam_eps: Amount = key(1e-8, "Added to the root of the second moment.")
    adam_eps_root: Amount = key(0.0, "Added to the second moment, under the root.")
    adam_weight_decay: Amount = key(0.1, "Decoupled weight decay, in AdamW and Adafactor.")
    mu_dtype: Dtype | None = key(
        None,
        "How Adam's first moment and Muon's momentum are stored. Auto: weight_dtype; float32 under LoRA.",
        Tag.KEPT,
    )
    nu_dtype: Dtype | None = key(None, "How Adam's second moment is stored. Auto: float32.")
    muon_beta: BelowOne = key(0.95, "Decay of Muon's momentum.")
    muon_weight_decay: Amount = key(0.0, "Decoupled weight decay of the matrices that Muon updates.")
    muon_consistent_rms: Positive | None = key(
        None, "The RMS of Muon's updates; 0.2 suits AdamW's learning rates. Auto: it shrinks as the width grows."
    )
    muon_include_routers: bool | None = key(
        None, "Whether Muon updates the experts' routers, or AdamW does. Auto: Muon.", Tag.OPTIMIZER_STATE, Tag.KEPT
    )
    muon_newton_schulz: Literal["standard", "hybrid"] | None = key(
        None,
        "Five Newton-Schulz steps, or DeepSeek V4's eight and then two that converge. Auto: hybrid for V4.",
        Tag.KEPT,
    )
    weight_decay_roles: Annotated[tuple[Role, ...], BeforeValidator(values.listed)] = key(
        ("matrix", "embedding", "router"), "The kinds of weight that decay. Add norm and bias to match MaxText."
    )
    gradient_clipping_threshold: Amount = key(1.0, "The largest global gradient norm; 0 turns clipping off.")
    z_loss_multiplier: Amount = key(0.0, "The weight of the z-loss, which is the squared logsumexp of the logits.")

    def unused_keys(self) -> list[str]:
        """Returns the keys that are set and belong to other optimizers."""
        adam = ("adam_", "mu_", "nu_", "weight_decay")
        read = {"adamw": adam, "muon": (*adam, "muon_"), "adafactor": ("adam_weight", "weight_decay"), "sgd": ()}
        given = [name for name in self.model_dump(exclude_defaults=True) if name.startswith(read["muon"])]
        if self.muon_include_routers:  # As in every copy of MaxText's base.yml.
            given.remove("muon_include_routers")
        return [name for name in given if not name.startswith(read[self.opt_type])]

    @property
    def muon_roles(self) -> tuple[str, ...]:
        """Returns the roles of the weights that Muon updates."""
        return ("matrix",) if self.muon_include_routers is False else ("matrix", "router")

    def report_idle_steps(self, steps: int) -> None:
        """Gives a notice if a run of `steps` would outlast its schedule."""
        scheduled = self.learning_rate_schedule_steps
        length, warmup = self.schedule_steps(steps)
        if self.warmup_steps and warmup >= length:
            notice(f"warmup_steps={warmup} covers all {length} steps, so the learning rate never reaches its peak.")
        if 0 < scheduled < steps - self.cooldown_steps:
            notice(f"The learning rate is 0 from step {scheduled} on. Raise learning_rate_schedule_steps.")

    def schedule_steps(self, steps: int) -> tuple[int, int]:
        """Returns the length of the schedule and of its warm-up, in a run of `steps`."""
        length = self.learning_rate_schedule_steps if self.learning_rate_schedule_steps > 0 else steps
        if self.warmup_steps is not None:
            return length, self.warmup_steps
        return length, (math.ceil if self.follows_transformers else int)(length * self.warmup_steps_fraction)

    @property
    def follows_transformers(self) -> bool:
        """Returns whether the schedule counts its steps as transformers does, and not as MaxText does."""
        if self.lr_schedule_convention:
            return self.lr_schedule_convention == "transformers"
        return self.lr_schedule_type not in ("cosine", "wsd")
