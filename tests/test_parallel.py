"""Each kind of parallelism, alone and mixed, gives one device's loss and gradients."""

from functools import cache

import jax
import numpy as np
import pytest

from maxdeck.engine.config.shape import tiny_configs
from maxdeck.engine.data.feed import to_devices
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.models.registry import read_blueprint
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.plan.collectives import Program
from support import build, packed

WIDE = {"num_attention_heads": 8, "initializer_range": 0.15}
MODELS = {
    "dense": tiny_configs()["qwen3"] | WIDE | {"num_hidden_layers": 8},
    "expert": tiny_configs()["gpt_oss"] | WIDE | {"num_hidden_layers": 8, "num_local_experts": 8, "sliding_window": 4},
    "hybrid": tiny_configs()["qwen3_next"]
    | WIDE
    | {"full_attention_interval": 2, "num_hidden_layers": 8, "mlp_only_layers": []},
}
_random = np.random.default_rng(0)
LENGTHS = [
    [33],
    [3, 9, 22],
    [2],
    [],
    [7, 7, 20],
    [30],
    [4],
    [17, 17],
]  # Documents cross the shards' edges, or end on them.
ROWS = [[_random.integers(96, size=n) for n in lengths] for lengths in LENGTHS]
RING = {"context_parallel_strategy": "ring"}
GATHER, REDUCE, SWAP, SHIFT = "all-gather", "all-reduce", "all-to-all", "collective-permute"
MESHES = {  # With the collectives that each must hold, and for a kind alone those that it must not.
    "data": ({"data": 8}, {REDUCE}, {GATHER, SWAP, SHIFT}),
    "fsdp": ({"fsdp": 8}, {GATHER}, {SHIFT}),
    "tensor": ({"tensor": 8}, {REDUCE}, set()),
    "tensor_sequence": ({"tensor_sequence": 8}, {GATHER}, set()),
    "expert": ({"expert": 8}, {GATHER}, {SHIFT}),
    "gathered": ({"context": 8}, {GATHER, SHIFT}, set()),
    "ring": ({"context": 8} | RING, {SHIFT}, set()),
    "ulysses": ({"context": 8, "context_parallel_strategy": "ulysses"}, {SWAP}, set()),
    "pipeline": ({"pipeline": 4, "num_pipeline_microbatches": 8}, {SHIFT}, set()),
    "fsdp-expert": ({"fsdp": 2, "expert": 4}, {GATHER}, set()),
    "fsdp-tensor-context": ({"fsdp": 2, "tensor": 2, "context": 2}, {GATHER, REDUCE, SHIFT}, set()),
    "circular-fsdp": (
        {"pipeline": 2, "fsdp": 4, "num_pipeline_repeats": 2, "num_pipeline_microbatches": 4},
        {GATHER, SHIFT},
        set(),
    ),
    "data-ring-sequence": ({"data": 2, "context": 2, "sequence": 2} | RING, {SWAP, SHIFT}, set()),
    "pipeline-expert-tensor": (
        {"pipeline": 2, "expert": 2, "tensor_sequence": 2, "pipeline_parallel_layers": 4},
        {SHIFT},
        set(),
    ),
    "pipeline-context": ({"pipeline": 2, "context": 4, "context_parallel_load_balance": False}, {SHIFT}, set()),
    "ep-as-cp": ({"expert": 4, "context": 2, "custom_mesh_and_rule": "ep-as-cp"}, {SHIFT}, set()),
    "cp-as-ep": ({"expert": 2, "context": 2, "fsdp": 2, "custom_mesh_and_rule": "cp-as-ep"}, {SHIFT}, set()),
    "own-rules": (
        {"fsdp": 4, "tensor": 2, "logical_axis_rules": "{vocab: [], embed: [], mlp: [fsdp, tensor]}"},
        {GATHER},
        set(),
    ),
}
QUICK = [
    ("dense", "ring"),
    ("dense", "circular-fsdp"),
    ("expert", "fsdp-tensor-context"),
    ("expert", "pipeline-expert-tensor"),
    ("hybrid", "ep-as-cp"),
]


def differentiated(config, length=32, rows=ROWS, **options):
    """The loss, the layers' reports, every gradient, and the collectives."""
    model = read_blueprint(config).build(build(scan_layers=True, **options))
    specs, batch = array_specs(model), to_devices(packed(rows, length), model.build.layout, 1)
    arrays = initial_arrays(specs, 0)
    buffers = {name: arrays.pop(name) for name, spec in specs.items() if spec.role == "buffer"}

    def loss(weights, batch):
        bound = bind(model, weights | buffers)
        sums, stats = NextToken().loss(bound, None, batch, jax.random.key(0), 0)
        return sum(sums.values()) / batch.weights.sum(), bound.layers.summary(stats.layers)

    as_stored = {name: specs[name].struct.sharding for name in arrays}
    step = (
        jax.jit(jax.value_and_grad(loss, has_aux=True), out_shardings=(None, as_stored)).lower(arrays, batch).compile()
    )
    (value, reports), gradients = step(arrays, batch)
    kinds = {collective.kind for collective in Program(step.as_text()).collectives()}
    return float(value), jax.tree.map(float, reports), canonical_arrays(specs, gradients), kinds


@cache
def on_one_device(name):
    return differentiated(MODELS[name])


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], abs=1e-5) and found[1] == pytest.approx(expected[1])
    assert found[2].keys() == expected[2].keys()
    for key, gradient in expected[2].items():
        assert gradient.any(), key
        np.testing.assert_allclose(found[2][key], gradient, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=[] if (name, mesh) in QUICK else [pytest.mark.slow])
        for name in MODELS
        for mesh in MESHES
    ],
)
def test_one_device_s_loss_and_gradients(name, mesh, capfd):
    options, held, absent = MESHES[mesh]
    found = differentiated(MODELS[name], remat_policy="full", **options)
    assert_same(found, on_one_device(name))
    held = held | ({SWAP} if "expert" in options and name != "dense" else set())
    assert held <= found[3] and not absent & found[3]
    assert "rematerialization" not in capfd.readouterr().err
