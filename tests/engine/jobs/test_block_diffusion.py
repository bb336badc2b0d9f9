import argparse
import io
import itertools
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from references import load_weights, save_chat_model, save_reference, torch

from maxdeck.engine.config.block_diffusion import Blocks
from maxdeck.engine.data.block_diffusion import in_whole_blocks
from maxdeck.engine.data.loader.batches import Batch
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.infer.block_diffusion import BlockDiffusionScheduler, UnmaskingSchedule
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.layers.state import array_specs, bind
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.objectives.block_diffusion import BlockDiffusion, block_targets, denoised, noised
from maxdeck.kernels.block_diffusion_attention import block_diffusion_attention, reference_block_diffusion_attention
from support import IDS, TINY, assert_agree, assert_close, build, maxdeck, metrics, normal, packed, refused, write_jsonl

SIZE, MASK = BLOCKS = Blocks(4, 95)
DIFFUSING = ["training_objective=block_diffusion", "causal_block_size=4", "block_diffusion_mask_id=263"]


@pytest.fixture(scope="module", params=["qwen3", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def pair(request, tmp_path_factory):
    """transformers' model, and ours with its weights."""
    theirs = save_reference(request.param, folder := tmp_path_factory.mktemp("model"))
    stored = find_model(str(folder), "runs")
    settings = {"training_objective": "block_diffusion", "causal_block_size": SIZE, "block_diffusion_mask_id": MASK}
    model_spec = read_model_spec(stored.architecture() | settings)
    model = model_spec.build(build())
    return theirs, model, load_weights(stored, model_spec, array_specs(model))


def their_logits(theirs, ids):
    block = torch.arange(len(ids)) // SIZE
    mask = torch.where(block[:, None] >= block, 0.0, -torch.inf)[None, None]
    return theirs(torch.tensor([ids]), attention_mask=mask).logits[0]


def rows_of(*rows, length=24):
    return packed([[[*ids, 0] for ids in documents] for documents in rows], length)


def test_the_loss_and_its_gradient_are_those_of_each_block_alone_in_transformers(pair):
    theirs, model, arrays = pair
    batch, objective = rows_of([IDS[:8], IDS[8:20]], [IDS]), BlockDiffusion(BLOCKS)

    def loss(arrays):
        return objective.loss(bind(model, arrays), {}, batch, jax.random.key(0), 6)[0]["masked"]

    value, gradients = jax.jit(jax.value_and_grad(loss))(arrays)
    noise, expected = jax.device_get(noised(batch, BLOCKS, jax.random.fold_in(jax.random.key(0), 7))), 0
    for row, start in itertools.product(range(2), range(0, 24, SIZE)):
        here, before = (row, slice(start, start + SIZE)), (row, slice(start - batch.positions[row, start], start))
        logits = their_logits(theirs, [*batch.tokens[before], *noise.tokens[here]])[-SIZE:]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.tokens[here]).long(), reduction="none")
        expected += losses @ torch.tensor(noise.weights[here])
    expected.backward()
    assert_close(value, expected.item(), 1e-5)
    assert_close(gradients["embed.table"], theirs.model.embed_tokens.weight.grad, 1e-4)
    attention = theirs.model.layers[0].self_attn
    name, projection = ("k", attention.k_proj) if hasattr(attention, "k_proj") else ("kv", attention.kv_b_proj)
    keys = projection.weight.grad.T
    assert_close(gradients[f"layers.0.attention.{name}.kernel"].reshape(keys.shape), keys, 1e-4)


def test_a_block_sees_only_its_own_noise_and_the_clean_blocks_before_it(pair):
    _, model, arrays = pair
    batch = rows_of([IDS[:8], IDS[8:]])
    hidden = jax.jit(lambda clean, noisy: denoised(bind(model, arrays), batch._replace(tokens=clean), noisy, None)[0])
    plain, other = hidden(batch.tokens, batch.tokens), np.where(np.arange(24) == 13, 1, batch.tokens)

    def changed_blocks(*tokens):
        return np.flatnonzero((hidden(*tokens) != plain).reshape(6, -1).any(1)).tolist()

    assert changed_blocks(other, batch.tokens) == [4, 5]
    assert changed_blocks(batch.tokens, other) == [3]
    assert changed_blocks(np.where(np.arange(24) == 1, 1, batch.tokens), batch.tokens) == [1]


def test_each_pattern_of_masks_has_the_weight_that_the_papers_integral_gives_it():
    """The integral of t^k (1 - t)^(n - k) / t over the rate t."""
    weights = np.asarray(noised(rows_of([[1] * 40_000], length=40_000), BLOCKS, jax.random.key(0)).weights).reshape(
        -1, 4
    )
    rates = (np.arange(1000) + 0.5) / 1000
    for pattern in itertools.product([False, True], repeat=SIZE):
        found, k = weights[((weights > 0) == pattern).all(1)].max(1, initial=0).sum() / len(weights), sum(pattern)
        assert found == pytest.approx((rates ** (k - 1) * (1 - rates) ** (SIZE - k)).mean() if k else 0, rel=0.15)


@pytest.mark.parametrize("has_noisy_half", [False, True])
def test_long_rows_in_tiles(has_noisy_half):
    segments = np.tile(np.repeat([1, 2, 0], [100, 260, 24]), (1, 2) if has_noisy_half else 1).reshape(1, -1)
    segments = segments if has_noisy_half else segments.repeat(2, 1)
    options = {"segments": segments, "size": SIZE, "has_noisy_half": has_noisy_half, "scale": 0.3}
    inputs = normal(0, *[(1, 768, heads, 4) for heads in (2, 1, 1)])
    assert_agree(
        partial(block_diffusion_attention, **options), partial(reference_block_diffusion_attention, **options), inputs
    )


@pytest.mark.parametrize(
    ("document", "tokens", "learned"),
    [
        ([5, 6, 7, 8, 2], [5, 6, 7, 8, 2, 2, 2, 2], [5, 6, 7, 8, 2, 2, 2, 2]),
        ([5, 6, 7, 8, 9], [5, 6, 7, 8, 9, MASK, MASK, MASK], [5, 6, 7, 8, 9, -1, -1, -1]),
        (
            [[5, 0], [6, 1], [2, 1], [7, 0], [8, 0], [9, 1], [2, 1]],
            [5, 6, 2, 7, 8, 9, 2, 2],
            [-1, 6, 2, 2, -1, 9, 2, 2],
        ),
    ],
    ids=["ended", "cut", "two turns"],
)
def test_no_block_gives_away_where_a_text_ends(document, tokens, learned):
    ids, weights = in_whole_blocks(np.array(document), BLOCKS, eos_id=2).T
    batch = Batch(ids[None, :-1], None, None, None, weights[None, 1:])
    lesson = block_targets(batch, BLOCKS)
    assert batch.tokens.tolist() == [tokens]
    assert jnp.where(lesson.is_learned, lesson.targets, -1).ravel().tolist() == learned


@pytest.mark.parametrize(
    ("passes", "threshold"),
    [pytest.param(4, 1.0, marks=pytest.mark.slow), pytest.param(3, 1.0, marks=pytest.mark.slow), (4, 0.1)],
)
def test_the_sampler_settles_the_tokens_that_diffusers_does(pair, passes, threshold):
    theirs, model, arrays = pair
    refiner = pytest.importorskip("diffusers").BlockRefinementScheduler(SIZE, passes, threshold)
    refiner.set_timesteps(passes)

    def refined(prompt):
        ids, counts = [*prompt], []
        while len(ids) < len(prompt) + 9:
            start, step = len(ids) - len(ids) % SIZE, 0
            block = torch.tensor([(ids[start:] + [MASK] * SIZE)[:SIZE]])
            while MASK in block:
                logits = their_logits(theirs, ids[:start] + block[0].tolist())[None, -SIZE:]
                result = refiner.step(logits, step, block, mask_token_id=MASK)
                block, step = result.prev_sample, step + 1
                counts.append(int(result.transfer_index.sum()))
            ids[start:] = block[0].tolist()
        return ids[len(prompt) :][:9], max(counts)

    prompts = [IDS[:3], IDS[:8], IDS[1:22]]
    denoiser = BlockDiffusionScheduler(
        Slots(model, arrays, 2, 32, chunk_tokens=9, page_size=8), pace=UnmaskingSchedule(passes, threshold)
    )
    expected, most_at_once = zip(*map(refined, prompts), strict=True)
    assert [reply.ids for reply in denoiser.run(GenerationRequest(ids, 9) for ids in prompts)] == [*expected]
    assert (max(most_at_once) > 1) == ((passes, threshold) != (4, 1.0))


def real_text():
    Path("source.txt").write_text(Path(argparse.__file__).read_text())
    return "dataset_path=source.txt"


def test_its_loss_falls_on_real_text_and_the_run_decodes_by_blocks():
    job = [*TINY, *DIFFUSING, real_text(), "attention_type=block_diffusion", "global_batch_size=16", "eval_interval=50"]
    maxdeck("train", *job, "steps=100", "run_name=mine")
    counts = np.bincount(np.frombuffer(Path("source.txt").read_bytes(), np.uint8))
    shares, losses = counts[counts > 0] / counts.sum(), metrics("mine")
    assert losses[0] > 5 and np.mean(losses[-20:]) < -(shares * np.log(shares)).sum() - 0.1
    asked = ["generate", "mine", "--prompt", "def add", "--max-new-tokens", 9, "--temperature", 1, "--json"]
    slow, fast = (maxdeck(*asked, f"denoising_passes={n}").rows()[0]["output_ids"] for n in (4, 1))
    assert len(slow) == len(fast) == 9 and slow != fast
    assert "does not score" in refused("score", "mine", "--text", "def add")
    assert "causal_lm" in refused("verify", "mine")
    assert "Only maxdeck" in maxdeck("convert", "mine", "exported", "--to", "hf").err
    assert maxdeck(asked[0], "exported", *asked[2:]).rows()[0]["output_ids"] == slow


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ["ici_fsdp_parallelism=4", "ici_tensor_parallelism=2", "gradient_accumulation_steps=2", "scan_layers=true"],
        ["ici_fsdp_parallelism=2", "ici_pipeline_parallelism=2", "ici_sequence_parallelism=2"],
    ],
)
def test_a_mesh_of_eight_has_one_devices_losses(keys):
    job = ["train", *TINY, *DIFFUSING, real_text(), "global_batch_size=8", "steps=4"]
    maxdeck(*job, "run_name=one")
    maxdeck(*job, "run_name=eight", "simulate_devices=8", *keys)
    assert_close(metrics("eight"), metrics("one"), 1e-5)


@pytest.mark.slow
def test_after_sft_it_answers_and_stops(monkeypatch):
    save_chat_model("base", vocab_size=264)
    answers = {"a?": "yes, it is", "bb?": "no"}
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in answers.items()]
    data = write_jsonl("chats.jsonl", [{"messages": each} for each in turns * 20])
    job = ["load_parameters_path=base", f"dataset_path={data}", "max_target_length=64", "global_batch_size=8"]
    maxdeck("sft", *job, *DIFFUSING, "steps=150", "learning_rate=1e-2", "eval_interval=-1", "run_name=mine")
    for question, answer in answers.items():
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(question.encode())))
        assert maxdeck("chat", "mine").out.strip() == answer


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["block_diffusion_mask_id=264"], "below 264"),
        (["causal_block_size=5"], "multiple of causal_block_size=5"),
        (["causal_block_size=big"], "whole number"),
        (["training_objective=masked"], "causal_lm or block_diffusion"),
        (["decoder_block=mistral", "sliding_window_size=8"], "full attention"),
        (["mtp_num_layers=1"], "full attention"),
        (["use_dpo=true"], "does not go with use_dpo"),
        (["simulate_devices=2", "ici_context_parallelism=2"], "ulysses"),
        (["block_diffusion_logit_alignment=shifted"], "does not support"),
    ],
)
def test_what_is_not_built_is_refused(keys, cause):
    assert cause in refused("train", *TINY, *DIFFUSING, "dataset_type=synthetic", *keys, "--dry-run")


def test_the_log_says_that_xla_attends_by_blocks():
    job = ["train", *TINY, "dataset_type=synthetic", "attention=splash", "max_target_length=128", "--dry-run", "--json"]
    assert maxdeck(*job, *DIFFUSING).rows()[0]["kernels"] == {"block attention": "xla"}
