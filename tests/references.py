"""Tiny transformers models with every parameter randomised, since default scales and biases hide mistakes."""

from pathlib import Path

import pytest
import safetensors

from maxdeck.engine.checkpoints.restore import load_weights
from maxdeck.engine.layers.state import array_specs
from maxdeck.engine.models.registry import read_blueprint
from maxdeck.engine.storage.models import find_model
from support import IDS

torch = pytest.importorskip("torch")
import transformers  # noqa: E402

VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 3, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama2": ("llama", _SIZES | {"num_key_value_heads": 4, "rms_norm_eps": 0.01}),
    "llama3": (
        "llama",
        _SIZES | {"tie_word_embeddings": True, "rope_parameters": _SCALED | {"original_max_position_embeddings": 32}},
    ),
    "llama-biased": (
        "llama",
        _SIZES
        | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "qwen3": ("qwen3", _SIZES | {"tie_word_embeddings": True}),
    "qwen3-windowed": ("qwen3", _SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "gpt2": ("gpt2", _GPT2),
    "gpt2-untied": (
        "gpt2",
        _GPT2 | {"n_inner": 40, "tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    ),
}


EXPERTS = ("mixtral", _SIZES | {"num_local_experts": 5, "num_experts_per_tok": 2})  # For expert_family.py.


def save_reference(name, folder, seed=0, dtype=torch.float32, **options):
    model_type, settings = CONFIGS[name] if isinstance(name, str) else name
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and key.endswith("weight")
            parameter.normal_(float(is_scale), 0.2)
    model.to(dtype).save_pretrained(folder, **options)
    return model


def their_logprobs(model, ids=IDS):
    if not isinstance(model, torch.nn.Module):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype="float32", output_loading_info=True
        )
        assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def stored_bits(folder):
    """Each tensor's type, shape and bytes, as the safetensors library reads them."""
    files = Path(folder).glob("*.safetensors")
    return {name: dict(entry) for file in files for name, entry in safetensors.deserialize(file.read_bytes())}


def load(folder, build):
    stored = find_model(str(folder))
    blueprint = read_blueprint(stored.architecture())
    model = blueprint.build(build)
    return blueprint, model, load_weights(stored, blueprint, array_specs(model))
