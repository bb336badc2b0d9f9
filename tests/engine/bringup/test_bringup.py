"""`maxdeck bringup`, on architectures that have no file here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from references import save_reference, their_logprobs

from maxdeck.engine.bringup.report import STEPS, read_report
from maxdeck.engine.models.common.family import built_in_families
from support import TESTS, logprobs, maxdeck, refused

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED, HEADS = {"num_key_value_heads": 2}, {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = HEADS | {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
MODELS = {
    "smollm3": GROUPED,
    "granite": GROUPED | MULTIPLIERS,
    "olmo2": GROUPED,
    "helium": HEADS,
    "ernie4_5": HEADS,
    "seed_oss": HEADS | {"head_dim": 16},
    "arcee": GROUPED,
    "phi3": GROUPED | {"sliding_window": 9},
    "glm4": HEADS,
    "cohere2": GROUPED | {"sliding_window": 8},
    "exaone4": GROUPED | {"sliding_window": 8},
    "gpt_neox": {},
    "hunyuan_v1_dense": HEADS,
    "nemotron": GROUPED,
    "starcoder2": GROUPED,
    "vaultgemma": HEADS | {"sliding_window": 8},
    "youtu": {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8}
    | {"qk_nope_head_dim": 8, "v_head_dim": 8, "pad_token_id": None},
    "olmoe": GROUPED | {"num_experts": 6, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 40},
    "glm4_moe": EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "use_qk_norm": True},
    "ernie4_5_moe": GROUPED | {"moe_intermediate_size": 24, "moe_k": 2, "moe_num_experts": 6},
    "minimax_m2": HEADS | {"num_local_experts": 6, "num_experts_per_tok": 2},
}


def publish(model_type, folder="model", **settings):
    return save_reference((model_type, SIZES | MODELS.get(model_type, {}) | settings), folder)


def steps(result):
    return {step["name"]: step for step in json.loads(result.out)["steps"]}


def test_the_source_knows_none_of_them():
    sources = [
        *(TESTS.parent / "engine").rglob("*.py"),
        *(TESTS.parent / "cli").rglob("*.py"),
        *(TESTS.parent / "templates").rglob("*.txt"),
    ]
    assert not MODELS.keys() & built_in_families().keys()
    assert not [path for path in sources if re.search(rf"\b({'|'.join(MODELS)})\b", path.read_text().lower())]


@pytest.mark.parametrize(
    "name", [name if name == "olmoe" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
def test_it_writes_a_family_that_matches(name):
    expected = their_logprobs(publish(name))
    result = maxdeck("bringup", "model", "--out", "new", "--yes", "--json")
    assert all(step["passed"] for step in steps(result).values())
    report = read_report(result.err)
    assert report.passed == dict.fromkeys(STEPS, True)
    assert [match[:3] for match in report.layers] == [(layer, 4, True) for layer in range(4)]
    np.testing.assert_allclose(logprobs("model", "model_file=new/model.py"), expected, atol=1e-4)
    assert Path("new/model.py").read_text().count("\n") < 100


@pytest.mark.slow
def test_the_file_reads_the_config_and_refuses_what_it_could_not_place():
    publish("granite", **dict.fromkeys(MULTIPLIERS, 1.0))  # Values that show nothing.
    maxdeck("bringup", "model", "--out", "new", "--yes")
    expected = their_logprobs(publish("granite", "sibling", num_hidden_layers=2, attention_bias=True, hidden_size=64))
    np.testing.assert_allclose(logprobs("sibling", "model_file=new/model.py"), expected, atol=1e-4)
    publish("olmoe", "clipped", clip_qkv=1.0)
    publish("olmoe", "unclipped")
    assert "clip_qkv=None" in maxdeck("bringup", "unclipped", "--out", "other", "--yes").out
    assert "clip_qkv=1.0" in refused("verify", "clipped", "model_file=other/model.py")
    maxdeck("train", "new/preset.yml", "dataset_type=synthetic", "max_target_length=16", "steps=1", "run_name=r")
    tested = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", "-q", "new"], capture_output=True, text=True, check=False
    )
    assert "8 passed" in tested.stdout, tested.stdout


@pytest.mark.parametrize(
    ("name", "settings", "block"),
    [
        ("diffllama", GROUPED, "layer 0's attention"),
        ("apertus", GROUPED, "layer 0's mlp"),
        ("mamba", {}, "no such part"),
    ],
)
def test_on_new_maths_it_stops_and_points(name, settings, block):
    publish(name, **settings)
    found = steps(maxdeck("bringup", "model", "--out", "new", "--yes", "--json", code=1))
    assert [*found] == ["fit"] and block in found["fit"]["notes"][0] and f"modeling_{name}" in found["fit"]["notes"][0]
    assert "UNFINISHED" in Path("new/model.py").read_text()
    assert "Not done" in maxdeck("bringup", "model", "--out", "new", "--yes", code=1).out


@pytest.mark.slow
def test_it_resumes_with_an_edited_file_and_trusts_no_earlier_check_of_it():
    publish("helium")
    command, file = ("bringup", "model", "--out", "new", "--json"), Path("new/model.py")
    assert not steps(maxdeck(*command, "--layers", "none", code=1))["verify"]["passed"]
    assert steps(maxdeck(*command))["verify"]["passed"]
    right = file.read_text()
    for wrong in (right.replace("interleaved=True", "interleaved=False"), right + "syntax error"):
        file.write_text(wrong)
        found = steps(maxdeck(*command, code=1))
        assert file.read_text() == wrong and "verify" not in found
    maxdeck(*command, "--force")
    assert file.read_text() == right


def test_bad_input():
    publish("helium")
    Path("mine").mkdir()
    Path("mine/model.py").write_text("x = 1")
    assert "bringup did not write" in refused("bringup", "model", "--out", "mine")
    assert "all, none or a number" in refused("bringup", "model", "--layers", "0")
    assert "as it is published" in refused("bringup", "model", "base_emb_dim=8")
    Path("model/config.json").write_text(json.dumps(SIZES | {"model_type": "novel", "auto_map": {"AutoModel": "x.Y"}}))
    assert "is never run" in maxdeck("bringup", "model", "--out", "new", code=2).err and not Path("new").exists()
