"""A batch whose rows share their prompts has the loss, the gradients and the statistics of one whose rows do not."""

import math

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from lowering import lower
from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.config.load import merge_settings
from maxdeck.engine.data.loader.prefetch import to_devices
from maxdeck.engine.layers.state import array_specs, bind, initial_arrays
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.policy import Policy
from maxdeck.engine.plan.batch import with_batch
from maxdeck.engine.plan.memory import loss_chunk
from maxdeck.engine.rl.batches import Completion, CompletionPacker
from maxdeck.engine.rl.config import RlConfig
from maxdeck.engine.train.step import Trainer
from support import assert_close, build

slow = pytest.mark.slow
KEYS = {"use_rl": True, "batch_size": 4, "num_generations": 4, "gradient_accumulation_steps": 1}
KEYS |= {"max_target_length": 32, "max_prefill_predict_length": 24, "num_iterations": 2, "entropy_coef": 0.1}
SPARSE = {"deepseek_v32", "deepseek_v4", "glm5_next", "hy_v4", "qwen4_exp"}


def packer_for(name, keys, options={}, devices=1):  # noqa: B006
    config = with_batch(merge_settings({}, KEYS | keys), "cpu", devices)
    # Gemma 4 does not scale its scores. With wider weights, two kernels on the same rows already differ by 6e-5.
    spec = read_model_spec(tiny_configs()[name] | {"initializer_range": 0.02 if "gemma4" in name else 0.1})
    model = spec.build(build(losses=config.losses, scan_layers=True, **options))
    trainer = Trainer(model, Policy(config.section(RlConfig), 1.0, 8), None, config.batch.gradient_accumulation_steps)
    return CompletionPacker(config, trainer), trainer


def completions(draw, prompt_lengths, group_size=4, lengths=(1, 9)):
    found = []
    for length in prompt_lengths:
        prompt = draw.integers(90, size=length).tolist()
        for _ in range(group_size):
            tokens = draw.integers(90, size=draw.integers(*lengths)).tolist()
            found.append(Completion(prompt, tokens, draw.normal(-4.6, 0.2, len(tokens)).tolist(), draw.normal(), {}))
    return found


def results(name, keys, options):
    packer, trainer = packer_for(name, keys, options)
    batch = packer(completions(np.random.default_rng(0), (24, 1, 7, 17)))
    specs = array_specs(trainer.model)
    arrays = initial_arrays(specs, 0)

    def loss(weights, batch):
        sums, stats = trainer.objective.loss(bind(trainer.model, arrays | weights), {}, batch, jax.random.key(0), 0)
        counts = trainer.objective.weights(batch)
        terms = {term: total / counts[term] for term, total in sums.items()}
        return sum(terms.values()), (terms, stats.layers)

    weights = {key: x for key, x in arrays.items() if specs[key].role != "buffer"}
    gradients, values = jax.jit(jax.grad(loss, has_aux=True))(weights, to_devices(batch, trainer.layout, 1))
    return packer.shape.sharing, np.count_nonzero(batch.rows.segments), values, gradients


BALANCED = {"load_balance_loss_weight": 0.5}
CASES = [
    ("llama2", "mask", {"use_qk_clip": True}, {}),
    ("gemma3", "mask", {}, {"attention_block": 16}),
    ("mixtral", "mask", BALANCED, {}),
    pytest.param("qwen3_next", "expand", BALANCED, {}, marks=slow),
    pytest.param("qwen3_moe", "mask", BALANCED | {"load_balance_scope": "batch"}, {"expert": 2, "fsdp": 2}, marks=slow),
    pytest.param("llama2", "mask", {}, {"fsdp": 2, "tensor": 2, "attention": "reference"}, marks=slow),
    pytest.param("llama2", "mask", {}, {"pipeline": 3, "data": 2}, marks=slow),
    pytest.param("gemma3", "expand", {}, {"context": 2, "fsdp": 2}, marks=slow),
    pytest.param("qwen3_next", "expand", BALANCED, {"fsdp": 2, "tensor": 2}, marks=slow),
    pytest.param("llama4", "expand", {}, {}, marks=slow),
    *(pytest.param(name, "mask", {}, {}, marks=slow) for name in ("deepseek_v3", "gpt_oss", "gemma4-small", "gpt2")),
]


@pytest.mark.parametrize(("name", "sharing", "keys", "options"), CASES)
def test_sharing_changes_no_result(name, sharing, keys, options):
    used, tokens, values, gradients = results(name, keys, options)
    _, all_tokens, expected_values, expected = results(
        name, keys | {"share_prompts": False}, {"attention": "reference"}
    )
    assert used == sharing and tokens < 0.6 * all_tokens
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), values[0], expected_values[0])
    if "pipeline" not in options:  # It stacks the layers differently.
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), values[1], expected_values[1])
    assert ("layer_loss" in values[0]) == ("load_balance_loss_weight" in keys)
    flat = [np.concatenate([np.ravel(x) for x in each.values()]) for each in (gradients, expected)]
    assert_close(*flat, 1e-5)


def test_only_sparse_attention_and_engrams_cannot_share():
    models = {name: read_model_spec(x).build(build(scan_layers=True)) for name, x in tiny_configs().items()}
    assert {name for name, model in models.items() if not model.can_share_prefixes} == SPARSE
    assert packer_for("deepseek_v32", {})[0].shape[:4] == (16, 32, 16, "none")


@pytest.mark.parametrize("seed", range(12))
def test_any_batch_fits_and_each_completion_follows_its_own_prompt(seed):
    draw = np.random.default_rng(seed)
    group_size, prompts, longest, microbatches = (int(x) for x in draw.integers((2, 1, 2, 1), (13, 6, 31, 4)))
    has_environment = seed % 3 == 0
    keys = {"num_generations": group_size, "batch_size": prompts, "max_prefill_predict_length": longest}
    keys |= {"gradient_accumulation_steps": microbatches, "environment_path": "game.py" * has_environment}
    packer, _ = packer_for(("llama2", "qwen3_5")[seed % 2], keys)
    for is_full in (True, False):
        lengths = (32 - longest if is_full else 1, 33 - longest)
        count = prompts * group_size if has_environment else prompts
        prompt_lengths = draw.integers(longest if is_full else 1, longest + 1, count)
        given = completions(draw, prompt_lengths, 1 if has_environment else group_size, lengths)
        rows, sampled = packer(given)
        members = sampled.prefixes.members if sampled.prefixes else rows.segments[:, None] == np.arange(17)[:, None]
        found = [rows.tokens[row][own].tolist() for row, each in enumerate(members) for own in each[1:] if own.any()]
        assert sorted(found) == sorted(each.prompt + each.tokens[:-1] for each in given)
        assert rows.weights.sum() == sum(len(each.tokens) for each in given)


def matmul_flops(jaxpr, share_of_chunks):
    """The only conditionals are those by which the head skips chunks of tokens."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            total += 2 * equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[x] for x in contracted)
        times = share_of_chunks if equation.primitive.name == "cond" else equation.params.get("length", 1)
        total += times * sum(matmul_flops(x, share_of_chunks) for x in jaxprs_in_params(equation.params))
    return total


def update_flops(share_prompts):
    """For SmolLM2-135M's shape, on a CPU, with one 1,024-token prompt and 8 completions of 128."""
    keys = {"use_rl": True, "batch_size": 1, "max_target_length": 1152, "max_prefill_predict_length": 1024}
    config = with_batch(merge_settings({}, keys | {"share_prompts": share_prompts}), "cpu", 1)
    shape = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    shape |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
    model = read_model_spec(shape).build(build(scan_layers=True))
    policy = Policy(config.section(RlConfig), 1.0, 128)
    given = completions(np.random.default_rng(0), [1024], 8, (128, 129))
    batch = CompletionPacker(config, Trainer(model, policy, None))(given)
    row = jax.tree.map(lambda x: x[:1], batch)
    length = row.rows.tokens.shape[1]
    chunks = np.array_split(row.rows.weights[0], math.ceil(length / loss_chunk(length, "cpu", None)))
    gradient = jax.grad(lambda arrays: policy.loss(bind(model, arrays), {}, row, jax.random.key(0), 0)[0]["policy"])
    jaxpr = jax.make_jaxpr(gradient)({name: spec.struct for name, spec in array_specs(model).items()})
    return batch.rows.segments.any(1).sum() * matmul_flops(jaxpr.jaxpr, np.mean([x.any() for x in chunks]))


def test_sharing_a_long_prompt_saves_two_thirds_of_the_flops():
    shared, apart = update_flops(True), update_flops(False)
    assert 6 * 106e6 * 2040 < shared < apart / 3


@pytest.mark.parametrize("model", ["qwen3-0.6b", pytest.param("qwen3-next-80b-a3b", marks=slow)])
def test_a_step_with_shared_prompts_lowers_for_a_tpu_with_splash(model):
    keys = [f"model_name={model}", "base_num_decoder_layers=4", "base_emb_dim=256", "vocab_size=512", "use_rl=true"]
    step = lower("v6e-8", *keys, "batch_size=8", "max_target_length=1152", "max_prefill_predict_length=1024")
    assert step.config.kind.batch_shape(True) == (8, 2048, 8)
    assert any("splash" in name for name in step.kernels) and "tensor<8x8x1152xi32>" in step.text
