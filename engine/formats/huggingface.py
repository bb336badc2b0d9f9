"""Reads the metadata and files of Hugging Face repositories, folders laid out like one, and diffusers pipelines.

Only data is downloaded: never code, never pickles.
"""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from maxdeck.engine.errors import InputError
from maxdeck.engine.formats.peft import ADAPTER_FILE, ADAPTER_WEIGHTS, adapted_config
from maxdeck.engine.formats.pipelines import CONFIG_FILES, PIPELINE_CLASS, PIPELINE_FILE, TRANSFORMER, WAN
from maxdeck.engine.storage import hub
from maxdeck.engine.storage.buckets import any_path, entries, failures_as_bad_input, in_bucket, read_whole
from maxdeck.engine.storage.files import read_json, scratch_folder
from maxdeck.engine.storage.hub_file import HubFile

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)


def is_hub_id(name: str) -> bool:
    """Returns whether a name has the form owner/name, or owner/name@revision with a branch, a tag or a commit."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./+-]*)?", name) is not None


@dataclass(frozen=True)
class HuggingFaceModel:
    """Refers to a hub repository, or to a folder laid out like one.

    `base_name` overrides the base that a PEFT adapter names.
    """

    name: str
    folder: Path | None = None
    token: str = ""
    base_name: str = ""
    ignores_adapter: bool = False  # For the base of an adapter that is stored beside it.

    def __repr__(self) -> str:
        return self.name  # Never the token.

    @property
    def repository(self) -> str:
        """Returns the hub id without its revision."""
        return self.name.partition("@")[0]

    @property
    def commit(self) -> str:
        """Returns the commit that a hub model's files are read from."""
        return hub.snapshot_of(self.name, self.token).commit

    def adapter_settings(self) -> dict[str, Any] | None:
        """Returns the content of adapter_config.json, if this is a PEFT adapter."""
        settings = None if self.ignores_adapter else self.settings(ADAPTER_FILE)
        if settings is not None and self._holds_base() and not self.small_files(["adapter_model.*"]):
            return None  # Only the adapter's config is left, so there is nothing to apply.
        return settings

    def _holds_base(self) -> bool:
        """Returns whether the folder has a full model, which transformers prefers to the named base."""
        if self.folder is None:
            return False
        return bool(self.small_files([CONFIG_FILE]) and self.small_files(["model*.safetensors*"]))

    @cached_property
    def base(self) -> "HuggingFaceModel | None":
        """Returns the base model if this is an adapter, and otherwise None."""
        if (adapter := self.adapter_settings()) is None:
            return None
        if not self.base_name and self._holds_base():
            return replace(self, ignores_adapter=True)
        name = self.base_name or str(adapter.get("base_model_name_or_path") or "")
        folder = any_path(name)
        with failures_as_bad_input(folder):
            is_folder = bool(name) and folder.is_dir()
        if not is_folder and not is_hub_id(name):
            raise InputError(
                f"{self.name} is an adapter, and its base, {name or 'which it does not name'}, is no Hugging Face id "
                "or folder. Say where that is with adapter_base_path=."
            )
        if is_folder:
            folder = folder if in_bucket(folder) else folder.resolve()
            base = HuggingFaceModel(name, folder, self.token, ignores_adapter=folder == self.folder)
        else:
            revision = None if self.base_name or "@" in name else adapter.get("revision")
            is_same = name.partition("@")[0] == self.repository
            base = HuggingFaceModel(f"{name}@{revision}" if revision else name, None, self.token, "", is_same)
        if base.settings(CONFIG_FILE) is None:
            raise InputError(
                f"{name}, the base of the adapter {self.name}, has no config.json. Set adapter_base_path=."
            )
        return base

    @property
    def companions(self) -> "HuggingFaceModel":
        """Returns the model that has the tokenizer and generation settings: this one or its base."""
        return self if self.small_files(VOCABULARY_FILES) else self.base or self

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Returns the model's folder, after downloading the matching files if it is on the hub."""
        return self.folder or hub.download(self.name, patterns, self.token)

    def small_files(self, patterns: Sequence[str]) -> dict[str, Path]:
        """Returns the paths of the matching files by name, downloading them if needed."""
        folder = self.fetch(patterns)
        found: dict[str, Path] = {}
        with failures_as_bad_input(folder):
            for inner in {pattern.rpartition("/")[0] for pattern in patterns}:
                names = (f"{inner}/{name}".lstrip("/") for name in entries(folder / inner if inner else folder))
                found |= {name: folder / name for name in names if any(fnmatchcase(name, p) for p in patterns)}
        return found

    def file_names(self, inside: str = "") -> list[str]:
        """Lists the files at the top of the model, or those whose path starts with `inside`. It downloads none."""
        if self.folder:
            with failures_as_bad_input(self.folder):
                return [*entries(self.folder / inside if inside else self.folder)]
        below = (x.removeprefix(inside) for x in hub.snapshot_of(self.name, self.token).files if x.startswith(inside))
        return [name for name in below if "/" not in name]

    def large_files(self, names: Sequence[str]) -> Sequence[Path | HubFile]:
        """Returns files of weights. Those of a hub model are in the hub's cache, or else are read where they are."""
        return [self.folder / name for name in names] if self.folder else hub.large_files(self.name, names, self.token)

    def require_hub(self) -> None:
        """Raises if the hub did not answer for this model, which explains any file that its cache lacks."""
        if not self.folder and (failure := hub.snapshot_of(self.name, self.token).failure):
            raise InputError(failure)

    def local_copy(self, patterns: Sequence[str]) -> Path:
        """Returns a local folder with the matching files, for libraries that cannot read a bucket."""
        folder = self.fetch(patterns)
        if not in_bucket(folder):
            return folder
        copy = Path(tempfile.mkdtemp(dir=_scratch().name))
        for name, path in self.small_files(patterns).items():
            (copy / name).parent.mkdir(exist_ok=True)
            with failures_as_bad_input(path):
                (copy / name).write_bytes(read_whole(path))
        return copy

    def settings(self, name: str) -> dict[str, Any] | None:
        """Returns the content of the model, adapter or generation config file, if it exists."""
        path = self.small_files([CONFIG_FILE, ADAPTER_FILE, GENERATION_FILE]).get(name)
        return read_json(path) if path else None

    def config(self) -> dict[str, Any] | None:
        """Returns config.json: for an adapter its base's, and for Qwen's Omni models the thinker's."""
        config = self.base.config() if self.base else self.settings(CONFIG_FILE)
        thinker = config.get("thinker_config") if config else None
        if config and isinstance(thinker, dict):
            return thinker | {"model_type": f"{config.get('model_type')}_thinker"}
        return config

    def architecture(self) -> dict[str, Any]:
        """Returns the config with an adapter's changes applied, or a pipeline's joined configs."""
        if (config := self.config()) is None:
            if pipeline := pipeline_architecture(self):
                return pipeline
            raise InputError(f"{self.name} has no config.json. Add one, or give the shape with model_name=.")
        if self.base is None:
            return config
        weights = self.small_files([ADAPTER_WEIGHTS]).get(ADAPTER_WEIGHTS)
        return adapted_config(self.base.architecture(), self.adapter_settings() or {}, weights)

    def stop_ids(self) -> list[int]:
        """Returns the EOS token ids from generation_config.json, or else from config.json."""
        config = self.config() or {}
        for settings in (self.generation_settings(), config, config.get("text_config")):
            ids = settings.get("eos_token_id") if isinstance(settings, dict) else None
            if ids is not None:
                if not all(type(each) is int and each >= 0 for each in (ids if isinstance(ids, list) else [ids])):
                    raise InputError(
                        f"{self.name} has eos_token_id={ids!r}. It should be a token's id, or a list of them."
                    )
                return ids if isinstance(ids, list) else [ids]
        return []

    def generation_settings(self) -> dict[str, Any] | None:
        """Returns generation_config.json, this model's or else its base's, if there is one."""
        return self.settings(GENERATION_FILE) or (self.base or self).settings(GENERATION_FILE)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return scratch_folder()


@dataclass(frozen=True, repr=False, kw_only=True)
class PipelineComponent(HuggingFaceModel):
    """Presents one subfolder of a pipeline as a model. From the hub, only that folder is downloaded."""

    whole: HuggingFaceModel
    part: str

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Returns the component's folder, after downloading its matching files if needed."""
        return self.whole.fetch([f"{self.part}/{name}" for name in patterns]) / self.part

    def file_names(self, inside: str = "") -> list[str]:
        """Lists the component's files."""
        return self.whole.file_names(f"{self.part}/{inside}")

    def large_files(self, names: Sequence[str]) -> Sequence[Path | HubFile]:
        """Returns files of the component's weights."""
        return self.whole.large_files([f"{self.part}/{name}" for name in names])

    def require_hub(self) -> None:
        """Raises if the hub did not answer for the pipeline."""
        self.whole.require_hub()


def pipeline_component(pipeline: HuggingFaceModel, part: str = TRANSFORMER) -> PipelineComponent:
    """Returns one component of a pipeline. `pipeline` may itself be another component of it."""
    whole = pipeline.whole if isinstance(pipeline, PipelineComponent) else pipeline
    return PipelineComponent(f"{whole.name}/{part}", whole.folder and whole.folder / part, whole=whole, part=part)


def pipeline_architecture(model: HuggingFaceModel) -> dict[str, Any] | None:
    """Returns the transformer's config, with each other component's under its name.

    Returns None if the model is not a pipeline.
    """
    files = model.small_files([PIPELINE_FILE, *CONFIG_FILES.values()])
    if PIPELINE_FILE not in files:
        return None
    index = read_json(files[PIPELINE_FILE])
    if index.get("_class_name") != PIPELINE_CLASS or index.get("boundary_ratio") or index.get("expand_timesteps"):
        raise InputError(
            f"{model.name} is not a Wan 2.1 text-to-video pipeline, the only supported diffusers pipeline. "
            "Use one such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        )
    if missing := [name for name in CONFIG_FILES.values() if name not in files]:
        raise InputError(f"{model.name} lacks {missing[0]}. Download it again.")
    configs = {
        part: {key: x for key, x in read_json(files[name]).items() if key == "_class_name" or key[:1] != "_"}
        for part, name in CONFIG_FILES.items()
    }
    return configs.pop(TRANSFORMER) | configs | {"model_type": WAN}
