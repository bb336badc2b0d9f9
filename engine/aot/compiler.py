"""Runs the subprocess of `maxdeck compile`. It reads a request on stdin, prints JSON lines, and allocates no array."""

import json
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax

from maxdeck.engine import notices
from maxdeck.engine.aot.lowered_kernels import lowered_kernels
from maxdeck.engine.aot.lowering import lowered_step
from maxdeck.engine.aot.stand_ins import opaque_cudnn_calls
from maxdeck.engine.aot.targets import compiler_layout, simulated_layout
from maxdeck.engine.config.schema import Config
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.models.common.compute_options import device_memory_bytes
from maxdeck.engine.parallel.mesh import Layout
from maxdeck.engine.plan.collectives import HloProgram
from maxdeck.engine.plan.hardware import Slice, find_slice
from maxdeck.engine.storage.files import write_atomically

_UNITS = "BKMGT"


def send(**message: Any) -> None:
    """Prints one message to the parent process, as a line of JSON."""
    print(json.dumps(message), flush=True)


def _settings(config: Config, hardware: Slice, layout: Layout) -> dict[str, Any]:
    return {
        "hardware": str(hardware),
        "devices": layout.mesh.size,
        "axes": dict(layout.mesh.shape),
        "global_batch_size": config.batch.global_batch_size,
        "max_target_length": config.data.max_target_length,
        **config.compute.model_dump(include={"dtype", "attention", "scan_layers", "remat_policy"}),
    }


def lowering_report(config: Config, hardware: Slice, hlo: str | None) -> dict[str, Any]:
    """Lowers the step on simulated devices, and returns the report."""
    started = time.monotonic()
    jax.config.update("jax_num_cpu_devices", hardware.all_devices)
    layout = simulated_layout(config, hardware)
    send(phase=f"lowering for {hardware}")
    config, lowered = lowered_step(config, layout)
    if hlo:
        write_atomically(Path(hlo), lowered.as_text().encode())
    kernels = lowered_kernels(lowered)
    return {**_settings(config, hardware, layout), "kernels": kernels, "seconds": time.monotonic() - started}


def compile_report(config: Config, hardware: Slice, hlo: str | None, dumps: Path, *, is_quick: bool) -> dict[str, Any]:
    """Compiles the step, and returns the report. XLA dumps its intermediate files into `dumps`."""
    started = time.monotonic()
    layout = compiler_layout(config, hardware)
    send(phase="tracing the step")
    with opaque_cudnn_calls():
        config, lowered = lowered_step(config, layout)
    report = _settings(config, hardware, layout) | {"limit_bytes": device_memory_bytes(layout)}
    send(phase=f"compiling for {hardware}")
    findings = _gpu_findings(lowered) if layout.platform == "gpu" else _tpu_findings(lowered, dumps, is_quick=is_quick)
    needed = findings.pop("bytes")
    text = findings.pop("text")
    if hlo and text:
        write_atomically(Path(hlo), text.encode())
    fits = findings.get("refusal") is None and needed <= report["limit_bytes"]
    program = HloProgram(text) if text else None
    collectives = [collective._asdict() for collective in program.collectives()] if program else []
    kernels = program.kernels() if program else {}
    stand_ins = [name for name in kernels if name.startswith("cudnn")]
    report |= {"collectives": collectives, "kernels": kernels, "stand_ins": stand_ins}
    return {"fits": fits, "bytes_per_device": needed, **report, **findings, "seconds": time.monotonic() - started}


def _gpu_findings(lowered: jax.stages.Lowered) -> dict[str, Any]:
    """Compiles, and reads the buffer assignment. XLA's GPU compiler finishes even a program that does not fit."""
    compiled = lowered.compile({"xla_gpu_mock_custom_calls": True})  # Nothing implements the stand-ins for cuDNN.
    memory: Any = compiled.memory_analysis()
    on_device, on_host = (
        sum(getattr(memory, f"{place}{use}_size_in_bytes") for use in ("argument", "output", "temp"))
        - getattr(memory, f"{place}alias_size_in_bytes")
        for place in ("", "host_")
    )
    return {"bytes": on_device, "host_bytes": on_host, "text": compiled.as_text(), "finished": True}


def _tpu_findings(lowered: jax.stages.Lowered, dumps: Path, *, is_quick: bool) -> dict[str, Any]:
    """Compiles and reads XLA's dumps. The program and its memory take seconds, and code generation minutes."""
    compiling = ThreadPoolExecutor(1).submit(lowered.compile, {"xla_dump_to": str(dumps)})
    while not wait([compiling], 0.2).done:
        if is_quick and any(dumps.glob("*after_buffer_assignment.txt")):
            return _dumped(dumps) | {"finished": False}
    error = compiling.exception()
    if error is None:
        return _dumped(dumps) | {"finished": True}
    if not re.search("RESOURCE_EXHAUSTED|HbmOom", str(error)) or "Vmem" in str(error):
        raise error
    size = re.search(r"([\d.]+)([KMGT])\b", str(error))
    stated = {"bytes": int(float(size[1]) * 1024 ** _UNITS.index(size[2])) if size else None, "text": ""}
    return stated | _dumped(dumps) | {"finished": False, "refusal": first_line(error, 400)}


def _dumped(dumps: Path) -> dict[str, Any]:
    reports, texts = ([*dumps.glob(f"*.after_optimizations{end}.txt")] for end in ("-memory-usage-report", ""))
    if not reports:
        return {}
    spaces = dict(re.findall(r"Memory Space: .*color=(\d+).*\nTotal bytes: (\d+)", reports[0].read_text()))
    # By number, since the report misnames the host's memory.
    return {"bytes": int(spaces["0"]), "host_bytes": int(spaces.get("5", 0)), "text": texts[0].read_text()}


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    """Answers one request, and exits without waiting for the compiler's thread."""
    request = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    config = Config.from_flat(request["settings"])
    try:
        with notices.listening(lambda text: send(notice=text)):
            hardware = find_slice(request["hardware"])
            if request["lowers_only"]:
                send(report=lowering_report(config, hardware, request["hlo"]))
            else:
                dumps = Path(request["dumps"])
                send(report=compile_report(config, hardware, request["hlo"], dumps, is_quick=request["is_quick"]))
    except InputError as error:
        send(problems=error.problems)
    os._exit(0)  # The compiler may still be at work.


if __name__ == "__main__":
    main()
