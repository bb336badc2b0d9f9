"""Candidates' scores and top tokens equal those of transformers, with lm-evaluation-harness's token boundaries."""

import numpy as np
import pytest
import tokenizers
import transformers
from references import CONFIGS, save_chat_model, save_reference, torch

import maxdeck as api
from maxdeck.engine.infer.scheduler import Scheduler
from support import IDS, maxdeck, refused, sentences, write_jsonl


def save_word_model(folder, adds_bos=False):
    """A Llama whose tokens are words and parts of words, so that where a text is cut matters."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(sentences(200), vocab_size=290, special_tokens=["<s>"], show_progress=False)
    if adds_bos:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer, bos_token="<s>")
    model = save_reference(("llama", CONFIGS["llama2"][1] | {"vocab_size": 290}), folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def distributions(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def their_scores(model, context, ids):
    return distributions(model, context + ids)[range(len(context) - 1, len(context + ids) - 1), ids].numpy()


def assert_top(found, distribution, k):
    values, ids = distribution.topk(k)
    assert [token["id"] for token in found] == ids.tolist()
    np.testing.assert_allclose([token["logprob"] for token in found], values, atol=1e-4)


def test_rows_of_every_kind_give_the_reference():
    model, tokenizer = save_word_model("model")
    greedy = int(distributions(model, IDS)[-1].argmax())
    rows = [
        {"prompt": "the cat ", "candidates": ["sat on a mat", "today", "warm"]},
        {"prompt": IDS, "candidates": [[5, 6], [greedy]]},
        {"text": "the warm cat"},
        {"prompt": "on a", "candidates": []},
    ]
    command = ["score", "model", "--input", write_jsonl("in.jsonl", rows), "--top-logprobs", 3]
    words, tokens, text, ahead = maxdeck(*command, "--json").rows()

    context = tokenizer.encode("the cat")
    endings = [tokenizer.encode(f" {each}") for each in rows[0]["candidates"]]
    totals = torch.tensor([their_scores(model, context, ids).sum() for ids in endings])
    assert [each["index"] for each in words["candidates"]] == totals.argsort(descending=True).tolist()
    for each in words["candidates"]:
        index = each["index"]
        assert (each["candidate"], each["ids"]) == (rows[0]["candidates"][index], endings[index])
        np.testing.assert_allclose(each["token_logprobs"], their_scores(model, context, each["ids"]), atol=1e-4)
        assert each["logprob"] == pytest.approx(float(totals[index]), abs=1e-3)
        assert each["probability"] == pytest.approx(float(totals.softmax(0)[index]), rel=1e-3)
        assert_top(each["top_logprobs"][-1], distributions(model, context + each["ids"])[-2], 3)
    assert_top(words["next_tokens"], distributions(model, tokenizer.encode("the cat "))[-1], 3)

    assert [(each["ids"], each["is_greedy"]) for each in tokens["candidates"]] == [([greedy], True), ([5, 6], False)]

    ids = tokenizer.encode("the warm cat")
    np.testing.assert_allclose(text["token_logprobs"], their_scores(model, ids[:1], ids[1:]), atol=1e-4)
    assert [token["text"] for token in text["tokens"]] == [tokenizer.decode(token) for token in ids[1:]]
    for found, distribution in zip(
        [*text["top_logprobs"], text["next_tokens"]], distributions(model, ids), strict=True
    ):
        assert_top(found, distribution, 3)

    assert_top(ahead["next_tokens"], distributions(model, tokenizer.encode("on a"))[-1], 3)

    best = words["candidates"][0]
    line = f'1 1 {best["logprob"]:.4f} {best["probability"]:.4f} {len(best["ids"])} "{best["candidate"]}"'
    assert line in [" ".join(each.split()) for each in maxdeck(*command).out.splitlines()]


@pytest.mark.parametrize("name", ["llama3", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_the_prompt_is_read_once(name, monkeypatch):
    model = save_reference(name, "model")
    prompt = np.random.default_rng(0).integers(96, size=129).tolist()
    replies = []
    submit = Scheduler.submit
    monkeypatch.setattr(Scheduler, "submit", lambda *given: replies.append(submit(*given)) or replies[-1])
    ranked = api.load("model").rank(prompt, [[1], [2, 3], [4, 5, 6], [7]])
    assert [reply.shared_tokens for reply in replies] == [0, 128, 128, 128]
    tolerance = 1e-4 if name == "llama3" else 4e-4  # With and without its cache, their hybrid differs by 1.6e-4.
    for each in ranked:
        np.testing.assert_allclose(each.token_logprobs, their_scores(model, prompt, each.candidate), atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("adds_bos", [False, True])
def test_scores_equal_those_of_the_harness(adds_bos):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    save_word_model("model", adds_bos)
    theirs = harness.HFLM("model", device="cpu", dtype="float32")
    ours = api.load("model")
    for prompt, candidate in [("the cat", " sat"), ("the cat ", "sat on"), ("a mat\n\n", "today"), ("", "the cat")]:
        ((logprob, is_greedy),) = theirs.loglikelihood([Instance("loglikelihood", {}, (prompt, candidate), 0)])
        (found,) = ours.rank(prompt, [candidate])
        assert (found.logprob, found.is_greedy) == (pytest.approx(logprob, abs=1e-3), is_greedy)


@pytest.mark.slow
def test_a_token_across_the_boundary_is_scored_whole(caplog):
    model, tokenizer = save_word_model("model")
    assert len(tokenizer.encode(" today")) == 1
    ranked = api.load("model").rank("the cat to", ["day", " a"])
    assert "shares a token" in caplog.text
    context = tokenizer.encode("the cat")
    for each in ranked:
        assert tokenizer.decode(each.ids) == f" to{each.candidate}"
        np.testing.assert_allclose(each.token_logprobs, their_scores(model, context, each.ids), atol=1e-4)


@pytest.mark.slow
def test_a_chat_prompt_goes_through_the_template():
    model, tokenizer = save_chat_model("model")
    messages = [{"role": "user", "content": "Well?"}]
    context = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    (row,) = maxdeck("score", "model", "--chat", "--prompt", "Well?", "--candidate", "No", "--json").rows()
    expected = their_scores(model, context, tokenizer.encode("No", add_special_tokens=False))
    np.testing.assert_allclose(row["candidates"][0]["token_logprobs"], expected, atol=1e-4)
    loaded = api.load("model")
    theirs = distributions(model, context)
    assert_top([*map(vars, loaded.next_tokens(messages))], theirs[-1], 10)
    for found, distribution in zip(loaded.top_tokens(messages, 2), theirs[:-1], strict=True):
        assert_top([*map(vars, found)], distribution, 2)


def test_bad_input_is_refused_with_its_place():
    save_word_model("model")
    bad_rows = {
        "no prompt": {"text": "a", "candidates": ["b"]},
        "should be a list": {"prompt": "a", "candidates": "b,c"},
        'Write "4" for the text': {"prompt": "a", "candidates": [4]},
        "Candidate 2 should be": {"prompt": "a", "candidates": ["b", ""]},
        "outside the model's vocabulary": {"prompt": "a", "candidates": [[290]]},
        "prompt is empty": {"prompt": [], "candidates": ["b"]},
    }
    for cause, row in bad_rows.items():
        message = refused("score", "model", "--input", write_jsonl("in.jsonl", [{"text": "a"}, row]))
        assert cause in message and "line 2" in message
    assert "goes with --prompt" in refused("score", "model", "--text", "a", "--candidate", "b")
    assert "Give either" in refused("score", "model", "--text", "a", "--prompt", "b")
    assert "--chat needs" in refused("score", "model", "--text", "a", "--chat")
    assert "from 0 to 20" in refused("score", "model", "--text", "a", "--top-logprobs", 21)
