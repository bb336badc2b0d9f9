"""Runs the conformance suite on every family, with the tiny configs in its file of presets."""

import itertools
import json
import os
import re
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from references import CONFIGS, save_reference, their_greedy, their_logprobs

from maxdeck.engine.bringup.survey import features
from maxdeck.engine.checkpoints.loading import read_arrays
from maxdeck.engine.config.architecture import preset_file_of, preset_files, presets, text_shape, tiny_configs
from maxdeck.engine.errors import InputError
from maxdeck.engine.layers.base import Context
from maxdeck.engine.layers.state import array_specs, bind, canonical_shapes
from maxdeck.engine.models.common.family import built_in_families
from maxdeck.engine.models.common.model_spec import ModelSpec
from maxdeck.engine.models.registry import read_model_spec
from maxdeck.engine.plan.manifest import preset_manifests
from maxdeck.engine.verify import conformance, reference
from maxdeck.engine.weight_maps.hf_config import HfConfig
from support import IDS, TESTS, build, logprobs, maxdeck, write_jsonl

TINY = tiny_configs()
FIXTURES = sorted(Path(os.environ.get("HF_FIXTURES") or os.devnull).glob("*/expected.json"))
# The default run trains a family for each kind of block, decodes one for each kind of cache, and shards one.
QUICK = {
    "packed": [
        *("llama3", "gpt2", "gemma3", "gemma4-experts", "olmo3", "gpt_oss"),
        *("deepseek_v32", "deepseek_v4", "qwen3_next"),
    ],
    "decoding": ["gpt_oss", "llama4", "gemma4-small", "deepseek_v4", "qwen4_exp"],
    "sharded": ["gpt_oss"],
    "bfloat16": ["mixtral"],
}


def case(name, check):
    is_quick = check in ("export", "counts") or name in QUICK.get(check, ())
    return pytest.param(name, check, marks=[] if is_quick else [pytest.mark.slow])


def test_every_family_has_a_tiny_config_and_presets():
    assert {model_type for model_type, _ in CONFIGS.values()} == built_in_families().keys()
    assert all(file.presets for file in preset_files())


@pytest.fixture
def users_numerics(monkeypatch):
    """Compiles the suite's training step so that it rounds as it does for users.

    conftest.py turns LLVM's optimisations off, and such code rounds differently. Level 1 gives the same errors as XLA's
    default level, and compiles in half the time.
    """
    jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
    monkeypatch.setattr(conformance, "jax", SimpleNamespace(**vars(jax) | {"jit": jit}))


@pytest.mark.parametrize(("name", "check"), [case(name, check) for name in TINY for check in conformance.CHECKS])
def test_conformance(name, check, tmp_path, users_numerics):
    assert conformance.failures(check, TINY[name], tmp_path) == []


def without(shape, feature):
    if isinstance(shape, tuple):
        return tuple(without(part, feature) for part in shape)
    if not is_dataclass(shape):
        return shape
    changes = {field.name: without(getattr(shape, field.name), feature) for field in fields(shape)}
    return replace(shape, **changes | ({feature[1]: feature[2]} if type(shape) is feature[0] else {}))


@pytest.mark.parametrize(
    "name", [name if name == "llama4" else pytest.param(name, marks=pytest.mark.slow) for name in TINY]
)
def test_the_suite_fails_with_any_feature_switched_off(name, tmp_path):
    subject = conformance.ConformanceCase(TINY[name], tmp_path)
    batch, weights = subject.batch(conformance.UNPACKED), subject.source.open().weights
    ctx, shapes = Context(batch.tokens, batch.positions, batch.segments), canonical_shapes(subject.source.specs)
    # These change no logit, or one by a millionth; or another layer cannot do without them.
    unseen = {"init_std", "stored_predictor", "epsilon", "least_write", "lends", "readout", "streams", "layer_inputs"}
    unseen |= {"norms_after_rotary"}  # A norm without weights commutes with a rotation.
    for feature in (feature for feature in features(subject.model_spec.shape) if feature[1] not in unseen):
        try:
            model = replace(subject.model_spec, shape=without(subject.model_spec.shape, feature)).build(
                conformance.cpu_build(scan_layers=True)
            )
        except InputError:
            continue
        if canonical_shapes(array_specs(model)) == shapes:  # Otherwise the weights would not even load.
            logits = jax.jit(lambda bound: bound.head.logits(bound(ctx).hidden))(
                bind(model, read_arrays(weights, array_specs(model)))
            )
            assert not subject.judge_logits(logits, slice(None), slice(None)).holds, feature


@pytest.mark.parametrize("file", preset_files(), ids=lambda file: file.decoder_block)
def test_presets_are_what_transformers_makes_of_them(file):
    for name in file.presets:
        model_spec = read_model_spec(presets()[name])
        config = conformance.transformers_config(model_spec.config)
        assert preset_manifests()[name].parameters == reference.parameter_count(config), name
        assert read_model_spec(text_shape(reference.completed_config(config).to_dict())).shape == model_spec.shape, name


@pytest.mark.parametrize("name", [name for name in TINY if not preset_file_of(TINY[name]).peer])
def test_a_key_that_is_left_out_has_transformers_default_or_is_asked_for(name):
    def outcome(config):
        """Returns the model's shape, or the message that refuses the config."""
        try:
            return read_model_spec(config).shape
        except InputError as error:
            return str(error)

    whole = json.loads(reference.completed_config(TINY[name]).to_json_string(use_diff=False))
    whole_shape = read_model_spec(whole).shape
    compared = 0
    for key in whole.keys() - {"model_type"}:
        config = {other: value for other, value in whole.items() if other != key}
        ours = outcome(config)
        if isinstance(ours, str) and (asked := re.search(r"architecture\.(\w+)=\.", ours)):
            assert outcome(config | {asked[1]: whole[key]}) == whole_shape, key  # The message's fix works.
            continue
        try:
            completed = json.loads(reference.completed_config(config).to_json_string(use_diff=False))
        except InputError:  # transformers refuses its own default beside the other keys.
            continue
        if key == "num_key_value_heads" and whole["model_type"] in ("qwen2", "qwen3"):
            # transformers' default is 32. Stored runs depend on this being read as multi-head attention.
            completed[key] = completed["num_attention_heads"]
        assert ours == outcome(completed), key
        compared += not isinstance(ours, str)
    assert compared > len(whole) / 2


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in ("llama3", "gpt2") else [pytest.mark.slow]) for name in TINY]
)
def test_a_bad_value_in_a_config_is_refused_or_gives_tensors_of_some_size(name):
    hf = HfConfig(TINY[name])
    family = built_in_families()[TINY[name]["model_type"]]
    usual = family.read(hf)
    assert {"hidden_size", "n_embd"} & hf.keys_read()
    for key, value in itertools.product(sorted(hf.keys_read()), (0, -1, "x", ["x"])):
        try:
            shape = family.read(HfConfig(TINY[name] | {key: value}))
            if shape == usual:
                continue
            shapes = canonical_shapes(array_specs(ModelSpec(family, shape).build(build(scan_layers=True))))
        except InputError as error:
            # A refusal must be about this change, so it names the key or quotes the value.
            assert re.search(rf"\b{key}\b|(?<![\w.-]){re.escape(repr(value))}(?!\w|\.\d)", str(error)), (key, value)
        else:
            assert min(min(sizes, default=1) for sizes in shapes.values()) > 0, (key, value)


def test_no_other_source_file_names_a_family():
    root = TESTS.parent
    sources = [path for folder in ("cli", "tui", "engine", "kernels") for path in (root / folder).rglob("*.py")]
    texts = {path: path.read_text() for path in sources}
    for name, family in built_in_families().items():
        naming = [path for path, text in texts.items() if re.search(rf"""["']{name}["']""", text)]
        assert len(naming) == 1 and naming[0].parent.name == "models", family.name
        assert texts[naming[0]].count("\n") < 400


def assert_scores_and_generates(folder, expected):
    is_recurrent = "linear_attention" in (folder / "config.json").read_text()
    found = logprobs(folder, ids=expected["input_ids"])
    np.testing.assert_allclose(found, expected["token_logprobs"], atol=2e-4 if is_recurrent else 1e-4)
    prompt = write_jsonl("in.jsonl", [{"input_ids": expected["prompt_ids"]}])
    options = ["--input", prompt, "--json", "--ignore-eos", "--max-new-tokens", len(expected["output_ids"])]
    assert maxdeck("generate", folder, *options).rows()[0]["output_ids"] == expected["output_ids"]


@pytest.mark.parametrize(
    "source",
    [
        "llama3",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma3", "mixtral", "deepseek_v3", "qwen3_next")),
        *(pytest.param(path, marks=pytest.mark.slow, id=f"stored-{path.parent.name}") for path in FIXTURES),
    ],
)
def test_a_model_that_transformers_wrote(source, tmp_path):
    """The installed transformers writes the named models now.

    HF_FIXTURES may add a folder of stored ones, each with an expected.json of what transformers computed from it.
    """
    if isinstance(source, Path):
        assert_scores_and_generates(source.parent, json.loads(source.read_text()))
        return
    model = save_reference(source, tmp_path / "model")
    expected = {
        "input_ids": IDS,
        "token_logprobs": their_logprobs(model),
        "prompt_ids": IDS[:5],
        "output_ids": their_greedy(model, IDS[:5], 8),
    }
    assert_scores_and_generates(tmp_path / "model", expected)
