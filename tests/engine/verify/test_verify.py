"""`maxdeck verify` finds a mistake that is planted in a family's file or in its weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, save_reference
from safetensors.numpy import load_file, save_file

from support import maxdeck, refused

FAMILY = """
from dataclasses import replace
from maxdeck.engine.models.registry import built_in_families
from maxdeck.engine.verify.candidate_fixes import edited, field_of

def read(hf):
    shape, path = RIGHT.read(hf), {path!r}
    layers = list(shape.layers)
    layers[{layer}] = edited(layers[{layer}], path, ({change})(field_of(layers[{layer}], path)))
    return replace(shape, layers=tuple(layers))

RIGHT = built_in_families()[{family!r}]
FAMILY = replace(RIGHT, read=read)
"""
IN_THE_FILE = {
    "rotary layout": ("attention", "attention.rotary.interleaved", "lambda x: not x"),
    "norm's offset": ("attention input", "norm.offset", "lambda x: 1 - x"),
    "attention scale": ("attention", "attention.scale", "lambda x: 1.37 * x"),
    "window off by one": ("attention", "attention.window", "lambda x: x + 1"),
}


def swapped(tensors, prefix):
    gate, up = (f"{prefix}.mlp.{name}_proj.weight" for name in ("gate", "up"))
    return {gate: tensors[up], up: tensors[gate]}


def changed(name, change):
    return lambda tensors, prefix: {f"{prefix}.{name}": np.ascontiguousarray(change(tensors[f"{prefix}.{name}"]))}


def interleaved(tensors, prefix):
    names = (f"{prefix}.self_attn.{name}_proj.weight" for name in "qk")
    return {name: tensors[name].reshape(-1, 2, 8, 32).swapaxes(1, 2).reshape(-1, 32) for name in names}


IN_THE_WEIGHTS = {
    "a transpose, of attention.k.kernel": ("attention", changed("self_attn.k_proj.weight", np.transpose)),
    "a transpose, of mlp.down.kernel": ("mlp", changed("mlp.down_proj.weight", lambda x: x.T.reshape(x.shape))),
    "gate and up are swapped": ("mlp", swapped),
    "norm's offset": ("mlp input", changed("post_attention_layernorm.weight", lambda x: x - 1)),
    "rotary layout": ("attention", interleaved),
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


def planted_layer(seed, cause):
    return int(np.random.default_rng([seed, len(cause)]).integers(3))


def divergence(*arguments):
    result = maxdeck("verify", *arguments, "--json", code=1)
    found = json.loads(result.out)
    assert not found["matches"] and all(x["error"] <= x["limit"] for x in found["layers"][:-1])
    return found["divergence"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cause", IN_THE_FILE)
def test_a_mistake_in_the_family(cause, seed):
    (block, path, change), layer, name = (
        IN_THE_FILE[cause],
        planted_layer(seed, cause),
        ("mistral", "mixtral", "mistral")[seed],
    )
    save_reference(name, "model", seed)
    Path("wrong.py").write_text(FAMILY.format(family=name, layer=layer, path=path, change=change))
    found = divergence("model", "model_file=wrong.py")
    assert (found["layer"], found["block"]) == (layer, block) and cause in found["cause"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cause", IN_THE_WEIGHTS)
def test_a_mistake_in_the_weights(cause, seed):
    (block, change), layer = IN_THE_WEIGHTS[cause], planted_layer(seed, cause)
    save_reference("mistral", "original", seed)
    tensors = load_file(shutil.copytree("original", Path("model")) / "model.safetensors")
    save_file(tensors | change(tensors, f"model.layers.{layer}"), "model/model.safetensors")
    found = divergence("model", "--reference", "original")
    assert (found["layer"], found["block"]) == (layer, block) and cause in found["cause"]


@pytest.mark.parametrize(
    "name", [name if name == "gemma4-small" else pytest.param(name, marks=pytest.mark.slow) for name in CONFIGS]
)
def test_each_family_matches(name):
    save_reference(name, "model")
    assert "It matches transformers" in maxdeck("verify", "model").out


def test_other_formats_a_part_of_the_layers_and_bad_input():
    save_reference("mistral", "model")
    save_reference("gpt2", "other")
    maxdeck("convert", "model", "ours", "--to", "maxdeck")
    result = maxdeck("verify", "ours", "--layers", 2, "--length", 4)
    assert "first 2 of 3 layers match" in result.out and "given an export" in result.err and "window of 5" in result.err
    assert "is not an unquantized Hugging Face model" in refused("verify", "model", "--reference", "ours")
    save_reference(("mistral", CONFIGS["mistral"][1] | {"vocab_size": 50}), "smaller")
    assert "are (3, 50, 32), and the model's (3, 96, 32)" in refused("verify", "model", "--reference", "smaller")
    assert "learned positions" in refused("verify", "other", "--length", 5000)
    assert "scores and logits alone" in refused("verify", "ours", "--length", 10**8)
