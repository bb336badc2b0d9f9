"""Computes digests of a stored model's weights and of its tokenizer, without downloading any weights."""

import hashlib
import re
from functools import cache
from pathlib import Path

from maxdeck.engine.formats.huggingface import TOKENIZER_FILES, HuggingFaceModel
from maxdeck.engine.formats.maxtext import MaxTextModel
from maxdeck.engine.formats.models import StoredModel
from maxdeck.engine.formats.native import TOKENIZER, WEIGHTS, MaxdeckModel
from maxdeck.engine.formats.peft import ADAPTER_WEIGHTS
from maxdeck.engine.formats.pipelines import PIPELINE_FILE, TEXT_ENCODER, TRANSFORMER, VAE
from maxdeck.engine.storage import hub
from maxdeck.engine.storage.buckets import failures_as_bad_input, file_sizes, read_whole
from maxdeck.engine.storage.digests import combined, digest_of, file_digests
from maxdeck.engine.storage.files import read_json

_PARTS = ("", f"{TRANSFORMER}/", f"{VAE}/", f"{TEXT_ENCODER}/")
_INDEXES = [f"{part}*.safetensors.index.json" for part in _PARTS]
_WEIGHTS = [f"{part}*.safetensors" for part in _PARTS]


def weights_digest(model: StoredModel) -> str:
    """Returns a digest whose method names the format and the size, so that a converted copy is not compared."""
    if isinstance(model, MaxdeckModel):
        record = model.record()
        arrays = record["arrays"][WEIGHTS].values()
        checksums = sorted([*pair] for array in arrays for pair in array["checksums"])
        adapter = {name: value for name, value in record.get("adapter", {}).items() if name != "base"}
        dtypes = "+".join(sorted({array["dtype"] for array in arrays}))
        return f"maxdeck/{dtypes}:{digest_of([checksums, adapter])}"
    if isinstance(model, MaxTextModel):
        with failures_as_bad_input(model.items[0].folder):
            sizes = {
                item.folder / name: size
                for item in model.items
                for name, size in sorted(file_sizes(item.folder).items())
            }
        return f"maxtext/{sum(sizes.values())}/{combined(file_digests(sizes).values())}"
    files = _folder_files(model) if model.folder else _hub_files(model)
    digests = [digest for _, digest in files]
    if model.base:
        settings = model.adapter_settings() or {}
        settings.pop("base_model_name_or_path", None)
        digests.append(f"adapter:{digest_of([settings, weights_digest(model.base)])}")
    return f"hf/{sum(size for size, _ in files)}/{combined(digests)}"


def tokenizer_digest(model: StoredModel) -> str | None:
    """Returns a digest of the model's tokenizer files, or None if it has none."""
    if isinstance(model, MaxdeckModel):
        files = {name: found for name, found in model.record()["files"].items() if name.startswith(f"{TOKENIZER}/")}
        return f"maxdeck:{digest_of(files)}" if files else None
    paths = model.companions.small_files(TOKENIZER_FILES) if model.companions else {}
    return combined(small_file_digest(paths[name]) for name in sorted(paths)) if paths else None


def small_file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file's content, even in a bucket, so that its location does not matter."""
    with failures_as_bad_input(path):
        return f"sha256:{hashlib.sha256(read_whole(path)).hexdigest()}"


def _folder_files(model: HuggingFaceModel) -> list[tuple[int, str]]:
    paths = [path for _, path in sorted(model.small_files(_WEIGHTS).items()) if not path.name.startswith(".")]
    found = []
    for path, digest in file_digests(paths).items():
        with failures_as_bad_input(path):
            found.append((path.stat().st_size, digest))
    return found


def _hub_files(model: HuggingFaceModel) -> list[tuple[int, str]]:
    """Returns the size and digest of each file of weights, from the hub's cache or else from its headers."""
    folder = model.fetch([PIPELINE_FILE, *_INDEXES])
    names = _hub_weight_names(model, folder)
    missing = [name for name in names if not (folder / name).is_file()]
    on_hub = dict(zip(missing, hub.locations(model.name, missing, model.token), strict=True))
    return [(on_hub[x].size, f"sha256:{on_hub[x].etag}") if x in on_hub else _cached_file(folder / x) for x in names]


@cache
def _cached_file(path: Path) -> tuple[int, str]:
    blob = path.readlink().name if path.is_symlink() else ""
    is_etag = re.fullmatch("[0-9a-f]{64}", blob)  # The cache names a large file by its ETag.
    return path.stat().st_size, f"sha256:{blob}" if is_etag else file_digests([path], whole=True)[path]


def _hub_weight_names(model: HuggingFaceModel, folder: Path) -> list[str]:
    if model.base:
        return [ADAPTER_WEIGHTS]
    names: set[str] = set()
    for part in _PARTS[1:] if (folder / PIPELINE_FILE).is_file() else _PARTS[:1]:
        stem = "diffusion_pytorch_model" if part in (f"{TRANSFORMER}/", f"{VAE}/") else "model"
        index = folder / f"{part}{stem}.safetensors.index.json"
        shards = read_json(index).get("weight_map") if index.is_file() else None
        names |= {
            f"{part}{name}" for name in (shards.values() if isinstance(shards, dict) else [f"{stem}.safetensors"])
        }
    return sorted(names)
