"""DiLoCo against the algorithm as its papers give it, written with Optax and plain loops."""

import re

import jax
import numpy as np
import optax
import pytest

from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.jobs.trainer import make_trainer
from maxdeck.engine.layers.base import Build
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.next_token import NextToken
from maxdeck.engine.plan.collectives import HloProgram
from maxdeck.engine.train.saved_state import first_state
from support import TINY, build, maxdeck, metrics, packed, refused, write_sentences

KEYS = dict(key.split("=") for key in TINY) | {"base_num_decoder_layers": 4, "steps": 8, "warmup_steps_fraction": 0}
KEYS |= {"learning_rate_final_fraction": 1, "adam_eps": 1e-3, "adam_weight_decay": 0, "diloco_sync_period": 3}
STREAMING = {"enable_streaming_diloco": True, "num_diloco_fragments": 3}
STREAMING |= {"num_communication_overlapping_steps": 1, "communication_overlapping_alpha": 0.5}
_random = np.random.default_rng(0)
BATCHES = [packed([[_random.integers(64, size=n)] for n in (17, 9, 5, 12)], 16) for _ in range(8)]


def plainly(config, fragments, delay, alpha):
    model = read_model_spec(config.model.architecture).build(build())

    @jax.jit
    @jax.grad
    def gradient(weights, batch):
        return NextToken().loss(bind(model, weights), None, batch, None, 0)[0]["next_token"] / batch.weights.sum()

    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2, b2=0.95, eps=1e-3))
    outer, update = optax.sgd(0.3, momentum=0.9, nesterov=True), jax.jit(inner.update)
    shared = jax.tree.map(np.asarray, initial_arrays(array_specs(model), 0))
    replicas, states, momenta = [dict(shared), dict(shared)], [inner.init(shared)] * 2, jax.tree.map(outer.init, shared)
    for done, batch in enumerate(BATCHES, 1):
        for n in range(2):
            changes, states[n] = update(gradient(replicas[n], jax.tree.map(lambda x: x[2 * n :][:2], batch)), states[n])  # noqa: B023
            replicas[n] = {name: x + np.asarray(changes[name]) for name, x in replicas[n].items()}
        for name in shared:
            turn = 1 + int(name.split(".")[1]) % 2 if name.startswith("layers.") and fragments > 1 else 0
            if done % 3 == turn or done == 8:
                change, momenta[name] = outer.update(
                    shared[name] - (replicas[0][name] + replicas[1][name]) / 2, momenta[name]
                )
                shared[name] = shared[name] + np.asarray(change)
            if done > delay and (done - delay) % 3 == turn:
                for replica in replicas:
                    replica[name] = alpha * replica[name] + (1 - alpha) * shared[name]
    return shared


@pytest.mark.parametrize(
    ("keys", "schedule"),
    [pytest.param({}, (1, 0, 0), marks=pytest.mark.slow), (STREAMING, (3, 1, 0.5))],
    ids=["plain", "streaming"],
)
def test_it_is_the_published_algorithm(keys, schedule):
    config, whole = merge_settings({}, KEYS | keys), build(diloco=2, fsdp=2).layout
    model = read_model_spec(config.model.architecture).build(Build(whole.without("diloco"), scan_layers=True))
    trainer, specs = make_trainer(config, model, whole), array_specs(model)
    state, batches = first_state(trainer, initial_arrays(specs, 0), 0), [to_devices(x, whole, 1) for x in BATCHES]
    step = trainer.lower_train_step(None, batches[0]).compile()
    for batch in batches:
        state = jax.block_until_ready(step(state, None, batch)[0])
    expected = plainly(config, *schedule)
    for name, found in canonical_arrays(specs, state.weights).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_replicas_send_weights_only_when_they_meet():
    config, whole = merge_settings({}, KEYS), build(diloco=4).layout
    model = read_model_spec(config.model.architecture).build(Build(whole.without("diloco"), scan_layers=True))
    lowered = make_trainer(config, model, whole).lower_train_step(None, to_devices(BATCHES[0], whole, 1))
    text = lowered.compile().as_text()
    always = HloProgram(re.sub(r"(branch|true|false)_computations?=", "", text)).collectives()
    assert max(each.bytes for each in always) < 100 < max(each.bytes for each in HloProgram(text).collectives())


@pytest.mark.slow
def test_a_run_resumes_between_meetings_and_its_model_generates():
    job = ["train", *TINY, f"dataset_path={write_sentences()}", "simulate_devices=4", "diloco_sync_period=4"]
    job += ["steps=10", "checkpoint_period=5", "eval_interval=5", "scan_layers=true"]
    maxdeck(*job, "dcn_diloco_parallelism=2", "run_name=whole")
    maxdeck(*job, "dcn_diloco_parallelism=2", "run_name=rest", "load_full_state_path=runs/whole/checkpoints/5")
    assert metrics("rest") == metrics("whole")[6:] and metrics("whole")[-1] < metrics("whole")[0] - 0.5
    assert "2 DiLoCo replicas, and this job has 0" in refused(*job, "run_name=whole", "steps=12")
    assert maxdeck("generate", "runs/whole", "--prompt", "the", "--max-new-tokens", 2, "--json").rows()[0]["output_ids"]
