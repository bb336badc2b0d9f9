"""Published weights from the Hugging Face hub, against transformers. Needs the network, and about 1 GB."""

import pydoc_data.topics
from pathlib import Path

import numpy as np
import pytest
from references import torch, transformers

from support import ONLINE, in_a_process, maxdeck, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.hub]
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a small village by the sea, there lived",
]


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", pytest.param("openai-community/gpt2", marks=pytest.mark.promise)]
)
def test_greedy_tokens_and_log_probabilities(name):
    write_jsonl("in.jsonl", ({"text": text} for text in TEXTS))
    common = [name, "--input", "in.jsonl", "--json", "dtype=float32"]
    generated = in_a_process("generate", *common, "--max-new-tokens", 40, env=ONLINE).rows()
    scored = in_a_process("score", *common, env=ONLINE).rows()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for text, output, scores in zip(TEXTS, generated, scored, strict=True):
        ids = tokenizer(text, return_tensors="pt").input_ids
        assert (
            output["output_ids"]
            == reference.generate(ids, max_new_tokens=40, do_sample=False)[0, ids.shape[1] :].tolist()
        )
        expected = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].detach()
        print(name, np.abs(np.array(scores["token_logprobs"]) - expected.numpy()).max())
        np.testing.assert_allclose(scores["token_logprobs"], expected, atol=1e-3)


def test_a_request_gets_the_same_tokens_alone_in_a_crowd_and_with_drafts():
    name, draw, text = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        np.random.default_rng(0),
        pydoc_data.topics.topics["types"],
    )
    texts = [text[start : start + draw.integers(10, 500)] for start in range(0, 32 * 500, 500)]
    write_jsonl("in.jsonl", ({"text": text} for text in texts))
    command = ["generate", name, "--input", "in.jsonl", "--json", "--max-new-tokens", 12, "dtype=float32"]
    together, alone, drafted = (
        [row["output_ids"] for row in in_a_process(*command, *keys, env=ONLINE).rows()]
        for keys in ([], ["decode_slots=1"], ["decode_slots=4", "draft_model_path=HuggingFaceTB/SmolLM2-135M"])
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    expected = [reference.generate(x, max_new_tokens=12, do_sample=False)[0, x.shape[1] :].tolist() for x in prompts]
    assert together == alone == drafted == expected


def test_fine_tuning_gpt2_with_only_the_defaults():
    text = "\n".join(pydoc_data.topics.topics.values())
    Path("some.txt").write_text(text[:50_000])
    (run,) = in_a_process(
        "train", "load_parameters_path=openai-community/gpt2", "dataset_path=some.txt", "--json", env=ONLINE
    ).rows()
    before, after = (row["loss"] for row in maxdeck("runs", "metrics", run["path"], "--evals", "--json").rows())
    assert after < before - 0.1

    def unseen_text_loss(model):
        return -np.mean(
            in_a_process("score", model, "--text", text[90_000:92_000], "--json", env=ONLINE).rows()[0][
                "token_logprobs"
            ]
        )

    assert unseen_text_loss(run["path"]) < unseen_text_loss("openai-community/gpt2") - 0.1
    assert in_a_process("generate", run["path"], "--prompt", "The", "--json").rows()[0]["text"]
