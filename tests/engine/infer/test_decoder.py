"""The decoder. Greedy tokens are judged by transformers, and everything else by a request that is alone."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from references import CONFIGS, save_reference, torch, transformers

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.data.tokenizers.tokenizer import ByteTokenizer, HuggingFaceTokenizer
from maxdeck.engine.infer import sampler
from maxdeck.engine.infer.detokenizer import Detokenizer
from maxdeck.engine.infer.requests import GenerationRequest
from maxdeck.engine.infer.sampler import History, Sampling, SamplingInputs
from maxdeck.engine.infer.scheduler import Scheduler
from maxdeck.engine.infer.slots import Slots
from maxdeck.engine.infer.speculative import Drafter
from maxdeck.engine.layers.linear import transpose_kernels
from maxdeck.engine.verify import conformance, reference
from support import assert_close, maxdeck, normal, refused, write_jsonl

LENGTH = 96
KINDS = [pytest.param(name, marks=() if name == "llama3" else pytest.mark.slow) for name in tiny_configs()]
WORDS = "Tokyo 東京 🙂👩‍👩‍👧 naïve 한국어 , isn't it ?\n\n  中文。"


def opened(name, folder, **options):
    subject = conformance.ConformanceCase(tiny_configs()[name], folder)
    return subject.theirs, *subject.load(conformance.cpu_build(scan_layers=True, max_segments=1, **options))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return opened("llama3", tmp_path_factory.mktemp("llama"))


def mixed(count=32, seed=0, **settings):
    random = np.random.default_rng(seed)
    prompts = (random.integers(3, 90, random.integers(1, 60)).tolist() for _ in range(count))
    return [GenerationRequest(ids, int(random.integers(1, 24)), stream=n, **settings) for n, ids in enumerate(prompts)]


def scheduler(model, arrays, count=32, draft=None, tokens=None, **options):
    sizes = {"chunk_tokens": 16, "page_size": 4, "takes_drafts": bool(draft), "tokens": tokens}
    drafter = draft and Drafter(Slots(model, draft, count, LENGTH, **sizes), 3)
    return Scheduler(Slots(model, arrays, count, LENGTH, **sizes), drafter=drafter, **options)


def ids_of(replies):
    return [reply.ids for reply in replies]


def disturbed(arrays):
    """A draft that is right some of the time."""
    noise = np.random.default_rng(0)
    return {name: x * (1 + 0.1 * noise.normal(size=x.shape)).astype(x.dtype) for name, x in arrays.items()}


def assert_greedy(theirs, replies, tolerance=1e-3):
    for reply in replies:
        prompt = reply.request.prompt
        logits = reference.logits(theirs, np.array([[*prompt, *reply.ids[:-1]]]))[0, len(prompt) - 1 :]
        assert reply.ids == logits.argmax(-1).tolist() and len(reply.ids) == reply.request.max_new_tokens
        np.testing.assert_allclose(
            [x.logprob for x in reply.tokens], jax.nn.log_softmax(logits).max(-1), atol=tolerance
        )


@pytest.mark.parametrize("name", KINDS)
def test_greedy_tokens_are_transformers_in_a_crowd_alone_shared_preempted_and_with_drafts(name, tmp_path):
    (theirs, model, arrays), requests = opened(name, tmp_path), mixed(16)
    transpose_kernels(model, transposed := dict(arrays))
    plain = scheduler(model, transposed, 4, tokens=LENGTH)
    together = list(plain.run(requests))
    assert_greedy(theirs, together)
    assert [next(plain.run([request])).ids for request in requests[:4]] == ids_of(together[:4])

    start = list(range(5, 46))
    alike = list(plain.run(GenerationRequest([*start, 50 + n, n], 20) for n in range(4)))
    assert [reply.shared_tokens for reply in alike] == [0, 41, 41, 41]
    assert sum(reply.preemptions for reply in alike) > 0
    (next_turn,) = plain.run([GenerationRequest([*alike[3].request.prompt, *alike[3].ids, 7], 5)])
    assert next_turn.shared_tokens == 62
    assert_greedy(theirs, [*alike, next_turn])

    drafted = list(scheduler(model, arrays, 4, disturbed(arrays), tokens=LENGTH).run(requests))
    assert ids_of(drafted) == ids_of(together)
    assert 0 < sum(x.accepted_tokens for x in drafted) < sum(x.drafted_tokens for x in drafted)


def test_sampled_tokens_depend_on_the_seed_and_not_on_neighbours_or_drafts(llama):
    _, model, arrays = llama
    kinds = [Sampling(), Sampling(1.5), Sampling(2, top_k=5), Sampling(1, top_p=0.8, repetition_penalty=1.5)]
    requests = [replace(each, sampling=kinds[n % 4], seed=n) for n, each in enumerate(mixed(12))]
    plain = scheduler(model, arrays, 4)
    together = ids_of(plain.run(requests))
    assert [next(plain.run([request])).ids for request in requests] == together
    assert ids_of(scheduler(model, arrays, 4, disturbed(arrays)).run(requests)) == together
    reseeded = ids_of(plain.run(replace(each, seed=99) for each in requests))
    assert reseeded[::4] == together[::4] and reseeded[1::4] != together[1::4]


@pytest.mark.slow
def test_the_models_own_further_token_layer_drafts():
    kind, settings = CONFIGS["deepseek_v3"]
    save_reference((kind, settings | {"num_hidden_layers": 1, "first_k_dense_replace": 0}), "start")
    write_jsonl("data.jsonl", [{"input_ids": [(5 * n + first) % 40 for n in range(33)]} for first in range(40)])
    job = ("dataset_path=data.jsonl", "max_target_length=32", "global_batch_size=8", "learning_rate=0.02", "steps=60")
    maxdeck("train", "load_parameters_path=start", "mtp_num_layers=1", "num_epoch=20", *job, "run_name=r")
    write_jsonl("in.jsonl", [{"input_ids": ids} for ids in ([3, 8], [1, 6, 11, 16, 21], [70, 2, 55])])
    command = ("generate", "r", "--input", "in.jsonl", "--max-new-tokens", 20, "--json", "ici_fsdp_parallelism=-1")
    drafted = maxdeck(*command, "num_speculative_tokens=2")
    assert drafted.rows() == maxdeck(*command).rows()
    accepted, _, total = drafted.err.partition("accepted ")[2].split()[:3]
    assert int(total) / 2 < int(accepted) <= int(total)
    assert "needs draft_model_path" in refused("generate", "start", *command[2:], "num_speculative_tokens=2")


def test_a_sharded_cache(tmp_path):
    theirs, model, arrays = opened("llama3", tmp_path, fsdp=2, tensor=2)
    sharded = scheduler(model, arrays, 4)
    assert_greedy(theirs, list(sharded.run(mixed(8))))
    largest = max(jax.tree.leaves(sharded.slots.caches), key=jnp.size)
    assert largest.addressable_shards[0].data.size == largest.size // 4


def test_an_int8_cache_is_smaller_and_nearly_the_same(llama):
    slots = [Slots(*llama[1:], 1, LENGTH, in_int8=in_int8) for in_int8 in (True, False)]
    rounded, exact = (np.asarray(each.append({0: list(range(32))}).hidden) for each in slots)
    assert_close(rounded, exact, 0.05)
    small, large = (sum(x.nbytes for x in jax.tree.leaves(each.caches)) for each in slots)
    assert small < large / 3 and not np.array_equal(rounded, exact)


def test_scores_of_the_prompt_and_the_likeliest_tokens(llama):
    theirs, model, arrays = llama
    prompt, running = mixed(1)[0].prompt, scheduler(model, arrays, 4)
    whole, end = running.run(
        [GenerationRequest(prompt, 2, scored_from=1, top_logprobs=3), GenerationRequest(prompt, 0, scored_from=40)]
    )
    expected = np.asarray(jax.nn.log_softmax(reference.logits(theirs, np.array([prompt + whole.ids]))[0]))
    for scored, token, row in zip(whole.prompt_tokens + whole.tokens, prompt[1:] + whole.ids, expected, strict=False):
        assert (scored.token, scored.is_likeliest) == (token, token == row.argmax())
        assert [token for token, _ in scored.top] == row.argsort()[:-4:-1].tolist()
        np.testing.assert_allclose([scored.logprob, scored.top[2][1]], [row[token], np.sort(row)[-3]], atol=1e-4)
    assert len(whole.prompt_tokens) == len(prompt) - 1 and not end.tokens
    assert_close([x.logprob for x in end.prompt_tokens], [x.logprob for x in whole.prompt_tokens[39:]], 1e-5)


def test_a_request_ends_at_its_stop_or_when_cancelled_and_frees_its_slot(llama):
    running, request = scheduler(*llama[1:], 1, tokenizer=ByteTokenizer()), GenerationRequest([40, 41], 20, Sampling(3))
    (whole,) = running.run([request])
    (by_id,) = running.run([replace(request, stop_ids=[whole.ids[5]])])
    (by_text,) = running.run([replace(request, stop_strings=["no such", whole.text[7:10]])])
    assert (by_id.ids, by_id.finish_reason) == (whole.ids[: whole.ids.index(whole.ids[5]) + 1], "stop")
    assert (by_text.text, by_text.finish_reason, whole.finish_reason) == (whole.text[:7], "stop", "length")
    first, second = running.submit(request), running.submit(request)
    running.step()
    running.cancel(first)
    while running.is_busy:
        running.step()
    assert first.finish_reason == "cancelled" and len(first.ids) < 20 and second.ids == whole.ids


def controls(settings, position=0):
    rows = np.arange(len(settings), dtype=np.uint32)
    stacked = jax.tree.map(lambda *values: np.array(values, np.float32), *settings)
    return SamplingInputs(stacked, 0 * rows, rows, np.full(len(rows), position), np.full(len(rows), -1))


def test_filters_keep_what_transformers_keeps():
    settings = [Sampling(t, k, p, m) for t in (0.5, 2) for k in (0, 1, 7, 900) for p in (1, 0.7, 0) for m in (0, 0.2)]
    logits = 3 * normal(0, (len(settings), 200))[0]
    kept = np.isfinite(sampler.filtered_by_row(logits, controls(settings).sampling))
    for row, (each, ours) in enumerate(zip(settings, kept, strict=True)):
        steps = [
            transformers.TemperatureLogitsWarper(float(each.temperature)),
            transformers.TopKLogitsWarper(each.top_k or 200),
            transformers.TopPLogitsWarper(each.top_p),
            transformers.MinPLogitsWarper(each.min_p),
        ]
        theirs = transformers.LogitsProcessorList(steps)(None, torch.tensor(np.array(logits[row : row + 1])))[0]
        assert ours.tolist() == theirs.isfinite().tolist() == np.isfinite(sampler.filtered(logits[row], each)).tolist()


def test_draws_follow_the_probabilities_and_equal_the_plain_forms():
    logits, settings = jnp.tile(jnp.log(jnp.array([0.5, 0.3, 0.15, 0.05])), (4000, 1)), Sampling(0.5, top_k=3)
    given = controls([settings] * 4000, position=7)
    tokens = sampler.choose(logits, given, None, 0).tokens
    np.testing.assert_allclose(np.bincount(tokens) / 4000, np.array([0.25, 0.09, 0.0225]) / 0.3625, atol=0.02)
    np.testing.assert_array_equal(tokens, sampler.sample(logits, np.uint32(0), *given[2:4], settings))


def test_draws_follow_the_probabilities_across_groups_of_tokens():
    probabilities = np.zeros(600)
    probabilities[[0, 255, 256, 300, 512, 599]] = 0.3, 0.1, 0.05, 0.25, 0.1, 0.2
    logits = jnp.tile(jnp.log(probabilities), (4000, 1))
    tokens = sampler.choose(logits, controls([Sampling(1.0)] * 4000, position=7), None, 0).tokens
    assert probabilities[tokens].all()
    np.testing.assert_allclose(np.bincount(tokens) / 4000, probabilities, atol=0.02)


def test_penalties_are_transformers_and_openais():
    (logits,), seen = normal(0, (1, 9)), [1, 2, 2, 3, 3, 3, 8]
    settings = Sampling(repetition_penalty=1.7, frequency_penalty=0.3, presence_penalty=0.2)
    ours = sampler.penalized(logits, controls([settings], position=6), History(jnp.array([seen]), jnp.array([2])))
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.7)(
        torch.tensor([seen[:6]]), torch.tensor(np.array(logits))
    )
    assert_close(ours, theirs.numpy() - np.array([0, 0, 0.3 + 0.2, 3 * 0.3 + 0.2, 0, 0, 0, 0, 0]), 1e-6)


def pieces_tokenizer(folder):
    """As Llama 2's: it drops the first space, and spells rare characters in bytes."""
    known = ["▁", *"Tokynaveist,'?", "▁T", "▁n", "▁i", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(known)}, [("▁", x) for x in "Tni"], byte_fallback=True)
    inner, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    return HuggingFaceTokenizer(folder)


@pytest.mark.parametrize("make", [lambda _: ByteTokenizer(), pieces_tokenizer], ids=["bytes", "pieces"])
def test_text_in_pieces_equals_text_decoded_whole(make, tmp_path):
    tokenizer = make(tmp_path)
    ids = tokenizer.encode(WORDS)
    for cut in (cut for cut in range(1, len(ids)) if WORDS.startswith(tokenizer.decode(ids[:cut]))):
        stream, new, start = Detokenizer(tokenizer, ids[:cut]), ids[cut:], len(tokenizer.decode(ids[:cut]))
        for count, token in enumerate(new, 1):
            before = stream.text
            stream.add(token, is_last=count == len(new))
            assert stream.text.startswith(before) and "\ufffd" not in stream.text
        assert stream.text == WORDS[start:] == tokenizer.decode(ids)[start:]
    assert b"".join(map(tokenizer.token_bytes, ids)).decode().lstrip() == WORDS


def test_any_bytes_stream_as_they_decode_and_a_stop_string_never_shows():
    tokenizer, random = ByteTokenizer(), np.random.default_rng(0)
    for _ in range(300):
        ids, stream = random.choice([*"ab東🙂".encode(), 257], 14).tolist(), Detokenizer(tokenizer, [65], ["ab", "b東"])
        for count, token in enumerate(ids, 1):
            if not stream.has_stopped:
                stream.add(token, is_last=count == len(ids))
        assert stream.text == tokenizer.decode(ids).partition("ab")[0].partition("b東")[0]
