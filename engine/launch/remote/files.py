"""Finds the user's own files that a job's keys name, and packs them for the hosts.

A relative path inside the working directory is shipped, and keeps its place there. Any other local path is taken to
exist on the hosts.
"""

import glob
import io
import os
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from maxdeck.engine.config.architecture import find_preset
from maxdeck.engine.config.data import weighted_paths
from maxdeck.engine.config.schema import Config
from maxdeck.engine.config.sources import MAX_CONFIG_BYTES
from maxdeck.engine.data.readers.paths import files_below
from maxdeck.engine.errors import InputError, short_list
from maxdeck.engine.jobs.inputs import EVALUATION_DATA, input_specs
from maxdeck.engine.storage.files import local_path, read_json
from maxdeck.engine.text import size

_SHORTEST_SECRET = 16  # A shorter value may be in a file by chance.


def named_paths(config: Config) -> list[str]:
    """Returns every name of an input that may be a local path or a glob. Some are hub ids or do not exist."""
    return [*dict.fromkeys(name for name in _input_names(config) if name and "://" not in name)]


def _input_names(config: Config) -> Iterator[str]:
    data = config.data
    for name, spec in input_specs(config).items():
        if name != EVALUATION_DATA:
            yield from (path for path, _ in weighted_paths(spec.path))
    yield from (data.eval_dataset_path, data.hf_eval_files, data.hf_path, config.model.adapter_base_path)
    if not find_preset(config.model.model_name):
        yield config.model.model_name
    mixture = data.grain_train_mixture_config_path
    if mixture and local_path(mixture).is_file():
        parts = read_json(local_path(mixture)).values()
        yield from (str(part.get("path", "")) for part in parts if isinstance(part, dict))


def is_on_hosts(path: str) -> bool:
    """Returns whether a local path lies outside the working directory, so that it is not shipped."""
    return path.startswith(("/", "~")) or ".." in Path(path).parts


def files_to_ship(config: Config, included: Sequence[str]) -> dict[str, int]:
    """Returns the sizes of the job's own files, and of those that --include names, by relative path."""
    for pattern in included:
        if is_on_hosts(pattern) or not _files_at(pattern):
            raise InputError(f"--include {pattern} matches no file. Give a relative path inside the working directory.")
    patterns = [path for path in named_paths(config) if not is_on_hosts(path)]
    return {name: size for pattern in [*patterns, *included] for name, size in _files_at(pattern).items()}


def _files_at(pattern: str) -> dict[str, int]:
    names = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH110, PTH207
    stems = [name.removesuffix(".bin").removesuffix(".idx") for name in names if name.endswith((".bin", ".idx"))]
    names += [stem + suffix for stem in stems or [pattern] for suffix in (".bin", ".idx")]  # Megatron's pairs.
    found: dict[str, int] = {}
    for name in names:
        if os.path.isdir(name):  # noqa: PTH112 (never raises)
            found |= {str(Path(name, inner)): size for inner, size in files_below(Path(name)).items()}
        elif os.path.isfile(name):  # noqa: PTH113
            found[str(Path(name))] = Path(name).stat().st_size
    return found


def refuse_secrets_in(files: Mapping[str, int], secrets: Mapping[str, str]) -> None:
    """Raises an InputError if a small file holds one of the secrets, as a config in a shipped folder may."""
    for name, value in secrets.items():
        for file in files if len(value) >= _SHORTEST_SECRET else ():
            if files[file] <= MAX_CONFIG_BYTES and value.encode() in Path(file).read_bytes():
                raise InputError(f"{file} holds {name}, and would be shipped. Remove it there, or move the file.")


def describe_files(files: Mapping[str, int]) -> str:
    """Names the files, largest first, with their total size."""
    return f"{short_list(sorted(files, key=lambda name: -files[name]))} ({size(sum(files.values()))})"


def too_large(files: Mapping[str, int], limit: str) -> InputError:
    """Returns the error for files that exceed what a launcher can ship."""
    return InputError(
        f"The job's files are too large to ship: {describe_files(files)}, where the limit is {limit}. "
        "Copy the large ones to a bucket, or name them by an absolute path that every host has."
    )


def archive(members: Mapping[str, Path | str]) -> bytes:
    """Returns a .tar.gz of files and texts, by their names in it. Links are followed, and owners are left out."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as tar:
        for name, source in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(source, Path):
                member.mode = 0o755 if os.access(source, os.X_OK) else 0o644
            content = source.read_bytes() if isinstance(source, Path) else source.encode()
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
