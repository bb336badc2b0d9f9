"""GGUF files, as llama.cpp's library reads them and, with `llama-server` on PATH, as llama.cpp runs them."""

import json
import os
import pydoc_data.topics
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import transformers
import yaml
from references import CONFIGS, save_reference, torch
from safetensors.numpy import load_file
from tokenizers import models, pre_tokenizers, processors, trainers

from maxdeck import templates
from maxdeck.engine.config.architecture import presets
from maxdeck.engine.data.tokenizers.tokenizer import tokenizer_of
from maxdeck.engine.formats.models import find_model
from maxdeck.engine.models.registry import read_model_spec
from support import (
    IDS,
    TINY,
    assert_close,
    in_a_process,
    logprobs,
    maxdeck,
    refused,
    wait_until,
    write_jsonl,
    write_sentences,
)

gguf = pytest.importorskip("gguf")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")

TO_GGUF = ("out.gguf", "--to", "gguf")
Q8_0 = ("--dtype", "q8_0")
BYTES = "tokenizer_path=bytes"
TEXTS = [
    "Hello, world! It's 2024, and WE'LL pay $1234567.89.",
    "a  12   345\n\n\tx \r\n  y   ",
    "camelCase HTTPServer a/b/\n",
    "naïve café 👩‍👩‍👧 🙂🙂",
    "日本語のテキスト、中文。한국어 ١٢٣",
    "Привет, мир",
    "def f(x):\n        return x  # ok",
]
KINDS = yaml.safe_load((templates.FOLDER / "gguf_tokenizers.yml").read_bytes())
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
RUN = {
    **{name: (name, {}) for name in ("llama2", "llama3", "qwen3", "gemma2", "gemma3", "gpt2")},
    "llama-biased": ("llama-biased", {"hidden_act": "silu"}),
    "llama-yarn": ("llama2", {"rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "head_dim": 8}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "gemma2-deep": ("gemma2", {"num_hidden_layers": 46}),
    "gemma2-thirds": (
        "gemma2",
        {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
    ),
    "gemma3-deep": ("gemma3", {"num_hidden_layers": 62, "sliding_window_pattern": 6}),
    "gemma3-global": ("gemma3", {"sliding_window_pattern": 1}),
    "gemma3-capped": ("gemma3", {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}),
    "gpt2-untied": ("gpt2-untied", {"scale_attn_by_inverse_layer_idx": False}),
}
QUICK = ("llama3", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3", "gpt2")  # Each family once.


def save(name, changes=(), **options):
    model_type, settings = CONFIGS[name]
    return save_reference((model_type, settings | {"vocab_size": 264} | dict(changes)), "model", **options)


def read(path="out.gguf"):
    reader = gguf.GGUFReader(path)
    return {name: field.contents() for name, field in reader.fields.items()}, {x.name: x for x in reader.tensors}


def save_tokenizer(kind, size=500, normalized=False):
    """With the kind's rules, trained on TEXTS as wholes, so that it has merges across every boundary of the rules."""
    *steps, model = kind["steps"]
    inner, has_pieces = tokenizers.Tokenizer(models.BPE()), model.get("byte_fallback")
    alphabet = [] if has_pieces else pre_tokenizers.ByteLevel.alphabet()
    if not has_pieces:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = ["▁" + text.replace(" ", "▁").replace("🙂", "") for text in TEXTS] if has_pieces else TEXTS
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, max_token_length=5, show_progress=False)
    inner.train_from_iterator(texts, trainer)
    rules = json.loads(inner.to_str())
    if has_pieces:  # As SentencePiece's files are converted: every pair that makes a token is a merge.
        known = rules["model"]["vocab"]
        pairs = ([token[:at], token[at:]] for token in sorted(known, key=known.get) for at in range(1, len(token)))
        rules["model"]["merges"] = [pair for pair in pairs if pair[0] in known and pair[1] in known]
        known |= {f"<0x{byte:02X}>": len(known) + byte for byte in range(256)}
    rules["model"] |= model
    usual = {"ByteLevel": {"trim_offsets": True}, "Split": {"behavior": "MergedWithPrevious", "invert": False}}
    first = [step for step in steps if step["type"] in ("NFC", "Prepend", "Replace")]
    later = [usual.get(step["type"], {}) | step for step in steps[len(first) :]]
    rules["normalizer"] = {"type": "Sequence", "normalizers": first}
    rules["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": later}
    inner = tokenizers.Tokenizer.from_str(json.dumps(rules))
    inner.add_special_tokens(["<s>", "</s>", "<end>"])
    inner.add_tokens([tokenizers.AddedToken("<think>", normalized=normalized)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", inner.token_to_id("<s>"))])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer.save_pretrained("model")
    return tokenizer


def test_tensors_and_settings(small_blocks):
    save("llama3")
    maxdeck("convert", "model", *TO_GGUF, BYTES)
    (keys, tensors), source = read(), load_file("model/model.safetensors")
    assert keys["general.architecture"] == "llama" and keys["llama.rope.freq_base"] == 500
    assert keys["llama.attention.key_length"] == 16 and keys["llama.attention.head_count_kv"] == 2
    assert len(tensors) == len(source) + 1 and "output.weight" not in tensors
    np.testing.assert_array_equal(tensors["blk.2.ffn_down.weight"].data, source["model.layers.2.mlp.down_proj.weight"])
    halves = source["model.layers.1.self_attn.q_proj.weight"].reshape(4, 2, 8, 32)
    np.testing.assert_array_equal(tensors["blk.1.attn_q.weight"].data, halves.swapaxes(1, 2).reshape(64, 32))
    assert tensors["rope_freqs.weight"].data[[0, -1]].tolist() == [1, 8]
    assert keys["tokenizer.ggml.tokens"][256:259] == ["<bos>", "<eos>", "[PAD258]"]
    assert keys["tokenizer.ggml.merges"] == ["ÿ ÿ"]
    assert keys["tokenizer.ggml.eos_token_id"] == 257 and not keys["tokenizer.ggml.add_bos_token"]


@pytest.mark.parametrize(("dtype", "stored"), [((), "BF16"), (("--dtype", "float16"), "F16")])
def test_matrices_take_the_dtype_and_vectors_and_routers_stay_exact(dtype, stored):
    save(*RUN["mixtral"], dtype=torch.bfloat16)
    maxdeck("convert", "model", *TO_GGUF, BYTES, *dtype)
    keys, tensors = read()
    assert keys["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{stored}"]
    for name, tensor in tensors.items():
        assert tensor.tensor_type.name == ("F32" if "norm" in name or "gate_inp" in name else stored)


@pytest.mark.parametrize(
    ("name", "dtype", "fallback"), [("mixtral", torch.bfloat16, "BF16"), ("llama3", torch.float32, "F16")]
)
def test_q8_0_is_the_librarys_quantization_of_the_exact_file(name, dtype, fallback, small_blocks):
    save(*RUN[name], dtype=dtype)
    maxdeck("convert", "model", "exact.gguf", "--to", "gguf", BYTES, "--dtype", "float32")
    result = maxdeck("convert", "model", *TO_GGUF, BYTES, *Q8_0, "--json")
    (keys, tensors), exact = read(), read("exact.gguf")[1]
    assert keys["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0 and keys["general.quantization_version"] == 2
    assert "16 bits: blk.*.ffn_down" in result.err  # Its rows have 48 values.
    assert 0 <= Path("out.gguf").stat().st_size - result.rows()[0]["bytes"] < 32 * len(tensors)
    for name, tensor in tensors.items():
        is_exact = len(tensor.shape) == 1 or "gate_inp" in name
        assert tensor.tensor_type.name == ("F32" if is_exact else fallback if "ffn_down" in name else "Q8_0")
        assert tensor.data.tobytes() == gguf.quantize(exact[name].data, tensor.tensor_type).tobytes(), name


def test_what_q8_0_cannot_hold_is_refused():
    model = save("llama2")
    assert "goes with --to gguf" in refused("convert", "model", "out", "--to", "hf", *Q8_0)
    for value in (np.nan, -1e7):
        model.lm_head.weight.data[0, 0] = value
        model.save_pretrained("model")
        assert "output.weight has NaN, infinity or values beyond" in refused("convert", "model", *TO_GGUF, BYTES, *Q8_0)
    assert os.listdir() == ["model"]  # noqa: PTH208


def test_a_norms_offset_is_added_without_rounding():
    scale = save("gemma2", dtype=torch.bfloat16).model.norm.weight.detach().float()
    maxdeck("convert", "model", *TO_GGUF, BYTES)
    np.testing.assert_array_equal(read()[1]["output_norm.weight"].data, scale + 1)


def test_an_adapter_is_merged():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(save("llama2"), settings)
    adapted.save_pretrained("adapter")
    maxdeck("convert", "adapter", *TO_GGUF, BYTES, "adapter_base_path=model", "--merge-lora")
    merged = adapted.merge_and_unload().model.layers[0].self_attn.v_proj.weight.detach()
    np.testing.assert_allclose(read()[1]["blk.0.attn_v.weight"].data, merged, atol=1e-6)


def test_the_tokenizer_comes_along():
    tokenizer = save_tokenizer(KINDS[3])
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<end>"])
    save("qwen3", {"vocab_size": 512, "eos_token_id": stops})
    assert "(NFC)" in maxdeck("convert", "model", *TO_GGUF).err
    keys = {name.removeprefix("tokenizer.ggml."): value for name, value in read()[0].items()}
    assert keys["pre"] == "qwen2" and keys["add_bos_token"] and [keys["eos_token_id"], keys["eot_token_id"]] == stops
    assert keys["token_type"][stops[1] :][:3] == [3, 4, 5] and len(keys["tokens"]) == 512
    assert keys["tokenizer.chat_template"] == tokenizer.chat_template
    save_tokenizer(next(kind for kind in KINDS if kind["steps"][0]["type"] == "Prepend"), 200, normalized=True)
    assert "around its added tokens" in maxdeck("convert", "model", *TO_GGUF, "--force").err
    save_tokenizer({"steps": [{"type": "Whitespace"}, {"type": "BPE"}]})
    assert "not known (Whitespace, BPE)" in refused("convert", "model", *TO_GGUF, "--force")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {}, "attention.window=5"),
        ("llama-biased", {}, "the activation gelu"),
        ("qwen3_moe", {}, "router.normalized=False"),
        ("qwen3_moe", {"norm_topk_prob": True}, "layers that differ"),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "these rotary settings"),
        ("qwen3", {"rope_parameters": CONFIGS["llama3"][1]["rope_parameters"]}, "these rotary settings"),
        ("gemma2", {"attn_logit_softcapping": None}, "no attention.cap"),
        ("gemma2", {"layer_types": ["full_attention"] + ["sliding_attention"] * 4}, "no regular pattern"),
        ("gemma2", {"layer_types": ["full_attention"] * 5}, "no attention.window"),
        ("gemma3", {"sliding_window_pattern": 6}, "a window in every layer"),
        ("qwen2", {"use_sliding_window": False}, "a head_dim other than"),
        ("gpt2", {"scale_attn_weights": False}, "another scale"),
        ("olmo3", {}, "convert_hf_to_gguf.py"),
    ],
)
def test_what_llama_cpp_would_misread_is_refused(name, changes, message):
    save(name, changes)
    assert message in refused("convert", "model", *TO_GGUF, BYTES)
    assert os.listdir() == ["model"]  # noqa: PTH208


def test_llama_cpp_is_asked_about_each_family_that_has_a_table():
    families = [read_model_spec(config).family for config in presets().values()]
    assert {x.name for x in families if "gguf" in x.weights} == {CONFIGS[RUN[name][0]][0] for name in QUICK}


def test_the_presets_of_its_families_can_be_written():
    for name, config in presets().items():
        if "gguf" in (model_spec := read_model_spec(config)).family.weights:
            assert model_spec.table("gguf").settings["block_count"], name


def test_arguments_and_the_destination(monkeypatch):
    model = save("llama2")
    assert "tokenizer_path= adds one" in refused("convert", "model", *TO_GGUF)
    assert "ends in .gguf" in refused("convert", "model", "out", "--to", "gguf")
    assert "--verify cannot" in refused("convert", "model", *TO_GGUF, "--verify")
    Path("notes.gguf").write_text("mine")
    Path("folder.gguf").mkdir()
    for name in ("notes.gguf", "folder.gguf"):
        assert "even --force will not replace" in refused("convert", "model", name, "--to", "gguf", "--force")
    assert "convert model model.gguf" in maxdeck("convert", "model", BYTES, "--to", "gguf", "--yes").out
    before, again = Path("model.gguf").read_bytes(), ("convert", "model", "model.gguf", "--to", "gguf", BYTES)
    assert "add --force" in refused(*again)
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained("model")
    assert "beyond what float16" in refused(*again, "--force", "--dtype", "float16")
    assert Path("model.gguf").read_bytes() == before and not [*Path().glob(".*")]
    assert "no effect" in maxdeck(*again, "--force", "--max-shard-size", "1MB").err
    assert Path("model.gguf").read_bytes() != before and not [*Path().glob(".*")]
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "maxdeck[gguf]" in refused(*again, "--force")


@contextmanager
def llama_cpp():
    """Serves out.gguf in float32 throughout, and yields a way to ask it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(path, **body):
        content = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/{path}", content, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
            return json.loads(reply.read().decode(errors="replace"))

    def is_up():
        with suppress(OSError):
            return ask("health")

    options = f"-m out.gguf --host 127.0.0.1 --port {port} -t 1 -c 256 -np 1 -fa off -ctk f32 -ctv f32 -ngl 0"
    with Path("server.log").open("w") as log, Path("server.log").open() as shown_if_it_ends:
        server = subprocess.Popen(["llama-server", *options.split()], stdout=log, stderr=log)
        server.stdout = shown_if_it_ends
        try:
            wait_until(is_up, server)
            yield ask
        finally:
            server.kill()
            server.wait()


def assert_same_greedy_tokens(ask, model, prompt, *keys, count=24):
    keys = (*keys, "dtype=float32")
    rows = write_jsonl("in.jsonl", [{"input_ids": prompt}])
    options = ("--input", rows, "--max-new-tokens", count, "--temperature", 0, "--json")
    ours = maxdeck("generate", model, *keys, *options).rows()[0]["output_ids"]
    reply = ask("completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True, n_probs=1)
    assert reply["tokens"] == ours
    # Equal tokens alone would let a small mistake through. GELU there goes through a float16 table.
    theirs = [step["logprob"] for step in reply["completion_probabilities"]]
    np.testing.assert_allclose(theirs, logprobs(model, *keys, ids=prompt + ours)[len(prompt) - 1 :], atol=0.01)


def assert_same_ids(ask, model, texts=TEXTS):
    tokenizer = tokenizer_of(find_model(model))
    for text in texts:
        assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text, as_prompt=True), text


def save_letters():
    """The server holds back bytes that are no UTF-8, so here each token is a whole letter."""
    inner = tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.add_tokens([chr(0x4E00 + n) for n in range(3, 262)])
    inner.add_special_tokens(["</s>"])
    inner.add_tokens(["Ċ"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained("letters")
    return "tokenizer_path=letters"


@needs_llama_cpp
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in RUN])
def test_llama_cpp_gives_our_greedy_tokens(name):
    model = save(RUN[name][0], RUN[name][1] | {"eos_token_id": 262, "bos_token_id": None})
    if name.endswith("-deep"):  # Their count picks the scale. So many random layers would magnify GELU's rounding.
        for layer in model.model.layers[6:]:
            layer.post_attention_layernorm.weight.data.fill_(-1)
            layer.post_feedforward_layernorm.weight.data.fill_(-1)
        model.save_pretrained("model")
    maxdeck("convert", "model", *TO_GGUF, save_letters())
    with llama_cpp() as ask:
        assert_same_greedy_tokens(ask, "model", IDS)


@needs_llama_cpp
def test_llama_cpp_runs_q8_0_within_5_percent_of_the_exact_logits():
    """Some other families' random models magnify the rounding more, so the next test covers those."""
    model = save("llama3", {"eos_token_id": 262, "bos_token_id": None})
    maxdeck("convert", "model", *TO_GGUF, *Q8_0, save_letters())
    theirs = np.zeros((len(IDS), 264))
    with llama_cpp() as ask:
        for index, row in enumerate(theirs):
            reply = ask("completion", prompt=IDS[: index + 1], n_predict=1, temperature=0, n_probs=264)
            for token in reply["completion_probabilities"][0]["top_logprobs"]:
                row[token["id"]] = token["logprob"]
    exact = model(torch.tensor([IDS])).logits[0].detach().numpy()
    assert_close(*(x - x.mean(-1, keepdims=True) for x in (theirs, exact)), 0.05)


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH")
@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x == "gpt2" else pytest.mark.slow) for x in QUICK])
def test_q8_0_has_the_bytes_that_llama_quantize_writes(name):
    save(*RUN[name])
    maxdeck("convert", "model", "exact.gguf", "--to", "gguf", BYTES)
    maxdeck("convert", "model", *TO_GGUF, BYTES, *Q8_0)
    uneven = (key for key, x in read("exact.gguf")[1].items() if len(x.shape) > 1 and x.shape[0] % 32)
    fallbacks = [word for key in uneven for word in ("--tensor-type", f"{key}=f16")]  # It has none of its own.
    subprocess.run(["llama-quantize", *fallbacks, "exact.gguf", "theirs.gguf", "Q8_0", "1"], check=True)
    ours, theirs = read()[1], read("theirs.gguf")[1]
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].tensor_type == tensor.tensor_type and ours[key].data.tobytes() == tensor.data.tobytes(), key


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on PATH")
def test_q8_0_keeps_a_published_models_predictions():
    name, online = "HuggingFaceTB/SmolLM2-135M-Instruct", os.environ | {"HF_HUB_OFFLINE": "0"}
    in_a_process("convert", name, "model", "--to", "hf", env=online)
    Path("text.txt").write_text(pydoc_data.topics.topics["execmodel"])
    options = "-f text.txt -c 256 -b 256 --chunks 4 -t 2 -fa off --kl-divergence-base exact.logits"
    for dtype, comparing in (("float32", []), ("q8_0", ["--kl-divergence"])):
        maxdeck("convert", "model", f"{dtype}.gguf", "--to", "gguf", "--dtype", dtype)
        command = ["llama-perplexity", "-m", f"{dtype}.gguf", *options.split(), *comparing]
        report = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    divergence, same = (float(re.search(rf"{x}: +([\d.]+)", report)[1]) for x in ("Mean +KLD", "Same top p"))
    print(f"Mean KL divergence {divergence}, and the same likeliest token at {same}% of the positions")
    assert 0 < divergence < 0.01 and same >= 90


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind["keys"].get("pre", kind["steps"][0]["type"]))
def test_llama_cpp_splits_text_as_each_kind_of_tokenizer_does(kind):
    save("llama2", {"vocab_size": 800, "eos_token_id": save_tokenizer(kind).eos_token_id})
    maxdeck("convert", "model", *TO_GGUF)
    assert kind["keys"].items() <= {name.split(".")[-1]: value for name, value in read()[0].items()}.items()
    with llama_cpp() as ask:
        assert_same_ids(ask, "model", [*TEXTS, *(text[::-1].strip() for text in TEXTS), "it<think>", "it<end>"])


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpp_runs_a_model_that_we_trained_on_bytes():
    maxdeck("train", *TINY, f"dataset_path={write_sentences()}", "steps=60", "run_name=mine")
    assert "optimizer state is dropped" in maxdeck("convert", "runs/mine", *TO_GGUF).err
    with llama_cpp() as ask:
        assert_same_ids(ask, "runs/mine", [*TEXTS, "  two  spaces "])
        assert_same_greedy_tokens(ask, "runs/mine", list(b"12 the cat"))


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.hub
def test_llama_cpp_runs_published_weights(name):
    in_a_process("convert", name, "model", "--to", "hf", env=os.environ | {"HF_HUB_OFFLINE": "0"})
    maxdeck("convert", "model", *TO_GGUF, "--dtype", "float32")
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained("model"), [{"role": "user", "content": "Say hi."}]
    with llama_cpp() as ask:
        assert_same_ids(ask, "model", [*TEXTS, "  two  spaces "])
        assert_same_greedy_tokens(ask, "model", tokenizer.encode("The capital of France is"))
        if tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            assert ask("apply-template", messages=messages)["prompt"] == prompt
            assert_same_greedy_tokens(ask, "model", tokenizer.encode(prompt), count=64)
