"""`maxdeck convert`, judged by transformers and the safetensors library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, save_reference, stored_bits, their_logprobs, torch, transformers
from safetensors.numpy import load_file, save_file

from maxdeck.engine.checkpoints.export import huggingface
from maxdeck.engine.config.architecture import read_shape_keys
from support import HELPERS, IDS, TINY, contents, logprobs, maxdeck, metrics, refused, write_sentences

pytestmark = pytest.mark.usefixtures("small_blocks")
WITH_EXPERTS = f"model_file={HELPERS / 'expert_family.py'}"
TEXT = "the cat sat, naïvely\n"
_SERVE = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder, model_type, ids, text in map(json.loads, sys.stdin):
    if model_type not in transformers.CONFIG_MAPPING:
        print("null", flush=True)
        continue
    options = {"attn_implementation": "eager"}  # Its other kinds leave out GPT-2's scale for each layer.
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    found = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    encoded = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    print(json.dumps([any(report.values()), found, encoded, model.generation_config.eos_token_id]), flush=True)
"""


def read_json(path):
    return json.loads(Path(path).read_text())


def train(*keys):
    maxdeck("train", *TINY, f"dataset_path={write_sentences()}", "run_name=r", "checkpoint_period=2", *keys)


def save_tokenizer(folder):
    """Of 92 ids, with a chat template and special tokens."""
    import tokenizers

    inner = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + n): n for n in range(90)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", extra_special_tokens=["<turn>"]
    )
    tokenizer.chat_template = "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    Path(folder, "tokenizer.json").write_text(json.dumps(read_json(f"{folder}/tokenizer.json")))  # Not as it saves.


def slow_but(*quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in CONFIGS]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_there_and_back_is_bit_identical(name, dtype):
    save_reference(name, "model", dtype=dtype, max_shard_size="30KB")
    maxdeck("convert", "model", "ours", "--to", "maxdeck")
    maxdeck("convert", "ours", "back", "--to", "hf", "--max-shard-size", "20KB")
    text_half = {key: entry for key, entry in stored_bits("model").items() if "visual" not in key}
    assert stored_bits("back") == text_half and len(list(Path("back").glob("*.safetensors"))) > 1
    np.testing.assert_allclose(their_logprobs("back"), their_logprobs("model"), atol=1e-5)


@pytest.mark.parametrize("name", slow_but("gemma2"))
def test_every_family_is_counted_and_verified(name):
    model = save_reference(name, "model")
    text_half = [x for key, x in model.named_parameters() if "visual" not in key]
    if len(text_half) == len(list(model.parameters())):
        assert f"Total Parameters: {sum(x.numel() for x in text_half)} " in maxdeck("inspect", "model", "--flat").out
    maxdeck("convert", "model", "out", "--to", "hf", "--verify")


@pytest.fixture(scope="module")
def transformers_4():
    """Asks one process that has it. The answer is None for a family that is newer."""
    if not (folder := os.environ.get("TRANSFORMERS_4_PATH")):
        yield lambda *question: pytest.skip("transformers 5 agrees; 4 needs TRANSFORMERS_4_PATH, a folder that has it")
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _SERVE], env=os.environ | {"PYTHONPATH": folder}, **pipes
    ) as old:

        def ask(*question):
            print(json.dumps(question), file=old.stdin, flush=True)
            return json.loads(old.stdout.readline())

        yield ask


@pytest.mark.parametrize("name", slow_but("llama3"))
def test_transformers_gives_a_trained_models_logits(name, transformers_4):
    heeded_by_4 = {"gpt_oss": {"swiglu_limit": 7.0}, "deepseek_v2": {"rope_scaling": None}}
    save_reference((CONFIGS[name][0], CONFIGS[name][1] | heeded_by_4.get(name, {})), "model")
    save_tokenizer("model")
    Path("model/generation_config.json").write_text('{"eos_token_id": [5, 90], "do_sample": true, "top_k": 7}')
    job = ["load_parameters_path=model", "max_target_length=32", "global_batch_size=2", "learning_rate=0.01", "steps=3"]
    maxdeck("train", *job, f"dataset_path={write_sentences()}", "run_name=r", "eval_interval=-1", "scan_layers=true")
    maxdeck("convert", "r", "out", "--to", "hf")
    ours, tokenizer = logprobs("r", "scan_layers=true"), transformers.AutoTokenizer.from_pretrained("out")
    np.testing.assert_allclose(their_logprobs("out"), ours, atol=1e-4)
    assert np.abs(their_logprobs("model") - ours).max() > 0.01
    assert tokenizer.encode("a cat<turn>") == transformers.AutoTokenizer.from_pretrained("model").encode("a cat<turn>")
    if type(tokenizer) is transformers.PreTrainedTokenizerFast:  # For some families it insists on their own class.
        assert Path("out/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()
    assert read_json("out/generation_config.json") == read_json("model/generation_config.json")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<turn>hi<end>"
    if answer := transformers_4(str(Path("out").resolve()), CONFIGS[name][0], IDS, "a cat<turn>"):
        has_trouble, found, encoded, stop = answer
        assert not has_trouble and stop == [5, 90] and encoded == tokenizer.encode("a cat<turn>")
        np.testing.assert_allclose(found, ours, atol=1e-4)


def test_a_model_from_scratch_exports_with_its_byte_tokenizer():
    train("steps=2", "rope_max_timescale=321")
    assert "state is dropped" in maxdeck("convert", "r", "out", "--to", "hf").err
    np.testing.assert_allclose(their_logprobs("out"), logprobs("r"), atol=1e-4)
    tokenizer, config = transformers.AutoTokenizer.from_pretrained("out"), read_json("out/config.json")
    assert tokenizer.encode(TEXT) == list(TEXT.encode()) and tokenizer.decode(list(TEXT.encode())) == TEXT
    assert (tokenizer.eos_token_id, config["eos_token_id"], config["architectures"]) == (257, 257, ["LlamaForCausalLM"])
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 321


@pytest.mark.parametrize("name", ["llama2", "gemma3"])
def test_a_source_with_no_class_gets_the_one_by_which_vllm_finds_its_model(name):
    model = save_reference(name, "model")
    Path("model/config.json").write_text(json.dumps(read_json("model/config.json") | {"architectures": None}))
    maxdeck("convert", "model", "out", "--to", "hf")
    assert read_json("out/config.json")["architectures"] == [type(model).__name__]


def test_a_key_overrides_both_rotary_spellings():
    save_reference("llama2", "model")
    maxdeck("convert", "model", "out", "--to", "hf")
    assert logprobs("out", "rope_max_timescale=7") == logprobs("model", "rope_max_timescale=7") != logprobs("out")
    assert read_shape_keys({"rope_theta": 1, "rope_parameters": {"rope_theta": 2}})["rope_max_timescale"] == 2


@pytest.mark.parametrize("to", ["maxdeck", "maxtext"])
def test_a_tensor_for_each_expert(to):
    expected = their_logprobs(save_reference(("mixtral", CONFIGS["mixtral"][1] | {"sliding_window": None}), "model"))
    assert "model.layers.2.block_sparse_moe.experts.4.w3.weight" in stored_bits("model")
    maxdeck("convert", "model", "out", "--to", to, WITH_EXPERTS)
    np.testing.assert_allclose(logprobs("out", WITH_EXPERTS), expected, atol=1e-4)
    maxdeck("convert", "out", "back", "--to", "hf", WITH_EXPERTS)
    assert stored_bits("back") == stored_bits("model")  # The query's scale is 1/4, which is exact.


def test_dtype_rounds_as_pytorch_does():
    save_reference("gpt2", "model").to(torch.bfloat16).save_pretrained("expected")
    facts = maxdeck("convert", "model", "out", "--to", "hf", "--dtype", "bf16", "--verify", "--json").rows()[0]
    assert stored_bits("out") == stored_bits("expected") and read_json("out/config.json")["torch_dtype"] == "bfloat16"
    assert 1e-4 < facts["verified"]["relative"] < 0.05


def test_float16_is_refused_where_it_would_overflow():
    save_reference("llama2", "model")
    tensors = load_file("model/model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1e5}, "model/model.safetensors")
    assert "model.norm.weight has values beyond" in refused(
        "convert", "model", "out", "--to", "hf", "--dtype", "float16"
    )
    assert os.listdir() == ["model"]  # noqa: PTH208


@pytest.mark.parametrize("to", ["hf", "maxdeck", "maxtext"])
def test_verify_passes_a_true_copy(to):
    save_reference("gpt2", "model", dtype=torch.float32 if to == "maxtext" else torch.bfloat16)
    found = maxdeck("convert", "model", "out", "--to", to, "--verify", "--json").rows()[0]["verified"]
    assert found["relative"] < 1e-5 and found["tolerance"] == 1e-4


@pytest.mark.parametrize("fault", ["config", "tensor"])
def test_verify_fails_a_false_one(fault, monkeypatch):
    save_reference("llama2", "model")
    config, stored = huggingface._config, huggingface.as_stored
    if fault == "config":
        monkeypatch.setattr(
            huggingface, "_config", lambda export: config(export) | {"rope_parameters": {"rope_theta": 5.0}}
        )
    else:
        monkeypatch.setattr(huggingface, "as_stored", lambda n, x, t: stored(n, x[::-1] if "1.mlp.up" in n else x, t))
    assert "not kept" in maxdeck("convert", "model", "out", "--to", "hf", "--verify", code=1).err
    assert not Path("out").exists()


def test_averaging():
    for seed, folder in enumerate("abc"):
        save_reference("qwen3", folder, seed)
    maxdeck("convert", "b", "b-ours", "--to", "maxdeck")
    maxdeck("convert", "a", "mean", "--to", "hf", "--average", "b-ours", "--average", "c")
    parts = [load_file(f"{folder}/model.safetensors") for folder in "abc"]
    for name, tensor in load_file("mean/model.safetensors").items():
        np.testing.assert_allclose(tensor, np.mean([part[name] for part in parts], axis=0), atol=1e-6)
    save_reference("qwen3-windowed", "d")
    assert "cannot be averaged" in refused("convert", "a", "out", "--to", "hf", "--average", "d")


def test_averaging_a_runs_last_checkpoints():
    train("steps=6")
    maxdeck("convert", "r", "last", "--to", "hf", "--average-last", 2)
    maxdeck("convert", "runs/r/checkpoints/5", "named", "--to", "hf", "--average", "runs/r/checkpoints/4")
    maxdeck("convert", "r", "newest", "--to", "hf")
    assert stored_bits("last") == stored_bits("named") != stored_bits("newest")
    assert "has 3" in refused("convert", "r", "out", "--to", "hf", "--average-last", 4)


def test_the_optimizer_comes_along_unless_it_is_dropped():
    train("steps=6", "scan_layers=true")
    maxdeck("convert", "runs/r/checkpoints/2", "full", "--to", "maxdeck")
    train("steps=6", "scan_layers=true", "run_name=next", "load_full_state_path=full")
    assert metrics("next") == metrics("r")[3:]
    maxdeck("convert", "full", "light", "--to", "maxdeck", "--drop-optimizer")
    assert sum(map(len, contents("light").values())) < sum(map(len, contents("full").values())) / 2.5
    assert logprobs("light") == logprobs("full")
    assert "no optimizer state" in refused(
        "train", *TINY, "dataset_type=synthetic", "steps=9", "load_full_state_path=light"
    )


def test_arguments():
    save_reference("llama2", "model")
    assert "Give MODEL, DST and --to" in refused("convert", "model")
    assert "not one of hf" in refused("convert", "model", "out", "--to", "onnx")
    assert "the only paths" in refused("convert", "model", "out", "more", "--to", "hf")
    assert "not a size" in refused("convert", "model", "out", "--to", "hf", "--max-shard-size", "5")
    assert "no effect on this command: steps" in maxdeck("convert", "model", "out", "steps=3", "--to", "hf").err
    assert "maxdeck convert model model-maxdeck --to maxdeck --force" in maxdeck("convert", "model", "--yes").out
    assert "put ./ before it" in refused("convert", "model", "lr=3", "--to", "hf")
    maxdeck("convert", "model", "./lr=3", "--to", "hf")
    maxdeck("convert", "lr=3", "again", "--to", "hf")
    assert logprobs("model-maxdeck") == logprobs("model")
