"""Compiles a job's real step for a v6e-8 that is not there, and prints what the program holds."""

import json
import re
import sys

import jax
from jax.experimental import topologies

from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.runs.folder import folder_of
from maxdeck.engine.tools.job import plan_job
from maxdeck.engine.tools.preflight import load_training_config

config = load_training_config(sys.argv[1:], needs_devices=False)
job = plan_job(
    config, folder_of(config), make_mesh(config.hardware, topologies.get_topology_desc("v6e:2x4", "tpu").devices)
)
batch = jax.tree.map(
    lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=job.layout.by_example(x.shape)),
    next(iter(job.dataset.batches())),
)
compiled = job.trainer.lower_train_step(None, batch).compile()
text, memory = compiled.as_text(), compiled.memory_analysis()
found = {
    "kernels": sorted(re.findall(r"%(splash_\w+?)(?:\.\d+)? = .*tpu_custom_call", text)),
    "grouped_matmuls": len(re.findall(r"%t?gmm\S* = .*tpu_custom_call", text)),
    "gathers": text.count(" all-gather"),
    "donated_share": memory.alias_size_in_bytes / memory.output_size_in_bytes,
    "peak_gib": memory.peak_memory_in_bytes / 2**30,
}
print(json.dumps(job.facts() | found))
