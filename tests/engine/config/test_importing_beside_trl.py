"""One YAML file goes to TRL's own parser and trainer, and through `maxdeck config import`. The losses must agree."""

import copy
import importlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from references import save_chat_model
from trl_side import logged_by, turns

from support import maxdeck, metrics, write_jsonl

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
pytestmark = pytest.mark.slow
WORDS = ["".join(word[: 2 + n % 5]) for n, word in enumerate(np.random.default_rng(0).choice([*"abcdefgh"], (40, 6)))]
ROWS = {
    "messages": lambda x: {"messages": turns("user", x) + turns("assistant", x.upper())},
    "text": lambda x: {"text": f"{x} is {x.upper()}"},
    "prompts": lambda x: {"prompt": turns("user", x), "completion": turns("assistant", x.upper())},
    "strings": lambda x: {"prompt": f"{x}:", "completion": x.upper()},
    "pairs": lambda x: {
        "prompt": turns("user", x),
        "chosen": turns("assistant", x.upper()),
        "rejected": turns("assistant", x[::-1]),
    },
    "string-pairs": lambda x: {"prompt": f"{x}:", "chosen": x.upper(), "rejected": x[::-1]},
    "labelled": lambda x: ROWS["prompts"](x) | {"label": x[0] > "b"},
}
# The optimizer, the schedule and the number of epochs are TRL's defaults, unless a case says otherwise.
FILE = {
    **{"model_name_or_path": "model", "dataset_name": "rows", "output_dir": "out/a", "use_cpu": True, "bf16": False},
    **{
        "per_device_train_batch_size": 4,
        "max_steps": 10,
        "max_length": 48,
        "learning_rate": "2e-3",
        "logging_steps": 1,
    },
    **{"train_sampling_strategy": "sequential", "save_strategy": "no", "disable_tqdm": True},
    "gradient_checkpointing": False,
}
LORA = {"use_peft": True, "lora_r": 4, "lora_dropout": 0, "weight_decay": 0.5, "learning_rate": 0.01}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
TWO_EPOCHS = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": 8}


def trained_by_the_script(job, monkeypatch):
    """Runs TRL's script on theirs.yaml. Returns its trainer, and leaves any initial adapter in `start`."""
    trainers = []
    trainer_class = getattr(trl, f"{job.upper()}Trainer")
    train = trainer_class.train

    def recorded(self, **options):
        trainers.append(self)
        if hasattr(self.model, "peft_config"):
            copy.deepcopy(self.model).save_pretrained("start", selected_adapters=["default"])
        return train(self, **options)

    monkeypatch.setattr(trainer_class, "train", recorded)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("cache").resolve())
    script = importlib.import_module(f"trl.scripts.{job}")
    script.main(*script.make_parser().parse_args_and_config(["--config", "theirs.yaml"]))
    return trainers[0]


@pytest.mark.parametrize(
    ("job", "rows", "settings"),
    [
        ("sft", "messages", {}),
        ("sft", "prompts", {**ACCUMULATED, "weight_decay": 0.5, "lr_scheduler_type": "cosine", "warmup_steps": 0.25}),
        ("sft", "strings", TWO_EPOCHS),
        ("sft", "text", {}),
        ("sft", "prompts", LORA),
        ("dpo", "pairs", ACCUMULATED),
        ("dpo", "string-pairs", {"beta": 0.3}),
        ("dpo", "pairs", LORA | {"lora_dropout": 0.3, "lora_target_modules": ["k_proj", "down_proj"]}),
        ("kto", "labelled", {"undesirable_weight": 1.5}),
    ],
)
def test_ten_steps_give_trls_losses(job, rows, settings, monkeypatch):
    save_chat_model("model")
    Path("rows").mkdir()
    write_jsonl("rows/train.jsonl", map(ROWS[rows], WORDS))
    Path("theirs.yaml").write_text(yaml.safe_dump(FILE | settings))
    trainer = trained_by_the_script(job, monkeypatch)
    maxdeck("config", "import", "theirs.yaml", "--job", job, "--output", "job.yml")
    keys = ["lora_restore_path=start"] if settings.get("use_peft") else []
    if job == "kto":  # Its trainer has shuffled the rows, whatever the file says.
        columns = ("prompt", "completion", "label")
        write_jsonl("rows/train.jsonl", ({name: row[name] for name in columns} for row in trainer.train_dataset))
        keys.append("enable_data_shuffling=false")
    maxdeck(job, "job.yml", *keys)
    theirs = logged_by(trainer)
    print("The largest difference is", np.abs(np.subtract(metrics("a"), theirs)).max())
    assert len(theirs) == 10 and np.ptp(theirs) > 0.03
    np.testing.assert_allclose(metrics("a"), theirs, rtol=0, atol=1e-3)
