"""What only training does: balancing the experts, capacity, the indexer's loss and multi-token prediction."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from references import CONFIGS, load, save_reference, stored_bits, torch, transformers

from maxdeck.engine.config.schema import LayerLossConfig
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.engram import EngramShape, hashed_rows
from maxdeck.engine.layers.hyper_connections import HyperConnection, HyperConnectionShape
from maxdeck.engine.layers.moe.router import Router, RouterShape
from maxdeck.engine.layers.norm import NormShape
from maxdeck.engine.layers.state import array_specs, bind, canonical_arrays, initial_arrays
from maxdeck.engine.objectives.next_token import NextToken
from support import assert_close, build, logprobs, maxdeck, metrics, packed, refused, write_sentences

DOCUMENTS = [np.random.default_rng(n).integers(3, 96, length) for n, length in enumerate((31, 9, 20))]
BATCH = packed([DOCUMENTS[:2], DOCUMENTS[2:]], 44)
TOKENS = (BATCH.segments > 0).sum()


def one_layer(name, **changes):
    return CONFIGS[name][0], CONFIGS[name][1] | {"num_hidden_layers": 1} | changes


def term_and_gradients(term, objective=NextToken(), **losses):  # noqa: B008
    _, model, arrays = load("model", build(losses=LayerLossConfig(**losses)))

    def loss(arrays):
        return (
            objective.loss(bind(model, arrays), None, BATCH, jax.random.key(0), 0)[0][term]
            / objective.weights(BATCH)[term]
        )

    value, gradients = jax.jit(jax.value_and_grad(loss))(arrays)
    return value, canonical_arrays(array_specs(model), gradients)


@pytest.mark.parametrize("scope", ["batch", "sequence"])
def test_the_balance_loss_is_transformers_and_blind_to_padding(scope):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model = save_reference(one_layer("mixtral", num_hidden_layers=2), "model")
    by_document = [model(torch.tensor(ids[None, :-1]), output_router_logits=True).router_logits for ids in DOCUMENTS]
    groups = [[torch.cat(layer)] if scope == "batch" else layer for layer in zip(*by_document, strict=True)]
    # transformers' is larger by the number of experts that a token chooses, and pools the layers.
    losses = [load_balancing_loss_func((x,), 5, 2) / 2 * len(x) / TOKENS for layer in groups for x in layer]
    (expected := 0.3 * sum(losses) / 2).backward()
    value, gradients = term_and_gradients("layer_loss", load_balance_loss_weight=0.3, load_balance_scope=scope)
    assert_close(value, expected.detach(), 1e-5)
    assert_close(gradients["layers.1.mlp.router.kernel"], model.model.layers[1].mlp.gate.weight.grad.T, 1e-4)


def routed(**losses):
    router = Router(RouterShape(8, 4, 2, "sigmoid", balancing_bias=True), build(losses=LayerLossConfig(**losses)))
    router = bind(router, initial_arrays(array_specs(router), 0))
    ctx = Context(BATCH.tokens, BATCH.positions, BATCH.segments, jax.random.key(0))
    return router, np.asarray(router(np.random.default_rng(0).normal(1, size=(2, 44, 8)), ctx).experts), ctx.reports


def test_the_bias_moves_against_the_load_of_real_tokens():
    router, experts, reports = routed(routed_bias_update_rate=0.01)
    load = np.bincount(experts[BATCH.segments > 0].ravel(), minlength=4)
    assert (experts[BATCH.segments == 0] == 4).all() and load.sum() == 2 * TOKENS
    router.after_step(reports)
    np.testing.assert_allclose(router.balancing_bias[...], 0.01 * np.sign(load.mean() - load))
    assert router.summary(reports)["expert_load"] == pytest.approx(load.max() / load.mean())


def test_capacity_keeps_each_rows_first_tokens():
    (_, wanted, _), (router, kept, reports) = routed(), routed(capacity_factor=0.5)
    for row, expert in np.ndindex(2, 4):
        assert [*np.flatnonzero(kept[row] == expert)] == [*np.flatnonzero(wanted[row] == expert)][:11]
    assert 0 < router.summary(reports)["expert_drops"] == pytest.approx((kept != wanted).sum() / (2 * TOKENS))


@pytest.mark.parametrize("is_sparse", [False, True], ids=["warm-up", "sparse"])
def test_the_indexers_loss_is_the_papers(is_sparse, monkeypatch):
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as theirs

    save_reference(one_layer("deepseek_v32"), "model")
    options = {"attn_implementation": "eager"} | ({} if is_sparse else {"index_topk": 64})
    model, scores, select = (
        transformers.AutoModelForCausalLM.from_pretrained("model", **options),
        [],
        theirs.select_indexer_tokens,
    )
    indexer = model.model.layers[0].self_attn.indexer
    monkeypatch.setattr(
        theirs, "select_indexer_tokens", lambda x, *rest, **more: (scores.append(x), select(x, *rest, **more))[1]
    )
    forward = getattr(type(indexer).forward, "__wrapped__", type(indexer).forward)  # Without its no_grad.
    monkeypatch.setattr(type(indexer), "forward", forward)
    expected = 0
    for ids in DOCUMENTS:
        target = model(torch.tensor(ids[None, :-1]), output_attentions=True).attentions[0].detach().mean(1)
        predicted = scores[-1].masked_fill(target == 0, -1e30).log_softmax(-1)
        expected += 0.5 * torch.nn.functional.kl_div(predicted, target, reduction="sum") / TOKENS
    expected.backward()
    value, gradients = term_and_gradients(
        "layer_loss", indexer_loss_scaling_factor=0.5, indexer_sparse_training=is_sparse
    )
    assert_close(value, expected.detach(), 1e-4)
    assert_close(gradients["layers.0.attention.indexer.keys.value.kernel"], indexer.wk.weight.grad.T, 1e-4)
    assert all(gradient.any() == ("indexer" in name) for name, gradient in gradients.items())


@pytest.mark.slow
def test_multi_token_prediction_is_transformers():
    from transformers.modeling_layers import MtpModel

    save_reference(one_layer("deepseek_v3", first_k_dense_replace=0), "start")
    job = [
        "load_parameters_path=start",
        "mtp_num_layers=1",
        "dataset_type=synthetic",
        "max_target_length=16",
        "steps=2",
    ]
    result = maxdeck(
        "train", *job, "global_batch_size=2", "learning_rate=0.1", "run_name=r", "routed_bias_update_rate=0.1"
    )
    assert (
        "start from random weights" in result.err
        and metrics("r", "mtp_loss")[0] > 0
        and metrics("r", "expert_load")[0] >= 1
    )
    maxdeck("convert", "r", "model", "--to", "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained("model", attn_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.1.*"]  # It knows only the published model's index.
    further, expected, count = MtpModel.from_pretrained(model), 0, 0
    assert further.layers[0].mtp_block.mlp.gate.e_score_correction_bias.any()
    for ids in map(torch.tensor, DOCUMENTS):
        hidden = model.model(ids[None, :-2]).last_hidden_state
        hidden = further.forward_layer(0, hidden, torch.arange(1, len(ids) - 1)[None], None, input_ids=ids[None, 1:-1])
        expected += 0.3 * torch.nn.functional.cross_entropy(model.lm_head(hidden)[0], ids[2:], reduction="sum")
        count += len(ids) - 2
    (expected / count).backward()
    value, gradients = term_and_gradients("further_0", NextToken(further_tokens=1, further_weight=0.3))
    assert_close(value, expected.detach() / count, 1e-5)
    assert_close(gradients["predictors.0.join.kernel"], further.layers[0].eh_proj.weight.grad.T, 1e-4)
    assert_close(
        gradients["layers.0.attention.kv_norm.scale"], model.model.layers[0].self_attn.kv_a_layernorm.weight.grad, 1e-4
    )

    maxdeck("convert", "r", "checked", "--to", "hf", "--verify")
    assert "mtp_num_layers=0" in refused("convert", "r", "plain", "--to", "maxtext")
    maxdeck("convert", "r", "plain", "--to", "hf", "mtp_num_layers=0")
    assert stored_bits("plain").keys() == stored_bits("start").keys() and logprobs("plain") == logprobs("model")


@pytest.mark.parametrize("mixing", ["sinkhorn", "permutations"])
def test_the_streams_mix_by_a_doubly_stochastic_matrix(mixing):
    connection = HyperConnection(HyperConnectionShape(8, 3, 1e-6, 1e-6, mixing), build())
    mixture = connection.mixture(np.random.default_rng(0).normal(size=(5, connection.mixes.size)))
    assert mixture.min() > 0 and mixture.std(0).min() > 0.01
    np.testing.assert_allclose([mixture.sum(-1), mixture.sum(-2)], 1, atol=1e-4)


def test_the_ngram_hash_is_exact_at_published_sizes():
    multipliers, primes = (
        (2**63 // 248320 - 2, 23703573157769, 20109073645365),
        (20000003, 20000023, 20000033, 20000047),
    )
    shape = EngramShape(8, 1, multipliers, primes, sum(primes), 4, 0, 4, NormShape(8, 1e-6))
    a, b, c = tokens = np.random.default_rng(0).integers(248320, size=(3, 500))
    pair = (a * multipliers[0]) ^ (b * multipliers[1])
    hashes = np.stack([pair, pair, *[pair ^ (c * multipliers[2])] * 2], -1)
    np.testing.assert_array_equal(hashed_rows(shape, list(tokens.astype(np.int32))), hashes % primes + shape.offsets)


@pytest.mark.parametrize(
    "name", [name if name == "mixtral" else pytest.param(name, marks=pytest.mark.slow) for name in CONFIGS]
)
def test_each_family_learns_from_scratch_and_resumes(name):
    Path("job.yml").write_text(json.dumps({"architecture": {"model_type": CONFIGS[name][0], **CONFIGS[name][1]}}))
    job = [
        "train",
        "job.yml",
        f"dataset_path={write_sentences()}",
        "tokenizer_path=bytes",
        "vocab_size=264",
        "dtype=float32",
    ]
    job += ["max_target_length=48", "global_batch_size=4", "learning_rate=1e-2", "learning_rate_schedule_steps=30"]
    job += [
        "scan_layers=true",
        "load_balance_loss_weight=0.01",
        "routed_bias_update_rate=0.01",
        "indexer_loss_scaling_factor=0.1",
    ]
    job += ["enable_mhc_lite=true"] * (name == "glm5_next") + ["vocab_size_per_layer_input=264"] * (
        name == "gemma4-small"
    )
    maxdeck(*job, "run_name=whole", "steps=30")
    maxdeck(*job, "run_name=parts", "steps=10")
    maxdeck(*job, "run_name=parts", "steps=30")
    assert metrics("parts") == metrics("whole") and metrics("whole")[-1] < metrics("whole")[0] - 1


def test_keys_that_do_nothing_here_are_told():
    job = ["train", "base.yml", "dataset_type=synthetic", "steps=1", "max_target_length=8", "--dry-run"]
    small = ["base_emb_dim=32", "base_mlp_dim=32", "base_num_decoder_layers=1", "vocab_size=64", "head_dim=8"]
    assert "no effect on this model, as it is set: capacity_factor" in maxdeck(*job, *small, "capacity_factor=2").err
    assert "has no meaning in this family" in refused(*job, *small, "num_experts=4")
    assert "more than the 4 experts that the router" in refused(
        *job, *small, "decoder_block=mixtral", "num_experts=4", "num_experts_per_tok=5"
    )
