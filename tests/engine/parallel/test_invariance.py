"""How a step is computed must not change what it computes."""

from functools import cache

import jax
import numpy as np
import pytest

from maxdeck.engine.config.load import choices
from maxdeck.engine.config.schema import OptimizerConfig
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.random_normal import normal_on_host
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.plan.layer_runs import split_into_runs
from maxdeck.engine.plan.remat import SAVED_UNDER
from maxdeck.engine.train.optimizers.base import AdamW
from maxdeck.engine.train.saved_state import first_state
from maxdeck.engine.train.step import Trainer
from support import HELPERS, assert_close, build, packed

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 2}
SIZES |= {"head_dim": 4, "vocab_size": 64, "initializer_range": 0.2}
MODELS = {
    "qwen3": (SIZES | {"model_type": "qwen3", "num_hidden_layers": 2, "tie_word_embeddings": True}, ""),
    "odd": (SIZES | {"num_hidden_layers": 6}, str(HELPERS / "odd_family.py")),
    # Its vocabulary does not divide, so the table stays whole under tensor parallelism.
    "gpt2": ({"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "n_positions": 24, "vocab_size": 67}, ""),
}
_random = np.random.default_rng(0)
LENGTHS = [[25], [3, 9, 14], [2], [], [7, 7, 7], [20], [4], [12, 13]]  # Very uneven padding, and an empty row.
ROWS = [[_random.integers(64, size=n) for n in lengths] for lengths in LENGTHS]


def make_trainer(name, microbatches=1, **options):
    model = read_model_spec(*MODELS[name]).build(build(**options))
    trained = {key: spec for key, spec in array_specs(model).items() if spec.role != "buffer"}
    optimizer = AdamW(OptimizerConfig(learning_rate=1e-2, warmup_steps_fraction=0, adam_eps=1e-4), 10, trained)
    return Trainer(model, NextToken(z_loss=1e-3), optimizer, microbatches)


@cache
def three_steps(name, **options):
    trainer = make_trainer(name, **options)
    specs = array_specs(trainer.model)
    state = first_state(trainer, initial_arrays(specs, 0), 0)
    batch = to_devices(packed(ROWS, 24), trainer.model.build.layout, trainer.microbatches)
    step, logged = trainer.lower_train_step(None, batch).compile(), []
    for _ in range(3):
        state, metrics = step(state, None, batch)
        logged.append(metrics.fetch())
    return logged, canonical_arrays(specs, state.weights | state.buffers)


MESHES = [
    {"data": 8},
    {"fsdp": 8},
    {"tensor": 8},
    {"data": 2, "fsdp": 4},
    {"fsdp": 4, "tensor": 2},
    {"data": 4, "tensor": 2},
]
VARIANTS = [
    *({"scan_layers": True} | mesh for mesh in MESHES),
    {"data": 2, "fsdp": 2, "tensor": 2},
    {"scan_layers": True},
    {"remat_policy": "full"},
    *({"scan_layers": True, "remat_policy": policy} for policy in SAVED_UNDER),
    *({"scan_layers": True, "microbatches": count} for count in (2, 3, 8)),
    {"scan_layers": True, "remat_policy": "minimal", "microbatches": 2, "fsdp": 4, "tensor": 2},
    {"scan_layers": True, "attention": "reference"},
]
CASES = [
    *((name, variant) for name in ("qwen3", "odd") for variant in VARIANTS),
    ("qwen3", {"scan_layers": True, "attention": "splash", "fsdp": 2, "tensor": 2}),
    ("gpt2", {"scan_layers": True, "data": 2, "fsdp": 2, "tensor": 2, "remat_policy": "full", "microbatches": 2}),
]


def case(name, variant):
    is_broad = "microbatches" in variant and "tensor" in variant
    label = "-".join([name, *(f"{key}={value}" for key, value in variant.items())])
    is_its_turn = variant not in VARIANTS or VARIANTS.index(variant) % 4 == 3 * (name == "odd")  # CI has half.
    marks = [pytest.mark.short] if is_broad else [] if is_its_turn else [pytest.mark.slow]
    return pytest.param(name, variant, id=label, marks=marks)


@pytest.mark.parametrize(("name", "variant"), [case(*pair) for pair in CASES])
def test_same_losses_and_weights(name, variant, capfd):
    (logged, arrays), (expected_log, expected_arrays) = three_steps(name, **variant), three_steps(name)
    for ours, theirs in zip(logged, expected_log, strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert arrays.keys() == expected_arrays.keys()
    for key in arrays:
        np.testing.assert_allclose(arrays[key], expected_arrays[key], atol=1e-4, err_msg=key)
    assert "rematerialization" not in capfd.readouterr().err


def test_the_odd_model_uses_what_it_is_meant_to():
    logged, arrays = three_steps("odd")
    assert logged[0]["layer_loss"] > 0.01 and logged[2]["loss"] < logged[0]["loss"]
    centers = [arrays[f"layers.{n}.center"] for n in range(6)]
    assert all(center.any() for center in centers) and len({center.tobytes() for center in centers}) == 6
    trainer = make_trainer("odd", scan_layers=True, weight_dtype="bfloat16")
    state = trainer.abstract_state()
    assert list(state.buffers) == ["layers.0.center", "layers.1-3x2.center", "layers.2-4x2.center", "layers.5.center"]
    assert {struct.dtype.name for struct in state.buffers.values()} == {"float32"}
    assert not state.buffers.keys() & state.slots["mu"].keys()


@pytest.mark.parametrize("shape", [(), (0,), (5, 7), (3, 50_001)])
def test_noise_on_the_host_is_jaxs(shape):
    bits = np.array([123, 4_000_000_000], np.uint32)
    expected = jax.random.normal(jax.random.wrap_key_data(bits), shape)
    np.testing.assert_allclose(normal_on_host(bits, shape), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "rounding"), [({"fsdp": 2, "tensor": 2}, 1e-6), ({"weight_dtype": "bfloat16"}, 2**-7)]
)
def test_weights_that_the_host_draws_are_those_of_an_accelerator(options, rounding, monkeypatch):
    specs = array_specs(make_trainer("odd", scan_layers=True, **options).model)
    drawn = initial_arrays(specs, 3)
    monkeypatch.setattr("maxdeck.engine.layers.state._is_faster_on_host", lambda _: False)
    for name, expected in initial_arrays(specs, 3).items():
        assert (drawn[name].dtype, drawn[name].sharding) == (expected.dtype, expected.sharding)
        np.testing.assert_allclose(np.float32(drawn[name]), np.float32(expected), rtol=rounding)


def test_the_first_step_can_update_every_weight_in_place():
    arrays = initial_arrays(array_specs(make_trainer("odd").model), 0)
    places = [array.unsafe_buffer_pointer() for array in arrays.values()]
    doubled = jax.jit(lambda arrays: [2 * x for x in arrays], donate_argnums=0)([*arrays.values()])
    assert {array.unsafe_buffer_pointer() for array in doubled} == set(places)


@pytest.mark.parametrize("name", MODELS)
def test_packed_and_unpacked_rows_give_the_same_token_losses(name):
    model = make_trainer(name, scan_layers=True).model
    bound = bind(model, initial_arrays(array_specs(model), 0))

    def token_losses(batch):
        hidden = bound(Context(batch.tokens, batch.positions, batch.segments)).hidden
        return bound.head.token_logprobs(hidden, batch.targets)

    together, apart = packed(ROWS, 24), packed([[document] for row in ROWS for document in row], 24)
    losses = [jax.jit(token_losses)(batch)[batch.segments > 0] for batch in (together, apart)]
    np.testing.assert_allclose(*losses, atol=1e-5)
    leaky = together._replace(segments=np.minimum(together.segments, 1))
    assert np.abs(jax.jit(token_losses)(leaky)[together.segments > 0] - losses[1]).max() > 1e-3


def test_each_remat_policy_keeps_less_than_the_one_before():
    def kept_bytes(policy):
        model = make_trainer("qwen3", remat_policy=policy).model
        batch = packed(ROWS, 24)
        hidden = lambda arrays: bind(model, arrays)(Context(batch.tokens, batch.positions, batch.segments)).hidden  # noqa: E731
        structs = {name: spec.struct for name, spec in array_specs(model).items()}
        return sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(lambda a: jax.vjp(hidden, a)[1], structs))
        )

    kept = {policy: kept_bytes(policy) for policy in choices("remat_policy")}
    chain = ["none", "minimal_with_context", "minimal", "save_dot_except_mlp", "save_qkv_proj", "full"]
    assert [kept[policy] for policy in chain] == sorted({kept[policy] for policy in chain}, reverse=True)


def test_none_means_no_remat_in_the_layers():
    def program(policy):
        trainer = make_trainer("qwen3", remat_policy=policy, scan_layers=True)
        return str(jax.make_jaxpr(trainer.train_step)(trainer.abstract_state(), None, packed(ROWS, 24)))

    assert "prevent_cse" in program("full") and "prevent_cse" not in program("none")


def test_dropout_is_on_in_training_and_off_in_evaluation():
    batch, losses = packed(ROWS, 24), {}
    for rate in (0.0, 0.5):
        trainer = make_trainer("qwen3", dropout_rate=rate, scan_layers=True)
        state = first_state(trainer, initial_arrays(array_specs(trainer.model), 0), 0)
        train = jax.jit(trainer.train_step)
        trained = [train(state._replace(step=state.step + n), None, batch)[1].fetch()["loss"] for n in (0, 1)]
        losses[rate] = (*trained, jax.jit(trainer.eval_step)(state, None, batch)[0]["next_token"])
    assert losses[0.0][0] == losses[0.0][1] != losses[0.5][0] != losses[0.5][1]
    assert_close(losses[0.5][2], losses[0.0][2], 1e-7)


def test_runs_cover_the_layers_in_order():
    random = np.random.default_rng(0)
    for _ in range(200):
        shapes = tuple(random.integers(3, size=random.integers(1, 14)))
        runs = split_into_runs(shapes)
        assert [n for run in runs for group in zip(*run, strict=True) for n in group] == list(range(len(shapes)))
        assert all(len({shapes[n] for n in layers}) == 1 for run in runs for layers in run)
    assert split_into_runs("D" * 3 + "E" * 58) == [(range(3),), (range(3, 61),)]
    assert [len(run) for run in split_into_runs("LLLLLG" * 10 + "LL")] == [6, 1]
