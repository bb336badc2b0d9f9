"""Implements `maxdeck compile`: lowers or compiles the step in a subprocess, without the hardware."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from maxdeck.engine.config.axes import mesh_shape
from maxdeck.engine.config.fields import Tag
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.jobs.planning import Planner, manifest_of, outline_of
from maxdeck.engine.notices import notice
from maxdeck.engine.parallel.xla_flags import flag_variables
from maxdeck.engine.plan.batch import assumed_segments
from maxdeck.engine.plan.hardware import Slice
from maxdeck.engine.plan.search import given_keys
from maxdeck.engine.storage.files import cache_folder, local_path, write_atomically

Report = dict[str, Any]
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # It cannot read these programs back.
    "JAX_TRACEBACK_FILTERING": "quiet_remove_frames",  # So that the error is the last thing printed.
    "TPU_SKIP_MDS_QUERY": "1",  # libtpu would look for a cloud's metadata server.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-8",  # This and the next only quiet its warnings.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "TF_CPP_MIN_LOG_LEVEL": "1",
}
_COMPILERS = {"tpu": ("libtpu", "libtpu-nightly"), "gpu": ("jax-cuda13-pjrt", "jax-cuda12-pjrt")}
# The step depends on no key of these sections, except those that are tagged IN_STEP.
_NOT_IN_THE_STEP = ("run", "model", "data", "checkpoint", "reporting", "hosts")


def compiler_package(platform: str) -> str | None:
    """Returns the name and version of the installed package that compiles for a TPU or a GPU, or None."""
    for name in _COMPILERS.get(platform, ()):
        with suppress(PackageNotFoundError):
            return f"{name} {version(name)}"
    return None


def require_compiler(hardware: Slice) -> None:
    """Raises unless the compiler for this hardware is installed."""
    platform = hardware.chip.platform
    if platform == "cpu":
        raise InputError("Only TPUs and GPUs can be compiled for. Name some: --hardware v6e-8, or h100-8.")
    if not compiler_package(platform):
        needed, extra = ("libtpu", "tpu") if platform == "tpu" else ("JAX's CUDA plugin", "cuda")
        raise InputError(
            f"Compiling for a {platform.upper()} needs {needed}, though no chip. On Linux: pip install "
            f"'maxdeck[{extra}]'. Without it, `maxdeck compile --lower-only` still checks that the step lowers."
        )


def step_settings(config: Config) -> dict[str, Any]:
    """Returns only the keys that the step depends on, so that a cached result survives new data or a new name."""
    settings = dict[str, Any]()
    for title, section in config.sections.items():
        wanted = set(section.keys_with(Tag.IN_STEP)) if title in _NOT_IN_THE_STEP else None
        # Only the keys that were set are sent, since some automatic choices depend on that.
        settings |= section.model_dump(mode="json", include=wanted, exclude_unset=True)
    settings |= config.kind.offline_settings()  # The compiler has neither a token nor a network.
    return settings | {"max_segments_per_seq": assumed_segments(config), "steps": 1000}


def _compile_request(config: Config, hardware: Slice) -> dict[str, Any]:
    environment = flag_variables(config.hardware, hardware.chip.platform, hardware.chip.name, hardware.all_devices)
    return {
        "settings": step_settings(config),
        "hardware": str(hardware),
        "environment": environment,
        "compiler": compiler_package(hardware.chip.platform),
        "lowers_only": False,
    }


def _cache_path(request: dict[str, Any]) -> Path:
    root = Path(__file__).resolve().parents[2]
    settings = request["settings"]
    model_files = (local_path(x.get("model_file", "")) for x in (settings, settings.get("teacher_overrides", {})))
    sources = sorted(path for folder in ("engine", "kernels") for path in (root / folder).rglob("*.py"))
    digest = hashlib.sha256(json.dumps([request, version("jax")], sort_keys=True).encode())
    for path in (*sources, *sorted((root / "templates").glob("*.yml")), *model_files):
        digest.update(path.read_bytes() if path.is_file() else b"")
    return cache_folder() / "compiled" / f"{digest.hexdigest()[:32]}.json"


def _with_mesh(config: Config, hardware: Slice) -> Config:
    """Returns the config with the planner's choice if `mesh=auto`. Raises if the mesh does not fit the hardware."""
    if config.hardware.mesh == "auto":
        config = Planner(config, outline_of(config, manifest_of(config)), given_keys(config)).rank(hardware)[0].config
    mesh_shape(config.hardware, hardware.all_devices, hardware.islands)
    return config


def lower_step(config: Config, hardware: Slice, on_phase: Callable[[str], None], *, hlo: Path | None = None) -> Report:
    """Lowers the job's step for the hardware with no vendor's compiler, and reports its kernels.

    `hlo` is a file to write the lowered program to.
    """
    request = _compile_request(_with_mesh(config, hardware), hardware)
    return _run_compiler(request | {"lowers_only": True, "hlo": hlo and str(hlo)}, on_phase)


def compile_step(
    config: Config,
    hardware: Slice,
    on_phase: Callable[[str], None],
    *,
    is_quick: bool = False,
    again: bool = False,
    hlo: Path | None = None,
) -> Report:
    """Compiles the job's step for the hardware, and reports its memory, collectives and kernels.

    With `is_quick` it stops after XLA's buffer assignment, before code generation. `again` ignores the cache, and `hlo`
    is a file to write the compiled program to.
    """
    require_compiler(hardware)
    config = _with_mesh(config, hardware)
    if hardware.chip.platform == "gpu" and config.parallel.optimizer_memory_host_offload:
        notice("Without a card, XLA leaves the offloaded optimizer state on the GPU. A run needs less than this.")
    request = _compile_request(config, hardware)
    path = _cache_path(request)
    if not again and not hlo:
        with suppress(OSError, ValueError):
            report = json.loads(path.read_text())
            if is_quick or report["finished"] or "refusal" in report:
                for text in report["notices"]:
                    notice(text)
                return _with_sampler(report, config, hardware.chip.platform) | {"remembered": True}
    with tempfile.TemporaryDirectory(prefix="maxdeck-") as dumps:
        report = _run_compiler(request | {"hlo": hlo and str(hlo), "dumps": dumps, "is_quick": is_quick}, on_phase)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(report).encode())
    return _with_sampler(report, config, hardware.chip.platform) | {"remembered": False}


def _with_sampler(report: Report, config: Config, platform: str) -> Report:
    """Adds the estimated memory of RL's sampler, which is a separate program."""
    if not config.kind.generates_batches:
        return report
    config = config.updated(**{name: report[name] for name in ("dtype", "global_batch_size", "max_target_length")})
    beside = round(config.kind.sampler_bytes(manifest_of(config), report["devices"], platform, report["limit_bytes"]))
    fits = report["fits"] and report["bytes_per_device"] + beside <= report["limit_bytes"]
    return report | {"fits": fits, "sampler_bytes": beside}


def _run_compiler(request: dict[str, Any], on_phase: Callable[[str], None]) -> Report:
    command = [sys.executable, "-P", "-m", "maxdeck.engine.aot.compiler"]
    notices = []
    message = None
    pipe = subprocess.PIPE
    environment = os.environ | _ENVIRONMENT | request["environment"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True) as child:
            print(json.dumps(request), file=child.stdin, flush=True)
            for line in (line for line in child.stdout or () if line.startswith('{"')):
                message = json.loads(line)
                match message:
                    case {"phase": phase}:
                        on_phase(phase)
                    case {"notice": text}:
                        notice(text)
                        notices.append(text)
        log.seek(0)
        printed = log.read()
    match message:
        case {"problems": problems}:
            raise InputError(*problems)
        case {"report": report} if request["lowers_only"]:
            return report | {"notices": notices}
        case {"report": report}:
            return report | {"notices": notices, "rematerializations": printed.count("full rematerialization")}
    raise JobError(f"{'Lowering' if request['lowers_only'] else 'The compiler'} failed: {_cause(printed)}")


def _cause(printed: str) -> str:
    """Returns the cause of a failure from the subprocess's output: XLA's fatal message, or else the last lines."""
    if fatal := re.search(r"^F\d{4} .*?\] (.*)", printed, re.MULTILINE):
        return fatal[1][:600]
    return " ".join(printed.strip().splitlines()[-3:])[-600:] or "it was killed, perhaps for lack of memory"
