"""Inference on two hosts, judged by transformers."""

import json

import numpy as np
import pytest
from references import save_reference, their_logprobs

from maxdeck.engine.config.architecture import tiny_configs
from maxdeck.engine.verify import conformance, reference
from processes import free_port, place, started
from support import IDS, write_jsonl

KINDS = [pytest.param(name, marks=() if name == "llama3" else pytest.mark.slow) for name in tiny_configs()]


def on_two_hosts(*arguments, second=()):
    """Returns each host's exit code, output and errors."""
    port = free_port()
    with started(*arguments, *place(0, port)) as zero, started(*arguments, *second, *place(1, port)) as one:
        outputs = [host.communicate(timeout=300) for host in (zero, one)]
        return [(host.returncode, *output) for host, output in zip((zero, one), outputs, strict=True)]


@pytest.mark.parametrize("name", KINDS)
def test_greedy_tokens_are_transformers_on_two_hosts(name, tmp_path):
    theirs = conformance.ConformanceCase(tiny_configs()[name], tmp_path).theirs
    prompts = [[5, 9, 11], [7, 8, 4, 3], [6, 5]]
    write_jsonl("in.jsonl", [{"input_ids": ids} for ids in prompts])
    options = "--input", "in.jsonl", "--max-new-tokens", "8", "--ignore-eos", "--json"
    first, second = on_two_hosts("generate", str(tmp_path / "model"), *options)
    assert (first[0], *second[:2]) == (0, 0, ""), first[2] + second[2]
    for prompt, line in zip(prompts, first[1].splitlines(), strict=True):
        ids = json.loads(line)["output_ids"]
        assert ids == reference.logits(theirs, np.array([prompt + ids[:-1]]))[0, -8:].argmax(-1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--top-logprobs", "2", "ici_fsdp_parallelism=2")])
def test_scores_on_two_hosts(options):
    theirs = save_reference("llama3", "model")
    write_jsonl("in.jsonl", [{"input_ids": IDS}])
    first, second = on_two_hosts("score", "model", "--input", "in.jsonl", "--json", *options)
    assert (first[0], *second[:2]) == (0, 0, ""), first[2] + second[2]
    np.testing.assert_allclose(json.loads(first[1])["token_logprobs"], their_logprobs(theirs), atol=1e-4)


@pytest.mark.slow
def test_perplexity_on_two_hosts():
    theirs = save_reference("llama3", "model")
    write_jsonl("in.jsonl", [{"text": IDS}])
    first, second = on_two_hosts("eval", "model", "--perplexity", "in.jsonl", "--json")
    assert (first[0], *second[:2]) == (0, 0, ""), first[2] + second[2]
    loss = json.loads(first[1])["results"]["in.jsonl"]["loss"]
    assert loss == pytest.approx(-np.mean(their_logprobs(theirs)), abs=1e-4)


def test_hosts_with_different_options_are_refused():
    save_reference("llama3", "model")
    write_jsonl("in.jsonl", [{"input_ids": IDS}])
    for code, _, errors in on_two_hosts("generate", "model", "--input", "in.jsonl", second=("--seed", "1")):
        assert code == 2 and "host1 got other input or options than host0" in errors
