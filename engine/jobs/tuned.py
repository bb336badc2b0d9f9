"""Caches what `maxdeck bench --tune` found, for new runs of the same job on the same devices."""

import hashlib
import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.schema import ComputeConfig, Config, KernelConfig, keys_with
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import cache_folder, write_atomically

if TYPE_CHECKING:
    from maxdeck.engine.parallel.mesh import Layout

ConfigT = TypeVar("ConfigT", bound=Config)

TUNED_KEYS = keys_with(Tag.TUNED)


def cache_key(config: Config, layout: "Layout") -> str:
    """Returns a key that is equal for jobs whose steps take the same time and memory."""
    keys = {"architecture", "model_file", "global_batch_size", "gradient_accumulation_steps", "max_target_length"}
    keys |= {"opt_type", "trainable_parameters_mask", "mu_dtype", "nu_dtype"}
    keys |= {"enable_lora", "weight_quantization"} if config.lora.enable_lora else set()
    facts = [
        {name: value for name, value in config.flat().items() if name in keys},
        config.compute.model_dump(exclude=set(TUNED_KEYS), exclude_defaults=True),
        config.kernels.model_dump(exclude=set(TUNED_KEYS), exclude_defaults=True),
        [section.model_dump(exclude_defaults=True) for section in (config.parallel, config.diloco, config.losses)],
        [layout.device.device_kind, layout.plan.mesh, version("jax")],
    ]
    if not config.kind.is_next_token:  # A pair is two rows, and a teacher or a reference takes memory.
        second = config.kind.second_model()
        facts.append([config.kind.name, config.kind.holds_reference, second.flat() if second else None])
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _path(job: str) -> Path:
    return cache_folder() / "tuned" / f"{job}.json"


def remember(job: str, settings: Mapping[str, Any]) -> None:
    """Stores the tuned settings under a job's cache key."""
    _path(job).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_path(job), json.dumps(settings).encode())


def with_remembered(config: ConfigT, job: str) -> ConfigT:
    """Fills the keys that are left automatic with their tuned values, if the cache has any."""
    try:
        text = _path(job).read_bytes()
        stored = dict(ComputeConfig.model_validate_json(text)) | dict(KernelConfig.model_validate_json(text))
    except (OSError, ValueError):
        return config
    given = config.flat()
    if found := {name: stored[name] for name in TUNED_KEYS if stored[name] is not None and given[name] is None}:
        notice(f"From `maxdeck bench --tune`: {' '.join(f'{name}={str(x).lower()}' for name, x in found.items())}.")
    return config.updated(**found)
