"""Packs what a bare host needs: the job's files, the running copy of maxdeck, its requirements and an installer."""

import os
import platform
import re
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

import maxdeck
from maxdeck.engine.errors import InputError
from maxdeck.engine.launch.remote.files import archive, refuse_secrets_in, too_large
from maxdeck.engine.launch.remote.workload import Workload
from maxdeck.engine.text import size

MAX_FILE_BYTES = 2**30
# These are for a shell in the unpacked bundle, and in its files/ folder.
INSTALL_COMMAND = f"bash install.sh {sys.version_info.major}.{sys.version_info.minor}"
INSTALLED_PROGRAM = "../venv/bin/python -P -m maxdeck"
_HOST = {"sys_platform": "linux", "platform_machine": "x86_64"}


def check_bundle(work: Workload, packages: Sequence[str]) -> None:
    """Raises an InputError if the job's files cannot be shipped, or if a --pip package is not a requirement."""
    if sum(work.files.values()) > MAX_FILE_BYTES:
        raise too_large(work.files, size(MAX_FILE_BYTES))
    refuse_secrets_in(work.files, work.secrets)
    for package in packages:
        try:
            Requirement(package)
        except InvalidRequirement as error:
            raise InputError(f"--pip {package} is not a requirement, such as sympy or 'sympy>=1.13'.") from error


def describe_install(work: Workload, packages: Sequence[str]) -> str:
    """Says what the bundle installs on each host."""
    python = platform.python_version().rpartition(".")[0]
    return f"Installs Python {python}, and {', '.join([f'this copy of maxdeck[{_extras(work)}]', *packages])}"


def make_bundle(work: Workload, packages: Sequence[str], *, installs: bool = True) -> bytes:
    """Returns the bundle as a .tar.gz. Without `installs`, it has only the job's files."""
    members: dict[str, Path | str] = {f"files/{name}": Path(name) for name in work.files}
    if installs:
        members |= {f"source/{name}": path for name, path in _source_files()}
        members["requirements.txt"] = "".join(f"{line}\n" for line in [*requirements(_extras(work)), *packages])
        members["install.sh"] = Path(__file__).with_name("install.sh")
    return archive(members)


def requirements(extras: str) -> list[str]:
    """Returns what maxdeck[extras] needs on a Linux host.

    A package that is installed here is pinned to that version, so that a host which is recreated weeks later runs the
    same JAX.
    """
    found = []
    for requirement in map(Requirement, _declared_requirements(extras)):
        marker = requirement.marker
        if marker and not any(marker.evaluate(_HOST | {"extra": extra}) for extra in extras.split(",")):
            continue
        if requirement.name == "maxdeck":
            found += requirements(",".join(requirement.extras))
            continue
        requirement.marker = None
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version(requirement.name)
            if re.fullmatch(r"[\d.]+", version) and version in requirement.specifier:  # Not a private build.
                requirement.specifier = SpecifierSet(f"=={version}")
        found.append(str(requirement))
    return sorted({*found})


def _declared_requirements(extras: str) -> list[str]:
    """Reads a checkout's pyproject.toml, since the metadata of an editable install does not follow later changes."""
    with suppress(OSError, KeyError, ValueError):
        project = tomllib.loads((Path(maxdeck.__file__).parents[2] / "pyproject.toml").read_text())["project"]
        if project["name"] == "maxdeck":
            optional = project["optional-dependencies"]
            return [*project["dependencies"], *(line for extra in extras.split(",") for line in optional[extra])]
    return metadata.requires("maxdeck") or []


def _extras(work: Workload) -> str:
    config = work.command.config
    settings = str(config.flat())
    is_needed = {
        "tpu": work.hardware.chip.platform == "tpu",
        "cuda": work.hardware.chip.platform == "gpu",
        "gcs": True,  # A mixture's file or an adapter's config may name a bucket too.
        "s3": "s3://" in settings,
        "tokenizers": True,
        "media": config.model.wants_towers or not config.is_language_model,
        "wandb": config.reporting.enable_wandb,
    }
    return ",".join(extra for extra, needed in is_needed.items() if needed)


def _source_files() -> Iterator[tuple[str, Path]]:
    package = Path(maxdeck.__file__).parent
    for folder, inner, names in os.walk(package, followlinks=True):  # A checkout's subpackages are links.
        inner[:] = [name for name in inner if not name.startswith((".", "__pycache__"))]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            yield str(path.relative_to(package.parent)), path
