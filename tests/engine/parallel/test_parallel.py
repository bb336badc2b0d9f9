"""Each kind of parallelism, alone and mixed, gives one device's loss and gradients."""

import os
import subprocess
import sys
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.schema import HardwareConfig, OptimizerConfig, ParallelConfig
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.layers.attention.dispatch import AttentionDispatcher
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.parallel.context_parallel import context_parallel_recurrence, load_balanced_positions
from maxdeck.engine.parallel.mesh import make_mesh
from maxdeck.engine.plan.collectives import HloProgram
from maxdeck.engine.train.optimizers.base import AdamW
from maxdeck.kernels.attention import reference_attention
from maxdeck.kernels.delta_rule import recurrent_delta_rule
from support import (
    TINY,
    assert_agree,
    assert_close,
    build,
    logprobs,
    maxdeck,
    metrics,
    normal,
    packed,
    refused,
    write_sentences,
)

WIDE = {"num_attention_heads": 8, "initializer_range": 0.15}
MODELS = {
    "dense": tiny_configs()["qwen3"] | WIDE | {"num_hidden_layers": 8},
    "expert": tiny_configs()["gpt_oss"] | WIDE | {"num_hidden_layers": 8, "num_local_experts": 8, "sliding_window": 4},
    "hybrid": tiny_configs()["qwen3_next"]
    | WIDE
    | {"full_attention_interval": 2, "num_hidden_layers": 8, "mlp_only_layers": [], "initializer_range": 0.05},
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
QUICK = [("dense", "ring"), ("dense", "circular-fsdp"), ("expert", "ep-as-cp")]


def differentiated(config, length=32, rows=ROWS, **options):
    """The loss, the layers' reports, every gradient, and the collectives."""
    model = read_model_spec(config).build(build(scan_layers=True, **options))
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
    kinds = {collective.kind for collective in HloProgram(step.as_text()).collectives()}
    return float(value), jax.tree.map(float, reports), canonical_arrays(specs, gradients), kinds


@cache
def on_one_device(name):
    return differentiated(MODELS[name])


def assert_same(found, expected, is_all_trained=True):
    assert found[0] == pytest.approx(expected[0], abs=1e-5) and found[1] == pytest.approx(expected[1])
    assert found[2].keys() == expected[2].keys()
    for key, gradient in expected[2].items():
        if is_all_trained:  # Small gradients must be right too.
            assert_close(found[2][key], gradient, 1e-3, key)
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4", "gemma4-small", "llama4", "glm5_next", "qwen4_exp"])
def test_other_blocks_in_rows_that_are_cut(name):
    config = tiny_configs()[name] | {"initializer_range": 0.05}
    found, expected = differentiated(config, context=2, sequence=2, expert=2), differentiated(config)
    assert_same(found, expected, is_all_trained=False)


@pytest.mark.slow
@pytest.mark.parametrize("window", [16, 200])
def test_splash_over_a_halo_and_over_gathered_keys(window):
    config = MODELS["expert"] | {"num_hidden_layers": 2, "sliding_window": window, "num_attention_heads": 2}
    rows = [[_random.integers(96, size=n) for n in (40, 150, 60)]]
    assert_same(differentiated(config, 256, rows, context=2, attention="splash"), differentiated(config, 256, rows))


def test_ulysses_pads_heads_that_the_context_axis_does_not_divide():
    segments, inputs = jnp.int32([[1] * 9 + [2] * 7]), normal(0, (1, 16, 6, 4), *[(1, 16, 2, 4)] * 2, (6,))
    attending = AttentionDispatcher(build(context=4, tensor=2, context_parallel_strategy="ulysses"), 0.3)
    assert_agree(
        lambda q, k, v, sinks: attending(q, (k, v), Context(segments, segments, segments), sinks),
        lambda q, k, v, sinks: reference_attention(q, k, v, segments, sinks, scale=0.3),
        inputs,
    )


def test_the_gradient_of_a_sharded_recurrence_can_be_mapped_as_diloco_maps_it():
    q, k, v, decay, strength = normal(0, *[(2, 1, 8, 3, size) for size in (4, 4, 2, 1)], (2, 1, 8, 3))
    inputs = q, k / 4, v, -jnp.abs(decay), jax.nn.sigmoid(strength), jnp.zeros((2, 1, 8), bool)
    tokens, whole = jax.sharding.PartitionSpec(None, "context"), jax.sharding.PartitionSpec()
    rule = context_parallel_recurrence(recurrent_delta_rule, ("context",))
    sharded = build(context=2).layout.per_shard(rule, (*[tokens] * 6, whole), (tokens, whole))

    def gradients(rule):
        of_one = jax.grad(lambda *x: jnp.square(rule(*x, jnp.zeros((1, 3, 4, 2)))[0]).sum(), (1, 2))
        return jax.jit(jax.vmap(of_one))(*inputs)

    for ours, theirs in zip(gradients(sharded), gradients(recurrent_delta_rule), strict=True):
        assert_close(ours, theirs, 1e-5)


def test_balanced_shards_see_as_many_keys():
    places = load_balanced_positions(64, 4, is_balanced=True)
    assert sorted(places.ravel()) == [*range(64)] and len({*places.sum(1)}) == 1


def test_slices_lie_along_the_dcn_axes():
    keys = {"dcn_pipeline_parallelism": 2, "ici_data_parallelism": 2, "ici_tensor_parallelism": 2}
    mesh = make_mesh(HardwareConfig(**keys), jax.devices())
    slices = np.vectorize(lambda device: device.id // 4)(mesh.devices).squeeze()  # data, pipeline, tensor
    assert slices.tolist() == [[[0, 0], [1, 1]]] * 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["ici_context_parallelism=3"], "each is one of 1, 2, 4, 8"),
        (["dcn_data_parallelism=3"], "multiply to one of 1, 2, 4, 8"),
        (["ici_context_parallelism=4", "max_target_length=30"], "the 30 tokens of a row: one of 1, 2, 3, 5, 6, 10"),
        (["ici_sequence_parallelism=8"], "the 4 query heads: one of 1, 2, 4"),
        (["ici_expert_parallelism=4", "decoder_block=mixtral", "num_experts=6"], "the 6 experts: one of 1, 2, 3, 6"),
        (
            ["ici_pipeline_parallelism=4", "base_num_decoder_layers=6"],
            "one of 1, 2, 3, 6; or set pipeline_parallel_layers=4",
        ),
        (["ici_pipeline_parallelism=2", "num_pipeline_microbatches=3"], "a multiple of the stages: 2, 4"),
        (["ici_pipeline_parallelism=2", "num_pipeline_repeats=3"], "num_pipeline_repeats can be one of 1"),
        (["logical_axis_rules={length: [fsdp]}"], "fsdp to both batch and length"),
    ],
)
def test_a_size_that_does_not_divide(keys, said):
    assert said in refused("train", *TINY, "dataset_type=synthetic", "simulate_devices=8", "--dry-run", *keys)


def test_what_has_no_effect_or_stays_whole_is_told():
    keys = ["base_emb_dim=515", "vocab_size=515", "num_pipeline_microbatches=4", "mlpwo=device", "diloco_outer_lr=1"]
    keys += ["logical_axis_rules=[[mpl, tensor]]", "custom_mesh_and_rule=novel", "simulate_devices=2"]
    said = maxdeck("train", *TINY, "dataset_type=synthetic", "--dry-run", *keys).err
    assert "num_pipeline_microbatches, mlpwo, diloco_outer_lr" in said and "no effect: mpl" in said
    assert "530k parameters stay replicated, in embed.table, unembed.table" in said and "ep-as-cp" in said


@pytest.mark.parametrize(
    "keys",
    [
        [
            "ici_data_parallelism=2",
            "shard_optimizer_over_data=true",
            "optimizer_memory_host_offload=true",
            "remat_policy=custom",
            "decoder_layer_input=offload",
            "query_proj=offload",
            "context=device",
        ],
        pytest.param(["ici_pipeline_parallelism=2", "gradient_accumulation_steps=2"], marks=pytest.mark.slow),
        pytest.param(["dcn_fsdp_parallelism=2", "ici_context_parallelism=2"], marks=pytest.mark.slow),
        pytest.param(["mesh=auto"], marks=pytest.mark.slow),
    ],
    ids=["zero-and-offload", "pipeline", "context", "auto"],
)
def test_a_run_moves_onto_a_mesh_and_off_it(keys):
    job = ["train", *TINY, f"dataset_path={write_sentences()}", "learning_rate_schedule_steps=6", "scan_layers=true"]
    maxdeck(*job, "run_name=alone", "steps=6")
    for steps, mesh in ((2, []), (4, ["simulate_devices=4", *keys]), (6, [])):
        maxdeck(*job, "run_name=moved", f"steps={steps}", *mesh)
    np.testing.assert_allclose(metrics("moved"), metrics("alone"), atol=1e-5)


@pytest.mark.slow
def test_scoring_and_decoding_on_a_pipeline_with_cut_rows():
    maxdeck("train", *TINY, f"dataset_path={write_sentences()}", "steps=3", "run_name=r")
    mesh = ["simulate_devices=4", "ici_pipeline_parallelism=2", "ici_context_parallelism=2"]
    np.testing.assert_allclose(logprobs("runs/r", *mesh), logprobs("runs/r"), atol=1e-5)
    generate = ["generate", "runs/r", "--prompt", "the cat", "--max-new-tokens", 5, "--json"]
    assert maxdeck(*generate, *mesh).rows() == maxdeck(*generate).rows()


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="only an accelerator has separate host memory")
def test_training_goes_on_while_offloaded_moments_are_saved():
    job = ["train", *TINY, "dataset_type=synthetic", "steps=6", "checkpoint_period=2"]
    maxdeck(*job, "run_name=offloaded", "optimizer_memory_host_offload=true")
    maxdeck(*job, "run_name=plain")
    np.testing.assert_allclose(metrics("offloaded"), metrics("plain"), rtol=1e-4)
    maxdeck(*job, "run_name=offloaded", "optimizer_memory_host_offload=true", "steps=8")  # It checks the checksums.
    assert len(metrics("offloaded")) == 8


SPLIT_FREE_MEMORY = """
from pathlib import Path

from maxdeck.engine.config.schema import HardwareConfig
from maxdeck.engine.parallel.devices import open_devices

device = open_devices(HardwareConfig(hardware="gpu"), Path("runs/job"))[0]
import jax
import numpy as np

limit = device.memory_stats()["bytes_limit"]
fill = jax.jit(lambda size: jax.numpy.ones(size, "int8"), static_argnums=0)
temporaries = fill(limit * 5 // 10).block_until_ready()
batch = jax.device_put(np.ones(2**24, "int8"), device).block_until_ready()
del temporaries
fill(limit * 7 // 10).block_until_ready()
assert device.memory_stats()["peak_bytes_in_use"] < limit
"""


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="it tests the GPU's allocator")
def test_a_batch_that_splits_the_free_memory_does_not_cause_an_out_of_memory_error():
    def run(**variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
        environment = inherited | {"XLA_CLIENT_MEM_FRACTION": "0.02", **variables}  # This process has the rest.
        command = [sys.executable, "-P", "-c", SPLIT_FREE_MEMORY]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert "RESOURCE_EXHAUSTED" in run(XLA_PYTHON_CLIENT_ALLOCATOR="bfc").stderr
    by_default = run()
    assert by_default.returncode == 0, by_default.stderr


def test_zero_1_and_offload_place_the_moments():
    model = read_model_spec(MODELS["dense"]).build(build(data=4, fsdp=2, scan_layers=True))
    placement = ParallelConfig(shard_optimizer_over_data=True, optimizer_memory_host_offload=True)
    for name, spec in AdamW(OptimizerConfig(), 1, array_specs(model), placement).slot_specs()["mu"].items():
        sharding, ways = spec.struct.sharding, 4 if "norm" in name else 8
        assert np.prod(sharding.shard_shape(spec.struct.shape)) * ways == spec.struct.size, name
        assert sharding.memory_kind == "pinned_host"
