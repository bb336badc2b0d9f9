"""Builds a tiny model of the same architecture, with random weights, to try options on. No weights are downloaded.

Its sizes all differ, and so do its constants, so that a measured value identifies the key that it came from.
"""

import json
import keyword
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maxdeck.engine.checkpoints.huggingface import open_tensors
from maxdeck.engine.checkpoints.reader import Reader
from maxdeck.engine.config.architecture import Architecture
from maxdeck.engine.errors import InputError, first_line
from maxdeck.engine.formats.huggingface import HuggingFaceModel
from maxdeck.engine.verify import reference
from maxdeck.engine.weight_maps.hf_config import HfConfig

WIDTH = 64
VOCABULARY = 101
EXPERTS = 12
_SPELLINGS = {  # The names that the shared blocks read, and others that configs use for them.
    "hidden_size": r"d_model|n_embd|dim",
    "num_hidden_layers": r"n_layers?|num_layers",
    "num_attention_heads": r"n_heads?|num_heads",
    "num_key_value_heads": r"n(um)?_kv_heads",
    "head_dim": r"kv_channels|attention_head_dim",
    "intermediate_size": r"ffn_dim|ffn_hidden_size|n_inner|d_ff",
    "rms_norm_eps": r"\w*norm\w*_eps(ilon)?",
    "hidden_act": r"hidden_activation|activation(_function)?|mlp_hidden_act",
    "num_experts": r"(moe_)?(num|n)_(local_|routed_)?experts",
    "num_experts_per_tok": r"moe_k|moe_top_?k|top_k_experts|num_experts_per_token",
}
_SMALL = {"num_experts": EXPERTS, "sliding_window": 5, "kv_lora_rank": 20, "q_lora_rank": 28, "v_head_dim": 10}
_SMALL |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "vocab_size": VOCABULARY, "hidden_size": WIDTH}
_MLP_SIZE = re.compile(r"intermediate|ffn_(dim|hidden)|n_inner|d_ff")
_CONSTANT = re.compile(r"multipl|scal|cap|eps")


def full_config(config: Architecture) -> Architecture:
    """Returns the config with transformers' defaults filled in, and only keys that are Python identifiers."""
    whole = json.loads(reference.completed_config(config).to_json_string(use_diff=False), parse_constant=lambda _: None)
    return {name: x for name, x in whole.items() if is_name(name)}


def is_name(key: str) -> bool:
    """Returns whether a key is a public Python identifier, which generated code can use as a keyword."""
    return key.isidentifier() and not keyword.iskeyword(key) and key[0] != "_"


def aliases_of(config: Architecture) -> dict[str, str]:
    """Maps each usual key name that the config lacks to the name that it uses instead."""
    found = ((usual, name) for usual, others in _SPELLINGS.items() for name in config if re.fullmatch(others, name))
    return {usual: name for usual, name in found if usual not in config and config[name] is not None}


def config_reader(config: Mapping[str, Any], aliases: Mapping[str, str]) -> HfConfig:
    """Wraps a config in an `HfConfig` that knows its aliases."""
    hf = HfConfig(config)
    hf.alias(**aliases)
    return hf


def shrunk(config: Architecture, aliases: Mapping[str, str]) -> Architecture:
    """Returns the config with tiny sizes. It keeps every layer, and equalities such as head_dim * heads = width."""
    hf = config_reader(config, aliases)
    heads = hf.get("num_attention_heads")
    kv_heads = hf.get("num_key_value_heads", heads)
    is_derived = hf.get("head_dim", 0) * heads == hf.get("hidden_size")
    sizes = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 4 if kv_heads == heads else min(kv_heads, 2)}
    head_dim = WIDTH // 4 if is_derived else 24
    sizes |= {"head_dim": 8 if config.get("kv_lora_rank") else head_dim, "qk_head_dim": 14}
    sizes |= {"num_experts_per_tok": min(hf.get("num_experts_per_tok", 1), 3)}
    if hf.get("n_group", 1) > 1:
        sizes |= {"n_group": 3, "topk_group": 2 if hf.get("topk_group", 1) < hf.get("n_group") else 3}
    small = {aliases.get(name, name): size for name, size in sizes.items()}
    small |= {name: EXPERTS for name in config if re.fullmatch(_SPELLINGS["num_experts"], name)}
    small |= dict(zip(filter(_MLP_SIZE.search, config), (44, 52, 76, 92, 116, 124), strict=False))
    small = {name: size for name, size in small.items() if type(config.get(name)) is int and config[name] > 0}
    token_keys = [name for name in config if name.endswith("_token_id")]
    ids = {name: 2 if "eos" in name else 0 for name in token_keys if config[name] is not None}
    return config | small | ids | {"dtype": "float32"}


def with_distinct_constants(config: Architecture) -> Architecture:
    """Gives each constant a distinct value with a visible effect, unlike an epsilon of 1e-6 or a softcap of 50."""
    names = [name for name, x in config.items() if _CONSTANT.search(name) and type(x) in (int, float) and x > 0]
    distinct = {name: 1.13 + 0.17 * n if type(config[name]) is float else 3 + 2 * n for n, name in enumerate(names)}
    distinct |= {name: distinct[name] / 50 for name in names if "eps" in name}
    distinct |= {
        name: distinct[name] / 4
        for name in names
        if type(config[name]) is float and config[name] < 0.5 and "eps" not in name
    }
    return config | distinct


@dataclass(frozen=True)
class TinyModel:
    """Holds a tiny transformers model's config and weights, and its activations on the tokens `ids`."""

    config: Architecture
    aliases: dict[str, str]
    tensors: Reader  # Named as transformers saves them.
    parameters: dict[str, np.ndarray]  # Named as in transformers' modules.
    ids: np.ndarray
    trace: reference.Trace

    @staticmethod
    def of(config: Architecture, aliases: dict[str, str], folder: Path) -> "TinyModel":
        """Builds the model with random weights, traces one forward pass, and saves the model in `folder`."""
        ids = np.random.default_rng(0).integers(3, VOCABULARY, (1, 24), np.int32)
        try:
            model = reference.randomised(config)
            trace = reference.trace(model, ids)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot run a small model of this type: {first_line(error)}") from error
        reference.save(model, folder)
        return TinyModel(
            config, aliases, open_tensors(HuggingFaceModel("", folder)), reference.weights(model), ids, trace
        )

    @property
    def hf(self) -> HfConfig:
        """Returns a fresh reader of the config, with its aliases."""
        return config_reader(self.config, self.aliases)

    def numbers(self, pattern: str) -> dict[str, float]:
        """Returns the positive, finite numbers in the config whose keys match a regular expression."""
        found = {name: x for name, x in self.config.items() if re.search(pattern, name) and type(x) in (int, float)}
        return {name: x for name, x in found.items() if x > 0 and math.isfinite(x)}

    def saved_name(self, parameter: str) -> str | None:
        """Returns the name that a parameter is saved under, found by its random values, or None."""
        value = self.parameters.get(parameter)
        if value is None:
            return None
        saved = self.tensors.list()
        alike = [parameter] if parameter in saved else [name for name, x in saved.items() if x.shape == value.shape]
        return next((name for name in alike if np.array_equal(self.tensors.read(name), value)), None)
