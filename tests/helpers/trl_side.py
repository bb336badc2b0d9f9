"""Runs TRL's own trainers for a few steps of plain SGD, and compares a maxdeck run with them."""

import numpy as np
import pytest
from references import transformers

from support import assert_close, maxdeck, metrics

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
STEPS, RATE = 3, 0.05
SAME_STEPS = [f"steps={STEPS}", f"learning_rate={RATE}", "opt_type=sgd", "gradient_clipping_threshold=0"]
SAME_STEPS += ["lr_schedule_type=constant", "warmup_steps=0", "eval_interval=-1", "enable_data_shuffling=false"]
SAME_STEPS += ["dtype=float32", "load_parameters_path=model"]


def turns(role, text):
    return [{"role": role, "content": text}]


def trained_by_trl(kind, rows, model="model", trainer_options=(), **settings):
    """`kind` starts the names of the trainer and its config. Every batch has all the rows."""
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "logging_steps": 1}
    plain |= {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    plain |= {"max_steps": STEPS, "per_device_train_batch_size": len(rows), "save_strategy": "no", "disable_tqdm": True}
    arguments = getattr(trl, f"{kind}Config")("trl", **plain | settings)
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(model, args=arguments, train_dataset=data, **dict(trainer_options))
    trainer.train()
    return trainer


def logged_by(trainer, name="loss"):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_trained_alike(run, trainer, start="model"):
    """The losses agree, and so does each weight's change, which is the sum of its gradients."""
    losses = logged_by(trainer)
    assert np.ptp(losses) > 1e-3
    np.testing.assert_allclose(metrics(run), losses, rtol=1e-3)
    maxdeck("convert", run, f"{run}-hf", "--to", "hf")
    model_class = getattr(transformers, type(trainer.model).__name__)
    before, ours = (dict(model_class.from_pretrained(x).named_parameters()) for x in (start, f"{run}-hf"))
    for name, theirs in trainer.model.named_parameters():
        assert_close((ours[name] - before[name]).detach(), (theirs - before[name]).detach(), 2e-3, name)
