"""MaxText's checkpoints, in and out. test_maxtext_peer.py does the same with MaxText itself."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import yaml
from references import CONFIGS, save_reference, stored_bits, their_logprobs

from maxdeck.engine.checkpoints import chunks
from maxdeck.engine.checkpoints.export import orbax_item
from maxdeck.engine.checkpoints.native import GroupReader
from maxdeck.engine.checkpoints.reader import TensorInfo
from maxdeck.engine.checkpoints.safetensors import header_bytes
from maxdeck.engine.config.architecture import llama_3_1_scaling, presets
from maxdeck.engine.formats.native import Checkpoint
from maxdeck.engine.formats.orbax import OrbaxItem
from maxtext_trees import maxtext_weights, restored, save_item, under
from support import TINY, logprobs, maxdeck, metrics, refused

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")
SIZES = CONFIGS["qwen3"][1] | {"tie_word_embeddings": False, "head_dim": 8, "rms_norm_eps": 1e-5}
LLAMA, ITEMS = ("llama", SIZES), "run/checkpoints/7/items"
SHAPE = ["base_emb_dim=32", "base_mlp_dim=48", "base_num_decoder_layers=3", "base_num_query_heads=4"]
SHAPE += ["base_num_kv_heads=2", "head_dim=8", "vocab_size=96"]
RANDOM_KEYS = {"decoder.layers.rngs.dropout.key": np.ones((3, 2), np.uint32)}


def full_state(weights, mu, nu, chain="0."):
    moments = under(f"opt_state.{chain}mu.params.", mu) | under(f"opt_state.{chain}nu.params.", nu)
    counters = {f"opt_state.{chain}count": np.int32(8), "step": np.int32(8)}
    return under("params.params.", weights) | moments | counters | under("nnx_aux.model.", RANDOM_KEYS)


TREES = {
    "full state": lambda w: save_item(ITEMS, full_state(w, w, w)),
    "on four devices": lambda w: save_item(ITEMS, under("params.params.", w), devices=4),
    "values alone, in plain files": lambda w: save_item(ITEMS, under("", w, ".value"), use_ocdbt=False),
    "after SFT": lambda w: save_item(
        ITEMS[:-5] + "model_params", under("", w | RANDOM_KEYS, ".value"), use_zarr3=False
    ),
}


@pytest.mark.parametrize("scanned", [True, False], ids=["scanned", "unscanned"])
@pytest.mark.parametrize("save", TREES.values(), ids=TREES)
def test_each_tree_loads(save, scanned):
    model = save_reference(LLAMA, "model")
    save(maxtext_weights(model, scanned=scanned))
    mesh = ["simulate_devices=4", "ici_tensor_parallelism=2", f"scan_layers={not scanned}"]
    np.testing.assert_allclose(logprobs("run", "decoder_block=llama2", *mesh), their_logprobs(model), atol=1e-4)
    (item,) = Path("run/checkpoints/7").iterdir()
    for path in ("run", "run/checkpoints", "run/checkpoints/7/", item):
        listed = maxdeck("inspect", path, "--json").rows()[0]
        assert [listed[key] for key in ("format", "family", "step")] == ["maxtext", "llama2", 7]
        assert listed["total_parameters"] == model.num_parameters()


def test_llama_3_1_is_interleaved_and_3_3_is_not():
    scaled = {"rope_parameters": llama_3_1_scaling() | {"rope_theta": 5e5}, "max_position_embeddings": 131072}
    model = save_reference(("llama", SIZES | scaled), "model")
    save_item(ITEMS, under("params.params.", maxtext_weights(model, interleaves=True)))
    expected = their_logprobs(model)
    np.testing.assert_allclose(logprobs("run", "model_name=llama3.1-8b", *SHAPE), expected, atol=1e-4)
    np.testing.assert_allclose(logprobs("run", "rope_type=llama3.1", "rope_max_timescale=5e5"), expected, atol=1e-4)
    plain = logprobs("run", "model_name=llama3-8b", *SHAPE)
    assert np.abs(plain - expected).max() > 0.1 and logprobs("run", "model_name=llama3.3-70b", *SHAPE) == plain
    assert "Say how run was run" in refused("convert", "run", "out", "--to", "hf", "model_name=model")


def test_a_tied_head_is_divided_unless_the_run_said_not():
    model = save_reference(("qwen3", SIZES | {"tie_word_embeddings": True}), "model")
    save_item(ITEMS, under("params.params.", maxtext_weights(model, folds_query=False)))
    expected = their_logprobs(model)
    np.testing.assert_allclose(
        logprobs("run", "decoder_block=qwen3", "normalize_embedding_logits=false"), expected, atol=1e-4
    )
    model.model.norm.weight.data /= math.sqrt(32)
    assert (
        "normalize_embedding_logits=true" in maxdeck("convert", "run", "out", "decoder_block=qwen3", "--to", "hf").err
    )
    np.testing.assert_allclose(their_logprobs("out"), their_logprobs(model), atol=1e-4)


def headers_alone(preset, folder, monkeypatch):
    """A checkpoint of any size in a few kilobytes: a sparse file, converted with its chunks left out."""
    from references import torch, transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**preset))
    tensors = {name: TensorInfo(tuple(x.shape), "bfloat16") for name, x in model.named_parameters()}
    model.config.save_pretrained("sparse")
    with Path("sparse/model.safetensors").open("wb") as file:
        file.truncate(file.write(header_bytes(tensors)) + sum(info.bytes for info in tensors.values()))
    monkeypatch.setattr(orbax_item, "blocks", lambda shape: ())
    monkeypatch.setattr("maxdeck.engine.convert.convert.require_disk_space", lambda *_: None)
    maxdeck("convert", "sparse", folder, "--to", "maxtext")
    Path(folder, "maxtext.yml").unlink()


def test_maxtexts_default_shape(monkeypatch):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16, "head_dim": 128}
    headers_alone({"model_type": "llama", "intermediate_size": 7168, "vocab_size": 32000, **sizes}, "run", monkeypatch)
    for model in ("sparse", "run"):
        lines = maxdeck("inspect", model, "--flat").out.splitlines()
        assert lines[0] == "Total Parameters: 1104218112 (~1.10 B)"
    assert "key: params.params.decoder.layers.mlp.wi_0.kernel | shape: (2048, 16, 7168)" in lines
    assert maxdeck("config", "show", "base.yml", "load_parameters_path=run", "--json").rows()[0]["base_mlp_dim"] == 7168


def test_a_missing_or_wrong_shape_is_answered_with_the_presets_that_fit(monkeypatch):
    headers_alone(presets()["llama3-8b"], "run", monkeypatch)
    for keys in (
        [],
        ["model_name=llama2-7b"],
        ["model_name=qwen3-8b"],
        ["decoder_block=llama2"],
        ["rope_max_timescale=5e5"],
    ):
        assert "fit: model_name=llama3-8b, model_name=llama3.1-8b. " in refused(
            "generate", "run", "--prompt", "a", *keys
        )
    assert maxdeck("inspect", "run", "--json").rows()[0]["presets_that_fit"] == ["llama3-8b", "llama3.1-8b"]
    shutil.rmtree("run")
    save_item(ITEMS, under("params.params.", maxtext_weights(save_reference(LLAMA, "model"))))
    assert "No preset fits. Give decoder_block=llama2" in refused("convert", "run", "out", "--to", "hf")
    assert "head_dim is 8 there and 4 here" in refused("convert", "run", "out", "--to", "hf", "head_dim=4")


def test_an_unfinished_step_is_passed_over():
    save_item(ITEMS, under("params.params.", maxtext_weights(save_reference(LLAMA, "model"))))
    Path("run/checkpoints/7/commit_success.txt").touch()
    for name in ("9", "11.orbax-checkpoint-tmp"):
        shutil.copytree(
            "run/checkpoints/7", f"run/checkpoints/{name}", ignore=shutil.ignore_patterns("commit_success.txt")
        )
    assert maxdeck("inspect", "run", "--json").rows()[0]["step"] == 7
    shutil.copytree("run/checkpoints/7", "run/checkpoints/10")
    assert "run has 2" in refused("convert", "run", "out", "--to", "hf", "--average-last", 3)
    assert "never finished" in refused("inspect", "run/checkpoints/11.orbax-checkpoint-tmp/items")


@pytest.mark.parametrize("is_pax", [False, True])
def test_moments_are_those_that_our_own_gradients_would_have_left(is_pax):
    """Autodiff gives the gradients on MaxText's side of the folded constant, and Optax the moments on each side."""
    model = save_reference(LLAMA, "model")
    weights, query = maxtext_weights(model), "decoder.layers.self_attention.query.kernel"

    def loss(ours, step):
        return jax.numpy.sin(ours * (step + 1)).sum()

    def moments(function, x):
        adam = optax.scale_by_adam(0.8, 0.95)
        state = adam.init(x)
        for step in range(8):
            _, state = adam.update(jax.grad(function)(x, step), state)
        return np.asarray(state.mu), np.asarray(state.nu)

    mu, nu = moments(lambda theirs, step: loss(theirs * 8**0.5, step), weights[query])
    if is_pax:
        mu, nu = mu / (1 - 0.8**8), nu / (1 - 0.95**8)
    squares = jax.tree.map(np.square, weights)
    save_item(ITEMS, full_state(weights, weights | {query: mu}, squares | {query: nu}, "" if is_pax else "0."))
    keys = ["decoder_block=llama2", "adam_b1=0.8"]
    maxdeck("convert", "run", "ours", "--to", "maxdeck", *keys)
    for slot, expected in zip(("mu", "nu"), moments(loss, weights[query] * 8**0.5), strict=True):
        found = GroupReader(Checkpoint(Path("ours")), f"optimizer.{slot}").read("layers.1.attention.q.kernel")
        np.testing.assert_allclose(found, expected[:, 1], rtol=1e-3, atol=1e-4)
    job = [
        "train",
        "base.yml",
        "dataset_type=synthetic",
        "max_target_length=16",
        "steps=11",
        "learning_rate=0.01",
        *keys,
    ]
    for source in ("run", "ours"):
        maxdeck(*job, f"load_full_state_path={source}", f"run_name=from-{source}")
    assert metrics("from-run", "step") == [8, 9, 10] and metrics("from-run") == metrics("from-ours")
    shutil.rmtree("run")
    maxdeck(*job, "load_full_state_path=run", "run_name=from-run", "steps=12")


@pytest.mark.parametrize("scanned", [True, False], ids=["scanned", "unscanned"])
def test_orbax_reads_what_we_write(scanned, small_blocks):
    model = save_reference(LLAMA, "model")
    facts = maxdeck("convert", "model", "out", "--to", "maxtext", f"scan_layers={scanned}", "--json").rows()[0]
    found, expected = restored("out/0/items"), under("params.params.", maxtext_weights(model, scanned=scanned))
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)
    assert {*SHAPE, f"scan_layers={json.dumps(scanned)}"} < set(facts["maxtext_overrides"])
    assert yaml.safe_load(Path("out/maxtext.yml").read_text())["mlp_activations"] == ["silu", "linear"]


def test_an_nnx_tree_has_the_values_alone():
    model = save_reference(LLAMA, "model")
    maxdeck("convert", "model", "out", "--to", "maxtext", "--nnx")
    found, expected = restored("out/0/items"), under("", maxtext_weights(model), ".value")
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)
    assert "goes with --to maxtext" in refused("convert", "model", "other", "--to", "hf", "--nnx")


def test_a_run_goes_to_maxtext_and_continues_from_there():
    job = ["train", *TINY, "dataset_type=synthetic", "steps=6", "checkpoint_period=2"]
    maxdeck(*job, "run_name=r")
    maxdeck("convert", "runs/r/checkpoints/2", "out", "--to", "maxtext")
    assert restored("out/2/items")["step"] == restored("out/2/items")["opt_state.0.count"] == 3
    maxdeck(*job, "run_name=next", "load_full_state_path=out")
    np.testing.assert_allclose(metrics("next"), metrics("r")[3:], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "what"), [("llama3", "rotary scaling"), ("llama-biased", "biases"), ("qwen3-windowed", "sliding windows")]
)
def test_what_maxtext_would_misread_is_refused(name, what):
    save_reference(name, "model")
    assert what in refused("convert", "model", "out", "--to", "maxtext")


@pytest.mark.parametrize("memory", [0, 2**20], ids=["through a disk", "in memory"])
def test_a_chunk_that_spans_the_layers_is_decoded_once(memory, monkeypatch):
    array = np.arange(12 * 5 * 14, dtype=np.float32).reshape(12, 5, 14)
    save_item("item", {"x": array}, devices=4)
    spilled, spill = Counter(), chunks._spill
    monkeypatch.setattr(chunks, "_TILE_ELEMENTS", 8)
    monkeypatch.setattr(chunks, "_spill", lambda *given: spilled.update([given[1][0].start]) or spill(*given))
    reader, item = chunks.ChunkReader(memory), OrbaxItem(Path("item"))
    for rows in (slice(1, 5), slice(None)):
        for layer in range(5):
            np.testing.assert_array_equal(reader.read(item, "x", (rows,), 1, layer), array[rows, layer])
        assert spilled == dict.fromkeys(range(0, rows.stop or 12, 3) if not memory else (), 1)
    shutil.rmtree("item")
    np.testing.assert_array_equal(reader.read(item, "x", (), 1, 2), array[:, 2])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v3", {"attention_bias": False}),
        ("deepseek_v4", {"rope_scaling": None, "num_hidden_layers": 2, "compress_ratios": [128, 4]}),
    ],
)
def test_buffers_are_found_beside_the_parameters_and_a_norms_scale_is_multiplied_in(name, changes):
    save_reference((name, CONFIGS[name][1] | changes), "model")
    maxdeck("convert", "model", "out", "--to", "maxtext")
    leaves = restored("out/0/items")
    buffers = {key.split(".", 2)[2]: x for key, x in leaves.items() if not key.startswith("params.params.")}
    weights = {key.split(".", 2)[2]: x for key, x in leaves.items() if key.split(".", 2)[2] not in buffers}
    assert buffers and all(x.dtype == np.float32 for x in buffers.values())
    for key in [key for key in weights if key.endswith("mhc_norm.scale")]:
        weights[key] = scale = weights[key] * 2.0 ** (np.arange(len(weights[key]), dtype=np.float32) % 3)
        for part in ("pre", "post", "res"):
            weights[key.replace("mhc_norm.scale", f"{part}_alpha")] /= scale[:, None]
    save_item("out/7/items", under("params.params.", weights) | under("nnx_aux.model.", buffers | RANDOM_KEYS))
    shutil.rmtree("out/0")
    maxdeck("convert", "out", "back", "--to", "hf")
    assert stored_bits("back") == stored_bits("model")
