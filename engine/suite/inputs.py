"""Provides what any suite can use offline: synthetic data, and a model shape for each family."""

import itertools
import json
import random
from pathlib import Path

from maxdeck.engine.config.architecture import preset_files, tiny_configs
from maxdeck.engine.errors import short_list
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.manifest import preset_manifests
from maxdeck.engine.storage.staging import write_file

_EVAL_EXAMPLES = 256
_BYTES_PER_PARAMETER = 20  # Weights, gradients and Adam's moments in float32, and a quarter more for the rest.


def write_data(folder: Path) -> None:
    """Writes the suites' data sets and tiny model configs.

    The task is to name the largest of four digits. The chats name any of them, and so teach only the format.
    """
    draw = random.Random(0)
    lists = ["".join(digits) for digits in itertools.permutations("0123456789", 4)]
    draw.shuffle(lists)
    eval_lists = lists[:_EVAL_EXAMPLES]
    train_lists = lists[_EVAL_EXAMPLES:]
    files: dict[str, list[dict]] = {
        "chats": [{"prompt": x, "completion": f"#### {draw.choice(x)}"} for x in train_lists],
        "pairs": [{"prompt": x, "chosen": f"#### {max(x)}", "rejected": f"#### {min(x)}"} for x in train_lists],
        "labelled": [
            {"prompt": x, "completion": f"#### {max(x) if n % 2 else min(x)}", "label": bool(n % 2)}
            for n, x in enumerate(train_lists)
        ],
        "questions": [{"prompt": x, "answer": max(x)} for x in train_lists],
        "new-questions": [{"prompt": x, "answer": max(x)} for x in eval_lists],
        "ids": [{"input_ids": [int(digit) + 3 for digit in x]} for x in eval_lists[:2]],
    }
    for name, rows in files.items():
        write_file(folder / f"{name}.jsonl", [f"{json.dumps(row)}\n".encode() for row in rows])
    for name, shape in tiny_configs().items():
        write_file(folder / "shapes" / name / "config.json", [json.dumps(shape).encode()])


def families(hardware: Slice | None) -> dict[str, str]:
    """Returns a model_name for each family: a tiny shape, or on `hardware` its smallest preset if that fits."""
    files = {file.default["model_type"]: file for file in preset_files()}
    if hardware is None:
        return {name: f"${{data}}/shapes/{next(iter(file.tiny))}" for name, file in files.items()}
    sizes = {name: manifest.parameters for name, manifest in preset_manifests().items()}
    smallest = {name: min(file.presets, key=sizes.__getitem__) for name, file in files.items() if file.presets}
    max_parameters = hardware.all_devices * hardware.chip.memory * 2**30 / _BYTES_PER_PARAMETER
    fitting = {name: preset for name, preset in smallest.items() if sizes[preset] <= max_parameters}
    if left_out := [name for name in files if name not in fitting]:
        notice(
            f"These families have no preset that trains on {hardware}, and are left out: {short_list(left_out, 99)}."
        )
    return fitting
