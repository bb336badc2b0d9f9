"""Resolves a path or a glob to files and their formats, on a disk, in a bucket or on the hub, with no heavy imports."""

import glob
import os
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple, cast

from maxdeck.engine.errors import InputError, first_line, short_list
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.buckets import any_path, client, failures_as_bad_input, in_bucket

Files = dict[Path, int]  # With their sizes, in a fixed order.
PYTHON_STDLIB = "python-stdlib"
HUB = "hf://"
TEXT_FORMATS = ("text", "jsonl", "csv")
CODECS = (".gz", ".zst", ".zstd")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_FORMATS = {
    **dict.fromkeys((*_JSON_LINES, ".json"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".array_record", ".arrayrecord"), "arrayrecord"),
    **dict.fromkeys((".tfrecord", ".tfrecords"), "tfrecord"),
    **{".parquet": "parquet", ".csv": "csv", ".tsv": "csv", ".xlsx": "excel", ".bin": "megatron"},
}
_NOT_READ = (".npy", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".pdf", ".docx", ".xls", ".ods", ".pkl")
_PREFERRED = (  # Rows before text, so that a data set's README and metadata are not trained on.
    (*_JSON_LINES, ".parquet"),
    (".arrow", ".feather", ".array_record", ".arrayrecord", ".tfrecord", ".tfrecords"),
    (".txt", ".text"),
    (".json",),
    (".idx",),
    (".csv", ".tsv", ".xlsx"),
    (".md", ".rst"),
)
PREPARED_NOTE = "prepared.info"  # JSON, under a name that is not taken for data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", PREPARED_NOTE)
_PART_NUMBER = re.compile(r"\.(part)?\d+")
_WILDCARD = re.compile(r"[*?\[]")


class FilePart(NamedTuple):
    """Refers to one of `parts` even runs of a Parquet file's row groups."""

    path: Path
    number: int = 0
    parts: int = 1

    def row_groups(self, count: int) -> range:
        """Returns the part's row groups, of a file that has `count`. The first part is never empty."""
        return range(-(-self.number * count // self.parts), -(-(self.number + 1) * count // self.parts))


DataFile = Path | FilePart


def as_part(file: DataFile) -> FilePart:
    """Returns a part as it is, and a whole file as its only part."""
    return file if isinstance(file, FilePart) else FilePart(file)


def _suffix(name: str) -> str:
    """Returns a name's format suffix, also for x.tfrecord-00001-of-00008, x.jsonl.000 and x.csv.txt."""
    suffixes = [suffix.split("-")[0] for suffix in PurePosixPath(name.lower()).suffixes if suffix not in CODECS]
    while len(suffixes) > 1 and (_PART_NUMBER.fullmatch(suffixes[-1]) or _hides_format(*suffixes[-2:])):
        suffixes.pop()
    return suffixes[-1] if suffixes else ""


def _hides_format(inner: str, outer: str) -> bool:
    return outer == ".txt" and _FORMATS.get(inner) in TEXT_FORMATS


def is_data_name(name: str) -> bool:
    """Returns whether a file's name says that it holds data, and not metadata or documentation."""
    return _suffix(name) in (*_FORMATS, ".txt", ".text") and name not in _METADATA


def format_of(path: Path) -> str:
    """Returns a file's format by its name, or "text" for an unknown suffix. Raises for an unsupported format."""
    if (suffix := _suffix(path.name)) in _NOT_READ:
        raise InputError(f"{path}: {suffix} files are not read. docs/data.md lists the formats that are.")
    return _FORMATS.get(suffix, "text")


def data_path(text: str, token: str = "") -> Path:
    """Parses a local path, a bucket's, or an hf:// path on the hub."""
    if not text.startswith(HUB):
        return any_path(text)
    from upath import UPath

    return cast(Path, UPath(text.rstrip("/"), token=token or None))


def files_below(folder: Path, starting: str = "") -> dict[str, int]:
    """Returns the sizes of the files at any depth by relative name, following links and skipping hidden files.

    In a bucket, only the names that begin with `starting` are listed.
    """
    if not in_bucket(folder):
        paths = {name: folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))}  # noqa: PTH207
        once = {path.resolve(): name for name, path in paths.items() if path.is_file()}  # However it is linked.
        return {name: paths[name].stat().st_size for name in once.values()}
    store, root = client(folder)
    try:
        narrowed = {"prefix": starting} if starting and not str(folder).startswith(HUB) else {}
        found = store.find(f"{root}/", detail=True, **narrowed)
    except FileNotFoundError:
        return {}
    except Exception as error:  # Each client has its own.
        rights = "HF_TOKEN" if str(folder).startswith(HUB) else "your credentials"
        raise InputError(f"Cannot list {folder}: {first_line(error)}. Check its name, and {rights}.") from error
    sizes = {name.removeprefix(f"{root}/"): info["size"] for name, info in found.items() if name.startswith(f"{root}/")}
    return {name: size for name, size in sizes.items() if not re.search(r"(^|/)(\.|$)", name)}


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """Returns the names that match a glob."""
    from fsspec.utils import glob_translate

    try:
        return [*filter(re.compile(glob_translate(pattern)).match, names)]
    except (ValueError, re.error) as error:
        raise InputError(f"{pattern} is no glob. Write ** only as a whole part of a path.") from error


def data_among(names: Iterable[str]) -> list[str]:
    """Returns the names with the most preferred data suffix.

    A Megatron index counts only with its tokens, and Excel's lock file never.
    """
    file_names = {name: PurePosixPath(name).name for name in names}
    names = {name for name, file in file_names.items() if file not in _METADATA and not file.startswith("~$")}
    usable = [name for name in names if not name.endswith(".idx") or f"{name[:-4]}.bin" in names]
    return next(filter(None, ([name for name in usable if _suffix(name) in kinds] for kinds in _PREFERRED)), [])


def as_files(folder: Path, names: Iterable[str], sizes: dict[str, int]) -> Files:
    """Returns the named files with their sizes, sorted. A Megatron pair is its .bin, whichever of the two is named."""
    tokens = {re.sub(r"\.idx$", ".bin", name) for name in names}
    for name in tokens:
        if name.endswith(".bin") and not {name, f"{name[:-4]}.idx"} <= sizes.keys():
            raise InputError(f"{folder / name[:-4]} needs both a .bin and an .idx, as Megatron writes them.")
        format_of(Path(name))
    return {folder / name: sizes[name] for name in sorted(tokens, key=lambda name: name.split("/"))}


def find_files(
    pattern: str,
    key: str = "dataset_path",
    *,
    quiet: bool = False,
    token: str = "",
    listed: dict[str, int] | None = None,
) -> Files:
    """Returns the data files of a file, folder or glob. `listed` is its `folder_contents`, if they are known."""
    if pattern == PYTHON_STDLIB and not os.path.exists(pattern):  # noqa: PTH110
        return {path: path.stat().st_size for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))}
    if sizes := folder_contents(pattern, token) if listed is None else listed:
        folder = data_path(pattern, token)
        names = data_among(sizes)
        files = as_files(folder, names, sizes)
        left = sorted(name for name in sizes.keys() - {*names, *_METADATA} if folder / name not in files)
        if files and left and not quiet:
            notice(
                f"Not reading {short_list((Path(x).name for x in left), 3)} in {folder}. A glob picks files exactly."
            )
    else:
        files = _remote_matches(pattern, token) if "://" in pattern else _local_matches(pattern, key)
    if not files:
        hints = {
            ";": "In a mixture, each path has a weight: 'a,0.7;b,0.3'.",
            "[": "In a glob, write a literal [ as [[].",
        }
        hint = next((hint for mark, hint in hints.items() if mark in pattern), "Check the path, or use a glob.")
        raise InputError(f"{key}={pattern} matches no file of data. {hint}")
    return files


def folder_contents(pattern: str, token: str = "") -> dict[str, int]:
    """Returns the sizes of the files below a folder, or nothing if the pattern names no folder."""
    if "://" in pattern and _WILDCARD.search(pattern):
        return {}
    path = data_path(pattern, token)
    return files_below(path) if in_bucket(path) or os.path.isdir(path) else {}  # noqa: PTH112 (never raises)


def _local_matches(pattern: str, key: str) -> Files:
    path = data_path(pattern)
    is_there = os.path.exists(path)  # noqa: PTH110
    if is_there and not path.is_file() and not path.is_dir():
        raise InputError(f"{key}={pattern} is a pipe or a device, and the data is read more than once. Save it first.")
    names = [str(path)] if is_there else glob.glob(str(path), recursive=True) or [f"{path}.idx"]  # noqa: PTH207
    names = [*filter(os.path.isfile, names)]
    twins = (name[:-4] + suffix for name in names if name.endswith((".bin", ".idx")) for suffix in (".bin", ".idx"))
    with failures_as_bad_input(path):
        return as_files(Path(), names, {x: Path(x).stat().st_size for x in [*names, *filter(os.path.isfile, twins)]})


def _remote_matches(pattern: str, token: str) -> Files:
    fixed = _WILDCARD.split(pattern)[0]
    parent, _, start = fixed.rpartition("/")
    if parent.endswith(":/"):
        return {}
    folder = data_path(parent, token)
    wanted = pattern[len(parent) + 1 :]
    sizes = files_below(folder, re.sub(r"\.(bin|idx)$", "", start))
    return as_files(folder, matching(sizes, wanted) or matching(sizes, f"{wanted}.idx"), sizes)
