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
import numpy as np
from jax.experimental import topologies

from maxdeck.engine import notices
from maxdeck.engine.config.schema import Config
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.jobs.frozen import frozen_structs
from maxdeck.engine.jobs.lora import adapted_model
from maxdeck.engine.jobs.resolve import choose_compute
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.models.common.compute_options import device_memory_bytes
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.parallel.mesh import Layout, make_mesh
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.collectives import HloProgram
from maxdeck.engine.plan.hardware import Slice, find_slice
from maxdeck.engine.plan.sharding import read_rules
from maxdeck.engine.plan.trainable import frozen_towers
from maxdeck.engine.storage.files import write_atomically

_UNITS = "BKMGT"


def send(**message: Any) -> None:
    """Prints one message to the parent process, as a line of JSON."""
    print(json.dumps(message), flush=True)


def topology_devices(hardware: Slice) -> list[jax.Device]:
    """Returns compile-only devices for a slice.

    Without the right wrap and megacore settings, a v5p's all-gathers silently become all-reduces.
    """
    chip = hardware.chip
    sides = "x".join(map(str, hardware.topology))
    return topologies.get_topology_desc(
        f"{hardware.name.partition('-')[0]}:{sides}",
        "tpu",
        num_slices=hardware.slices,
        chip_config_name="megacore" if chip.counted > chip.devices else "default",
        chips_per_host_bounds=(1, 1, 1) if hardware.chips == 1 else (2, 2, 1),
        wrap=[*hardware.wraps, False][:3],
    ).devices


def lowered_step(config: Config, layout: Layout) -> tuple[Config, jax.stages.Lowered]:
    """Returns the config with its automatic keys resolved, and the lowered training step."""
    model_spec = read_model_spec(config.model.architecture, config.model.model_file)
    config = with_batch(config, layout.platform, layout.mesh.size)
    config, build, _ = choose_compute(config, model_spec, layout)
    trainer = make_trainer(config, adapted_model(config.lora, model_spec, build, frozen=frozen_towers(config)), layout)
    rows = layout.plan.padded_rows(config.batch.global_batch_size, trainer.microbatches)
    ids = np.zeros((rows, *config.kind.example_shape, config.data.max_target_length), np.int32)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.by_example(x.shape)),
        config.kind.dummy_batch(trainer, Batch(ids, ids, ids, ids, np.zeros(ids.shape, np.float32))),
    )
    with jax.default_matmul_precision(config.compute.matmul_precision):
        return config, trainer.lower_train_step(frozen_structs(config, trainer), batch)


def compile_report(config: Config, hardware: Slice, hlo: str | None, dumps: Path, *, is_quick: bool) -> dict[str, Any]:
    """Compiles the step, and returns the report. XLA dumps its intermediate files into `dumps`."""
    started = time.monotonic()
    layout = Layout(make_mesh(config.hardware, topology_devices(hardware)), read_rules(config.parallel))
    send(phase="tracing the step")
    config, lowered = lowered_step(config, layout)
    report = {
        "hardware": str(hardware),
        "devices": layout.mesh.size,
        "axes": dict(layout.mesh.shape),
        "global_batch_size": config.batch.global_batch_size,
        "max_target_length": config.data.max_target_length,
        **config.compute.model_dump(include={"dtype", "attention", "scan_layers", "remat_policy"}),
        "limit_bytes": device_memory_bytes(layout),
    }
    send(phase=f"compiling for {hardware}")
    findings = _findings(lowered, dumps, is_quick=is_quick)
    needed = findings.pop("bytes")
    text = findings.pop("text")
    if hlo and text:
        write_atomically(Path(hlo), text.encode())
    fits = findings.get("refusal") is None and needed <= report["limit_bytes"]
    program = HloProgram(text) if text else None
    collectives = [collective._asdict() for collective in program.collectives()] if program else []
    report |= {"collectives": collectives, "kernels": program.kernels() if program else {}}
    return {"fits": fits, "bytes_per_device": needed, **report, **findings, "seconds": time.monotonic() - started}


def _findings(lowered: jax.stages.Lowered, dumps: Path, *, is_quick: bool) -> dict[str, Any]:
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
            dumps = Path(request["dumps"])
            send(report=compile_report(config, hardware, request["hlo"], dumps, is_quick=request["is_quick"]))
    except InputError as error:
        send(problems=error.problems)
    os._exit(0)  # The compiler may still be at work.


if __name__ == "__main__":
    main()
