"""From dataset_path to a list of files and their formats. Reads no file, and imports nothing heavy."""

import glob
import sysconfig
from pathlib import Path

from maxdeck.engine.errors import InputError, some
from maxdeck.engine.notices import notice
from maxdeck.engine.storage.files import local_path

PYTHON_STDLIB = "python-stdlib"
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_TEXT = (".txt", ".text")
_RECORDS = (".arrow", ".array_record", ".arrayrecord", ".tfrecord")
_NOT_READ = (*_RECORDS, ".csv", ".tsv", ".bin", ".idx", ".npy", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".pdf", ".docx")


def _suffix(path: Path) -> str:
    inner = path.with_suffix("") if path.suffix.lower() in CODECS else path
    return inner.suffix.lower().split("-")[0]  # As in train.tfrecord-00001-of-00008.


def format_of(path: Path) -> str:
    if _suffix(path) in _NOT_READ:
        raise InputError(f"{path}: {_suffix(path)} files are not read. Use text, JSONL or Parquet, plain, .gz or .zst.")
    return _FORMATS.get(_suffix(path), "text")


def find_files(pattern: str, key: str = "dataset_path", *, quiet: bool = False) -> list[Path]:
    path = local_path(pattern)
    if pattern == PYTHON_STDLIB and not path.exists():
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    elif path.is_dir():
        files = _files_in(path, quiet)
    elif path.exists() and not path.is_file():
        raise InputError(f"{key}={pattern} is a pipe or a device, and the data is read more than once. Save it first.")
    else:
        matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        files = sorted(match for match in matches if match.is_file())
    if not files:
        hint = "In a glob, write a literal [ as [[]." if "[" in pattern else "Check the path, or use a glob."
        raise InputError(f"{key}={pattern} matches no text, JSONL or Parquet file. {hint}")
    for file in files:
        format_of(file)
    return files


def _files_in(folder: Path, quiet: bool) -> list[Path]:
    """Rows are preferred to text, so that a data set's README and metadata are not trained on."""
    found = (folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))  # noqa: PTH207
    everything = sorted({path.resolve(): path for path in found if path.is_file()}.values())  # Once, however linked.
    for suffixes in ((".jsonl", ".ndjson", ".parquet"), _RECORDS, _TEXT, (".json",), (".md", ".rst")):
        if files := [path for path in everything if _suffix(path) in suffixes]:
            break
    else:
        return []
    if (skipped := sorted(set(everything) - set(files))) and not quiet:
        notice(f"Not reading {some((path.name for path in skipped), 3)} in {folder}. A glob picks files exactly.")
    return files
