"""What any suite may use without a network: made-up data, and a shape of each family."""

import itertools
import json
import random
from pathlib import Path

from maxdeck.engine.config.architecture import preset_files, tiny_configs
from maxdeck.engine.errors import some
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.manifest import preset_manifests
from maxdeck.engine.storage.staging import write_file

_HELD_OUT = 256
_BYTES_A_PARAMETER = 20  # Weights, gradients and Adam's moments in float32, and a quarter more for the rest.


def write_data(folder: Path) -> None:
    """The task is to name the largest of four digits. The chats name any of them, and so teach only the format."""
    draw = random.Random(0)
    lists = ["".join(digits) for digits in itertools.permutations("0123456789", 4)]
    draw.shuffle(lists)
    held_out = lists[:_HELD_OUT]
    seen = lists[_HELD_OUT:]
    files: dict[str, list[dict]] = {
        "chats": [{"prompt": x, "completion": f"#### {draw.choice(x)}"} for x in seen],
        "pairs": [{"prompt": x, "chosen": f"#### {max(x)}", "rejected": f"#### {min(x)}"} for x in seen],
        "questions": [{"prompt": x, "answer": max(x)} for x in seen],
        "new-questions": [{"prompt": x, "answer": max(x)} for x in held_out],
        "ids": [{"input_ids": [int(digit) + 3 for digit in x]} for x in held_out[:2]],
    }
    for name, rows in files.items():
        write_file(folder / f"{name}.jsonl", [f"{json.dumps(row)}\n".encode() for row in rows])
    for name, shape in tiny_configs().items():
        write_file(folder / "shapes" / name / "config.json", [json.dumps(shape).encode()])


def families(hardware: Slice | None) -> dict[str, str]:
    """For each, a value of model_name: a tiny shape, or on `hardware` its smallest preset, if that has room."""
    files = {file.default["model_type"]: file for file in preset_files()}
    if hardware is None:
        return {name: f"${{data}}/shapes/{next(iter(file.tiny))}" for name, file in files.items()}
    sizes = {name: manifest.parameters for name, manifest in preset_manifests().items()}
    smallest = {name: min(file.presets, key=sizes.__getitem__) for name, file in files.items() if file.presets}
    room = hardware.all_devices * hardware.chip.memory * 2**30 / _BYTES_A_PARAMETER
    fitting = {name: preset for name, preset in smallest.items() if sizes[preset] <= room}
    if left_out := [name for name in files if name not in fitting]:
        notice(f"These families have no preset that trains on {hardware}, and are left out: {some(left_out, 99)}.")
    return fitting
