"""Handles MaxText's keys and values that maxdeck does not declare: they are renamed, have no effect, or are refused."""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from maxdeck import templates
from maxdeck.engine.config.block_diffusion import BLOCK_KEYS
from maxdeck.engine.config.values import NOTHING, parse_value, parse_yaml
from maxdeck.engine.notices import notice

if TYPE_CHECKING:
    from maxdeck.engine.config.schema import Config

Status = Literal["honoured", "no_effect", "refused"]
RENAMED_KEYS = {"grain_train_files": "dataset_path", "grain_eval_files": "eval_dataset_path"}
RENAMED_KEYS |= {f"{x}_context_usp_ulysses_parallelism": f"{x}_sequence_parallelism" for x in ("ici", "dcn")}
RENAMED_KEYS |= {
    "lora_weight_qtype": "weight_quantization",
    "algo": "dpo_algo",
    "enable_mllog": "enable_mlperf_logging",
}
RENAMED_KEYS |= {"hf_subset": "hf_name", "num_test_batches": "eval_steps"}
TEACHER = "teacher_overrides"
STUDENT = "student_overrides"
GROUPS = ("lora", "dpo", "rl", STUDENT)  # MaxText nests their keys. Ours need no prefix, and may have it.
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
    "rollout_tensor_parallelism": {"-1": "auto"},
}


def ungrouped(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens groups: `lora: {lora_rank: 8}` and `lora.lora_rank=8` are both `lora_rank`. The teacher's keep their
    prefix.
    """
    found: dict[str, Any] = {}
    for name, value in settings.items():
        group, _, inner = str(name).partition(".")
        if group in (*GROUPS, TEACHER) and not inner and isinstance(value, dict):
            found |= ungrouped({f"{group}.{key}": x for key, x in value.items()})
        else:
            found |= ungrouped({inner: value}) if group in GROUPS and inner else {name: value}
    return found


def _those_set(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value and str(value).strip().lower() not in NOTHING}


def with_maxdeck_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces MaxText's names of keys and values with maxdeck's. Here and below, scalars are text."""
    found = {name: value for name, value in settings.items() if name not in RENAMED_KEYS}
    for name, value in _those_set(settings).items():
        is_at_default = str(value).lower() in ("1", "false")  # In a copy of base.yml, ours is the one that was edited.
        if name in RENAMED_KEYS and not (is_at_default and RENAMED_KEYS[name] in found):
            found[RENAMED_KEYS[name]] = value
    for name, renamed in RENAMED_VALUES.items():
        if isinstance(found.get(name), str):
            found[name] = renamed.get(found[name].lower(), found[name])
    return found


def translated_data_keys(settings: Mapping[str, Any], typed: Collection[str] = ()) -> dict[str, Any]:
    """Returns the changes that make the keys name the data that MaxText would read. An empty value is the default."""
    given = _those_set(settings)
    changes = _without_unread_repository(given)
    if parse_value(given.get("num_test_batches")) == 0:
        changes |= {"eval_steps": "", "eval_interval": "-1"}
    if _is_megatron(given) and parse_value(given.get("packing_max_segments_per_sample")) == 0:
        changes |= {"grain_packing_type": "concat_then_split", "bos_at_cuts": "false"}  # As MaxText reads such files.
    has_own_data = bool(given.keys() & {"dataset_path", "grain_train_files", "hf_path"})
    is_rl = "hf_subset" in settings or (parse_value(given.get("use_rl")) is True and not has_own_data)
    # Its RL names a hub data set with the keys that elsewhere are TFDS's, whose names have a version after a colon.
    if is_rl and "dataset_name" in given and ":" not in given["dataset_name"]:
        changes |= {"dataset_name": "", "eval_dataset_name": "", "hf_name": given.get("hf_name", "")}
        if not has_own_data:
            changes |= _repository_of_rl(given)
        elif given.get("eval_split") == "test" and "eval_split" not in typed:  # rl.yml's, for the data set it names.
            changes["eval_split"] = ""
    return changes


def _is_megatron(settings: Mapping[str, Any]) -> bool:
    kinds = (str(settings.get(name)).lower() for name in ("grain_file_type", "dataset_type"))
    paths = (str(settings.get(name)) for name in ("grain_train_files", "dataset_path"))
    return any(kind.startswith("mmap") for kind in kinds) or any(path.endswith((".bin", ".idx")) for path in paths)


def _without_unread_repository(given: Mapping[str, Any]) -> dict[str, Any]:
    """Clears hf_path where MaxText's dataset_type would choose files, as when a command gives files to sft.yml."""
    kind = str(given.get("dataset_type")).lower()
    files_key = {"grain": "grain_train_files", "tfds": "dataset_path"}.get(kind)
    if files_key not in given or "hf_path" not in given:
        return {}
    unread = dict.fromkeys(("hf_path", "hf_name", "hf_data_dir", "hf_train_files", "hf_eval_split"), "")
    return unread | ({"train_split": ""} if kind == "grain" else {})


def _repository_of_rl(given: Mapping[str, Any]) -> dict[str, Any]:
    path = "parquet" if "hf_train_files" in given else given["dataset_name"]
    changes = {"hf_path": path, "hf_name": given.get("hf_name") or given.get("hf_subset", "")}
    if given.get("eval_dataset_name", path) != path and "eval_dataset_path" not in given:
        changes["eval_dataset_path"] = f"hf://datasets/{given['eval_dataset_name']}"
    return changes


@cache
def table() -> dict[str, dict[str, Any]]:
    """Reads templates/maxtext.yml, which lists MaxText's keys and their defaults."""
    return parse_yaml((templates.FOLDER / "maxtext.yml").read_text(), "maxtext.yml")


@cache
def without_effect() -> dict[str, str]:
    """Returns the reason why each accepted key has no effect."""
    return {name: reason for reason, names in table()["no_effect"].items() for name in names}


def known_keys() -> set[str]:
    """Returns the MaxText keys that maxdeck knows and does not declare."""
    return {*RENAMED_KEYS, *without_effect(), *table()["not_built"]}


def _instead(name: str) -> str:
    return "".join(f" {advice}." for advice, names in table()["instead"].items() if name in names)


def _other_value(name: str, default: Any) -> Any:
    """Returns the value besides MaxText's default at which a key that is not supported is accepted."""
    return (table()["ours"] | table()["also_accepted"]).get(name, default)


def explain(name: str) -> tuple[Status, str]:
    """Returns the status and the description of such a key, for `maxdeck config explain`."""
    if name in RENAMED_KEYS:
        return "honoured", f"MaxText's name for {RENAMED_KEYS[name]}, and accepted as that."
    if name in BLOCK_KEYS:
        return "honoured", "MaxText's key for block diffusion, kept in the model's config. See docs/block-diffusion.md."
    if spellings := " or ".join(table()["shape_keys"].get(name, ())):
        return "honoured", f"MaxText's key for config.json's {spellings}. A family without that refuses it."
    if name in without_effect():
        return "no_effect", f"A MaxText key that is accepted and has no effect: {without_effect()[name]}."
    default = table()["not_built"][name]
    other = "" if _other_value(name, default) == default else f", or at {json.dumps(_other_value(name, default))}"
    unfollowed = ", which has no effect" if name in table()["ours"] else ""
    accepted = f"It is accepted only at MaxText's default, {json.dumps(default)}{unfollowed}{other}."
    return "refused", f"A MaxText key that is not supported. {accepted}{_instead(name)}"


def check(settings: Mapping[str, Any], implied: Mapping[str, Any], config: "Config") -> list[str]:
    """Returns the problems with some MaxText-only keys. `implied` holds the values that the job has anyway."""
    problems = [*_conflicts(settings, config)]
    changed = []
    for name, given in settings.items():
        value = parse_value(given)
        if name in without_effect():
            defaults = [table()["no_effect_defaults"].get(name), *table()["no_effect_job_defaults"].get(name, ())]
            if not any(_is_same(value, parse_value(default)) for default in defaults):
                changed.append(name)
            continue
        default = table()["not_built"][name]
        if name in table()["ours"] and value == default:
            notice(f"{name}={given} is MaxText's default, and is not followed.{_instead(name)}")
        elif any(_is_same(value, each) for each in (default, _other_value(name, default), implied.get(name, default))):
            continue
        elif name in table()["shape_keys"]:
            problems.append(
                f"{name}={given} has no meaning in this family. Remove it, or name one that has it with model_name=."
            )
        else:
            problems.append(
                f"{name}={given} is a MaxText setting that maxdeck does not support. "
                f"Remove it, or leave it at MaxText's default ({json.dumps(default)}).{_instead(name)}"
            )
    if changed:
        notice(f"MaxText keys with no effect here: {', '.join(changed)}. `maxdeck config explain KEY` says why.")
    return problems


def _is_same(value: Any, accepted: Any) -> bool:
    return value == accepted or not (value or accepted)


def _conflicts(settings: Mapping[str, Any], config: "Config") -> Iterator[str]:
    """Yields a problem for each value that is harmless in most jobs, and would change this one's result in MaxText."""
    given = {name: parse_value(value) for name, value in settings.items()}
    has_experts = any(config.model.architecture.get(name) for name in table()["shape_keys"]["num_experts"])
    if given.get("quantize_router_proj") and config.compute.quantization and has_experts:
        yield "quantize_router_proj=true is not supported: routers stay in float32. Set quantize_router_proj=false."
    if given.get("sparse_matmul") and config.losses.capacity_factor > 0 and has_experts:
        yield (
            "With sparse_matmul=true MaxText ignores capacity_factor. Set sparse_matmul=false to drop tokens, "
            "or capacity_factor=-1 to keep them all."
        )
    if given.get("use_tunix_gradient_accumulation") and config.batch.gradient_accumulation_steps > 1:
        yield (
            "use_tunix_gradient_accumulation=true weighs each microbatch alike, which is not supported. Set it to "
            "false, which weighs each token of a step alike."
        )
    if given.get("packing_max_segments_per_sample") and _is_megatron({**settings, **config.flat()}):
        yield (
            "packing_max_segments_per_sample merges short documents into one attention segment, which is not "
            "supported. Set it to 0, which fills each row and keeps the documents apart."
        )
