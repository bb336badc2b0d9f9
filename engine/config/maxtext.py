"""MaxText's keys and values that are not ours: renamed, without effect here, or not built."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from maxdeck import templates
from maxdeck.engine.config.blocks import BLOCK_KEYS
from maxdeck.engine.config.values import parse_value, parse_yaml
from maxdeck.engine.errors import some
from maxdeck.engine.notices import notice

RENAMED_KEYS = {"grain_train_files": "dataset_path", "grain_eval_files": "eval_dataset_path"}
RENAMED_KEYS |= {f"{x}_context_usp_ulysses_parallelism": f"{x}_sequence_parallelism" for x in ("ici", "dcn")}
RENAMED_KEYS |= {"lora_weight_qtype": "weight_quantization", "algo": "dpo_algo"}
TEACHER = "teacher_overrides"
GROUPS = ("lora", "dpo", "rl", "student_overrides")  # MaxText nests their keys. Ours need no prefix, and may have it.
RENAMED_VALUES: dict[str, dict[str, str]] = {
    "attention": {
        "autoselected": "auto",
        "flash": "auto",
        "dot_product": "xla",
        "cudnn_flash_te": "cudnn",
        "cudnn_flash_jax": "cudnn",
    },
    "context_parallel_strategy": {"usp": "ring"},  # With ici_sequence_parallelism.
    "dataset_type": dict.fromkeys(("tfds", "hf", "mmap"), "auto"),  # The files tell their format.
    "hardware": {"gpu_multiprocess": "gpu"},
    "model_name": {"default": ""},
    "opt_type": {"adam_pax": "adamw"},  # The same update, with the bias correction folded into the moments.
    "quantization": dict.fromkeys(("fp8_e4m3", "fp8_full", "fp8_gpu"), "fp8"),
    "remat_policy": {"minimal_flash": "minimal_with_context"},
}


def ungrouped(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`lora: {lora_rank: 8}` and `lora.lora_rank=8` are both `lora_rank`. The teacher's keys keep their prefix."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        group, _, inner = str(name).partition(".")
        if group in (*GROUPS, TEACHER) and not inner and isinstance(value, dict):
            found |= ungrouped({f"{group}.{key}": x for key, x in value.items()})
        else:
            found |= ungrouped({inner: value}) if group in GROUPS and inner else {name: value}
    return found


@cache
def table() -> dict[str, dict[str, Any]]:
    return parse_yaml((templates.FOLDER / "maxtext.yml").read_text(), "maxtext.yml")


@cache
def without_effect() -> dict[str, str]:
    return {name: reason for reason, names in table()["no_effect"].items() for name in names}


def known_keys() -> set[str]:
    return {*RENAMED_KEYS, *without_effect(), *table()["not_built"]}


def explain(name: str) -> str:
    if name in RENAMED_KEYS:
        return f"MaxText's name for {RENAMED_KEYS[name]}, and accepted as that."
    if name in BLOCK_KEYS:
        return "MaxText's key for block diffusion, which is kept in the model's config. See docs/block-diffusion.md."
    if name in table()["shape_keys"]:
        return f"MaxText's key for config.json's {' or '.join(table()['shape_keys'][name])}, in a family that has it."
    if name in without_effect():
        return f"A MaxText key that is accepted and has no effect: {without_effect()[name]}."
    return f"A MaxText key that is not built. It is accepted only at MaxText's default, {table()['not_built'][name]!r}."


def check(settings: Mapping[str, Any], implied: Mapping[str, Any], idle: Sequence[str] = ()) -> list[str]:
    """The problems with some MaxText-only keys. `implied` holds the values that the family has anyway.

    `idle` are keys of ours that this job does not read.
    """
    problems, ignored = [], [*idle]
    for name, given in settings.items():
        if name in without_effect():
            ignored.append(name)
            continue
        value, default = parse_value(given) if isinstance(given, str) else given, table()["not_built"][name]
        if value in (default or None, default, implied.get(name, default)):
            ignored.append(name)
        elif name in table()["shape_keys"]:
            problems.append(
                f"{name}={given} has no meaning in this family. Remove it, or name one that has it with model_name=."
            )
        else:
            problems.append(
                f"{name}={given} is a MaxText setting that maxdeck has not built. "
                f"Remove it, or leave it at MaxText's default ({default!r})."
            )
    if ignored:
        notice(f"MaxText keys with no effect here: {some(ignored, 8)}. `maxdeck config explain KEY` says why.")
    return problems
