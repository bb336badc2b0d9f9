"""`maxdeck compile`: asks libtpu about absent hardware, in a process of its own, and remembers the answer."""

import hashlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from maxdeck.engine.config.axes import mesh_shape
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, JobError
from maxdeck.engine.notices import notice
from maxdeck.engine.plan.division import Outline
from maxdeck.engine.plan.ranking import given_keys
from maxdeck.engine.plan.slices import Slice
from maxdeck.engine.storage.files import cache_folder, local_path, write_atomically
from maxdeck.engine.tools.launch.command import xla_flags
from maxdeck.engine.tools.planning import Planner, manifest_of

Report = dict[str, Any]
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # It cannot read these programs back.
    "TPU_SKIP_MDS_QUERY": "1",  # libtpu would look for a cloud's metadata server.
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-8",  # This and the next only quiet its warnings.
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "TF_CPP_MIN_LOG_LEVEL": "1",
}
_SECTIONS = ("compute", "custom_remat", "losses", "hardware", "parallel", "diloco", "batch", "optimizer", "video")


def require_compiler(hardware: Slice) -> None:
    if hardware.chip.platform != "tpu":
        raise InputError(
            f"Only TPUs can be compiled for without the chips. `maxdeck mesh --hardware {hardware}` gives an estimate."
        )
    if not importlib.util.find_spec("libtpu"):
        raise InputError("Compiling for a TPU needs libtpu, though no chip. On Linux: pip install 'maxdeck[tpu]'.")


def _question(config: Config, hardware: Slice) -> dict[str, Any]:
    """All that the step depends on. The data matters only in whether a row may hold several documents."""
    settings = {name: x for title in _SECTIONS for name, x in getattr(config, title).model_dump(mode="json").items()}
    is_packed = config.data.packing and config.data.dataset_type != "synthetic"
    settings |= config.model.model_dump(include={"architecture", "model_file"})
    settings |= {"max_target_length": config.data.max_target_length, "max_segments_per_seq": -1 if is_packed else 1}
    settings |= (
        config.data.model_dump(include={"use_sft", "max_media_tokens_per_seq"}) if config.trains_on_media else {}
    )
    variable, flags = xla_flags(hardware.chip.name)  # As under `maxdeck launch`, where the host's own win.
    environment = {variable: f"{flags} {os.environ.get(variable, '')}"}
    return {"settings": settings | {"steps": 1000}, "hardware": str(hardware), "environment": environment}


def _remembered_at(question: dict[str, Any]) -> Path:
    root, model_file = Path(__file__).resolve().parents[2], question["settings"]["model_file"]
    sources = sorted(path for folder in ("engine", "kernels") for path in (root / folder).rglob("*.py"))
    digest = hashlib.sha256(json.dumps([question, version("jax"), version("libtpu")], sort_keys=True).encode())
    for path in (*sources, root / "templates" / "sharding.yml", local_path(model_file)):
        digest.update(path.read_bytes() if path.is_file() else b"")
    return cache_folder() / "compiled" / f"{digest.hexdigest()[:32]}.json"


def compile_step(
    config: Config,
    hardware: Slice,
    on_phase: Callable[[str], None],
    *,
    is_quick: bool = False,
    again: bool = False,
    hlo: Path | None = None,
) -> Report:
    """A quick one stops when XLA has laid out the memory, before it makes machine code."""
    require_compiler(hardware)
    if config.hardware.mesh == "auto":
        config = Planner(config, Outline(manifest_of(config)), given_keys(config)).rank(hardware)[0].config
    mesh_shape(config.hardware, hardware.all_devices, hardware.islands)  # Refuses a wrong one at once.
    path = _remembered_at(question := _question(config, hardware))
    if not again and not hlo:
        with suppress(OSError, ValueError):
            report = json.loads(path.read_text())
            if is_quick or report["finished"] or "refusal" in report:
                for text in report["notices"]:
                    notice(text)
                return report | {"remembered": True}
    with tempfile.TemporaryDirectory(prefix="maxdeck-") as dumps:
        report = _ask(question | {"hlo": hlo and str(hlo), "dumps": dumps, "is_quick": is_quick}, on_phase)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(report).encode())
    return report | {"remembered": False}


def _ask(question: dict[str, Any], on_phase: Callable[[str], None]) -> Report:
    command, notices, message = [sys.executable, "-P", "-m", "maxdeck.engine.tools.compiler"], [], None
    pipe, environment = subprocess.PIPE, os.environ | _ENVIRONMENT | question["environment"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True) as child:
            print(json.dumps(question), file=child.stdin, flush=True)
            for line in (line for line in child.stdout or () if line.startswith('{"')):
                match message := json.loads(line):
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
        case {"report": report}:
            return report | {"notices": notices, "rematerializations": printed.count("full rematerialization")}
    last_words = " ".join(printed.strip().splitlines()[-3:])[-600:] or "it was killed, perhaps for lack of memory"
    raise JobError(f"The compiler failed: {last_words}")
