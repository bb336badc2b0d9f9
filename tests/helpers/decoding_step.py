"""Lowers a decoding step for an absent chip. As a script, it compiles one for an H100 and prints its memory."""

import json
import sys

import jax
import numpy as np

from maxdeck.engine.aot import targets
from maxdeck.engine.aot.stand_ins import as_if_attached
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.infer.batch_layout import arrange
from maxdeck.engine.infer.forward import CachedForward, CallInputs
from maxdeck.engine.infer.loading import inference_model
from maxdeck.engine.infer.slots import PAGE_SIZE, cache_size
from maxdeck.engine.layers.cache import CacheIndex
from maxdeck.engine.layers.kernel_registry import name_in_use
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.hardware import find_slice

SLOTS, LENGTH = 32, 4096


def lowered_programs(make_layout, hardware, prompt_tokens=0, **keys):
    """Returns the programs of a step that decodes every slot, and the bytes of the cache."""
    config = merge_settings({}, {"model_name": "qwen3-0.6b", **keys})
    layout = make_layout(config, find_slice(hardware))

    def placed(tree):
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout.replicated), tree)

    with as_if_attached(layout):
        model = inference_model(config, read_model_spec(config.model.architecture, ""), [], layout)
        weights = {name: spec.struct for name, spec in array_specs(model).items()}
        shards = layout.ways("batch")
        slots, pages = SLOTS // shards, LENGTH // PAGE_SIZE
        stored = model.layers.stored_caches(cache_size(model, slots, LENGTH, slots * pages, 2048, in_int8=False))
        forward = CachedForward(model, stored, of_predictor=False, keeps_routes=False)
        pieces = {slot: [0] for slot in range(SLOTS)} | {0: [0] * (prompt_tokens or 1)}
        tables = [np.zeros((slots, pages), np.int32)] * shards
        tokens, _, index = arrange(pieces, dict.fromkeys(pieces, 0), tables, False, layout.platform)
        index = CacheIndex(**index, layout=layout, kernel=name_in_use(model.build, "paged_attention_kernel"))
        inputs = placed(CallInputs(tokens, index, np.zeros(SLOTS, np.int32), None, {}))
        embed = forward._embed.trace([weights[name] for name in forward._end_names], inputs)
        x, ctx = placed(embed.out_info)
        programs = [embed.lower()]
        for stage in {stage.program: stage for stage in forward._stages}.values():
            caches = [[stored[name] for name in run] for run in stage.labels]
            arguments = caches, [weights[name] for name in stage.names], placed(stage.indices), (x, {}), ctx
            programs.append(stage.program.trace(*arguments).lower())
    return programs, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(stored))


if __name__ == "__main__":
    programs, cache = lowered_programs(targets.compiler_layout, "h100-1", **json.loads(sys.argv[1]))
    temporaries = max(program.compile().memory_analysis().temp_size_in_bytes for program in programs)
    print(json.dumps({"cache": cache, "temporaries": temporaries, "has_kernel": "triton" in programs[-1].as_text()}))
