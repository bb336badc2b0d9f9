"""Quantized, adapted and multimodal Hugging Face models, against transformers and PEFT."""

import json
from pathlib import Path

import numpy as np
import pytest
from references import CONFIGS, save_reference, stored_bits, their_logprobs, torch, transformers
from safetensors.torch import load_file, save_file

from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.formats.models import find_model
from support import logprobs, maxdeck, refused

WEIGHTS = "model/model.safetensors"


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize("block", [(16, 16), (20, 24)], ids=["dividing", "with a short last block"])
def test_fp8_with_a_scale_for_each_block(block, small_blocks):
    model, tensors = save_reference("qwen3", "model"), load_file(WEIGHTS)
    for name, weight in [(name, weight) for name, weight in model.named_parameters() if "_proj" in name]:
        grid = [-(-size // n) for size, n in zip(weight.shape, block, strict=True)]
        scales = torch.rand(grid) / 100 + 0.01
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
        tensors |= {name: (weight.data / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        weight.data = tensors[name].float() * spread
    save_file(tensors, WEIGHTS, {"format": "pt"})
    edit_json("model/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    np.testing.assert_allclose(logprobs("model"), their_logprobs(model), atol=1e-4)
    if block == (16, 16):  # transformers reads no other.
        np.testing.assert_allclose(logprobs("model"), their_logprobs("model"), atol=1e-4)
    assert maxdeck("inspect", "model", "--json").rows()[0]["total_parameters"] == model.num_parameters()
    maxdeck("convert", "model", "out", "--to", "hf", "--dtype", "float32")
    np.testing.assert_allclose(their_logprobs("out"), their_logprobs(model), atol=1e-5)


def test_mxfp4_is_what_transformers_makes_of_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks, scales = (
        torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8),
        torch.randint(118, 130, (3, 10, 4), dtype=torch.uint8),
    )
    Path("model").mkdir()
    save_file({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}, WEIGHTS)
    expected, reader = convert_moe_packed_tensors(blocks, scales).float().numpy(), open_tensors(find_model("model"))
    assert reader.list() == {"experts.down_proj": (expected.shape, "bfloat16")}
    for box in ((), np.s_[1:3, 5:77, 2:9]):
        np.testing.assert_array_equal(reader.read("experts.down_proj", box), expected[box])
    listed = maxdeck("inspect", "model", "--stats", "--json").rows()[0]
    assert listed["total_parameters"] == expected.size
    assert [row["stats"]["max"] for row in listed["tensors"] if "blocks" in row["key"]] == [expected.max()]


def save_adapter(name, **settings):
    import peft

    save_reference(name, "model")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    adapted = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings)).eval()
    with torch.no_grad():
        for parameter in (parameter for parameter in adapted.parameters() if parameter.requires_grad):
            parameter.normal_(0, 0.2)
    adapted.save_pretrained("adapter")
    return adapted


def test_an_adapters_base_may_have_moved_or_be_wrong():
    expected = their_logprobs(save_adapter("llama2", target_modules=["k_proj"]))
    Path("model").rename("moved")
    listed = maxdeck("inspect", "adapter", "--json").rows()[0]
    assert (listed["format"], listed["base"], listed["total_parameters"]) == ("peft", "model", 3 * 4 * (32 + 64))
    assert "adapter_base_path=" in refused("generate", "adapter", "--prompt", "a")
    np.testing.assert_allclose(logprobs("adapter", "adapter_base_path=moved"), expected, atol=1e-4)
    save_reference("llama3", "other")
    convert = ("convert", "adapter", "out", "--to", "hf", "--merge-lora")
    assert "does not fit its base" in refused(*convert, "adapter_base_path=other")


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
MULTIMODAL = {
    "llava": {
        "text_config": {"model_type": "llama", **CONFIGS["llama2"][1]},
        "vision_config": {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **_VISION},
    },
    "qwen3_vl": {
        "text_config": CONFIGS["qwen3"][1] | {"rope_parameters": _ROPE},
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 16,
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
        "tie_word_embeddings": True,
    },
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_the_text_half_of_a_multimodal_model(model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **MULTIMODAL[model_type])
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2)
    model.save_pretrained("model")
    np.testing.assert_allclose(logprobs("model"), their_logprobs(model), atol=1e-4)
    assert "Its text half is used" in maxdeck("convert", "model", "out", "--to", "hf").err
    np.testing.assert_allclose(their_logprobs("out"), their_logprobs(model), atol=1e-4)
    assert len(stored_bits("out")) < len(stored_bits("model"))
