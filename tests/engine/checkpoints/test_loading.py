"""Hugging Face folders as they are found in the wild, whole and broken."""

import json
from pathlib import Path

import numpy as np
import pytest
from references import load, save_reference
from safetensors.numpy import load_file, save_file

from maxdeck.engine import notices
from maxdeck.engine.layers.state import array_specs, canonical_arrays
from maxdeck.engine.storage.download_progress import progress_of
from support import build, maxdeck, refused, write_jsonl

WEIGHTS, CONFIG = "model/model.safetensors", Path("model/config.json")


def loaded(**options):
    _, model, arrays = load("model", build(**options))
    return canonical_arrays(array_specs(model), arrays)


def edit_weights(change):
    save_file(change(load_file(WEIGHTS)), WEIGHTS)


def edit_config(**changes):
    CONFIG.write_text(json.dumps(json.loads(CONFIG.read_text()) | changes))


def score_arguments():
    return "score", "model", "--json", "--input", write_jsonl("in.jsonl", [{"input_ids": list(range(40))}])


EMBEDDING = "model.embed_tokens.weight"
SPELLINGS = {
    "tied under the head's name": ("llama3", lambda t: {"lm_head.weight": t.pop(EMBEDDING)} | t),
    "tied under both names": ("llama3", lambda t: t | {"lm_head.weight": t[EMBEDDING].copy()}),
    "stored rotary frequencies": ("llama2", lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}),
    "no prefix, and masks": (
        "gpt2",
        lambda t: {k.removeprefix("transformer."): v for k, v in t.items()} | {"h.0.attn.bias": np.ones((4, 4), bool)},
    ),
}


@pytest.mark.parametrize(("name", "change"), SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_load_the_same(name, change):
    save_reference(name, "model")
    expected = loaded()
    edit_weights(change)
    np.testing.assert_equal(loaded(), expected)


def test_sharded_files_load_into_shards_of_the_weight_dtype():
    save_reference("gpt2", "model")
    expected = loaded()
    Path(WEIGHTS).unlink()
    save_reference("gpt2", "model", max_shard_size="40KB")
    assert len(list(Path("model").glob("*.safetensors"))) > 2
    _, model, arrays = load("model", build(data=2, fsdp=2, tensor=2, scan_layers=True, weight_dtype="bfloat16"))
    assert arrays["layers.0-2.mlp.up.kernel"].addressable_shards[0].data.shape == (3, 16, 64)
    for name, array in canonical_arrays(array_specs(model), arrays).items():
        assert array.dtype == "bfloat16"
        np.testing.assert_array_equal(array, expected[name].astype(array.dtype))


def test_the_rotary_spelling_of_transformers_4():
    save_reference("llama3", "model")
    expected = maxdeck(*score_arguments()).rows()
    rope = json.loads(CONFIG.read_text())["rope_parameters"]
    edit_config(rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope)
    assert maxdeck(*score_arguments()).rows() == expected


UP = "model.layers.1.mlp.up_proj.weight"
FAULTS = {
    "missing": ("llama2", lambda t: {k: v for k, v in t.items() if k != UP}, UP),
    "unexplained": ("llama2", lambda t: t | {"model.layers.7.surprise": np.ones(2)}, "model.layers.7.surprise"),
    "transposed": ("llama2", lambda t: t | {UP: t[UP].T.copy()}, f"{UP} has the shape (32, 48) where (48, 32)"),
    "quantized": ("llama2", lambda t: t | {UP: t[UP].astype(np.int8)}, f"{UP} is stored as int8"),
    "only a head": ("llama2", lambda t: {k: v for k, v in t.items() if k != EMBEDDING}, EMBEDDING),
    "tied but different": ("llama3", lambda t: t | {"lm_head.weight": t[EMBEDDING] + 1}, "lm_head.weight differs"),
}


@pytest.mark.parametrize(("name", "change", "message"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_tensor_is_named(name, change, message):
    save_reference(name, "model")
    edit_weights(change)
    assert message in refused(*score_arguments())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn' needs a positive factor"),
        ({"hidden_act": "mish"}, "'mish' is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized with gptq"),
        ({"model_type": "rwkv"}, "'rwkv', is not supported"),
        ({"hidden_size": "wide"}, "should be a valid integer"),
        ({"num_hidden_layers": None}, "has no num_hidden_layers"),
    ],
)
def test_a_config_that_is_not_built_is_refused_by_name(changes, message):
    save_reference("llama2", "model")
    edit_config(**changes)
    assert message in refused(*score_arguments())


def test_an_unknown_config_key_gets_a_notice():
    save_reference("llama2", "model")
    assert not maxdeck(*score_arguments()).err
    edit_config(secret_sauce=2)
    assert "secret_sauce" in maxdeck(*score_arguments()).err


def test_broken_files():
    save_reference("llama2", "model")
    Path(WEIGHTS).write_bytes(Path(WEIGHTS).read_bytes()[:-100])
    assert "cut short" in refused(*score_arguments())
    Path(WEIGHTS).rename("model/pytorch_model.bin")
    assert "Pickled" in refused(*score_arguments())
    index = Path("model/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {UP: "../elsewhere.safetensors"}}))
    assert "in its own folder" in refused(*score_arguments())
    index.write_text(json.dumps({"weight_map": {UP: "part-2.safetensors"}}))
    assert "lacks part-2.safetensors" in refused(*score_arguments())


def test_a_large_download_is_told_of_and_the_clients_bars_stay_hidden(capsys):
    with notices.listening((told := []).append):
        for total in (10**6, 10**9):
            with progress_of("owner/model") as bar, bar(total=total, unit="B", mininterval=0) as shown:
                shown.update(total // 4)
    assert told == ["Downloading owner/model, in MB: 250 of 1,000."] and capsys.readouterr() == ("", "")
